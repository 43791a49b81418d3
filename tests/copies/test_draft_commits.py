"""A draft's commits and refs arrive whole, or keep the draft alive."""

import shutil
from pathlib import Path

import pytest

from agentuser.copies.drafts.arrival import ref_for
from support import CACHE
from support.copies import contents, relative
from support.drafts import accept, draft, git, is_kept

NUMBERS = "seq 20 | tee a b > c; git add -A; git commit -qm numbers"
EVERY_REF = """for n in 1 2; do echo $n > README.md; git stash -qm stash$n; done
    git switch -qc x/y; git commit -q --allow-empty -m slash; git switch -qc x-y main
    git commit -q --allow-empty -m dash; git tag -am release v1.0; git notes add -m note
    git update-ref refs/own/thing $(git commit-tree -m thing HEAD^{tree})
    git worktree add -q --detach /tmp/w main; git -C /tmp/w commit -q --allow-empty -m elsewhere
    git switch -q --detach main; echo new > new; git add new; git commit -qm detached"""


@pytest.fixture
def git_lfs(installed):
    program = Path(shutil.copy(CACHE / "git-lfs/usr/bin/git-lfs", "/usr/local/bin"))
    yield
    program.unlink()


@pytest.mark.parametrize(
    ("agent", "key", "ref"),
    [
        ("a..b.lock", "HEAD", "refs/heads/agent/a.-b.lock-"),
        ("a", "refs/heads/fix/é 1.0", "refs/heads/agent/a+fix---1-0"),
        ("a", "refs/tags/v1.2..lock", "refs/tags/agent/a+v1.2--lock"),
        ("a", "refs/replace/x\ny", "refs/agent/a+replace-x-y"),
    ],
)
def test_any_name_becomes_a_ref_under_the_agents_name(agent, key, ref):
    assert ref_for(agent, key) == ref


@pytest.mark.parametrize("kind", ["files", "reftable"])
def test_every_ref_arrives_under_the_agents_name(request, alice, project, kind):
    if kind == "reftable":
        request.getfixturevalue("new_git")
        git(alice, "refs migrate --ref-format=reftable")
    alice.sh("echo mine > README.md; git stash -qm mine", cwd=project)
    draft(alice, EVERY_REF)
    before = contents(project)
    planned = accept(alice, "--dry-run")
    assert contents(project) == before and is_kept(alice)
    done = accept(alice)
    assert (done["refs"], done["accepted"]) == (planned["refs"], planned["accepted"])
    listed = git(alice, "for-each-ref --format='%(refname) %(subject)'").splitlines()
    assert dict(line.split(" ", 1) for line in listed) == {
        "refs/agent/one+own-thing": "thing",
        "refs/heads/agent/one": "detached",
        "refs/heads/agent/one+stash": "On main: stash2",
        "refs/heads/agent/one+stash+2": "On main: stash1",
        "refs/heads/agent/one+worktrees-w": "elsewhere",
        "refs/heads/agent/one+x-y": "dash",
        "refs/heads/agent/one+x-y+2": "slash",
        "refs/heads/main": "detached",
        "refs/notes/agent/one+commits": "Notes added by 'git notes add'",
        "refs/stash": "On main: mine",
        "refs/tags/agent/one+v1.0": "release",
    }
    assert git(alice, "fsck --strict --no-dangling; git status -s") == ""
    assert not accept(alice)["changed"] and not is_kept(alice)


def test_commits_arrive_with_every_version_of_a_large_file(alice, project, git_lfs):
    setup = "git lfs install --local; git lfs track '*.bin'; git add -A; git commit -qm lfs"
    alice.sh(setup, cwd=project)
    versions = "for n in 1 2; do echo $NAME$n > $NAME.bin; git add -A; git commit -qm $n; done"
    draft(alice, f"NAME=one; {versions}")
    first = "$(find .git/lfs/objects -name $(echo two1 | sha256sum | cut -c-64))"
    draft(alice, f"NAME=two; {versions}; cp {first} ~/kept; echo {first} > ~/at; echo bad > {first}", "two")
    assert accept(alice, "-a", "one")["fast_forwarded"] == "main"
    assert "damaged" in accept(alice, "-a", "two", code=1)["conflicts"][0]["reason"]
    assert "two" not in git(alice, "branch") and is_kept(alice, "two")
    draft(alice, "rm $(cat ~/at)", "two")
    assert "lacks their Git LFS" in accept(alice, "-a", "two", "--dry-run", code=1)["conflicts"][0]["reason"]
    draft(alice, "cp ~/kept $(cat ~/at)", "two")
    accept(alice, "-a", "two")
    alice.sh("agentuser destroy one && agentuser destroy two")
    shown = "for name in one two; do git show agent/$name~:$name.bin | git lfs smudge; done; cat *.bin"
    assert alice.sh(f"{shown}; git status -s", cwd=project).stdout == "one1\ntwo1\none2\ntwo2\n"


def test_parallel_drafts_are_merged_or_left_on_their_branches(alice, project):
    alice.sh(NUMBERS, cwd=project)
    draft(alice, "sed -i s/^2$/one/ a b; git mv c moved; git commit -qam one")
    draft(alice, "sed -i s/^19$/two/ a c; git commit -qam two; sed -i s/^10$/later/ a", "two")
    clash = "sed -i s/^2$/three/ b; mkdir d; echo 3 > d/e; git add -A; git commit -qm three"
    draft(alice, f"{clash}; echo later >> b; echo loose > loose", "three")
    accept(alice, "-a", "one")
    assert [ref["how"] for ref in accept(alice, "-a", "two")["refs"]] == ["arrived", "merged"]
    assert git(alice, "status -s; git log -1 --format='%s %an'") == (
        " M a\nMerge branch 'agent/two' " + git(alice, "config user.name")
    )
    assert git(alice, "grep -h '[a-z]' a moved").split() == ["one", "later", "two", "two"]
    done = accept(alice, "-a", "three", code=1)
    held = relative(done["held"], project, "reason")
    assert relative(done["conflicts"], project) == {"b"} and held.keys() == {".git", "b"}
    assert held[".git"].endswith("git merge agent/three") and is_kept(alice, "three")
    assert git(alice, "status -s") == " M a\n?? loose\n" and not (project / "d").exists()
    by_git = alice.sh("git merge agent/three >&2; git status -s; git merge --abort", cwd=project).stdout
    assert relative(accept(alice, "-a", "three", "--markers", code=1)["marked"], project) == {"b"}
    assert (
        git(alice, "status -s") == by_git
        and "UU b" in by_git
        and "<<<<<<< ours" in (project / "b").read_text()
    )
    alice.sh("sed -i '/^[<=>]/d' b; git add b; git commit -q --no-edit", cwd=project)
    assert git(alice, "log -1 --format=%s HEAD^2") == "three\n"
    accept(alice, "-a", "three")
    assert git(alice, "grep -h '[a-z]' b").split() == ["one", "three", "later"]
    assert not any(is_kept(alice, name) for name in ("one", "two", "three"))


def test_commits_left_on_a_branch_outlive_their_draft_and_the_next_one(alice, project):
    alice.sh(NUMBERS, cwd=project)
    work = "sed -i s/^2$/$WORD/ a b; git commit -qam $WORD"
    draft(alice, f"WORD=first; {work}")
    alice.sh(f"WORD=owner; {work}", cwd=project)
    accept(alice, code=1)
    alice.au("destroy", "one")
    draft(alice, f"WORD=second; sed -i s/owner/2/ a b; {work}")
    alice.sh("sed -i s/owner/again/ a b; git commit -qam again", cwd=project)
    assert accept(alice, "--ours", "a", code=1)["branches"] == ["agent/one+2"]
    accept(alice, "--ours", "a", "--theirs", "b")
    assert git(alice, "grep -h '[a-z]' HEAD a b; git status -s").split() == ["again", "second"]
    assert git(alice, "log --no-walk=unsorted --format=%s agent/one HEAD^2") == "first\nsecond\n"


def test_a_branch_moves_only_with_all_that_its_commits_hold(alice, project):
    draft(alice, "echo 1 > early")
    accept(alice)
    draft(alice, "echo x > .envrc; echo 2 > plain; git add -A; git commit -qm envrc")
    alice.sh("rm early", cwd=project)
    assert accept(alice, code=1)["fast_forwarded"] is None and git(alice, "status -s") == ""
    assert accept(alice, ".", ".envrc")["fast_forwarded"] == "main"
    assert git(alice, "status -s") == "" and (project / "early").exists()
    draft(alice, "git rm -q plain; git commit -q --amend -m rewritten")
    assert "rewritten" in accept(alice, code=1)["held"][0]["reason"] and (project / "plain").exists()


def test_a_commit_writes_nothing_outside_the_project(alice, project):
    """An agent that once wrote the real repository may have left a tree there that git never checked."""
    plant = r"""inner=$(printf "100644 blob $(echo x | git hash-object -w --stdin)\tout\n" | git mktree)
        git tag planted $(git commit-tree -p HEAD -m bad $(printf "040000 tree $inner\t..\n" | git mktree))"""
    alice.sh(plant, cwd=project)
    draft(alice, "git update-ref HEAD planted")
    assert "no path in a work tree" in accept(alice, code=1)["held"][0]["reason"]
    assert not (alice.home / "out").exists() and git(alice, "log --format=%s") == "First commit\n"


def test_a_submodules_commits_arrive_before_the_commit_that_names_them(alice, project):
    alice.sh(
        """git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib
        git -c protocol.file.allow=always submodule -q add ../lib; git commit -qm submodule""",
        cwd=project,
    )
    step = "echo $n > lib/f; git -C lib add f; git -C lib commit -qm $n; git commit -qam $n"
    draft(alice, f"git -C lib switch -qd; n=1; {step}; git -C lib reset -q --hard HEAD~; n=2; {step}")
    alice.sh("touch .git/modules/lib/refs/heads/agent.lock; git -C lib branch -q agent/one/x", cwd=project)
    assert relative(accept(alice, code=1)["conflicts"], project) == {".git", "lib/.git"}
    assert git(alice, "branch") == "* main\n" and is_kept(alice)
    git(alice, "-C lib branch -qD agent/one/x")
    accept(alice)
    assert git(alice, "status -s; git -C lib show $(git rev-parse HEAD~:lib):f; cat lib/f") == "1\n2\n"
    assert git(alice, "-C lib fsck --no-reflogs") == "" and not is_kept(alice)


def test_a_repository_that_the_agent_started_comes_by_name_without_its_config(alice, project):
    start = "git init -q $d; echo 1 > $d/f; git -C $d add f; git -C $d commit -qm first"
    draft(alice, f"for d in new junk; do {start}; git -C $d config core.fsmonitor trap; done")
    assert relative(accept(alice, code=1)["held"], project) == {"new/.git", "junk/.git"}
    assert (project / "new/f").exists() and not (project / "new/.git").exists() and is_kept(alice)
    accept(alice, "new/.git")
    assert git(alice, "-C new log --format=%s; git -C new status -s") == "first\n"
    assert "trap" not in (project / "new/.git/config").read_text() and is_kept(alice)
    accept(alice, "--ours", "junk/.git")
    assert not (project / "junk/.git").exists() and not is_kept(alice)


def test_a_shallow_clone_that_the_agent_made_arrives_with_its_commits(alice, project):
    git(alice, "commit -q --allow-empty -m second")
    draft(alice, "git clone -q --depth 1 file://$PWD lib; git -C lib commit -q --allow-empty -m third")
    accept(alice, ".", "lib/.git")
    assert (
        git(alice, "-C lib log --format=%s; git -C lib fsck --strict; git -C lib status -s")
        == "third\nsecond\n"
    )
    assert not is_kept(alice)


def test_a_push_to_a_bare_repository_in_the_draft_arrives_with_its_objects(alice, project):
    alice.sh("git clone -q --bare . mirror.git", cwd=project)
    draft(alice, "git push -q mirror.git $(git commit-tree -p HEAD -m pushed HEAD^{tree}):main")
    accept(alice)
    assert git(alice, "-C mirror.git log -1 --format=%s; git -C mirror.git fsck") == "pushed\n"


@pytest.mark.parametrize("kind", ["files", "reftable"])
@pytest.mark.matrix
def test_a_linked_worktrees_draft_has_git_and_moves_that_worktrees_branch(request, alice, project, kind):
    if kind == "reftable":
        request.getfixturevalue("new_git")
        git(alice, "refs migrate --ref-format=reftable")
    git(alice, "worktree add -q ../side; git remote add origin https://me:TOPSECRET@example.test/x")
    alice.au("create", "one")
    alice.au("grant", "-a", "one", project, "rwx")
    script = f"""git branch --show-current; git status -s; git remote get-url origin
        echo 1 > new; git add new; git commit -qm work; ! touch {project}/x; ! touch {project}/.git/x"""
    done = draft(alice, script, cwd="side")
    assert done.stdout == "side\nhttps://example.test/x\n" and "is read-only" in done.stderr
    assert "not granted" not in draft(alice, "false", "two", cwd="side", check=False).stderr
    done = accept(alice, cwd="side")
    assert done["fast_forwarded"] == "side"
    state = "log --no-walk=unsorted --format=%s side main; git status -s"
    assert git(alice, state, "side") == "work\nFirst commit\n" and (alice.home / "side/.git").is_file()
    alice.au("undo", "--session", done["undo"], cwd="side")
    assert git(alice, state, "side") == "First commit\n" and not (alice.home / "side/new").exists()
