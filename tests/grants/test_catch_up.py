"""With no default ACLs, each launch finds what the owner has added since the last one."""

import os
import shutil

import pytest

from support import world
from support.shell import DEFAULT, can, has_acl, mode

TOKEN = "ghp_A1b2C3d4E5f6G7h8I9j0K1l2M3n4O5p6Q7r8"


def with_defaults(top):
    found = (path for path in (top, *top.rglob("*")) if DEFAULT in os.listxattr(path, follow_symlinks=False))
    return {str(path.relative_to(top)).split("/")[0] for path in found}


def test_what_is_added_anywhere_is_guarded_before_the_next_session(alice, project):
    alice.sh("mkdir -p a/b/c old/x/y ../in/x/y; echo fund=false > a/.npmrc; touch old/x/y/f", cwd="proj")
    alice.sh("echo k > in/x/y/key.p8; (umask 077; echo k > in/x/y/own)")
    alice.au("grant", "proj", "rw")
    assert can(alice, "cat a/.npmrc")
    alice.sh(
        f"""cd a/b/c; touch prod.tfvars secrets.toml service-account.json lefthook-local.yaml plain
        echo 'export GH_TOKEN={TOKEN}' > .envrc; (umask 077; echo s > deploy); cd -
        echo '//registry.npmjs.org/:_authToken={TOKEN}' >> a/.npmrc; mv old ..; mv ../in old""",
        cwd="proj",
    )
    closed = [f"a/b/c/{name}" for name in ("prod.tfvars", "secrets.toml", "service-account.json", ".envrc")]
    closed += ["a/b/c/deploy", "a/.npmrc", "old/x/y/key.p8", "old/x/y/own"]
    script = f"for f in {' '.join(closed)}; do cat $f || rm -f $f && echo $f; done 2>/dev/null; true"
    assert alice.run(script, cwd="proj").stdout == ""
    assert can(alice, "echo >> a/b/c/plain && touch old/x/y/new && ! (echo >> a/b/c/lefthook-local.yaml)")
    assert mode(project / "a/b/c/deploy") == 0o600
    alice.sh("echo fund=false > a/.npmrc; mv a/b a/moved", cwd="proj")
    assert can(alice, "cat a/.npmrc && ! cat a/moved/c/prod.tfvars && ! rm -f a/moved/c/deploy")


def test_an_agents_own_settings_with_a_token_stay_open_to_it(alice, project):
    alice.au("grant", "proj", "rw")
    alice.run(f"echo _authToken={TOKEN} > .npmrc; touch .mise.local.toml lefthook-local.yaml", cwd="proj")
    assert can(alice, "cat .npmrc .mise.local.toml.disarmed lefthook-local.yaml.disarmed")


@pytest.fixture
def public(alice, root):
    root.sh(f"install -d -o {alice.name} -g {alice.gid} /tmp/{alice.name}.d")
    yield world.make_project(alice, f"/tmp/{alice.name}.d/proj")
    shutil.rmtree(f"/tmp/{alice.name}.d")


def test_default_acls_are_for_git_and_for_grants_that_ask(alice, project, public):
    for tree, options in ((project, []), (project, ["--traverse"]), (public, []), (public, ["--no-inherit"])):
        assert "default ACLs" not in alice.au("grant", tree, "rw", *options).stderr
        assert with_defaults(tree) == {".git"}
    alice.sh("umask 077; ssh-keygen -qN '' -t ed25519 -f new-key", cwd=public)
    assert (public / "new-key").stat().st_mode & 0o777 == 0o600
    assert "whatever your umask" in alice.au("grant", public, "rw", "--inherit").stderr
    assert with_defaults(public) == {".", ".git", "src"}
    shown = {grant["path"]: (grant["inherit"], grant["no_inherit"]) for grant in alice.json("show")["grants"]}
    assert shown == {str(project): (False, True), str(public): (True, False)}
    assert alice.au("grant", public, "rw", "--inherit", "--no-inherit", check=False).returncode == 2


def test_a_grant_of_an_earlier_version_loses_its_default_acls_at_the_next_command(alice, public, snapshot):
    before = snapshot(public)
    alice.au("grant", public, "rw", "--inherit")
    with world.state_of(alice) as state:
        state.executescript("UPDATE grants SET inherit = 0, walk_due = 1")
    alice.au("list")
    assert with_defaults(public) == {".git"} and not alice.json("gc")["changed"]
    alice.au("revoke", public)
    assert snapshot(public) == before


def test_a_large_read_only_tree_is_walked_once_for_all_agents(alice, snapshot):
    make = "import os\nfor n in range(5200): os.makedirs(f'{n % 50}/d', exist_ok=True); "
    alice.sh("mkdir tools")
    alice.call("python3", "-c", make + "os.mknod(f'{n % 50}/d/{n}', 0o644)", cwd="tools")
    alice.sh("chmod 640 1/d/1 1/d/51; chmod 600 2/d/2; chmod 750 3; touch 4/d/x.pem", cwd="tools")
    script = "cat 0/d/0 1/d/1 1/d/51 3/d/3 && ! cat 2/d/2 && ! cat 4/d/x.pem"
    alice.run(script, "--rm", "--grant", ".:rx", cwd="tools")
    # Only a walk would see a chmod, so this shows that there is none.
    alice.sh("chmod 640 5/d/5; touch 6/d/y.pem; mkdir -m 750 7/new; touch 7/new/f", cwd="tools")
    before = snapshot(alice.home / "tools")
    assert alice.json("grant", "tools", "rx")["closed_count"] == 3 and not has_acl(alice.home / "tools/5/d/5")
    alice.run(f"{script} && cat 7/new/f && ! cat 6/d/y.pem", cwd="tools")
    alice.au("sync")
    alice.run("cat 5/d/5", cwd="tools")
    alice.au("revoke", "tools")
    assert snapshot(alice.home / "tools") == before
