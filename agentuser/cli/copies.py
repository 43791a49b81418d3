"""diff, undo, accept, review and checkpoints."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from agentuser.cli import output, patches
from agentuser.cli.options import AnyAgent, DryRun, Json, OwnerName
from agentuser.model import names, risks, units
from agentuser.protocol import copies

Paths = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH]...", help="Only these.", show_default=False)
]
Session = Annotated[
    int | None,
    typer.Option(
        "--session",
        metavar="N",
        min=1,
        max=1 << 60,
        help="This session, not the latest that changed this folder.",
    ),
]
Steps = Annotated[
    int | None,
    typer.Option("--steps", metavar="K", min=1, max=1 << 60, help="Only the session's last K steps."),
]
Since = Annotated[
    str | None, typer.Option("--since", metavar="D", help="Only its steps of the last while: 10m, 1h.")
]
Everyones = Annotated[
    bool, typer.Option("--everyones", help="All changes made during the session, not only the agent's.")
]

_LISTED = 50
_NAMED = 6


def register(app: typer.Typer) -> None:
    for command in (diff, undo, accept, review, checkpoints):
        app.command()(command)


def diff(
    paths: Paths = None,
    stat: Annotated[
        bool, typer.Option("--stat", help="A line for each file, in place of its changes.")
    ] = False,
    session: Session = None,
    steps: Steps = None,
    since: Since = None,
    everyones: Everyones = False,
    agent: AnyAgent = None,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Show what a session changed."""
    result = output.client(owner).diff(
        paths or (), agent=agent, session=session, steps=steps, since=since, everyones=everyones, stat=stat
    )
    output.emit(result, as_json, lambda _: _print_diff(result, stat))


def _print_diff(result: copies.DiffResult, stat: bool) -> None:
    if result["session"] is None:
        output.say("no session with a checkpoint has worked here", "see `agentuser checkpoints`")
    elif not (result["files"] or result["branches"]):
        output.say(f"{_title(result)} changed nothing here")
    else:
        patches.show(result, stat)
    doubts = [output.short(item["path"]) for item in result["files"] if item["doubt"]]
    for what, named, count in (
        (
            "not shown, since others changed them",
            [*map(output.short, result["others"])],
            result["other_count"],
        ),
        ("shown, though others may have changed them too", doubts, len(doubts)),
    ):
        if named:
            output.say(
                f"{what}: {', '.join(named[:_NAMED])}" + f" and {count - _NAMED:,} more" * (count > _NAMED)
            )
    if result["left_out_is_news"]:
        left = [f"{output.short(item['path'])} ({item['reason']})" for item in result["left_out"]]
        rest = f" and {len(left) - _NAMED:,} more (--json lists them)" * (len(left) > _NAMED)
        output.say(f"left out: {', '.join(left[:_NAMED])}{rest}")


def _title(result: copies.Chosen) -> str:
    return (
        f"the draft of {result['agent']}"
        if result["draft"]
        else f"session {result['session']} of {result['agent']}"
    )


def undo(
    paths: Paths = None,
    session: Session = None,
    steps: Steps = None,
    since: Since = None,
    everyones: Everyones = False,
    agent: AnyAgent = None,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> int:
    """Put back what a session's agent changed, or drop a draft. If any of it stays, it exits with 1."""
    result = output.client(owner).undo(
        paths or (),
        agent=agent,
        session=session,
        steps=steps,
        since=since,
        everyones=everyones,
        dry_run=dry_run,
    )
    output.emit(result, as_json, lambda _: _print_undo(result, dry_run))
    return int(bool(result["skipped"]))


def _print_undo(result: copies.UndoResult, dry_run: bool) -> None:
    if result["dropped"]:
        verb = (
            "was already dropped"
            if not result["changed"]
            else "would be dropped"
            if dry_run
            else "is dropped"
        )
        output.line(f"{_title(result)} {verb}")
    elif result["draft"] and result["changed"] and not result["count"]:
        output.line(f"{_title(result)} {'would be' if dry_run else 'is'} back")
    elif result["changed"]:
        verb = "would undo" if dry_run else "undid"
        output.line(f"{verb} {units.count(result['count'], 'change')} of {_title(result)}:")
        rows = {(_outside_git(path), "restored") for path in result["restored"]}
        rows |= {
            (path, "removed")
            for path in map(_outside_git, result["removed"])
            if (path, "restored") not in rows
        }
        _list([(act, path) for path, act in sorted(rows)])
    elif result["skipped"]:
        output.line(f"nothing of {_title(result)} {'would be' if dry_run else 'was'} undone")
    else:
        output.line(f"{_title(result)} has nothing {'more ' * bool(result['undo'])}to undo here")
    _reasons("Left in place:", result["left_out"])
    _reasons("Skipped:", result["skipped"])
    if any(mark in item["reason"] for item in result["skipped"] for mark in ("not known who", "same time")):
        output.line("To take back everybody's changes to a path: agentuser undo --everyones PATH")
    if result["undo"]:
        output.line(f"To take the undo back: agentuser undo --session {result['undo']}")


def accept(
    paths: Paths = None,
    remote: Annotated[
        list[str] | None, typer.Option("--remote", metavar="NAME", help="Take this git remote or submodule.")
    ] = None,
    ours: Annotated[
        list[str] | None,
        typer.Option("--ours", metavar="PATH", help="Keep your version, and drop the agent's."),
    ] = None,
    theirs: Annotated[
        list[str] | None,
        typer.Option("--theirs", metavar="PATH", help="Settle a conflict with the agent's version."),
    ] = None,
    markers: Annotated[
        bool, typer.Option("--markers", help="Write other conflicts into your files, with conflict markers.")
    ] = False,
    session: Session = None,
    agent: AnyAgent = None,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> int:
    """Take a draft's work, or a protected file that was set aside.

    Exits with 1 if any work stays behind.
    """
    result = output.client(owner).accept(
        paths or (),
        agent=agent,
        session=session,
        remotes=remote or (),
        ours=ours or (),
        theirs=theirs or (),
        markers=markers,
        dry_run=dry_run,
    )
    output.emit(result, as_json, lambda _: _print_accept(result, dry_run))
    return int(not result["complete"])


def _ref_line(ref: copies.MovedRef, dry_run: bool) -> str:
    name, place = ref["name"].removeprefix("refs/heads/"), ref["repository"]
    where = f" in {output.short(place)}" * (not names.inside(os.getcwd(), place))
    if ref["how"] == "fast-forwarded":
        return f"{name}{where} {'would move' if dry_run else 'has moved'} up to the agent's commits"
    if ref["how"] == "merged":
        return f"the agent's commits {'would be' if dry_run else 'are'} merged into {name}{where}"
    kind = "the branch " * (name != ref["name"])
    return f"commits {'would go to' if dry_run else 'are on'} {kind}{name}{where}"


def _print_accept(result: copies.AcceptResult, dry_run: bool) -> None:
    source = f" from {_title(result)}" * result["draft"]
    if result["count"]:
        output.line(
            f"{'would accept' if dry_run else 'accepted'} {units.count(result['count'], 'change')}{source}:"
        )
        _list([[output.short(path)] for path in sorted(result["accepted"])])
    elif not result["changed"]:
        output.line(f"nothing was accepted{source}")
    for ref in result["refs"][:_LISTED]:
        output.line(_ref_line(ref, dry_run))
    output.more(len(result["refs"]) - _LISTED, "--json lists them")
    if result["remotes"]:
        output.line(
            f"{'would take' if dry_run else 'took'} git's settings for {', '.join(result['remotes'])}"
        )
    for title, paths in (
        ("Your version stays:", result["declined"]),
        ("With conflict markers:", result["marked"]),
    ):
        if paths:
            output.line(title)
            _list([[output.short(path)] for path in paths])
    _reasons("Not taken:", result["held"])
    _reasons("Conflicts (your files are unchanged, and the agent's stay in the draft):", result["conflicts"])
    if result["conflicts"]:
        output.line("To settle them, accept again with --ours PATH, --theirs PATH or --markers")
    if result["undo"]:
        output.line(f"To take this back: agentuser undo --session {result['undo']}")


def _outside_git(path: str) -> str:
    """A git folder gets one line for all that is in it."""
    top, git, _ = path.partition("/.git/")
    return output.short(top + git.rstrip("/"))


def _list(rows: Sequence[Sequence[str]]) -> None:
    output.table((), rows[:_LISTED], indent="  ")
    output.more(len(rows) - _LISTED, "--json lists them")


def _reasons(title: str, items: Sequence[copies.Reason]) -> None:
    if items:
        output.line(title)
        _list([(output.short(item["path"]), item["reason"]) for item in items])


def review(
    session: Session = None, agent: AnyAgent = None, owner: OwnerName = None, as_json: Json = False
) -> None:
    """List what a session changed, the risky part first."""
    output.emit(output.client(owner).review(agent, session=session), as_json, _print_review)


def _print_review(result: copies.ReviewResult) -> None:
    if result["started"] is None:
        output.line("no session has run yet")
        return
    ended = output.local_time(result["ended"]) if result["ended"] else "now (still running)"
    number = f"session {result['session']} of " * bool(result["session"])
    output.line(f"{number}{result['agent']}, from {output.local_time(result['started'])} to {ended}")
    for kind in risks.KINDS:
        if found := [risk for risk in result["risks"] if risk["kind"] == kind]:
            output.line(f"{risks.summary({kind: len(found)})}:")
            for risk in found[:_LISTED]:
                output.line(f"  {output.short(risk['path'])}" + f" -> {risk['detail']}" * (kind == "symlink"))
                if risk["restore"]:
                    output.line(f"    read it first; to restore: {risk['restore']}")
            output.more(len(found) - _LISTED, "--json lists them")
    for branch in result["branches"][:_LISTED]:
        output.line(patches.branch_line(branch))
    output.more(len(result["branches"]) - _LISTED, "--json lists them")
    deleted = result["deleted_count"]
    written = units.count(result["file_count"] - deleted, "file")
    output.line(
        f"{written} written or edited"
        + f", {deleted:,} deleted" * bool(deleted)
        + ":" * bool(result["files"])
    )
    rows = [(item["change"], output.short(item["path"])) for item in result["files"][: 2 * _LISTED]]
    output.table((), rows, indent="  ")
    output.more(result["file_count"] - len(rows), "--json lists them")


def checkpoints(
    session: Annotated[
        int | None, typer.Option("--session", metavar="N", min=1, max=1 << 60, help="List this one's steps.")
    ] = None,
    agent: AnyAgent = None,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """List the sessions that can be undone and the drafts, this project's first."""
    if session:
        return output.emit(output.client(owner).steps(session, agent=agent), as_json, _print_steps)
    found = output.client(owner).checkpoints(agent, cwd=".")
    header = ("session", "agent", "kind", "started", "changes", "command", "path")
    rows = [
        (
            one["session"],
            one["agent"],
            "none" if one["missing"] else one["kind"],
            output.local_time(one["started"]),
            one["changes"],
            one["command"],
            one["path"],
        )
        for one in found
    ]
    return output.emit(
        {"checkpoints": found}, as_json, lambda _: output.table(header, rows, "no checkpoints yet")
    )


def _print_steps(result: copies.CheckpointsResult) -> None:
    rows = [
        (
            one["back"],
            *map(output.local_time, (one["started"], one["ended"])),
            one["changed"],
            one["deleted"],
            "yes" * one["git"],
        )
        for one in result["steps"]
    ]
    output.table(("steps", "started", "ended", "changed", "deleted", "git"), rows, "it has no steps")
