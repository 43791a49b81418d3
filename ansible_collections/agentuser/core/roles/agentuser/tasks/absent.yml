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
  register: agentuser_removal
  check_mode: false
  changed_when: true

- name: Name the drafts that stay on the host
  ansible.builtin.debug:
    msg: "{{ agentuser_kept_drafts }}"
  when: agentuser_kept_drafts | length > 0

# Purging deletes all that is stored, drafts too.
- name: Remove the Debian package
  ansible.builtin.command:
    argv: [dpkg, "{{ '--purge' if agentuser_force | bool or agentuser_kept_drafts | length == 0 else '--remove' }}", agentuser]
    removes: "{{ '/var/lib/dpkg/info/agentuser.postrm' if agentuser_force | bool else '/usr/lib/agentuser/from-package' }}"

- name: Remove the role's own files
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ [agentuser_origin_file, agentuser_package_file] + ([agentuser_policy_file] if agentuser_own_policy.rc == 0 else []) }}"

- name: Remove the settings folder if it is empty
  ansible.builtin.command:
    argv: [find, /etc, -maxdepth, "1", -name, agentuser, -empty, -delete]
  changed_when: false
