"""Sending a plain request that takes access away before typer loads, which takes longer than the cut.

The command is then parsed as usual, and finds its request under way.
"""

import os
from contextlib import suppress

from agentuser.client import connection, paths
from agentuser.errors import Error
from agentuser.model import hosts, names
from agentuser.protocol import requests
from agentuser.protocol.requests import Request
from agentuser.protocol.results import Noted


def send_ahead(arguments: list[str]) -> None:
    words, agent = [word for word in arguments if word != "--json"], os.environ.get("AGENTUSER_AGENT", "")
    for index, word in enumerate(words[:-1]):
        if word in ("-a", "--agent"):
            words, agent = words[:index] + words[index + 2 :], words[index + 1]
            break
    with suppress(Error):  # typer's turn comes, and says it again
        if not any(word.startswith("-") for word in words) and (request := _request(words, agent)):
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
