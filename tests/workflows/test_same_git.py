"""git works in a session as it does outside, and what the agent sets there runs for the agent alone."""

from support import wait_for
from support.remote import Shell
from support.same import COMMIT, INIT, Case, assert_same

REPO = INIT + "echo 1 > f" + COMMIT
REMOTE = REPO + "; git init -q --bare .git/up; git remote add origin .git/up; git push -qu origin main"
HOOK = "printf '#!/bin/sh\\necho {0} ran\\n' > .git/hooks/{0}; chmod +x .git/hooks/{0}"
SECRET = (
    INIT
    + "echo 1 > f; echo A=1 > .env.test; mkdir -p t/.ssh; echo k > 't/a b.pem'; echo k > t/.ssh/id"
    + COMMIT
)
GIT = "git -c protocol.file.allow=always "
# A clone from it takes a while, as over a network.
SLOW = "export GIT_TEMPLATE_DIR=$PWD/.git/slow; "
LIBRARY = f"""{REPO}; git init -q .git/lib; (cd .git/lib; echo l > l{COMMIT}); mkdir -p .git/slow/hooks
    printf '#!/bin/sh\\nsleep 0.7\\n' > .git/slow/hooks/reference-transaction; chmod +x .git/slow/hooks/*
    git remote add origin "$PWD" """
ADD = GIT + "submodule -q add ./.git/lib sub; git commit -qm Sub"
SUBMODULE = f"{LIBRARY}; {ADD}"
GRANT = ("--grant", ".:rwx")


def test_config_and_hooks_work_as_outside(alice):
    cases = {
        "push-u": Case("git switch -qc new; git push -u origin new; git status -sb", REMOTE),
        "rename": Case("git branch -m trunk; git status -sb", REMOTE, after="cat .git/config"),
        "track": Case("git switch -c two origin/main; git branch -t three main", REMOTE),
        "untrack": Case("git branch --unset-upstream", REMOTE, after="cat .git/config"),
        "delete": Case(
            "git branch -D old", REMOTE + "; git branch -qt old origin/main", after="cat .git/config"
        ),
        "remote": Case("git remote add two /x; git remote -v; git remote remove two", REMOTE),
        "lasts": Case("git config a.b; git config c.d", REPO, "git config a.b 1", "git config c.d 2"),
        "owner-wins": Case("git config a.b", REPO, "git config a.b 1", "git config a.b 2"),
        "hook": Case(HOOK.format("pre-commit") + "; git commit -q --allow-empty -m Two", REPO),
        "hook-lasts": Case("git commit -q --allow-empty -m Two", REPO, HOOK.format("post-commit")),
        "owners-hook": Case("git commit -q --allow-empty -m Two", REPO, "true", HOOK.format("pre-commit")),
        "linked-hook": Case(
            "git commit -q --allow-empty -m Two",
            f"{REPO}; {HOOK.format('h')}; mv .git/hooks/h .; ln -s ../../h .git/hooks/pre-commit",
        ),
        "hook-removed": Case(
            "git commit -q --allow-empty -m Two",
            f"{REPO}; {HOOK.format('pre-commit')}",
            "true",
            "rm .git/hooks/pre-commit",
        ),
        "hooks-folder": Case(
            "cp -a h/. .git/hooks; chmod -R 755 .git/hooks; git commit -q --allow-empty -m Two",
            f"{REPO}; mkdir h; echo 'echo ran' > h/pre-commit",
        ),
        "sparse": Case(
            "for a in 'set d' disable 'set e' 'add d' disable; do"
            " git sparse-checkout $a; ls; await_watcher; done",
            REPO + "; mkdir d e; touch d/f e/f" + COMMIT,
        ),
        "own-config": Case(
            "git init -q new; cd new; for n in 1 2; do git remote add r$n /x; await_watcher; done"
        ),
        "no-environment": Case("env -i git status -sb; env -i git log --format=%s", REPO),
        "outside-worktree": Case(
            "git worktree prune -v; git gc -q; git worktree list --porcelain | grep -c prunable || true",
            REPO + "; git worktree add -q $BESIDE/wt",
            after="git -C $BESIDE/wt status -sb",
        ),
        "gone-worktree": Case(
            "git worktree prune -nv", REPO + "; git worktree add -q $BESIDE/wt; rm -r $BESIDE/wt"
        ),
    }
    assert_same(alice, cases)


def test_submodules_work_as_outside(alice):
    reset = "echo 2 > sub/l; git reset -q --hard --recurse-submodules; cat sub/l"
    cases = {
        "update": Case(
            f"{SLOW}{GIT}submodule -q update --init; await_watcher; {reset}",
            f"{SUBMODULE}; git submodule -q deinit sub; rm -rf .git/modules",
        ),
        "add": Case(SLOW + ADD, LIBRARY),
        "commit": Case("cd sub; echo 2 > l; git commit -qam Two; cd ..; git commit -qam Bump", SUBMODULE),
        "reset": Case(f"{reset}; await_watcher; {reset}", SUBMODULE),
        "earlier": Case(f"{reset}; git submodule -q deinit sub; git rm -q sub", LIBRARY, ADD),
        "checkout": Case(
            "git config submodule.recurse true; git checkout -q HEAD~; ls; git checkout -q main; ls sub",
            SUBMODULE,
        ),
        "owners-move": Case(
            "await_watcher",
            SUBMODULE,
            "true",
            'git clone -q .git/lib $BESIDE; echo "gitdir: $BESIDE/.git" > sub/.git',
        ),
        "deinit": Case("git submodule deinit sub", SUBMODULE),
        "remove": Case("git rm -q sub; git commit -qm Gone", SUBMODULE),
    }
    assert_same(alice, cases)


def test_a_moved_submodule_waits_for_the_owners_word(alice, project):
    alice.sh(
        f"git clone -q . ../lib; {GIT}submodule -q add {alice.home}/lib; git commit -qm Sub", cwd=project
    )
    config = project / ".git/modules/lib/config"
    said = alice.run("git mv lib src/lib && git commit -qm Moved", *GRANT, cwd=project).stderr
    assert "core.worktree = ../../../src/lib" in said and f"agentuser accept {config}" in said
    assert f"agentuser accept {config}" in alice.au("accept", cwd=project).stdout
    alice.au("accept", config)
    assert alice.sh("git status -s; git -C src/lib status -s", cwd=project).stdout == ""
    said = alice.run("git -C src/lib config core.worktree ../../../..", *GRANT, cwd=project).stderr
    assert "accept" not in said and "worktree = ../../../src/lib" in config.read_text()


def test_a_tracked_secret_does_not_get_in_gits_way(alice):
    edit = "echo 2 >> f; "
    cases = {
        "status": Case("git status -s; git diff; cat .env.test t/*.pem t/.ssh/id", SECRET),
        "add": Case(edit + "git add -A; git commit -qm Two", SECRET),
        "commit": Case(edit + "git commit -qam Two", SECRET),
        "stash": Case(edit + "git stash -q; git stash pop -q", SECRET),
        "reset": Case(edit + "git reset --hard; git checkout -- .; git clean -fdx", SECRET),
        "rebase": Case(
            "git rebase -q main",
            SECRET + "; git branch b; touch g" + COMMIT + "; git switch -q b; touch h" + COMMIT,
        ),
        "private": Case(edit + "git commit -qam Two; cat README.md", SECRET + "; chmod 600 README.md"),
        "index-4": Case("cat .env.test", SECRET + "; git update-index --index-version 4"),
        "split-index": Case("cat .env.test", SECRET + "; git update-index --split-index"),
        "in-worktree": Case("cd wt; git status -s; cat .env.test", SECRET + "; git worktree add -q wt"),
    }
    assert_same(alice, cases)


def test_the_owners_copy_of_a_tracked_secret_never_shows(alice, project):
    alice.sh("echo A=test > .env.test; git add .; git commit -qm Env; echo A=real-1 > .env.test", cwd=project)
    alice.write("proj/.env", "A=real-2")
    shell = Shell(alice, *GRANT, cwd=project)
    assert shell("cat .env.test; git status -s; grep -s real .env").split() == ["A=test"]
    alice.sh("echo A=real-3 >> .env.test", cwd=project)
    shell("echo more >> README.md; git commit -qam More")
    assert "real" not in shell("cat .env.test; git log -p")
    shell.close()
    assert (project / ".env.test").read_text() == "A=real-1\nA=real-3\n"


def test_a_denied_file_has_no_stand_in(alice, project):
    alice.sh("echo A=test > .env.test; git add .; git commit -qm Env", cwd=project)
    alice.au("grant", project, "rwx")
    assert alice.run("cat .env.test", cwd=project).stdout == "A=test\n"
    alice.au("deny", project / ".env.test")
    assert alice.run("cat .env.test", cwd=project, check=False).returncode


def test_another_repositorys_index_gives_the_agent_nothing(alice, project):
    alice.sh("git init -q other; cd other; echo A=theirs > .env; git add .env")
    alice.write("proj/.env", "A=real")
    alice.au("grant", project, "rwx")
    other = alice.home / "other/.git"
    alice.run(f"ln -sf {other}/index .git; echo {other}/objects > .git/objects/info/alternates", cwd=project)
    assert "A=" not in alice.run("cat .env; true", cwd=project).stdout


def test_what_the_agent_sets_runs_for_the_agent_alone(alice, project):
    before = (project / ".git/config").read_text(), sorted((project / ".git/hooks").iterdir())
    alice.au("grant", project, "rwx")
    work = "git status -s >/dev/null; git commit -q --allow-empty -m More 2>&1"
    script = f"{HOOK.format('pre-commit')}; git config core.fsmonitor 'echo monitor ran >&2; false'; {work}"
    said = alice.run(script, cwd=project).stdout
    assert "pre-commit ran" in said and "monitor ran" in said
    assert alice.sh(work, cwd=project).stdout == ""
    assert before == ((project / ".git/config").read_text(), sorted((project / ".git/hooks").iterdir()))
    alice.au("reset")
    assert alice.run(work, cwd=project).stdout == ""


def test_more_hooks_than_one_message_holds_are_all_the_agents_own(alice, project):
    alice.sh(
        "rm *; for n in $(seq 100); do echo $n > hook$n; done; seq 99999 > large", cwd=project / ".git/hooks"
    )
    script = 'cd .git/hooks; find . -type f -user "$USER" | wc -l; cat hook1 hook100; tail -1 large'
    assert alice.run(script, "--rm", cwd=project).stdout.split() == ["101", "1", "100", "99999"]


def test_no_password_shows_even_when_the_owner_replaces_the_config(alice, project):
    alice.sh(
        """git remote add origin https://me:hunter2@example.org/r; git config http.extraHeader 'X: hunter3'
        git config url.https://x:hunter4@example.org/.insteadOf ex:; echo '# hunter5' >> .git/config
        git config commit.gpgSign true""",
        cwd=project,
    )
    look = "git config -l; cat .git/config"
    for rights in ("r", "rwx"):
        said = alice.run(look, "--grant", f".:{rights}", cwd=project).stdout
        assert "url=https://example.org/r" in said and "hunter" not in said
    assert alice.run("git config a.b 1", "--grant", ".:r", cwd=project, check=False).returncode
    shell = Shell(alice, *GRANT, cwd=project)
    assert shell("git config mine.kept yes && git commit -q --allow-empty -m Unsigned; echo $?") == "0"
    alice.sh("git config owners.new yes", cwd=project)
    wait_for(lambda: shell("test -L .git/config && git config owners.new") == "yes")
    said = shell(look)
    assert "mine.kept=yes" in said and "hunter" not in said
    shell.close()
    assert "mine" not in (text := (project / ".git/config").read_text()) and "hunter5" in text


def test_a_repository_that_is_granted_during_a_session_gets_its_copies(alice, project):
    alice.sh("git remote add origin https://me:hunter2@example.org/r", cwd=project)
    alice.au("create", "default")
    shell = Shell(alice)
    alice.au("grant", project, "rwx")
    assert "hunter" not in shell(f"cd {project}; cat .git/config; cd")
    wait_for(lambda: shell(f"git -C {project} config a.b 1 && touch {project}/.git/hooks/x; echo $?") == "0")
    alice.au("grant", project, "r")
    wait_for(lambda: shell(f"git -C {project} config a.b") == "")
    assert alice.json("revoke", project)["ended"] == []
    shell.close()


def test_remotes_wait_for_the_owner_and_tracking_for_the_last_session(alice, project):
    alice.sh("git init -q --bare .git/up; git remote add origin .git/up", cwd=project)
    alice.au("create", "other")
    other = Shell(alice, "-a", "other", *GRANT, cwd=project)
    script = """git push -qu origin main; git remote add fork .git/up; git branch b; git push -qu fork b
        git config remote.origin.pushurl /elsewhere; git config remote.origin.uploadpack evil
        git config branch.c.remote /elsewhere; git config branch.c.merge refs/heads/c"""
    said = alice.run(script, "--rm", cwd=project).stderr
    assert "remote.fork.url = .git/up" in said and f"agentuser accept {project}/.git/config" in said
    assert "branch" not in (project / ".git/config").read_text()
    other.close()
    text = (project / ".git/config").read_text()
    assert text.endswith('[branch "main"]\n\tremote = origin\n\tmerge = refs/heads/main\n')
    assert not any(word in text for word in ("fork", "elsewhere", "evil"))


def test_the_owners_global_settings_come_along(alice):
    alice.write("dotfiles/ignored", "notes.txt\n")
    alice.sh(
        """ln -s dotfiles/ignored .gitignore_global; mkdir -p .config/git
        echo '*.up filter=up' > .config/git/attributes
        git config --global core.excludesFile '~/.gitignore_global'; git config --global alias.s 'status -sb'
        git config --global filter.up.clean 'tr a-z A-Z'; git config --global pull.rebase true"""
    )
    notes = REPO + "; echo mine > notes.txt"
    cases = {
        "clean": Case("touch junk; git clean -fd", notes),
        "add": Case("echo 2 > f; git add -A; git commit -qm Two", notes),
        "alias": Case("git s; git config pull.rebase", REPO),
        "filter": Case("echo a > f.up; git add -A; git show :f.up", REPO),
        "init": Case("git init -q new; git -C new branch --show-current"),
    }
    assert_same(alice, cases)


def test_the_owners_keys_and_helpers_stay_behind(alice, project):
    alice.sh(
        """git config --global commit.gpgSign true; git config --global tag.gpgSign true
        git config --global github.token hunter2; git config --global credential.helper '!echo hunter3'
        git config --global core.pager ~/bin/delta; git config --global core.excludesFile '~/ignored'
        echo hunter4 > key; ln -s ../key proj/ignored; ln -s proj/ignored ignored"""
    )
    script = (
        "git commit -q --allow-empty -m Two && git tag v1 && git config -l && cat /run/agentuser/gitignore"
    )
    said = alice.run(script, *GRANT, cwd=project).stdout
    assert "user.name=" in said and "hunter" not in said and "delta" not in said


def test_the_real_config_and_hooks_stay_in_place_unless_they_are_unprotected(alice, project):
    alice.au("grant", project, "rwx")
    acts = (
        "rm .git/config",
        "touch x; mv -f x .git/config",
        "mv .git/hooks x2",
        "mv .git away",
        "ln .git/config y",
    )
    alice.run(" && ".join(f"! ({act})" for act in acts), cwd=project)
    alice.au("grant", project, "rwx", "--unprotect", ".git/config", "--unprotect", ".git/hooks")
    alice.run("git config a.b 1; touch .git/hooks/new", cwd=project)
    assert alice.sh("git config a.b; ls .git/hooks/new", cwd=project).stdout == "1\n.git/hooks/new\n"


def test_a_tracked_secret_that_differs_between_branches_is_never_reverted(alice, project):
    alice.sh(
        """echo A=1 > .env.test; git add .; git commit -qm One; git switch -qc b
        echo A=22 > .env.test; git commit -qam Two; git switch -q main""",
        cwd=project,
    )
    shell = Shell(alice, *GRANT, cwd=project)
    shell("git switch b; echo more >> README.md; git commit -qam More")
    assert shell("git show HEAD:.env.test; git log -1 --format=%s") == "A=22\nMore"
    wait_for(lambda: shell("cat .env.test") == "A=22")
    assert f"git restore {project}/.env.test" in shell.close()


def test_lfs_has_a_place_to_write_in_a_read_only_repository(alice, project):
    alice.sh("mkdir .git/lfs", cwd=project)
    script = 'mkdir -p "$(git config lfs.storage || echo .git/lfs)/tmp" && git config lfs.storage; true'
    assert alice.run(script, "--grant", ".:r", cwd=project).stdout.endswith("/home/.cache/lfs\n")
    assert alice.run(script, *GRANT, cwd=project).stdout == ""


def test_whatever_the_agent_makes_of_its_copies_the_owner_is_unharmed(alice, project):
    before = (project / ".git/config").read_bytes()
    alice.write("secret", "[a]\nb = hunter2\n", 0o600)
    alice.au("grant", project, "rwx")
    for act in (
        f"ln -s {alice.home}/secret",
        "mkfifo",
        "truncate -s 1T",
        "install -m 0 /etc/passwd",
        "mkdir",
    ):
        alice.run(f'own=$(realpath .git/config); rm "$own"; {act} "$own"', cwd=project)
        said = alice.run("git status -s && git config -l", cwd=project).stdout
        assert "core.bare=false" in said and "hunter" not in said
    assert (project / ".git/config").read_bytes() == before
