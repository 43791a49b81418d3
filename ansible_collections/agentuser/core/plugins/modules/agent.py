#!/usr/bin/python
DOCUMENTATION = r"""
module: agent
short_description: Create or destroy an agent, and optionally set all that it has
description:
  - An agent is a locked system account with a private home. A new one has no paths and no network.
  - Destroying it ends its sessions, hands its files back to the owner, revokes its grants and deletes its
    home. A draft whose work was not accepted does not hold that up. It is kept, and a warning names it.
version_added: 0.1.0
author: The agentuser project
options:
  name:
    description: The agent's name. Each owner has its own names.
    type: str
    required: true
  ttl:
    description:
      - Destroy the agent after this long, such as C(7d). Running the task again does not extend the time.
    type: str
  profiles:
    description: Profiles for all of its sessions.
    type: list
    elements: str
  policy:
    description:
      - The agent's whole table from a policy file, with C(paths), C(deny), C(net), C(publish), C(tokens),
        C(ttl), C(profiles) and C(accept_exposure). Relative paths start at the owner's home.
      - Whatever the agent has beyond this is revoked. Without I(policy), what it has is left alone.
      - What takes access away is done first, even if the task then fails for another entry.
    type: dict
  force:
    description: With I(state=absent), also delete the agent's drafts whose work was not accepted.
    type: bool
    default: false
extends_documentation_fragment:
  - agentuser.core.common
  - agentuser.core.common.changes
"""

EXAMPLES = r"""
- name: Make an agent, for other tasks to grant things to
  agentuser.core.agent:
    owner: builder
    name: review
    ttl: 7d

- name: Make an agent that has exactly this
  agentuser.core.agent:
    owner: builder
    name: ci
    policy:
      paths:
        /srv/app: rwx
        /srv/docs: r
      net: [pypi.org, files.pythonhosted.org]

- name: Destroy an agent
  agentuser.core.agent:
    owner: builder
    name: review
    state: absent
"""

RETURN = r"""
agent:
  description: What C(agentuser show --json) prints, with C(user), C(uid), C(gid), C(home) and C(grants).
  returned: if the agent exists afterwards
  type: dict
changes:
  description: Each difference from I(policy), as C(agentuser apply --json) gives it.
  returned: with I(policy)
  type: list
  elements: dict
"""

import json

from ansible_collections.agentuser.core.plugins.module_utils.command import CHANGES, Agentuser, Fields


def to_toml(value: object) -> str:
    """Values are written as in JSON, but for tables."""
    if isinstance(value, dict):
        pairs = (f"{to_toml(str(key))} = {to_toml(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def main() -> None:
    task = Agentuser(
        {
            "name": {"required": True},
            "ttl": {},
            "profiles": {"type": "list", "elements": "str"},
            "policy": {"type": "dict"},
            "force": {"type": "bool", "default": False},
            **CHANGES,
        },
        mutually_exclusive=[("policy", "ttl"), ("policy", "profiles")],
    )
    task.require_host()
    name, policy = task.params["name"], task.params["policy"]
    before = task.agents().get(name)
    result: Fields
    if not task.present:
        result = task.change(
            "destroy", name, force=task.params["force"], keep_drafts=not task.params["force"]
        )
        for note in result.get("notes", ()):
            task.module.warn("{}: {message}; {hint}".format(task.owner, **note))
    elif policy is None:
        result = task.change("create", name, ttl=task.params["ttl"], profile=task.params["profiles"])
    else:
        text = "agents = " + to_toml({name: dict(policy, owner=None)})
        checking = task.module.check_mode
        result = task.call("apply", "-", stdin=text, check=checking, allow_missing=checking)
    now = task.agents().get(name) if result["changed"] else before
    after = task.params
    result = {key: result[key] for key in ("changed", "changes", "notes") if key in result}
    if now:
        result["agent"] = now
    if "changes" in result:
        if task.module._diff:
            result["diff"] = {"prepared": "".join(change["line"] + "\n" for change in result["changes"])}
        task.module.exit_json(**result)
    task.finish(result, before, after, ["name", "ttl", "profiles"])


if __name__ == "__main__":
    main()
