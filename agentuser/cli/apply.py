"""The `apply` command."""

from typing import Annotated

import typer

from agentuser.api import AppliedChange, ApplyResult
from agentuser.cli import output
from agentuser.cli.options import Json, OwnerName
from agentuser.errors import usage
from agentuser.model import display


def register(app: typer.Typer) -> None:
    app.command()(apply)


def apply(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A TOML policy file, or - for stdin.")],
    check: Annotated[
        bool, typer.Option("--check", "--dry-run", help="Print the difference, and change nothing.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Destroy agents that the file does not name.")
    ] = False,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="With --check: paths and secrets may be yet to come.")
    ] = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Make agents match a policy file, and print the difference."""
    if allow_missing and not check:
        raise usage("--allow-missing goes with --check", "add --check, or leave it out")

    def show(change: AppliedChange) -> None:
        output.bar.clear()
        output.line(change["line"])

    def sum_up(result: ApplyResult) -> None:
        count = display.count(len(result["changes"]), "change")
        output.line(f"{count} {'to make' if check else 'made'}" if result["changed"] else "nothing to change")

    result = output.client(owner).apply(
        file, check=check, prune=prune, allow_missing=allow_missing, on_change=None if as_json else show
    )
    output.emit(result, as_json, sum_up)
