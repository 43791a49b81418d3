#!/usr/bin/python
DOCUMENTATION = r"""
module: token
short_description: Give an agent a short-lived token for a secret
description:
  - The agent gets a stand-in that works only in its own sessions, and may reach the secret's hosts.
  - A token lasts 15 minutes unless I(ttl) says otherwise. One that is still valid is not issued again.
  - The token itself is never returned.
version_added: 0.1.0
author: The agentuser project
options:
  secret:
    description: The name of one of the owner's secrets.
    type: str
    required: true
  allow:
    description: Allow only such requests, each as C(METHOD /path/*).
    type: list
    elements: str
  reveal:
    description: Give the agent the issuer's real short-lived credential.
    type: bool
    default: false
  renew:
    description: Restart the lifetime of a token that is still valid. The task then always reports a change.
    type: bool
    default: false
extends_documentation_fragment:
  - agentuser.core.common
  - agentuser.core.common.changes
  - agentuser.core.common.access
"""

EXAMPLES = r"""
- name: Let the agent read one repository for an hour
  agentuser.core.token:
    owner: builder
    agent: ci
    secret: github
    ttl: 1h
    allow:
      - GET /repos/example/app/*

- name: Take the token back
  agentuser.core.token:
    owner: builder
    agent: ci
    secret: github
    state: absent
"""

RETURN = r"""
token:
  description: The token's C(secret), C(hosts), C(env), C(allow), C(reveal), C(ttl) in seconds and C(expires).
  returned: with I(state=present), if the secret exists
  type: dict
"""

from ansible_collections.agentuser.core.plugins.module_utils.command import ACCESS, Agentuser, find


def main() -> None:
    task = Agentuser(
        {
            "secret": {"required": True, "no_log": False},
            "allow": {"type": "list", "elements": "str"},
            "reveal": {"type": "bool", "default": False},
            "renew": {"type": "bool", "default": False},
            **ACCESS,
        }
    )
    secret = task.params["secret"]
    before = find(task.held(only_for_diff=True).get("tokens"), "secret", secret)
    if not task.present:
        result = task.change("token revoke", secret, **task.options("agent"))
    elif task.module.check_mode and not find(task.call("secret list")["secrets"], "name", secret):
        result = {"changed": True}  # an earlier task may store it
    else:
        options = task.options("agent", "ttl", "allow", "reveal", "renew", "accept_exposure")
        result = task.change("token issue", secret, **options)
    task.finish(
        result, before, result.get("token", task.params), ["secret", "allow", "reveal", "ttl", "expires"]
    )


if __name__ == "__main__":
    main()
