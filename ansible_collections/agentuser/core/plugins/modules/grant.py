#!/usr/bin/python
DOCUMENTATION = r"""
module: grant
short_description: Grant a file or folder to an agent, or close one inside a grant
description:
  - The ACLs on disk are checked at every run, so a tree that is only partly granted reports a change and is
    repaired.
  - An owner can pass on only the access that it has.
version_added: 0.1.0
author: The agentuser project
options:
  path:
    description: The file, folder, socket or device. A relative path, and C(~), start at the owner's home.
    type: str
    required: true
  rights:
    description:
      - C(r), C(rx), C(rw) or C(rwx); or C(deny), to close a path inside another grant.
      - Required with I(state=present).
    type: str
  include_private:
    description: Open owner-only files and secrets such as C(.env) too.
    type: bool
    default: false
  unprotect:
    description:
      - Files that run as the owner, such as C(.git/hooks), that the agent may write. Relative to I(path).
    type: list
    elements: str
  traverse:
    description:
      - Let the agent's account pass through closed ancestors, for use outside a session (C(become_user)).
    type: bool
    default: false
  inherit:
    description:
      - Give the folders default ACLs, so that the agent gets new files at once, also without a session.
      - They override the owner's umask. Without them, new files get their entries at the next session or run.
    type: bool
    default: false
  no_inherit:
    description: Give the folders no default ACLs. This is the default, and contradicts I(inherit).
    type: bool
    default: false
  sensitive:
    description: Refuse the agent any way to send what it reads here, unless that exposure is accepted.
    type: bool
    default: false
  keep_running:
    description:
      - With I(state=absent), leave a session that is using the path running. The revoke is then partial.
    type: bool
    default: false
extends_documentation_fragment:
  - agentuser.core.common
  - agentuser.core.common.changes
  - agentuser.core.common.access
"""

EXAMPLES = r"""
- name: Let the agent work on the application
  agentuser.core.grant:
    owner: builder
    agent: ci
    path: /srv/app
    rights: rwx

- name: Keep it out of the deployment settings
  agentuser.core.grant:
    owner: builder
    agent: ci
    path: /srv/app/deploy
    rights: deny

- name: Take the old checkout back
  agentuser.core.grant:
    owner: builder
    agent: ci
    path: ~/old
    state: absent
"""

RETURN = r"""
grant:
  description: What the command prints with C(--json), such as the real C(path) and the files left C(closed).
  returned: if the agent exists
  type: dict
notes:
  description:
    - What the command had to say, such as which files stay closed. Each has a C(message) and a C(hint).
  returned: if the agent exists
  type: list
  elements: dict
"""

import os

from ansible_collections.agentuser.core.plugins.module_utils.command import ACCESS, Agentuser, find

FLAGS = ("include_private", "traverse", "inherit", "sensitive")


def main() -> None:
    task = Agentuser(
        {
            "path": {"required": True},
            "rights": {},
            "unprotect": {"type": "list", "elements": "str"},
            **{flag: {"type": "bool", "default": False} for flag in (*FLAGS, "no_inherit", "keep_running")},
            **ACCESS,
        },
        required_if=[("state", "present", ["rights"])],
    )
    path, rights = task.params["path"], task.params["rights"]
    path = path.replace("~", task.home, 1) if path.split("/")[0] == "~" else path
    path = os.path.join(task.home, os.path.expanduser(path))
    options = task.options("ttl", "unprotect", "accept_exposure", "no_inherit", *FLAGS)
    if rights == "deny" and any(options.values()):
        task.module.fail_json(msg="rights=deny takes none of: " + ", ".join(options))
    held = task.held(only_for_diff=rights != "deny" and not task.module.check_mode)
    denies = [dict(deny, rights="deny") for deny in held.get("denies", [])]
    before = find(held.get("grants", []) + denies, "path", os.path.realpath(path))
    agent = task.options("agent")
    if not task.present:
        result = task.change("revoke", path, **agent, **task.options("keep_running"))
    elif task.module.check_mode and not before and (rights == "deny" or not os.path.lexists(path)):
        result = {"changed": True}  # earlier tasks may make the path, or the grant around it
    elif rights == "deny" and before and before["rights"] == "deny":
        result = {"changed": False}  # drift in the tree is for the grant around it to report
    elif rights == "deny":
        result = task.change("deny", path, **agent)
    else:
        result = task.change("grant", path, rights, **agent, **options)
    after = {**task.params, "path": path, **result}
    if before and result.get("written"):
        after["acls_written"] = result["written"]
    # One level down, since Ansible gives `path` and `skipped` meanings of its own.
    result = {"changed": result.pop("changed"), "notes": result.pop("notes", []), "grant": result}
    task.finish(result, before, after, ["path", "rights", "ttl", "unprotect", *FLAGS, "acls_written"])


if __name__ == "__main__":
    main()
