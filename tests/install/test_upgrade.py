"""What was stored under state format 1 opens whole, and its sessions go on."""

import contextlib
import itertools
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

from agentuser import layout
from support import CHECKOUT, snapshot, wait_for, world
from support.installs import install_release
from support.remote import Shell

OWNER = 20000  # alice, in state-1.sql
VIEWS = ("list",), ("secret", "list"), ("exposure", "-a", "worker"), ("review", "-a", "worker"), ("log",)


def restore(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(Path(__file__).with_name("state-1.sql").read_text())
    os.chmod(path, 0o600)
    return str(path)


def upgrade(host):
    return host.root.call(sys.executable, "-B", "-m", "agentuser", "setup", cwd=CHECKOUT).stdout


def fill(user):
    """Something in every table. The project's `shared` needs the journal."""
    world.make_project(user)
    user.sh(
        f"""set -e; export AGENTUSER_AGENT=worker; mkdir proj/closed
        agentuser create gone; agentuser destroy gone; agentuser create worker --ttl 30d
        agentuser grant proj rwx; agentuser deny proj/closed; agentuser net allow example.test
        agentuser net publish {user.uid}
        echo value-of-{user.name} | agentuser secret add api --host api.example.test --env KEY
        agentuser secret add cli --command 'echo minted'
        agentuser token issue api --ttl 2h; agentuser token issue cli --reveal --ttl 2h
        cd proj; agentuser run -- sh -c 'echo >Makefile; getent hosts refused.test || true'"""
    )


def views(user):
    return [user.json(*view) for view in VIEWS]


def differences(before, now, path=""):
    """A later version may add fields, and change nothing else."""
    if isinstance(before, dict) and isinstance(now, dict):
        pairs = [(key, item, now.get(key, "missing")) for key, item in before.items()]
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        pairs = zip(itertools.count(), before, now)
    else:
        return [] if before == now else [f"{path}: {before} is now {now}"]
    return [found for key, old, new in pairs for found in differences(old, new, f"{path}/{key}")]


@pytest.fixture
def released(fresh_host):
    """Two owners of the release, each with its project as it was before any grant."""
    install_release(fresh_host)
    users = fresh_host.add_user("alice"), fresh_host.add_user("bob")
    yield users
    for user in users:
        user.end_processes()


def test_two_owners_state_moves_whole_while_a_session_runs(fresh_host, released):
    alice, bob = released
    for user in released:
        fill(user)
    shell = Shell(alice, "-a", "worker", cwd="proj")
    before = [views(user) for user in released]
    assert "upgrade the state" in upgrade(fresh_host)
    assert differences(before, [views(user) for user in released]) == []
    assert "already" in upgrade(fresh_host)

    # The session has yet to load its walker, and it keeps its rules, its gateway and its watcher.
    assert shell("echo new >new; echo >.envrc; getent hosts late.test; cat README.md") == "# README.md"
    wait_for(fresh_host.path(alice.home / "proj/.envrc.disarmed").exists)
    assert "stays as it is" in alice.au("net", "allow", "more.test", "-a", "worker").stderr
    assert bob.run("echo $KEY", "-a", "worker").stdout.startswith("agentuser_")
    assert alice.json("create", "third")["uid"] > max(agent[0]["agents"][0]["uid"] for agent in before)
    shell.send("exit 7")
    assert "internal error" not in shell.close() and shell.process.returncode == 7
    assert fresh_host.path(alice.home / "proj/new").stat().st_uid == alice.uid

    records = alice.json("log")["records"]
    assert "late.test" in str(records) and "exit 7" in str(records) and "was lost" not in str(records)
    assert ".envrc" in str(alice.json("review", "-a", "worker")["risks"])
    assert b"value-of" not in fresh_host.path(layout.FORMAT_1_STATE).read_bytes()
    for user in released:
        again = "secret", "add", "api", "--host", "api.example.test", "--env", "KEY"
        assert not user.json(*again, input=f"value-of-{user.name}")["changed"]
        user.au("destroy", "worker")
        with_acls = [name for name, found in snapshot(fresh_host.path(user.home)).items() if any(found[3:])]
        assert with_acls == ["proj/shared"]
        assert user.sh("getfacl -cE proj/shared").stdout.split()[1:4] == [
            "user:daemon:rw-",
            "group::r--",
            "mask::r--",
        ]

    older = fresh_host.root.call(
        sys.executable, "-B", "-m", "agentuser", "list", cwd="/srv/release", check=False
    )
    assert "from a newer agentuser" in older.stderr


@pytest.mark.parametrize("command", [("revoke", "proj"), ("net", "revoke", "example.test"), ("stop",)])
def test_taking_something_away_ends_a_session_of_the_release(fresh_host, released, command):
    alice, _ = released
    project = fresh_host.path(world.make_project(alice))
    before = snapshot(project)
    alice.sh("agentuser grant proj rwx && agentuser net allow example.test")
    shell = Shell(alice, cwd="proj")
    shell("echo new >new")
    upgrade(fresh_host)
    assert shell("cat new") == "new"
    alice.au(*command)
    assert not fresh_host.root.sh(f"pgrep -u au-{alice.name}-default", check=False).stdout
    assert "the session was ended" in shell.close()
    alice.au("revoke", "proj")
    after = snapshot(project)
    assert after.pop("new")[1:] == (alice.uid, alice.gid, None, None) and after == before


def test_a_kill_at_any_step_of_the_upgrade_loses_nothing(fresh_host, released, request):
    for user in released:
        fill(user)
    before, root = [views(user) for user in released], fresh_host.root
    root.sh(f"cp -a {layout.STATE_DIR} /srv/state")
    upgrade(fresh_host)
    stride, kills = (
        request.config.getoption("--stride") or (1 if request.config.getoption("--full") else 7),
        0,
    )
    program = f"{layout.INSTALL}/bin/python", "-c", "from agentuser.install.upgrade import upgrade; upgrade()"
    for call in ("fsync,fdatasync", "/^rename", "/chown", "/^unlink"):
        for number in itertools.count(1 + stride // 3, stride):
            root.sh(f"cd {layout.STATE_DIR} && rm -rf ./* && cp -a /srv/state/. .")
            inject = f"inject={call}:signal=KILL:when={number}"
            if not root.call("strace", "-o", "/dev/null", "-e", inject, *program, check=False).returncode:
                break
            kills += 1
            user = released[kills % 2]
            assert differences(before[kills % 2], views(user)) == [], inject
    assert kills > 4


def test_a_damaged_file_of_format_1_is_named_and_left_as_it_is(fresh_host, tmp_path):
    path = fresh_host.path(layout.FORMAT_1_STATE)
    good = Path(restore(tmp_path / "old.db")).read_bytes()
    fresh_host.install()
    for bad in (b"", b"noise" * 1000, good[:5000]):
        path.write_bytes(bad)
        assert f"{layout.FORMAT_1_STATE} is damaged" in fresh_host.root.au("list", check=False).stderr
        assert path.read_bytes() == bad and not fresh_host.path(layout.LEDGER).exists()
    path.write_bytes(good)
    assert len(fresh_host.root.json("list")["agents"]) == 2


def test_format_1_opens_whole_at_the_first_command(fresh_host, tmp_path):
    fresh_host.install()
    root = fresh_host.root
    root.sh(f"useradd --no-log-init --uid {OWNER} alice")
    shutil.copy(restore(tmp_path / "old.db"), fresh_host.path(layout.FORMAT_1_STATE))

    def ask(*args):
        return root.json(*args, "--owner", "alice")

    agents = {agent["name"]: agent for agent in ask("list")["agents"]}
    worker, helper = agents.pop("worker"), agents.pop("helper")
    assert not agents and (helper["ttl"], helper["expires"]) == (30 * 86400, "2100-01-01T00:00:00Z")
    assert [
        (g["path"], g["rights"], g["unprotect"], g["sensitive"]) for g in worker["grants"] + helper["grants"]
    ] == [
        ("/home/alice/proj", "rwx", [".envrc"], False),
        ("/home/alice/data", "r", [], True),
    ]
    assert worker["denies"] == [{"path": "/home/alice/proj/docs"}]
    assert {(n["host"], n["local"]) for n in worker["net"]} == {
        ("example.test", False),
        ("db.example.test:5432", True),
    }
    assert [item["port"] for item in worker["published"]] == [3000]
    assert [(t["secret"], t["issuer"], t["allow"], t["reveal"]) for t in worker["tokens"]] == [
        ("api", "fixed", ["GET /v1/*"], False),
        ("cli", "command", [], True),
    ]
    same = "secret", "add", "api", "--host", "api.example.test", "--env", "API_KEY", "--owner", "alice"
    assert not root.json(*same, input="not-a-real-secret")["changed"]
    assert "Makefile" in str(ask("review", "-a", "worker"))
    assert "/home/alice/proj" in str(ask("exposure", "-a", "worker"))
    assert {"create", "grant", "run", "lookup"} <= {record["action"] for record in ask("log")["records"]}
    assert ask("create", "third")["uid"] > max(worker["uid"], helper["uid"])
