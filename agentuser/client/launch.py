"""Turning what the owner asked of `run` into the service's request."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agentuser import layout
from agentuser.client import git, relay, settings, spawn, tools
from agentuser.client.caller import FrontEndUser
from agentuser.client.connection import Connection, Requester
from agentuser.client.paths import absolute, current
from agentuser.errors import printable, usage
from agentuser.git.outside_folders import OWN_FOLDER
from agentuser.model import names, ports, rights, units
from agentuser.model.environment import describing_terminal
from agentuser.model.toolchains import COMMAND, TOOL, NeededPath
from agentuser.protocol import requests
from agentuser.protocol.results import RunResult

_PROXIES = ("https_proxy", "http_proxy", "all_proxy", "no_proxy")


class RunSettings(NamedTuple):
    command: Sequence[str] = ()
    agent: str | None = None
    rm: bool = False
    grants: Mapping[str, str] = {}
    net: Sequence[str] = ()
    publish: Sequence[ports.Port] = ()
    tokens: Sequence[str] = ()
    profiles: Sequence[str] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None
    timeout: units.Duration | None = None
    memory: str | None = None
    max_procs: int | None = None
    bare: bool = False
    nested: bool = False
    accept_exposure: bool = False
    sign: bool = False
    draft: bool = False
    checkpoint: bool | None = None
    cpus: float | None = None
    gpu: bool = False
    idle: bool = False
    detach: bool = False


def launch(
    client: Requester,
    run: RunSettings,
    fds: relay.Fds,
    connection: Connection | None = None,
    on_up: relay.OnUp | None = None,
) -> RunResult:
    """The result has the command's exit code. `connection` may be one that is starting already."""
    connection, is_over = connection or Connection(client.owner), False
    try:
        request = _request(run, client.owner, fds)
        if request.read_all and not client.owner and spawn.acting_for(None):
            # Only root's own agents read everything, and this monitor is for the user who ran sudo.
            unused, connection = connection, Connection("root")
            unused.close(wait=False)
        if request.create and not request.draft and request.terminals[0] and request.terminals[2]:
            request.git_folders = _offer_git_folder(client, request, fds)
        connection.on_notice, connection.on_progress = client.on_notice, client.on_progress
        connection.send(request)
        result, is_over = relay.Relay(connection, fds).run(on_up), True
    finally:
        # systemd kills what is left of a unit when its main process ends.
        connection.close(wait=is_over and not run.detach and "INVOCATION_ID" in os.environ)
    if "code" not in result:  # the agent has profiles of its own
        agent = None if request.create else request.agent
        return launch(
            client, run._replace(agent=agent, profiles=[*result["profiles"], *run.profiles]), fds, on_up=on_up
        )
    return result


def _offer_git_folder(client: Requester, request: requests.Run, fds: relay.Fds) -> list[str]:
    """Offer to grant the git folder of a linked worktree or submodule, which git needs, at a first run."""
    lacking = (need for need in request.needs if need.what == OWN_FOLDER and need.path == need.folder)
    folder = next((need.folder for need in lacking if not names.inside(need.folder, request.cwd)), None)
    if not folder or any(
        one["name"] == request.agent for one in client._ask(requests.ListAgents())["agents"]
    ):
        return []
    question = f"agentuser: git needs {printable(folder)}, with all its branches. Grant it rw? [y/N] "
    os.write(fds[2], os.fsencode(question))
    return [folder] * (os.read(fds[0], 1024).strip().lower() in (b"y", b"yes"))


def _request(run: RunSettings, owner: str | None, fds: relay.Fds) -> requests.Run:
    if run.rm and run.agent:
        raise usage("--rm makes a fresh agent, so it cannot be given a name", "leave out --rm or --agent")
    hosts = list(run.net)
    if hosts:
        from agentuser.model.hosts import parse  # a launch without --net does not need it

        hosts = [parse(host).text for host in hosts]  # a pasted URL may hold a password
    cwd = os.path.realpath(absolute(run.cwd)) if run.cwd else current()
    caller, environment = FrontEndUser(owner), os.environ
    request = requests.Run(
        agent=names.check_agent(run.agent or names.DEFAULT_AGENT),
        argv=list(run.command) or [layout.shell()],
        cwd=cwd,
        terminals=[False] * 3 if run.idle or run.detach else relay.terminals(fds),
        joined=run.detach or os.path.sameopenfile(fds[1], fds[2]),
        rm=run.rm,
        here=run.rm and not run.grants,
        profiles=list(run.profiles),
        grants={absolute(path): rights.show(rights.parse(letters)) for path, letters in run.grants.items()},
        hosts=hosts,
        ports=list(map(ports.parse, run.publish)),
        secrets=list(run.tokens),
        env=describing_terminal(environment) | dict(run.env),
        path=tools.search_path(),
        git=git.for_session(owners_git := git.read(cwd, caller), caller),
        proxy={k: v for k, v in environment.items() if k.lower() in _PROXIES},
        timeout=None if run.timeout is None else units.parse_seconds(run.timeout),
        idle=run.idle,
        detach=run.detach,
        memory=None if run.memory is None else units.parse_memory(run.memory),
        max_procs=run.max_procs,
        cpu_percent=None if run.cpus is None else round(run.cpus * 100),
        bare=run.bare,
        nested=run.nested,
        gpu=run.gpu,
        accept_exposure=run.accept_exposure,
        draft=run.draft,
        checkpoint=run.checkpoint,
    )
    profile_signs = False
    if run.profiles:
        profile_signs = _add_profiles(request, run, caller)
    else:
        request.needs = _needs(request, caller)
    if run.sign or profile_signs:
        from agentuser.client import signing  # most launches sign nothing

        request.signing = signing.find(owners_git, caller)
    settings.add_to(request, caller, owners_git)
    with caller:
        on_the_way = [caller.named_home, environment.get("PWD", ""), *(need.path for need in request.needs)]
        request.links = list(dict.fromkeys(tools.links(on_the_way)))
    return request


def _add_profiles(request: requests.Run, run: RunSettings, caller: FrontEndUser) -> bool:
    """Returns whether they ask for signed commits."""
    # A launch without a profile does not wait for these, or for TOML.
    from agentuser.client import profiles
    from agentuser.model.profiles import project_agent

    profile = profiles.load(caller, run.profiles)
    if profile.command and (not run.command or run.command[0].startswith("-")):
        request.argv = [*profile.command, *run.command]
    if not (run.agent or run.rm):
        if profile.read_all:  # what it has read would bar the default agent from every outlet
            request.rm = True
        elif profile.command:
            request.agent = project_agent(profile.name, request.cwd)
            request.create = request.here = True
    more = (caller.home + folder[1:] if folder.startswith("~") else folder for folder in profile.path)
    request.path = [*request.path, *map(os.path.realpath, more)]
    request.needs = _needs(request, caller, [*profile.command[:1], *profile.programs, *profile.requires])
    profiles.add_to(request, caller, profile, run.env)
    return profile.sign


def _needs(request: requests.Run, caller: FrontEndUser, programs: Sequence[str] = ()) -> list[NeededPath]:
    tracer = tools.ToolFinder(request.cwd, caller.home, request.path)
    with caller:
        needs = tracer.program(COMMAND, request.argv[0]) + tracer.project()
        return needs + [need for name in programs for need in tracer.program(TOOL, name)]
