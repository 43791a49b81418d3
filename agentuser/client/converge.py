"""Make a host match a policy file, through the same requests as the single commands."""

import os
import pwd
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

from agentuser.client import spawn
from agentuser.client.connection import OnNotice, OnProgress
from agentuser.client.paths import absolute
from agentuser.client.results import AppliedChange, ApplyResult
from agentuser.errors import Error
from agentuser.grants import checks
from agentuser.model import fleet, issuers, names, narrowing, tomlfile, units
from agentuser.model.fleet import DENY, NET, OUTLETS, PATH, PUBLISH, TOKEN, AgentPlan, SecretPlan, Settings
from agentuser.protocol import results
from agentuser.protocol.results import Changed, Note
from agentuser.quoting import quote

# kind of entry: (its name in a change, the client's method that sets it, the one that removes it)
_KINDS = {
    PATH: ("grant", "grant", "revoke"),
    DENY: ("deny", "deny", "revoke"),
    NET: ("net", "net_allow", "net_revoke"),
    PUBLISH: ("publish", "publish", "unpublish"),
    TOKEN: ("token", "token_issue", "token_revoke"),
}
_SIGNS = {"add": "+", "remove": "-", "change": "~", "repair": "~"}


class PolicyTarget(Protocol):
    """`api.Client`, which this layer cannot import. `_KINDS` names more of its methods."""

    owner: str | None
    on_notice: OnNotice | None
    on_progress: OnProgress | None

    def __init__(self, owner: str | None, *, on_progress: OnProgress | None) -> None: ...

    def agents(self) -> list[results.AgentInfo]: ...

    def create(self, name: str, *, dry_run: bool) -> Changed: ...

    def destroy(self, name: str, *, dry_run: bool, force: bool, keep_drafts: bool) -> Changed: ...

    def secret_add(self, name: str, *, dry_run: bool) -> Changed: ...

    def secret_list(self) -> results.SecretListResult: ...


class ClientCall(Protocol):
    def __call__(self, *, dry_run: bool) -> Changed: ...


class PlannedChange(NamedTuple):
    """One request. `before` and `after` are None for what does not exist."""

    owner: str
    agent: str | None
    kind: str
    name: str | int
    before: Settings | None
    after: Settings | None
    request: ClientCall
    testable: bool = True  # false if it needs something that is yet to be made
    takes_away: bool = False  # the agent has less after it, whatever becomes of the other steps

    @property
    def action(self) -> str:
        if self.before is None or self.after is None:
            return "add" if self.before is None else "remove"
        return "repair" if self.before == self.after else "change"

    @property
    def subject(self) -> str:
        inside = f"{self.agent}: " if self.agent and self.kind != "agent" else ""
        return f"{inside}{self.kind} {self.name}"

    def attempt(self, dry_run: bool) -> Changed:
        if dry_run and not self.testable:
            return Changed(changed=True, notes=[])
        with fleet.located(self.subject):
            return self.request(dry_run=dry_run)

    def report(self, name_owner: bool) -> AppliedChange:
        settings = _words(self.before if self.after is None else self.after)
        if self.action == "change":
            settings = f"{_words(self.before) or '(plain)'} -> {settings or '(plain)'}"
        words = [_SIGNS[self.action], f"[{self.owner}]" * name_owner, self.subject, settings]
        line = " ".join(filter(None, words)) + " (drift on disk)" * (self.action == "repair")
        return {
            "owner": self.owner,
            "agent": self.agent,
            "action": self.action,
            "kind": self.kind,
            "name": self.name,
            "before": self.before,
            "after": self.after,
            "line": line,
        }


def converge(
    caller: PolicyTarget,
    file: str,
    check: bool,
    prune: bool,
    force: bool,
    allow_missing: bool,
    on_change: Callable[[AppliedChange], object] | None,
) -> ApplyResult:
    """See `Client.apply`."""
    default = caller.owner or spawn.acting_for(None) or pwd.getpwuid(os.geteuid()).pw_name
    source, folder = (
        "standard input" if file == "-" else file,
        absolute(os.path.dirname(file) or "."),
    )
    faults: list[Error] = []

    @contextmanager
    def going_on_after_a_fault() -> Iterator[None]:
        try:
            yield
        except Error as error:
            faults.append(error)

    def locate(path: str, owner: str | None) -> str:
        return _absolute(path, folder, owner or default)

    def resolve(path: str, owner: str | None) -> str:
        """Through no symlink that an agent could have made."""
        path = locate(path, owner)
        with going_on_after_a_fault():
            checks.check_route(path, writable)
            return os.path.realpath(path)
        return os.path.normpath(path)

    raw, planners = _read(file), dict[str, _Planner]()
    as_written = fleet.parse(raw, source, locate)
    for owner in as_written.by_owner(default):
        with going_on_after_a_fault():
            planners[owner] = _Planner(
                type(caller)(owner, on_progress=caller.on_progress), owner, allow_missing
            )
    held = [fleet.plan_of(shown) for planner in planners.values() for shown in planner.shown.values()]
    writable = [*map(os.path.realpath, _writable(as_written.agents)), *_writable(held)]
    wanted = fleet.parse(raw, source, resolve)
    parts = [(planners[owner], part) for owner, part in wanted.by_owner(default).items() if owner in planners]

    for planner, part in parts:
        for plan in part.agents:
            with going_on_after_a_fault():
                planner.refuse_typos(plan, writable)

    changes: list[AppliedChange] = []
    notes = [] if file == "-" else _warn_if_writable(file, wanted.agents)

    def report(step: PlannedChange, result: Changed) -> None:
        changes.append(step.report(name_owner=step.owner != default))
        notes.extend([note for note in result["notes"] if note not in notes])
        if step.kind == "agent" and step.after is None:  # its revokes advised a reset, which is now moot
            notes[:] = [note for note in notes if not note["hint"].endswith(f"reset -a {step.name}")]
        if on_change:
            on_change(changes[-1])

    # An agent can cause a fault, as by deleting a folder that the file grants. So none delays a revocation.
    for planner, part in parts:
        for step in planner.revocations(part, prune):
            with going_on_after_a_fault():
                if (result := step.attempt(dry_run=check))["changed"]:
                    report(step, result)
    if not faults:
        with going_on_after_a_fault():
            steps = (step for planner, part in parts for step in planner.other_steps(part, prune, force))
            for step, foreseen in list(_due(steps)):
                report(step, foreseen if check else step.attempt(dry_run=False))
    if caller.on_notice:
        for note in notes:
            caller.on_notice(note["message"], note["hint"])
    if faults:
        raise _failure(source, faults, made=0 if check else len(changes))
    return {"changed": bool(changes), "changes": changes, "notes": notes}


def _failure(source: str, faults: list[Error], made: int) -> Error:
    messages = [fault.reason if made else fault.message for fault in faults]
    done = f" (made {units.count(made, 'change')}; once that is mended, a second run makes the rest)"
    return Error(f"{source}: {'; '.join(dict.fromkeys(messages))}{done if made else ''}", faults[0].hint)


def _due(steps: Iterable[PlannedChange]) -> Iterator[tuple[PlannedChange, Changed]]:
    """The steps that would change something, each with the result of its dry run."""
    for step in steps:
        if (result := step.attempt(dry_run=True))["changed"]:
            yield step, result


class _Planner:
    """The steps for one owner."""

    def __init__(self, client: PolicyTarget, owner: str, allow_missing: bool) -> None:
        self.client, self.owner, self.allow_missing = client, owner, allow_missing
        self.shown = {agent["name"]: agent for agent in client.agents() if agent["owner"] == owner}
        self.stored = {item["name"]: fleet.secret_settings(item) for item in client.secret_list()["secrets"]}
        self.new_secrets: set[str] = set()  # and those whose change revokes their tokens
        self._mistyped: set[str] = set()  # the agents that `refuse_typos` leaves as they are

    def refuse_typos(self, plan: AgentPlan, writable: list[str]) -> None:
        """A mistyped path must not cost an agent the path that was meant, and with it a running session.

        So an agent that is to lose a path is left as it is if a new one is missing, unless an agent could
        have deleted that.
        """
        if plan.name not in self.shown or self.allow_missing:
            return
        held, paths = fleet.plan_of(self.shown[plan.name]).entries[PATH].keys(), plan.entries[PATH].keys()
        for path in sorted(paths - held) if held - paths else ():
            if not (os.path.lexists(path) or any(names.inside(names.parent(path), top) for top in writable)):
                self._mistyped.add(plan.name)
                with fleet.located(plan.name):
                    checks.resolve(path, "grant")

    def revocations(self, wanted: fleet.Fleet, prune: bool) -> Iterator[PlannedChange]:
        """An agent that is to be destroyed loses its access here, and its home only if there is no fault."""
        emptied = [
            plan._replace(settings=plan.settings | {"profiles": []}, entries={kind: {} for kind in _KINDS})
            for plan in self._unlisted(wanted, prune)
        ]
        for plan in (*emptied, *wanted.agents):
            if plan.name in self.shown and plan.name not in self._mistyped:
                yield from (step for step in self._agent(plan) if step.takes_away)

    def other_steps(self, wanted: fleet.Fleet, prune: bool, force: bool) -> Iterator[PlannedChange]:
        for plan in self._unlisted(wanted, prune):
            request = partial(self.client.destroy, plan.name, force=force, keep_drafts=True)
            yield PlannedChange(self.owner, plan.name, "agent", plan.name, plan.settings, None, request)
        for secret in wanted.secrets:
            yield from self._secret(secret)
        for plan in wanted.agents:
            yield from (step for step in self._agent(plan) if not step.takes_away)

    def _unlisted(self, wanted: fleet.Fleet, prune: bool) -> list[AgentPlan]:
        listed = {plan.name for plan in wanted.agents}
        others = (shown for name, shown in self.shown.items() if prune and name not in listed)
        return [fleet.plan_of(shown) for shown in others if not shown["throwaway"]]

    def _secret(self, plan: SecretPlan) -> Iterator[PlannedChange]:
        before, after = self.stored.get(plan.name), plan.settings
        if before == after:
            return
        needs_value = bool(issuers.KINDS[after["issuer"]].value)
        if needs_value and not self.allow_missing:
            # Were a file enough, anything that runs as the owner could send a stored value to a new host.
            fault = "is not stored" if before is None else "is stored with other settings"
            raise Error(f"the secret '{plan.name}' {fault}, and only its value can change that", _add(plan))
        if before is None or any(before.get(key) != after.get(key) for key in ("hosts", "local", "issuer")):
            self.new_secrets.add(plan.name)
        request = partial(self.client.secret_add, plan.name, **after)
        yield PlannedChange(self.owner, None, "secret", plan.name, before, after, request, not needs_value)

    def _agent(self, plan: AgentPlan) -> Iterator[PlannedChange]:
        """In an order in which a running session never has more than before or than after."""
        shown = self.shown.get(plan.name)
        now = fleet.plan_of(shown) if shown else None
        held = now.entries if now else {kind: {} for kind in _KINDS}
        wanted = plan.entries

        def step(kind: str, key: str | int, after: Settings | None) -> PlannedChange:
            word, add, remove = _KINDS[kind]
            method = getattr(self.client, remove if after is None else add)
            request = partial(method, key, agent=plan.name, **(after or {}))
            if after is not None:
                extra = {"ahead": True} if kind == DENY else {"accept_exposure": plan.accept_exposure}
                request = partial(request, **extra)
            found = PlannedChange(self.owner, plan.name, word, key, held[kind].get(key), after, request)
            found = found._replace(takes_away=bool(now and narrowing.takes_away(now, plan, kind, key)))
            return found if after is None else self._foreseen(found, kind, request)

        request = partial(self.client.create, plan.name, **plan.settings)
        before = now and now.settings
        made = PlannedChange(self.owner, plan.name, "agent", plan.name, before, plan.settings, request)
        yield made._replace(takes_away=before is not None and narrowing.is_less(plan.settings, before))
        for kind in OUTLETS:
            yield from (step(kind, key, None) for key in held[kind] if key not in wanted[kind])
        yield from (step(DENY, path, {}) for path in wanted[DENY] if path not in held[DENY])

        kept = {*wanted[PATH], *wanted[DENY]}
        dropped = sorted((path, kind) for kind in (PATH, DENY) for path in held[kind] if path not in kept)
        # Dropping an inner entry can widen a grant, and a moved folder's new grant takes over its old one.
        moved = {grant["path"] for grant in shown["grants"] if grant["stale"]} if shown else set()
        late = [
            (path, kind) for path, kind in dropped if any(names.inside(path, top) for top in kept | moved)
        ]
        yield from (step(kind, path, None) for path, kind in dropped if (path, kind) not in late)
        yield from (step(PATH, path, wanted[PATH][path]) for path in sorted(wanted[PATH], reverse=True))
        for path, kind in late:
            drop = step(kind, path, None)
            yield drop._replace(takes_away=False) if any(names.inside(path, top) for top in moved) else drop
        for kind in OUTLETS:
            yield from (step(kind, key, settings) for key, settings in wanted[kind].items())

    def _foreseen(self, step: PlannedChange, kind: str, request: Callable[..., Changed]) -> PlannedChange:
        """A dry run sees the host as it is, not as the steps before it will leave it."""
        name = str(step.name)
        if kind == TOKEN and name in self.new_secrets:
            return step._replace(before=None, testable=False, takes_away=False)
        missing = (
            name not in self.stored if kind == TOKEN else kind in (PATH, DENY) and not os.path.lexists(name)
        )
        if missing and self.allow_missing:
            return step._replace(testable=False)
        if kind != PATH:
            return step

        def grant(*, dry_run: bool) -> Changed:
            # The outlets that stand in the way of a sensitive grant go first; those that stay were accepted.
            return request(dry_run=True, accept_exposure=True) if dry_run else request()

        return step._replace(request=grant)


def _read(file: str) -> bytes:
    try:
        with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as stream:
            return stream.read(tomlfile.MAX_SIZE + 1)
    except OSError as failure:
        raise Error(f"cannot read {file}: {failure.strerror}", "name a policy file, or - for stdin") from None


def _absolute(path: str, folder: str, owner: str) -> str:
    if not path or "\0" in path:
        raise Error(f"'{path}' is not a path", 'write "." for the folder that the file is in')
    try:
        os.fsencode(path)
    except UnicodeError:
        raise Error(f"this locale cannot spell {path!a}", "run again with LC_ALL=C.UTF-8") from None
    if path.split("/")[0] == "~":
        path = f"~{owner}{path[1:]}"
        if os.path.expanduser(path) == path:
            raise Error(f"there is no user '{owner}'", "check the name with `getent passwd`")
    return os.path.join(folder, os.path.expanduser(path))


def _writable(plans: list[AgentPlan]) -> list[str]:
    return [path for plan in plans for path, grant in plan.entries[PATH].items() if "w" in grant["rights"]]


def _warn_if_writable(file: str, agents: list[AgentPlan]) -> list[Note]:
    real, notes = os.path.realpath(file), list[Note]()
    for plan in agents:
        entries = plan.entries[PATH] | plan.entries[DENY]
        nearest = max((path for path in entries if names.inside(real, path)), key=len, default=None)
        if "w" in entries.get(nearest, {}).get("rights", ""):
            message = f"{plan.name} can edit {file}, and so choose what the next apply gives it"
            hint = f'move the file, or add to its paths: {fleet.toml_value(os.path.basename(real))} = "r"'
            notes.append({"message": message, "hint": hint})
    return notes


def _words(settings: Settings | None) -> str:
    return " ".join(
        value if key == "rights" else key if value is True else f"{key}={fleet.toml_value(value)}"
        for key, value in (settings or {}).items()
    )


def _add(plan: SecretPlan) -> str:
    """The command that stores a secret as planned."""
    words = ["agentuser", "secret", "add", plan.name, *(["--owner", plan.owner] if plan.owner else [])]
    settings = dict(plan.settings)
    words += [word for host in settings.pop("hosts", ()) for word in ("--host", host)]
    for key, value in (settings.pop("settings", {}) | settings).items():
        if value not in ("fixed", "bearer"):
            words += [issuers.flag(key)] if value is True else [issuers.flag(key), value]
    return " ".join(map(quote, words))
