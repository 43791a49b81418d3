---
- name: Look for agentuser
  ansible.builtin.stat:
    path: "{{ agentuser_command }}"
  register: agentuser_installed

- name: See whether it starts
  ansible.builtin.command:
    argv: ["{{ agentuser_command }}", list, --help]
  register: agentuser_trial
  when: agentuser_installed.stat.exists
  check_mode: false
  changed_when: false
  failed_when: false

- name: See who wrote the host policy
  ansible.builtin.command:
    argv: [grep, -qsxF, "{{ agentuser_policy_mark }}", "{{ agentuser_policy_file }}"]
  register: agentuser_own_policy
  check_mode: false
  changed_when: false
  failed_when: false

- name: Require a working installation, or something to install
  ansible.builtin.assert:
    that: agentuser_works or (agentuser_package ~ agentuser_wheel ~ agentuser_source) | length > 0
    fail_msg: >-
      agentuser {{ "does not start" if agentuser_installed.stat.exists else "is not installed" }} on this host;
      set agentuser_package, agentuser_wheel or agentuser_source to install it
    quiet: true
  when: agentuser_installed.stat.exists or agentuser_state == "present"

- name: Mend the installation, which alone can hand the agents' files back
  ansible.builtin.include_tasks: "{{ 'package' if agentuser_package else 'install' }}.yml"
  when: agentuser_state == "absent" and agentuser_installed.stat.exists and not agentuser_works

- name: Install and configure
  ansible.builtin.include_tasks: present.yml
  when: agentuser_state == "present"

- name: Remove
  ansible.builtin.include_tasks: absent.yml
  when: agentuser_state == "absent"
