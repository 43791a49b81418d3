"""grant, deny, revoke, sync and why."""

import os
from typing import Annotated

import typer

from agentuser.cli import net, output
from agentuser.cli.options import AcceptExposure, AgentName, DryRun, FoldersAgent, Json, OwnerName, Ttl
from agentuser.model import guards, hosts, units
from agentuser.model.names import DEFAULT_AGENT
from agentuser.protocol import results

UserPath = Annotated[str, typer.Argument(metavar="PATH", help="A file or folder.", show_default=False)]

_LISTED = 10
_SKIPPED = {
    "symlinks": ("symlink's target", "symlinks' targets"),
    "mounts": ("other mount", "other mounts"),
    "hard_links": ("file with a hard link outside", "files with a hard link outside"),
    "not_yours": ("file that is not yours", "files that are not yours"),
    "setgid": ("setgid file of another group", "setgid files of other groups"),
    "unreadable": ("folder that you cannot read", "folders that you cannot read"),
    "unwritable": ("file that takes no ACL", "files that take no ACL"),
}


def register(app: typer.Typer) -> None:
    for command in (grant, deny, revoke, sync, why):
        app.command()(command)


def grant(
    path: UserPath,
    rights: Annotated[str, typer.Argument(metavar="RIGHTS", help="r, rx, rw or rwx.", show_default=False)],
    agent: AgentName = DEFAULT_AGENT,
    ttl: Ttl = None,
    include_private: Annotated[
        bool, typer.Option("--include-private", help="Open owner-only files and secrets too.")
    ] = False,
    unprotect: Annotated[
        list[str] | None,
        typer.Option("--unprotect", metavar="REL", help="Let it write this protected file."),
    ] = None,
    traverse: Annotated[
        bool,
        typer.Option("--traverse", help="Let it through the folders above, for use outside a session."),
    ] = False,
    inherit: Annotated[
        bool,
        typer.Option("--inherit", help="Give your folders default ACLs, which override your umask."),
    ] = False,
    no_inherit: Annotated[
        bool, typer.Option("--no-inherit", help="Give your folders no default ACLs (the default).")
    ] = False,
    sensitive: Annotated[
        bool,
        typer.Option("--sensitive", help="An agent with this path gets network only with --accept-exposure."),
    ] = False,
    accept_exposure: AcceptExposure = False,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Give an agent a file, a folder, a socket or a device."""
    result = output.client(owner).grant(
        path,
        rights,
        agent=agent,
        ttl=ttl,
        include_private=include_private,
        unprotect=unprotect or (),
        traverse=traverse,
        inherit=inherit,
        no_inherit=no_inherit,
        sensitive=sensitive,
        accept_exposure=accept_exposure,
        dry_run=dry_run,
    )
    output.emit(result, as_json, lambda _: _print_grant(result, dry_run))


def _print_grant(result: results.GrantResult, dry_run: bool) -> None:
    top = result["path"]
    verb = "already has" if not result["changed"] else "would get" if dry_run else "now has"
    until = f", expiring {output.time_left(result['expires'])}" if result["expires"] else ""
    size = "a device" if top.startswith("/dev/") else units.count(result["opened"], "file")
    output.line(f"{result['agent']} {verb} {result['rights']} on {top} ({size}{until})")
    most = len(result["closed"]) + len(result["protected"]) if dry_run else _LISTED
    if result["closed"]:
        output.line("Closed (--include-private opens owner-only files and secrets):")
        rows = [
            (os.path.relpath(item["path"], top), guards.WHY_CLOSED[item["reason"]])
            for item in result["closed"]
        ]
        output.table((), rows[:most], indent="  ")
        output.more(result["closed_count"] - len(rows[:most]), "--dry-run lists them")
    if protected := [os.path.relpath(path, top) for path in result["protected"]]:
        rest = f" and {len(protected) - most:,} more" if len(protected) > most else ""
        output.line(f"Protected, since they run as you: {', '.join(protected[:most])}{rest}")
    if skipped := [
        units.count(number, *_SKIPPED[kind]) for kind, number in result["skipped"].items() if number
    ]:
        output.line(f"Not changed: {', '.join(skipped)}")


def deny(
    path: UserPath,
    agent: AgentName = DEFAULT_AGENT,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Close a file or folder in a grant: the agent cannot read it."""
    result = output.client(owner).deny(path, agent=agent, dry_run=dry_run)
    verb = "is already" if not result["changed"] else "would be" if dry_run else "is now"
    output.emit(
        result, as_json, lambda _: output.line(f"{result['path']} {verb} closed to {result['agent']}")
    )


def revoke(
    path: UserPath,
    agent: AgentName = DEFAULT_AGENT,
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Do not end a session that is still using the path.")
    ] = False,
    forget: Annotated[
        bool, typer.Option("--forget", help="Give up a pending revoke, of a path that is gone for good.")
    ] = False,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Take back a `grant` or a `deny`, and restore permissions."""
    result = output.client(owner).revoke(
        path, agent=agent, keep_running=keep_running, dry_run=dry_run, forget=forget
    )
    done = f"{'would revoke' if dry_run else 'revoked'} {result['path']} from {result['agent']}"
    text = (
        done if result["changed"] else f"{result['agent']} has no grant, and no `deny`, on {result['path']}"
    )
    output.emit(result, as_json, lambda _: output.line(text))


def sync(
    agent: AgentName = DEFAULT_AGENT, dry_run: DryRun = False, owner: OwnerName = None, as_json: Json = False
) -> None:
    """Repair an agent's ACL entries, and make its files yours now."""
    result = output.client(owner).sync(agent=agent, dry_run=dry_run)
    done = f"{'would write' if dry_run else 'wrote'} {units.count(result['written'], 'ACL')}"
    text = (
        f"{done}, handed back {units.count(result['handed_back'], 'file')}"
        if result["changed"]
        else "nothing has drifted"
    )
    output.emit(result, as_json, lambda _: output.line(text))


def why(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A path, or HOST[:PORT].", show_default=False)
    ],
    agent: FoldersAgent = None,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Explain what an agent may do with a path or a host."""
    client = output.client(owner)
    if not os.path.lexists(target) and hosts.is_host(target):
        output.emit(client.why_host(target, agent=agent), as_json, net.print_why)
    else:
        output.emit(client.why(target, agent=agent), as_json, _print_why)


def _print_why(result: results.WhyPathResult) -> None:
    output.line(f"{result['path']}, for {result['agent']}:")
    allowed = {"read": result["read"], "write": result["write"], "execute": result["execute"]}
    rows = [(act, "yes" if may else "no", result["reasons"][act]) for act, may in allowed.items()]
    output.table((), rows, indent="  ")
    fixes = {fix: act for act, fix in reversed(result["fixes"].items()) if fix}
    for fix, act in reversed(fixes.items()):
        output.line(f"To let it {act}: {fix}")
