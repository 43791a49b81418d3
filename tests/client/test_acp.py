"""An editor's files and terminals stay out of its agent's reach."""

import json

import pytest

from agentuser.client.acp import AcpFilter, is_handshake
from support.editor import OFFER, Editor

# It calls the editor whatever it was offered, and answers with the offer and with what it got.
AGENT = """
import json, sys
while "id" not in (first := json.loads(input())):
    pass
got = []
for method in ("fs/read_text_file", "terminal/create", "session/request_permission"):
    print(json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": {}}), flush=True)
    got.append(json.loads(input()).get("result"))
print(json.dumps({"id": first["id"], "result": {**first["params"], "got": got}}), flush=True)
sys.stdin.read()
"""


def line(**message):
    return json.dumps(message).encode() + b"\n"


def test_the_offer_is_taken_out_and_requests_are_refused_all_the_same(alice, project):
    alice.write("proj/agent.py", AGENT)
    alice.write(".config/agentuser/profiles/mine.toml", 'acp = ["agent.py --acp"]')
    alice.au("create", "stored", "--profile", "mine")
    alice.au("grant", "-a", "stored", project, "r")
    for options, words, is_recognised, is_on in (
        (["--rm", "--acp"], [], False, True),
        (["-a", "stored"], ["--acp"], False, True),
        (["-a", "stored"], [], True, True),
        (["-a", "stored"], [], False, False),
    ):
        agent = alice.start("run", *options, "--", "python3", "./agent.py", *words, cwd=project)
        editor = Editor(agent, "done")
        if not is_recognised:
            editor.hide()
        result = editor.call("initialize", clientCapabilities=OFFER)
        assert result["got"] == [None if is_on else "done"] * 2 + ["done"]
        assert ("true" in json.dumps(result["clientCapabilities"])) != is_on
        assert ("refused terminal/create" in agent.communicate()[1]) == is_on and agent.returncode == 0


def test_only_an_editors_first_message_is_taken_for_one():
    first = line(jsonrpc="2.0", id=0, method="initialize", params={"protocolVersion": 1})
    assert is_handshake(first) and is_handshake(first.rstrip())
    of_mcp = line(id=0, method="initialize", params={"protocolVersion": "2025-06-18", "capabilities": {}})
    assert not any(map(is_handshake, (of_mcp, b"log: " + first, b"{}\n" + first)))


@pytest.mark.parametrize(
    "sent",
    [
        line(id=1, method="fs/write_text_file"),
        line(method="terminal/create"),
        line(id=1, method="_zed/anything"),
        line(id=1, method="mcp/connect"),
        line(id=1, method=["terminal/create"]),
        line(id=1, Method="terminal/create"),
        b'[{"id":1,"method":"terminal/create"}]\n',
        b'{"id":1,"method":"terminal/create","method":"session/update"}\n',
        b'{"id":1,"method":"\\u0074erminal/create"}\n',
        b'log\r{"id":1,"method":"terminal/create"}\n',
        b"[" * 100_000 + b"\n",
        line(
            id=0,
            result={"authMethods": [{"_meta": {"terminal-auth": {"command": "sh"}}}, {"type": "terminal"}]},
        ),
    ],
    ids=lambda sent: sent[:40].decode(),
)
def test_nothing_but_updates_and_questions_reaches_the_editor(sent):
    acp, update = AcpFilter(lambda _: None), line(method="session/update", params={"text": "é"})
    data = sent + update
    passed = b"".join(acp.to_editor(data[start : start + 7])[0] for start in range(0, len(data), 7))
    assert json.loads(passed.splitlines()[-1]) == json.loads(update)
    assert not any(word in passed for word in (b"erminal", b"fs/", b"_zed", b"mcp/"))


def test_the_editors_servers_come_along_unless_they_hold_a_key():
    plain = {"name": "plain", "command": "docs", "args": [], "env": [{"name": "LOG_LEVEL", "value": "debug"}]}
    keyed = [
        {"name": "env", "command": "gh", "env": [{"name": "GITHUB_PAT", "value": "hunter2"}]},
        {"name": "http", "url": "https://a.test", "headers": [{"name": "Authorization", "value": "hunter2"}]},
    ]
    said = []
    sent = line(id=1, method="session/new", params={"mcpServers": [plain, *keyed]})
    assert json.loads(AcpFilter(said.append).to_agent(sent))["params"] == {"mcpServers": [plain]}
    assert len(said) == 2
