"""Finding a running session, and starting a command in it. That needs neither sudo nor the monitor."""

import os
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from agentuser.client import relay
from agentuser.errors import Error, usage
from agentuser.model import names
from agentuser.protocol import join, wire
from agentuser.protocol.join import Join, JoinedCommand, SessionAbout
from agentuser.protocol.news import News, Notice, Over, Result, Stopped, Streams
from agentuser.protocol.session import (
    KILLED,
    TIMED_OUT,
    CannotEnter,
    CannotRun,
    Exited,
    InitEvent,
    Ready,
    Suspended,
    why_not_run,
)
from agentuser.protocol.wire import Channel
from agentuser.store.places import Places

AFTER_KILL = 2.0  # seconds for which a keeper is waited for, since the agent can stop it
_GRACE = 0.5  # seconds between asking a command to end and killing it
_WORD_OF_THE_END = 2.0  # seconds for which the supervisor may lag behind the session's last process


def running(owner: int) -> list[SessionAbout]:
    places, found = Places(owner), []
    try:
        listed = os.listdir(places.run)
    except (FileNotFoundError, PermissionError):  # until its first session
        return []
    for name in listed:
        with suppress(OSError, Error), open(f"{places.run}/{name}/{join.ABOUT}", "rb") as file:
            about = wire.parse(file.read(), SessionAbout)
            _connect(owner, about.session).close()  # a crash leaves the files behind
            found.append(about)
    return sorted(found, key=lambda about: about.session)


def choose(owner: int, cwd: str, agent: str | None, session: int | None) -> SessionAbout:
    """The agent's session, or else this folder's. Of several, the one that started nearest above `cwd`."""
    agent = None if agent == names.HERE else agent
    every = running(owner)
    named = [one for one in every if agent in (None, one.agent) and session in (None, one.session)]
    above = [one for one in named if names.inside(cwd, one.folder)]
    nearest = max((one.folder for one in above), key=len, default="")
    found = [one for one in above if one.folder == nearest]
    found = found or [one for one in named if any(names.inside(cwd, path) for path in one.paths)]
    found = found or (named if agent or session else [])
    if len(found) == 1:
        return found[0]
    listed = "; ".join(
        f"{one.session} of {one.agent} ({one.command}) in {one.folder}" for one in found or every
    )
    if found:
        raise Error(
            f"several sessions are running: {listed}", f"choose one, as in --session {found[0].session}"
        )
    where = f"numbered {session}" if session else f"of {agent}" if agent else "in this folder"
    hint = f"name one with -a or --session: {listed}" if every else "start one with: agentuser run --detach"
    raise Error(f"no session {where} is running", hint)


def _connect(owner: int, session: int) -> Channel:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(f"{Places(owner).session(session)}/{join.SOCKET}")
    except OSError as error:
        sock.close()
        if isinstance(error, PermissionError):
            raise Error("only its owner and root can join a session") from None
        raise Error(f"session {session} has ended", "start another") from None
    return Channel(sock)


class JoinedLink:
    """The caller's two connections: to the supervisor, and to the keeper, which is the agent's process."""

    def __init__(
        self,
        owner: int,
        session: int,
        asked: Join,
        command: JoinedCommand,
        on_notice: Callable[[str, str], object],
    ) -> None:
        for text in (asked.program, asked.cwd, *command.arguments, *command.environment.values()):
            if "\0" in text:
                raise usage("a command, its folder and its variables cannot hold a NUL")
        if not asked.program or len(asked.program) + len(asked.cwd) > 8192:
            raise usage("the command's name is empty or too long", "give a program after --")
        for name in command.environment:
            names.check_variable(name)
        if len(wire.encode(command)) > wire.MAX_REQUEST:
            raise usage("the command's arguments and variables are too long", "pass them in a file")
        self.on_notice = on_notice
        self._supervisor: Channel | None = _connect(owner, session)
        self._ending: Exited | None = None  # the session's
        self.channel, theirs = Channel.pair()
        self._supervisor.tell(asked, [theirs.fileno()])
        theirs.close()
        self.channel.tell(command)

    def event(self, deadline: float | None = None) -> InitEvent | None:
        """The keeper's next one, or None at that time of the monotonic clock. If it has gone, `Exited`."""
        while True:
            waiting = select.poll()
            for channel in filter(None, (self._supervisor, self.channel)):
                waiting.register(channel, select.POLLIN)
            ready = dict(
                waiting.poll(None if deadline is None else max(deadline - time.monotonic(), 0) * 1000)
            )
            if self.channel.fileno() in ready and (event := self.channel.receive(InitEvent)):
                self._hear_supervisor(0)
                return event
            if self.channel.fileno() in ready:
                self._hear_supervisor(_WORD_OF_THE_END)
                return self._ending or Exited(KILLED, signal.SIGKILL)
            if not ready:
                return None
            self._hear_supervisor(0)

    def _hear_supervisor(self, patience: float) -> None:
        while self._supervisor:
            waiting = select.poll()
            waiting.register(self._supervisor, select.POLLIN)
            if not waiting.poll(patience * 1000):
                return
            match self._supervisor.receive(News):
                case Notice(text=text, hint=hint):
                    self.on_notice(text, hint)
                case Over(code=code):
                    self._ending = Exited(code, signal.SIGKILL)
                case _:
                    self._supervisor.close()
                    self._supervisor = None

    def say(self, number: int, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):
            socket.send_fds(self.channel.sock, [bytes([number])], fds, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """If the command is still running, the keeper kills it and all that it has started."""
        for channel in filter(None, (self._supervisor, self.channel)):
            channel.close()


class _AsNews:
    """Lets a `Relay` follow a joined command as it does a session."""

    def __init__(self, link: JoinedLink, asked: Join, timeout: float | None) -> None:
        self.channel, self._link, self._asked = link.channel, link, asked
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._code: int | None = None
        self._failure = ("", "")

    def step(self) -> News:
        if self._code is not None:
            if self._failure[0]:
                self._link.on_notice(*self._failure)
            return Result({"code": self._code})
        while True:
            match self._link.event(self._deadline):
                case None:
                    self._end_it()
                    self._failure = "the command reached its time limit", "raise it with --timeout"
                    self._code = TIMED_OUT
                    return Over(TIMED_OUT)
                case Ready(streams=streams):
                    return Streams(streams)
                case Suspended():
                    return Stopped()
                case CannotEnter(errno=code):
                    raise Error(f"the agent cannot enter {self._asked.cwd}: {os.strerror(code)}")
                case CannotRun(errno=code):
                    self._failure = why_not_run(self._asked.program, code), ""
                case Exited(code=code):
                    self._code = code
                    return Over(code)

    def _end_it(self) -> None:
        self._link.say(signal.SIGTERM)
        self._link.event(time.monotonic() + _GRACE)
        self._link.say(signal.SIGKILL)
        with suppress(OSError):
            self.channel.sock.shutdown(socket.SHUT_WR)
            self.channel.sock.settimeout(AFTER_KILL)
            while self.channel.sock.recv(4096):  # the keeper hangs up once all is dead
                pass


def run(
    owner: int,
    session: int,
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    timeout: float | None,
    fds: relay.Fds,
    on_notice: Callable[[str, str], object],
) -> int:
    """Relay a command's streams as `run` does, and return its exit code."""
    asked = Join(argv[0], cwd, True)
    command = JoinedCommand(
        list(argv[1:]), dict(env), relay.terminals(fds), os.path.sameopenfile(fds[1], fds[2])
    )
    link = JoinedLink(owner, session, asked, command, on_notice)
    streams = relay.Relay(_AsNews(link, asked, timeout), fds, hands_back=True)
    try:
        code = streams.run()["code"]
        if streams.still_open:
            link.say(0, streams.still_open)
        return code
    finally:
        link.close()
