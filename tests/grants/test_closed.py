"""What a session sees of closed files, and the files that git's settings name."""

from support import wait_for
from support.shell import Shell, can, refusal

COMMENT = "# closed by agentuser"


def test_a_closed_dotenv_reads_as_a_comment_or_as_the_owners_substitute(alice, project):
    for name in (".env", "src/.env.local", "server.pem"):
        alice.write(f"proj/{name}", "KEY=real\n")
    alice.au("grant", project, "rw")
    first = alice.run(
        ". ./.env && cat .env src/.env.local && ! cat server.pem", "--profile", "node", cwd=project
    )
    assert [line[: len(COMMENT)] for line in first.stdout.splitlines()] == [COMMENT] * 2
    assert "closed to the agent: .env, server.pem, src/.env.local" in first.stderr
    assert "write them in .env.agent" in first.stderr

    alice.write("proj/server.pem.agent", "test key\n")
    shell = Shell(alice, "--profile", "node", cwd=project)
    assert shell.do("cat server.pem") == (0, "test key\n")
    alice.write("proj/.env.agent", "KEY=test\n")
    wait_for(lambda: shell.do("cat .env") == (0, "KEY=test\n"))
    assert not shell.can("echo KEY=agents >> .env") and not shell.can("rm .env")
    assert "closed to the agent" not in shell.end()[1]
    assert (project / ".env").read_text() == "KEY=real\n"


def test_a_substitute_is_no_way_to_another_closed_file(alice, project):
    alice.sh("echo real | tee .env a.env b.env > a.pem; ln -s a.pem .env.agent", cwd=project)
    alice.write("proj/a.env.agent", "real\n", 0o600)
    alice.write("proj/b.env.agent", "given\n")
    alice.au("grant", project, "rw")
    read = alice.run("cat .env a.env b.env", cwd=project).stdout
    assert "real" not in read and read.endswith("given\n")


def test_what_any_config_names_is_protected_and_shows_no_password(alice, project):
    alice.sh(
        r"""mkdir one two three scripts; touch one/pre-commit two/pre-commit three/pre-commit scripts/lint.sh
        printf '[core]\nhooksPath = one\n[remote "a"]\nurl = https://me:hunter2@example.org/a\n' > shared.cfg
        printf '[core]\nhooksPath = three\n' > release.cfg
        git config include.path ../shared.cfg; git config includeIf.onbranch:release.path ../release.cfg
        git config core.hooksPath ':(optional)two'
        git config hook.lint.command 'sh scripts/lint.sh --all'""",
        cwd=project,
    )
    alice.au("grant", project, "rwx")
    shell = Shell(alice, cwd=project)
    named = "one/pre-commit two/pre-commit three/pre-commit scripts/lint.sh shared.cfg release.cfg"
    assert [name for name in named.split() if shell.can(f"echo evil >> {name}")] == []
    assert shell.can("echo fine > scripts/other.sh && git status")
    assert "hunter2" not in shell.do("cat shared.cfg; git config -l")[1]
    assert shell.end()[0] == 0


def test_files_that_can_mislead_the_owners_tools_are_named_at_exit(alice, project):
    alice.au("grant", project, "rwx")
    harmless = "mkdir .git/rebase-merge; echo 'pick 1234567 A' > .git/rebase-merge/git-rebase-todo"
    assert "read it first" not in alice.run(harmless, cwd=project).stderr
    script = """echo AIDER_LOAD=x > .env; echo 'exec evil' >> .git/rebase-merge/git-rebase-todo
        mkdir -p .git/info; echo '* -diff' > .git/info/attributes"""
    said = alice.run(script, cwd=project).stderr
    assert all(f"{project}/{name} " in said for name in (".env", ".git/info/attributes"))
    assert "git-rebase-todo has an exec line" in said
    assert "read it first" not in alice.run("touch other", cwd=project).stderr


def test_forbidden_patterns_bind_and_cover_a_system_folder(alice, root, project, host_policy):
    alice.sh("mkdir -p customers/a x y")
    folder = f"/opt/{alice.name}"
    root.sh(f"mkdir -p {folder}/closed; echo text | tee {folder}/open > {folder}/closed/file")
    try:
        assert can(alice, f"cat {folder}/closed/file", cwd=None)
        homes = alice.home.parent
        host_policy(
            f'forbidden_paths = ["~/customers/*", "{homes}/*/x", "{homes}/$USER/y", "{folder}/closed"]'
        )
        for path in ("customers/a", "customers", "x", "y"):
            assert "host policy forbids" in refusal(alice.au("grant", path, "r", check=False))
        alice.au("grant", project, "r")
        assert can(alice, f"cat {folder}/open README.md && ! cat {folder}/closed/file")
    finally:
        root.sh(f"rm -r {folder}")
