"""Turning what the owner asked of `run` into the service's request."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from agentuser import layout
from agentuser.client import git, relay, settings, spawn, tools
from agentuser.client.caller import FrontEndUser
from agentuser.client.connection import Connection, Requester
from agentuser.client.paths import absolute, current
from agentuser.errors import printable, usage
from agentuser.git.config_format import Settings
from agentuser.git.outside_folders import OWN_FOLDER
from agentuser.model import names, ports, rights, units
from agentuser.model.environment import describing_terminal
from agentuser.model.toolchains import COMMAND, TOOL
from agentuser.protocol import requests
from agentuser.protocol.results import RunResult
from agentuser.quoting import quote

if TYPE_CHECKING:
    from agentuser.model.profiles import Profile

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
    containers: bool = False
    idle: bool = False
    detach: bool = False
    acp: bool = False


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
        request, speaks_acp, resume_words = _request(run, client.owner, fds)
        if request.read_all and not client.owner and spawn.acting_for(None):
            # Only root's own agents read everything, and this monitor is for the user who ran sudo.
            unused, connection = connection, Connection("root")
            unused.close(wait=False)
        if request.create and not request.draft and request.terminals[0] and request.terminals[2]:
            request.offered = _offer_repository(client, request, fds)
        connection.on_notice, connection.on_progress = client.on_notice, client.on_progress
        connection.send(request)
        streams = relay.Relay(connection, fds, speaks_acp=speaks_acp)
        result, is_over = streams.run(on_up), True
    finally:
        # systemd kills what is left of a unit when its main process ends.
        connection.close(wait=is_over and not run.detach and "INVOCATION_ID" in os.environ)
    if "code" not in result:  # the agent has profiles of its own
        agent = None if request.create else request.agent
        return launch(
            client, run._replace(agent=agent, profiles=[*result["profiles"], *run.profiles]), fds, on_up=on_up
        )
    if not request.rm and (words := _resuming(request.argv[0], resume_words, streams.last_output)):
        result["resume"] = words
    return result


def _resuming(program: str, options: Sequence[str], last_output: bytes) -> list[str]:
    """The command with which the program has just said that its conversation goes on."""
    if not options:
        return []
    import shlex

    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", " ", last_output.decode(errors="replace"))
    name, option = re.escape(os.path.basename(program)), "|".join(map(re.escape, options))
    # Claude Code repeats its other options first. The id, or a title in quotes, ends the command.
    pattern = (
        rf"""(?<![\w/.-]){name} ((?:[^\r\n]{{0,500}} )?(?:{option})[ =]+(?:"[^"]+"|'[^']+'|\w[\w-]{{7,}}))"""
    )
    try:
        return [program, *shlex.split(re.findall(pattern, text)[-1])]
    except (IndexError, ValueError):
        return []


def _offer_repository(client: Requester, request: requests.Run, fds: relay.Fds) -> dict[str, str]:
    """At a first run, offer what git needs beyond this folder. Inner folders come first in the answer.

    That is the repository around a subfolder, and the git folder of a linked worktree or submodule.
    """
    own = [need for need in request.needs if need.what == OWN_FOLDER]
    own = [need for need in own if not names.inside(need.folder, request.cwd)]
    if not own or any(one["name"] == request.agent for one in client._ask(requests.ListAgents())["agents"]):
        return {}

    def ask(question: str) -> str:
        os.write(fds[2], os.fsencode(f"agentuser: {question} "))
        return os.read(fds[0], 1024).strip().lower().decode(errors="replace")

    offered = {}
    for need in own:
        folder = printable(need.folder)
        if need.path == need.folder:
            if ask(f"git needs {folder}, with all its branches. Grant it rw? [y/N]") in ("y", "yes"):
                offered[need.folder] = "rw"
            continue
        answer = ask(
            f"this folder is part of the repository {folder}.\n"
            "Grant it [w]hole, [r]ead-only beyond this folder and .git, or [n]ot at all? [w/r/N]"
        )
        if answer in ("w", "whole", "y", "yes"):
            offered[need.folder] = "rwx"
        elif answer in ("r", "read-only"):
            offered |= {need.path: "rw"} if os.path.isdir(need.path) else {}
            offered[need.folder] = "rx"
        else:
            break
    return offered


def _request(run: RunSettings, owner: str | None, fds: relay.Fds) -> tuple[requests.Run, bool, Sequence[str]]:
    """With it come whether the command speaks ACP, and the options with which it resumes."""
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
        containers=run.containers,
        accept_exposure=run.accept_exposure,
        draft=run.draft,
        checkpoint=run.checkpoint,
    )
    profile = _add_profiles(request, run, caller, owners_git) if run.profiles else None
    if profile is None:
        _add_needs(request, caller, owners_git)
    speaks_acp = run.acp or bool(profile and profile.acp and _is_acp(request.argv, profile.acp))
    if speaks_acp:
        request.terminals = [False] * 3
    if run.sign or (profile and profile.sign):
        from agentuser.client import signing  # most launches sign nothing

        request.signing = signing.find(owners_git, caller)
    settings.add_to(request, caller, owners_git)
    with caller:
        on_the_way = [caller.named_home, environment.get("PWD", ""), *(need.path for need in request.needs)]
        request.links = list(dict.fromkeys(tools.links(on_the_way)))
    return request, speaks_acp, profile.resume if profile and not speaks_acp else ()


def _is_acp(argv: Sequence[str], commands: Sequence[str]) -> bool:
    """Whether `argv` has all the words of one of the commands, also as in `npx @scope/program@1.2`."""
    words = {*argv, *(os.path.basename(word).partition("@")[0] for word in argv)}
    return any(words.issuperset(command.split()) for command in commands if command.strip())


def _add_profiles(
    request: requests.Run, run: RunSettings, caller: FrontEndUser, owners_git: Settings
) -> "Profile":
    # A launch without a profile does not wait for these, or for TOML.
    from agentuser.client import profiles
    from agentuser.client.program_setup import ProgramSetup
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
    setup = ProgramSetup(caller, profile, request.cwd, request.argv, run.env)
    programs = [*profile.command[:1], *profile.programs, *profile.requires]
    _add_needs(request, caller, owners_git, programs, setup.servers)
    profiles.add_to(request, caller, setup, run.env)
    return profile


def _add_needs(
    request: requests.Run,
    caller: FrontEndUser,
    owners_git: Settings,
    programs: Sequence[str] = (),
    servers: Sequence[tuple[str, list[str]]] = (),
) -> None:
    finder = tools.ToolFinder(request.cwd, caller.home, request.path)
    with caller:
        needs = finder.program(COMMAND, request.argv[0]) + finder.project()
        needs += [need for name in programs for need in finder.program(TOOL, name)]
        needs += [need for what, words in servers for need in finder.helper(what, words)]
        request.needs = needs + git.helpers(owners_git, finder)
    # A hook that runs ~/bin/tool looks for it in the agent's home.
    request.settings = {
        name: f'#!/bin/sh\nexec {quote(path)} "$@"\n' for name, path in finder.by_home.items()
    }
