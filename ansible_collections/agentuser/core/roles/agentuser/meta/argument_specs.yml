---
argument_specs:
  main:
    short_description: Install agentuser on a host, and make its agents match a list
    description:
      - Needs root. Members and owners must have accounts already.
    options:
      agentuser_state:
        description: C(absent) destroys every agent and uninstalls agentuser.
        choices: [present, absent]
        default: present
      agentuser_package:
        description: The path of agentuser's Debian package on the controller. It is installed when its content changes.
        default: ""
      agentuser_wheel:
        description: The path of agentuser's wheel on the controller. The host is upgraded when its content changes.
        default: ""
      agentuser_source:
        description:
          - In place of a wheel, what pip on the host should install, such as a git URL with a tag.
          - The host is upgraded when this text changes. With neither, agentuser must be installed already.
        default: ""
      agentuser_end_sessions:
        description:
          - Stop running sessions that cannot follow an upgrade, and hand their files back.
          - Otherwise such an upgrade changes nothing and fails, naming them.
        type: bool
        default: false
      agentuser_python:
        description: A Python 3.11 or later on the host.
        default: /usr/bin/python3
      agentuser_members:
        description: Users to add to the group C(agentuser).
        type: list
        elements: str
        default: []
      agentuser_members_exclusive:
        description: Remove all other members from the group. Their agents stay.
        type: bool
        default: false
      agentuser_config:
        description: Host policy, written to C(/etc/agentuser/config.toml). If empty, one that the role wrote is removed.
        type: dict
        default: {}
      agentuser_secrets:
        description: Each item holds the options of the module C(agentuser.core.secret).
        type: list
        elements: dict
        default: []
      agentuser_agents:
        description:
          - Each item has C(name), optionally C(owner), C(state) and C(force), and the keys of an agent in a policy file.
          - A listed agent gets exactly that.
        type: list
        elements: dict
        default: []
      agentuser_agents_exclusive:
        description: Destroy every owner's agents that are not listed, but for throwaway ones.
        type: bool
        default: false
      agentuser_force:
        description:
          - With an agent that is destroyed, also delete its drafts whose work was not accepted.
          - Otherwise they are kept for their owner to accept, and a warning names them.
        type: bool
        default: false
