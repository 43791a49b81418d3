"""`exec`, `run --detach`, and sessions held from Python."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil

from agentuser import layout
from agentuser.store.places import Places
from support import wait_for, world
from support.shell import refusal
from support.terminal import open_terminal_fixture  # noqa: F401

PYTHON = f"{layout.INSTALL}/bin/python"
# It logs each request, and so dies if nobody reads its output.
SERVER = "python3 -u -m http.server -b 127.0.0.1 5173"
FETCH = (
    "curl -fsS --retry 50 --retry-connrefused --retry-delay 0 --retry-max-time 30 localhost:5173/README.md"
)


def join(user, script, *options, **more):
    return user.au("exec", *options, "--", "sh", "-c", script, **{"cwd": "proj", "check": False, **more})


def sleepers(seconds):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", str(seconds)]]


def test_a_joined_command_is_part_of_the_session(alice, project):
    alice.write("proj/.env", "KEY=real")
    assert "no session in this folder" in refusal(join(alice, "true"), 125)
    name = alice.au("run", "--rm", "-d", "-e", "FIRST=1", cwd=project).stdout.strip()
    assert join(alice, f"echo kept > /tmp/note; {SERVER} &").returncode == 0
    done = join(
        alice, f"{FETCH}; {FETCH}; cat /tmp/note -; echo $FIRST$SECOND >&2", "-e", "SECOND=2", input="in"
    )
    assert done.stdout == "# proj\n# proj\nkept\nin" and done.stderr.endswith("12\n")
    confined = f"! grep real .env && ! ls {alice.home}/notes.txt && ! unshare -r true && chmod +x README.md"
    assert join(alice, f"{confined} && echo new > new").returncode == 0
    assert join(alice, "pwd", cwd="proj/src").stdout == f"{project}/src\n"
    elsewhere = join(alice, "pwd", "-a", name, cwd=None)
    assert elsewhere.stdout == f"{project}\n" and "is not granted" in elsewhere.stderr
    assert [join(alice, script).returncode for script in ("exit 7", "kill -TERM $$")] == [7, 143]
    assert alice.au("exec", "missing", cwd=project, check=False).returncode == 127
    assert alice.sh("agentuser exec sh -c 'yes & sleep 0.1' >/dev/null", cwd=project).returncode == 0
    assert join(alice, "kill $(pgrep -x yes)").returncode == 0
    assert alice.sh("agentuser exec -n yes | head -1", cwd=project).stdout == "y\n"

    escaping = "(setsid sleep 701 &); trap '' TERM; sleep 701"
    assert join(alice, escaping, "--timeout", "1s").returncode == 124 and not sleepers(701)
    killed = alice.start("exec", "sh", "-c", escaping, cwd=project)
    wait_for(lambda: len(sleepers(701)) == 2)
    killed.kill()
    wait_for(lambda: not sleepers(701))

    last = alice.start("exec", "sleep", "702", cwd=project)
    wait_for(lambda: sleepers(702))
    alice.au("stop", name)
    assert "the session was ended" in last.communicate()[1] and last.returncode == 143
    wait_for(lambda: not alice.json("list")["agents"])
    assert (project / "new").stat().st_uid == alice.uid
    logged = [one["detail"]["command"] for one in alice.json("log")["records"] if one.get("action") == "exec"]
    assert {"sh", "yes", "missing", "sleep"} == set(logged)


def test_only_the_owner_and_root_can_join(alice, bob, root, project):
    alice.au("run", "--rm", "--bare", "-d", cwd=project)
    (session,) = alice.json("ps")["agents"][0]["sessions"]
    path = f"{Places(alice.uid).session(session['id'])}/join"
    assert root.au("exec", "--owner", alice.name, "--session", session["id"], "id", "-un").stdout[:3] == "au-"
    assert "only root" in refusal(bob.au("exec", "--owner", alice.name, "true", check=False), 125)
    connect = f"python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{path}\")'"
    alice.sh(connect)
    assert "PermissionError" in join(alice, connect).stderr
    assert "PermissionError" in bob.sh(connect, check=False).stderr
    os.chmod(path, 0o666)  # the supervisor checks too
    script = f"""from agentuser.client import join
print(join.run({alice.uid}, {session["id"]}, ["true"], "{project}", {{}}, None, (0, 1, 2), print))"""
    assert "only its owner and root" in bob.call(PYTHON, "-c", script, check=False).stderr
    assert alice.call(PYTHON, "-c", script).stdout == "0\n"


def test_a_revoke_binds_a_joined_command_and_several_sessions_are_listed(alice, project):
    alice.au("grant", "notes.txt", "r")
    for _ in range(2):
        alice.au("run", "-d", cwd=project)
    first, second = (one["id"] for one in alice.json("ps")["agents"][0]["sessions"])
    assert f"{first} of default" in (said := refusal(join(alice, "true"), 125)) and f"{second} of" in said
    script = f"exec 3< {alice.home}/notes.txt; echo open; exec sleep 600"
    holder = alice.start("exec", "--session", first, "sh", "-c", script)
    assert holder.stdout.readline() == "open\n"
    alice.au("revoke", "notes.txt")
    assert holder.wait() == 137 and join(alice, f"! cat {alice.home}/notes.txt").returncode == 0


def test_a_detached_session_outlives_its_terminal_and_keeps_bounded_output(alice, project, open_terminal):
    assert alice.au("run", "--rm", "-d", "missing", cwd=project, check=False).returncode == 127
    assert alice.json("list")["agents"] == []
    alice.au("grant", project, "rw")
    terminal = open_terminal(alice, cwd=project)
    work = """until test -e go; do sleep 0.05; done; seq 2000000
        agentuser ask example.test; echo answered; sleep 600"""
    terminal.type(f"agentuser run -d -- sh -c '{work}'")
    assert terminal.status() == 0
    terminal.close()
    (session,) = alice.json("ps")["agents"][0]["sessions"]
    assert session["output"] in alice.au("ps").stdout
    alice.write("proj/go", "")
    alice.au("approve", wait_for(lambda: alice.json("approve", "--list")["requests"])[0]["id"])
    wait_for(lambda: "answered" in alice.call("tail", "-3", session["output"]).stdout)
    assert 2 << 20 < Path(session["output"]).stat().st_size <= 4 << 20
    alice.au("stop")
    wait_for(lambda: "the session was ended" in alice.call("tail", session["output"]).stdout)


def test_a_joined_shell_has_a_terminal_of_its_own(alice, project, open_terminal):
    alice.au("run", "--rm", "-d", cwd=project)
    terminal = open_terminal(alice, cwd=project)
    terminal.type(f"agentuser exec -- sh -c 'tty; stty size; {SERVER} &'")
    assert terminal.status() == 0 and "40 120" in terminal.lines() and "/dev/pts/0" in terminal.lines()
    assert join(alice, f"{FETCH}; {FETCH}").stdout == "# proj\n" * 2
    terminal.type("agentuser exec sleep 703")
    wait_for(lambda: sleepers(703))
    terminal.press("C-c")
    assert terminal.status() == 130
    terminal.type("agentuser exec sh -c 'trap \"\" HUP; sleep 704'")
    wait_for(lambda: sleepers(704))
    terminal.close()
    wait_for(lambda: not sleepers(704))


LIKE_SUBPROCESS = """
import concurrent.futures, json, os, subprocess, tempfile, types
from subprocess import DEVNULL, PIPE, STDOUT
from agentuser.api import Client

def outcomes(run, popen):
    def attempt(*args, **options):
        try:
            done = run(*args, **options)
            return done.returncode, done.stdout, done.stderr
        except subprocess.SubprocessError as error:
            return type(error).__name__, error.output
        except OSError as error:
            return type(error).__name__, error.filename
    yield attempt(["sh", "-c", "cat; echo no >&2; exit 124"], input=b"\\xff" * 300_000, capture_output=True)
    yield attempt("pwd; echo $A; printf 'a\\\\r\\\\n' >&2", shell=True, cwd="src", env={"A": "b"},
                  stdout=PIPE, stderr=STDOUT, text=True)
    yield attempt(["sh", "-c", "echo early; exec sleep 705"], capture_output=True, timeout=2)
    yield attempt(["sh", "-c", "kill -TERM $$"])
    yield attempt(["false"], check=True)
    yield attempt(["missing"])
    yield attempt(["./README.md"])
    yield attempt(["true"], cwd=os.path.abspath("missing"))
    with tempfile.TemporaryFile() as file, open("README.md") as given:
        yield attempt(["cat"], stdin=given, stdout=file, stderr=DEVNULL), os.pread(file.fileno(), 99, 0)
    with popen(["cat"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as cat:
        cat.stdin.write("one\\n")
        yield cat.stdout.readline(), cat.poll()
        cat.kill()
        yield cat.wait(), cat.stdout.read()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield list(pool.map(lambda n: attempt(["echo", str(n)], capture_output=True), range(40)))

with Client().throwaway({".": "rwx"}, ttl=600.5) as agent, agent.session(timeout=300.5) as session:
    inside = list(outcomes(session.run, session.popen))
    outside = list(outcomes(subprocess.run, subprocess.Popen))
    print(json.dumps([repr(pair)[:400] for pair in zip(inside, outside, strict=True) if pair[0] != pair[1]]))
    print(session.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout.count("sleep"))
print(Client().run(["sleep", "600"], timeout=1.5).returncode)
"""


def test_run_and_popen_behave_as_those_of_subprocess(alice, project):
    differences, sleeping, code = alice.call(PYTHON, "-c", LIKE_SUBPROCESS, cwd=project).stdout.splitlines()
    assert (json.loads(differences), sleeping, code) == ([], "0", "124")


def test_a_session_from_python_has_one_checkpoint_and_ends_with_its_process(alice, project):
    script = """import sys
from agentuser.api import Client
client = Client()
with client.session(rm=True) as session:
    for named in ({}, {}, {"session": session.id}):
        session.run("test ! -e made; echo changed > README.md; echo new > made", shell=True, check=True)
        client.undo(**named)
        print(session.run("cat README.md; ls made", shell=True, capture_output=True).stdout, flush=True)
    session.popen(["sleep", "600"])
    sys.stdin.read()"""
    harness = alice.spawn(PYTHON, "-c", script, cwd=project)
    assert [harness.stdout.readline() for _ in range(3)] == ["b'# proj\\n'\n"] * 3, harness.stderr.read()
    harness.send_signal(signal.SIGKILL)
    wait_for(lambda: not world.agents_processes() and not alice.json("list")["agents"])


def test_agents_serve_on_the_same_port_behind_different_ones(alice, project):
    alice.write(".config/agentuser/profiles/web.toml", 'publish = ["4312:5173"]')
    alice.write("fleet.toml", '[agents.three]\npublish = ["4313:5173"]\n')
    assert [alice.json("apply", "fleet.toml")["changed"] for _ in range(2)] == [True, False]
    sessions = {
        4311: ["--rm", "--publish", "4311:5173"],
        4312: ["--rm", "--profile", "web"],
        4313: ["-a", "three"],
    }
    for port, options in sessions.items():
        alice.au(
            "run", "-d", *options, "sh", "-c", f"cd /tmp; echo {port} > README.md; {SERVER}", cwd=project
        )

    def page(port):
        return alice.sh(f"curl -fsS localhost:{port}/README.md", check=False).stdout

    for port in sessions:
        wait_for(lambda port=port: page(port) == f"{port}\n")
    assert socket.socket().connect_ex(("127.0.0.1", 5173))
    assert alice.json("net", "publish", "4313:5174", "-a", "three")["session_port"] == 5174 and not page(4313)
    assert "4313:5174" in alice.au("net", "list", "-a", "three").stdout
    assert "is not a port" in refusal(alice.au("net", "publish", "1:2:3", check=False), 2)
