"""Programs, venvs and git folders that live outside the grant."""

import re

import pytest

from support.programs import NVM, path_of
from support.terminal import open_terminal_fixture  # noqa: F401
from support.users import PATH

UV_PYTHON = ".local/share/uv/python/cpython-3"


def follow_hint(user, done):
    user.sh(re.search(r"^hint: (agentuser grant .*)", done.stderr, re.MULTILINE)[1])


def granted(user):
    return {grant["path"] for agent in user.json("list")["agents"] for grant in agent["grants"]}


@pytest.fixture
def nvm(alice):
    """A `tool` as npm installs it, with a `node` that is really a shell."""
    alice.write(f"{NVM}/lib/node_modules/tool/cli.js", "#!/usr/bin/env node\necho tool ran", mode=0o755)
    alice.sh(f"mkdir {NVM}/bin; cd {NVM}/bin; cp /bin/sh node; ln -s ../lib/node_modules/tool/cli.js tool")
    return path_of(alice)


@pytest.fixture
def venv(alice, project):
    """The project's venv, on a Python in the owner's home."""
    alice.sh(
        f"""mkdir -p {UV_PYTHON}/bin {UV_PYTHON}/lib; cp $(realpath /usr/bin/python3) {UV_PYTHON}/bin/python3
        {UV_PYTHON}/bin/python3 -m venv --without-pip proj/.venv"""
    )


def test_a_command_in_the_home_is_refused_with_the_grant_that_works(alice, nvm):
    done = alice.au("run", "tool", env=nvm, check=False)
    assert done.returncode == 127 and f"hint: agentuser grant {alice.home}/{NVM} rx\n" in done.stderr
    assert done.stderr.count("hint:") == 1 and granted(alice) == set()
    follow_hint(alice, done)
    assert alice.au("run", "tool", env=nvm).stdout == "tool ran\n"


def test_a_throwaway_agent_is_told_the_options_that_work(alice, project, nvm):
    done = alice.au("run", "--rm", "tool", cwd=project, env=nvm, check=False)
    options = re.search(r"hint: run with (.*)", done.stderr)[1].split()
    assert (
        alice.run("tool; cat README.md", "--rm", *options, cwd=project, env=nvm).stdout
        == "tool ran\n# proj\n"
    )


def test_another_version_is_never_run_in_silence(alice):
    alice.write(".local/bin/uname", "#!/bin/sh\necho mine", mode=0o755)
    done = alice.au("run", "uname", env=path_of(alice))
    assert done.stdout == "Linux\n" and "does not have your uname" in done.stderr
    follow_hint(alice, done)
    assert alice.au("run", "uname", env=path_of(alice)).stdout == "mine\n"
    assert granted(alice) == {f"{alice.home}/.local/bin/uname"}


def test_a_link_and_an_interpreter_are_followed(alice):
    tool = ".local/share/pipx/venvs/tool"
    alice.write(f"{tool}/bin/tool", f"#!{alice.home}/{tool}/bin/python\necho tool ran", mode=0o755)
    alice.sh(
        f"""mkdir -p {tool}/lib .local/bin .pyenv/versions/3/bin .pyenv/versions/3/lib
        cp /bin/sh .pyenv/versions/3/bin/python; ln -s ~/.pyenv/versions/3/bin/python {tool}/bin
        ln -s ~/{tool}/bin/tool .local/bin"""
    )
    done = alice.au("run", "tool", env=path_of(alice), check=False)
    for hint in re.findall(r"hint: (agentuser grant /.*)", done.stderr):
        alice.sh(hint)
    assert alice.au("run", "tool", env=path_of(alice)).stdout == "tool ran\n"
    assert alice.au("run", "--rm", "--profile", "python", "tool", env=path_of(alice)).stdout == "tool ran\n"


def test_a_profile_grants_the_toolchain_once_and_read_only(alice, project, nvm):
    alice.sh("mkdir -p .nvm/versions/node/v18/bin .local/share/notes")
    script = f"tool; bash -lc tool; touch {alice.home}/{NVM}/bin/new || echo read-only"
    first = alice.run(script, "--profile", "claude", cwd=project, env=nvm)
    assert first.stdout == "tool ran\ntool ran\nread-only\n"
    assert f"granting the toolchain {alice.home}/{NVM} rx" in first.stderr
    assert granted(alice) == {str(project), f"{alice.home}/{NVM}"}
    assert alice.run("tool", "--profile", "claude", cwd=project, env=nvm).stderr == ""


def test_a_throwaway_agent_leaves_the_toolchain_as_it_was(alice, project, nvm, snapshot):
    before = snapshot(alice.home / ".nvm")
    assert alice.run("tool", "--rm", "--profile", "node", cwd=project, env=nvm).stdout == "tool ran\n"
    assert snapshot(alice.home / ".nvm") == before


def test_host_policy_can_keep_a_toolchain_from_a_profile(alice, nvm, host_policy):
    host_policy('forbidden_paths = ["~/.nvm"]')
    done = alice.au("run", "--profile", "node", "tool", env=nvm, check=False)
    assert done.returncode == 127 and "host policy forbids" in done.stderr and granted(alice) == set()


def test_a_linked_path_entry_works_at_its_real_place(alice, nvm):
    alice.sh(f"ln -s {NVM} current")
    env = {"PATH": f"{alice.home}/current/bin:{PATH}"}
    assert alice.run("tool", "--profile", "node", env=env).stdout == "tool ran\n"


def test_rustup_comes_with_cargo_but_not_the_publishing_token(alice):
    alice.write(".cargo/bin/rustup", '#!/bin/sh\ncat "$RUSTUP_HOME/settings.toml"', mode=0o755)
    alice.write(".cargo/credentials.toml", "token")
    alice.write(".rustup/settings.toml", "stable")
    alice.sh("ln .cargo/bin/rustup .cargo/bin/cargo")
    env = {"PATH": f"{alice.home}/.cargo/bin:{PATH}"}
    done = alice.run(
        f"cargo; cat {alice.home}/.cargo/credentials.toml", "--profile=rust", env=env, check=False
    )
    assert done.stdout == "stable"


def test_a_venvs_python_is_granted_by_a_profile_or_named(alice, project, venv):
    run = ("--", ".venv/bin/python", "-c", "print(1)")
    assert alice.au("run", "--rm", "--profile", "python", *run, cwd=project).stdout == "1\n"
    alice.au("grant", project, "rwx")
    assert alice.run("true", cwd=project).stderr == ""
    done = alice.run(".venv/bin/python -V", cwd=project, check=False)
    assert "the Python of .venv" in done.stderr
    follow_hint(alice, done)
    assert alice.au("run", *run, cwd=project).stdout == "1\n"


def test_what_an_agent_wrote_leads_to_no_grant(alice, project):
    alice.write("work/bin/python3", "#!/bin/sh", mode=0o755)
    alice.sh("git init -q work")
    plant = f"""mkdir -p .venv/bin venv/bin; ln -s {alice.home}/work/bin/python3 .venv/bin/python
        echo 'home = {alice.home}/.pyenv/../work/bin' > .venv/pyvenv.cfg; mkfifo venv/pyvenv.cfg
        printf '#!{alice.home}/work/bin/python3' > run; chmod +x run"""
    alice.run(plant, "--profile", "claude", cwd=project)
    alice.sh("mkdir .pyenv; mv proj/.git old.git; echo gitdir: ~/work/.git > proj/.git")
    done = alice.au("run", "--profile", "claude", "./run", cwd=project, check=False)
    assert done.returncode == 127 and "(check it)" in done.stderr
    assert granted(alice) == {str(project)}


@pytest.mark.parametrize("folder", ["tree", "proj/src"])
def test_a_git_folder_outside_the_grant_is_named_with_the_grant_that_works(alice, project, folder):
    alice.sh("git -C proj worktree add -q ../tree")
    alice.au("grant", folder, "rw")
    commit = "touch new && git add new && git commit -qm New"
    done = alice.run(commit, cwd=folder, check=False)
    assert done.returncode and "this repository's git folder" in done.stderr
    follow_hint(alice, done)
    said = alice.run(commit, cwd=folder).stderr
    assert said.endswith("1 commit; see agentuser diff\n") and said.count("\n") == 1
    assert alice.sh("git log -1 --format=%s", cwd=folder).stdout == "New\n"


LAYOUTS = {
    "worktree": ("git -C proj worktree add -q ../tree", "git log"),
    "alternates": ("git clone -qs proj tree; git -C tree remote remove origin", "git log"),
    "remote": ("git clone -q --bare proj up.git; git clone -q up.git tree", "git push -qu origin HEAD:new"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.matrix
def test_grant_names_what_else_git_needs(alice, project, layout):
    setup, work = LAYOUTS[layout]
    alice.sh(setup)
    done = alice.au("grant", "tree", "rwx")
    failed = alice.run(work, cwd="tree", check=False)
    assert "git also needs" in done.stderr and failed.returncode and "is not granted" in failed.stderr
    follow_hint(alice, done)
    closing = "agentuser: git's branches changed; see agentuser diff\n" * (layout == "remote")
    assert (alice.run(work, cwd="tree").stderr, alice.au("grant", "tree", "rwx").stderr) == (closing, "")


@pytest.mark.parametrize("answer", ["y", ""])
def test_a_profiles_first_run_in_a_worktree_offers_its_git_folder(alice, project, open_terminal, answer):
    alice.sh("git -C proj worktree add -q ../tree")
    terminal = open_terminal(alice, cwd="tree")
    terminal.type("agentuser run --profile claude -- git status")
    terminal.wait_for_text("[y/N]")
    terminal.type(answer)
    assert terminal.status() == (0 if answer else 128)
    terminal.type("agentuser run --profile claude -- true")
    assert terminal.status() == 0 and (f"{project}/.git" in granted(alice)) == bool(answer)
