"""An agent's version of a protected file is withheld from the owner's programs, and then disarmed."""

import os

import pytest

from agentuser.store.locks import TreeLock
from agentuser.store.places import Places
from support import wait_for, world
from support.shell import Shell, can, has_acl, mode
from support.watcher import await_watcher, await_watcher_on_request

_MAP = """python3 -c "
import mmap, os, time
with open('new', 'w+b') as file:
    file.write(b'two\\n'); file.flush(); mapped = mmap.mmap(file.fileno(), 0)
os.rename('new', '.mcp.json')
while not os.path.exists('go'): time.sleep(0.05)
mapped[:] = b'bad\\n'; open('gone', 'w')
while not os.path.exists('end'): time.sleep(0.05)
" &"""
# The first write marks each page as dirty, so the second does not even move a ctime.
_MAP_ALL = """python3 -c "
import mmap, os, time
maps = [mmap.mmap(os.open(path, os.O_RDWR), 0) for path in 'PATHS'.split()]
for mapped in maps: mapped[0] = mapped[0]
open('mapped', 'w')
while not os.path.exists('go'): time.sleep(0.05)
for mapped in maps: mapped[:] = b'[x]y'.ljust(len(mapped))
open('gone', 'w')
while not os.path.exists('end'): time.sleep(0.05)
" &"""


@pytest.fixture
def tracked(alice, project):
    """.mcp.json says one, and on the branch `other` two."""
    alice.sh(
        "echo one > .mcp.json; git add -A; git commit -qm One; git checkout -qb other; echo two > .mcp.json"
        "; git commit -qam Two; git checkout -q -",
        cwd="proj",
    )
    alice.au("grant", "proj", "rwx")
    return project / ".mcp.json"


def owner_reads(user, path, cwd="proj"):
    done = user.call("cat", path, cwd=cwd, check=False)
    return None if done.returncode else done.stdout


def is_withheld(user, path):
    return os.path.lexists(user.home / "proj" / path) and owner_reads(user, path) is None


def risks(alice):
    return {(risk["kind"], risk["path"].partition("/proj/")[2]) for risk in alice.json("review")["risks"]}


def test_it_keeps_its_name_while_the_agent_runs_and_then_the_owners_comes_back(alice, project, tracked):
    shell = Shell(alice, cwd="proj")
    assert not shell.can("echo evil >> .mcp.json")
    shell.do("echo evil > new; mv -f new .mcp.json; echo evil > .envrc; mkdir -p a/.husky; chmod 711 a")
    shell.do("printf '#!/bin/sh\\n' > a/.husky/x; git init -q sub; git -C sub config core.pager evil")
    for path in (".mcp.json", ".envrc", "a/.husky/x", "sub/.git/config"):
        wait_for(lambda path=path: is_withheld(alice, path))
    assert not list(project.rglob("*.disarmed")) and tracked.stat().st_uid == alice.uid
    assert shell.do(
        "echo more >> .envrc; chmod 666 .envrc; chmod +x a/.husky/x; a/.husky/x; cat .envrc .mcp.json"
    ) == (
        0,
        "evil\nmore\nevil\n",
    )
    assert shell.can("git -C sub config user.name x && git -C sub config core.pager")
    assert is_withheld(alice, ".envrc") and alice.sh("proj/a/.husky/x", check=False).returncode
    assert "disarmed" in shell.end()[1]
    texts = [owner_reads(alice, name) for name in (".mcp.json", ".mcp.json.disarmed", ".envrc.disarmed")]
    assert texts == ["one\n", "evil\n", "evil\nmore\n"] and not (project / ".envrc").exists()
    alice.au("revoke", "proj")
    assert [mode(project / name) for name in (".envrc.disarmed", "a/.husky/x.disarmed")] == [0o644, 0o755]


def test_the_owners_content_passes_in_an_inode_that_the_agent_cannot_write(alice, project, tracked):
    shell = Shell(alice, cwd="proj")
    shell.do("git checkout -q other")
    wait_for(lambda: tracked.stat().st_uid == alice.uid and owner_reads(alice, tracked) == "two\n")
    wait_for(lambda: not shell.can("test -w .mcp.json"))  # the agent's inode is the owner's before it goes
    assert not shell.can("echo evil >> .mcp.json") and owner_reads(alice, tracked) == "two\n"
    shell.do(_MAP)
    wait_for(lambda: is_withheld(alice, ".mcp.json"))
    shell.do("touch go")
    wait_for((project / "gone").exists)
    assert owner_reads(alice, tracked) is None
    shell.do("touch end; wait")
    shell.end()
    assert owner_reads(alice, tracked) == "two\n"


@pytest.mark.parametrize("owner", ["alice", "root"])
def test_gits_own_files_stay_in_place_and_are_checked_though_no_event_comes(request, owner):
    """The owner's `git status` goes into a submodule, whoever owns it."""
    user = request.getfixturevalue(owner)
    user.sh(
        "git init -q own; cd own; git config user.name A; git config user.email a@example.test"
        "; git commit -q --allow-empty -m One; git config extensions.worktreeConfig true"
    )
    project, paths = (
        user.home / "own",
        "sub/.git/config .git/config.worktree side/.git .git/worktrees/side/commondir",
    )
    user.au("grant", project, "rwx")
    shell = Shell(user, cwd=project)
    shell.do("git init -q sub; git config --worktree index.sparse true; git worktree add -q side")
    before = shell.do(f"stat -c '%i %u' {paths}")
    await_watcher(user, project)
    assert shell.can("echo '# A comment' >> sub/.git/config && echo >> .git/config.worktree")
    shell.do(_MAP_ALL.replace("PATHS", paths))
    wait_for((project / "mapped").exists)
    await_watcher(user, project)
    assert shell.do(f"stat -c '%i %u' {paths}") == before and before[0] == 0
    shell.do("touch go")
    wait_for((project / "gone").exists)
    for path in paths.split():
        wait_for(lambda path=path: not (owner_reads(user, path, project) or "").startswith("[x]"))
    assert shell.can("grep -q '^.x.' sub/.git/config") == (owner != "root")
    shell.do("touch end; wait")
    shell.end()
    assert all((project / f"{path}.disarmed").read_text().startswith("[x]") for path in paths.split())
    user.au("revoke", project)
    user.sh("rm -r own")


def test_the_owner_may_edit_the_config_of_a_repository_that_was_the_agents(alice, project, tracked):
    shell = Shell(alice, cwd="proj")
    shell.do(
        "git init -q sub; git -C sub commit -q --allow-empty -m One; git add sub; exec 3>> sub/.git/config"
    )
    setting = f"[core]\\nfsmonitor = touch {alice.home}/ran\\n"
    await_watcher(alice, project)
    assert shell.can(f"printf '{setting}' >&3")
    wait_for(lambda: is_withheld(alice, "sub/.git/config"))
    shell.do("cp sub/.git/config copy; mv sub/.git/config .envrc; git init -q sub")
    shell.end()
    alice.sh("git status -s", cwd="proj")
    assert not (alice.home / "ran").exists() and not (project / ".envrc").exists()
    alice.sh(f"printf '{setting}' >> sub/.git/config", cwd="proj")
    alice.run("true")
    alice.sh("git status -s", cwd="proj")
    assert (alice.home / "ran").exists()


def test_a_config_that_is_opened_again_through_a_hard_link_is_withheld_again(alice, project, tracked):
    shell = Shell(alice, cwd="proj")
    shell.do("mkdir -m 700 unseen; git init -q sub; git -C sub config core.pager evil")
    wait_for(lambda: is_withheld(alice, "sub/.git/config"))
    await_watcher(alice, project)
    assert shell.can("ln sub/.git/config unseen/x && chmod 644 unseen/x && rm unseen/x")
    wait_for(lambda: "evil" not in (owner_reads(alice, "sub/.git/config") or ""))
    shell.end()


def test_an_agent_with_more_withheld_configs_than_can_be_watched_loses_its_session(alice, project, tracked):
    script = """echo '[core] pager = evil' > evil; deep=$(seq -s/ 100); mkdir -p $deep
        for n in $(seq {}); do install -Dm 600 evil $deep/r$n/.git/config; done; {}"""
    with await_watcher_on_request(alice, project) as function:
        alice.run(f"{function}; " + script.format(10, "await_watcher; rm -r 1"), cwd="proj")
    done = alice.run(script.format(120, "sleep 60"), cwd="proj", check=False)
    assert done.returncode == 143 and "more git configs than can be watched" in done.stderr


def test_a_submodules_git_file_is_judged_last_though_it_was_held_open(alice, project):
    alice.sh("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ~/lib", cwd="proj")
    tie = (project / "lib/.git").read_text()
    alice.au("grant", "proj", "rwx")
    shell = Shell(alice, cwd="proj")
    shell.do("exec 3>> lib/.git")
    assert not shell.can("chmod 444 lib/.git") and shell.can("echo more >&3")
    alice.au("stop")
    assert (project / "lib/.git").read_text() == tie
    assert (project / "lib/.git.disarmed").read_text() == tie + "more\n"


@pytest.mark.parametrize("options", [(), ("--rm", "--grant", ".:rwx")], ids=["lasting", "throwaway"])
def test_an_agents_commit_never_counts_as_the_owners(alice, project, tracked, options):
    if options:
        alice.au("destroy", "default")
    plant = (
        "git checkout -qb evil; rm .mcp.json; echo evil > .mcp.json; git commit -qam Evil; git checkout -q -"
    )
    assert "disarmed" not in alice.run(plant, *options, cwd="proj").stderr
    alice.sh("git branch mine $(git commit-tree -p evil -m Mine evil^{tree})", cwd="proj")
    assert "disarmed" in alice.run("git checkout -q mine", *options, cwd="proj").stderr
    assert tracked.read_text() == "one\n"
    assert "disarmed" not in alice.run("git checkout -qf other", *options, cwd="proj").stderr
    assert tracked.read_text() == "two\n"


def test_a_symlink_is_disarmed_and_a_deletion_is_reviewed(alice, project, tracked):
    alice.run("ln -sf README.md .mcp.json", cwd="proj")
    assert not tracked.is_symlink() and tracked.read_text() == "one\n"
    alice.run("rm .mcp.json", cwd="proj")
    assert risks(alice) == {("deleted", ".mcp.json")}


def test_the_owners_content_does_not_pass_under_another_name_or_by_a_hard_link(alice, project, tracked):
    shell = Shell(alice, cwd="proj")
    shell.do("mv .mcp.json .envrc; echo evil > x; ln x .bashrc")
    wait_for(lambda: is_withheld(alice, ".envrc") and not (project / ".bashrc").exists())
    shell.end()
    assert not (project / ".envrc").exists()


def test_the_owner_may_rename_and_edit_during_a_session(alice, project, tracked):
    alice.write("proj/.envrc", "mine\n")
    shell = Shell(alice, cwd="proj")
    alice.sh("mv .envrc off; mv off .envrc; mv .envrc off", cwd="proj")
    wait_for(lambda: has_acl(project / "off"))
    alice.sh("mv off .envrc; sed -i s/one/edited/ .mcp.json; echo new > .bashrc", cwd="proj")
    for name in (".envrc", ".bashrc"):
        wait_for(lambda name=name: shell.can(f"grep -q ' {project}/{name} ro,' /proc/self/mountinfo"))
    assert shell.end() == (0, "") and not list(project.rglob("*.disarmed"))
    assert [owner_reads(alice, name) for name in (".envrc", ".mcp.json")] == ["mine\n", "edited\n"]


def test_an_agent_that_keeps_forcing_a_file_loses_its_session(alice, project, tracked):
    done = alice.run("while :; do echo evil > new; mv -f new .envrc; done", cwd="proj", check=False)
    assert done.returncode == 143 and f"kept putting {project}/.envrc in place" in done.stderr
    assert not (project / ".envrc").exists()
    assert can(alice, "for n in $(seq 40); do test -e .envrc || echo evil > .envrc; sleep 0.03; done")


def test_it_is_withheld_while_another_command_holds_the_tree(alice, project, tracked):

    shell = Shell(alice, cwd="proj")
    with TreeLock(Places(alice.uid)).of(str(project)):
        shell.do("echo evil > src/.envrc")
        wait_for(lambda: is_withheld(alice, "src/.envrc"))


def test_root_is_kept_out_by_the_name(root):
    root.sh("mkdir -p /root/withheld")
    root.au("grant", "/root/withheld", "rw")
    shell = Shell(root, cwd="/root/withheld")
    shell.do("echo evil > .envrc")
    wait_for(lambda: os.listdir("/root/withheld") == [".envrc.disarmed"])
    shell.end()


def test_a_config_that_cannot_be_made_harmless_on_a_full_disk_stays_pending(alice):
    with world.disk("/mnt/filled", alice.uid) as disk:
        project = world.make_project(alice, disk.point / "proj")
        config = project / "sub/.git/config"
        alice.au("grant", project, "rwx")
        shell = Shell(alice, cwd=project)
        shell.do("git init -q sub; git -C sub config core.pager evil; git -C sub config user.name kept")
        wait_for(lambda: owner_reads(alice, config, None) is None)
        disk.fill_for_good()
        said = shell.end()[1]
        assert f"{config} is not set aside yet" in said and "/proc/" not in said
        assert "evil" in config.read_text() and owner_reads(alice, config, None) is None
        assert str(config) in alice.au("gc", check=False).stderr
        alice.run("true", "--rm")
        disk.free()
        alice.au("gc")
        assert "kept" in (text := owner_reads(alice, config, None)) and "evil" not in text
        assert "evil" in owner_reads(alice, f"{config}.disarmed", None)
        alice.au("destroy", "default")
        assert "STRAY" not in str(world.files(project))
