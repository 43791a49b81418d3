"""Disarmed files: listing them, putting one in place, and finishing those that a full disk has held up."""

import os
from contextlib import ExitStack
from typing import NamedTuple

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.git import config_format, repository
from agentuser.linux import descriptors, inodes, opening, walker
from agentuser.model import acl, guards, names
from agentuser.protect import known_versions, set_aside
from agentuser.store import reviews, versions
from agentuser.store.versions import PendingDisarm
from agentuser.tree import acls
from agentuser.tree.acls import Node


class Disarmed(NamedTuple):
    path: str  # where the agent put it
    kept: str  # where it is now


def listed(ctx: Context, agent: str | None) -> list[Disarmed]:
    """Of the agent's latest session, or of the owner's latest of all. Only those that are still there."""
    review = reviews.latest(ctx.store, agent)
    found = reviews.findings(ctx.store, review.agent) if review else []
    return [
        Disarmed(path, kept) for path, kind, kept in found if kind == guards.DISARMED and opening.lstat(kept)
    ]


def restore(ctx: Context, item: Disarmed) -> None:
    """Put a disarmed file in place of whatever is there. From now on it counts as the owner's version."""
    try:
        with ExitStack() as opened:
            folder, node = _open(opened, item.kept)
            if node.stat.st_uid != ctx.owner.uid:
                raise Error(f"{item.kept} is still the agent's", "try again when its session has ended")
            if node.is_link:
                digest = known_versions.digest(os.readlink(b"", dir_fd=node.fd), kind=b"link")
            else:
                digest = known_versions.digest(
                    (node.is_file and acls.content(node, ctx.monitor, known_versions.MAX_SIZE)) or b""
                )
            versions.add_from_disk(ctx.store, [(item.path, digest)])
            os.rename(node.name, item.path.rpartition("/")[2], src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        raise Error(f"cannot put {item.kept} in place: {error.strerror}", "move it yourself") from None


def finish_stuck(ctx: Context) -> None:
    """Disarm the files that a full disk has held up. Each stays withheld until there is room."""
    with set_aside.lock(ctx):
        for row in versions.stuck(ctx.store):
            try:
                _finish(ctx, row)
            except OSError as error:
                if error.errno not in walker.GONE:
                    ctx.notice_once(*row.explained)
                    continue
            versions.forget_stuck(ctx.store, row.path)


def _finish(ctx: Context, row: PendingDisarm) -> None:
    with ExitStack() as opened:
        folder, node = _open(opened, row.path)
        if inodes.identity(node.fd) != row.identity:
            return
        replacement = None
        if kept := versions.kept_content(ctx.store, row.path):
            replacement = set_aside.NewFile(kept[0], acl.from_mode(kept[1]))
        elif node.name in repository.CONFIGS and repository.is_git_folder(
            names.parent(row.path).split("/")[-1], repository.entries_of(folder)
        ):
            raw = acls.content(node, ctx.monitor, known_versions.MAX_SIZE) or b""
            text = config_format.harmless(raw.decode(errors="replace") + "\n\0", lambda _: False) or ""
            replacement = set_aside.NewFile(text.encode(), acl.inherit(None, ctx.owner.umask, 0o666))
        mode = 0o600
        if node.is_file:
            mode = set_aside.intended_mode(node.stat, current := acls.read(node.fd, node.stat.st_mode))
            set_aside.withhold(node, current, (), ctx.owner, ctx.monitor)
        name = set_aside.disarm(node, folder, replacement)
        if node.is_file:
            plain = acl.inherit(None, ctx.owner.umask, mode)
            os.setxattr(descriptors.link_to(node.fd), acl.ACCESS, acl.encode(plain))
        reviews.add(ctx.store, [(row.agent, row.path, guards.DISARMED, f"{names.parent(row.path)}/{name}")])


def _open(opened: ExitStack, path: str) -> tuple[int, Node]:
    """A descriptor of the path's folder, and the inode at the path."""
    opened.callback(os.close, folder := opening.open_path(names.parent(path)))
    name = path.rpartition("/")[2]
    opened.callback(os.close, fd := os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
    return folder, Node(fd, path, name, os.fstat(fd))
