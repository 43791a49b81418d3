"""Many commands at once."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentuser.api import Client
from support import world


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("count", [6, pytest.param(30, marks=pytest.mark.full)])
def test_agents_on_one_tree_lose_no_entry_and_leave_none(alice, client, count):
    project = world.make_project(alice)
    alice.sh("for d in $(seq 10); do mkdir d$d; for f in $(seq 20); do : >d$d/f$f; done; done", cwd=project)
    before, names = world.files(project), [f"a{index}" for index in range(count)]

    def work(name):
        alice.au("create", name)
        alice.au("grant", "-a", name, project, "rwx")
        script = f"for f in d*/f*; do : >>$f; done; mkdir {name}; (umask 077; echo {name} >{name}/file)"
        alice.run(f"set -e; {script}", "-a", name, cwd=project)
        if name in leaving:
            alice.au("destroy", name)

    leaving, staying = names[::2], names[1::2]
    at_once(work, names)
    users = {name: client.show(name)["user"] for name in staying}
    found = world.files(project)
    for path in (path for path in found if path.startswith(("d", "a"))):
        _, owner, _, access, *_ = found[path]
        is_private = path.endswith("/file")  # so it is its maker's alone
        wanted = {user for name, user in users.items() if not is_private or path == f"{name}/file"}
        assert owner == alice.name, path
        assert {user for user, _ in (access.users if access else ())} - {alice.name} == wanted, path

    at_once(lambda name: alice.au("destroy", name), staying)
    found = world.files(project)
    for name in names:
        assert found.pop(name) == before["src"]
        assert found.pop(f"{name}/file")[1:] == (alice.name, alice.name, None, None, f"{name}\n".encode())
    assert (found, world.traces(alice)) == (before, [])


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.full)])
def test_many_sessions_work_at_once(alice, bob, count):
    """Two owners with two agents each. That is more watchers than the kernel usually allows one user."""
    agents = [(user, name) for user in (alice, bob) for name in ("one", "two")]
    projects = {user: world.make_project(user) for user in (alice, bob)}
    for user, name in agents:
        client = Client(owner=user.name)
        client.create(name)
        client.grant(projects[user], "rwx", agent=name)
    script = 'echo up; read word; echo "$word" >"file$word"'
    sessions = [
        user.start("run", "-a", name, "--", "sh", "-c", script, cwd="proj")
        for user, name in agents * (count // len(agents))
    ]
    for session in sessions:
        assert session.stdout.readline() == "up\n", session.stderr.read()
    assert sum(len(agent["sessions"]) for user in projects for agent in user.json("ps")["agents"]) == count

    for index, session in enumerate(sessions):
        print(index, file=session.stdin, flush=True)
    for session in sessions:
        stderr = session.communicate()[1]
        assert session.returncode == 0 and "failed" not in stderr, stderr
    for index, (user, _) in enumerate(agents * (count // len(agents))):
        made = projects[user] / f"file{index}"
        assert (made.stat().st_uid, made.read_text()) == (user.uid, f"{index}\n")
    assert not world.agents_processes() and "a session's folder" not in world.traces(alice)


@pytest.mark.parametrize("command", [("grant", "second", "rwx"), ("destroy", "default")], ids=lambda c: c[0])
def test_a_stopped_walk_blocks_no_other_owner(alice, bob, root, client, stepped, command):
    for user, path in ((alice, "proj"), (alice, "second"), (bob, "proj")):
        world.make_project(user, path)
    client.grant(alice.home / "proj", "rwx")
    with stepped(alice, *command) as walk:
        writes = (step for step in walk if step.what.startswith("os.setxattr"))
        for _ in range(3):
            next(writes)
        for process in (stopped := walk.processes()):
            process.send_signal(signal.SIGSTOP)
    try:
        bob.au("run", "--rm", "--", "touch", "made", cwd="proj", timeout=120)
        root.au("gc", timeout=120)
        assert len(alice.json("list", timeout=120)["agents"]) == (command[0] == "grant")
        assert walk.process.poll() is None
    finally:
        for process in stopped:
            process.send_signal(signal.SIGCONT)
    assert walk.finish().returncode == 0
    assert (bob.home / "proj/made").stat().st_uid == bob.uid


@pytest.mark.parametrize("victim", ["worker", "service"])
def test_a_walk_on_two_cores_survives_the_death_of_either(alice, client, stepped, victim):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is no worker on one core")
    alice.sh("for d in $(seq 30); do mkdir -p proj/$d; (cd proj/$d; seq 100 | xargs touch); done")
    project = alice.home / "proj"
    before, user = world.files(project), client.create("default")["user"]
    for command in (("grant", project, "rwx"), ("revoke", project)):
        with stepped(alice, *command) as walk:
            for step in walk:
                if step.role == "worker":
                    break
                if step.what.startswith("os.setxattr"):
                    walk.release()
            assert walk.kill(victim)
        client.gc()  # at once: a worker that lives on must not write after this
        assert (walk.finish().returncode == 0) == (victim == "worker")
        found = world.files(project)
        if victim == "worker" and command[0] == "grant":
            assert all(user in str(entry[3]) for entry in found.values())
        else:
            assert found == before
        client.grant(project, "rwx")
