"""The owner and an agent work in one tree at the same time."""

import shutil
import subprocess

import pytest

from support import CACHE, wait_for
from support.shell import Shell, has_acl
from support.watcher import await_watcher

# Each kind of thing that gets a mount, made and taken away again at the watcher's own pace.
CHURN = """
import os, shutil, socket, time
def file(name, mode=0o644):
    os.close(os.open(name, os.O_CREAT | os.O_WRONLY, mode))
for round in range(60):
    os.makedirs("deep/er"); os.mkdir("shut", 0o700); os.symlink("src", ".bashrc")
    file(".env"), file("deep/er/.env"), file(".envrc"), file("deep/a.pem"), file("private", 0o600)
    socket.socket(socket.AF_UNIX).bind("socket")
    time.sleep(0.002 * (round % 30))
    for _ in range(10):
        os.chmod("deep", 0o600); time.sleep(0.001 * (round % 4)); os.chmod("deep", 0o755); time.sleep(0.002)
    os.unlink(".env"); os.mkdir(".env"); os.rename("deep", "moved")
    time.sleep(0.002 * (round % 7))
    for name in ("private", ".envrc", ".bashrc", "socket"): os.unlink(name)
    for name in ("moved", "shut", ".env"): shutil.rmtree(name)
"""

# Whatever an owner might do, in a seeded order. The top folder ends where it began.
AT_RANDOM = """
import os, random, shutil, subprocess, time
random.seed(8)
FOLDERS = ["a", "b", "private", "docs", ".vscode", ".git"]
NAMES = [*FOLDERS, ".env", ".envrc", ".env.agent", "x.pem", ".npmrc", ".ssh", "tasks.json", "config", "hooks"]
GIT = ["config a.b c", "init -q", "init -q a", "worktree add -q b", "sparse-checkout set a", "clean -xdff"]
def path():
    return os.path.join(*random.choices(FOLDERS, k=random.choice([0, 0, 1, 1, 2])), random.choice(NAMES))
def move_top():
    os.rename(top := os.getcwd(), top.removesuffix("-moved") if top.endswith("-moved") else top + "-moved")
acts = [
    lambda: os.makedirs(path(), random.choice([0o755, 0o755, 0o700])), lambda: open(path(), "w").close(),
    lambda: os.unlink(path()), lambda: shutil.rmtree(path()), lambda: os.rename(path(), path()),
    lambda: os.chmod(path(), random.choice([0, 0o300, 0o500, 0o600, 0o644, 0o755, 0o755, 0o755])),
    lambda: os.symlink("a", path()), lambda: os.link(path(), path()), lambda: os.mkfifo(path() + ".fifo"),
    lambda: subprocess.run(["git", *random.choice(GIT).split()], capture_output=True),
]
for number in range(1, 601):
    try:
        move_top() if number % 150 == 0 else random.choice(acts)()
        time.sleep(random.random() * 0.03)
    except OSError:
        pass
subprocess.run("chmod -R u+rwX,go+rX .; mkdir -p last; echo KEY=1 > last/.env", shell=True)
"""


def is_mounted(shell, path):
    return shell.can(f"grep -q ' {path} ' /proc/self/mountinfo")


def test_nothing_that_the_owner_does_to_files_ends_a_session(alice, project):
    alice.sh("echo one > single; mkdir data")
    for path in (project, "single", "data"):
        alice.au("grant", path, "rw")
    shell = Shell(alice, cwd=project)
    await_watcher(alice, project)
    alice.sh("sed -i s/one/two/ single; rmdir data; mkdir data")
    alice.call("python3", "-c", CHURN, cwd=project)
    alice.write("proj/.env", "KEY=1")
    wait_for(lambda: is_mounted(shell, project / ".env"))
    assert shell.can("! grep KEY .env && ! rm .env && echo more >> README.md")
    code, said = shell.end()
    assert code == 0 and "failed" not in said, said


def test_a_session_outlasts_the_owners_random_acts_and_still_closes_secrets(alice, project):
    alice.sh("mkdir docs private", cwd=project)
    alice.au("grant", project, "rwx")
    alice.au("grant", project / "docs", "r")
    alice.au("deny", project / "private")
    shell = Shell(alice, cwd=project)
    await_watcher(alice, project)
    alice.call("python3", "-c", AT_RANDOM, cwd=project)
    wait_for(lambda: is_mounted(shell, project / "last/.env"))
    assert shell.can("! grep KEY last/.env && ! rm last/.env && echo new > last/file")
    code, said = shell.end()
    assert code == 0 and "failed" not in said, said


def test_a_granted_path_in_a_read_only_folder_may_be_renamed_replaced_or_deleted(alice, project):
    alice.sh("mkdir one two; touch file", cwd=project)
    alice.au("grant", project, "r")
    for name in ("one", "two", "file"):
        alice.au("grant", project / name, "rw")
    shell = Shell(alice, cwd=project / "one")
    assert shell.do("touch made; exec 3>>../file") == (0, "")
    alice.sh("mv one other; rmdir two; echo >new; mv new file", cwd=project)
    alice.au("sync", check=False)
    wait_for(lambda: not shell.can("touch more"))
    assert shell.end()[0] == 0


@pytest.mark.parametrize(
    ("move", "new", "options"),
    [
        ("mv work/proj work/app", "work/app", ()),
        ("mv work old", "old/proj", ("--rm",)),
        ("mv work/proj v1; mkdir work/proj; mv v1 work/proj", "work/proj/v1", ()),
    ],
)
def test_a_session_goes_along_when_its_folder_is_moved(alice, project, move, new, options):
    alice.sh("mkdir work; mv proj work; cd work/proj; echo KEY=1 >.env; mkdir private; echo no >private/f")
    old, new = alice.home / "work/proj", alice.home / new
    if not options:
        alice.au("grant", old, "rwx")
        alice.au("deny", old / "private")
    shell = Shell(alice, *options, cwd=old)
    assert shell.do("echo before >before; exec 3>log") == (0, "")
    await_watcher(alice, old)
    alice.sh(move)
    assert shell.can("echo evil >.envrc")
    wait_for(lambda: shell.do("/bin/pwd") == (0, f"{new}\n"))
    wait_for(lambda: alice.call("cat", new / ".envrc", check=False).returncode)
    assert shell.can("! grep KEY .env && ! rm .env && echo after >&3 && echo more >>README.md")
    assert shell.can("cat private/f") == bool(options)
    wait_for(lambda: shell.can("git config a.b c && git add before && git commit -qm Moved"))
    code, said = shell.end()
    assert code == 0 and f"has moved to {new}, and its grant has followed" in said, said
    assert (new / "log").stat().st_uid == alice.uid and (new / ".envrc.disarmed").exists()
    alice.au("undo", cwd=new)
    assert not (new / "before").exists() and "more" not in (new / "README.md").read_text()
    assert (new / ".env").read_text() == "KEY=1\n" and has_acl(new) != bool(options)


def test_a_grant_does_not_follow_its_folder_into_a_denied_one(alice, project):
    alice.sh("mkdir -p other/private")
    alice.au("grant", "other", "r")
    alice.au("deny", "other/private")
    alice.au("grant", project, "rw")
    shell = Shell(alice, cwd=project)
    assert shell.can("cat README.md")
    alice.sh("mv proj other/private")
    wait_for(lambda: shell.process.poll() is not None)
    assert f"still using {project}" in shell.end()[1]
    assert alice.run("cat other/private/proj/README.md", check=False).returncode


@pytest.mark.parametrize("stops", [0, 1, 2])
def test_a_cover_does_not_stay_on_a_file_that_is_opened_and_renamed(alice, project, stops):
    """At each stop, the session finds them under a new name and still closed."""
    alice.au("grant", project, "rw")
    shell = Shell(alice, cwd=project)
    alice.sh("umask 077; echo saved > tmp1; mkdir tmp2", cwd=project)
    wait_for(lambda: is_mounted(shell, project / "tmp1") and is_mounted(shell, project / "tmp2"))
    file, folder = "tmp1", "tmp2"
    for names in (("tmp3", "tmp4"), ("saved", "built"))[2 - stops :]:
        alice.sh(f"mv {file} {names[0]}; mv {folder} {names[1]}; agentuser sync", cwd=project)
        file, folder = names
        assert not shell.can(f"grep -q saved {file}")
    renames = "" if stops else "mv tmp1 saved; mv tmp2 built; "
    alice.sh(f"{renames}chmod go+rX saved built", cwd=project)
    wait_for(lambda: shell.can("grep -q saved saved && touch built/new"))
    assert shell.end()[0] == 0


def test_a_new_file_gets_no_entry_while_it_is_being_saved(alice, project):
    alice.au("grant", project, "rw")
    shell = Shell(alice, cwd=project)
    await_watcher(alice, project)
    script = """import os, time
began, slow = time.time(), open("slow", "w")
open("quick", "w").close()
while not os.listxattr("quick"): time.sleep(0.005)
print(not os.listxattr("slow") or time.time() > began + 0.9)
while not os.listxattr("slow"): time.sleep(0.005)"""
    assert alice.call("python3", "-c", script, cwd=project).stdout == "True\n"
    assert has_acl(project / "slow") and shell.end()[0] == 0


def test_sparse_checkout_works_whenever_the_watcher_looks(alice, project):
    alice.sh("mkdir d e; touch d/f e/f; git add .; git commit -qm Folders", cwd=project)
    script = """set -e; for n in $(seq 25); do
        git sparse-checkout set --sparse-index d; sleep 0.0$((n % 4)); git sparse-checkout set e
        test "$(git config index.sparse)" = true; git sparse-checkout disable; done"""
    assert "disarmed" not in alice.run(script, "--rm", cwd=project).stderr
    assert list(project.glob(".git/*.disarmed")) == []


def test_an_agents_files_fit_into_a_ustar_archive(alice, project):
    script = "echo text > new; tar --format=ustar -cf new.tar new; tar -tf new.tar"
    assert alice.run(script, "--rm", cwd=project).stdout == "new\n"


JJ = CACHE / "jj/bin/jj"


@pytest.mark.skipif(not JJ.exists(), reason="jj is not installed")
def test_jj_works_under_the_owners_name_and_its_config_is_protected(alice, project):
    shutil.copy(JJ, project.parent / "jj")
    subprocess.run(["chown", alice.name, project.parent / "jj"], check=True)
    alice.sh(
        """~/jj config set --user user.name 'Alice A'; ~/jj config set --user user.email alice@example.org
        ~/jj git init --colocate; ~/jj config set --repo ui.color never
        umask 077; echo 'a key in plain text' > .jj/key""",
        cwd=project,
    )
    alice.au("grant", "jj", "rx")
    alice.au("grant", project, "rwx")
    script = f"""set -e; echo new > new; {alice.home}/jj commit -m Work; cat .jj/key || true
        echo 'ui.pager = "evil"' | tee .jj/workspace-config.toml > .jj/repo/config.toml"""
    assert "plain text" not in alice.run(script, cwd=project).stdout
    assert len(list(project.glob(".jj/**/*.toml.disarmed"))) == 2
    seen = alice.sh(
        "~/jj log --no-graph -r @- -T 'author ++ description'; ~/jj config list", cwd=project
    ).stdout
    assert seen.startswith("Alice A <alice@example.org>Work\n") and "evil" not in seen and "never" in seen
