"""The `setup` command."""

import functools
import os
import sys
from typing import Annotated

import typer

from agentuser import layout
from agentuser.api import Client
from agentuser.cli import options, output
from agentuser.errors import Error, usage
from agentuser.quoting import quote

Users = Annotated[
    list[str] | None,
    typer.Option("--user", metavar="USER", help="Let this user own agents. Default: the user who ran sudo."),
]
Remove = Annotated[bool, typer.Option("--remove", help="Destroy every agent, then uninstall agentuser.")]
KeepData = Annotated[
    bool, typer.Option("--keep-data", help="With --remove: keep all that is stored, for installing again.")
]
EndSessions = Annotated[
    bool, typer.Option("--end-sessions", help="Stop running sessions if they cannot follow this upgrade.")
]


def register(app: typer.Typer) -> None:
    app.command()(setup)


def setup(
    users: Users = None,
    remove: Remove = False,
    keep_data: KeepData = False,
    end_sessions: EndSessions = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Prepare this host, or upgrade it to this version (as root)."""
    if remove and users:
        raise usage(
            "--remove uninstalls agentuser for all users", "to remove one member: gpasswd -d USER agentuser"
        )
    if keep_data and not remove:
        raise usage("--keep-data goes with --remove", "leave it out: an upgrade keeps all that is stored")
    if os.geteuid() != 0:
        # With its full path, since sudo's PATH has no ~/.local/bin.
        program = [os.path.abspath(sys.argv[0])]
        if not os.access(program[0], os.X_OK):
            program = [sys.executable, "-m", "agentuser"]
        raise Error("setup must run as root", " ".join(map(quote, ["sudo", *program, *sys.argv[1:]])))

    from agentuser.install import setup as host  # slow to import, and no other command needs it

    caller = os.environ.pop("SUDO_USER", "")  # from here on act as root, not for that user
    if remove:
        report = host.remove(functools.partial(_destroy_agents, keep_data), dry_run, keep_data)
    else:
        report = host.install(users or caller.split(), dry_run, end_sessions)
        if report.changes and not dry_run:
            report.notes += _finish_upgrade()
    notes = [{"message": note, "hint": ""} for note in report.notes]
    result = {"changed": bool(report.changes), "changes": report.changes, "notes": notes}

    def for_people(_: object) -> None:
        for change in report.changes:
            output.line(f"would {change}" if dry_run else change)
        if not report.changes:
            output.line("nothing to remove" if remove else "this host is set up already")

    output.emit(result, as_json, for_people)
    for note in report.notes:
        output.say(note)


def _finish_upgrade() -> list[str]:
    """Each owner's service brings its state and its granted trees in line. Returns what went wrong."""
    try:
        if os.path.exists(layout.LEDGER):
            Client(on_notice=output.say).gc()
    except Error as error:
        return [f"not all grants are upgraded yet: {error.message}; run `sudo agentuser gc` to try again"]
    return []


def _destroy_agents(keep_data: bool, dry_run: bool) -> list[str]:
    client = Client(on_notice=output.say)
    agents = client.agents()
    if not dry_run:
        client.purge(keep_data=keep_data)
    return [
        f"{'suspend' if keep_data else 'destroy'} {agent['owner']}'s agent {agent['name']}"
        for agent in agents
    ]
