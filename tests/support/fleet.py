"""Hosts behind real sshd, and real ansible-playbook to manage them."""

import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from support import CACHE, CHECKOUT, wait_for
from support.host import Host

COLLECTION = CHECKOUT / "ansible_collections/agentuser/core"
# Where the programs of each Ansible are.
ANSIBLES = {"current": CACHE / "ansible/bin", "distribution": Path("/usr/bin")}


class Outcome(NamedTuple):
    output: str
    recap: dict  # by host: ok, changed, unreachable, failed and so on
    changed: dict  # by host: the names of the tasks that reported a change


class Controller:
    """Runs on this private host, with the collection as `ansible-galaxy` builds and installs it."""

    def __init__(self, folder, version):
        self.folder, self.programs = folder, ANSIBLES[version]
        self.root = Host().root
        self.inventory = {}
        self.servers = {}
        # By default Ansible looks for a task's result a thousand times a second.
        (folder / "ansible.cfg").write_text("[defaults]\ninternal_poll_interval = 0.02\n")
        self.root.call("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key")
        self.call("ansible-galaxy", "collection", "build", COLLECTION)
        self.call("ansible-galaxy", "collection", "install", *folder.glob("*.tar.gz"))

    def call(self, program, *args, **options):
        env = {
            "HOME": self.folder,
            "PATH": f"{self.programs}:/usr/bin:/bin",
            "ANSIBLE_HOME": self.folder / "home",
            "ANSIBLE_HOST_KEY_CHECKING": "no",
            "ANSIBLE_PIPELINING": "yes",
            "ANSIBLE_TIMEOUT": "60",
            # For speed: a host's facts are gathered once.
            "ANSIBLE_GATHERING": "smart",
            "ANSIBLE_CACHE_PLUGIN": "jsonfile",
            "ANSIBLE_CACHE_PLUGIN_CONNECTION": self.folder / "facts",
            # New connections for each run, so that a stopped server is seen to be down.
            "ANSIBLE_SSH_CONTROL_PATH_DIR": tempfile.mkdtemp(),
        }
        return self.root.call(self.programs / program, *args, **{"cwd": self.folder, "env": env, **options})

    def attach(self, name, host):
        """Wire a host to this one, and give it an admin who logs in with a key and then uses sudo."""
        link, net = f"to{host.pid}", f"10.78.{len(self.inventory)}"
        # A host of an earlier test may have left its link behind for a moment.
        wait_for(lambda: f" {net}.1/" not in self.root.sh("ip -br address").stdout)
        self.root.sh(
            f"ip link add {link} type veth peer name eth0 netns {host.pid}"
            f" && ip address add {net}.1/30 dev {link} && ip link set {link} up"
        )
        host.root.sh(f"ip address add {net}.2/30 dev eth0 && ip link set eth0 up && mkdir /run/sshd")
        host.root.sh("ssh-keygen -qt ed25519 -N '' -f /run/host-key")
        admin = host.add_user("admin", member=False)
        admin.write(".ssh/authorized_keys", (self.folder / "key.pub").read_text())
        host.root.write("/etc/sudoers.d/admin", f"{admin.name} ALL=(ALL) NOPASSWD: ALL\n", 0o440)
        self.inventory[name] = {
            "ansible_host": f"{net}.2",
            "ansible_user": admin.name,
            "ansible_ssh_private_key_file": str(self.folder / "key"),
            "ansible_ssh_extra_args": "-o UserKnownHostsFile=/dev/null",
            "ansible_python_interpreter": "/usr/bin/python3",
        }
        self.servers[name] = host
        self.start_sshd(name)

    def start_sshd(self, name):
        host = self.servers[name]
        host.root.sh("/usr/sbin/sshd -h /run/host-key -E /run/sshd.log -o PidFile=/run/sshd.pid")
        wait_for(host.path("/run/sshd.pid").exists)

    def stop_sshd(self, name):
        host = self.servers[name]
        host.root.sh("kill $(cat /run/sshd.pid)")
        wait_for(lambda: not host.path("/run/sshd.pid").exists())

    def play(self, playbook, *args, check=True):
        """Run a playbook, given as YAML or as a list of tasks for root on all hosts."""
        if not isinstance(playbook, str):
            playbook = json.dumps(
                [{"hosts": "all", "become": True, "gather_facts": False, "tasks": playbook}]
            )
        (self.folder / "play.yml").write_text(playbook)
        (self.folder / "hosts.json").write_text(json.dumps({"all": {"hosts": self.inventory}}))
        result = self.call("ansible-playbook", "-i", "hosts.json", "play.yml", *args, check=check)
        recap = {
            name: {key: int(number) for key, number in re.findall(r"(\w+)=(\d+)", counts)}
            for name, counts in re.findall(r"(?m)^(\w+) +: (ok=.*)", result.stdout)
        }
        changed = {name: [] for name in self.inventory}
        for task, body in re.findall(r"(?ms)^TASK \[(.*?)\] \*+$(.*?)(?=^TASK|\Z)", result.stdout):
            for name in set(re.findall(r"(?m)^changed: \[(\w+)", body)):
                changed[name].append(task.rpartition(" : ")[2])
        return Outcome(result.stdout + result.stderr, recap, changed)
