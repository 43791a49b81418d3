"""The request that starts a session: checking it, and giving the agent what lasts for this run."""

import os
import time
from typing import TYPE_CHECKING

from agentuser.agents import accounts, exposure, folder
from agentuser.context import Context
from agentuser.copies.for_run import RunCopies
from agentuser.errors import Error, usage
from agentuser.grants import granting, needs
from agentuser.linux import process
from agentuser.model import names, rights
from agentuser.model.ports import PortPair
from agentuser.model.records import DEVICE, NO_COMMAND, Agent, SessionRecord
from agentuser.network import requests as network
from agentuser.protocol.requests import Run
from agentuser.protocol.results import RunResult
from agentuser.service import removal
from agentuser.service.launch import Launch
from agentuser.service.recover import recover, recover_all
from agentuser.session import limits
from agentuser.session.handle import SessionHandle
from agentuser.store import agents, sessions
from agentuser.tokens import requests as tokens
from agentuser.tree import name_lists

if TYPE_CHECKING:
    from agentuser.grants.checks import Target


def run(ctx: Context, request: Run) -> RunResult:
    process.set_name("agentuser-run")
    chosen = limits.choose(ctx.policy, request)
    _check(ctx, request)
    name, rm = f"tmp-{os.urandom(3).hex()}" if request.rm else request.agent, request.rm
    name_lists.check(ctx)
    if len(agents.every(ctx.store)) >= ctx.policy.max_agents:
        recover_all(ctx)
    if not rm and ctx.find(name):
        recover(ctx, name)  # a checkpoint cannot read what was never handed back
    if request.signing:
        from agentuser.asking import signing  # most launches sign nothing

        signing.check(ctx, request.signing)
    copies = RunCopies(ctx, request, name)
    try:
        launch = _prepare(ctx, request, name, chosen, copies)
    except Exception:
        copies.abandon()
        raise
    if isinstance(launch, list):
        return {"profiles": launch}
    started, run_keys = launch
    try:
        return started.run(run_keys)
    finally:
        if started.first_holdings is not None and not started.supervisor.has_run:
            removal.take_back(ctx, started.agent, started.first_holdings)


def _prepare(
    ctx: Context, request: Run, name: str, chosen: limits.RunLimits, copies: RunCopies
) -> tuple[Launch, tokens.RunKeys] | list[str]:
    """The launch, or else the names of the agent's profiles that the caller must apply and ask again with."""
    rm = request.rm
    with ctx.agent_lock(name):
        recover(ctx, name)
        agent = None if rm else ctx.find(name) if request.create or request.draft else ctx.existing(name)
        if agent and (missing := [one for one in agent.profiles.split() if one not in request.profiles]):
            return missing
        if agent and agent.throwaway:
            raise Error(
                f"{name} is a throwaway agent, which has only one session", "use `agentuser run --rm`"
            )
        wanted = [
            (granting.check(ctx, p, rights.parse(r)), rights.parse(r)) for p, r in request.grants.items()
        ]
        wanted = [pair for pair in wanted if not copies.is_drafted(pair[0].path)]
        if request.bare and (request.gpu or any(target.identity == DEVICE for target, _ in wanted)):
            raise usage("a bare session has the host's /dev, so it gets no device or GPU", "leave out --bare")
        if request.gpu:
            from agentuser.grants import gpus  # most launches need none

            wanted += gpus.for_run(ctx, agent, [target.path for target, _ in wanted])
        network.check_hosts(ctx, [*request.hosts, *request.endpoints])
        tokens.check_required(ctx, request)
        tokens.check_secrets(ctx, request.secrets)
        is_first = agent is None
        if agent is None:
            agent = accounts.make(ctx, name, throwaway=rm)
            ctx.record(agent.name, "create", {"throwaway": True} if rm else {})
            folder.note_shorthand(ctx)
            if request.create and not rm:
                ctx.notice(f"made the agent {name}, which keeps its login and history for this folder")
        command = NO_COMMAND if request.idle else os.path.basename(request.argv[0])[:100]
        may_nest = request.nested or request.containers
        record = SessionRecord(0, agent.uid, os.getpid(), time.time(), None, command, request.bare, may_nest)
        record, handle = record._replace(id=sessions.add(ctx.store, record)), None
        try:
            handle = SessionHandle(ctx, record, request, chosen[1:])
            run_keys = _provide(ctx, request, agent, record, handle, wanted, copies)
            copies.begin(agent, record.id)
            launch = Launch(ctx, request, agent, record, handle, chosen, is_first, copies)
            if request.containers:
                _add_engine(ctx, launch)
        except Exception:
            if handle:
                handle.finish()
                handle.release()
            sessions.mark_ended(ctx.store, record.id)
            recover(ctx, name)
            if is_first:
                removal.take_back(ctx, agent, removal.holdings(ctx, agent))
            raise
    return launch, run_keys


def _add_engine(ctx: Context, launch: Launch) -> None:
    from agentuser.session.containers import EngineLink  # few sessions have one

    max_tasks = limits.kernel_task_limit(ctx.policy, launch.limits.max_procs, launch.others)
    engine = EngineLink(launch.session, launch.view, launch.handle, max_tasks, launch.limits.cores())
    launch.session.parts.append(engine)


def _provide(
    ctx: Context,
    request: Run,
    agent: Agent,
    record: SessionRecord,
    handle: SessionHandle,
    wanted: list[tuple["Target", int]],
    copies: RunCopies,
) -> tokens.RunKeys:
    accept = request.accept_exposure
    if request.bare:
        exposure.check_outlet(ctx, agent, accept)
    if request.read_all:
        _check_no_outlet(ctx, agent)
    run_keys = tokens.issue_for_run(ctx, agent, record.id, request.secrets, request.keys, accept)
    ports = [*request.ports, *(PortPair(port, port) for port in _login_ports(ctx, request, agent, handle))]
    network.allow_for_run(ctx, agent, record.id, request.hosts, ports, accept, request.endpoints)
    granting.renew_sockets(ctx, agent)
    for target, letters in wanted:
        if target.socket_user is not None:
            exposure.check_outlet(ctx, agent, accept)
        draft = granting.draft(ctx, agent.uid, target, letters)
        granting.give(ctx, agent, draft._replace(session=record.id, traverse=request.bare))
    if not request.read_all:
        is_real = not copies.is_drafted(request.cwd)
        here = request.cwd if request.here and is_real else None
        needs.provide(ctx, agent, record, here, request.toolchains, request.offered if is_real else {})
    trees = granting.trees(ctx)
    trees.check_before_launch(agent.uid)
    granting.remount(ctx, trees.remount)
    return run_keys


def _check(ctx: Context, request: Run) -> None:
    if not request.argv or not request.argv[0] or len(request.terminals) != 3:
        raise usage("there is no command to run", "give one after --")
    if request.detach and (any(request.terminals) or not request.joined):
        raise usage("a detached session has no terminal, and one file for its output")
    for name in (*request.env, *(name for group in request.aliases for name in group)):
        names.check_variable(name)
    ctx.policy.check_session(request.bare, request.nested, request.read_all, ctx.owner.uid)
    if request.containers:
        from agentuser.session import containers  # few sessions have any

        ctx.policy.check_containers(request.bare, request.read_all)
        if missing := containers.missing_programs():
            raise missing
    more = (request.hosts, request.ports, request.secrets, request.keys, request.login_ports, request.grants)
    if request.read_all and (
        request.bare or request.nested or request.gpu or request.draft or request.endpoints or any(more)
    ):
        raise usage(
            "an agent that reads everything gets no grant and no way to send data out",
            "leave out other profiles, --grant, --net, --publish, --token, --draft, --gpu, --bare "
            "and --nested",
        )
    if any(
        path.startswith("/") or ".." in path.split("/")
        for path in (
            *request.home_files,
            *request.settings,
            *request.enforced,
            *request.instructions,
            *request.login_ports,
            *(one.file for one in request.left_out),
        )
    ):
        raise usage("a file in the agent's home must have a path inside it")


def _check_no_outlet(ctx: Context, agent: Agent) -> None:
    """For an agent that reads everything. That counts as sensitive, so it gets no outlet until a reset."""
    try:
        exposure.check_sensitive(ctx, agent, False)
    except Error as error:
        raise Error(error.message, "leave out --agent, to read with a fresh one") from None
    exposure.record_read(ctx, agent, "/", True)


def _login_ports(ctx: Context, request: Run, agent: Agent, handle: SessionHandle) -> list[int]:
    """A login's callback needs its port only until the agent has a key or has logged in."""
    wanted = request.login_ports
    held = {token["env"] for token in tokens.describe(ctx.store, agent)["tokens"]} if wanted else set()
    if held.intersection(request.login_keys):
        return []
    return [port for name, port in wanted.items() if not handle.home_has(name)]
