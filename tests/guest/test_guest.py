"""The package on a booted Debian 13, with its own kernel, systemd, cgroups and Python.

One test, since a boot is dear and each step builds on the last. A step that fails does not stop the rest.
"""

import contextlib
import itertools
import json
import re
import subprocess
import time
import traceback
from shlex import quote

import pytest

from support import guest as guests
from support.installs import build_package

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]

NO_AGENT = "! ps -eo user:40= | grep -q ^au-"
SERVER = """import http.server, ssl
class Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer the-real-one" else 401)
        self.send_header("Content-Length", "0")
        self.end_headers()
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/root/api.pem", "/root/api.key")
server = http.server.HTTPServer(("127.0.0.1", 8443), Api)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()"""
UNIT = "agentuser@ci.service"
# Under emulation each round of the timer takes half a minute. The step that needs one starts it.
ONLY_AT_BOOT = b"[Timer]\nOnCalendar=\nOnBootSec=30s\n"


def doctor(guest):
    checks = {one["name"]: one for one in json.loads(guest.sh("alice", "agentuser doctor --json"))["checks"]}
    assert [one for one in checks.values() if one["status"] != "ok"] == []
    assert checks["limits"]["detail"].startswith("hard") and "timer" in checks["expiry"]["detail"]


def a_grant_and_an_undo_over_ssh(guest):
    said = guest.sh(
        "alice",
        """mkdir proj; echo private > notes.txt; cd proj; echo old > kept; agentuser grant . rwx >/dev/null
        agentuser run -- sh -c 'echo hi > new; chmod +x kept; cat ../notes.txt; true'
        stat -c '%U %n' new; test -x kept; agentuser undo >/dev/null; ls; test ! -x kept""",
    )
    assert "No such file" in said and said.endswith("alice new\nkept")


def a_secret_that_is_added_during_a_session(guest):
    said = guest.sh(
        "alice",
        """cd proj; poll='touch up; until test -e stop; do cat .env* note; done 2>/dev/null | sort -u; :'
        agentuser run -- sh -c "$poll" > ../read & until test -e up; do sleep 0.1; done
        for n in 1 2 3 4 5 6 7 8 9; do echo K=$n > .env.tmp; mv .env.tmp .env; sleep 0.2; done
        echo plain > note; sleep 2; touch stop; wait; grep -v '^#' ../read; rm .env up stop note
        agentuser exposure --files""",
    )
    assert "K=" not in said and "plain" in said and "/proj/note" in said, said


def a_host_and_a_token(guest):
    guest.sh(
        "root",
        """cat > api.py; echo 127.0.0.1 api.test >> /etc/hosts
        openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=api.test -quiet \\
            -addext subjectAltName=DNS:api.test -keyout api.key -out api.pem
        cat api.pem >> /etc/ssl/certs/ca-certificates.crt; systemd-run -q python3 /root/api.py""",
        input=SERVER.encode(),
    )
    guest.until("root", "ss -ltn | grep -q :8443")
    ask = 'curl -so /dev/null -w "%{http_code} " -H "Authorization: Bearer $KEY" https://api.test:8443/; :'
    said = guest.sh(
        "alice",
        f"""echo the-real-one | agentuser secret add api --host api.test:8443 --local --env KEY >/dev/null
        cd proj; agentuser net allow api.test:8443 --local >/dev/null
        agentuser run -- sh -c '{ask}'; agentuser run --token api -- sh -c '{ask}; echo $KEY'""",
    )
    assert said.startswith("401 200 agentuser_"), said


def hard_limits(guest):
    def ends(options, script):
        return guest.sh("alice", f"cd proj; agentuser run {options} -- sh -c '{script}' || echo code $?")

    memfd = "import os; fd = os.memfd_create(str()); [os.write(fd, bytes(1 << 20)) for _ in range(300)]"
    for hog in ("head -c 300M /dev/zero > /tmp/large", f'python3 -c "{memfd}"'):
        said = ends("--memory 100M", hog)
        assert "memory limit of 100" in said and said.endswith("code 137"), said
    assert "limit of 10 processes" in ends("--max-procs 10", "for n in $(seq 20); do sleep 99 & done; wait")
    assert ends("--memory 400M --max-procs 10", "head -c 150M /dev/zero > /tmp/large; echo fits") == "fits"
    spin = "timeout 10 sh -c 'while :; do :; done'; touch spun; sleep 600"
    with subprocess.Popen(guest.command("alice", f'cd proj; agentuser run -n --cpus 0.2 -- sh -c "{spin}"')):
        guest.until("alice", "test -e proj/spun")
        found = guest.sh(
            "root",
            """cd /sys/fs/cgroup/user.slice/user-1000.slice/agentuser-*
            cat cpu.max; grep nr_throttled cpu.stat; ps -o user:40= -p "$(paste -sd, cgroup.procs)" | sort -u
            agentuser stop --owner alice >/dev/null""",
        ).split()
    assert found[:2] == ["20000", "100000"] and int(found[3]) > 10 and found[4:] == ["au-alice-default"]
    assert guest.sh("root", "find /sys/fs/cgroup -name 'agentuser-[0-9]*'") == ""


def containers_are_held_by_the_sessions_cgroup(guest):
    """The container's user is neither root nor the agent. Each way to end a session needs its own."""
    traces = """cat /proc/1/mountinfo; lsns -no NS,TYPE -t user -t pid -t net
        find /sys/fs/cgroup -name 'agentuser-[0-9]*'
        ps -eo uid=,comm= | awk '$1 >= 65536 || /docker|containerd/'"""
    # dockerd gives containerd 15 s to start, which under emulation is short for a program's first run.
    guest.sh("alice", "agentuser create box; containerd --version")
    pristine = guest.sh("root", traces)

    @contextlib.contextmanager
    def container(script, network="none", before=""):
        """Yields once the script has printed a line. The list then gets all that the session says later."""
        docker = f"{before}docker run -u 1000 --network {network} base /bin/busybox sh -ec {quote(script)}"
        run = "agentuser run -n -a box --containers --memory 500M --max-procs 150"
        command = guest.command("alice", f"{run} -- sh -c {quote(docker)} 2>&1; echo code $?")
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as ssh:
            try:
                said = list(itertools.takewhile("up\n".__ne__, ssh.stdout))
                assert not said[-1].startswith("code"), "".join(said)
                yield (later := [])
                later += ssh.stdout
            finally:
                ssh.kill()
        assert guest.sh("root", traces) == pristine

    waits = "echo up; exec /bin/busybox sleep 600"
    with container(waits, "bridge", before="tar -C /usr -c bin/busybox | docker import - base; "):
        places = guest.sh(
            "root", "for name in busybox dockerd docker; do cat /proc/$(pgrep -x $name)/cgroup; done"
        )
        listed = json.loads(guest.sh("alice", "agentuser ps -a box --json"))["agents"][0]["processes"]
        during = guest.sh("root", traces)
        guest.sh("alice", "agentuser stop box")
    assert re.fullmatch(r"(0::/user.slice/user-1000.slice/agentuser-\d+)\n\1\n\1", places), places
    assert ["/bin/busybox", "sleep", "600"] in [one["command"] for one in listed]
    assert all(during.count(word) > pristine.count(word) for word in ("busybox", "agentuser-", " user\n"))

    fill, spawn = "dd if=/dev/zero of=/dev/null count=1 bs={}M", "for n in $(seq {}); do sleep 600 & done"
    for hog, fits, too_much, limit in (
        (fill, 50, 600, "memory limit of 500"),
        (spawn, 10, 150, "of 150 processes"),
    ):
        with container(f"{hog.format(fits)}; echo up; {hog.format(too_much)}; wait") as said:
            pass
        assert limit in "".join(said) and said[-1] == "code 137\n", said

    with container(waits):
        guest.sh("alice", "agentuser destroy box")
    assert guest.sh("root", "find /var/lib/agentuser/agents -name '*-box'") == ""


def a_session_stays_under_its_units_limits(guest):
    """Outside its own cgroup's namespace, /proc shows where a process is."""
    places = {}
    for setting in ("Description=none", "MemoryMax=1G", "TasksMax=200"):
        run = f"systemd-run -q --collect -u trial --uid alice -p {setting} -p KillMode=mixed"
        guest.sh("root", f"{run} /usr/local/bin/agentuser run sleep 600")
        guest.until("root", "pgrep -u au-alice-default -x sleep")
        places[setting] = guest.sh(
            "root", "cat /proc/$(pgrep -u au-alice-default -x sleep)/cgroup; systemctl stop trial"
        )
    assert places.pop("Description=none").startswith("0::/system.slice/agentuser-")
    assert set(places.values()) == {"0::/system.slice/trial.service"}


def the_unit_starts_and_stops_cleanly(guest):
    guest.sh("alice", "agentuser create ci; agentuser grant -a ci proj rwx")
    guest.sh("alice", "cat > proj/job", input=b"date >> ran; exec sleep 600")
    settings = b"OWNER=alice\nFOLDER=/home/alice/proj\nOPTIONS=--memory 500M\nCOMMAND=sh job\n"
    guest.sh(
        "root",
        f"install -D /dev/stdin /etc/agentuser/units/ci.conf; systemctl enable --now {UNIT}",
        input=settings,
    )
    guest.until("root", "test -s /home/alice/proj/ran")
    said = guest.sh(
        "root", f"systemctl stop {UNIT}; systemctl show -P Result {UNIT}; stat -c %U ~alice/proj/ran"
    )
    assert said == "success\nalice" and "SIGKILL" not in guest.sh("root", f"journalctl -u {UNIT}")


def the_timer_removes_what_has_expired(guest):
    guest.sh("alice", "agentuser create brief --ttl 20s; getent passwd au-alice-brief; sleep 20")
    guest.sh("root", "systemctl is-active agentuser-gc.timer; systemctl start agentuser-gc.service")
    assert guest.sh("root", "getent passwd au-alice-brief", check=False) == ""


def a_logout_ends_the_session(guest):
    guest.log_out("alice")  # so that this login is her last
    command = guest.command("alice", "cd proj; agentuser run -- sh -c 'touch left; sleep 600'", "-tt")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as ssh:
        guest.until("root", "test -e ~alice/proj/left")
        ssh.kill()
    guest.until("root", f"{NO_AGENT} && test $(stat -c %U ~alice/proj/left) = alice")


def a_reboot_in_mid_session_loses_nothing(guest):
    """The unit is still enabled, so it starts at boot too."""
    guest.sh("root", "rm -f ~alice/proj/ran")
    command = guest.command("alice", "cd proj; agentuser run -- sh -c 'echo work > cut; sleep 600'")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as ssh:
        guest.until("root", "test -s ~alice/proj/cut")
        guest.crash()
        ssh.kill()
    guest.until("root", "test -s ~alice/proj/ran && test $(stat -c %U ~alice/proj/cut) = alice")
    assert guest.sh("root", f"systemctl show -P NRestarts {UNIT}; cat ~alice/proj/cut") == "0\nwork"


def sudo_rs_runs_the_monitor(guest):
    guest.sh("root", "for name in sudo visudo; do ln -sfb $(command -v $name-rs) /usr/sbin/$name; done")
    try:
        guest.sh("root", "agentuser setup")
        assert guest.sh("alice", "/usr/sbin/sudo -V").startswith("sudo-rs")
        assert guest.sh("alice", "cd proj; agentuser run -- id -un") == "au-alice-default"
    finally:
        guest.sh("root", "cd /usr/sbin; rm sudo; mv visudo~ visudo")


def removal_hands_everything_back(guest):
    guest.sh("root", f"dpkg --purge agentuser; {NO_AGENT}; ! grep ^au- /etc/passwd")
    assert (
        guest.sh("root", "cd ~alice; find . ! -user alice; getfacl -Rs .; ls /opt /usr/local/bin")
        == "/opt:\n\n/usr/local/bin:"
    )


STEPS = (
    doctor,
    a_grant_and_an_undo_over_ssh,
    a_secret_that_is_added_during_a_session,
    a_host_and_a_token,
    hard_limits,
    containers_are_held_by_the_sessions_cgroup,
    a_session_stays_under_its_units_limits,
    the_unit_starts_and_stops_cleanly,
    the_timer_removes_what_has_expired,
    a_logout_ends_the_session,
    a_reboot_in_mid_session_loses_nothing,
    sudo_rs_runs_the_monitor,
    removal_hands_everything_back,
)


def test_the_package_on_a_booted_host(tmp_path):
    failures = []
    with guests.booted(tmp_path) as guest:
        package = build_package(tmp_path)
        guest.wait_for_boot()
        drop_in = "/etc/systemd/system/agentuser-gc.timer.d/test.conf"
        guest.sh("root", f"install -D -m 644 /dev/stdin {drop_in}", input=ONLY_AT_BOOT)
        install = "cat > /tmp/agentuser.deb; SUDO_USER=alice dpkg --install /tmp/agentuser.deb"
        guest.sh("root", install, input=package.read_bytes())
        assert guest.sh("root", "agentuser setup") == "this host is set up already"
        for step in STEPS:
            began = time.monotonic()
            try:
                step(guest)
            except Exception:
                failures.append(traceback.format_exc())
                print(failures[-1], flush=True)
            print(f"{step.__name__}: {time.monotonic() - began:.0f} s", flush=True)
    assert not failures, "\n".join(failures)
