"""create, stop, reset, destroy and gc."""

from typing import Annotated

import typer

from agentuser.cli import output
from agentuser.cli.options import AgentName, AnyAgent, DryRun, Json, NameArgument, OwnerName, Ttl
from agentuser.errors import usage
from agentuser.model import units
from agentuser.model.names import DEFAULT_AGENT

Force = Annotated[bool, typer.Option("--force", help="Also drop a draft whose work was not accepted.")]


def register(app: typer.Typer) -> None:
    for command in (create, stop, reset, destroy, gc):
        app.command()(command)


def create(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="Letters, digits, '.', '-' and '_'.", show_default=False)
    ],
    profile: Annotated[
        list[str] | None, typer.Option("--profile", metavar="P", help="Apply it to every run.")
    ] = None,
    ttl: Ttl = None,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Make an agent: a locked user with a private home."""
    result = output.client(owner).create(name, profiles=profile or (), ttl=ttl, dry_run=dry_run)
    done = f"would set up {name}" if dry_run else f"{name} is ready, as the user {result.get('user')}"
    output.emit(
        result, as_json, lambda _: output.line(done if result["changed"] else f"{name} exists already")
    )


def stop(
    name: NameArgument = None,
    agent: AgentName = DEFAULT_AGENT,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """End an agent's sessions and all its other processes."""
    result = output.client(owner).stop(name or agent)
    others = f" and {units.count(result['processes'], 'other process', 'other processes')}" * bool(
        result["processes"]
    )
    done = f"ended {units.count(len(result['sessions']), 'session')}{others}"
    output.emit(
        result,
        as_json,
        lambda _: output.line(done if result["changed"] else f"{result['agent']} is not running"),
    )


def reset(
    name: NameArgument = None,
    force: Force = False,
    agent: AgentName = DEFAULT_AGENT,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Make an agent forget: end its processes and empty its home. Its grants stay."""
    result = output.client(owner).reset(name or agent, force=force)
    text = (
        f"{result['agent']} starts afresh"
        if result["changed"]
        else f"{result['agent']} has nothing to forget"
    )
    output.emit(result, as_json, lambda _: output.line(text))


def destroy(
    name: NameArgument = None,
    agent: AnyAgent = None,
    everything: Annotated[bool, typer.Option("--all", help="Destroy each of your agents.")] = False,
    force: Force = False,
    keep_drafts: Annotated[
        bool, typer.Option("--keep-drafts", help="Leave such a draft for `accept`, as --all does.")
    ] = False,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Remove an agent, its processes, its home and all its grants."""
    if force and keep_drafts:
        raise usage("a draft cannot be both dropped and kept", "leave out --force or --keep-drafts")
    if everything:
        if name:
            raise usage("--all takes no name", "leave out one of them")
        every = output.client(owner).destroy_all(dry_run=dry_run, force=force)
        rows = [("would destroy" if dry_run else "destroyed", one["agent"]) for one in every["destroyed"]]
        return output.emit(every, as_json, lambda _: output.table((), rows, "there are no agents"))
    chosen = name or agent
    if chosen is None:
        raise usage("destroy needs the agent's name", f"for example: agentuser destroy {DEFAULT_AGENT}")
    result = output.client(owner).destroy(chosen, dry_run=dry_run, force=force, keep_drafts=keep_drafts)
    done = f"{'would destroy' if dry_run else 'destroyed'} {result['agent']}"
    output.emit(
        result, as_json, lambda _: output.line(done if result["changed"] else f"there is no agent {chosen}")
    )


def gc(owner: OwnerName = None, as_json: Json = False) -> None:
    """Remove what has expired, and finish or undo what a crash left."""
    result = output.client(owner).gc()

    def show(_: object) -> None:
        if result["done"] or not result["pending"]:
            output.table((), [list(item.values()) for item in result["done"]], "nothing to do")
        for item in result["pending"]:
            output.line(item["reason"])
            output.line(f"  {item['hint']}")

    output.emit(result, as_json, show)
