---
- name: Read the wheel's checksum
  ansible.builtin.stat:
    path: "{{ agentuser_wheel }}"
  register: agentuser_local_wheel
  when: agentuser_wheel | length > 0
  delegate_to: localhost
  become: false
  failed_when: not agentuser_local_wheel.stat.exists

- name: Read what the host was installed from
  ansible.builtin.stat:
    path: "{{ agentuser_origin_file }}"
  register: agentuser_recorded

- name: Install or upgrade
  vars:
    # Hashed, because a URL can hold a password.
    agentuser_origin: "sha1:{{ agentuser_local_wheel.stat.checksum | default(agentuser_source | hash('sha1')) }}"
  when: >-
    not agentuser_works
    or agentuser_recorded.stat.checksum | default("") != agentuser_origin | hash("sha1")
  block:
    # Not in /tmp, which hardened hosts mount noexec.
    - name: Make a folder to build in
      ansible.builtin.tempfile:
        path: /opt
        prefix: .agentuser-build.
        state: directory
      register: agentuser_build
      when: not ansible_check_mode
      changed_when: false

    - name: Copy the wheel
      ansible.builtin.copy:
        src: "{{ agentuser_wheel }}"
        dest: "{{ agentuser_build.path }}/"
        mode: "0600"
      register: agentuser_copy
      when: agentuser_wheel | length > 0 and not ansible_check_mode
      changed_when: false

    - name: Build and install
      when: not ansible_check_mode
      block:
        - name: Make a Python environment
          ansible.builtin.command:
            argv: ["{{ agentuser_python }}", -m, venv, "{{ agentuser_build.path }}"]
          changed_when: false

        # `setup` compiles what is needed.
        - name: Install agentuser in it
          ansible.builtin.command:
            argv: ["{{ agentuser_build.path }}/bin/pip", install, --no-compile, "{{ agentuser_copy.dest | default(agentuser_source) }}"]
          changed_when: false

        - name: Copy it into place
          ansible.builtin.command:
            argv: >-
              {{ [agentuser_build.path ~ '/bin/agentuser', 'setup', '--user=root']
                 + (['--end-sessions'] if agentuser_end_sessions | bool else []) }}
          changed_when: true

    - name: Record what the host was installed from
      ansible.builtin.copy:
        content: "{{ agentuser_origin }}"
        dest: "{{ agentuser_origin_file }}"
        mode: "0644"

  always:
    - name: Remove the build folder
      ansible.builtin.file:
        path: "{{ agentuser_build.path }}"
        state: absent
      when: agentuser_build.path is defined
      changed_when: false
