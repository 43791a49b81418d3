#!/usr/bin/python
DOCUMENTATION = r"""
module: net
short_description: Let an agent reach a host, or publish one of its ports
description:
  - A new agent has no network. Changes reach its running sessions at once.
version_added: 0.1.0
author: The agentuser project
options:
  host:
    description:
      - A name (ports 80 and 443), C(name:port), C(*.domain), an address or CIDR block with a port,
        C(localhost:port), or C(*) for the whole public internet.
    type: str
  local:
    description: Let the name lead to a private, link-local or loopback address.
    type: bool
    default: false
  publish:
    description:
      - A port of the agent's, to be reachable on the target's loopback. Give this or I(host).
      - C("5174:5173") leads the target's 5174 to the session's 5173.
    type: raw
extends_documentation_fragment:
  - agentuser.core.common
  - agentuser.core.common.changes
  - agentuser.core.common.access
"""

EXAMPLES = r"""
- name: Let the agent install Python packages
  agentuser.core.net:
    owner: builder
    agent: ci
    host: "{{ item }}"
  loop: [pypi.org, files.pythonhosted.org]

- name: Open the database for a day
  agentuser.core.net:
    owner: builder
    agent: ci
    host: db.internal:5432
    local: true
    ttl: 1d

- name: Publish its development server
  agentuser.core.net:
    owner: builder
    agent: ci
    publish: 3000
"""

RETURN = r"""
host:
  description: The host in its canonical form.
  returned: with I(host), if the agent exists
  type: str
  sample: pypi.org
expires:
  description: When the grant ends, in UTC; null for never.
  returned: with I(host) and I(state=present)
  type: str
  sample: "2030-01-31T12:00:00Z"
"""

from ansible_collections.agentuser.core.plugins.module_utils.command import ACCESS, Agentuser, find


def main() -> None:
    task = Agentuser(
        {"host": {}, "local": {"type": "bool", "default": False}, "publish": {"type": "raw"}, **ACCESS},
        required_one_of=[("host", "publish")],
        mutually_exclusive=[("host", "publish"), ("ttl", "publish")],
    )
    held = task.held(only_for_diff=True)
    host, port = task.params["host"], task.params["publish"]
    options = task.options("agent", "accept_exposure") if task.present else task.options("agent")
    if host is None:
        result = task.change("net publish" if task.present else "net unpublish", port, **options)
        task.finish(
            result, find(held.get("published"), "port", result["port"]), result, ["port", "session_port"]
        )
    if task.present:
        result = task.change("net allow", host, **options, **task.options("local", "ttl"))
    else:
        result = task.change("net revoke", host, **options)
    task.finish(result, find(held.get("net"), "host", result["host"]), result, ["host", "local", "ttl"])


if __name__ == "__main__":
    main()
