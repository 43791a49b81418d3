"""Sending a plain request that takes access away before typer loads, which takes longer than the cut.

The command is then parsed as usual, and finds its request under way.
"""

import os
from contextlib import suppress

from agentuser.cli.parser import Option, Syntax, WantsHelp
from agentuser.client import connection, paths
from agentuser.errors import Error
from agentuser.model import hosts, names
from agentuser.protocol import requests
from agentuser.protocol.requests import Request
from agentuser.protocol.results import Noted

# With any other option, the request is left to typer.
_SYNTAX = Syntax("agentuser", Option("--agent", "NAME", short="-a"), Option("--json"))


def send_ahead(arguments: list[str]) -> None:
    with suppress(Error, WantsHelp):  # typer parses the same words next, and reports what is wrong
        given, words = _SYNTAX.parse(arguments)
        agent = given["--agent"][-1] if "--agent" in given else os.environ.get("AGENTUSER_AGENT", "")
        if request := _request(words, agent):
            connection.send_ahead(request)


def _request(words: list[str], given: str) -> Request[Noted] | None:
    agent = given or names.DEFAULT_AGENT
    match words:
        case ["revoke", path]:
            return requests.Revoke(agent, paths.absolute(path))
        case ["deny", path]:
            return requests.Deny(agent, paths.absolute(path))
        case ["net", "revoke", host]:
            return requests.NetRevoke(agent, hosts.parse(host).text)
        case ["token", "revoke", secret]:
            return requests.TokenRevoke(agent, secret)
        case ["stop"]:
            return requests.Stop(agent)
        case ["stop", name] if name:
            return requests.Stop(name)
    return None
