"""What each released version stored opens whole, and an upgrade never runs over its sessions."""

import contextlib
import itertools
import json
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

from agentuser import layout
from support import CHECKOUT, snapshot, world
from support.copies import contents
from support.host import make_project
from support.installs import RELEASES, install_release
from support.remote import Shell

OWNER = 20000  # alice, in state-1.sql
VIEWS = ("list",), ("secret", "list"), ("exposure", "-a", "worker"), ("review", "-a", "worker"), ("log",)


def restore(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(Path(__file__).with_name("state-1.sql").read_text())
    os.chmod(path, 0o600)
    return str(path)


def upgrade(host, *args, **options):
    return host.root.call(sys.executable, "-B", "-m", "agentuser", "setup", *args, cwd=CHECKOUT, **options)


def use_the_old_uid_range(host):
    """So that a new agent shows whether the uids that a release gave out are remembered."""
    host.root.sh(
        f"mkdir -p {layout.CONFIG_DIR}; echo 'uid_range = [1879048192, 2147352575]' >{layout.CONFIG}"
    )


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


def views(user, *more):
    return [user.json(*view) for view in (*VIEWS, *more)]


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
def owners_of(fresh_host):
    """owners_of(version) installs that release, and makes two members."""
    users = []

    def install(version):
        install_release(fresh_host, version)
        users.extend(map(fresh_host.add_user, ("alice", "bob")))
        return users

    yield install
    for user in users:
        user.end_processes()


def assert_secrets_and_grants_still_work(host, user):
    """For what `fill` stored. It ends by destroying the agent."""
    assert user.run("echo $KEY", "-a", "worker").stdout.startswith("agentuser_")
    again = "secret", "add", "api", "--host", "api.example.test", "--env", "KEY"
    assert not user.json(*again, input=f"value-of-{user.name}")["changed"]
    user.au("destroy", "worker")
    with_acls = [name for name, found in snapshot(host.path(user.home)).items() if any(found[3:])]
    assert with_acls == ["proj/shared"]
    assert user.sh("getfacl -cE proj/shared").stdout.split()[1:4] == [
        "user:daemon:rw-",
        "group::r--",
        "mask::r--",
    ]


def test_two_owners_state_of_0_1_moves_whole(fresh_host, owners_of):
    alice, _ = owners = owners_of("0.1.0")
    for user in owners:
        fill(user)
    before = [views(user) for user in owners]
    assert "upgrade the state" in upgrade(fresh_host).stdout
    assert differences(before, [views(user) for user in owners]) == []
    assert "already" in upgrade(fresh_host).stdout

    assert alice.json("create", "small")["uid"] < 1 << 21  # it fits into a ustar archive
    use_the_old_uid_range(fresh_host)
    assert alice.json("create", "third")["uid"] > max(seen[0]["agents"][0]["uid"] for seen in before)
    assert b"value-of" not in fresh_host.path(layout.FORMAT_1_STATE).read_bytes()
    for user in owners:
        assert_secrets_and_grants_still_work(fresh_host, user)
    older = fresh_host.root.call(
        sys.executable, "-B", "-m", "agentuser", "list", cwd="/srv/release", check=False
    )
    assert "from a newer agentuser" in older.stderr


def test_two_owners_state_of_0_2_opens_whole_with_checkpoints_and_drafts(fresh_host, owners_of):
    alice, bob = owners = owners_of("0.2.0")
    outside = fresh_host.path("/srv/data")
    fresh_host.root.sh(
        f"mkdir -p /srv/data/in; echo kept >/srv/data/in/file; chown -R {alice.name}: /srv/data"
    )
    outside_before = snapshot(outside)
    wrecked, drafted = make_project(alice, "wrecked"), make_project(bob, "drafted")
    first = contents(fresh_host.path(wrecked))
    for user in owners:
        fill(user)
    alice.au("grant", "-a", "worker", "/srv/data", "rw")
    alice.run("echo second >>README.md", "--rm", cwd=wrecked)
    second = contents(fresh_host.path(wrecked))
    alice.run("rm -r src .git; echo junk >junk", "--rm", cwd=wrecked)
    work = "sed -i '1i agent' README.md; git commit -qam Work; echo new >new"
    work += "; for n in 1 2; do echo $n >README.md; git stash -q; done; mkdir src/build; touch src/build/plan"
    bob.run(work, "--draft", "-a", "fixer", cwd=drafted)
    bob.sh("echo owner >>src/main.py", cwd=drafted)

    before = [views(user, ("checkpoints",)) for user in owners]
    assert "system.posix_acl_default" in os.listxattr(outside / "in")
    assert f"install {layout.INSTALL}" in upgrade(fresh_host).stdout
    assert "system.posix_acl_default" not in os.listxattr(outside / "in")
    for view in before:  # the one field whose value the upgrade changes
        holders = [one for shown in view for one in (shown, *shown.get("agents", ()))]
        for grant in (grant for holder in holders for grant in holder.get("grants", ())):
            grant["no_inherit"] = True
    assert differences(before, [views(user, ("checkpoints",)) for user in owners]) == []

    assert alice.json("undo", cwd=wrecked)["skipped"] == []
    assert contents(fresh_host.path(wrecked)) == second
    earlier = sorted(one["session"] for one in before[0][-1]["checkpoints"])[-2]
    assert alice.json("undo", "--session", earlier, cwd=wrecked)["skipped"] == []
    assert contents(fresh_host.path(wrecked)) == first

    assert not fresh_host.path(drafted / "new").exists()
    bob.au("accept", "-a", "fixer", cwd=drafted)
    seen = bob.sh("cat README.md new src/main.py; git log --format=%s", cwd=drafted).stdout
    assert seen == 'agent\n# proj\nnew\nprint("hello")\nowner\nWork\nFirst commit\n'
    assert bob.sh("ls src/build; git branch | grep -c stash", cwd=drafted).stdout == "plan\n2\n"
    bob.au("destroy", "fixer")

    assert alice.run("cat /srv/data/in/file; echo >/srv/data/in/new", "-a", "worker").stdout == "kept\n"
    for user in owners:
        assert user.run("cat $AGENTUSER_TOKENS/cli", "-a", "worker").stdout.strip() == "minted"
        assert_secrets_and_grants_still_work(fresh_host, user)
    outside_after = snapshot(outside)
    assert outside_after.pop("in/new")[1:] == (alice.uid, alice.gid, None, None)
    assert outside_after == outside_before


@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.matrix("0.2.0")
def test_sessions_of_a_release_stop_an_upgrade_unless_it_may_end_them(fresh_host, owners_of, version):
    alice, bob = owners_of(version)
    project = fresh_host.path(world.make_project(alice))
    before = snapshot(project)
    alice.au("grant", "proj", "rwx")
    lasting, throwaway = Shell(alice, cwd="proj"), Shell(bob, "--rm", cwd=make_project(bob))
    for shell in (lasting, throwaway):
        shell("echo new >new")
    list_install = f"find {layout.INSTALL} {layout.SUDOERS} -printf '%p %m %i\\n'; ls -A /opt"
    installed = fresh_host.root.sh(list_install).stdout

    for args in ([], ["--dry-run"]):
        refused = upgrade(fresh_host, *args, check=False)
        assert refused.returncode == 1 and "--end-sessions" in refused.stderr
        assert f"{alice.name}'s agent default" in refused.stderr and f"{bob.name}'s agent" in refused.stderr
    foretold = json.loads(upgrade(fresh_host, "--end-sessions", "--dry-run", "--json").stdout)["changes"]
    if version == "0.1.0":  # root can also use a checkout without `setup`
        listing = fresh_host.root.call(sys.executable, "-m", "agentuser", "list", cwd=CHECKOUT, check=False)
        assert "still uses the state" in listing.stderr and not fresh_host.path(layout.LEDGER).exists()
    assert fresh_host.root.sh(list_install).stdout == installed
    assert lasting("cat new") == throwaway("cat new") == "new"

    assert json.loads(upgrade(fresh_host, "--end-sessions", "--json").stdout)["changes"] == foretold
    assert sum(change.startswith("end session") for change in foretold) == 2
    assert not fresh_host.root.sh("pgrep agentuser-run", check=False).stdout
    for user, shell in ((alice, lasting), (bob, throwaway)):
        assert fresh_host.path(user.home / "proj/new").stat().st_uid == user.uid
        assert "the session was ended" in shell.close()
    assert bob.json("list")["agents"] == []
    assert "was lost" not in str(alice.json("log")["records"])
    assert alice.run("cat new", cwd="proj").stdout == "new\n"
    alice.au("revoke", "proj")
    after = snapshot(project)
    assert after.pop("new")[1:] == (alice.uid, alice.gid, None, None) and after == before


@pytest.mark.full
def test_a_kill_at_any_step_of_the_upgrade_loses_nothing(fresh_host, owners_of, request):
    released = owners_of("0.1.0")
    for user in released:
        fill(user)
    before, root = [views(user) for user in released], fresh_host.root
    root.sh(f"cp -a {layout.STATE_DIR} /srv/state")
    upgrade(fresh_host)
    stride, kills = request.config.getoption("--stride") or 1, 0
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
    use_the_old_uid_range(fresh_host)
    assert ask("create", "third")["uid"] > max(worker["uid"], helper["uid"])
