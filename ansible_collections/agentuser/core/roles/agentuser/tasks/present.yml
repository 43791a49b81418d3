---
# Each part runs even if one before it has failed, so that nothing keeps access from being taken away. A member's
# session, for one, can make an upgrade fail. The host still counts as failed.
- name: Install, and then go on
  block:
    - name: Install and set up
      ansible.builtin.import_tasks: host.yml

  always:
    - name: Limit the host, and then go on
      block:
        - name: Remove other members, and write the host policy
          ansible.builtin.import_tasks: limits.yml

      always:
        - name: Destroy agents, and then go on
          when: (agentuser_is_there or ansible_check_mode) and not agentuser_awaits_repair
          block:
            - name: Destroy the agents that are not listed
              ansible.builtin.include_tasks: destroy.yml
              vars:
                agentuser_kept: "{{ agentuser_agents }}"
              when: agentuser_agents_exclusive and agentuser_is_there

          always:
            - name: Store the secrets, and make the agents match
              ansible.builtin.import_tasks: agents.yml
