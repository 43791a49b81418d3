"""What the rows share: the member, the trees, the peers and a web server."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys

from agentuser import layout
from benchmarks.measure import Failed, timed
from support import CACHE, internet
from support.host import Host, make_project

PEERS = CACHE / "bench"
SRT = PEERS / "srt/node_modules/.bin/srt"
CODEX = PEERS / "codex/node_modules/.bin/codex"
MITMDUMP = PEERS / "mitmproxy/bin/mitmdump"

HOST = "api.example.test"
SECRET = "real-0123456789abcdef0123456789abcdef"
DOWNLOAD = 1 << 30

PER_FOLDER = 10
_SUFFIXES = ("py", "c", "h", "js", "ts", "md", "json", "txt", "go", "rs")


class Stage(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        if debs := sorted(PEERS.glob("debs/*.deb")):
            install = "dpkg", "--skip-same-version", "--no-triggers", "-i", *debs
            if (done := subprocess.run(install, capture_output=True, text=True)).returncode:
                print(f"could not install Debian's packages: {done.stderr}", file=sys.stderr)
        self.host = Host()
        self.host.install()
        self.user = self.host.add_user("alice", unique=False)
        make_project(self.user)
        # codex masks its socket under every other name of /tmp, and the private host has one that is closed.
        subprocess.run(["mount", "-t", "tmpfs", "tmp", "/tmp"], check=True)

    def au(self, *args, **options):
        return timed(self.user, layout.LAUNCHER, *args, **options)

    @contextlib.contextmanager
    def agent(self, name, path=None, host=None):
        """Yields the words that start a command in one of its sessions."""
        self.au("create", name)
        try:
            if path:
                self.au("grant", "-a", name, path, "rwx")
            if host:
                self.au("net", "allow", "-a", name, host)
            yield layout.LAUNCHER, "run", "-a", name, "--"
        finally:
            self.au("destroy", name)

    def srt(self, path, host=None):
        """The words that start a command under srt, with the same path and host as ours."""
        settings = {
            "network": {"allowedDomains": [host] if host else [], "deniedDomains": []},
            "filesystem": {"denyRead": [], "allowWrite": [str(path)], "denyWrite": []},
        }
        return SRT, "--settings", self.user.write("srt.json", json.dumps(settings)), "--"

    def tree(self, count):
        """`count` files of the member's, ten to a folder, with ten subfolders in each folder.

        One in ten is executable. Each holds a line of text, except in trees of over 100,000.
        """
        top = self.user.home / f"files-{count}"
        if top.exists():
            return top
        print(f"making {count:,} files", file=sys.stderr)
        folders = []
        os.setegid(self.user.gid)
        os.seteuid(self.user.uid)
        try:
            for index in range(count // PER_FOLDER):
                folders.append(f"{folders[(index - 1) // 10]}/part{index % 10}" if index else str(top))
                os.mkdir(folders[-1])
                for number in range(PER_FOLDER):
                    path = f"{folders[-1]}/file{number}.{_SUFFIXES[number % len(_SUFFIXES)]}"
                    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666 if number else 0o777)
                    if count <= 100_000:
                        os.write(fd, f"line {index} {number}\n".encode())
                    os.close(fd)
        finally:
            os.seteuid(0)
            os.setegid(0)
        os.sync()
        return top

    @functools.cached_property
    def web(self):
        web = self.enter_context(_Web())
        web.start()
        return web

    def versions(self):
        commands = {
            "srt": [
                "node",
                "-p",
                f"require('{SRT.parent}/../@anthropic-ai/sandbox-runtime/package.json').version",
            ],
            "codex": [CODEX, "--version"],
            "mitmproxy": [MITMDUMP, "--version"],
            "firejail": ["firejail", "--version"],
            "bubblewrap": ["bwrap", "--version"],
        }
        for name, command in commands.items():
            try:
                yield f"{name} {timed(self.user, *command).output.splitlines()[0].split()[-1]}"
            except Failed:
                yield f"no {name}"


class _Web(internet.Internet):
    """nginx behind a veth pair: a large file on port 8080, and on 443 an API that wants the secret."""

    def start(self):
        self._certificate()
        shutil.copy(internet.CA, "/usr/local/share/ca-certificates/bench.crt")
        subprocess.run("update-ca-certificates", check=True, capture_output=True)
        with open(self.folder / "large", "wb") as large:
            large.truncate(DOWNLOAD)
        config = f"""
            daemon off; user root; pid {self.folder}/nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; sendfile on; keepalive_requests 1000000;
                server {{ listen 8080; root {self.folder}; }}
                server {{
                    listen 443 ssl; ssl_protocols TLSv1.3;
                    ssl_certificate {self.folder}/server.pem; ssl_certificate_key {self.folder}/server.key;
                    if ($http_authorization != "Bearer {SECRET}") {{ return 401; }}
                    return 200 '{{"ok": true}}\\n';
                }}
            }}"""
        self.serve(443, "nginx", "-e", "stderr", "-c", self._file("nginx.conf", config))
