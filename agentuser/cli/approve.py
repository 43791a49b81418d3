"""`agentuser approve`."""

import sys
import termios
from typing import Annotated

import click
import typer

from agentuser.api import Client
from agentuser.cli import output
from agentuser.cli.options import AnyAgent, Json, OwnerName, Ttl
from agentuser.errors import Error, usage
from agentuser.protocol.asking import ApproveResult, RequestInfo

_KEYS = {"s": "session", "y": "session", "g": "good", "a": "good", "n": "no"}


def register(app: typer.Typer) -> None:
    app.command()(approve)


def approve(
    ids: Annotated[
        list[int] | None, typer.Argument(metavar="[ID]...", help="Answer these, with no prompt.")
    ] = None,
    deny: Annotated[bool, typer.Option("--deny", help="Say no.")] = False,
    for_session: Annotated[
        bool, typer.Option("--for-session", help="Grant it only to the session that asked.")
    ] = False,
    ttl: Ttl = None,
    listing: Annotated[bool, typer.Option("--list", help="Show what waits, and answer nothing.")] = False,
    agent: AnyAgent = None,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Answer what running agents have asked for, or were refused."""
    client = output.client(owner)
    if (listing and (ids or deny)) or (deny and (ttl or for_session)):
        raise usage("these options do not go together", "use --list, --deny, or --ttl and --for-session")
    if ids:
        done = [
            client.approve(one, deny=deny, for_session=for_session, ttl=ttl) for one in dict.fromkeys(ids)
        ]
        output.emit({"changed": True, "answers": done}, as_json, lambda _: list(map(_print_answer, done)))
        return
    if deny:
        raise usage("--deny needs the id of a request", "see: agentuser approve --list")
    found = client.requests(agent)
    if as_json or not found:
        output.emit({"requests": found}, as_json, lambda _: output.line("no request is waiting"))
        return
    asks = not listing and sys.stdin.isatty() and sys.stdout.isatty()
    for request in found:
        _print_request(request)
        if asks and not _prompt(client, request, ttl):
            return
    if not (asks or listing):
        output.say("nothing was answered, since this is no terminal", f"agentuser approve {found[0]['id']}")


def _prompt(client: Client, request: RequestInfo, ttl: str | None) -> bool:
    """Ask the owner about one request. Returns False if the owner wants to quit."""
    choices = "[n]o" if request["obstacle"] else "for this [s]ession, for [g]ood, [n]o"
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # a key that was meant for the one before must not answer
    print(f"  {choices}, or Enter to leave it: ", end="", flush=True)
    key = click.getchar().lower()
    print(answer := _KEYS.get(key, ""))
    if answer:
        deny, for_session = answer == "no", answer == "session"
        try:
            _print_answer(client.approve(request["id"], deny=deny, for_session=for_session, ttl=ttl))
        except Error as error:
            output.say(error.message, error.hint)
    return key not in ("q", "\x1b")


def _print_request(request: RequestInfo) -> None:
    verb = "was refused" if request["refused"] else "asks for"
    output.line(f"{request['id']}: {request['agent']} {verb} {_what(request)}")
    if request["reason"]:
        output.line(f'  in its own words: "{request["reason"]}"')
    output.line(
        f"  {request['obstacle']}" if request["obstacle"] else f"  if you agree: {request['exposes']}"
    )
    if request["fix"]:
        output.line(f"  to give it all the same: {request['fix']}")
    if request["obstacle"]:
        output.line(f"  to end its wait: agentuser approve {request['id']} --deny")


def _print_answer(result: ApproveResult) -> None:
    request = result["request"]
    output.line(f"{request['agent']} {'now has' if result['approved'] else 'does not get'} {_what(request)}")
    if request["fix"]:
        output.line(f"To give it all the same: {request['fix']}")


def _what(request: RequestInfo) -> str:
    return request["target"] + f" ({request['rights']})" * bool(request["rights"])
