"""`agentuser exec`, which starts no monitor and loads next to nothing."""

import os

from agentuser import layout
from agentuser.cli import messages
from agentuser.cli.parser import ENV, NO_STDIN, OWNER, Option, Syntax, number, variable
from agentuser.client import join, spawn
from agentuser.errors import Error
from agentuser.model import environment, names

SYNTAX = Syntax(
    "exec",
    Option("--agent", "NAME", "Whose session (or AGENTUSER_AGENT). By default, this folder's.", short="-a"),
    Option("--session", "N", "Which session, if there are several."),
    ENV,
    Option("--timeout", "D", "End the command after this long, with exit code 124."),
    NO_STDIN,
    OWNER,
    runs_a_command=True,
)


def main(arguments: list[str]) -> int:
    try:
        given, command = SYNTAX.parse(arguments)
        one = {name: values[-1] for name, values in given.items()}
        agent = one.get("--agent") or (None if "--session" in one else os.environ.get("AGENTUSER_AGENT"))
        session = number("--session", one["--session"]) if "--session" in one else None
        env = environment.describing_terminal(os.environ) | dict(map(variable, given.get("--env", [])))
        timeout = None
        if "--timeout" in one:
            from agentuser.model import units  # it loads `re`

            timeout = units.parse_duration(one["--timeout"])
        if "AGENTUSER_SESSION" in os.environ:
            raise Error("a session cannot be joined from inside one", "run this outside, as the owner")
        owner, cwd = spawn.owners_uid(one.get("--owner")), _current_folder()
        found = join.choose(owner, cwd, names.check_agent(agent) if agent else None, session)
        fds = os.open("/dev/null", os.O_RDONLY) if "--no-stdin" in given else 0, 1, 2
        argv = command or [layout.shell()]
        return join.run(owner, found.session, argv, cwd or found.folder, env, timeout, fds, messages.say)
    except Error as error:
        messages.say(error.message, error.hint)
        return 2 if error.code == 2 else 125


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
