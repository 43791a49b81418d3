import os

import pytest

from support import world
from support.shell import refusal

BAD_COMMANDS = [
    (["grant", "missing", "rw"], 1, "no such file"),
    (["grant", "", "rw"], 2, "empty"),
    (["grant", "proj", "rwz"], 2, "unknown rights"),
    (["grant", "proj", "w"], 2, "r, rx, rw or rwx"),
    (["grant", "proj"], 2, "RIGHTS"),
    (["grant", "proj", "r", "--ttl", "soon"], 2, "not a duration"),
    (["grant", "proj", "rw", "--unprotect", "../x"], 2, "not inside"),
    (["grant", "proj", "r", "-a", "nobody"], 1, "agentuser create nobody"),
    (["grant", "/", "r"], 1, "system folder"),
    (["grant", "/usr", "r"], 1, "system folder"),
    (["grant", "/proc/sys", "r"], 1, "/proc"),
    (["grant", "/dev/null", "r"], 1, "/dev"),
    (["grant", "/opt/agentuser/bin", "r"], 1, "agentuser's own files"),
    (["grant", ".", "rw"], 1, "sshd"),
    (["deny", "proj"], 1, "not inside any grant"),
    (["create", "../x"], 2, "not a valid agent name"),
    (["create", "a b\x1b[2J"], 2, r"a b\x1b[2J"),
    (["create", "x" * 65], 2, "up to 64"),
    (["create", "x", "--owner", "root"], 1, "only root"),
    (["destroy"], 2, "name"),
    (["frobnicate"], 2, "No such command"),
    (["run", "--grnt", "x", "true"], 2, "--grant"),
    (["run", "--grant", "proj", "true"], 2, "PATH:RIGHTS"),
    (["run", "--grant", "missing:r", "true"], 125, "no such file"),
    (["run", "--env", "UNSET", "true"], 2, "UNSET"),
    (["run", "--env", "a b=1", "true"], 2, "not a variable name"),
    (["run", "--rm", "-a", "x", "true"], 2, "--rm"),
]


def test_bad_input_gets_one_message_and_changes_nothing(alice, project, snapshot):
    before = snapshot(alice.home)
    for command, code, says in BAD_COMMANDS:
        assert says in refusal(alice.au(*command, check=False), code), command
        assert snapshot(alice.home) == before and world.traces(alice) == [], command
    assert alice.json("list")["agents"] == []


@pytest.mark.parametrize(("typed", "meant"), [("WR", "rw"), ("ro", "r"), ("r-x", "rx"), ("xwr", "rwx")])
@pytest.mark.matrix
def test_rights_are_taken_in_any_spelling(alice, project, typed, meant):
    assert alice.json("grant", "proj/", typed)["rights"] == meant


def test_a_filesystem_without_acls_is_named(alice, root):
    alice.sh("mkdir ram tmp")
    for kind in ("ram", "tmp"):
        root.sh(f"mount -t {kind}fs none {alice.home}/{kind} && chown {alice.name} {alice.home}/{kind}")
    try:
        assert "ramfs has no POSIX ACLs" in refusal(alice.au("grant", "ram", "rw", check=False))
        assert alice.json("grant", "tmp", "rw")["changed"]
        alice.au("destroy", "default")
    finally:
        root.sh(f"umount {alice.home}/ram {alice.home}/tmp")


def test_odd_names_are_handled_and_printed_safely(alice, snapshot):
    top = "odd\n\x1b[31m\udcff"
    alice.call("mkdir", top)
    alice.write(f"{top}/key\n\x1b]0;\udcfe", "private", 0o600)
    alice.write(f"{top}/plain\udcfd", "open")
    before = snapshot(alice.home / top)
    said = alice.au("grant", top, "rwx").stdout
    done = alice.run("cat plain*; cat key* || printf x > \"$(printf 'a\\033\\377')\"; chmod +x a*", cwd=top)
    assert (
        done.stdout == "open" and os.lstat(os.fsencode(alice.home / top) + b"/a\x1b\xff").st_uid == alice.uid
    )
    for command in (["show"], ["review"], ["log"], ["why", top], ["revoke", top], ["grant", top + "x", "r"]):
        result = alice.au(*command, check=False)
        said += result.stdout + result.stderr
    assert (
        said.replace("\n", "").isprintable() and r"odd\n\x1b[31m\xff" in said and r"key\n\x1b]0;\xfe" in said
    )
    assert before.items() <= snapshot(alice.home / top).items()
