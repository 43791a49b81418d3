"""The open checker's entry point. The monitor has given it a uid of its own and a seccomp filter.

Until the first open it loads nothing more, since many commands open no granted file.
"""

import select

from agentuser.protocol.opens import CheckerStart, OpenRules
from agentuser.protocol.wire import MAX_REPLY, Channel

_LOAD_AFTER = 100  # milliseconds, so that a later first open finds it ready


def main(supervisor: Channel, opens: int, renames: int) -> None:
    """Until the supervisor hangs up."""
    supervisor.limit = MAX_REPLY
    if (start := supervisor.receive(CheckerStart)) is None:
        return
    files = supervisor.take_fds()
    events = select.poll()
    events.register(opens, select.POLLIN)
    events.poll(_LOAD_AFTER)
    from agentuser.opens.checker import OpenChecker

    for fd in (supervisor.fileno(), renames):
        events.register(fd, select.POLLIN)
    checker = OpenChecker(start, supervisor, opens, renames, files)
    while True:
        ready = dict(events.poll(checker.patience()))
        # New rules are sent before the mounts that they are about are made, so they come first here.
        if supervisor.fileno() in ready:
            if (rules := supervisor.receive(OpenRules)) is None:
                return
            checker.follow(rules)
            continue
        if renames in ready:
            checker.hear_renames()
        if opens in ready:
            checker.hear_opens()
        checker.look_again()
