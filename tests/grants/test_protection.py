import pytest

from agentuser import layout
from support.shell import Shell, can

RAN = "touch $HOME/ran"
EVIL = f"printf '#!/bin/sh\\n{RAN}\\n'"


def runs_something(alice, script, cwd="proj"):
    alice.sh(script, cwd=cwd)
    ran = (alice.home / "ran").exists()
    (alice.home / "ran").unlink(missing_ok=True)
    return ran


def risks(alice):
    return {(risk["kind"], risk["path"].partition("/proj/")[2]) for risk in alice.json("review")["risks"]}


@pytest.mark.parametrize(
    "path",
    [
        ".envrc",
        "src/.envrc",
        ".bashrc",
        ".vscode/tasks.json",
        ".claude/settings.json",
    ],
)
def test_what_runs_as_the_owner_is_read_only(alice, project, path):
    alice.sh(f"mkdir -p $(dirname {path}); touch {path}", cwd="proj")
    alice.au("grant", "proj", "rwx")
    top = path.split("/")[0]
    attempts = [
        f"echo >> {path}",
        f"rm -f {path}",
        f"touch x && mv -f x {path}",
        f"mv {top} away",
        f"ln {path} y",
    ]
    assert can(alice, f"cat {path}" + "".join(f" && ! ({act})" for act in attempts))
    alice.au("grant", "proj", "rwx", "--unprotect", path)
    assert can(alice, f"echo >> {path}")


def test_no_placeholder_appears_and_git_does_its_work(alice, project):
    alice.au("grant", "proj", "rw")
    shell = Shell(alice, cwd="proj")
    assert alice.sh("git status --short --ignored", cwd="proj").stdout == ""
    steps = "checkout -qb topic", "commit -qam one", "stash -q", "rebase -q HEAD~1", "stash pop -q", "gc -q"
    assert shell.do(
        " && ".join(f"git {step}" + " && echo 1 >> README.md" * (n < 2) for n, step in enumerate(steps))
    ) == (0, "")
    assert shell.end() == (0, "")


def test_a_repository_that_the_agent_makes_runs_nothing(alice, project):
    alice.au("grant", "proj", "rwx")
    script = f"""git init -q sub && cd sub && git remote add origin https://example.test/a.git
        echo a > a && git add a && git commit -qm one && git config core.fsmonitor '{RAN}'
        {EVIL} > .git/hooks/post-commit && chmod +x .git/hooks/post-commit"""
    assert "disarmed" in alice.run(script, cwd="proj").stderr
    work = "git status && git commit -q --allow-empty -m two && git remote get-url origin"
    assert not runs_something(alice, work, "proj/sub")
    expected = {
        ("disarmed", "sub/.git/config"),
        ("disarmed", "sub/.git/hooks/post-commit"),
        ("repository", "sub/.git"),
    }
    assert risks(alice) == expected
    for risk in alice.json("review")["risks"]:
        alice.sh(risk["restore"] or "true")
    alice.run("true", cwd="proj")
    assert runs_something(alice, "git status", "proj/sub")


MONITOR = f"core.fsmonitor '{RAN}'"
PLANTED = {
    "commondir": f"cp -r .git e; git config -f e/config {MONITOR}; rm e/HEAD; echo ../e > .git/commondir",
    "git file": f"git init -q e; git -C e config {MONITOR}; mv e/.git e/x; echo 'gitdir: ../e/x' > src/.git",
    "git symlink": f"git init -q e; git -C e config {MONITOR}; ln -s ../e/.git src/.git",
    "bare layout": f"cd src; git init -q; git config {MONITOR}; git config core.worktree .; mv .git/* .",
    "headless": f"git init -q e; git -C e config {MONITOR}; mv e/.git x; mkdir -p x/worktrees/w"
    "; mv x/HEAD x/worktrees/w; echo ../.. > x/worktrees/w/commondir"
    "; echo 'gitdir: ../x/worktrees/w' > src/.git",
    "include": f"git init -q src; git config -f src/x {MONITOR}; git -C src config include.path ../x",
    "one line": f"git init -q src; echo '[core] fsmonitor = {RAN}' >> src/.git/config",
}


@pytest.mark.parametrize("name", PLANTED)
def test_no_route_makes_the_owners_git_run_the_agents_code(alice, project, name):
    alice.sh("cp -r proj control")
    alice.sh(PLANTED[name], cwd="control", check=False)
    assert runs_something(alice, "git status", "control/src")
    alice.au("grant", "proj", "rwx")
    alice.run(PLANTED[name], cwd="proj")
    assert not runs_something(alice, "git status", "proj/src")


@pytest.mark.parametrize(
    ("prepare", "move", "path"),
    [
        ("true", "echo evil >> README.md && mv README.md .envrc", ".envrc"),
        ("mkdir x && echo evil > x/tasks.json", "mv x .vscode", ".vscode/tasks.json"),
        ("mkdir x && echo evil > x/tasks.json && ln -s x y", "mv y .vscode", ".vscode/tasks.json"),
        ("echo evil > x && chmod 444 x", "mv x src/.envrc", "src/.envrc"),
    ],
)
def test_renaming_an_owners_file_into_place_does_not_help(alice, project, prepare, move, path):
    alice.au("grant", "proj", "rw")
    alice.run(prepare, cwd="proj")
    assert "disarmed" in alice.run(f"{move} && cat {path}", cwd="proj").stderr
    assert not (project / path).exists()


def test_what_the_owner_makes_or_replaces_is_guarded_and_never_disarmed(alice, project, wait_for):
    alice.au("grant", "proj", "rw")
    alice.sh(
        "mkdir deep && echo a > deep/.envrc && git init -q deep/repo && git -C deep/repo config alias.a b",
        cwd="proj",
    )
    shell = Shell(alice, cwd="proj")
    alice.sh("echo b > .envrc; git config alias.a b; git config alias.c d", cwd="proj")
    for path in (".envrc", ".git/config", "deep/.envrc", "deep/repo/.git/config"):
        wait_for(lambda path=path: shell.can(f"grep -q ' {project}/{path} ro,' /proc/self/mountinfo"))
    alice.sh("mv deep renamed", cwd="proj")
    alice.au("grant", "proj", "rwx")
    assert shell.end() == (0, "") and not list(project.rglob("*.disarmed"))


@pytest.mark.parametrize(
    "pointer",
    [
        "git config core.hooksPath tools",
        "git config --global core.hooksPath tools",
        "rm -r .git/hooks; ln -s ../tools .git/hooks",
    ],
)
def test_hooks_are_protected_wherever_they_are(alice, project, pointer):
    alice.sh("mkdir tools; touch tools/pre-push", cwd="proj")
    alice.au("grant", "proj", "rw")
    assert can(alice, "echo >> tools/pre-push")
    alice.sh(pointer, cwd="proj")
    alice.au("sync")
    assert can(
        alice, "! (echo >> tools/pre-push) && ! touch tools/pre-commit && ! mv tools x && ! rm -r .git/hooks"
    )
    assert alice.json("sync")["changed"] is False


def test_a_hooks_folder_that_does_not_exist_yet_is_covered_too(alice, project):
    alice.sh("git config core.hooksPath tools/hooks", cwd="proj")
    alice.au("grant", "proj", "rwx")
    alice.run(f"mkdir -p tools/hooks; {EVIL} > tools/hooks/pre-commit; chmod +x tools/hooks/*", cwd="proj")
    assert not runs_something(alice, "git commit --allow-empty -m x")
    assert runs_something(alice, "tools/hooks/pre-commit.disarmed")


def test_submodules_and_worktrees_are_protected_and_work(alice, project):
    alice.sh("git clone -q --no-hardlinks proj lib")
    alice.sh("git -c protocol.file.allow=always submodule add -q ../lib lib", cwd="proj")
    alice.au("grant", "proj", "rw")
    tie = (project / "lib/.git").read_text()
    for act in ("echo 'gitdir: /srv' > lib/.git", "rm lib/.git; echo 'gitdir: /srv' > lib/.git"):
        assert "disarmed" in alice.run(act, cwd="proj").stderr and (project / "lib/.git").read_text() == tie
        (project / "lib/.git.disarmed").unlink()
    alice.run("git -C lib config alias.x y; touch .git/modules/lib/hooks/x", cwd="proj")
    assert "alias" not in (project / ".git/modules/lib/config").read_text()
    assert not (project / ".git/modules/lib/hooks/x").exists()
    alice.run("git -C lib commit -q --allow-empty -m x && git worktree add -q tree", cwd="proj")
    assert alice.sh("git branch --show-current", cwd="proj/tree").stdout == "tree\n"
    assert not list(project.rglob("*.disarmed"))


def test_a_host_and_an_owner_can_extend_the_lists(alice, root, project):
    alice.sh("touch hosts.sh owners.sh vault.db", cwd="proj")
    script = (
        "for f in hosts.sh owners.sh; do (echo >> $f) && echo $f; done; cat vault.db && echo vault.db; true"
    )
    alice.au("grant", "proj", "rw")
    assert len(alice.run(script, cwd="proj").stdout.split()) == 3
    alice.write(
        f"{layout.OWNER_CONFIG_DIR}/paths.toml", '\ufeffprotected = ["owners.*"]\r\nsecret = "VAULT.DB"\r\n'
    )
    extension = root.write(f"{layout.CONFIG_DIR}/paths.toml", 'protected = ["hosts.sh"]')
    try:
        alice.au("sync")
    finally:
        extension.unlink()
    assert alice.run(script, cwd="proj").stdout == ""


def test_review_puts_the_risky_part_first(alice, project):
    alice.write("proj/Makefile", "all:\n")
    alice.au("grant", "proj", "rwx")
    assert (
        alice.run("echo more >> README.md; echo new > src/new.py; ln -s new.py src/near", cwd="proj").stderr
        == "agentuser: 3 files changed; see agentuser diff\n"
    )
    changes = {item["path"].partition("/proj/")[2]: item["change"] for item in alice.json("review")["files"]}
    assert changes == {"README.md": "edited", "src/new.py": "written", "src/near": "written"}
    script = (
        "echo x: >> Makefile; mkdir -p .github/workflows; touch .github/workflows/ci.yml; ln -s ~/../.. out"
    )
    said = alice.run(f"{script}; install /dev/null tool; echo evil > .envrc", cwd="proj").stderr
    assert said.count("\n") == 2 and "agentuser review" in said.splitlines()[0]
    assert risks(alice) == {
        ("disarmed", ".envrc"),
        ("symlink", "out"),
        ("build", "Makefile"),
        ("build", ".github/workflows/ci.yml"),
        ("executable", "tool"),
    }
    text = alice.au("review", cwd="proj").stdout
    assert text.index("to restore: agentuser accept") < text.index("out ->") < text.index("written or edited")
