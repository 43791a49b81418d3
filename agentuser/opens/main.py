"""The open checker's entry point. The monitor has given it a uid of its own and a seccomp filter.

Until the first open it loads nothing more, since many commands open no granted file.
"""

import select
from typing import TYPE_CHECKING

from agentuser.linux.loop import now
from agentuser.opens.change_log import ChangeLog
from agentuser.protocol.opens import CheckerStart, OpenRules, PassOnChanges, ToChecker
from agentuser.protocol.wire import MAX_REPLY, Channel

if TYPE_CHECKING:
    from agentuser.opens.checker import OpenChecker

_LOAD_AFTER = 0.1  # seconds, so that a later first open finds it ready
_REST = 0.003  # between two reads of the changes, in which the kernel merges those of a busy writer


def main(supervisor: Channel, opens: int, renames: int) -> None:
    """Until the supervisor hangs up."""
    supervisor.limit = MAX_REPLY
    if (start := supervisor.receive(CheckerStart)) is None:
        return
    files, events, load_at = supervisor.take_fds(), select.poll(), now() + _LOAD_AFTER
    for fd in (opens, supervisor.fileno()):
        events.register(fd, select.POLLIN)
    checker: OpenChecker | None = None
    rules: OpenRules | None = None
    changes: ChangeLog | None = None
    rests_until = 0.0
    while True:
        waits = [checker.patience() if checker else max(load_at - now(), 0) * 1000]
        waits += [max(rests_until - now(), 0) * 1000] * bool(rests_until)
        ready = dict(events.poll(min((wait for wait in waits if wait is not None), default=None)))
        # New rules are sent before the mounts that they are about are made, so they come first here.
        if supervisor.fileno() in ready:
            match supervisor.receive(ToChecker):
                case OpenRules() as rules:
                    if checker:
                        checker.follow(rules)
                case PassOnChanges():
                    changes = ChangeLog(*supervisor.take_fds())
                    events.register(changes.group, select.POLLIN)
                case _:
                    return
            continue
        if changes and (changes.group in ready or 0 < rests_until <= now()):
            is_woken, is_done = changes.group in ready, changes.pass_on()
            rests_until = now() + _REST * is_done if is_woken or not is_done else 0.0
            events.modify(changes.group, 0 if rests_until else select.POLLIN)
        if checker is None:
            if opens not in ready and now() < load_at:
                continue
            from agentuser.opens import checker as module

            checker = module.OpenChecker(start, supervisor, opens, renames, files)
            if rules:
                checker.follow(rules)
            events.register(renames, select.POLLIN)
            continue
        if renames in ready:
            checker.hear_renames()
        if opens in ready:
            checker.hear_opens()
        checker.look_again()
