---
- name: Destroy every agent
  ansible.builtin.include_tasks: destroy.yml
  vars:
    agentuser_kept: []
  when: agentuser_installed.stat.exists and not agentuser_awaits_repair

- name: Uninstall, with the stored secrets
  ansible.builtin.command:
    argv: "{{ [agentuser_command, 'setup', '--remove'] + (['--dry-run'] if ansible_check_mode else []) }}"
  when: agentuser_installed.stat.exists and not agentuser_awaits_repair
  check_mode: false
  changed_when: true

- name: Remove the Debian package
  ansible.builtin.command:
    argv: [dpkg, --purge, agentuser]
    removes: /usr/lib/agentuser/from-package

- name: Remove the role's own files
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ [agentuser_origin_file, agentuser_package_file] + ([agentuser_policy_file] if agentuser_own_policy.rc == 0 else []) }}"

- name: Remove the settings folder if it is empty
  ansible.builtin.command:
    argv: [find, /etc, -maxdepth, "1", -name, agentuser, -empty, -delete]
  changed_when: false
