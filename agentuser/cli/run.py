"""`agentuser run`, parsed without typer, whose import would take as long as the launch itself."""

import os
from contextlib import suppress

from agentuser.cli import messages
from agentuser.cli.messages import bar
from agentuser.cli.parser import ENV, NO_STDIN, OWNER, Option, Syntax, number, variable
from agentuser.client.connection import Connection, Requester
from agentuser.errors import Error, usage
from agentuser.quoting import quote

SYNTAX = Syntax(
    "run",
    Option("--agent", "NAME", "The agent to run as (or AGENTUSER_AGENT); . is this folder's.", short="-a"),
    Option(
        "--rm", "", "Use a fresh agent and destroy it afterwards. Without --grant it gets this folder, rwx."
    ),
    Option(
        "--detach",
        "",
        "Run in the background, for `exec`. With no command it lasts until `stop`.",
        short="-d",
    ),
    Option("--draft", "", "Work on a copy of this project, for `accept`. Makes the agent if need be."),
    Option("--checkpoint", "", "Copy the project for `undo` however large it is, or do not start."),
    Option("--no-checkpoint", "", "Make no copy for `undo`, so this run cannot be undone."),
    Option("--grant", "PATH:RIGHTS", "Grant a path for this run.", repeats=True),
    Option("--net", "HOST", "Allow a host for this run.", repeats=True),
    Option(
        "--publish",
        "[HOST_PORT:]PORT",
        "Let your browser reach this port of the agent's, for this run.",
        repeats=True,
    ),
    Option("--token", "SECRET", "Issue a token that lasts as long as this run.", repeats=True),
    Option("--profile", "P", "Apply a profile; see `agentuser profile list`.", repeats=True),
    ENV,
    Option("--timeout", "D", "End the session after this long, with exit code 124."),
    Option("--memory", "SIZE", "End the session when it uses more memory than this."),
    Option("--max-procs", "N", "End the session when it has more processes and threads than this."),
    Option("--cpus", "N", "Let it use this many cores' time, such as 2 or 0.5."),
    Option("--sign", "", "Let its git sign commits with your key, which stays outside."),
    NO_STDIN,
    Option("--acp", "", "Run an ACP agent for an editor, without the editor's files and terminals."),
    Option("--nested", "", "Let it make namespaces, as bubblewrap and Chromium's sandbox do."),
    Option("--gpu", "", "Give it the host's NVIDIA, AMD and Intel GPUs, for this run."),
    Option("--containers", "", "Give it a Docker engine of its own, for this run."),
    Option("--bare", "", "Use the uid and ACLs alone, in a container without namespaces."),
    Option("--accept-exposure", "", "Allow an agent both sensitive files and a way to send them."),
    OWNER,
    runs_a_command=True,
)


def main(arguments: list[str]) -> int:
    try:
        given, command = SYNTAX.parse(arguments)
        one = {name: values[-1] for name, values in given.items()}
        connection = Connection(one.get("--owner"))  # the monitor starts up while the rest of this loads
        connection.greet(launches=True, throwaway="--rm" in given)
        from agentuser.client import launch
        from agentuser.model import rights

        if "--checkpoint" in given and "--no-checkpoint" in given:
            raise usage("--checkpoint and --no-checkpoint contradict each other", "leave one out")
        named = one.get("--agent") or (None if "--rm" in given else os.environ.get("AGENTUSER_AGENT"))
        run = launch.RunSettings(
            command=command,
            agent=named or None,
            rm="--rm" in given,
            grants=dict(map(rights.split, given.get("--grant", []))),
            net=given.get("--net", []),
            publish=given.get("--publish", []),
            tokens=given.get("--token", []),
            profiles=given.get("--profile", []),
            env=dict(map(variable, given.get("--env", []))),
            timeout=one.get("--timeout"),
            memory=one.get("--memory"),
            max_procs=number("--max-procs", one["--max-procs"]) if "--max-procs" in given else None,
            cpus=_cores(one["--cpus"]) if "--cpus" in given else None,
            sign="--sign" in given,
            acp="--acp" in given,
            bare="--bare" in given,
            nested="--nested" in given,
            gpu="--gpu" in given,
            containers="--containers" in given,
            accept_exposure="--accept-exposure" in given,
            draft="--draft" in given,
            detach="--detach" in given,
            idle="--detach" in given and not command,
            checkpoint=False if "--no-checkpoint" in given else "--checkpoint" in given or None,
        )
        stdin = os.open("/dev/null", os.O_RDONLY) if "--no-stdin" in given or run.detach else 0
        client = Requester(one.get("--owner"), on_notice=messages.say, on_progress=bar.update)
        result = launch.launch(client, run, (stdin, 1, 2), connection)
        if "output" in result:
            _say_detached(result["agent"], result["session"], result["output"])
        if "resume" in result:
            options = [word for word in arguments[: len(arguments) - len(command)] if word != "--"]
            again = " ".join(map(quote, ["agentuser", "run", *options, "--", *result["resume"]]))
            messages.say(
                f"that command would start {result['resume'][0]} outside the sandbox",
                f"to resume inside: {again}",
            )
        return result["code"]
    except Error as error:
        messages.say(error.message, error.hint)
        return 2 if error.code == 2 else error.code if error.code > 125 else 125
    finally:
        bar.clear()


def _say_detached(agent: str, session: int, output: str) -> None:
    """A script gets the agent's name, which it could not know under --rm."""
    hint = f"join it with `agentuser exec -a {agent}`, and end it with `agentuser stop {agent}`"
    messages.say(f"session {session} is running; its output goes to {output}", hint)
    with suppress(OSError):
        os.write(1, f"{agent}\n".encode())


def _cores(text: str) -> float:
    digits = text.replace(".", "", 1)
    if not (digits.isascii() and digits.isdigit() and len(text) < 10):
        raise usage(f"--cpus needs a number such as 2 or 0.5, not '{text}'")
    return float(text)
