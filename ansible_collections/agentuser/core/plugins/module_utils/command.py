"""What the modules share. This runs under the target's own Python, which may be as old as 3.6."""

import json
import os
import pwd
from typing import Any, Dict, Iterable, List, Optional

from ansible.module_utils.basic import AnsibleModule

Fields = Dict[str, Any]

# These match the fragments in doc_fragments/common.py.
CHANGES = {"state": {"choices": ["present", "absent"], "default": "present"}}
ACCESS = {
    "agent": {"default": "default"},
    "ttl": {},
    "accept_exposure": {"type": "bool", "default": False},
    **CHANGES,
}


class Agentuser:
    """A module's arguments, and the `agentuser` command that acts on them."""

    def __init__(self, arguments: Fields, **rules: Any) -> None:
        arguments = {"owner": {}, "executable": {"type": "path"}, **arguments}
        self.module = AnsibleModule(arguments, supports_check_mode=True, **rules)
        self.params = self.module.params
        self.present = self.params.get("state") != "absent"
        self.program = self.params["executable"] or self.module.get_bin_path(
            "agentuser", opt_dirs=["/usr/local/bin"]
        )
        self.owner = self.params["owner"] or pwd.getpwuid(os.geteuid()).pw_name
        self.home = os.path.expanduser("~" + self.owner)
        self.ready = bool(self.program) and os.path.isabs(self.home)
        # With these, root would act for whichever user Ansible logged in as.
        for variable in ("SUDO_USER", "SUDO_UID", "AGENTUSER_AGENT"):
            os.environ.pop(variable, None)

    def require_host(self) -> None:
        """Where agentuser or the owner is missing, all is absent, and in check mode may be yet to come."""
        if not self.ready and (self.module.check_mode or not self.present):
            self.module.exit_json(changed=self.present)

    def call(self, verb: str, *words: object, stdin: str = "", **options: object) -> Fields:
        """Run a command and return its JSON. An option is left out if None or false; a list repeats it."""
        if not self.program:
            self.module.fail_json(
                msg="agentuser is not installed", hint="use the role agentuser.core.agentuser"
            )
        argv = [self.program, *verb.split(), "--json"]
        for name, value in {"owner": self.params["owner"], **options}.items():
            flag = "--" + name.replace("_", "-")
            for item in value if isinstance(value, list) else [value]:
                if item is not None and item is not False:
                    argv.append(flag if item is True else f"{flag}={item}")
        code, out, err = self.module.run_command(
            [*argv, "--", *map(str, words)],
            data=stdin or "\n",  # never Ansible's own stdin, which may be a terminal
            binary_data=True,
            cwd=self.home if os.access(self.home, os.X_OK) else "/",
            expand_user_and_vars=False,
        )
        if code:
            failure = json.loads(out) if out.startswith("{") else _crash(err)
            self.module.fail_json(msg=failure["error"], hint=failure["hint"], rc=code)
        return dict(json.loads(out))

    def change(self, verb: str, *words: object, **options: Any) -> Fields:
        return self.call(verb, *words, dry_run=self.module.check_mode, **options)

    def agents(self) -> Dict[str, Fields]:
        """The owner's agents by name, each as `show` gives it."""
        return {agent["name"]: agent for agent in self.call("list")["agents"] if agent["owner"] == self.owner}

    def held(self, only_for_diff: bool = False) -> Fields:
        """What the task's agent has now. From an agent that is gone, there is nothing to take."""
        self.require_host()
        if only_for_diff and self.present and not self.module._diff:
            return {}
        agent = self.agents().get(self.params["agent"])
        if agent is None and not self.present:
            self.module.exit_json(changed=False)
        return agent or {}

    def options(self, *names: str) -> Fields:
        return {name: self.params[name] for name in names}

    def finish(
        self, result: Fields, before: Optional[Fields], after: Optional[Fields], settings: List[str]
    ) -> None:
        """Exit with the command's result, and a diff of the named settings."""
        if self.module._diff and result["changed"]:
            result["diff"] = {
                side: "".join(f"{key}: {json.dumps(item[key])}\n" for key in settings if item.get(key))
                for side, item in (("before", before or {}), ("after", (self.present and after) or {}))
            }
        self.module.exit_json(**result)


def find(items: Optional[Iterable[Fields]], key: str, value: object) -> Optional[Fields]:
    """The item with that value, leaving aside those that last for one run."""
    return next((item for item in items or () if item[key] == value and not item.get("session")), None)


def _crash(stderr: str) -> Fields:
    if "Traceback" not in stderr:
        return {"error": stderr, "hint": ""}
    reason = stderr.strip().splitlines()[-1]
    return {"error": f"agentuser does not start: {reason}", "hint": "install it again, as the role does"}
