"""Taking an agent's git settings into the owner's config: branch tracking at once, the rest by `accept`.

The rest needs the owner's approval: with a changed `pushurl`, the owner's next push would run another
repository's hook.
"""

import os
import time
from collections.abc import Sequence

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.git import config_format, setting_rules
from agentuser.git.config_format import Settings
from agentuser.linux import descriptors, files, inodes, opening
from agentuser.model import acl, names
from agentuser.quoting import quote
from agentuser.running import control
from agentuser.store import git_changes, grants
from agentuser.store.git_changes import ConfigChange

MAX_CONFIG = 1 << 20


def waiting(ctx: Context, agent: str | None = None) -> list[ConfigChange]:
    """The changes that wait for the owner's approval, by an agent of that name or by any."""
    return [
        change
        for config in _configs(ctx)
        for change in current(ctx, config, parsed(config))
        if agent in (None, change.agent_name)
    ]


def describe(change: ConfigChange) -> str:
    """The change in one line. It holds text that the agent chose."""
    if not change.new:
        return f"remove {change.name}"
    return f"{change.name} = {', '.join(map(str, change.new))}"


def apply(ctx: Context, changes: Sequence[ConfigChange]) -> None:
    """Each config is written as a whole or not at all. A running session mounts its copy again."""
    for config in dict.fromkeys(change.config for change in changes):
        mine = [change for change in changes if change.config == config]
        try:
            _write(config, mine)
        except FileExistsError:
            hint = f"if no git is running, remove {quote(config + '.lock')}"
            raise Error(f"{config} is locked; nothing was changed", hint) from None
        except OSError as error:
            raise Error(f"cannot change {config}: {error.strerror}; nothing was changed") from None
        git_changes.delete(ctx.store, mine)


def discard(ctx: Context, changes: Sequence[ConfigChange]) -> None:
    """Drop changes. They go from the agent's copy too, at its next session."""
    git_changes.delete(ctx.store, changes)


def carry_back(ctx: Context) -> None:
    """Save which branch tracks which, in each repository that no session is using.

    Replacing the config of one that is in use would drop the mount that hides it from the session.
    """
    if not (configs := _configs(ctx)):
        return
    busy = {session.agent for session in control.running(ctx)}
    held = [grant.path for uid in busy for grant in grants.in_force(ctx.store, uid, time.time())]
    for config in (config for config in configs if not any(names.inside(config, path) for path in held)):
        real = parsed(config)
        changes = current(ctx, config, real)
        for agent in {change.agent for change in changes}:
            own = [change for change in changes if change.agent == agent]
            free = setting_rules.needs_no_approval(real, {change.name: change.new for change in own})
            try:
                apply(ctx, [change for change in own if change.name in free])
            except Error as error:
                ctx.notice(f"which branch tracks which is not saved yet: {error.message}", error.hint)


def current(ctx: Context, config: str, real: Settings) -> list[ConfigChange]:
    """One config's waiting changes. Any whose setting the owner has changed since, or whose repository is
    gone, is dropped.
    """
    changes = git_changes.every(ctx.store, config)
    identity = opening.identity(names.parent(config)) if changes else ""
    valid = [one for one in changes if one.identity == identity and real.get(one.name, []) == one.old]
    git_changes.delete(ctx.store, (change for change in changes if change not in valid))
    return valid


def parsed(config: str) -> Settings:
    """The owner's file as an agent may see it; nothing if it is not a plain file of the owner's."""
    return setting_rules.for_agent(
        config_format.parse(os.fsdecode(opening.read_plain(config, MAX_CONFIG) or b""))
    )


def _configs(ctx: Context) -> list[str]:
    return list(dict.fromkeys(change.config for change in git_changes.every(ctx.store)))


def _write(config: str, changes: list[ConfigChange]) -> None:
    """Replace the config under git's own lock. The new file gets the old one's ACL, not the default."""
    name = os.path.basename(config)
    with open(files.open_exact(config, os.O_RDONLY | os.O_NONBLOCK), "rb") as old:
        found = os.fstat(old.fileno())
        has_acl = acl.ACCESS in os.listxattr(old.fileno())
        entries = (
            os.getxattr(old.fileno(), acl.ACCESS) if has_acl else acl.encode(acl.from_mode(found.st_mode))
        )
    folder = files.open_exact(names.parent(config))
    try:
        with open(
            os.open(f"{name}.lock", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb"
        ) as new:
            try:
                raw = opening.read_plain(config, MAX_CONFIG)
                if raw is None or any(change.identity != inodes.identity(folder) for change in changes):
                    raise Error(f"{config} has been replaced; nothing was changed")
                wanted = {change.name: change.new for change in changes}
                new.write(os.fsencode(config_format.edit(os.fsdecode(raw), wanted)))
                new.flush()
                os.fsync(new.fileno())
                if found.st_gid in (os.getegid(), *os.getgroups()):
                    descriptors.chown(new.fileno(), -1, found.st_gid)
                os.setxattr(new.fileno(), acl.ACCESS, entries)
                os.rename(f"{name}.lock", name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(f"{name}.lock", dir_fd=folder)
                raise
    finally:
        os.close(folder)
