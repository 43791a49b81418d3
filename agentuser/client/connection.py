"""Asking the root helper one thing."""

import _thread
import os
import socket
from collections.abc import Callable

from agentuser import __version__, layout
from agentuser.client import spawn
from agentuser.errors import Error, quote
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel, Message

OnNotice = Callable[[str, str], object]
OnProgress = Callable[[int], object]


class Connection:
    """The helper's stdin is one end of a socket pair, so no part of a request is in sudo's log."""

    def __init__(self, on_notice: OnNotice | None = None, on_progress: OnProgress | None = None) -> None:
        self.on_notice = on_notice
        self.on_progress = on_progress
        self._pid, fd, self._stderr = spawn.start()
        self.channel = Channel(socket.socket(fileno=fd), wire.MAX_REPLY)

    def send(self, name: str, owner: str | None, fields: Message) -> None:
        with open("/proc/self/status") as status:  # os.umask cannot read without writing
            umask = next(int(line.split()[1], 8) for line in status if line.startswith("Umask:"))
        sudo_user = os.environ.get("SUDO_USER") if os.geteuid() == 0 else None
        header = {"version": __version__, "owner": owner or sudo_user, "actor": sudo_user, "umask": umask}
        self.channel.tell({**header, "request": name, "fields": fields})

    def step(self) -> Message:
        """The next message. News is passed to the callbacks as well; a failure is raised."""
        message = self.channel.receive()
        if message is None:
            raise _why_no_answer(os.pread(self._stderr, 4000, 0).decode(errors="replace").strip())
        if "notice" in message and self.on_notice:
            self.on_notice(message["notice"], message["hint"])
        if "progress" in message and self.on_progress:
            self.on_progress(message["progress"])
        return wire.checked(message)

    def result(self) -> Message:
        notes = []
        while "result" not in (message := self.step()):
            if "notice" in message:
                notes.append({"message": message["notice"], "hint": message["hint"]})
        return {**message["result"], "notes": notes}

    def close(self, wait: bool = True) -> None:
        self.channel.close()
        os.close(self._stderr)
        if wait:
            self._reap()
        else:
            _thread.start_new_thread(self._reap, ())

    def _reap(self) -> None:
        try:
            os.waitpid(self._pid, 0)
        except ChildProcessError:
            pass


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

    def _ask(self, request: str, /, **fields: object) -> Message:
        connection = Connection(self.on_notice, self.on_progress)
        interrupted = False
        try:
            connection.send(request, self.owner, fields)
            return connection.result()
        except KeyboardInterrupt:
            interrupted = True  # the helper finishes the step by itself
            raise
        finally:
            connection.close(wait=not interrupted)


def _why_no_answer(stderr: str) -> Error:
    import grp
    import pwd

    if os.geteuid() != 0 and "sudo" in stderr:
        if "no new privileges" in stderr or os.environ.get("AGENTUSER_TOKENS"):
            return Error(
                "agentuser cannot be used from inside a session or sandbox", "run it outside, as the owner"
            )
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
        return Error(
            f"sudo did not start the root helper: {stderr}", "ask an admin to run: sudo agentuser doctor"
        )
    detail = f": {stderr.splitlines()[-1]}" if stderr else ""
    return Error(f"the root helper ended early{detail}", "run `agentuser gc` to finish or undo its work")
