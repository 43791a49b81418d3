"""An agent asks for a host or a path, and its owner answers from elsewhere."""

import os
from pathlib import Path

import pytest

from support import wait_for
from support.remote import Shell, remote_fixture  # noqa: F401
from support.shell import refusal
from support.terminal import open_terminal_fixture  # noqa: F401

WEB = "web.example.test"
FETCH = f"curl -sSf -m 60 -o /dev/null http://{WEB}/ 2>/dev/null; echo $?"


@pytest.fixture
def shell(alice, project):
    alice.au("grant", project, "rwx")
    return Shell(alice, cwd=project)


def waiting(user, count=1):
    def look():
        found = user.json("approve", "--list")["requests"]
        return found if len(found) >= count else None

    return wait_for(look)


def ask(shell, user, words):
    shell.send(f"agentuser ask {words}; echo $?")
    return waiting(user)[-1]


def test_a_host_is_asked_for_approved_and_used(remote, alice, shell, project):
    request = ask(shell, alice, f"{WEB} --reason \"$(printf 'docs \\033[2J\\n9: fake')\"")
    assert (request["target"], request["kind"], request["agent"]) == (WEB, "host", "default")
    listed = alice.au("approve", "--list").stdout
    assert "\x1b" not in listed and "\n9: fake" not in listed and "docs" in listed and str(project) in listed
    alice.au("approve", request["id"], "--ttl", "1h")
    assert shell.output() == "granted\n0" and shell(FETCH) == "0"
    assert [(item["host"], item["ttl"], item["session"]) for item in alice.json("show")["net"]] == [
        (WEB, 3600, None)
    ]
    assert shell(f"agentuser ask {WEB}; echo $?") == "granted\n0"
    assert alice.json("approve", "--list")["requests"] == []
    assert "has been answered" in refusal(alice.au("approve", request["id"], check=False))
    assert f"default asks for {WEB}" in shell.close()


def test_a_path_can_be_approved_for_the_session_alone(alice, shell):
    notes = alice.home / "notes.txt"
    alice.au("approve", ask(shell, alice, "../notes.txt r")["id"], "--for-session")
    assert shell.output() == "granted\n0" and shell(f"cat {notes}") == notes.read_text().strip()
    alice.au("approve", ask(shell, alice, f"{notes} rw")["id"], "--for-session")
    assert shell.output() == "granted\n0" and shell(f"echo more >> {notes}; echo $?") == "0"
    shell.close()
    assert len(alice.json("show")["grants"]) == 1 and not os.listxattr(notes)


def test_no_and_no_answer_both_give_1_and_tell_nothing_of_what_exists(alice, shell):
    said = set()
    for name in ("notes.txt", "missing.txt"):
        said.add(shell(f"agentuser ask ../{name} r --wait 1s; echo $?"))
    assert len(said) == 1 and said.pop().endswith("\n1")
    for name, request in zip(("notes.txt", "missing.txt"), waiting(alice, 2), strict=True):
        shell.send(f"agentuser ask ../{name} r --reason again; echo $?")
        wait_for(lambda: waiting(alice)[0]["reason"] == "again")
        alice.au("approve", "--deny", request["id"])
        assert shell.output() == "agentuser: not granted: your owner said no\n1"
    assert "cannot be used from inside" in shell("agentuser approve")
    assert "only inside a session" in alice.au("ask", WEB, check=False).stderr


def test_a_refused_host_becomes_a_request_and_a_plain_grant_answers_one(remote, alice, shell):
    assert shell(FETCH) != "0"
    (request,) = waiting(alice)
    assert request["refused"] and request["target"] == WEB
    alice.au("approve", request["id"], "--for-session")
    assert shell(FETCH) == "0"
    ask(shell, alice, "other.example.test")
    alice.au("net", "allow", "*.example.test")
    assert shell.output() == "granted\n0" and alice.json("approve", "--list")["requests"] == []


def test_an_approval_lifts_nothing(alice, project, host_policy):
    host_policy('forbidden_hosts = ["bad.example.test"]\n')
    alice.sh(
        "mkdir -p data/inner ../other/.git ../.ssh ../open; touch .env .envrc key ../own",
        cwd=project,
    )
    alice.sh("chmod 600 proj/key own")
    alice.au("grant", project, "rwx", "--sensitive")
    alice.au("deny", project / "data")
    shell = Shell(alice, cwd=project)
    shell("ln -s ../open link")
    asked = [
        "data r",
        "data/inner r",
        ".env r",
        "key r",
        ".envrc rw",
        "../other/.git rw",
        "../.ssh r",
        "../own r",
    ]
    asked += ["/etc/shadow r", "bad.example.test", WEB, "../open r"]
    shell(" & ".join(f"agentuser ask {words} --wait 0" for words in asked) + "; wait")
    before, found = alice.json("show"), waiting(alice, len(asked))
    for request in found:
        if not request["target"].endswith("/open"):
            assert request["obstacle"] and refusal(alice.au("approve", request["id"], check=False))
    assert alice.json("show") == before
    alice.au("approve", next(one["id"] for one in found if not one["obstacle"]))
    assert shell("ls link/; echo $?") == "0"


def test_requests_are_limited(alice, shell):
    script = """python3 -c 'import json, os, socket
for n in range(60):
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(os.environ["AGENTUSER_ASK"])
    body = json.dumps({"type": "WantsHost", "host": f"h{n}.example.test", "reason": "x" * 9999}).encode()
    sock.sendall(len(body).to_bytes(4, "big") + body if n % 10 else b"\\xff" * 9)'"""
    shell(script)
    assert "too many" in shell("agentuser ask last.example.test")
    found = waiting(alice)
    assert len(found) == 20 and max(len(one["reason"]) for one in found) == 300
    shell.close()
    assert alice.json("approve", "--list")["requests"] == []


def test_the_owner_hears_of_it_and_answers_with_one_key_elsewhere(alice, open_terminal):
    heard, program = alice.home / "heard", Path("/usr/local/bin/notify-send")
    program.write_text(f'#!/bin/sh\necho "$@" >> {heard}\n')
    program.chmod(0o755)
    try:
        script = "for h in a b c; do agentuser ask $h.example.test >/dev/null 2>&1; echo $h=$?; done"
        agents, owners = open_terminal(alice), open_terminal(alice)
        agents.type(f"agentuser run sh -c '{script}'")
        for host, key, code in (("a", "g", 0), ("b", "n", 1), ("c", "s", 0)):
            agents.wait(lambda: agents.ask("window_bell_flag") == "1" and waiting(alice))
            owners.type("clear; agentuser approve")
            owners.wait(lambda host=host: f"{host}.example" in owners.screen() and "[n]o" in owners.screen())
            assert "example.test" not in agents.screen().replace("$h.example.test", "")
            owners.press(key)
            agents.wait_for_line(f"{host}={code}")
            owners.wait_for_prompt()
        wait_for(lambda: heard.exists() and "asks for c.example.test" in heard.read_text())
    finally:
        program.unlink()
    assert [item["host"] for item in alice.json("show")["net"] if not item["session"]] == ["a.example.test"]
