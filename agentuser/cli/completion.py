"""What the shell offers for agents, profiles, secrets and rights."""

from collections.abc import Callable

import click

from agentuser.api import Client
from agentuser.errors import Error
from agentuser.model import names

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
