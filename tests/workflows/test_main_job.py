import grp
import json
import os
import pwd
import socket

import psutil
import pytest

from agentuser import __version__, layout
from support.shell import Shell, can, refusal


def test_grant_run_destroy(alice, project, snapshot):
    before = snapshot(alice.home)
    alice.au("grant", "./proj", "rw")
    agent = alice.json("show")
    assert f"user:{agent['user']}:rwx" in alice.call("getfacl", "proj").stdout
    done = alice.run("id; echo hi > new.txt; cat ../notes.txt", cwd="proj", check=False)
    identity = f"{agent['uid']}({agent['user']})"
    assert done.stdout == f"uid={identity} gid={identity} groups={identity}\n"
    assert done.returncode == 1 and "notes.txt" in done.stderr and done.stderr.count("agentuser:") == 1
    assert done.stderr.endswith("agentuser: 1 file changed; see agentuser diff\n")
    assert (project / "new.txt").stat().st_uid == alice.uid

    alice.au("destroy", "default")
    after = snapshot(alice.home)
    assert after.pop("proj/new.txt") == ("-rw-r--r--", alice.uid, alice.gid, None, None)
    assert after == before
    assert agent["user"] not in {entry.pw_name for entry in pwd.getpwall()}
    assert agent["user"] not in {entry.gr_name for entry in grp.getgrall()}
    assert not os.path.exists(agent["home"])


def test_a_new_agent_has_no_network(alice):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f'python3 -c "import socket; socket.create_connection({server.getsockname()})"'
        alice.sh(connect)
        assert not can(alice, connect, cwd=None)


def test_git_works_under_the_owners_name(alice, project):
    settings = (project / ".git/config").read_bytes(), (alice.home / ".gitconfig").read_bytes()
    alice.write("proj/.env", "KEY=1\n")
    alice.au("grant", "proj", "rw")
    alice.run("echo more >> README.md && git add -A && git commit -qm change", cwd="proj")
    authors = alice.sh("git log --format='%an <%ae>'", cwd="proj").stdout.splitlines()
    assert len(authors) == 2 and authors[0] == authors[1]
    assert alice.sh("git status --short; git fsck", cwd="proj").stdout == "?? .env\n"
    assert settings == ((project / ".git/config").read_bytes(), (alice.home / ".gitconfig").read_bytes())


def test_run_rm_leaves_only_the_work(alice, project, snapshot):
    before = snapshot(project)
    user = alice.run("id -un; echo hi > new.txt", "--rm", cwd="proj").stdout.strip()
    assert alice.json("list")["agents"] == [] and user not in {entry.pw_name for entry in pwd.getpwall()}
    assert snapshot(project) == before | {"new.txt": ("-rw-r--r--", alice.uid, alice.gid, None, None)}


@pytest.mark.parametrize("folder", ["", "/"])
def test_run_rm_never_grants_a_home_or_the_root(alice, project, folder):
    done = alice.run(f"pwd; cat {alice.home}/notes.txt", "--rm", cwd=folder, check=False)
    assert done.returncode == 1 and done.stdout.startswith(layout.AGENTS_DIR) and "own home" in done.stderr


def test_options_of_run_last_for_that_run(alice, project, snapshot):
    before = snapshot(project)
    first = Shell(alice, "--grant", "proj:rw")
    assert first.can(f"echo more >> {project}/README.md")
    assert not can(alice, f"cat {project}/README.md", cwd=None)
    first.end()
    assert snapshot(project) == before and alice.json("show")["grants"] == []


def test_changes_are_idempotent(alice, project):
    for command in ("create a", "grant proj r -a a", "deny proj/src -a a", "revoke proj -a a", "destroy a"):
        assert [alice.json(*command.split())["changed"] for _ in range(2)] == [True, False], command
    assert alice.json("gc")["changed"] is False


def test_the_agent_is_chosen_by_option_or_variable(alice):
    user = alice.json("create", "b")["user"] + "\n"
    assert alice.au("run", "id", "-un", env={"AGENTUSER_AGENT": "b"}).stdout == user
    assert alice.au("-a", "b", "run", "id", "-un").stdout == user
    assert alice.au("run", "id", "-un").stdout != user
    assert "agentuser create c" in refusal(alice.au("run", "-a", "c", "true", check=False), 125)


def test_uids_are_never_reused(alice):
    uids = []
    for _ in range(3):
        uids.append(alice.json("create", "again")["uid"])
        alice.au("destroy", "again")
    assert len(set(uids)) == 3


def test_names_that_look_alike_get_accounts_of_their_own(alice):
    names = ["a.b", "a-b", "A_b", "x" * 63 + "1", "x" * 63 + "2"]
    assert len({alice.json("create", name)["user"] for name in names}) == len(names)


def test_ps_shows_and_stop_ends_an_agents_processes(alice):
    shell = Shell(alice)
    shell.do("sleep 1000 &")
    agent = alice.json("show")
    outside = psutil.Popen(["sleep", "1001"], user=agent["uid"])
    assert "sleep 1000" in alice.au("ps").stdout
    stopped = alice.json("stop")
    assert (len(stopped["sessions"]), stopped["processes"]) == (1, 1)
    assert shell.end()[0] == 143 and outside.wait(10) == -9
    assert alice.json("ps")["agents"] == [] and alice.json("stop")["changed"] is False


def test_destroy_ends_running_sessions(alice, project):
    alice.au("grant", "proj", "rw")
    shell = Shell(alice, cwd="proj")
    shell.do("echo hi > new.txt; trap '' TERM")
    alice.au("destroy", "default")
    code, said = shell.end()
    assert code == 143 and "destroyed" in said and (project / "new.txt").stat().st_uid == alice.uid


def test_an_expired_agent_is_destroyed_with_its_session(alice, wait_for):
    alice.au("create", "brief", "--ttl", "1h")
    shell = Shell(alice, "-a", "brief")
    user = alice.json("create", "brief", "--ttl", "1s")["user"]
    shell.process.wait(60)
    assert "expired" in shell.end()[1]
    wait_for(lambda: user not in {entry.pw_name for entry in pwd.getpwall()})


def test_every_change_and_session_is_logged(alice, project):
    alice.au("grant", "proj", "r")
    alice.au("grant", "missing", "r", check=False)
    alice.run("exit 3 # a-secret-argument", "--env", "KEY=a-secret-value", check=False)
    records = alice.json("log")["records"]
    assert {(record["actor"], record["agent"]) for record in records} == {(alice.name, "default")}
    assert [(record["action"], record["result"][:6]) for record in records] == [
        ("grant", "ok"),
        ("create", "ok"),
        ("grant", "failed"),
        ("run", "ok"),
        ("exit", "exit 3"),
    ]
    assert records[0]["detail"] == {"path": str(project), "rights": "r"}
    assert "a-secret" not in json.dumps(records)
    assert [record["action"] for record in alice.json("log", "--denied")["records"]] == ["grant"]


def test_the_log_reaches_syslog_and_sudo_logs_no_value(alice):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind("/dev/log")
        try:
            process = alice.start("run", "--env", "KEY=a-secret-value", "true")
            daemon.settimeout(60)
            heard = ""
            while "action=exit" not in heard:
                heard += daemon.recv(9000).decode() + "\n"
        finally:
            os.unlink("/dev/log")
    assert process.wait(60) == 0
    assert f"actor={alice.name}" in heard and layout.MONITOR in heard and "a-secret" not in heard


def test_version_help_and_completion(alice):
    assert alice.au("--version").stdout == f"agentuser {__version__}\n"
    assert "--grant PATH:RIGHTS" in alice.au("run", "--help").stdout
    assert "--include-private" in alice.au("grant", "--help").stdout
    for line, offered in (("agentuser gra", "grant"), ("agentuser run --tim", "--timeout")):
        words = {
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
            "_AGENTUSER_COMPLETE": "complete_bash",
        }
        assert alice.au(env=words).stdout.split() == [offered]


def test_run_imports_neither_typer_nor_sh_and_walks_no_tree(alice, project, root):
    alice.au("grant", "proj", "rw")
    trace = "/tmp/launch.trace"
    traced = ["strace", "-f", "-y", "-o", trace, "-e", "trace=openat,getdents64,execve", "-u", alice.name]
    root.call(*traced, layout.LAUNCHER, "run", "--no-checkpoint", "--", "/bin/true", cwd=project)
    with open(trace) as file:
        before, started, _ = file.read().partition('execve("/bin/true"')
    assert started and "/agentuser/service/" in before
    assert "/typer/" not in before and "/sh.cpython" not in before and "/sh/" not in before
    assert f"{project}/src" not in before
