"""May this agent read, write or execute this path in a session, and what decides it?"""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

from agentuser.agents import folder
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import checks, devices, granting
from agentuser.grants.plan import MountPlan, stale_notice
from agentuser.linux import opening
from agentuser.model import guards, names, rights, rules, view
from agentuser.model.records import Agent, Grant
from agentuser.model.rights import RWX, R, W, X
from agentuser.protocol import requests, results
from agentuser.quoting import quote
from agentuser.store.locks import Busy
from agentuser.tree import acls

_RIGHTS = {"read": R, "write": W, "execute": X}


class Limit(NamedTuple):
    """Something that lets only `allows` through."""

    allows: int
    reason: str
    fix: str = ""


def why_path(ctx: Context, request: requests.WhyPath) -> results.WhyPathResult:
    agent = request.agent or folder.own_or_default(ctx, request.path)
    if found := ctx.existing(agent):  # what a launch would find first
        trees = granting.trees(ctx)
        with suppress(Busy), ctx.tree_lock.without_waiting():
            trees.check_before_launch(found.uid)
        granting.remount(ctx, trees.remount)
    return explain(ctx, agent, request.path)


def explain(ctx: Context, agent: str, path: str, session: int | None = None) -> results.WhyPathResult:
    """With `session`, that session's own grants count too."""
    found = ctx.existing(agent)
    plan = MountPlan(ctx, found, session) if found else None
    real = path if found and names.inside(path, found.home) else checks.resolve(path, "explain")
    grant = rules.nearest(plan.grants, real) if plan else None
    limits = _Why(ctx, agent, found, plan, real, grant).limits()
    source = f"the grant of {rights.show(grant.rights)} on {grant.path}" if grant else "its mode"
    reasons: dict[str, str] = {}
    fixes: dict[str, str | None] = {}
    allowed = RWX
    for name, bit in _RIGHTS.items():
        if limit := next((limit for limit in limits if not limit.allows & bit), None):
            allowed &= ~bit
            reasons[name], fixes[name] = limit.reason, ctx.shortened(limit.fix) or None
        else:
            reasons[name], fixes[name] = source if grant and grant.rights & bit else "its mode", None
    return {
        "agent": agent,
        "path": real,
        "reasons": reasons,
        "fixes": fixes,
        "grant": {"path": grant.path, "rights": rights.show(grant.rights)} if grant else None,
        "read": bool(allowed & R),
        "write": bool(allowed & W),
        "execute": bool(allowed & X),
    }


class _Why:
    def __init__(
        self,
        ctx: Context,
        name: str,
        agent: Agent | None,
        plan: MountPlan | None,
        path: str,
        grant: Grant | None,
    ) -> None:
        self.ctx = ctx
        self.name = name
        self.agent = agent
        self.plan = plan
        self.path = path
        self.grant = grant
        self.uid = agent.uid if agent else -1
        self.flag = names.agent_option(name)

    def limits(self) -> list[Limit]:
        """In the order in which to blame them."""
        path, plan, grant = self.path, self.plan, self.grant
        mount = view.serving(plan.mounts, path) if plan else None
        if self.agent and names.inside(path, self.agent.home):
            return []
        if names.inside(path, "/dev") and (found := opening.lstat(path)) and stat.S_ISCHR(found.st_mode):
            return self._device()
        if mount and names.inside(path, "/sys"):
            return [Limit(R | X, "it comes with a GPU, and is read-only"), *self._on_disk(mount.path)]
        if mount and mount.kind == view.COVER and grant:
            return self._covered(mount.path, grant)
        if mount is None or grant is None:
            if mount is None and any(names.inside(path, top) for top in self.ctx.policy.system_paths):
                return [Limit(R | X, "system folders are read-only"), *self._on_disk("/")]
            if plan and (gone := next((top for top in plan.stale if names.inside(path, top)), None)):
                return [
                    Limit(0, stale_notice(self.name, gone)[0], f"agentuser grant{self.flag} {quote(gone)} r")
                ]
            return self._by_right("no grant includes it, so a session does not have it", path)
        limits = []
        if mount.kind == view.READ_ONLY:
            limits.append(self._read_only(mount.path, grant))
        elif guards.WATCHED in self._kinds(path):
            limits.append(self._read_only(path, grant))
        return limits + self._on_disk(mount.path)

    def _device(self) -> list[Limit]:
        path, grant = self.path, self.grant
        limits = [Limit(R | W, "it is a device")]
        if devices.is_in_every_session(path):
            return limits
        has = grant.rights if grant else 0
        for bit, wanted in ((R, R), (W, R | W)):
            if has & bit:
                continue
            if obstacle := devices.obstacle(path, wanted, self.ctx.policy):
                limits.append(Limit(RWX & ~bit, obstacle[0]))
            elif grant:
                limits.append(self._granted(grant, RWX & ~bit, wanted))
            else:
                reason = "no grant includes it, so a session does not have it"
                limits.append(Limit(RWX & ~bit, reason, self._grant(path, wanted)))
        return limits

    def _grant(self, path: str, wanted: int, option: str = "") -> str:
        """A grant replaces the one before it, so the options that it had are repeated."""
        grant = self.grant if self.grant and self.grant.path == path else None
        options = [
            f"--{n.replace('_', '-')}"
            for n in ("include_private", "traverse", "inherit", "sensitive")
            if getattr(grant, n, 0)
        ]
        options += [
            f"--unprotect {quote(part)}" for part in (grant.unprotect if grant else "").split("\0") if part
        ]
        return " ".join(
            [f"agentuser grant{self.flag} {quote(path)} {rights.show(wanted)}", *options, option]
        ).strip()

    def _kinds(self, path: str) -> set[str]:
        return {guard.kind for guard in (self.plan.guards if self.plan else ()) if guard.path == path}

    def _covered(self, top: str, grant: Grant) -> list[Limit]:
        if not grant.rights:
            reason = f"{grant.path} is closed by `agentuser deny`"
            return [Limit(0, reason, f"agentuser revoke{self.flag} {quote(grant.path)}")]
        kind = min(self._kinds(top) & guards.COVERED)
        reason = f"{top} is closed: {guards.WHY_CLOSED[kind]}"
        if kind in (guards.SOCKET, guards.CROWDED):
            return [Limit(0, reason)]
        return self._by_right(reason, top, include_private=kind != guards.MOUNT)

    def _by_right(self, reason: str, path: str, include_private: bool = False) -> list[Limit]:
        """Each right gets the narrowest grant that gives it. No grant makes a plain file a program."""
        runs = os.access(path, os.X_OK, effective_ids=True)
        return [
            self._by_new_grant(bit, reason, path, include_private)
            if bit != X or runs
            else Limit(R | W, reason)
            for bit in (R, W, X)
        ]

    def _by_new_grant(self, bit: int, reason: str, path: str, include_private: bool) -> Limit:
        """A grant is suggested only if `grant` would take it."""
        try:
            granting.check(self.ctx, path, R | bit, include_private)
        except Error as refusal:
            cause = refusal.reason.removeprefix(f"cannot grant {path}: ")
            if not include_private:
                return self._by_new_grant(bit, f"{reason}, and {cause}", path, include_private=True)
            return Limit(RWX & ~bit, f"no grant can give that: {cause}")
        return Limit(RWX & ~bit, reason, self._grant(path, R | bit, "--include-private" * include_private))

    def _read_only(self, top: str, grant: Grant) -> Limit:
        if guards.LINKED in self._kinds(top):
            return Limit(R | X, "it has a hard link outside the grant")
        if grant.rights & W:
            unprotect = f"--unprotect {quote(os.path.relpath(top, grant.path))}"
            return Limit(
                R | X, f"{top} is protected: it runs as you", self._grant(grant.path, grant.rights, unprotect)
            )
        return self._granted(grant, R | X, W)

    def _granted(self, grant: Grant, allows: int, wanted: int) -> Limit:
        reason = f"the grant on {grant.path} is {rights.show(grant.rights)}"
        return Limit(allows, reason, self._grant(grant.path, grant.rights | wanted))

    def _on_disk(self, top: str) -> list[Limit]:
        """What the kernel makes of the modes and ACLs from the mount down."""
        for above in reversed([item for item in names.ancestors(self.path) if names.inside(item, top)]):
            if blocked := next((limit for limit in self._inode(above) if not limit.allows & X), None):
                return [Limit(0, f"it cannot enter {above}: {blocked.reason}", blocked.fix)]
        return self._inode(self.path)

    def _inode(self, path: str) -> list[Limit]:
        fd = opening.open_path(path)
        try:
            found, flags = os.fstat(fd), os.fstatvfs(fd).f_flag
            current = acls.read(fd, found.st_mode)
        finally:
            os.close(fd)
        is_folder, grant = stat.S_ISDIR(found.st_mode), self.grant
        has = current.user if found.st_uid == self.uid else current.allows(self.uid)
        limits = [Limit(R | X, "its filesystem is read-only")] if flags & os.ST_RDONLY else []
        limits += (
            [Limit(R | W, "its filesystem is mounted noexec")]
            if flags & os.ST_NOEXEC and not is_folder
            else []
        )
        if grant is None or found.st_uid == self.uid:
            return [*limits, Limit(has, f"its mode is {current.mode:03o}")]
        if not is_folder and not grant.rights & X and current.user & X:
            limits.append(self._granted(grant, has | R | W, X))
        for bit in (R, W, X):
            reason = f"its mode is {current.mode:03o}, and a grant gives no more than the owner has"
            fix = f"chmod u+{rights.show(bit)} {quote(path)} && agentuser sync{self.flag}"
            limits.append(Limit(has | current.user | RWX & ~bit, reason, fix))
        if found.st_uid != self.ctx.owner.uid:
            return [*limits, Limit(has, f"it is not yours, and its mode is {current.mode:03o}")]
        if found.st_nlink > 1 and not is_folder:
            return [*limits, Limit(has, "it has a hard link outside the grant, so its ACL is left alone")]
        masked = dict(current.users).get(self.uid, 0) & ~has
        reason = (
            f"a chmod has set its mask to {rights.show(current.group_bits) or 'nothing'}"
            if masked
            else "it does not have the grant's ACL entry yet"
        )
        return [*limits, Limit(has, reason, f"agentuser sync{self.flag}")]
