"""A session from its first process to handback."""

import errno
import os

from agentuser import layout
from agentuser.context import Context
from agentuser.copies.for_run import RunCopies
from agentuser.git import session_config
from agentuser.grants import needs
from agentuser.model import names, rights, rules, units, view
from agentuser.model.records import Agent, SessionRecord
from agentuser.model.toolchains import COMMAND, HELPER, PROJECT, REMOTE, TOOL
from agentuser.network import requests as network
from agentuser.network.live import Network
from agentuser.protect import leftovers
from agentuser.protocol.news import Over
from agentuser.protocol.requests import Run
from agentuser.protocol.results import RunResult
from agentuser.protocol.session import KILLED, Command, why_not_run
from agentuser.quoting import quote
from agentuser.running import control
from agentuser.running.live import LiveSession, Part
from agentuser.service import briefing, removal
from agentuser.service.recover import recover, recover_all
from agentuser.session import limits
from agentuser.session.ask_server import AskServerLink
from agentuser.session.handle import SessionHandle
from agentuser.session.joins import Joins
from agentuser.session.live_mounts import LiveMounts
from agentuser.session.recorder import RecorderLink
from agentuser.session.supervisor import Supervisor
from agentuser.session.watcher import Watcher
from agentuser.store import notices_shown, reviews, sessions
from agentuser.tokens import left_out
from agentuser.tokens import requests as tokens
from agentuser.tokens.live import Tokens
from agentuser.tree import survey

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
# Codex and others run each command in a login shell, and Debian's /etc/profile replaces its PATH.
_LOGIN_SCRIPT = 'PATH="${AGENTUSER_PATH:-$PATH}"\n'
_MAX_LINKS = 100
_BARE = (
    "--bare: only the uid and ACLs hold. The agent has the host's whole network, sees its processes and "
    "sockets, can read all that is world-readable, and can rename protected files"
)


class Launch:
    def __init__(
        self,
        ctx: Context,
        request: Run,
        agent: Agent,
        record: SessionRecord,
        handle: SessionHandle,
        chosen: limits.RunLimits,
        is_first: bool,
        copies: RunCopies,
    ) -> None:
        """Under the agent's lock: from here on, every change to the agent reaches this session."""
        assert ctx.channel
        self.ctx, self.request, self.agent, self.handle = ctx, request, agent, handle
        self.is_first = is_first  # the agent was made for this run
        self.first_holdings = removal.holdings(ctx, agent) if is_first and not agent.throwaway else None
        self.others = len(control.running(ctx, agent.uid))
        handle.announce(agent.name)
        self.copies = copies
        copies.announced(record.id)
        self.session = LiveSession(ctx, agent, record)
        self.session.has_terminal = any(request.terminals)
        self._began = survey.now()
        reviews.begin(ctx.store, agent, self._began)
        flags = {name: True for name in ("bare", "nested") if getattr(record, name)}
        ctx.record(agent.name, "run", {"session": record.id, "command": record.command, **flags})
        self.view = LiveMounts(self.session, request, handle.private)
        self.limits = limits.Limits(self.session, handle, chosen, bool(request.memory or request.max_procs))
        self.links = [path for path in request.links[:_MAX_LINKS] if not (record.bare or self._in_view(path))]
        wanted = (need for need in request.needs[: needs.MAX_NEEDS] if need.path not in self.links)
        self.unmet = [need for need in wanted if not self._in_view(need.path)]
        self.explained = False  # why the command may not be found
        self.recorder = RecorderLink(self.session, copies, self.view.opens)
        self.joins = Joins(self.session, handle.init, lambda: self.view.plan)
        self.supervisor = Supervisor(
            self.session,
            ctx.channel,
            handle,
            self.limits,
            self.view,
            self.recorder,
            self.joins,
            self._start_chmod_server,
        )
        self.view.opens.is_over = lambda: self.supervisor.code is not None

    def run(self, run_keys: tokens.RunKeys) -> RunResult:
        session, supervisor, handle = self.session, self.supervisor, self.handle
        try:
            net = None if session.record.bare else Network(session, self.request, handle.sockets)
            session.parts += [net] if net else []
            session.own_hosts = self.request.own_hosts
            session.environment.update(session_config.configure(session.files, self.request.git))
            if self.request.signing:
                session_config.sign_commits(session.files)
            if not self.request.read_all:
                session.files.hide_hosts_passwords()
            self.view.git.prepare()
            others: list[Part] = [
                Tokens(session, net, run_keys, self.request.authorities),
                Watcher(session, recover),
                self.limits,
            ]
            others += [] if self.request.read_all else [AskServerLink(session, self.request.signing)]
            session.parts[:0] = others
            for part in others:
                part.refresh()
            command = self._command()
            self._introduce(command)
            handle.await_view()
            if handle.mounts:
                self.view.mount(handle.mounts)
                session.files.mount_links(
                    handle.mounts, [p for p in self.links if not view.serving(self.view.plan.mounts, p)]
                )
                session.parts.append(self.view.git)
                self.view.git.refresh()
            self._start(command)
            if net:
                net.refresh()  # nft has been at work meanwhile; the command starts only in the loop
            supervisor.run()
        except Exception as error:
            self._end(f"failed: {error}")
            raise
        code, reason, hint = session.ending or (
            KILLED if supervisor.code is None else supervisor.code,
            "",
            "",
        )
        self.joins.close(code if session.ending else KILLED, reason)
        handle.finish()
        supervisor.caller.tell(Over(code))  # the caller passes on the last output before we speak
        if reason:
            self.ctx.notice(f"the session was ended: {reason}", hint)
        elif supervisor.cannot_run:
            fault = supervisor.cannot_run
            self.ctx.notice(why_not_run(self.request.argv[0], fault), self._how_to_run(fault))
        elif code and self.limits.tmp_is_full:
            size = units.show_size(self.ctx.policy.tmp_size)
            self.ctx.notice(
                f"the session's /tmp is full, at its limit of {size}",
                f"set TMPDIR to a folder in its home, or have an admin raise tmp_size in {layout.CONFIG}",
            )
        elif code:
            self._name_unmet(PROJECT, REMOTE, HELPER)
        self._end(f"exit {code}" + (f": {reason}" if reason else ""))
        return {
            "code": code,
            "agent": self.agent.name,
            "session": session.record.id,
            "hard_limits": bool(handle.cgroup),
        }

    def _start_chmod_server(self, to_init: int) -> None:
        from agentuser.session.chmod_server import ChmodServerLink  # most commands need none

        self.session.parts.append(ChmodServerLink(self.session, to_init, self.recorder.log))

    def _start(self, command: Command) -> None:
        """A bare session has no mounts to lead it past closed folders, so it gets a descriptor."""
        folder = []
        try:
            folder += [os.open(command.cwd, os.O_PATH | os.O_DIRECTORY)] if command.stays else []
        except OSError:
            pass
        self.supervisor.start(command, folder, self.request.detach)
        for fd in folder:
            os.close(fd)

    def _end(self, result: str) -> None:
        ctx, record = self.ctx, self.session.record
        try:
            self.view.close()
            self.handle.finish()
            self.view.opens.close()
            for part in self.session.parts:
                part.close()
            self.view.close()  # answers those who were waiting for git's part
            self.view.record()
            self.view.moves.close()
            if self.handle.confirmed:
                sessions.mark_ended(ctx.store, record.id)
                ctx.record(self.agent.name, "exit", {"session": record.id}, result)
        finally:
            self.handle.release()
        leftovers.note(ctx, self.agent, self.view.plan.guards, self._began)
        self.recorder.before_handback()
        self.copies.before_handback(self.agent)
        recover(ctx, self.agent.name)
        leftovers.name(ctx, self.agent)
        self.view.git.finish()
        try:
            self.copies.finish(self.agent, self.recorder.seals, self.view.moves.new_paths)
        finally:
            self.recorder.close()
        recover_all(ctx)

    def _command(self) -> Command:
        ctx, agent, request, session = self.ctx, self.agent, self.request, self.session
        record, plan = session.record, self.view.plan
        in_place = request.read_all or plan.shows(request.cwd)
        cwd = request.cwd if in_place else agent.home
        if not in_place:
            self.unmet = [need for need in self.unmet if need.kind not in (PROJECT, REMOTE, HELPER)]
            hint = f"to work here: agentuser grant{names.agent_option(agent.name)} . rwx" * (
                not agent.throwaway and not names.inside(os.path.realpath(ctx.owner.home), request.cwd)
            )
            ctx.notice(f"{request.cwd} is not granted, so the agent starts in its own home", hint)
        holders = {names.parent(path) for path, mount in plan.mounts.items() if mount.granted}
        shown = [p for p in request.path if p.startswith("/") and (self._in_view(p) or p in holders)]
        defaults = {"SHELL": layout.shell()}
        defaults |= {"TMPDIR": "/dev/shm"} if request.read_all else {}
        defaults |= {} if record.bare else {"XDG_RUNTIME_DIR": f"/run/user/{agent.uid}"}
        environment = {
            "HOME": agent.home,
            "USER": agent.user,
            "LOGNAME": agent.user,
            "PWD": cwd,
            "PATH": ":".join(dict.fromkeys([f"{agent.home}/.local/bin", *shown, *_SYSTEM_PATH])),
            "AGENTUSER_SESSION": agent.name,
        }
        home_files = dict(request.home_files)
        if request.profiles:
            environment["AGENTUSER_PATH"] = request.env.get("PATH", environment["PATH"])
            home_files = {".profile": _LOGIN_SCRIPT, **home_files}
        given, enforced = dict(request.env), dict(request.enforced)
        for variables in request.aliases:
            if token := next(filter(None, map(session.environment.get, variables)), None):
                environment |= dict.fromkeys(variables, token)
            for mark in ("{{" + name + "}}" for name in variables):
                home_files = {
                    name: text.replace(mark, token or "")
                    for name, text in home_files.items()
                    if token or mark not in text
                }
                given = {name: text.replace(mark, token or "") for name, text in given.items()}
                enforced = {name: text.replace(mark, token or "") for name, text in enforced.items()}
        settings = left_out.settings_with_tokens(session, request)
        # A file with a token in it must follow that token: Codex would go on sending the one that it has.
        settings |= {
            name: text for name, text in home_files.items() if text != request.home_files.get(name, text)
        }
        for name in request.instructions:
            settings[name] = "\n\n".join(
                filter(None, (settings.get(name), briefing.note(session, plan.grants)))
            )
        return Command(
            argv=[] if request.idle else request.argv,
            cwd=cwd,
            stays=bool(record.bare),
            defaults=defaults,
            environment={**environment, **session.environment, **given},
            terminals=request.terminals,
            joined=request.joined,
            home_files=home_files,
            settings=settings,
            enforced=enforced,
            max_tasks=limits.kernel_task_limit(ctx.policy, self.limits.max_procs, self.others),
            cores=self.limits.cores(),
            umask=ctx.owner.umask,
            owner=None if request.read_all else ctx.owner.uid,
            groups=[ctx.owner.gid, *ctx.owner.groups],
        )

    def _in_view(self, path: str) -> bool:
        if self.request.read_all or self.view.plan.shows(path):
            return True
        if self.session.record.bare:  # all but the owner's home is there, as far as modes allow
            return not names.inside(path, os.path.realpath(self.ctx.owner.home)) or self.ctx.owner.home == "/"
        return any(names.inside(path, folder) for folder in self.ctx.policy.system_paths)

    def _name_unmet(self, *kinds: str) -> None:
        """Tell the owner which needs of these kinds the session cannot reach, each only once."""
        due = [need for need in self.unmet if need.kind in kinds]
        self.unmet = [need for need in self.unmet if need.kind not in kinds]
        self.explained = self.explained or any(need.kind == COMMAND for need in due)
        for message, hint in needs.advice(self.agent, due, self.request.here):
            self.ctx.notice(message, hint)

    def _introduce(self, command: Command) -> None:
        """Say what the session lacks and, on a terminal, what it can reach besides its starting folder."""
        ctx, agent, grants = self.ctx, self.agent, self.view.plan.grants
        if self.request.bare:
            ctx.notice(_BARE)
            needs.warn_of_closed_way(ctx, agent, rules.nearest(grants, command.cwd))
        # A script hears about the project's git folder and venv only if its command fails.
        wordy = command.terminals[2] or bool(self.request.profiles)
        self._name_unmet(COMMAND, PROJECT * wordy, TOOL * self.is_first, REMOTE * (wordy and self.is_first))
        # git skips a hook that is missing without a word, so this cannot wait for a failure.
        helpers = sorted({need.path for need in self.unmet if need.kind == HELPER})
        if helpers and notices_shown.is_news(ctx.store, f"{agent.uid}: lacks {helpers}"):
            self._name_unmet(HELPER)
        if self.request.profiles:
            briefing.name_closed(self.session, self.view.plan, command.cwd)
        briefing.name_wants(self.session, self.request.wants, command.environment)
        if not command.terminals[2]:
            return
        lent = (name for group in self.request.aliases for name in group if name in self.session.environment)
        if self.is_first and not agent.throwaway and (name := next(lent, None)):
            ctx.notice(
                f"the agent's {name} is a stand-in for your key; if it asks whether to use it, say yes"
            )
        mine = (None, self.session.record.id)
        reach = [
            f"{g.path} ({rights.show(g.rights)})"
            for g in grants
            if g.rights and g is not rules.nearest(grants, command.cwd)
        ]
        reach += [
            item["host"] for item in network.describe(ctx.store, agent)["net"] if item["session"] in mine
        ]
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

    def _how_to_run(self, code: int) -> str:
        program = self.request.argv[0]
        if code == errno.ENOENT:
            hint = "check its name, and that it and the interpreter on its #! line are installed"
            return "" if self.explained else hint
        path = os.path.normpath(os.path.join(self.request.cwd, program))
        grant = rules.nearest(self.view.plan.grants, path) if "/" in program else None
        option = names.agent_option(self.agent.name)
        hint = f"see: agentuser why{option} {quote(program)}"
        if grant and grant.rights and not view.rights_at([grant], path) & rights.X:
            wider = rights.show(grant.rights | rights.X)
            hint = f"let it run with: agentuser grant{option} {quote(grant.path)} {wider}"
        return hint
