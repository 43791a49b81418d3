"""Every command, put together."""

import importlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Annotated

import click
import typer
from typer.core import TyperGroup

from agentuser import __version__
from agentuser.cli import options, output
from agentuser.cli.parser import Syntax
from agentuser.errors import Error

_ABOUT = """Run each AI agent as its own throwaway Unix user, with only the paths, hosts and tokens you grant.

\b
In a project's folder:
  agentuser run --profile claude   start a coding agent here
  agentuser run --rm -- COMMAND    run any command as a fresh agent
  agentuser diff                   see what it changed
  agentuser undo                   put that back
"""
_RUN = """Run a command, or a shell, as an agent.

Options last for this run. The exit code is the command's own, 128+N for signal N, 124 for
--timeout, 125 for a failure of agentuser's, and 126 or 127 as in a shell.
"""
_EXEC = """Run another command, or a shell, in a running session.

It has the session's files, network, tokens and limits, and ends with it. The exit codes are `run`'s.
"""


_GROUPS = {
    "Every day": "run approve diff undo accept",
    "Giving and taking access": "grant deny revoke net secret token ask",
    "Finding out what an agent can do, and did": "show why review checkpoints log exposure",
    "Agents and their sessions": "list ps exec stop create reset destroy profile",
    "Looking after the host": "apply sync gc doctor setup",
}
# The module of cli/ whose `register` adds each command.
_MODULES = {
    "grants": "grant deny revoke sync why",
    "copies": "diff undo accept review checkpoints",
    "agents": "create stop reset destroy gc",
    "reports": "list show ps log",
    "net": "net",
    "tokens": "secret token exposure",
    "profiles": "profile",
    "approve": "approve",
    "setup": "setup",
    "host": "apply doctor",
}


class _Grouped(TyperGroup):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _GROUPS.items():
            listed = [name for name in names.split() if name in self.commands]
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(11), self.commands[name].get_short_help_str(90)) for name in listed]
                )


def build(typed: str = "") -> click.Command:
    """If `typed` is one of the commands in `_MODULES`, the other modules are not loaded."""
    app = typer.Typer(
        help=_ABOUT,
        cls=_Grouped,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
    )
    app.callback()(_options)
    own = [module for module, commands in _MODULES.items() if typed in commands.split()]
    for module in own or _MODULES:
        importlib.import_module(f"agentuser.cli.{module}").register(app)
    group = typer.main.get_command(app)
    assert isinstance(group, click.Group)
    if not own:
        group.commands = _with_hand_parsed(group.commands)
    options.attach(group)
    return group


def _with_hand_parsed(others: Mapping[str, click.Command]) -> dict[str, click.Command]:
    from agentuser.cli import inside, joining, run

    return {
        "run": _described(run.SYNTAX, "command", "[--] [COMMAND]...", _RUN),
        "exec": _described(joining.SYNTAX, "command", "[--] [COMMAND]...", _EXEC),
        **others,
        "ask": _described(inside.SYNTAX, "what", "HOST[:PORT] | PATH RIGHTS", inside.HELP),
    }


def _described(syntax: Syntax, name: str, words: str, about: str) -> click.Command:
    """For the help and completion of a command that `parser.py` parses."""
    options = [
        click.Option(
            [one.name, *filter(None, [one.short])],
            metavar=one.value,
            is_flag=not one.value,
            multiple=one.repeats,
            help=one.help,
        )
        for one in syntax.options
    ]
    rest = click.Argument([name], nargs=-1, metavar=words)
    return click.Command(syntax.command, params=[*options, rest], help=about)


def main(arguments: list[str]) -> int:
    try:
        code = build(arguments[0] if arguments else "").main(arguments, "agentuser", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as bare:
        print(bare.format_message(), file=sys.stderr)
        return 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "agentuser"
        return _fail(Error(error.format_message(), f"see: {command} --help", 2), arguments)
    except Error as error:
        return _fail(error, arguments)
    except click.Abort:
        return 130
    except BrokenPipeError:
        os.dup2(os.open("/dev/null", os.O_WRONLY), 1)
        return 141
    return code if isinstance(code, int) else 0


def _fail(error: Error, arguments: list[str]) -> int:
    output.say(error.message, error.hint)
    if "--json" in arguments:
        print(json.dumps({"error": error.message, "hint": error.hint}))
    return error.code


def _version(asked: bool) -> None:
    if asked:
        print(f"agentuser {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
