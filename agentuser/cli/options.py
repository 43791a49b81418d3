"""Options that several commands share, and what the shell offers for them."""

from collections.abc import Callable
from typing import Annotated

import click
import typer

from agentuser.api import Client
from agentuser.errors import Error
from agentuser.model import names

AgentName = Annotated[
    str,
    typer.Option(
        "--agent",
        "-a",
        envvar="AGENTUSER_AGENT",
        metavar="NAME",
        help="The agent to act on; . is this folder's.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
OwnerName = Annotated[
    str | None, typer.Option("--owner", metavar="USER", help="Act for this user (root only).")
]
Ttl = Annotated[
    str | None, typer.Option("--ttl", metavar="D", help="Expire after this long: 15m, 1h30m, 7d.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
AcceptExposure = Annotated[
    bool,
    typer.Option("--accept-exposure", help="Allow an agent both sensitive files and a way to send them."),
]
AnyAgent = Annotated[
    str | None,
    typer.Option(
        "--agent", "-a", envvar="AGENTUSER_AGENT", metavar="NAME", help="Only this agent.", show_default=False
    ),
]
FoldersAgent = Annotated[
    str | None,
    typer.Option(
        "--agent",
        "-a",
        envvar="AGENTUSER_AGENT",
        metavar="NAME",
        help="The agent to ask about; the folder's own, if it has one.",
        show_default=False,
    ),
]
NameArgument = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The agent, in place of -a.", show_default=False)
]


# What the shell offers for agents, profiles, secrets and rights.


_CHOICES: dict[str, Callable[[], list[str]]] = {
    "agent": lambda: [names.HERE, *(agent["name"] for agent in Client().agents())],
    "profile": lambda: [profile["name"] for profile in Client().profiles()],
    "secret": lambda: [secret["name"] for secret in Client().secret_list()["secrets"]],
    "rights": lambda: ["r", "rx", "rw", "rwx"],
}
_NAME_IN = {"profile": "profile", "secret": "secret"}  # what a parameter called `name` is in these groups


def attach(command: click.Command, kind_of_name: str = "agent") -> None:
    for parameter in command.params:
        kind = {"name": kind_of_name, "token": "secret"}.get(parameter.name or "", parameter.name or "")
        if kind in _CHOICES and (parameter.name != "name" or command.name not in ("create", "add")):
            parameter._custom_shell_complete = _completer(_CHOICES[kind])
    for name, inner in command.commands.items() if isinstance(command, click.Group) else ():
        attach(inner, _NAME_IN.get(name, kind_of_name))


def _completer(
    choices: Callable[[], list[str]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
        try:
            return [choice for choice in choices() if choice.startswith(typed)]
        except Error:
            return []

    return complete
