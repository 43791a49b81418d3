---
- name: Copy the package
  ansible.builtin.copy:
    src: "{{ agentuser_package }}"
    dest: "{{ agentuser_package_file }}"
    mode: "0644"
  register: agentuser_copied
  diff: false

- name: See whether it is installed
  ansible.builtin.command:
    argv: [dpkg-query, -Wf, "${db:Status-Status}", agentuser]
  register: agentuser_package_state
  check_mode: false
  changed_when: false
  failed_when: false

- name: Install or upgrade
  when: agentuser_copied is changed or agentuser_package_state.stdout != "installed" or not agentuser_works
  block:
    # Its dependencies are among the system packages, which are there by now.
    - name: Install the package
      ansible.builtin.command:
        argv: [env, -u, SUDO_USER, dpkg, --install, "{{ agentuser_package_file }}"]
      environment:
        AGENTUSER_END_SESSIONS: "{{ agentuser_end_sessions | bool | int }}"
      changed_when: true

  rescue:
    - name: Remove the copy, so that the next play tries again
      ansible.builtin.file:
        path: "{{ agentuser_package_file }}"
        state: absent

    - name: Report the failure
      ansible.builtin.fail:
        msg: "{{ ansible_failed_result.stderr | default(ansible_failed_result.msg) }}"
