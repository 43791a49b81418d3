---
- name: Remove other members
  when: agentuser_members_exclusive
  block:
    - name: Read the group
      ansible.builtin.command:
        argv: [getent, group, agentuser]
      register: agentuser_group
      check_mode: false
      changed_when: false
      failed_when: false

    - name: Take them out of the group
      ansible.builtin.command:
        argv: "{{ ['true'] if ansible_check_mode else ['gpasswd', '--delete', item, 'agentuser'] }}"
      loop: "{{ agentuser_group.stdout.split(':')[-1].split(',') | select | difference(agentuser_members) | sort }}"
      check_mode: false
      changed_when: true

- name: Remove the host policy that the role wrote
  ansible.builtin.file:
    path: "{{ agentuser_policy_file }}"
    state: absent
  when: agentuser_config | length == 0 and agentuser_own_policy.rc == 0

- name: Write the host policy
  when: agentuser_config | length > 0 and (agentuser_is_there or ansible_check_mode)
  block:
    - name: Make the settings folder
      ansible.builtin.file:
        path: /etc/agentuser
        state: directory
        mode: "0755"

    - name: Write config.toml
      ansible.builtin.copy:
        content: |
          {{ agentuser_policy_mark }}
          {% for key, value in agentuser_config | dictsort %}
          {{ key }} = {{ value | to_json(ensure_ascii=false) }}
          {% endfor %}
        dest: "{{ agentuser_policy_file }}"
        mode: "0644"
        # A policy that cannot be read would stop every command on the host.
        validate: |
          /opt/agentuser/bin/python -I -c 'import sys
          from agentuser.errors import Error
          from agentuser.model.policy import parse
          from agentuser.service.policy_check import check
          try:
              check(parse(open(sys.argv[1], "rb").read(), "agentuser_config"))
          except Error as error:
              sys.exit(f"{error.message}; {error.hint}")' %s
