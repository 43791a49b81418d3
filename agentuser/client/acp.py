"""Keeping an agent that an editor drives over the Agent Client Protocol inside its session.

An editor offers to read and write files and to run commands for its agent, all as the owner. The offer is
taken out of the handshake, and the editor gets only the messages that show something or ask the user.
"""

import json
import os
import re
import select
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from agentuser.errors import printable
from agentuser.model import mcp

Message = dict[str, Any]

_TO_EDITOR = (
    *("session/update", "session/request_permission", "$/cancel_request"),
    *("elicitation/create", "elicitation/complete"),
)
_FIELDS = ("jsonrpc", "id", "method", "params", "result", "error")
_NO_OFFER = {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
_TERMINAL_LOGIN = "terminal-auth"  # the agent names a command, and the editor runs it
_METHOD_NOT_FOUND = -32601
_MAX_LINE, _MAX_SAID = 64 << 20, 20


def is_handshake(data: bytes) -> bool:
    """Whether input begins as an editor's does. MCP has an `initialize` too, with a date for its version."""
    first = data.lstrip().partition(b"\n")[0]
    signs = (rb"\A\{", rb'"method"\s*:\s*"initialize"', rb'"protocolVersion"\s*:\s*\d|"clientCapabilities"')
    return all(re.search(sign, first) for sign in signs)


class EditorLink:
    """A filter between the editor and the agent's streams. `log` is the editor's, if it has one.

    Our answers to the agent wait in the pipe `answers`, so that one thread alone writes to the agent.
    """

    def __init__(self, log: int | None) -> None:
        self._log, self._filter = log, AcpFilter(self.say)
        self.answers, self._answer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def to_agent(self, data: bytes) -> bytes:
        return self._filter.to_agent(data)

    def to_editor(self, data: bytes) -> bytes:
        passed, refusals = self._filter.to_editor(data)
        for refusal in (one for one in refusals if len(one) <= select.PIPE_BUF):
            with suppress(OSError):  # an agent that reads nothing gets no answer
                os.write(self._answer, refusal)
        return passed

    def say(self, text: str) -> None:
        if self._log is not None:
            with suppress(OSError):
                os.write(self._log, os.fsencode(f"agentuser: {text}\n"))

    def close(self) -> None:
        os.close(self.answers)
        os.close(self._answer)


class AcpFilter:
    """Each direction has a thread of its own. `say` writes a line for the editor's log."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._said = say, set[str]()
        self._from_editor, self._from_agent = _Lines(), _Lines()

    def to_agent(self, data: bytes) -> bytes:
        passed = []
        for message in self._from_editor.messages(data, self._note):
            params = message.get("params")
            if isinstance(params, dict) and message.get("method") == "initialize":
                offered = params.get("clientCapabilities")
                offered = _without(offered, "auth") if isinstance(offered, dict) else {}
                if isinstance(offered.get("_meta"), dict):
                    offered["_meta"] = _without(offered["_meta"], _TERMINAL_LOGIN)
                params["clientCapabilities"] = offered | _NO_OFFER
            elif isinstance(params, dict) and isinstance(params.get("mcpServers"), list):
                params["mcpServers"] = list(filter(self._has_no_key, params["mcpServers"]))
            passed.append(_line(message))
        return b"".join(passed)

    def to_editor(self, data: bytes) -> tuple[bytes, list[bytes]]:
        """What the editor gets, and our answers to the requests that it does not."""
        passed, answers = [], []
        for message in self._from_agent.messages(data, self._note):
            # Written anew, so that the editor's parser cannot see another method in it than ours did.
            message = {field: message[field] for field in _FIELDS if field in message}
            if "method" not in message or message["method"] in _TO_EDITOR:
                result = message.get("result")
                if isinstance(result, dict) and isinstance(result.get("authMethods"), list):
                    result["authMethods"] = [one for one in result["authMethods"] if not _runs_outside(one)]
                passed.append(_line(message))
            elif "id" in message:
                text = f"refused {str(message['method'])[:80]}: the editor is outside the sandbox"
                self._note(text)
                error = {"code": _METHOD_NOT_FOUND, "message": f"agentuser {text}"}
                answers.append(_line({"jsonrpc": "2.0", "id": message["id"], "error": error}))
        return b"".join(passed), answers

    def _has_no_key(self, server: object) -> bool:
        """The editor sends its own MCP servers along, with their keys."""
        if isinstance(server, dict) and mcp.holds_key(server):
            self._note(
                f"the editor's MCP server {str(server.get('name'))[:60]} is left out: it may hold a key"
            )
            return False
        return True

    def _note(self, text: str) -> None:
        if text not in self._said and len(self._said) < _MAX_SAID:
            self._said.add(text)
            self._say(printable(text))


class _Lines:
    def __init__(self) -> None:
        self._begun = bytearray()

    def messages(self, data: bytes, note: Callable[[str], None]) -> Iterator[Message]:
        """Those that `data` completes. A batch is taken apart."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._begun = self._begun + end, bytearray()
            try:
                found = json.loads(line) if line.strip() else []
            except (ValueError, RecursionError):
                note(f"not an ACP message: {line[:200].decode(errors='replace')}")
                continue
            yield from (
                one for one in (found if isinstance(found, list) else [found]) if isinstance(one, dict)
            )
        if len(self._begun) < _MAX_LINE:  # what is cut short is no JSON, and is dropped at its end
            self._begun += rest


def _runs_outside(method: object) -> bool:
    """Whether the editor would start a command for this way to log in, with words that the agent chose."""
    return isinstance(method, dict) and (method.get("type") == "terminal" or _TERMINAL_LOGIN in str(method))


def _without(table: Message, key: str) -> Message:
    return {name: value for name, value in table.items() if name != key}


def _line(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"
