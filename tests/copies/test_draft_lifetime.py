"""How a draft starts, starts afresh and ends, without losing work."""

import re

from agentuser.api import Client
from support.copies import contents, relative, stored
from support.drafts import accept, draft, git, is_kept
from support.shell import Shell, refusal


def test_only_what_can_be_rebuilt_goes_without_being_accepted(alice, project, root):
    alice.sh("mkdir dist; echo old > dist/old; printf '/dist\\n*.log\\n' > .gitignore", cwd=project)
    script = """mkdir -p src/build node_modules/x target; touch src/build/plan.py node_modules/x/y target/list
        echo target >> .gitignore; echo kept > notes.log; mkfifo pipe
        echo new > dist/new; git add -f dist/new; git commit -qm dist"""
    alice.run(script, "--rm", "--draft", cwd=project)
    assert not alice.json("gc")["changed"]
    done = accept(alice)
    assert relative(done["held"], project) == {"node_modules", "pipe"} and done["fast_forwarded"]
    assert {"src/build/plan.py", "target/list", "notes.log", "dist/new"} <= contents(project).keys()
    root.au("gc")  # as the timer does
    assert stored(alice, "drafts")
    assert alice.json("gc")["changed"] and stored(alice, "drafts") == b""
    assert "no draft has this work" in alice.au("undo", "--session", done["undo"], cwd=project).stderr


def test_work_that_was_accepted_and_undone_is_accepted_again(alice, project):
    first = contents(project, [".git"])
    draft(alice, "echo 1 >> README.md; git commit -qam work; git tag v1; rm -r src; echo 2 > loose")
    done = accept(alice)
    state = "log --format=%s; git for-each-ref; git status -s"
    accepted = contents(project, [".git"]), git(alice, state)
    alice.au("undo", "--session", done["undo"], cwd=project)
    assert contents(project, [".git"]) == first and is_kept(alice)
    accept(alice)
    assert (contents(project, [".git"]), git(alice, state)) == accepted and not is_kept(alice)


def test_a_conflict_is_settled_for_either_side_or_with_markers(alice, project):
    alice.sh("seq 5 | tee ours theirs hand marked gone > src/in", cwd=project)
    edit = "sed -i s/2/$WHO/ ours theirs hand marked src/in; echo $WHO > added"
    draft(alice, f"WHO=agent; {edit}; echo agent > gone; mkdir way; touch way/file .envrc")
    alice.sh(f"WHO=owner; {edit}; rm gone; touch way; sed -i s/owner/both/ hand", cwd=project)
    assert "--theirs PATH" in alice.au("accept", cwd=project, check=False).stdout
    assert "both --ours and" in refusal(
        alice.au("accept", "--ours=a", "--theirs=a", cwd=project, check=False), 2
    )
    sides = [f"--ours={name}" for name in ("ours", "hand", "way", ".envrc")]
    done = accept(alice, *sides, "--theirs=theirs", "--theirs=src", "--theirs=gone", code=1)
    assert relative(done["conflicts"], project) == {"marked", "added"} and done["held"] == []
    assert relative(accept(alice, "--markers", code=1)["marked"], project) == {"marked", "added"}
    said = alice.sh("grep -h '[a-z=]' ours theirs hand src/in gone marked", cwd=project).stdout
    assert said == "owner\nagent\nboth\nagent\nagent\n<<<<<<< ours\nowner\n=======\nagent\n>>>>>>> theirs\n"
    assert (project / "way").is_file() and not (project / ".envrc").exists()
    assert not accept(alice)["changed"] and not is_kept(alice)


def test_a_later_run_says_where_it_is_and_starts_afresh_once_all_is_accepted(alice, project):
    alice.write("proj/.env", "closed")
    draft(alice, "echo 1 > one; mkdir node_modules; echo dep > node_modules/a")
    said = alice.run("echo started >&2", "-a", "one", cwd=project).stderr
    assert said.index("goes on in its draft") < said.index("started") and "behind" not in said
    alice.sh("echo later | tee later > README.md; git commit -qam later", cwd=project)
    said = draft(alice, "test ! -e later").stderr
    assert "behind the project by 1 commit and 2 changed files" in said and "goes on" not in said
    accept(alice)
    done = alice.run("cat one later node_modules/a; git log -1 --format=%s", "-a", "one", cwd=project)
    assert done.stdout == "1\nlater\ndep\nlater\n" and "starts afresh" in done.stderr
    said = alice.run("echo 2 > two", "-a", "one", cwd=project).stderr
    assert "afresh" not in said and not (project / "two").exists()
    alice.sh(re.search("to leave the draft: (.*)", said)[1], cwd=project)
    alice.run("cat two > three", "-a", "one", "--grant", ".:rw", cwd=project)
    assert (project / "three").read_text() == "2\n"


def test_a_subfolders_draft_grows_to_the_repository_once_that_is_granted(alice, project):
    before = contents(project)
    done = draft(alice, "echo 1 > one; test ! -e ../README.md; git status", cwd="proj/src", check=False)
    assert done.returncode == 128
    alice.sh(re.search("agentuser grant .*", done.stderr)[0])
    draft(alice, "echo 2 >> ../README.md; git add -A; git commit -qm work", cwd="proj/src")
    assert {path: data for path, (_, data) in contents(project).items()} == {
        path: data for path, (_, data) in before.items()
    }
    assert accept(alice, cwd="proj/src")["fast_forwarded"] == "main"
    assert git(alice, "show --format= --name-only; git status -s") == "README.md\nsrc/one\n"

    draft(alice, "echo 3 | tee three > ../outside; git status", "two", "--grant", "..:r", cwd="proj/src")
    assert relative(accept(alice, "-a", "two", code=1)["held"], project) == {"outside"}
    assert (project / "src/three").exists()


def test_a_grant_during_a_drafts_session_writes_no_real_file_of_the_repository(alice, project):
    alice.sh("mkdir other")
    shell = Shell(alice, "--draft", "-a", "one", cwd=project / "src")
    assert shell.can("true")
    for path in (project, project / ".git", alice.home / "other"):
        Client(owner=alice.name).grant(path, "rwx", agent="one")
    assert shell.can(f"cat {project}/README.md && touch {alice.home}/other/x {project}/src/x")
    assert shell.can(
        f"test $(touch {project}/x {project}/.git/x {project}/README.md 2>&1 | grep -c Read-only) = 3"
    )
    shell.end()
    assert not (project / "src/x").exists()
