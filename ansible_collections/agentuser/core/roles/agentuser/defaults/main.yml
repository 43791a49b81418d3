---
agentuser_state: present
agentuser_package: ""
agentuser_wheel: ""
agentuser_source: ""
agentuser_end_sessions: false
agentuser_python: /usr/bin/python3
agentuser_members: []
agentuser_members_exclusive: false
agentuser_config: {}
agentuser_secrets: []
agentuser_agents: []
agentuser_agents_exclusive: false
agentuser_force: false
