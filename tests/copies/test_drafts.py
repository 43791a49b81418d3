"""Drafts, and `accept`."""

import time

import pytest

from agentuser.api import Client, Error
from support import snapshot
from support.copies import contents, relative, stored
from support.drafts import accept, draft, git, is_kept
from support.shell import Shell, refusal


def test_a_draft_is_the_agents_own_copy_without_closed_files(alice, project):
    alice.sh(
        """mkdir node_modules; echo dep > node_modules/a; echo TOPSECRET > .env
        (umask 077; echo TOPSECRET > own)
        echo fake > test.key; git add test.key; git commit -qm key; echo TOPSECRET > test.key
        git remote add origin https://me:TOPSECRET@example.test/x""",
        cwd=project,
    )
    before = contents(project), snapshot(project)
    script = """pwd; cat node_modules/a test.key; ls -A; find . ! -user "$USER"
        git status -s; git remote get-url origin"""
    assert draft(alice, script).stdout.split() == [
        *(str(project), "dep", "fake", ".env", ".git", "README.md", "node_modules", "src", "test.key"),
        *("??", "node_modules/", "https://example.test/x"),
    ]
    assert b"TOPSECRET" not in stored(alice, "drafts")
    assert "agentuser accept -a one" in draft(alice, "rm -rf .git src; echo 1 > one; chmod 0 .").stderr
    assert draft(alice, "ls src; test ! -e one", "two").stdout == "main.py\n"
    assert (contents(project), snapshot(project)) == before
    alice.write("proj/later", "")
    assert alice.run("cat one; test ! -e later", "-a", "one", cwd=project).stdout == "1\n"
    assert relative(accept(alice)["accepted"], project) == {"one", "src", "src/main.py"}
    assert (project / ".env").exists() and (project / "test.key").read_text() == "TOPSECRET\n"
    assert git(alice, "log -1 --format=%s") == "key\n"


def test_a_draft_has_stand_ins_for_closed_files_and_none_of_them_is_work(alice, project):
    alice.sh(
        """git init -q --template= lib; git -C lib commit -q --allow-empty -m lib; echo /lib > .gitignore
        echo TOPSECRET | tee .env 'lib/[a] b.key' lib/.env > other.key; echo KEY=test > .env.agent
        echo fake > 'lib/[a] b.key.agent'; git add .env.agent .gitignore; git commit -qm test""",
        cwd=project,
    )
    script = """cat .env lib/*.key; cut -c-8 lib/.env; test ! -e other.key
        git -C lib ls-files -o --exclude-standard
        echo 1 > one; git add -A; git commit -qm one; git clean -qfx"""
    assert draft(alice, script).stdout == "KEY=test\nfake\n# closed\n[a] b.key.agent\n"
    assert b"TOPSECRET" not in stored(alice, "drafts")
    assert relative(accept(alice)["accepted"], project) == {"one"} and not is_kept(alice)
    assert (project / ".env").read_text() == "TOPSECRET\n" and ".env" not in (
        project / ".git/info/exclude"
    ).read_text()


def test_files_are_merged_three_ways_and_a_conflict_stays_in_the_draft(alice, project):
    alice.sh("seq 20 | tee both clash gone kept > mode", cwd=project)
    draft(
        alice,
        "sed -i s/^2$/agent/ both clash gone; rm kept README.md; chmod 4777 mode; echo a | tee new > added",
    )
    alice.sh(
        "sed -i s/^19$/owner/ both kept mode; sed -i s/^2$/owner/ clash; rm gone; echo o > added", cwd=project
    )
    before = contents(project)
    assert accept(alice, "--dry-run", code=1)["changed"] and contents(project) == before
    assert relative(accept(alice, "new")["accepted"], project) == {"new"}
    done = accept(alice, code=1)
    conflicts = relative(done["conflicts"], project)
    assert conflicts == {"clash", "gone", "kept", "added"}
    after = contents(project)
    assert all(after.get(name) == before.get(name) for name in conflicts) and "README.md" not in after
    assert b"\nagent\n" in after["both"][1] and b"\nowner\n" in after["both"][1]
    assert after["mode"] == ("-rwxr-xr-x", before["mode"][1])
    assert relative(alice.json("diff", cwd=project)["files"], project) == conflicts
    alice.sh("sed -i s/owner/agent/ clash", cwd=project)
    undone = alice.json("undo", "gone", "kept", "added", cwd=project)
    assert accept(alice)["conflicts"] == []
    alice.au("undo", "--session", undone["undo"], cwd=project)
    assert len(accept(alice, code=1)["conflicts"]) == 3
    alice.au("undo", "--session", done["undo"], cwd=project)
    assert contents(project)["both"] == before["both"]


def test_commits_arrive_on_a_branch_and_nothing_of_the_drafts_git_runs(alice, project):
    trap = f"touch {alice.home}/ran"
    script = f"""echo 1 >> README.md; git commit -qam one; git switch -qc side
        git commit -q --allow-empty -m side
        git switch -q main; git gc -q; echo loose > loose; git remote add fork https://example.test/fork
        git config core.fsmonitor '{trap}'; git config uploadpack.packObjectsHook '{trap}'
        echo '{trap}' > .git/hooks/reference-transaction; chmod +x .git/hooks/*"""
    draft(alice, script)
    draft(alice, "echo 2 > two; git add two; git commit -qm two", "two")
    alice.sh("echo staged > staged; git add staged", cwd=project)
    done = accept(alice, "-a", "one", code=1)  # for the remote
    assert (done["branches"], done["fast_forwarded"]) == (["agent/one", "agent/one+side"], "main")
    assert git(alice, "status -s") == "A  staged\n?? loose\n" and git(alice, "remote") == ""
    assert is_kept(alice)
    assert (
        accept(alice, "-a", "one", "--remote", "fork")["remotes"] == ["fork"]
        and git(alice, "remote") == "fork\n"
    )
    git(alice, "commit -qm staged")
    done = accept(alice, "-a", "two")
    assert (done["branches"], done["fast_forwarded"]) == (["agent/two"], None) and (project / "two").exists()
    assert git(alice, "log --format=%s main agent/two").split("\n").count("two") == 1
    git(alice, "fsck --strict")
    assert not (alice.home / "ran").exists() and "fsmonitor" not in (project / ".git/config").read_text()
    alice.au("destroy", "one")


@pytest.mark.parametrize("path", [".env", ".envrc", "denied/a", "vendor/a", "hooks-here/pre-commit"])
def test_a_commit_to_a_path_that_the_agent_may_not_write_moves_neither_file_nor_branch(alice, project, path):
    alice.sh(
        """mkdir denied vendor hooks-here; echo mine | tee .env denied/a > vendor/a; echo .env > .gitignore
        git config core.hooksPath hooks-here""",
        cwd=project,
    )
    client = Client(owner=alice.name)
    client.grant(project, "rwx")
    client.deny(project / "denied")
    client.grant(project / "vendor", "r")
    before = contents(project).get(path)
    draft(
        alice,
        f"mkdir -p denied; echo agent | tee {path} > plain; git add -f {path}; git commit -qm x",
        "default",
    )
    done = accept(alice, code=1)
    assert (done["branches"], done["fast_forwarded"]) == (["agent/default"], None)
    assert contents(project).get(path) == before and (project / "plain").exists() and done["held"]
    accept(alice, ".", code=1)
    assert contents(project).get(path) == before
    accept(alice, path, code=int(before is not None))
    assert ((project / path).read_text() == "agent\n") == (before is None)


def test_an_accepted_branch_does_not_make_its_protected_files_the_owners(alice, project):
    alice.sh("echo mine > .envrc; git add .envrc; git commit -qm envrc", cwd=project)
    draft(alice, "echo agents > .envrc; git commit -qam envrc")
    accept(alice, code=1)
    assert "disarmed" in alice.run("git switch -q agent/one", "--rm", cwd=project).stderr
    assert (project / ".envrc").read_text() == "mine\n"


def test_a_commit_that_git_would_refuse_from_a_stranger_is_refused(alice, project):
    script = r"""blob=$(echo x | git hash-object -w --stdin)
        inner=$(printf "100644 blob $blob\tconfig\n" | git mktree)
        tree=$(printf "040000 tree $inner\t.git\n" | git mktree)
        git update-ref HEAD $(git commit-tree -p HEAD -m bad $tree)"""
    draft(alice, script)
    assert "git refuses" in accept(alice, code=1)["conflicts"][0]["reason"]
    assert git(alice, "branch") == "* main\n"


def test_work_survives_rm_and_expiry_and_is_dropped_only_when_asked(alice, project):
    client = Client(owner=alice.name)
    alice.run("true", "--rm", "--draft", cwd=project)
    assert client.checkpoints() == []
    alice.run("echo 1 > one", "--rm", "--draft", cwd=project)
    assert client.agents() == [] and not client.gc()["changed"]
    assert relative(client.accept(cwd=project)["accepted"], project) == {"one"}
    shell = Shell(alice, "--draft", "-a", "two", cwd=project)
    shell.do("echo 2 > two; mkdir -p $(printf 'd/%.0s' $(seq 300)); chmod 0 d")
    assert "still running" in refusal(alice.au("undo", cwd=project, check=False))
    shell.end()
    for command in (client.destroy, client.reset):
        with pytest.raises(Error, match="not accepted"):
            command("two")
    dropped = client.undo(cwd=project)
    assert dropped["dropped"] and draft(alice, "test ! -e two", "two").returncode == 0
    client.reset("two")
    client.undo(session=dropped["undo"])
    client.create("two", ttl="1s")
    time.sleep(1)
    client.gc()
    assert client.agents() == [] and "two" in relative(client.diff(agent="two")["files"], project)
    client.destroy("two", force=True)
    assert stored(alice, "drafts") == b""


def test_a_draft_works_with_a_profile_and_not_bare(alice, project):
    alice.write(".config/agentuser/profiles/toy.toml", 'description = "x"\ncommand = ["touch", "made"]\n')
    alice.au("run", "--draft", "--profile", "toy", cwd=project)
    assert not (project / "made").exists() and alice.json("list")["agents"][0]["grants"] == []
    assert relative(accept(alice)["accepted"], project) == {"made"}
    assert "--bare" in refusal(alice.run("true", "--draft", "--bare", cwd=project, check=False), 125)
    assert "cannot make a draft" in refusal(alice.run("true", "--draft", check=False), 125)


def test_outside_a_draft_a_withheld_file_and_a_remote_come_only_when_named(alice, project):
    said = alice.run(
        "echo x > .envrc; git remote add fork https://example.test/fork", "--rm", cwd=project
    ).stderr
    assert "agentuser accept" in said
    alice.run("true", "--rm", cwd=project)
    assert relative(accept(alice)["held"], project) == {".envrc", ".git/config"}
    assert not (project / ".envrc").exists() and git(alice, "remote") == ""
    accept(alice, ".envrc", ".git/config")
    assert (project / ".envrc").read_text() == "x\n" and git(alice, "remote") == "fork\n"
    assert "no draft" in refusal(alice.au("accept", cwd=project, check=False))


def test_no_git_folder_of_a_draft_shows_a_password_whatever_its_name(alice, project):
    folders = ["mirror.git", "backup", "deep/er/store", "clone/.git", "build/cache.git"]
    alice.sh(
        f"""for folder in {" ".join(folders)}; do
            git init -q --bare $folder; git -C $folder remote add origin https://me:TOPSECRET@example.test/x
            cp $folder/config $folder/config.worktree
        done
        rm backup/HEAD; chmod 444 mirror.git/config
        echo 'not git = https://me:shown@example.test' > config""",
        cwd=project,
    )
    script = f"for folder in {' '.join(folders)}; do git config -f $folder/config remote.origin.url; done"
    assert draft(alice, f"{script}; cat config").stdout.splitlines() == [
        *["https://example.test/x"] * len(folders),
        "not git = https://me:shown@example.test",
    ]
    assert b"TOPSECRET" not in stored(alice, "drafts")
    assert accept(alice)["accepted"] == [] and "TOPSECRET" in (project / "mirror.git/config").read_text()
    assert (
        "TOPSECRET" not in alice.run("cat config", "--draft", "-a", "bare", cwd=project / "mirror.git").stdout
    )


def test_sources_beside_refs_and_objects_arrive_but_nothing_that_makes_them_a_repository(alice, project):
    alice.sh("mkdir -p lib/refs lib/objects; echo 1 | tee lib/refs/a.py > lib/objects/b.py", cwd=project)
    draft(alice, "echo 2 | tee lib/refs/a.py > lib/objects/b.py")
    assert relative(accept(alice)["accepted"], project) == {"lib/refs/a.py", "lib/objects/b.py"}
    draft(alice, "touch lib/HEAD lib/config HEAD config")
    done = accept(alice, code=1)
    assert relative(done["held"], project) == {"lib/HEAD", "lib/config"}
    assert relative(done["accepted"], project) == {"HEAD", "config"}
