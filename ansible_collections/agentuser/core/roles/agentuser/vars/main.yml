---
agentuser_command: /usr/local/bin/agentuser
# Holds what the host was installed from, so that the role installs again only when that changes.
agentuser_origin_file: /var/cache/agentuser-origin
agentuser_package_file: /var/cache/agentuser.deb
agentuser_packages:
  apt: [acl, ca-certificates, iproute2, libpam-modules, libseccomp2, nftables, passwd, python3-venv, sudo]
  dnf: [acl, ca-certificates, iproute, libseccomp, nftables, pam, python3, shadow-utils, sudo, util-linux]
agentuser_policy_file: /etc/agentuser/config.toml
agentuser_policy_mark: "# Written by the Ansible role agentuser.core.agentuser."
agentuser_works: "{{ agentuser_trial.rc | default(1) == 0 }}"
agentuser_awaits_repair: "{{ ansible_check_mode and agentuser_installed.stat.exists and not agentuser_works }}"
# It worked before this play, or the play has set it up.
agentuser_is_there: "{{ agentuser_works or agentuser_setup.rc | default(1) == 0 }}"
agentuser_kept_drafts: "{{ agentuser_removal.stderr_lines | default([]) | select('search', 'kept the draft') | list }}"
