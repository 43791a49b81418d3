"""The `doctor` command."""

import typer

from agentuser.api import DoctorResult
from agentuser.cli import output
from agentuser.cli.options import Json, OwnerName


def register(app: typer.Typer) -> None:
    app.command()(doctor)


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
