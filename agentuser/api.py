"""agentuser from Python: the operations of the command line, with the results of its --json.

    from agentuser.api import Client

    with Client().throwaway({"./proj": "rw"}, net=["pypi.org"]) as agent:
        done = agent.run(["pytest"], cwd="./proj", capture_output=True)

A refusal or failure raises `Error`, which has a `message` and a `hint`. Results are plain dicts; their types
are here and in `results` and `copies`,
such as `results.GrantResult`.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypedDict, Unpack

from agentuser.client import everyone
from agentuser.client.asking import AskingMethods
from agentuser.client.connection import in_series
from agentuser.client.copies import CopyMethods
from agentuser.client.net import NetMethods
from agentuser.client.paths import absolute
from agentuser.client.results import (
    AppliedChange,
    ApplyResult,
    DestroyAllResult,
    DoctorResult,
    ProfileInfo,
    ProfileSummary,
)
from agentuser.client.tokens import TokenMethods
from agentuser.errors import Error, usage
from agentuser.linux.memory import memory_file
from agentuser.model import names, units
from agentuser.model import rights as letters
from agentuser.model.names import DEFAULT_AGENT
from agentuser.protocol import copies, requests, results

# The code for sessions, `doctor` and `apply` is imported where it is used: most commands need none of it.
if TYPE_CHECKING:
    from agentuser.client.joined_process import JoinedProcess
    from agentuser.client.open_session import Session
else:

    def __getattr__(name):
        if name not in ("JoinedProcess", "Session"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from agentuser.client import open_session

        return getattr(open_session, name)


__all__ = [
    "AppliedChange",
    "ApplyResult",
    "Client",
    "Completed",
    "DestroyAllResult",
    "DoctorResult",
    "Error",
    "JoinedProcess",
    "ProfileInfo",
    "ProfileSummary",
    "RunOptions",
    "Session",
    "SessionOptions",
    "Throwaway",
    "copies",
    "results",
]

StrPath = str | os.PathLike[str]


class Completed(NamedTuple):
    """How a session ended. `stdout` and `stderr` are None unless they were captured."""

    returncode: int
    stdout: bytes | None
    stderr: bytes | None


class SessionOptions(TypedDict, total=False):
    """The options of `agentuser run`, under the same names. They last for that run."""

    grants: Mapping[str, str]
    net: Sequence[str]
    publish: Sequence[int | str]
    tokens: Sequence[str]
    profiles: Sequence[str]
    env: Mapping[str, str]
    cwd: StrPath | None
    timeout: units.Duration | None
    memory: str | None
    max_procs: int | None
    cpus: float | None
    bare: bool
    nested: bool
    gpu: bool
    containers: bool
    accept_exposure: bool
    sign: bool
    acp: bool
    draft: bool
    checkpoint: bool | None


class RunOptions(SessionOptions, total=False):
    input: bytes | None
    capture_output: bool


class Client(CopyMethods, NetMethods, TokenMethods, AskingMethods):
    """Acts for the calling user; root can name another as `owner`.

    Methods that change something return a dict with `changed`, and can be repeated. With `dry_run`
    they only report. `on_notice(message, hint)` hears what the command line prints on stderr.
    """

    def create(
        self,
        name: str,
        *,
        profiles: Sequence[str] = (),
        ttl: units.Duration | None = None,
        dry_run: bool = False,
    ) -> results.CreateResult:
        """Make an agent, or set the profiles and lifetime of one that exists."""
        self._check_profiles(profiles)
        return self._ask(
            requests.Create(
                agent=names.check_name(name), ttl=_seconds(ttl), profiles=list(profiles), dry_run=dry_run
            )
        )

    def destroy(
        self, name: str, *, dry_run: bool = False, force: bool = False, keep_drafts: bool = False
    ) -> results.DestroyResult:
        """Remove an agent, its processes, its home and its grants.

        A draft with work in it needs `force`, which deletes it, or else `keep_drafts`.
        """
        name = names.check_agent(name)
        return self._ask(requests.Destroy(agent=name, dry_run=dry_run, force=force, keep_drafts=keep_drafts))

    def destroy_all(self, *, dry_run: bool = False, force: bool = False) -> DestroyAllResult:
        """Every agent of this owner; root means its own. Drafts with work in them stay, unless `force`."""
        done, failures = [], []
        for agent in self._ask(requests.ListAgents())["agents"]:
            try:
                done.append(self.destroy(agent["name"], dry_run=dry_run, force=force, keep_drafts=True))
            except Error as error:
                failures.append(error)
        if failures:
            raise Error("; ".join(error.message for error in failures), failures[0].hint)
        return {"changed": bool(done), "destroyed": done}

    def stop(self, name: str = DEFAULT_AGENT) -> results.StopResult:
        """End all of an agent's processes."""
        return self._ask(requests.Stop(agent=name))

    def reset(self, name: str = DEFAULT_AGENT, *, force: bool = False) -> results.ResetResult:
        """End its processes, empty its home and clear its exposure. Its grants stay; its drafts go."""
        return self._ask(requests.Reset(agent=name, force=force))

    def gc(self) -> results.GcResult:
        """Remove what has expired, and finish or undo what a crash left."""
        return everyone.gc(self) if everyone.is_visible(self) else self._ask(requests.Gc())

    def purge(self, *, keep_data: bool = False) -> results.PurgeResult:
        """Destroy every agent and secret on the host. Root only. `keep_data` is that of `setup --remove`."""
        return everyone.purge(self, keep_data)

    def grant(
        self,
        path: StrPath,
        rights: str,
        *,
        agent: str = DEFAULT_AGENT,
        ttl: units.Duration | None = None,
        include_private: bool = False,
        unprotect: Sequence[str] = (),
        traverse: bool = False,
        inherit: bool = False,
        no_inherit: bool = False,
        sensitive: bool = False,
        accept_exposure: bool = False,
        dry_run: bool = False,
    ) -> results.GrantResult:
        """Give an agent r, rx, rw or rwx on a path, in place of any grant or deny that it had there."""
        if inherit and no_inherit:
            raise usage("--inherit and --no-inherit contradict each other", "leave one out")
        return self._ask(
            requests.GrantPath(
                agent=agent,
                path=absolute(path),
                rights=letters.show(letters.parse(rights)),
                ttl=_seconds(ttl),
                include_private=include_private,
                unprotect=list(unprotect),
                traverse=traverse,
                inherit=inherit,
                sensitive=sensitive,
                accept_exposure=accept_exposure,
                dry_run=dry_run,
            )
        )

    def deny(
        self, path: StrPath, *, agent: str = DEFAULT_AGENT, ahead: bool = False, dry_run: bool = False
    ) -> results.DenyResult:
        """Close a path inside a grant; with `ahead`, inside one that is yet to be made."""
        return self._ask(requests.Deny(agent=agent, path=absolute(path), ahead=ahead, dry_run=dry_run))

    def revoke(
        self,
        path: StrPath,
        *,
        agent: str = DEFAULT_AGENT,
        keep_running: bool = False,
        dry_run: bool = False,
        forget: bool = False,
    ) -> results.RevokeResult:
        """Drop a grant or a deny. A session that is still using the path ends, unless `keep_running`."""
        return self._ask(
            requests.Revoke(
                agent=agent,
                path=absolute(path),
                keep_running=keep_running,
                dry_run=dry_run,
                forget=forget,
            )
        )

    def sync(self, *, agent: str = DEFAULT_AGENT, dry_run: bool = False) -> results.SyncResult:
        """Repair drift in the agent's trees, and hand files back."""
        return self._ask(requests.Sync(agent=agent, dry_run=dry_run))

    def agents(self) -> list[results.AgentInfo]:
        """The owner's agents, each as `show` gives it; for real root, everyone's."""
        if everyone.is_visible(self):
            return everyone.agents(self)
        return self._ask(requests.ListAgents())["agents"]

    def show(self, name: str = DEFAULT_AGENT) -> results.ShowResult:
        """An agent and all that it can reach."""
        found = self._ask(requests.Show(agent=name))
        return {**found, "from_profiles": self._from_profiles(found["profiles"])}

    def ps(self, agent: str | None = None) -> list[results.RunningAgent]:
        """The agents that have processes, with those processes."""
        if everyone.is_visible(self):
            return everyone.ps(self, agent)
        return self._ask(requests.Ps(agent))["agents"]

    def why(self, path: StrPath, *, agent: str | None = DEFAULT_AGENT) -> results.WhyPathResult:
        """Whether a session may `read`, `write` and `execute` a path, with `reasons` and `fixes`."""
        return self._ask(requests.WhyPath(agent=agent, path=absolute(path)))

    def log(
        self, agent: str | None = None, *, limit: int = 100, denied: bool = False
    ) -> list[results.LogRecord]:
        """The latest changes, sessions and connections, oldest first."""
        request = requests.Log(agent, limit, denied)
        return everyone.log(self, request) if everyone.is_visible(self) else self._ask(request)["records"]

    def follow_log(
        self, agent: str | None = None, *, limit: int = 100, denied: bool = False
    ) -> Iterator[results.LogRecord]:
        """Like `log`, and then each new record as it is written."""
        request = requests.Log(agent, limit, denied, follow=True)
        if everyone.is_visible(self):
            yield from everyone.follow_log(self, request)
            return
        connection = self._send(request, self.owner)
        try:
            while True:
                yield from connection.next_batch()["records"]
        finally:
            connection.close()

    def doctor(self) -> DoctorResult:
        """`ok`, and the `checks` of this host, each with a `name`, `status`, `detail` and `fix`."""
        from agentuser.client import doctor

        return doctor.examine(self)

    def apply(
        self,
        file: StrPath,
        *,
        check: bool = False,
        prune: bool = False,
        force: bool = False,
        allow_missing: bool = False,
        on_change: Callable[[AppliedChange], object] | None = None,
    ) -> ApplyResult:
        """Make the agents of a policy file match it. Returns `changed`, `changes` and `notes`.

        What takes access away is done first, whatever else fails. All other steps are tried as dry runs
        before the first of them is taken. `check` changes nothing, and with `allow_missing` takes paths and
        secrets that do not exist for ones that are yet to come. `prune` destroys the other agents of the
        file's owners, and keeps their unaccepted drafts unless `force`. `on_change` hears of each change.
        """
        from agentuser.client.converge import converge

        with in_series():
            return converge(self, os.fspath(file), check, prune, force, check and allow_missing, on_change)

    def run(
        self,
        command: Sequence[str] = (),
        *,
        agent: str | None = None,
        rm: bool = False,
        **options: Unpack[RunOptions],
    ) -> Completed:
        """Run a command and wait for it. It has our streams, but for `input` and `capture_output`."""
        from agentuser.client import launch

        if isinstance(command, str):
            raise usage("the command must be a list of words", f"for a shell: ['sh', '-c', {command!r}]")
        given, capture, cwd = options.get("input"), options.get("capture_output"), options.get("cwd")
        rest = {key: value for key, value in options.items() if key not in ("input", "capture_output", "cwd")}
        run = launch.RunSettings(command, agent, rm, cwd=os.fspath(cwd) if cwd else None, **rest)  # type: ignore[arg-type]
        with ExitStack() as stack:
            memory = [stack.enter_context(open(memory_file("stream"), "w+b", 0)) for _ in range(3)]
            memory[0].write(given or b"")
            memory[0].seek(0)
            stdin = 0 if given is None else memory[0].fileno()
            fds = (stdin, memory[1].fileno(), memory[2].fileno()) if capture else (stdin, 1, 2)
            code = launch.launch(self, run, fds)["code"]
            for file in memory:
                file.seek(0)
            return Completed(code, *(file.read() if capture else None for file in memory[1:]))

    def session(
        self, *, agent: str | None = None, rm: bool = False, **options: Unpack[SessionOptions]
    ) -> AbstractContextManager["Session"]:
        """A session for the length of a `with` block, with one checkpoint. It ends if this process dies."""
        from agentuser.client import launch, open_session

        cwd, rest = options.get("cwd"), {key: value for key, value in options.items() if key != "cwd"}
        run = launch.RunSettings((), agent, rm, cwd=os.fspath(cwd) if cwd else None, idle=True, **rest)  # type: ignore[arg-type]
        return open_session.held_open(self, run)

    @contextmanager
    def throwaway(
        self,
        grants: Mapping[str, str] | None = None,
        *,
        net: Sequence[str] = (),
        profiles: Sequence[str] = (),
        ttl: units.Duration = "1d",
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
            self.destroy(name, keep_drafts=True)


class Throwaway(NamedTuple):
    """For anything else, pass `name` to the client's methods."""

    client: Client
    name: str

    def run(self, command: Sequence[str] = (), **options: Unpack[RunOptions]) -> Completed:
        return self.client.run(command, agent=self.name, **options)

    def session(self, **options: Unpack[SessionOptions]) -> AbstractContextManager["Session"]:
        return self.client.session(agent=self.name, **options)


def _seconds(duration: units.Duration | None) -> int | None:
    return None if duration is None else units.parse_duration(duration)
