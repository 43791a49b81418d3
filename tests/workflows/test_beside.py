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
    os.unlink(".env"); os.mkdir(".env"); os.rename("deep", "moved")
    time.sleep(0.002 * (round % 7))
    for name in ("private", ".envrc", ".bashrc", "socket"): os.unlink(name)
    for name in ("moved", "shut", ".env"): shutil.rmtree(name)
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


def test_a_cover_does_not_stay_on_a_file_that_is_opened_and_renamed(alice, project):
    alice.au("grant", project, "rw")
    shell = Shell(alice, cwd=project)
    alice.sh("umask 077; echo saved > tmp1; mkdir tmp2", cwd=project)
    wait_for(lambda: is_mounted(shell, project / "tmp1") and is_mounted(shell, project / "tmp2"))
    alice.sh("mv tmp1 saved; mv tmp2 built; chmod go+rX saved built", cwd=project)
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
