"""Trees far deeper than PATH_MAX, the recursion limit and the usual limit on open files."""

import os
import subprocess
from pathlib import Path

import pytest

from agentuser.model import acl
from agentuser.store.places import Places
from support import world

LEVELS = 3000
_DIG = f"""python3 -c "
import os
for _ in range({LEVELS}):
    os.mkdir('%s', %d); os.chdir('%s')
for name in ('file', '.envrc', '.env'):
    open(name, 'w').write('bottom')
" """
_APPEND = f"""python3 -c "
import os
for _ in range({LEVELS}):
    os.chdir('%s')
for name, mode in (('file', 'a'), ('.envrc', 'a'), ('.env', 'r')):
    try:
        file = open(name, mode); print(name) if mode == 'a' or file.read() == 'bottom' else 0
    except OSError:
        pass
" """


def dig(name, mode=0o777):
    return _DIG % (name, mode, name)


def descend(top, name):
    """The owner, mode and ACL attributes of every level, and what the last one holds."""
    found, fd = set(), os.open(top, os.O_RDONLY)
    for _ in range(LEVELS):
        fd, above = os.open(name, os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
        found.add((os.fstat(fd).st_uid, os.fstat(fd).st_mode & 0o777, acl.DEFAULT in os.listxattr(fd)))
    bottom = {entry: os.stat(entry, dir_fd=fd).st_uid for entry in os.listdir(fd)}
    os.close(fd)
    return found, bottom


def test_a_deep_tree_is_granted_handed_back_and_revoked(alice):
    project = world.make_project(alice)
    alice.sh(dig("owners"), cwd=project)
    alice.au("grant", project, "rwx")
    assert descend(project, "owners")[0] == {(alice.uid, 0o775, False)}
    assert alice.run(_APPEND % "owners", cwd=project).stdout == "file\n"

    alice.run(dig("agents", 0o700), cwd=project)
    levels, bottom = descend(project, "agents")
    assert {uid for uid, _, _ in levels} == {alice.uid}
    assert bottom == dict.fromkeys(("file", ".envrc.disarmed", ".env"), alice.uid)
    assert "file" in alice.run(_APPEND % "agents", cwd=project).stdout

    alice.au("revoke", project)
    assert descend(project, "owners")[0] == {(alice.uid, 0o755, False)}
    assert descend(project, "agents")[0] == {(alice.uid, 0o700, False)}
    subprocess.run(["rm", "-rf", project], check=True)


def test_a_deep_home_is_emptied_and_removed(alice):
    alice.run(dig("level"))
    home = alice.json("show")["home"]
    assert "file" in descend(home, "level")[1]
    alice.au("reset")
    assert os.listdir(home) == []
    alice.run(dig("level", 0o700))
    alice.au("destroy", "default")
    assert world.traces(alice) == []


def burrow(levels, length, each="", bottom=".envrc"):
    return f"""python3 -c "
import os
for _ in range({levels}):
    os.mkdir('d' * {length}); os.chdir('d' * {length})
    for name in '{each}'.split(): open(name, 'w')
open('{bottom}', 'w')
" """


def state_size(alice):
    return sum(path.stat().st_size for path in Path(Places(alice.uid).state).parent.glob("state.db*"))


@pytest.mark.parametrize(
    ("levels", "length", "each"),
    [
        (1000, 200, "Makefile"),
        (600, 1, ".env"),
        (7000, 1, ".env"),
        (10_000, 200, ""),
    ],
)
@pytest.mark.matrix
def test_a_burrow_takes_bounded_state_and_is_handed_back(alice, levels, length, each):
    project = world.make_project(alice)
    alice.au("grant", project, "rwx")
    script = f"echo evil > .envrc; {burrow(levels, length, each)}"
    done = alice.run(script, "--no-checkpoint", cwd=project, check=False)
    assert done.returncode == 0 or "levels deep" in done.stderr, done.stderr
    assert alice.run("cat README.md", "--no-checkpoint", cwd=project).stdout and state_size(alice) < 4 << 20
    alice.au("destroy", "default")
    assert state_size(alice) < 2 << 20
    strays = ["find", project, "(", "!", "-uid", str(alice.uid), "-o", "-name", ".envrc", ")", "-printf", "x"]
    assert subprocess.run(strays, capture_output=True, check=True).stdout == b""
    subprocess.run(["rm", "-rf", project], check=True)


def test_a_session_that_digs_past_the_limit_is_ended(alice):
    project = world.make_project(alice)
    alice.au("grant", project, "rwx")
    done = alice.run(f"{burrow(400, 200)}; sleep 600", cwd=project, check=False)
    assert done.returncode == 143 and "levels deep" in done.stderr
    subprocess.run(["rm", "-rf", project], check=True)


def test_a_folder_with_too_many_secrets_is_closed_whole(alice):
    project = world.make_project(alice)
    alice.sh("mkdir keys; cd keys; touch plain; seq -f %g.pem 5100 | xargs touch", cwd=project)
    assert f"{project}/keys is closed" in alice.au("grant", project, "rwx").stderr
    alice.run(
        "touch new && ! cat keys/plain && ! cat keys/1.pem && ! mv keys x && ! grep -x '# .env' .env",
        cwd=project,
    )
    alice.sh("rm keys/??*.pem", cwd=project)
    alice.au("sync")
    alice.run("cat keys/plain && ! cat keys/1.pem", cwd=project)
