"""A booted Debian 13. Its one way in or out is ssh, through a port on this private host's loopback."""

import contextlib
import shutil
import subprocess
import time
from pathlib import Path

from support import CACHE

IMAGE = CACHE / "guest"
PORT = 2222
KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0 systemd.default_timeout_start_sec=600"
    # The rest is for speed. QEMU finds translated code by its address, so each process should use the same.
    " mitigations=off norandmaps init_on_alloc=0"
)


class Guest:
    def __init__(self, folder):
        self.folder, self.console = folder, folder / "console"
        shutil.copy(IMAGE / "key", folder)
        options = {"StrictHostKeyChecking": "no", "UserKnownHostsFile": "/dev/null", "LogLevel": "error"}
        options |= {
            "BatchMode": "yes",
            "ConnectTimeout": 60,
            "ServerAliveInterval": 30,
            "ServerAliveCountMax": 10,
        }
        self._options = [f"-o{name}={value}" for name, value in options.items()]
        self._shared = "-oControlMaster=auto", f"-oControlPath={folder}/%r", "-oControlPersist=yes"

    def command(self, user, script, *options):
        """For a login of its own."""
        ssh = "ssh", "-F", "none", "-i", self.folder / "key", "-p", str(PORT), *self._options, *options
        return [*ssh, f"{user}@127.0.0.1", script]

    def sh(self, user, script, check=True, input=b""):
        """Its stdout and stderr together. A user's calls share one login, since each takes seconds."""
        command = self.command(user, f"exec 2>&1; set -e; {script}", *self._shared)
        done = subprocess.run(command, input=input, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        said = done.stdout.decode(errors="replace").strip()
        assert not (check and done.returncode), f"{user}$ {script}\nexit code {done.returncode}\n{said}"
        return said

    def log_out(self, user):
        subprocess.run(self.command(user, "", *self._shared, "-Oexit"), capture_output=True)

    def until(self, user, condition):
        self.sh(user, f"for n in $(seq 300); do if {condition}; then exit; fi; sleep 2; done; exit 1")

    def wait_for_boot(self):
        deadline = time.monotonic() + 900
        while self.sh("root", "systemctl is-system-running --wait", check=False) not in (
            "running",
            "degraded",
        ):
            assert time.monotonic() < deadline, self.console.read_text(errors="replace")[-3000:]
            time.sleep(2)

    def crash(self):
        self.sh("root", "sync")
        for user in ("root", "alice"):
            self.log_out(user)
        size = self.console.stat().st_size
        command = self.command("root", "echo b > /proc/sysrq-trigger")
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as ssh:
            deadline = time.monotonic() + 600
            while b"Linux version" not in self.console.read_bytes()[size:] and time.monotonic() < deadline:
                time.sleep(1)
            ssh.kill()
        self.wait_for_boot()


@contextlib.contextmanager
def booted(folder):
    """In software emulation, which needs nothing of the machine, and where one core is faster than two."""
    guest = Guest(folder)
    qemu = [
        *("nice", "-n-10", "qemu-system-x86_64", "-accel", "tcg", "-m", "2G"),
        *("-nodefaults", "-display", "none", "-kernel", IMAGE / "kernel", "-append", KERNEL_OPTIONS),
        *("-drive", f"file={IMAGE}/disk,format=raw,if=none,id=disk,snapshot=on"),
        *("-device", "nvme,drive=disk,serial=disk", "-device", "virtio-rng-pci"),
        *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{PORT}-:22"),
        *("-serial", f"file:{guest.console}"),
    ]
    with subprocess.Popen(qemu, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            # Where the kernel shares out time by session, this is its nice.
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/autogroup").write_text("-10")
            yield guest
        finally:
            process.kill()  # the shared logins end with it
