"""agentuser from Python: the operations of the command line, with the results of its --json.

    from agentuser.api import Client

    with Client().throwaway({"./proj": "rw"}, net=["pypi.org"]) as agent:
        done = agent.run(["pytest"], cwd="./proj", capture_output=True)

A refusal or failure raises `Error`, which has a `message` and a `hint`.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypedDict, Unpack

from agentuser.client import launch
from agentuser.client.apply import ApplyMethods
from agentuser.client.connection import Connection
from agentuser.client.net import NetMethods
from agentuser.client.profiles import ProfileMethods
from agentuser.client.tokens import TokenMethods
from agentuser.errors import Error, usage
from agentuser.model import names, units
from agentuser.model import rights as letters
from agentuser.model.names import DEFAULT_AGENT
from agentuser.protocol.wire import Message

__all__ = ["Client", "Completed", "Error", "RunOptions", "Throwaway"]

StrPath = str | os.PathLike[str]


class Completed(NamedTuple):
    """How a session ended. `stdout` and `stderr` are None unless they were captured."""

    returncode: int
    stdout: bytes | None
    stderr: bytes | None


class RunOptions(TypedDict, total=False):
    """The options of `agentuser run`, under the same names. They last for that run."""

    grants: Mapping[str, str]
    net: Sequence[str]
    publish: Sequence[int]
    tokens: Sequence[str]
    profiles: Sequence[str]
    env: Mapping[str, str]
    cwd: StrPath | None
    timeout: str | None
    memory: str | None
    max_procs: int | None
    bare: bool
    nested: bool
    accept_exposure: bool
    input: bytes | None
    capture_output: bool


class Client(NetMethods, TokenMethods, ProfileMethods, ApplyMethods):
    """Acts for the calling user; root can name another as `owner`.

    Methods that change something return a dict with `changed`, and can be repeated. With `dry_run`
    they only report. `on_notice(message, hint)` hears what the command line prints on stderr.
    """

    def create(
        self, name: str, *, profiles: Sequence[str] = (), ttl: str | None = None, dry_run: bool = False
    ) -> Message:
        """Make an agent, or set the profiles and lifetime of one that exists."""
        self._check_profiles(profiles)
        fields = {"ttl": _seconds(ttl), "profiles": list(profiles), "dry_run": dry_run}
        return self._ask("create", agent=names.check_name(name), **fields)

    def destroy(self, name: str, *, dry_run: bool = False) -> Message:
        """Remove an agent, its processes, its home and its grants."""
        return self._ask("destroy", agent=names.check_name(name), dry_run=dry_run)

    def stop(self, name: str = DEFAULT_AGENT) -> Message:
        """End all of an agent's processes."""
        return self._ask("stop", agent=name)

    def reset(self, name: str = DEFAULT_AGENT) -> Message:
        """End its processes, empty its home and clear its exposure. Its grants stay."""
        return self._ask("reset", agent=name)

    def gc(self) -> Message:
        """Remove what has expired, and finish or undo what a crash left."""
        return self._ask("gc")

    def purge(self) -> Message:
        """Destroy every agent and secret on the host. Root only."""
        return self._ask("purge")

    def grant(
        self,
        path: StrPath,
        rights: str,
        *,
        agent: str = DEFAULT_AGENT,
        ttl: str | None = None,
        include_private: bool = False,
        unprotect: Sequence[str] = (),
        traverse: bool = False,
        sensitive: bool = False,
        accept_exposure: bool = False,
        dry_run: bool = False,
    ) -> Message:
        """Give an agent r, rx, rw or rwx on a path, in place of any grant or deny that it had there."""
        return self._ask(
            "grant",
            agent=agent,
            path=launch.absolute(path),
            rights=letters.show(letters.parse(rights)),
            ttl=_seconds(ttl),
            include_private=include_private,
            unprotect=list(unprotect),
            traverse=traverse,
            sensitive=sensitive,
            accept_exposure=accept_exposure,
            dry_run=dry_run,
        )

    def deny(
        self, path: StrPath, *, agent: str = DEFAULT_AGENT, ahead: bool = False, dry_run: bool = False
    ) -> Message:
        """Close a path inside a grant; with `ahead`, inside one that is yet to be made."""
        return self._ask("deny", agent=agent, path=launch.absolute(path), ahead=ahead, dry_run=dry_run)

    def revoke(
        self, path: StrPath, *, agent: str = DEFAULT_AGENT, keep_running: bool = False, dry_run: bool = False
    ) -> Message:
        """Drop a grant or a deny. A session that is still using the path ends, unless `keep_running`."""
        return self._ask(
            "revoke", agent=agent, path=launch.absolute(path), keep_running=keep_running, dry_run=dry_run
        )

    def sync(self, *, agent: str = DEFAULT_AGENT, dry_run: bool = False) -> Message:
        """Repair drift in the agent's trees, and hand files back."""
        return self._ask("sync", agent=agent, dry_run=dry_run)

    def agents(self) -> list[Message]:
        """The owner's agents, each as `show` gives it; for real root, everyone's."""
        return list(self._ask("list")["agents"])

    def show(self, name: str = DEFAULT_AGENT) -> Message:
        """An agent and all that it can reach."""
        return self._ask("show", agent=name)

    def ps(self, agent: str | None = None) -> list[Message]:
        """The agents that have processes, with those processes."""
        return list(self._ask("ps", agent=agent)["agents"])

    def why(self, path: StrPath, *, agent: str = DEFAULT_AGENT) -> Message:
        """Whether a session may `read`, `write` and `execute` a path, with `reasons` and `fixes`."""
        return self._ask("why.path", agent=agent, path=launch.absolute(path))

    def review(self, agent: str | None = None) -> Message:
        """What the agent's last session, or the owner's, made or changed."""
        return self._ask("review", agent=agent)

    def log(self, agent: str | None = None, *, limit: int = 100, denied: bool = False) -> list[Message]:
        """The latest changes, sessions and connections, oldest first."""
        return list(self._ask("log", agent=agent, limit=limit, denied=denied)["records"])

    def follow_log(
        self, agent: str | None = None, *, limit: int = 100, denied: bool = False
    ) -> Iterator[Message]:
        """Like `log`, and then each new record as it is written."""
        connection = Connection(self.on_notice)
        try:
            connection.send(
                "log", self.owner, {"agent": agent, "limit": limit, "denied": denied, "follow": True}
            )
            while True:
                yield from connection.step().get("records", ())
        finally:
            connection.close()

    def run(
        self,
        command: Sequence[str] = (),
        *,
        agent: str | None = None,
        rm: bool = False,
        **options: Unpack[RunOptions],
    ) -> Completed:
        """Run a command and wait for it. It has our streams, but for `input` and `capture_output`."""
        if isinstance(command, str):
            raise usage("the command must be a list of words", f"for a shell: ['sh', '-c', {command!r}]")
        given, capture, cwd = options.get("input"), options.get("capture_output"), options.get("cwd")
        rest = {key: value for key, value in options.items() if key not in ("input", "capture_output", "cwd")}
        run = launch.Run(command, agent, rm, cwd=os.fspath(cwd) if cwd else None, **rest)  # type: ignore[arg-type]
        with ExitStack() as stack:
            memory = [stack.enter_context(open(os.memfd_create("stream"), "w+b", 0)) for _ in range(3)]
            memory[0].write(given or b"")
            memory[0].seek(0)
            stdin = 0 if given is None else memory[0].fileno()
            fds = (stdin, memory[1].fileno(), memory[2].fileno()) if capture else (stdin, 1, 2)
            code = launch.launch(self, run, fds)["code"]
            for file in memory:
                file.seek(0)
            return Completed(code, *(file.read() if capture else None for file in memory[1:]))

    @contextmanager
    def throwaway(
        self,
        grants: Mapping[str, str] | None = None,
        *,
        net: Sequence[str] = (),
        profiles: Sequence[str] = (),
        ttl: str = "1d",
    ) -> Iterator["Throwaway"]:
        """A fresh agent for the length of a `with` block. If we are killed in it, `ttl` removes the agent."""
        name = f"tmp-{os.urandom(4).hex()}"
        self.create(name, profiles=profiles, ttl=ttl)
        try:
            for path, rights in (grants or {}).items():
                self.grant(path, rights, agent=name)
            for host in net:
                self.net_allow(host, agent=name)
            yield Throwaway(self, name)
        finally:
            self.destroy(name)


class Throwaway(NamedTuple):
    """For anything else, pass `name` to the client's methods."""

    client: Client
    name: str

    def run(self, command: Sequence[str] = (), **options: Unpack[RunOptions]) -> Completed:
        return self.client.run(command, agent=self.name, **options)


def _seconds(duration: str | None) -> int | None:
    return None if duration is None else units.parse_duration(duration)
