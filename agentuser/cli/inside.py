"""All of agentuser that works in a session: `ask`, and the signing program that git calls. No typer here."""

import os
import socket
import sys

from agentuser import layout
from agentuser.cli import messages
from agentuser.cli.parser import Option, Syntax
from agentuser.errors import Error, usage
from agentuser.model import hosts, rights, units
from agentuser.protocol.asking import (
    SOCKET_NAME,
    SOCKET_VARIABLE,
    AskReply,
    AskRequest,
    WantsHost,
    WantsPath,
    WantsSignature,
)
from agentuser.protocol.wire import Channel

USAGE = "agentuser ask HOST[:PORT] | PATH RIGHTS [--reason TEXT] [--wait D]"
HELP = """Inside a session, ask the owner for a host or a path, and wait for the answer.

RIGHTS is r, rx, rw or rwx. The exit code is 0 once it is granted, and 1 if it is refused or time runs out.
"""
SYNTAX = Syntax(
    "ask",
    Option("--reason", "TEXT", "Why it is needed.", may_be_empty=True),
    Option("--wait", "D", "How long to wait (default: 5m)."),
    usage=USAGE,
)


def main(arguments: list[str]) -> int:
    try:
        if arguments[:1] == ["ask"]:
            return _ask(arguments[1:])
        if "--status-fd=2" in arguments and "-bsau" in arguments:
            return _sign()
        if "--verify" in arguments:  # git checks signatures with the program that makes them
            os.execvp("gpg", ["gpg", *arguments])
        raise usage("this is not how git calls a signing program", USAGE)
    except (Error, OSError) as error:
        failure = error if isinstance(error, Error) else Error(f"this cannot be done here: {error}")
        messages.say(failure.message, failure.hint)
        return failure.code


def _ask(arguments: list[str]) -> int:
    options, words = SYNTAX.parse(arguments)
    given = {"--reason": "", "--wait": "5m"} | {name: values[-1] for name, values in options.items()}
    wait = 0.5 if given["--wait"] in ("0", "0s") else units.parse_duration(given["--wait"])
    request: AskRequest
    if len(words) == 2:
        path = os.path.abspath(os.path.expanduser(words[0]))
        request = WantsPath(path, rights.show(rights.parse(words[1])), given["--reason"])
    elif len(words) == 1 and not words[0].startswith(("/", ".", "~")):
        hosts.parse_target(words[0])
        request = WantsHost(hosts.parse(words[0]).text, given["--reason"])
    else:
        raise usage("ask needs one host, or a path and its rights", USAGE)
    try:
        reply = _send(request, wait)
    except TimeoutError:
        raise Error(
            f"no answer in {given['--wait']}",
            "the request stays; your owner answers with `agentuser approve`. Ask again to wait longer",
        ) from None
    if not reply.yes:
        raise Error(f"not granted: {reply.text}")
    print("granted")
    return 0


def _sign() -> int:
    """Answer git as gpg would. git stores the signature unread, so it may be an SSH one too."""
    reply = _send(WantsSignature(os.fsdecode(sys.stdin.buffer.read())), None)
    if not reply.yes:
        raise Error(reply.text)
    sys.stdout.buffer.write(os.fsencode(reply.text))
    print("\n[GNUPG:] SIG_CREATED ", file=sys.stderr)
    return 0


def _send(request: AskRequest, seconds: float | None) -> AskReply:
    if not os.path.exists(address := os.environ.get(SOCKET_VARIABLE, f"{layout.RUN_DIR}/{SOCKET_NAME}")):
        raise Error("`ask` works only inside a session", "as the owner, use `agentuser grant` or `net allow`")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(address)
        sock.settimeout(seconds)
        (channel := Channel(sock)).tell(request)
        return channel.receive(AskReply) or AskReply(False, "the session takes no requests")
