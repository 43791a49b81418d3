---
- name: Find the package manager
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", pkg_mgr]
  when: ansible_facts.pkg_mgr is not defined

- name: Install system packages with apt
  when: ansible_facts.pkg_mgr == "apt"
  block:
    # Asking first spares a host that has them all from fetching the package lists.
    - name: Look for missing packages
      ansible.builtin.command:
        argv: "{{ ['dpkg-query', '-Wf', '${db:Status-Status}\n'] + agentuser_packages.apt }}"
      register: agentuser_dpkg
      check_mode: false
      changed_when: false
      failed_when: false

    - name: Install them
      ansible.builtin.apt:
        name: "{{ agentuser_packages.apt }}"
        update_cache: true
        install_recommends: false
      when: agentuser_dpkg.rc != 0 or agentuser_dpkg.stdout_lines | unique != ["installed"]

- name: Install system packages with dnf
  ansible.builtin.package:
    name: "{{ agentuser_packages.dnf }}"
  when: ansible_facts.pkg_mgr.startswith("dnf")

- name: Install from the Debian package
  ansible.builtin.include_tasks: package.yml
  when: agentuser_package | length > 0

- name: Install from the wheel or the source
  ansible.builtin.include_tasks: install.yml
  when: (agentuser_wheel ~ agentuser_source) | length > 0 and agentuser_package | length == 0

- name: Set up the host and its members
  ansible.builtin.command:
    argv: >-
      {{ [agentuser_command, 'setup', '--json', '--user=root'] + (['--dry-run'] if ansible_check_mode else [])
         + agentuser_members | map('regex_replace', '^', '--user=') | list }}
  register: agentuser_setup
  when: agentuser_works or not ansible_check_mode
  check_mode: false
  changed_when: agentuser_setup.rc != 0 or (agentuser_setup.stdout | from_json).changed
  # In check mode, a member's account may be yet to come.
  failed_when: agentuser_setup.rc != 0 and not (ansible_check_mode and "there is no user" in agentuser_setup.stderr)
