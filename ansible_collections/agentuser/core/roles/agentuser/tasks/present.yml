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
  when: agentuser_config | length > 0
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
          from agentuser.model.hosts import HostLimits
          from agentuser.model.policy import parse
          try:
              HostLimits(parse(open(sys.argv[1], "rb").read(), "agentuser_config").forbidden_hosts, True)
          except Error as error:
              sys.exit(f"{error.message}; {error.hint}")' %s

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
  when: not agentuser_awaits_repair

- name: Destroy the agents that are not listed
  ansible.builtin.include_tasks: destroy.yml
  vars:
    agentuser_kept: "{{ agentuser_agents }}"
  when: agentuser_agents_exclusive and (agentuser_works or not ansible_check_mode)

- name: Make the agents match
  agentuser.core.agent:
    name: "{{ item.name }}"
    state: "{{ item.state | default(omit) }}"
    owner: "{{ item.owner | default(omit) }}"
    policy: "{{ item | dict2items | rejectattr('key', 'in', ['name', 'state', 'owner']) | items2dict }}"
  loop: "{{ agentuser_agents }}"
  loop_control:
    label: "{{ item.name }}"
  when: not agentuser_awaits_repair
