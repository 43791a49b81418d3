---
- name: List every owner's agents
  ansible.builtin.command:
    argv: [env, -u, SUDO_USER, -u, SUDO_UID, "{{ agentuser_command }}", list, --json]
  register: agentuser_listed
  check_mode: false
  changed_when: false

- name: Destroy agents
  agentuser.core.agent:
    name: "{{ item.name }}"
    owner: "{{ item.owner }}"
    state: absent
    force: "{{ agentuser_force }}"
  vars:
    agentuser_namesakes: "{{ agentuser_kept | selectattr('name', '==', item.name) | list }}"
  when: not item.throwaway and item.owner not in agentuser_namesakes | map(attribute="owner", default="root") | list
  loop: "{{ (agentuser_listed.stdout | from_json).agents }}"
  loop_control:
    label: "{{ item.owner }}'s {{ item.name }}"
