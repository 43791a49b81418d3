"""A session from its first process to handback."""

import errno
import fcntl
import os
import time
from collections import Counter
from typing import NamedTuple

from agentuser import layout
from agentuser.context import Context
from agentuser.errors import quote
from agentuser.grants import needs, survey
from agentuser.grants.live import View
from agentuser.grants.watcher import WatcherPart
from agentuser.model import names, rights, risks, rules, units, view
from agentuser.model.records import Agent, SessionRecord
from agentuser.model.toolchains import COMMAND, PROJECT, TOOL, Need
from agentuser.monitor.pam_holder import Keeper
from agentuser.network import requests as net
from agentuser.network.live import Network
from agentuser.protocol.wire import Message
from agentuser.service import recover as settle
from agentuser.session import control, git
from agentuser.session import limits as live_limits
from agentuser.session.files import folder_of
from agentuser.session.live import LiveSession, Part
from agentuser.session.spec import Spec
from agentuser.session.supervisor import Supervisor
from agentuser.store import reviews
from agentuser.tokens import requests as tokens
from agentuser.tokens.live import Tokens

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
# Codex and others run each command in a login shell, and Debian's /etc/profile replaces its PATH.
_LOGIN_SCRIPT = 'PATH="${AGENTUSER_PATH:-$PATH}"\n'
_BARE = (
    "--bare: only the uid and ACLs hold. The agent has the host's whole network, sees its processes and "
    "sockets, can read all that is world-readable, and can rename protected files"
)


class Options(NamedTuple):
    argv: list[str]
    cwd: str
    terminals: list[bool]
    joined: bool
    env: dict[str, str]
    path: list[str]  # the caller's PATH
    git: dict[str, str]  # the owner's name and email
    proxy: dict[str, str]
    home_files: dict[str, str]
    limits: tuple[int, int, int]
    watch_closely: bool
    read_all: bool
    aliases: list[list[str]]  # variables that stand for the same key
    needs: list[Need]
    here: bool  # the current folder is granted unasked
    has_profile: bool
    is_first: bool = False  # the agent was made for this run


class Launch:
    def __init__(
        self, ctx: Context, agent: Agent, record: SessionRecord, options: Options, keeper: Keeper
    ) -> None:
        """Under the owner's lock: from here on, every change to the agent reaches this session."""
        assert ctx.channel
        self.ctx, self.agent, self.options = ctx, agent, options
        self.others = len(control.running(ctx, agent.uid))
        self.lock, self.listener = control.open_session(record.id)
        try:
            self.session = LiveSession(ctx, agent, record)
            with ctx.store:
                reviews.begin(ctx.store, agent, survey.now())
                ctx.record(
                    agent.name, "run", {"session": record.id, "command": record.command, **_flags(record)}
                )
            self.view = View(self.session, options.read_all)
        except BaseException:
            os.close(self.lock)
            raise
        self.limits = live_limits.Limits(self.session, *options.limits, options.watch_closely)
        self.unmet = [] if options.read_all else [n for n in options.needs if not self._in_view(n.path)]
        self.explained = False  # why the command may not be found
        self.supervisor = Supervisor(self.session, ctx.channel, keeper, self.view, self.limits)

    def run(self, run_keys: tokens.RunKeys) -> Message:
        session, supervisor = self.session, self.supervisor
        try:
            network = None if session.record.bare else Network(session, self.options.proxy)
            session.parts += [network] if network else []
            session.environment.update(git.configure(session.files, self.options.git))
            others: list[Part] = [Tokens(session, network, run_keys), WatcherPart(session), self.limits]
            session.parts[:0] = others
            for part in others:
                part.refresh()
            spec = self._spec()
            self._introduce(spec)
            supervisor.start(spec, [self.lock, *([network.namespace] if network else [])])
            if network:
                network.refresh()  # nft has been at work meanwhile; the command starts only in the loop
            supervisor.run(self.listener)
        except Exception as error:
            self._end(f"failed: {error}")
            raise
        code, reason, hint = session.ending or (
            live_limits.KILLED if supervisor.code is None else supervisor.code,
            "",
            "",
        )
        supervisor.finish()
        supervisor.caller.tell({"over": code})  # the caller passes on the last output before we speak
        if reason:
            self.ctx.notice(f"the session was ended: {reason}", hint)
        elif supervisor.cannot_run:
            self.ctx.notice(*self._why_not_run(supervisor.cannot_run))
        elif code and self.limits.tmp_is_full:
            size = units.show_size(self.ctx.policy.tmp_size)
            self.ctx.notice(
                f"the session's /tmp is full, at its limit of {size}",
                f"set TMPDIR to a folder in its home, or have an admin raise tmp_size in {layout.CONFIG}",
            )
        elif code:
            self._name_unmet(PROJECT)
        self._end(f"exit {code}" + (f": {reason}" if reason else ""))
        return {"code": code, "agent": self.agent.name, "session": session.record.id}

    def _end(self, result: str) -> None:
        ctx, record = self.ctx, self.session.record
        self.listener.close()
        self.supervisor.finish()
        try:
            for part in self.session.parts:
                part.close()
            if self.supervisor.confirmed:
                with ctx.store:
                    ctx.store.change("UPDATE sessions SET ended = ? WHERE id = ?", time.time(), record.id)
                    ctx.record(self.agent.name, "exit", {"session": record.id}, result)
                # A watcher that was forked just now still has a copy, and would put off the handback.
                fcntl.flock(self.lock, fcntl.LOCK_UN)
        finally:
            os.close(self.lock)
        with ctx.lock:
            settle.settle(ctx)
        if self.agent.uid not in reviews.unfinished(ctx.store, ctx.owner.uid):
            found = Counter(kind for _, kind, _ in reviews.findings(ctx.store, self.agent.uid))
            if found:
                ctx.notice(f"{risks.summary(found)}; see: agentuser review -a {self.agent.name}")

    def _spec(self) -> Spec:
        ctx, agent, options, session = self.ctx, self.agent, self.options, self.session
        record, plan = session.record, self.view.plan
        in_place = options.read_all or plan.shows(options.cwd)
        cwd = options.cwd if in_place else agent.home
        if not in_place:
            self.unmet = [need for need in self.unmet if need.kind != PROJECT]
            hint = f"to work here: agentuser grant{names.agent_option(agent.name)} . rwx" * (
                not agent.throwaway and not names.inside(ctx.owner.home, options.cwd)
            )
            ctx.notice(f"{options.cwd} is not granted, so the agent starts in its own home", hint)
        holders = {names.parent(path) for path, mount in plan.mounts.items() if mount.granted}
        shown = [p for p in options.path if p.startswith("/") and (self._in_view(p) or p in holders)]
        defaults = {"SHELL": "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"}
        defaults |= {"TMPDIR": "/dev/shm"} if options.read_all else {}
        defaults |= {} if record.bare else {"XDG_RUNTIME_DIR": f"/run/user/{agent.uid}"}
        environment = {
            "HOME": agent.home,
            "USER": agent.user,
            "LOGNAME": agent.user,
            "PWD": cwd,
            "PATH": ":".join(dict.fromkeys([f"{agent.home}/.local/bin", *shown, *_SYSTEM_PATH])),
            "AGENTUSER_SESSION": agent.name,
        }
        home_files = options.home_files
        if options.has_profile:
            environment["AGENTUSER_PATH"] = options.env.get("PATH", environment["PATH"])
            home_files = {".profile": _LOGIN_SCRIPT, **home_files}
        for variables in options.aliases:
            if token := next(filter(None, map(session.environment.get, variables)), None):
                environment |= dict.fromkeys(variables, token)
            for mark in ("{{" + name + "}}" for name in variables):
                home_files = {
                    name: text.replace(mark, token or "")
                    for name, text in home_files.items()
                    if token or mark not in text
                }
        return Spec(
            owner=ctx.owner,
            agent=agent,
            argv=options.argv,
            cwd=cwd,
            defaults=defaults,
            environment=environment | session.environment | options.env,
            terminals=options.terminals,
            joined=options.joined,
            home_files=home_files,
            mounts=list(plan.mounts.values()),
            system_paths=list(ctx.policy.system_paths),
            folder=folder_of(record.id),
            overlays=session.files.overlays,
            tmp_size=ctx.policy.tmp_size,
            max_tasks=live_limits.kernel_task_limit(ctx.policy, self.limits.max_procs, self.others),
            bare=record.bare,
            nested=record.nested,
            read_all=options.read_all,
        )

    def _in_view(self, path: str) -> bool:
        if self.options.read_all or self.view.plan.shows(path):
            return True
        if self.session.record.bare:  # all but the owner's home is there, as far as modes allow
            return not names.inside(path, self.ctx.owner.home) or self.ctx.owner.home == "/"
        return any(names.inside(path, folder) for folder in self.ctx.policy.system_paths)

    def _name_unmet(self, *kinds: str) -> None:
        """Each only once."""
        due = [need for need in self.unmet if need.kind in kinds]
        self.unmet = [need for need in self.unmet if need.kind not in kinds]
        self.explained = self.explained or any(need.kind == COMMAND for need in due)
        for message, hint in needs.advice(self.agent, due, self.options.here):
            self.ctx.notice(message, hint)

    def _introduce(self, spec: Spec) -> None:
        """On a terminal, what the agent can reach besides the folder that it starts in."""
        ctx, agent, grants = self.ctx, self.agent, self.view.plan.grants
        if spec.bare:
            ctx.notice(_BARE)
            needs.warn_of_closed_way(ctx, agent, rules.nearest(grants, spec.cwd))
        # A script hears about the project's git folder and venv only if its command fails.
        wordy = spec.terminals[2] or self.options.has_profile
        self._name_unmet(COMMAND, PROJECT * wordy, TOOL * self.options.is_first)
        if not spec.terminals[2]:
            return
        mine = (None, self.session.record.id)
        reach = [
            f"{g.path} ({rights.show(g.rights)})"
            for g in grants
            if g.rights and g is not rules.nearest(grants, spec.cwd)
        ]
        reach += [item["host"] for item in net.describe(ctx.store, agent)["net"] if item["session"] in mine]
        reach += [
            f"token {t['secret']}"
            for t in tokens.describe(ctx.store, agent)["tokens"]
            if t["session"] in mine
        ]
        if reach:
            more = (
                f" and {len(reach) - 6} more (agentuser show{names.agent_option(agent.name)})"
                if len(reach) > 6
                else ""
            )
            ctx.notice(f"{agent.name} can also reach {', '.join(reach[:6])}{more}")

    def _why_not_run(self, code: int) -> tuple[str, str]:
        program = self.options.argv[0]
        if code == errno.ENOENT:
            hint = "check its name, and that it and the interpreter on its #! line are installed"
            return f"{program}: command not found in the session", "" if self.explained else hint
        path = os.path.normpath(os.path.join(self.options.cwd, program))
        grant = rules.nearest(self.view.plan.grants, path) if "/" in program else None
        option = names.agent_option(self.agent.name)
        hint = f"see: agentuser why{option} {quote(program)}"
        if grant and grant.rights and not view.rights_at([grant], path) & rights.X:
            wider = rights.show(grant.rights | rights.X)
            hint = f"let it run with: agentuser grant{option} {quote(grant.path)} {wider}"
        return f"{program}: {os.strerror(code).lower()}", hint


def _flags(record: SessionRecord) -> Message:
    return {name: True for name in ("bare", "nested") if getattr(record, name)}
