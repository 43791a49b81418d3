"""The checks of `doctor` that need the service or the monitor. They repair nothing."""

import json
import os
import pwd
import sys
import time
from typing import Literal

from agentuser import layout
from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.errors import Error
from agentuser.grants import pending, validity
from agentuser.linux import process, subordinate
from agentuser.linux.fsuid import AsService
from agentuser.model import health, names, units
from agentuser.model.health import SETUP, Caution
from agentuser.protocol import requests, results
from agentuser.protocol.operations import CheckHost, CountUids
from agentuser.quoting import quote
from agentuser.session.open_checker import UNAVAILABLE
from agentuser.store import agents, grants

_FEW_UIDS = 200


def inspect(ctx: Context, request: requests.Inspect) -> results.InspectResult:
    def by_root(
        check: Literal["sudoers", "pam", "namespaces", "seccomp", "opens"],
        missing: str = "",
        fix: str = SETUP,
    ) -> str:
        if not (found := ctx.monitor.ask(CheckHost(check)).value):
            raise Caution(missing, fix)
        return found

    of_host: dict[str, health.Check] = {
        "sudoers": lambda: by_root(
            "sudoers", f"there is no {layout.SUDOERS}, so only root can use agentuser"
        ),
        "pam": lambda: by_root("pam", f"there is no {layout.PAM_FILE}; the first session writes it"),
        "namespaces": lambda: by_root("namespaces"),
        "nested": lambda: _nested(ctx),
        "containers": lambda: _containers(ctx),
        "seccomp": lambda: by_root("seccomp"),
        "opens": lambda: by_root("opens", *UNAVAILABLE),
        "python": lambda: _python(ctx),
        "uids": lambda: _uids(ctx),
        "state": lambda: _state(ctx),
    }
    return {
        "checks": health.run(
            {**(of_host if request.host else {}), "leftovers": lambda: _leftovers(ctx, request.host)}
        )
    }


def _containers(ctx: Context) -> str:
    """Few hosts want them, so a missing program is no warning."""
    from agentuser.session import containers

    if not (ctx.policy.allow_containers and ctx.policy.allow_nested):
        return "host policy does not allow --containers"
    missing = containers.missing_programs()
    return f"{missing.message}: {missing.hint}" if missing else "dockerd and crun are there for --containers"


def _nested(ctx: Context) -> str:
    def attempt() -> None:
        process.unshare(process.CLONE_NEWUSER)
        process.unshare(process.CLONE_NEWNS)  # Ubuntu's AppArmor allows the first, but gives no rights in it

    if not ctx.policy.allow_nested:
        return "host policy does not allow --nested"
    if code := process.attempt(attempt):
        raise Caution(
            f"users cannot make namespaces ({os.strerror(code).lower()}), so --nested will not work",
            "see sysctl user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns",
        )
    return "bubblewrap and Chromium's sandbox can work under --nested"


def _python(ctx: Context) -> str:
    """Inside a session, `agentuser ask` and signing run on the Python that we run on."""
    shown = ctx.policy.system_paths
    program = os.path.realpath(sys.executable)
    for folder in (os.path.realpath(sys.base_prefix), os.path.dirname(program), layout.INSTALL):
        if not any(names.inside(folder, top) for top in shown):
            raise Caution(
                f"sessions cannot see {folder}, so `agentuser ask` and --sign will not work in them",
                f"in {layout.CONFIG}, set system_paths = {json.dumps([*shown, folder])}",
            )
    return f"sessions can run {program}"


def _uids(ctx: Context) -> str:
    uids = ctx.monitor.ask(CountUids())
    first, last, left = uids.first, uids.last, uids.room
    fix = f"set another uid_range in {layout.CONFIG}"
    if left < _FEW_UIDS:
        raise (Caution if left else Error)(f"{first}-{last} has room for {left} more agents", fix)
    for account in pwd.getpwall():
        if first <= account.pw_uid <= last and not account.pw_dir.startswith(layout.AGENTS_DIR + "/"):
            raise Caution(f"the account {account.pw_name} is inside the agents' range {first}-{last}", fix)
    if name := subordinate.user_of(first, last):
        raise Error(f"/etc/subuid or /etc/subgid lets {name} act as ids in {first}-{last}", fix)
    return f"{first}-{last}, with room for {left:,} more agents"


def _state(ctx: Context) -> str:
    own = os.path.dirname(ctx.store.path)
    for path, uid, closed in (
        *((path, 0, 0o022) for path in (layout.STATE_DIR, layout.OWNERS_DIR)),
        *((path, 0, 0o077) for path in (layout.LEDGER, layout.AUDIT_DIR) if os.path.exists(path)),
        (own, os.getuid(), 0o077),
    ):
        with AsService():
            found = os.stat(path)
        if found.st_uid != uid or found.st_mode & closed:
            letters = "w" if closed == 0o022 else "rwx"
            fix = f"sudo chown {uid or 'root'} {path} && sudo chmod go-{letters} {path}"
            raise Error(f"{path} is open to others than {'its service' if uid else 'root'}", fix)
    room = os.statvfs(layout.STATE_DIR)
    free = units.show_size(room.f_bavail * room.f_frsize)
    if room.f_bavail * room.f_frsize < 256 << 20:
        raise Caution(f"{layout.STATE_DIR}, which holds agents' homes, has {free} free", "make room there")
    if room.f_flag & os.ST_NOEXEC:
        raise Caution(
            "agents cannot run what they install in their homes", f"mount {layout.STATE_DIR} without noexec"
        )
    return f"{layout.STATE_DIR} is root's, with {free} free"


def _leftovers(ctx: Context, of_host: bool) -> str:
    """What a crash left that recovery cannot mend. Recovery has run just before this request."""
    owned = agents.every(ctx.store)
    known = {*ctx.monitor.ask(CountUids()).users, *(agent.user for agent in owned)}
    for account in pwd.getpwall():
        if account.pw_dir.startswith(layout.AGENTS_DIR + "/") and account.pw_name not in known:
            name = quote(account.pw_name)
            raise Caution(f"the account {name} belongs to no agent", f"sudo userdel {name}")
    for name in (
        os.listdir(layout.AGENTS_DIR) if ctx.owner.uid == 0 and os.path.isdir(layout.AGENTS_DIR) else ()
    ):
        if name not in known:
            path = quote(f"{layout.AGENTS_DIR}/{name}")
            raise Caution(f"{path} belongs to no agent", f"sudo find {path} -xdev -delete")
    whose = "" if of_host else f" --owner {quote(ctx.owner.name)}"
    for item in pending.describe(ctx):
        raise Caution(item["reason"], item["hint"] + whose)
    for agent in owned:
        if agent.state == "live" and not _has_account(agent.user, agent.uid):
            raise Caution(f"the account of {agent.name} is gone", f"agentuser destroy {agent.name}{whose}")
        held = grants.in_force(ctx.store, agent.uid, time.time())
        stale = validity.stale(held)
        for path in (grant.path for grant in held if grant.id in stale):
            raise Caution(
                f"{path} was moved, deleted or replaced since it was granted to {agent.name}",
                f"agentuser revoke -a {agent.name}{whose} {quote(path)}",
            )
    for row in checkpoints.damaged(ctx):
        raise Caution(
            f"the checkpoint of session {row.session} in {row.root} is damaged", f"agentuser gc{whose}"
        )
    return "none"


def _has_account(name: str, uid: int) -> bool:
    try:
        return pwd.getpwnam(name).pw_uid == uid
    except KeyError:
        return False
