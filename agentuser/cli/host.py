"""The commands that look after a host: `apply` and `doctor`."""

from typing import Annotated

import typer

from agentuser.api import AppliedChange, ApplyResult, DoctorResult
from agentuser.cli import output
from agentuser.cli.options import Json, OwnerName
from agentuser.errors import usage
from agentuser.model import units


def register(app: typer.Typer) -> None:
    for command in (apply, doctor):
        app.command()(command)


def apply(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A TOML policy file, or - for stdin.")],
    check: Annotated[
        bool, typer.Option("--check", "--dry-run", help="Print the difference, and change nothing.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Destroy agents that the file does not name.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="With --prune: also drop drafts whose work was not accepted.")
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
    if force and not prune:
        raise usage("--force goes with --prune", "add --prune, or leave it out")

    def show(change: AppliedChange) -> None:
        output.bar.clear()
        output.line(change["line"])

    def sum_up(result: ApplyResult) -> None:
        count = units.count(len(result["changes"]), "change")
        output.line(f"{count} {'to make' if check else 'made'}" if result["changed"] else "nothing to change")

    result = output.client(owner).apply(
        file,
        check=check,
        prune=prune,
        force=force,
        allow_missing=allow_missing,
        on_change=None if as_json else show,
    )
    output.emit(result, as_json, sum_up)


def doctor(owner: OwnerName = None, as_json: Json = False) -> None:
    """Check what works on this host, and name the fix for what does not. Exits 1 if a check fails."""
    result = output.client(owner).doctor()
    output.emit(result, as_json, _print)
    if not result["ok"]:
        raise typer.Exit(1)


def _print(result: DoctorResult) -> None:
    for check in result["checks"]:
        status = "FAIL" if check["status"] == "fail" else check["status"]
        output.line(f"{status:6}{check['name']:12}{check['detail']}")
        if check["fix"]:
            output.line(f"{'':18}fix: {check['fix']}")
