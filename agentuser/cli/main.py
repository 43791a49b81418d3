"""The `agentuser` command. `run` and `exec` are dispatched before anything heavy is imported."""

import gc
import os
import sys

from agentuser.cli.parser import Option, Syntax, WantsHelp
from agentuser.client import spawn
from agentuser.errors import Error

TYPE_CHECKING = False  # as in `typing`, whose import the monitor's start must not wait for
if TYPE_CHECKING:
    from typing import NoReturn

_WITHOUT_MONITOR = ("setup", "doctor", "profile", "exec")
_BEFORE_THE_COMMAND = Syntax(
    "agentuser",
    Option("--agent", "NAME", short="-a", may_be_empty=True),
    Option("--owner", "USER", may_be_empty=True),
    Option("--json"),
)


def main() -> int:
    while (spare := os.open("/dev/null", os.O_RDWR)) <= 2:  # a closed stream's number must not go to a socket
        pass
    os.close(spare)
    arguments = sys.argv[1:]
    if _is_for_inside(arguments):
        from agentuser.cli import inside

        try:
            return inside.main(arguments)
        except WantsHelp:
            arguments = ["ask", "--help"]
    arguments = _options_last(arguments)
    command = arguments[0] if arguments else "-"
    if _can_start_ahead(command, arguments):
        spawn.start_ahead()
    gc.freeze()
    gc.set_threshold(50_000)  # start-up makes many objects and no garbage
    try:
        if command == "run":
            from agentuser.cli import run

            try:
                _exit(run.main(arguments[1:]))
            except WantsHelp:
                arguments = ["run", "--help"]
        if command == "exec":
            from agentuser.cli import joining

            try:
                _exit(joining.main(arguments[1:]))
            except WantsHelp:
                arguments = ["exec", "--help"]
        if {"revoke", "deny", "stop"}.intersection(arguments[:2]):
            from agentuser.cli import early_send

            early_send.send_ahead(arguments)
        from agentuser.cli import app

        _exit(app.main(arguments))
    except KeyboardInterrupt:
        return 130


def _exit(code: int) -> "NoReturn":
    """Without tearing Python down, which takes 10 to 25 ms."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            code = code or 1
    os._exit(code)


def _is_for_inside(arguments: list[str]) -> bool:
    if not arguments or {"-h", "--help", "--version"} & set(arguments[:2]):
        return False
    return arguments[0] == "ask" or any(word.startswith("--status-fd=") for word in arguments[:2])


def _can_start_ahead(command: str, arguments: list[str]) -> bool:
    if not command.isalpha() or command in _WITHOUT_MONITOR or {"-h", "--help"} & set(arguments[:3]):
        return False
    # Root's monitor is started for one owner, and these options are yet to be parsed.
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return os.geteuid() != 0 or not any(word.startswith("--owner") for word in options)


def _options_last(arguments: list[str]) -> list[str]:
    """`agentuser -a NAME grant ...` means what `agentuser grant ... -a NAME` does."""
    rest, given = list(arguments), dict[str, list[str]]()
    try:
        _BEFORE_THE_COMMAND.take_options(rest, given)
    except Error:
        return arguments  # typer reports it
    leading = [name if name == "--json" else f"{name}={value}" for name, (value,) in given.items()]
    cut = 1 if rest[:1] in (["run"], ["exec"]) else rest.index("--") if "--" in rest else len(rest)
    return [*rest[:cut], *leading, *rest[cut:]]
