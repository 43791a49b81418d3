import os
import time
from pathlib import Path

import psutil
import pytest

from agentuser.store.locks import TreeLock
from agentuser.store.places import Places
from support import world
from support.shell import Shell, can, has_acl, mode


@pytest.fixture(autouse=True)
def granted(alice, project):
    alice.au("grant", "proj", "rwx")


def succeeds(user, script):
    return user.sh(script, cwd="proj", check=False).returncode == 0


def test_a_private_file_in_a_private_folder_becomes_the_owners(alice, project):
    alice.run(
        "mkdir -m 700 d && echo a > d/f && chmod 600 d/f && echo b > .env && mkdir -m 0 shut", cwd="proj"
    )
    assert succeeds(alice, "cat d/f && echo more >> d/f && git add -An && rmdir shut")
    assert can(alice, "cat d/f .env && echo again >> d/f")
    alice.au("sync")
    assert can(alice, "cat d/f .env")
    alice.au("revoke", "proj")
    assert (mode(project / "d"), mode(project / "d/f")) == (0o700, 0o600)
    assert succeeds(alice, "rm -r d")


def test_nothing_comes_back_setuid_or_more_open_than_the_umask(alice, bob, project):
    script = f"touch a b; chmod 6777 a; setfacl -m u:{bob.name}:rwx b; mkdir -m 3777 d"
    alice.run(f"{script}; ln a c; mkfifo f; ln -s a l", cwd="proj")
    assert {(project / name).lstat().st_uid for name in "abcdfl"} == {alice.uid}
    assert bob.name not in alice.call("getfacl", "proj/b").stdout
    assert can(alice, "./a && rm f")
    alice.au("revoke", "proj")
    assert [mode(project / name) for name in "acd"] == [0o755] * 3 and not has_acl(project / "b")


def test_a_replaced_file_gets_its_group_and_acl_back(alice, bob, root, project, snapshot):
    root.call("usermod", "-aG", bob.name, alice.name)
    alice.au("revoke", "proj")
    alice.sh(
        f"chgrp {bob.name} README.md; chmod 640 README.md; setfacl -m u:{bob.name}:rw README.md", cwd="proj"
    )
    before = snapshot(project)
    alice.au("grant", "proj", "rw")
    alice.run("echo new > draft && mv draft README.md", cwd="proj")
    alice.au("revoke", "proj")
    assert snapshot(project) == before and (project / "README.md").read_text() == "new\n"


@pytest.mark.parametrize("member", [True, False])
def test_a_setgid_team_folder_keeps_its_bit_and_group(alice, bob, root, project, member):
    root.call("usermod", "-aG", bob.name, alice.name)
    alice.sh(f"mkdir team && chgrp {bob.name} team && chmod 2775 team", cwd="proj")
    if not member:
        root.call("gpasswd", "-d", alice.name, bob.name)
    alice.au("sync")
    alice.run("mkdir -m 755 team/d && touch team/f team/d/f", cwd="proj")
    alice.au("revoke", "proj")
    assert {(project / name).stat().st_gid for name in ("team", "team/d", "team/f", "team/d/f")} == {bob.gid}
    assert mode(project / "team") & 0o2000 and (mode(project / "team/d"), mode(project / "team/f")) == (
        0o2755,
        0o644,
    )
    assert not any(has_acl(path) for path in project.rglob("*"))


def test_handback_waits_for_the_agents_last_session(alice, project):
    lasting = Shell(alice, cwd="proj")
    alice.run("touch new", cwd="proj")
    assert lasting.can("chmod +x new")
    lasting.end()
    assert (project / "new").stat().st_uid == alice.uid


def test_the_watcher_opens_new_files_while_the_agent_runs(alice, project, wait_for):
    shell = Shell(alice, cwd="proj")
    shell.do("mkdir -p a/b; echo 1 > a/b/f; chmod 600 a/b/f; chmod 711 a; chmod 750 a/b; touch g")
    wait_for(lambda: succeeds(alice, "cat a/b/f && echo 2 >> a/b/f && echo 2 >> g && touch a/b/owners"))
    wait_for(lambda: has_acl(project / "a/b/owners"))
    shell.do("mv a moved && install -m 600 /dev/null moved/b/later")
    wait_for(lambda: succeeds(alice, "cat moved/b/later"))
    assert shell.can("chmod 644 moved/b/f && cat moved/b/owners")
    shell.end()
    alice.au("revoke", "proj")
    assert mode(project / "moved/b/f") == 0o644


def test_the_watcher_repairs_drift_and_closes_new_secrets(alice, project, wait_for):
    alice.sh("chmod 644 README.md; mkdir -p ../in/deep; echo 1 > ../in/deep/file", cwd="proj")
    shell = Shell(alice, cwd="proj")
    wait_for(lambda: shell.can("echo more >> README.md"))
    alice.sh("mv ../in .; echo KEY=1 > src/.env", cwd="proj")
    wait_for(lambda: shell.can("echo 2 >> in/deep/file && grep -q 'proj/src/.env ' /proc/self/mountinfo"))
    assert shell.can("! grep KEY src/.env && ! rm -f src/.env")


def test_at_the_kernels_limit_the_watcher_says_so_and_goes_on(alice, project, wait_for):
    """The owner's own programs hold all of its inotify instances."""
    hog = "import ctypes, resource as r, sys\nr.setrlimit(7, (r.getrlimit(7)[1],) * 2)\n"
    hog += "while ctypes.CDLL(None).inotify_init() >= 0: pass\nprint(flush=True); sys.stdin.read()"
    alice.spawn("python3", "-c", hog).stdout.readline()
    shell = Shell(alice, cwd="proj")
    shell.do("install -m 600 /dev/null src/new")
    wait_for(lambda: succeeds(alice, "cat src/new"))
    assert "limit on file watches" in shell.end()[1]


def test_files_made_while_the_clock_went_back_are_handed_back(alice, project, root):
    shell = Shell(alice, cwd="proj")
    shell.do("touch src/new")
    future = f"UPDATE reviews SET started = {time.time() + 3600}"
    with world.state_of(alice) as state:
        state.execute(future)
    shell.end()
    assert os.stat(project / "src/new").st_uid == alice.uid


def test_a_watcher_that_waits_for_the_lock_does_not_outlive_its_session(alice, project, wait_for):
    def watchers():
        return [p for p in psutil.process_iter(["name", "status"]) if p.info["name"] == "agentuser-watch"]

    shell = Shell(alice, cwd="proj")
    watcher = wait_for(
        lambda: [p for p in watchers() if p.ppid() == alice.json("show")["sessions"][0]["pid"]]
    )[0]
    with TreeLock(Places(alice.uid)).of(str(project)):
        shell.do("touch new")
        wait_for(lambda: "-> OFDLCK" in Path("/proc/locks").read_text())
        shell.process.stdin.close()
        wait_for(lambda: watcher.status() == psutil.STATUS_ZOMBIE)
    assert shell.process.wait(60) == 0


MANY = """import os
for n in range(40):
    os.mkdir(f"d{n}", (0o755, 0o700)[n % 2])
    for m, mode in enumerate((0o644, 0o600, 0o755, 0o666, 0o6755, 0o444) * 2):
        open(f"d{n}/f{m}", "w").close()
        os.chmod(f"d{n}/f{m}", mode)
for n in range(0, 40, 4):
    os.link(f"d{n}/f0", f"d{n}/twin")
    open(f"d{n}/.envrc", "w").write("run this")
    os.system(f"git init -q d{n + 2}; cd d{n + 2}/.git/hooks; echo : >pre-commit; chmod +x pre-commit")
"""


@pytest.mark.parametrize("lasting", [False, True])
def test_among_many_alike_each_file_is_handed_back_as_its_own_kind(alice, project, wait_for, lasting):
    alice.write("proj/many.py", MANY)
    shell = Shell(alice, cwd="proj")
    assert shell.can("python3 many.py")
    if lasting:
        wait_for(lambda: succeeds(alice, "cat d*/f* && for f in d*/f[17]; do : >>$f || exit; done"))
        assert shell.can("chmod 600 d*/f1")
    shell.end()
    made = [path for folder in project.glob("d[0-9]*") for path in (folder, *folder.rglob("*"))]
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in made} == {(alice.uid, alice.gid)}
    assert can(alice, "cat d*/f* && for f in d*/f[28]; do ./$f || exit; done")
    alice.au("revoke", "proj")
    for n in range(40):
        assert mode(project / f"d{n}") == (0o755, 0o700)[n % 2]
        assert [mode(project / f"d{n}/f{m}") for m in range(12)] == [
            0o644,
            0o600,
            0o755,
            0o644,
            0o755,
            0o444,
        ] * 2
    assert not [*project.glob("d*/.envrc"), *project.glob("d*/.git/hooks/pre-commit")]
    assert not any(has_acl(path) for path in project.rglob("*"))
