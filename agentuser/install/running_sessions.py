"""Finding and ending the sessions that the installed version runs.

This version cannot talk to an older one's sessions, so it asks that version's own command line, whose JSON
is stable.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from agentuser import layout
from agentuser.errors import Error, printable
from agentuser.monitor.programs import run

_SUPERVISOR_NAME = "agentuser-run"
_HANDBACK_SECONDS = 600
_LAUNCH_SECONDS = 1  # for a launch that is under way to become a session that `list` shows
_BY_HAND = f"stop the sessions yourself (`pgrep -a {_SUPERVISOR_NAME}` lists them), then run setup again"


class RunningSession(NamedTuple):
    owner: str
    agent: str
    id: int
    pid: int  # the supervisor's

    def __str__(self) -> str:
        return printable(f"session {self.id} of {self.owner}'s agent {self.agent}")


def may_exist() -> bool:
    """A quick look that needs no working installation. Any user's process can take this name."""
    return any(process.info["name"] == _SUPERVISOR_NAME for process in psutil.process_iter(["name"]))


def find() -> list[RunningSession]:
    if not (os.path.exists(layout.MONITOR) and may_exist()):
        return []
    return [
        RunningSession(agent["owner"], agent["name"], session["id"], session["pid"])
        for agent in json.loads(_run_installed("list", "--json"))["agents"]
        for session in agent["sessions"]
    ]


def refusal(sessions: list[RunningSession]) -> Error:
    return Error(
        "this upgrade changes the state's format or agentuser's messages, which running sessions cannot "
        f"follow; nothing was changed. Running now: {', '.join(map(str, sessions))}",
        "wait until they end, or add --end-sessions to stop them and hand their files back",
    )


@contextlib.contextmanager
def none_running(may_end: bool) -> Iterator[list[RunningSession]]:
    """No session runs during the block, and no member can start one. Gives those that were ended for it."""
    if not os.path.exists(layout.MONITOR):
        yield []
        return
    # By descriptor, since the block puts a new monitor at this path.
    with open(layout.MONITOR, "rb") as monitor:
        os.fchmod(monitor.fileno(), 0o644)
        try:
            time.sleep(_LAUNCH_SECONDS)
            ended = []
            while True:
                # What a lost session left undone is best finished by the version that ran it. If that
                # version is broken, the new one's first command does the same.
                with contextlib.suppress(Error):
                    _run_installed("gc")
                if not (sessions := find()):
                    break
                if not may_end:
                    raise refusal(sessions)
                _end(sessions)
                ended += sessions
            yield ended
        finally:
            os.fchmod(monitor.fileno(), 0o755)


def _end(sessions: list[RunningSession]) -> None:
    """`stop` returns when the agent's processes are gone. The supervisor then hands its files back."""
    supervisors = []
    for session in sessions:
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisors.append(psutil.Process(session.pid))
    for owner, agent in sorted({(session.owner, session.agent) for session in sessions}):
        try:
            _run_installed("stop", f"--agent={agent}", f"--owner={owner}")
        except Error:
            # A throwaway agent is gone once its session has ended by itself.
            if any((session.owner, session.agent) == (owner, agent) for session in find()):
                raise
    if late := psutil.wait_procs(supervisors, _HANDBACK_SECONDS)[1]:
        raise Error(f"the session with pid {late[0].pid} does not end; nothing was installed", _BY_HAND)


def _run_installed(*arguments: str) -> str:
    """Not through the launcher, which `sudo pip install` may already have replaced with this version's."""
    program = "from agentuser.cli.main import main; raise SystemExit(main())"
    try:
        return run(f"{layout.INSTALL}/bin/python", "-I", "-c", program, *arguments)
    except Error as error:
        message = (
            f"`{arguments[0]}` of the installed agentuser failed; nothing was installed: {error.message}"
        )
        raise Error(message, _BY_HAND) from None
