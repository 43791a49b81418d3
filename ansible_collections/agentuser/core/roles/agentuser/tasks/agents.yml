---
- name: Store the secrets, and then see to the agents even if that fails
  block:
    # The loop is over positions because Ansible prints each item, and an item holds a value.
    - name: Store the secrets
      agentuser.core.secret:
        name: "{{ agentuser_secrets[item].name }}"
        state: "{{ agentuser_secrets[item].state | default(omit) }}"
        owner: "{{ agentuser_secrets[item].owner | default(omit) }}"
        value: "{{ agentuser_secrets[item].value | default(omit) }}"
        hosts: "{{ agentuser_secrets[item].hosts | default(omit) }}"
        local: "{{ agentuser_secrets[item].local | default(omit) }}"
        env: "{{ agentuser_secrets[item].env | default(omit) }}"
        header: "{{ agentuser_secrets[item].header | default(omit) }}"
        username: "{{ agentuser_secrets[item].username | default(omit) }}"
        issuer: "{{ agentuser_secrets[item].issuer | default(omit) }}"
        settings: "{{ agentuser_secrets[item].settings | default(omit) }}"
      loop: "{{ range(agentuser_secrets | length) | list }}"
      loop_control:
        label: "{{ agentuser_secrets[item].name }}"

  always:
    - name: Make the agents match
      agentuser.core.agent:
        name: "{{ item.name }}"
        state: "{{ item.state | default(omit) }}"
        owner: "{{ item.owner | default(omit) }}"
        force: "{{ item.force | default(agentuser_force) }}"
        policy: "{{ item | dict2items | rejectattr('key', 'in', ['name', 'state', 'owner', 'force']) | items2dict }}"
      loop: "{{ agentuser_agents }}"
      loop_control:
        label: "{{ item.name }}"
