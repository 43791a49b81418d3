"""The request that starts a session: checking it, and giving the agent what lasts for this run."""

import os
import time

from agentuser import layout
from agentuser.agents import accounts as lifecycle
from agentuser.agents import exposure
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.grants import granting, opening
from agentuser.grants import needs as needed
from agentuser.linux import process
from agentuser.model import names, rights
from agentuser.model.records import Agent, SessionRecord
from agentuser.network import requests as net
from agentuser.protocol.wire import Message
from agentuser.service import recover as settle
from agentuser.service.launch import Launch, Options
from agentuser.session import control
from agentuser.session import limits as live_limits
from agentuser.tokens import requests as tokens


def run(
    ctx: Context,
    *,
    agent: str,
    argv: list[str],
    cwd: str,
    terminals: list[bool],
    joined: bool = False,
    rm: bool = False,
    create: bool = False,
    here: bool = False,
    profiles: list[str] | None = None,
    grants: dict[str, str] | None = None,
    hosts: list[str] | None = None,
    ports: list[int] | None = None,
    secrets: list[str] | None = None,
    keys: list[dict[str, str]] | None = None,
    aliases: list[list[str]] | None = None,
    login_ports: dict[str, int] | None = None,
    login_keys: list[str] | None = None,
    toolchains: list[str] | None = None,
    needs: list[dict[str, str]] | None = None,
    env: dict[str, str] | None = None,
    path: list[str] | None = None,
    git: dict[str, str] | None = None,
    proxy: dict[str, str] | None = None,
    home_files: dict[str, str] | None = None,
    timeout: int | None = None,
    memory: int | None = None,
    max_procs: int | None = None,
    bare: bool = False,
    nested: bool = False,
    read_all: bool = False,
    accept_exposure: bool = False,
) -> Message:
    """`here` grants the current folder, and `toolchains` are granted rx; both for as long as the agent lasts.

    `profiles` are those that the caller has applied already. `needs` only ever lead to a message.
    """
    process.set_name(control.SUPERVISOR_NAME)
    keeper = ctx.keeper
    assert keeper
    options = Options(
        argv=argv,
        cwd=cwd,
        terminals=terminals,
        joined=joined,
        env=env or {},
        path=path or [],
        git=git or {},
        proxy=proxy or {},
        home_files=home_files or {},
        limits=live_limits.choose(ctx.policy, timeout, memory, max_procs),
        watch_closely=bool(memory or max_procs),
        read_all=read_all,
        aliases=aliases or [],
        needs=needed.parse(needs or []),
        here=here,
        has_profile=bool(profiles),
    )
    _check(ctx, options, bare, nested, more=bool(hosts or ports or secrets or keys or login_ports or grants))
    _check_home_files([*options.home_files, *(login_ports or {})])
    with ctx.lock:
        settle.settle(ctx)
        found = None if rm else ctx.find(agent) if create else ctx.existing(agent)
        if found and (missing := [name for name in found.profiles.split() if name not in (profiles or [])]):
            return {"profiles": missing}
        if found and found.throwaway:
            raise Error(
                f"{agent} is a throwaway agent, which has only one session", "use `agentuser run --rm`"
            )
        wanted = [
            (granting.check(ctx, p, rights.parse(r)), rights.parse(r)) for p, r in (grants or {}).items()
        ]
        net.check_hosts(ctx, hosts or [])
        tokens.check_secrets(ctx, secrets or [])
        options = options._replace(is_first=found is None)
        if found is None:
            name = f"tmp-{os.urandom(3).hex()}" if rm else agent
            found = lifecycle.make(ctx, name, throwaway=rm)
            ctx.record(name, "create", {"throwaway": True} if rm else {})
            if create and not rm:
                ctx.notice(f"made the agent {name}, which keeps its login and history for this folder")
        keeper.channel.tell(
            {"user": found.user, "owner": ctx.owner.name, "nested": nested, "read_all": read_all}
        )
        record = SessionRecord(
            0, found.uid, os.getpid(), time.time(), None, os.path.basename(argv[0])[:100], bare, nested
        )
        columns = {name: value for name, value in record._asdict().items() if name != "id"}
        record = record._replace(id=ctx.store.insert("sessions", **columns))
        try:
            if bare:
                exposure.check_outlet(ctx, found, accept_exposure)
            if read_all:
                _check_no_outlet(ctx, found)
            run_keys = tokens.issue_for_run(ctx, found, record.id, secrets or [], keys or [], accept_exposure)
            ports = (ports or []) + _login_ports(ctx, found, login_ports or {}, login_keys or [])
            net.allow_for_run(ctx, found, record.id, hosts or [], ports, accept_exposure)
            for target, letters in wanted:
                draft = granting.draft(ctx, found.uid, target, letters)
                granting.give(ctx, found, draft._replace(session=record.id, traverse=bare))
            if not read_all:
                needed.provide(ctx, found, record, cwd if here else None, toolchains or [])
            trees = granting.trees(ctx)
            trees.check_before_launch(found.uid)
            granting.remount(ctx, trees.remount)
            launch = Launch(ctx, found, record, options, keeper)
        except Exception:
            ctx.store.change("UPDATE sessions SET ended = ? WHERE id = ?", time.time(), record.id)
            settle.settle(ctx)
            raise
    return launch.run(run_keys)


def _check(ctx: Context, options: Options, bare: bool, nested: bool, more: bool) -> None:
    if not options.argv or not options.argv[0] or len(options.terminals) != 3:
        raise usage("there is no command to run", "give one after --")
    for name in (*options.env, *(name for group in options.aliases for name in group)):
        names.check_variable(name)
    for asked, allowed, flag in (
        (bare, ctx.policy.allow_bare, "--bare"),
        (nested, ctx.policy.allow_nested, "--nested"),
    ):
        if asked and not allowed:
            raise Error(
                f"host policy does not allow {flag}", f"leave it out, or ask an admin ({layout.CONFIG})"
            )
    if options.read_all and ctx.owner.uid != 0:
        raise Error("only root's own agents can read the whole filesystem", "use sudo, without --owner")
    if options.read_all and (bare or nested or more):
        raise usage(
            "an agent that reads everything gets no outlet and no grant",
            "leave out other profiles, --grant, --net, --publish, --token, --bare and --nested",
        )


def _check_home_files(paths: list[str]) -> None:
    if any(path.startswith("/") or ".." in path.split("/") for path in paths):
        raise usage("a file in the agent's home must have a path inside it")


def _check_no_outlet(ctx: Context, agent: Agent) -> None:
    """What it reads counts as sensitive, so later outlets are refused until a reset."""
    try:
        exposure.check_sensitive(ctx, agent, False)
    except Error as error:
        raise Error(error.message, "leave out --agent, to read with a fresh one") from None
    exposure.record_read(ctx, agent, "/", True)


def _login_ports(ctx: Context, agent: Agent, wanted: dict[str, int], variables: list[str]) -> list[int]:
    """A login's callback needs its port only until the agent has a key or has logged in."""
    held = {token["env"] for token in tokens.describe(ctx.store, agent)["tokens"]} if wanted else set()
    if held.intersection(variables):
        return []
    return [port for name, port in wanted.items() if not opening.lstat(f"{agent.home}/{name}")]
