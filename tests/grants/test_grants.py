import os
import shutil
import socket

import pytest

from support.shell import can, has_acl, mode, refusal


def as_user(root, name, script):
    return root.call("sudo", "-u", name, "sh", "-c", script, cwd="/", check=False).returncode == 0


@pytest.fixture
def public(alice, root):
    """A folder of alice's that other accounts can reach."""
    root.sh(f"install -d -o {alice.name} -g {alice.gid} /tmp/{alice.name}.d")
    yield f"/tmp/{alice.name}.d"
    shutil.rmtree(f"/tmp/{alice.name}.d")


@pytest.mark.parametrize("rights", ["r", "rx", "rw", "rwx"])
def test_the_letters_mean_what_they_mean_to_chmod(alice, project, rights):
    alice.write("proj/tool", "#!/bin/sh\n", 0o755)
    alice.write("proj/fixed", "text", 0o444)
    alice.au("grant", "proj", rights)
    acts = ["cat src/main.py", "echo >> README.md", "touch src/new", "./tool", "./README.md", "echo >> fixed"]
    codes = alice.run(
        "; ".join(f"({act}) >/dev/null 2>&1; echo $?" for act in acts), cwd="proj"
    ).stdout.split()
    assert [code == "0" for code in codes] == [
        True,
        "w" in rights,
        "w" in rights,
        "x" in rights,
        False,
        False,
    ]


def test_no_entry_goes_where_the_mode_gives_the_right(alice, project):
    alice.write("proj/shy", "text", 0o640)
    alice.au("grant", "proj", "r")
    assert not has_acl(project / "README.md") and has_acl(project / "shy") and can(alice, "cat shy")


def test_git_sees_no_change_throughout(alice, project, snapshot):
    before = snapshot(project)
    for command in ("grant proj rwx", "deny proj/src", "revoke proj/src", "grant proj r", "revoke proj"):
        alice.au(*command.split())
        assert alice.sh("git --no-optional-locks status --short; git diff", cwd="proj").stdout == ""
    assert snapshot(project) == before


def test_the_same_grant_again_writes_nothing(alice, project):
    alice.au("grant", "proj", "rw")
    alice.sh("git commit -q --allow-empty -m More", cwd="proj")
    stamps = {path: path.lstat().st_ctime_ns for path in project.rglob("*")}
    again = alice.json("grant", "proj", "rw")
    assert (again["changed"], again["written"]) == (False, 0)
    assert stamps == {path: path.lstat().st_ctime_ns for path in project.rglob("*")}


def test_a_key_stays_private_and_usable(alice, project):
    alice.sh("ssh-keygen -q -t ed25519 -N '' -f deploy", cwd="proj")
    assert alice.json("grant", "proj", "rw")["closed"] == [{"path": f"{project}/deploy", "reason": "private"}]
    assert mode(project / "deploy") == 0o600 and not has_acl(project / "deploy")
    alice.sh("ssh-keygen -y -f deploy", cwd="proj")
    assert can(alice, "cat deploy.pub && ! cat deploy && ! rm -f deploy && ! mv deploy other")


def test_secrets_are_closed_by_name_and_by_place(alice, project):
    closed = [".env", "src/.env.local", "src/server.pem", "dotfiles/ssh/config"]
    opened = [".env.example", ".venv/site-packages/certifi/test.pem", "dotfiles/vimrc"]
    for name in closed + opened:
        alice.write(f"proj/{name}", "text")
    alice.sh("ln -s proj/dotfiles/ssh .ssh")
    script = f"for f in {' '.join(closed + opened)}; do grep -qsx text $f && echo $f; done; true"
    alice.au("grant", "proj", "rw")
    assert alice.run(script, cwd="proj").stdout.split() == opened
    assert can(alice, "! mv src elsewhere && ! mv dotfiles elsewhere && mv src/main.py . && ln main.py src/")
    alice.au("grant", "proj", "rw", "--include-private")
    assert alice.run(script, cwd="proj").stdout.split() == closed + opened
    assert "--include-private" in refusal(alice.au("grant", ".ssh", "r", check=False))


def test_dropping_include_private_closes_again(alice, project):
    alice.write("proj/src/own", "text", 0o600)
    alice.au("grant", "proj", "rw", "--include-private")
    assert can(alice, "cat src/own")
    alice.au("grant", "proj", "rw")
    assert not can(alice, "cat src/own") and mode(project / "src/own") == 0o600
    alice.au("grant", "proj/src", "rw", "--include-private")
    assert can(alice, "cat src/own")
    alice.au("revoke", "proj/src")
    assert not can(alice, "cat src/own")


def test_a_secret_made_after_the_grant_is_closed_at_the_next_launch(alice, project):
    alice.au("grant", "proj", "rw")
    alice.sh("echo KEY=1 > .env; echo text > plain", cwd="proj")
    assert can(alice, "cat plain && ! grep KEY .env")


def test_a_tree_made_under_umask_077_is_opened(alice, snapshot):
    alice.sh("umask 077; mkdir -p proj/src; echo a > proj/src/a; echo b > proj/.env")
    before = snapshot(alice.home / "proj")
    alice.au("grant", "proj", "rw", umask=0o077)
    assert can(alice, "cat src/a && echo new > new && ! grep -x b .env")
    alice.au("revoke", "proj")
    assert snapshot(alice.home / "proj") == before | {"new": ("-rw-------", alice.uid, alice.gid, None, None)}


def test_a_cache_cannot_be_reached_through_hard_links(alice, project, snapshot):
    alice.write("cache/a", "cached")
    alice.write("cache/b", "cached", 0o666)
    alice.sh("mkdir proj/.venv && ln cache/a cache/b proj/.venv && ln proj/README.md proj/twin")
    before = snapshot(alice.home / "cache")
    assert alice.json("grant", "proj", "rw")["skipped"]["hard_links"] == 2
    assert can(alice, "cat .venv/a .venv/b && echo more >> twin")
    assert not can(alice, "echo x >> .venv/a") and not can(alice, "echo x >> .venv/b")
    assert snapshot(alice.home / "cache") == before


def test_an_entry_is_removed_from_a_file_linked_out_during_the_grant(alice, project):
    alice.au("grant", "proj", "rw")
    alice.sh("ln proj/README.md outside")
    assert has_acl(alice.home / "outside")
    alice.au("revoke", "proj")
    assert not has_acl(alice.home / "outside")


def test_what_is_never_changed_is_counted(alice, bob, root, project, snapshot):
    alice.sh("ln -s ../notes.txt link; mkdir mounted; touch mounted/beneath; mkfifo -m 666 fifo", cwd="proj")
    root.sh(
        f"touch bobs setgid; chown {bob.name} bobs; chown {alice.name}:{bob.gid} setgid; chmod 2755 setgid",
        cwd=project,
    )
    root.sh(f"mount -t tmpfs -o uid={alice.uid},mode=755 none {project}/mounted")
    server = socket.socket(socket.AF_UNIX)
    try:
        server.bind(f"{project}/socket")
        server.listen()
        root.sh(f"chown {alice.name} socket; chmod 777 socket", cwd=project)
        names = ["notes.txt", *(f"proj/{name}" for name in ("mounted", "bobs", "setgid", "fifo", "socket"))]
        before = snapshot(alice.home)
        skipped = alice.json("grant", "proj", "rw")["skipped"]
        assert [skipped[kind] for kind in ("symlinks", "mounts", "not_yours", "setgid")] == [1, 1, 1, 1]
        assert [snapshot(alice.home)[name] for name in names] == [before[name] for name in names]
        connect = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('socket')\""
        alice.sh(connect, cwd="proj")
        assert can(alice, f"! cat link && ! ls mounted && ! test -p fifo && ! {connect}")
        alice.au("grant", "proj/mounted", "rw")
        assert can(alice, "touch mounted/new") and (project / "mounted/new").stat().st_uid == alice.uid
        alice.au("destroy", "default")
    finally:
        server.close()
        root.sh(f"umount {project}/mounted")


def test_a_masked_entry_stays_masked(alice, bob, root, public, snapshot):
    alice.sh(f"echo text > file && setfacl -m u:{bob.name}:rw,m::r file", cwd=public)
    before = snapshot(public)
    alice.au("grant", public, "rw")
    assert can(alice, "echo more >> file", cwd=public)
    assert as_user(root, bob.name, f"cat {public}/file") and not as_user(
        root, bob.name, f"echo >> {public}/file"
    )
    alice.au("revoke", public)
    assert snapshot(public) == before


def test_revoke_keeps_a_chmod_made_in_between(alice, project):
    alice.sh("touch a b", cwd="proj")
    alice.au("grant", "proj", "rw")
    alice.sh("chmod 600 a; chmod +x b; touch c; mkdir d", cwd="proj")
    assert can(alice, "cat b c && ! cat a")
    alice.au("revoke", "proj")
    assert [mode(project / name) for name in "abcd"] == [0o600, 0o755, 0o644, 0o755]
    assert not any(has_acl(project / name) for name in "abcd")


def test_a_folders_own_default_acl_comes_back_and_is_inherited(alice, project, snapshot):
    alice.sh("setfacl -d -m g::rwx,o::- src && mkdir src/old && touch src/old/file", cwd="proj")
    before = snapshot(project)
    alice.au("grant", "proj", "rw")
    alice.sh("mkdir src/owners && touch src/owners/file", cwd="proj")
    alice.run("mkdir src/agents && touch src/agents/file", cwd="proj")
    alice.au("revoke", "proj")
    made = {
        f"src/{who}{rest}": before[f"src/old{rest}"] for who in ("owners", "agents") for rest in ("", "/file")
    }
    assert snapshot(project) == before | made


def test_two_agents_share_a_tree(alice, project, snapshot):
    before = snapshot(project)
    for name in "ab":
        alice.au("create", name)
        alice.au("grant", "proj", "rw", "-a", name)
    assert can(alice, "echo a > shared", "-a", "a") and can(alice, "echo b >> shared", "-a", "b")
    alice.au("destroy", "a")
    assert can(alice, "echo b >> README.md && rm shared", "-a", "b")
    alice.au("destroy", "b")
    assert snapshot(project) == before


def test_the_more_specific_path_wins(alice, project, snapshot):
    for name in ("docs/guide", "data/closed", "data/open/file"):
        alice.write(f"proj/{name}", "text")
    before = snapshot(project)
    for command in ("grant proj/docs r", "grant proj rw", "deny proj/data", "grant proj/data/open rw"):
        alice.au(*command.split())
    assert can(alice, "cat docs/guide && echo more >> data/open/file && echo more >> README.md")
    for act in (
        "echo >> docs/guide",
        "touch docs/new",
        "cat data/closed",
        "ls data",
        "mv data x",
        "mv docs x",
    ):
        assert not can(alice, act), act
    alice.au("revoke", "proj/data")
    assert can(alice, "cat data/closed")
    alice.au("destroy", "default")
    assert snapshot(project) == before


def test_an_inner_grant_holds_when_the_owner_replaces_its_file(alice, project):
    alice.au("grant", "proj", "rw")
    alice.au("grant", "proj/README.md", "r")
    alice.au("deny", "proj/src/main.py")
    alice.sh("sed -i s/a/b/ README.md src/main.py", cwd="proj")
    assert can(alice, "cat README.md && ! (echo >> README.md) && ! cat src/main.py && touch new")


def test_a_single_file_can_be_granted(alice, project, snapshot):
    before = snapshot(alice.home)
    alice.au("grant", "notes.txt", "rw")
    assert alice.run(f"echo more >> {alice.home}/notes.txt; ls {alice.home}").stdout == "notes.txt\n"
    assert (alice.home / "notes.txt").read_text().endswith("more\n")
    alice.au("revoke", "notes.txt")
    assert snapshot(alice.home) == before


def test_a_dry_run_says_all_and_changes_nothing(alice, project, snapshot):
    alice.write("proj/.env", "KEY=1")
    before = snapshot(project)
    said = alice.au("grant", "proj", "rw", "--dry-run").stdout
    assert "would get rw" in said and ".env  it holds secrets" in said and ".git/hooks" in said
    planned = alice.json("grant", "proj", "rw", "--dry-run")
    assert snapshot(project) == before and alice.json("list")["agents"] == []
    assert alice.json("grant", "proj", "rw") == planned


def test_traverse_opens_the_way_for_plain_sudo(alice, root, project, snapshot):
    alice.write("proj/.env", "KEY=1")
    before = snapshot(alice.home)
    alice.au("grant", "proj", "rw")
    user = alice.json("show")["user"]
    assert not as_user(root, user, f"cat {project}/README.md") and snapshot(alice.home)["."] == before["."]
    assert str(alice.home) in alice.au("grant", "proj", "rw", "--traverse").stderr
    assert as_user(root, user, f"cd {project} && cat README.md && echo hi > new && ! cat .env && ! ls ..")
    assert not as_user(root, user, f"echo >> {project}/.git/config")
    assert alice.json("sync")["handed_back"] == 1
    os.unlink(project / "new")
    alice.au("revoke", "proj")
    assert snapshot(alice.home) == before


@pytest.mark.parametrize(
    "bring", ["mv ../in .", "cp -rp ../in .", "tar -C .. -c in | tar -xp", "rsync -a ../in ."]
)
@pytest.mark.matrix
def test_sync_repairs_drift(alice, project, bring):
    alice.write("in/deep/file", "text", 0o640)
    alice.au("grant", "proj", "rw")
    alice.sh(bring, cwd="proj")
    assert not has_acl(project / "in/deep/file")
    assert [alice.json("sync")["changed"] for _ in range(2)] == [True, False]
    assert can(alice, "echo more >> in/deep/file && touch in/deep/new")
    alice.au("revoke", "proj")
    assert mode(project / "in/deep/file") == 0o640


@pytest.mark.parametrize(
    "act", ["mv proj moved", "rm -rf proj", "rm -rf proj; mkdir proj", "mv proj x; ln -s x proj"]
)
@pytest.mark.matrix
def test_a_folder_that_is_gone_is_named_and_destroy_completes(alice, project, act):
    alice.au("grant", "proj", "rw")
    alice.sh(act)
    done = alice.run(f"ls {project}", check=False)
    assert done.returncode == 2 and f"{project} was moved, deleted or replaced" in done.stderr
    assert alice.json("show")["grants"][0]["stale"]
    done = alice.au("destroy", "default")
    assert f"could not reach {project}" in done.stderr and alice.json("list")["agents"] == []


def test_a_moved_folder_is_revoked_by_its_new_path(alice, project, snapshot):
    before = snapshot(project)
    alice.au("grant", "proj", "rw")
    alice.sh("mv proj moved")
    assert alice.json("revoke", "moved")["changed"]
    assert snapshot(alice.home / "moved") == before and alice.json("show")["grants"] == []


@pytest.mark.parametrize(("folders", "name_length"), [(40, 1), (601, 1), (150, 250)])
@pytest.mark.matrix
def test_a_large_tree_is_shared_between_two_workers(alice, snapshot, folders, name_length):
    make = f"""import os
for n in range(6000):
    os.makedirs(folder := str(n % {folders}), exist_ok=True)
    os.mknod(folder + "/" + str(n).zfill({name_length}), 0o600 if n % 23 == 0 else (0o644, 0o755)[n % 2])"""
    alice.sh("mkdir big")
    alice.call("python3", "-c", make, cwd="big")
    before = snapshot(alice.home / "big")
    private = sum(entry[0] == "-rw-------" for entry in before.values())
    result = alice.json("grant", "big", "rw")
    assert (result["opened"], result["closed_count"]) == (len(before) - private, private)
    assert alice.run("find . -writable | wc -l", cwd="big").stdout == f"{len(before) - private}\n"
    alice.au("revoke", "big")
    assert snapshot(alice.home / "big") == before


def test_an_agents_symlink_cannot_steer_a_later_grant(alice, project):
    alice.write("other/file", "text")
    alice.sh("ln -s proj/src owners")
    alice.au("grant", "proj", "rw")
    assert alice.json("grant", "owners", "r", "--dry-run")["path"] == f"{project}/src"
    alice.run("mv src old && ln -s ../other src", cwd="proj")
    for path in ("proj/src", "owners"):
        assert "an agent could have made" in refusal(alice.au("grant", path, "r", check=False))
    assert not has_acl(alice.home / "other")


def test_a_project_in_an_overlays_lower_layer_can_be_granted(alice, bob, root, project, snapshot):
    """As in a container image."""
    alice.sh(f"chmod 640 .git/config; setfacl -m u:{bob.name}:rw,m::r README.md", cwd="proj")
    alice.sh("mkdir lower upper work merged && mv proj lower")
    root.sh("mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged", cwd=alice.home)
    try:
        before = snapshot(alice.home / "merged")
        alice.au("grant", "merged/proj", "rw")
        done = alice.run("echo more >> README.md; touch .git/x; rm .git/x", cwd="merged/proj")
        alice.au("destroy", "default")
        assert done.stderr.count("\n") == 1 and snapshot(alice.home / "merged") == before
    finally:
        root.sh("umount -l merged", cwd=alice.home)
