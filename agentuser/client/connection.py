"""Asking a service for something, and reading its answer."""

import grp
import os
import pwd
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar, cast

from agentuser import __version__, layout
from agentuser.client import causes, spawn
from agentuser.errors import Error
from agentuser.protocol import wire
from agentuser.protocol.news import News, Notice, Partial, Progress, Result
from agentuser.protocol.requests import Hello, Request
from agentuser.protocol.results import LogResult, Note, Noted
from agentuser.protocol.wire import Channel
from agentuser.quoting import quote

OnNotice = Callable[[str, str], object]
OnProgress = Callable[[int], object]

R = TypeVar("R", bound=Noted)

_CUT_PATIENCE = 1000  # milliseconds


class Connection:
    """The monitor's stdin is one end of a socket pair, so no part of a request is in sudo's log."""

    def __init__(
        self, owner: str | None, on_notice: OnNotice | None = None, on_progress: OnProgress | None = None
    ) -> None:
        if owner and os.geteuid() != 0 and owner != _own_name():
            raise Error("only root can act for another user", "leave out --owner, or use sudo")
        self.on_notice = on_notice
        self.on_progress = on_progress
        self._is_at_work = False  # any other news ends a run of progress, which is reported as 0
        self._pid, fd, self._stderr = spawn.start(owner)
        self.channel = Channel(socket.socket(fileno=fd), wire.MAX_REPLY)
        self._greeted = False
        self.takes_more = False  # the service has answered, and waits for another request

    def greet(self, launches: bool = False, throwaway: bool = False, several: bool = False) -> None:
        with open("/proc/self/status") as status:  # os.umask cannot read without writing
            umask = next(int(line.split()[1], 8) for line in status if line.startswith("Umask:"))
        try:
            cwd = os.getcwd()
        except OSError:
            cwd = ""
        self.channel.tell(Hello(__version__, umask, cwd, launches, throwaway, several))
        self._greeted = True

    def send(self, request: Request[Noted]) -> None:
        if not self._greeted:
            self.greet()
        self.channel.tell(request)

    def step(self) -> News:
        """The next message. Notices and progress go to the callbacks as well; a failure is raised."""
        try:
            news = self.channel.receive(News)
        except Error as error:
            raise causes.explained(error) from None
        if news is None:
            raise _why_no_answer(os.pread(self._stderr, 4000, 0).decode(errors="replace").strip())
        if isinstance(news, Notice):
            news.hint = causes.explained(Error(news.text, news.hint)).hint
            if self.on_notice:
                self.on_notice(news.text, news.hint)
        if self.on_progress and (self._is_at_work or isinstance(news, Progress)):
            self._is_at_work = isinstance(news, Progress)
            self.on_progress(news.done if isinstance(news, Progress) else 0)
        return news

    def next_batch(self) -> LogResult:
        """The next records of `log --follow`."""
        while not isinstance(news := self.step(), Partial):
            pass
        return cast(LogResult, news.value)

    def finish(self) -> Noted:
        """Wait for the result, add the notices to it, and close, unless the service `takes_more`."""
        notes: list[Note] = []
        interrupted = self.takes_more = False
        try:
            while not isinstance(news := self.step(), Result):
                if isinstance(news, Notice):
                    notes.append({"message": news.text, "hint": news.hint})
            self.takes_more = news.takes_more
        except KeyboardInterrupt:
            interrupted = True  # the service finishes the step by itself
            raise
        finally:
            if not self.takes_more:
                self.close(wait=not interrupted)
        return {**cast(Noted, news.value), "notes": notes}

    def close(self, wait: bool = True) -> None:
        self.channel.close()
        os.close(self._stderr)
        if wait:
            spawn.reap(self._pid)
        else:
            spawn.reap_later(self._pid)


_sent_ahead: list[tuple[Request[Noted], Connection]] = []


def send_ahead(request: Request[Noted]) -> None:
    """Send a request now. A `Requester` that is later asked for the same one takes over this connection.

    It waits for the service's first word, so that what we load next does not compete with the cut for a core.
    """
    (connection := Connection(None)).send(request)
    _sent_ahead.append((request, connection))
    (waiting := select.poll()).register(connection.channel, select.POLLIN)
    waiting.poll(_CUT_PATIENCE)


# Within `in_series`: the service that answered last and waits for more, by its owner.
_series: ContextVar[dict[str | None, Connection] | None] = ContextVar("series", default=None)


@contextmanager
def in_series() -> Iterator[None]:
    """Requests for one owner that follow each other share a service. Starting one takes longer than most."""
    waiting: dict[str | None, Connection] = {}
    before = _series.set(waiting)
    try:
        yield
    finally:
        _series.reset(before)
        _close_all(waiting)


def _close_all(connections: dict[str | None, Connection]) -> None:
    while connections:
        connections.popitem()[1].close()


class Requester:
    """The base of `agentuser.api.Client` and of the groups of its methods."""

    def __init__(
        self,
        owner: str | None = None,
        *,
        on_notice: OnNotice | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.owner = owner
        self.on_notice = on_notice
        self.on_progress = on_progress

    def _ask(self, request: Request[R]) -> R:
        if (waiting := _series.get()) is None:
            return cast(R, self._send(request, self.owner).finish())
        if (connection := waiting.pop(self.owner, None)) is None:
            (connection := Connection(self.owner)).greet(several=True)
        connection.on_notice, connection.on_progress = self.on_notice, self.on_progress
        connection.send(request)
        result = connection.finish()
        _close_all(waiting)
        if connection.takes_more:
            waiting[self.owner] = connection
        return cast(R, result)

    def _send(self, request: Request[Noted], owner: str | None) -> Connection:
        if _sent_ahead and owner is None and _sent_ahead[0][0] == request:
            _, connection = _sent_ahead.pop()
            connection.on_notice, connection.on_progress = self.on_notice, self.on_progress
            return connection
        connection = Connection(owner, self.on_notice, self.on_progress)
        try:
            connection.send(request)
        except BaseException:
            connection.close(wait=False)
            raise
        return connection


def _own_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _why_no_answer(stderr: str) -> Error:
    if os.geteuid() != 0 and "sudo" in stderr:
        if os.environ.get("AGENTUSER_TOKENS") or os.path.exists(f"{layout.RUN_DIR}/tokens"):
            return Error(
                "agentuser cannot be used from inside a session or sandbox",
                "run it outside, as the owner; only `agentuser ask` works here",
            )
        if confined := causes.without_new_privileges():
            return confined
        try:
            user, group = pwd.getpwuid(os.getuid()).pw_name, grp.getgrnam(layout.GROUP)
        except KeyError:
            return spawn.not_set_up()
        if group.gr_gid not in (os.getgid(), *os.getgroups()):
            if user in group.gr_mem:
                return Error(
                    f"{user} is in the group {layout.GROUP}, but this login is older than that",
                    f"log out and in again, or run: newgrp {layout.GROUP}",
                )
            return Error(
                f"{user} is not in the group {layout.GROUP}",
                f"ask an admin to run: sudo agentuser setup --user {quote(user)}",
            )
        # Under sudo-rs, a later rule with a password outranks ours until setup has seen it.
        fix = "setup" if "authentication is required" in stderr or layout.SUDOERS in stderr else "doctor"
        return Error(
            f"sudo did not start the monitor: {stderr}", f"ask an admin to run: sudo agentuser {fix}"
        )
    detail = f": {stderr.splitlines()[-1]}" if stderr else ""
    return Error(f"the service ended early{detail}", "run `agentuser gc` to finish or undo its work")
