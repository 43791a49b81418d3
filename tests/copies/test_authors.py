"""`undo` takes back the agent's changes and nobody else's, whole or step by step."""

import json
import time
from pathlib import Path

import pytest

from agentuser import layout
from agentuser.api import Client
from agentuser.copies.history.steps import QUIET
from support import wait_for
from support.copies import contents, relative, stored
from support.shell import Shell, mode, refusal
from support.watcher import await_watcher, process_of


def undo(alice, project, *args):
    done = alice.au("undo", "--json", *args, cwd=project, check=False)
    assert done.stdout, done.stderr
    skipped = relative(json.loads(done.stdout)["skipped"], project)
    assert done.returncode == bool(skipped)
    return skipped


def store_versions(alice):
    client = Client(owner=alice.name)
    return client.steps(client.checkpoints()[-1]["session"])["steps"]


def test_what_the_owner_did_meanwhile_stays_even_in_the_same_file(alice, project):
    alice.sh("seq 30 | tee a b both later > clash; git add -A; git commit -qm Files", cwd=project)
    shell = Shell(alice, "--rm", cwd=project)
    shell.do(
        "echo spoilt > a; sed -i 2s/$/x/ both later clash; chmod +x README.md; rm -r src; echo x >.envrc"
    )
    store_versions(alice)
    mine = "echo mine >> b; echo todo > todo; git add b todo; git commit -qm Mine; chmod +x b"
    alice.sh(f"{mine}; sed -i 20s/$/y/ both; sed -i 2s/$/y/ clash", cwd=project)
    store_versions(alice)
    shell.do("sed -i 10s/$/x/ both")
    assert "6 files changed, 1 deleted; see agentuser diff" in shell.process.communicate()[1]
    alice.sh("sed -i 20s/$/y/ later", cwd=project)
    found = alice.json("diff", cwd=project)
    patches = relative(found["files"], project, "patch")
    assert patches.keys() == {"a", "both", "later", "clash", "README.md", "src/main.py", ".envrc.disarmed"}
    assert "+20y" not in patches["both"] and not found["branches"]
    assert relative(found["others"], project) == {"b", "todo", "both", "clash", ".git"}
    assert undo(alice, project) == {"clash"}
    shown = alice.sh(
        "git log --format=%s -1; git status -s; grep -h [xy] both later clash", cwd=project
    ).stdout
    assert shown.split("\n") == ["Mine", " M b", " M both", " M clash", " M later", "20y", "20y", "2xy", ""]


def test_a_folder_made_where_one_has_just_gone_is_the_agents_with_all_in_it(alice, project):
    """The recorder looks at that path when it has heard of the old folder's move, and not of the new one."""
    first, shell = contents(project), Shell(alice, "--rm", cwd=project)
    shell.do("echo > begun")
    store_versions(alice)
    (journal,) = Path(layout.OWNERS_DIR, str(alice.uid)).rglob("*.steps")
    recorder, checker = process_of(shell, "agentuser-steps"), process_of(shell)
    recorder.suspend()
    shell.do("mv src old; cat README.md")  # the checker passes events on before it answers an open
    checker.suspend()
    shell.do("mkdir src src/inner")
    size = journal.stat().st_size
    recorder.resume()
    wait_for(lambda: journal.stat().st_size > size)
    checker.resume()
    shell.end()
    assert undo(alice, project) == set() and contents(project) == first


def test_steps_go_back_part_of_the_way_while_the_session_runs(alice, project):
    shell = Shell(alice, "--rm", cwd=project)
    shell.do("echo one > file; echo 'echo one' > .envrc; git add file; git commit -qm One")
    assert len(store_versions(alice)) == 1
    time.sleep(QUIET)  # which is what ends a step
    shell.do("echo two > file; mkdir new; echo x > new/x; rm README.md .envrc; git commit -qam Two")
    alice.write(project / "mine", "mine")
    steps = [(one["back"], one["deleted"], one["git"]) for one in store_versions(alice)]
    assert steps == [(2, 0, True), (1, 2, True)]
    last = relative(alice.json("diff", "--steps", "1", cwd=project)["files"], project, "patch")
    assert last.keys() == {"file", "new/x", "README.md", ".envrc"} and "-one" in last["file"]
    assert undo(alice, project, "--steps", "1") == {".envrc"} and not (project / ".envrc").exists()
    after = "cat file; git log -1 --format=%s; git status -s; echo more >> README.md"
    assert shell.do(after) == (0, "one\nOne\n?? mine\n")
    shell.end()
    assert "only one" in refusal(
        alice.au("undo", "--steps", "1", "--since", "1m", cwd=project, check=False), 2
    )
    assert undo(alice, project, "--since", "1h") == set()
    assert alice.sh("git log --format=%s; git status -s", cwd=project).stdout == "First commit\n?? mine\n"


def test_what_the_service_does_for_the_agent_is_the_agents_and_an_earlier_commit_stays(alice, project):
    shell = Shell(alice, "--rm", cwd=project)
    alice.sh("echo mine > mine; git add mine; git commit -qm Mine", cwd=project)
    store_versions(alice)
    await_watcher(alice, project)
    first = contents(project, [".git"]).keys()
    work = """echo agent >> mine; git commit -qam Agent; git init -q inner; git -C inner config a.b c
        mkdir -m 700 private; echo x > private/x; mkdir -p new/deep; mv src new/deep; echo x > new/.envrc"""
    assert shell.can(work)
    await_watcher(alice, project)
    assert shell.can("echo x >> new/deep/src/main.py; git -C inner config a.b d; mv new newer")
    alice.sh("touch README.md; git status", cwd=project)
    shell.end()
    assert undo(alice, project) == set() and contents(project, [".git"]).keys() == first
    shown = alice.sh("git fsck --no-dangling; git log --format=%s; git status -s", cwd=project)
    assert shown.stdout == "Mine\nFirst commit\n"


def test_the_agent_can_delete_none_of_many_owner_only_files(alice, project):
    alice.sh("mkdir mail; cd mail; touch open; umask 077; seq 2500 | xargs touch", cwd=project)
    alice.run("rm -f mail/* 2>/dev/null", "--rm", cwd=project, check=False)
    assert {path.name for path in (project / "mail").iterdir()} == set(map(str, range(1, 2501)))


def test_a_pause_stops_every_process_until_the_undo_is_done(alice, project):
    shell = Shell(alice, "--rm", cwd=project)
    shell.do("rm README.md; (trap 'test -e README.md && echo >~/woken' CONT; while :; do sleep .05; done) &")
    assert undo(alice, project, "--steps", "1") == set()
    assert shell.can("for _ in $(seq 200); do test -e ~/woken && exit; sleep .05; done; false")


def test_without_events_ownership_decides_and_the_rest_is_kept_and_named(alice, project):
    first = contents(project)
    alice.run("echo x >> README.md; echo new > new; rm src/main.py", "--rm", "--bare", cwd=project)
    assert relative(alice.json("diff", cwd=project)["files"], project, "doubt")["README.md"]
    assert undo(alice, project) == {"README.md"}
    assert (project / "src/main.py").exists() and not (project / "new").exists()
    assert undo(alice, project, "--everyones") == set() and contents(project) == first


def test_a_grant_made_during_a_session_has_a_checkpoint(alice, project):
    first = contents(project)
    shell = Shell(alice)
    alice.au("grant", project, "rw")
    assert shell.can(f"cd {project}; rm -r src; echo x >> README.md")
    shell.end()
    alice.au("revoke", project)
    assert undo(alice, project) == set() and contents(project) == first


def test_steps_hold_no_secret_and_few_versions_of_a_busy_file(alice, project):
    shell = Shell(alice, "--rm", cwd=project)
    alice.sh("echo TOPSECRET > .env; mkdir .ssh; echo HIDDEN > .ssh/a; echo ORDINARY > plain", cwd=project)
    shell.do("for _ in $(seq 25); do head -c 1M /dev/urandom > busy; sleep .1; done")
    store_versions(alice)
    kept = stored(alice)
    assert b"ORDINARY" in kept and b"TOPSECRET" not in kept and b"HIDDEN" not in kept and len(kept) < 11 << 20


COMMIT = "echo agent > a; git commit -qam Agent"
STATE = """git fsck --no-dangling 2>&1; git branch --show-current; git log --format=%s; git status -s
    git for-each-ref --format='%(refname:short)'; git worktree list | wc -l"""
# What the agent does, what the owner does afterwards, what is skipped, and the state after the undo.
REPOSITORIES = {
    "staged": (
        f"git checkout -qb new; {COMMIT}; git tag v",
        "echo x > b; git add b",
        "",
        "main,First,M  b,main,1",
    ),
    "built": (
        f"git checkout -qb new; {COMMIT}",
        "echo x > b; git commit -qam Mine",
        "HEAD refs/heads/new",
        "new,Mine,Agent,First, M a,main,new,1",
    ),
    "packed": (f"git branch x; {COMMIT}", "git branch mine HEAD~; git gc -q", "", "main,First,main,mine,1"),
    "pruned": (
        "git commit -q --amend -m Other",
        "git reflog expire --expire=now --all; git gc -q --prune=now",
        "",
        "main,First,main,1",
    ),
    "worktree": (
        f"git checkout -qb new; {COMMIT}; git checkout -q main",
        "git worktree add -q ../beside new",
        "refs/heads/new",
        "main,First,main,new,2",
    ),
    "own-worktree": ("git worktree add -q in -b new", "git tag mine", "", "main,First,main,mine,1"),
}


@pytest.mark.parametrize("storage", ["files", "reftable"])
def test_a_repository_stays_consistent_whatever_the_owner_has_done_in_it(alice, storage, request):
    if storage == "reftable":
        request.getfixturevalue("new_git")
    top, init = alice.home / "all", "git init -q -b main" + " --ref-format=reftable" * (storage == "reftable")

    def in_each(scripts):
        return "\n".join(
            f"(cd {top}/{name}; {script})" for name, script in zip(REPOSITORIES, scripts, strict=True)
        )

    alice.call("mkdir", "-p", *(top / name for name in REPOSITORIES))
    alice.sh(in_each([f"{init}; echo 1 | tee a > b; git add -A; git commit -qm First"] * len(REPOSITORIES)))
    assert "commits" in alice.run(in_each(case[0] for case in REPOSITORIES.values()), "--rm", cwd=top).stderr
    alice.sh(in_each(case[1] for case in REPOSITORIES.values()))
    for _ in range(2):
        skipped = {f"{name}/.git/{one}" for name, case in REPOSITORIES.items() for one in case[2].split()}
        assert undo(alice, top) == skipped
        found = {name: ",".join(alice.sh(STATE, cwd=top / name).stdout.splitlines()) for name in REPOSITORIES}
        assert found == {name: case[3] for name, case in REPOSITORIES.items()}


def test_a_folder_that_the_owner_cannot_list_keeps_its_mode(alice, project):
    alice.sh("mkdir -m 311 before; mkdir later; touch later/file", cwd=project)
    shell = Shell(alice, "--rm", cwd=project)
    shell.do("echo more >> README.md")
    alice.sh("chmod 311 later; mkdir -m 311 new", cwd=project)
    assert shell.end()[0] == 0
    assert undo(alice, project) == {"later"}  # whose contents cannot be checked
    assert "more" not in (project / "README.md").read_text()
    assert [mode(project / name) & 0o700 for name in ("before", "later", "new")] == [0o300] * 3
    assert (project / "later/file").exists()
