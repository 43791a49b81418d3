"""Following what is granted when the owner renames or deletes it during a session.

The agent's processes go along with a renamed folder, as they would outside. So its grants must too, or
nothing would guard what the agent writes there, or hand that back.
"""

import os
import stat
from contextlib import suppress

from agentuser.grants import validity
from agentuser.linux import descriptors, inodes, opening
from agentuser.linux.loop import Callback
from agentuser.model import names
from agentuser.model.records import Grant
from agentuser.quoting import quote
from agentuser.running.live import LiveSession
from agentuser.store import grants

_LOOK_EVERY = 0.25  # seconds


class MovedGrants:
    """Holds all that is granted, since only a descriptor can say where an inode has gone."""

    def __init__(self, session: LiveSession) -> None:
        self._session = session
        self._held: dict[str, tuple[int, str]] = {}  # for each path, a descriptor and its identity
        self._seen: dict[str, str] = {}  # the old and the new paths that `follow` last found
        self.on_move: Callback = lambda: None
        self.new_paths: list[str] = []  # of all the folders that it has followed

    def hold(self, granted: list[Grant]) -> None:
        wanted = {grant.path: grant.identity for grant in granted if grant.rights}
        for path in [path for path, (_, identity) in self._held.items() if identity != wanted.get(path)]:
            os.close(self._held.pop(path)[0])
        for path in wanted.keys() - self._held.keys():
            with suppress(OSError):
                if inodes.identity(fd := opening.open_path(path)) == wanted[path]:
                    self._held[path] = fd, wanted[path]
                else:  # a draft or a device
                    os.close(fd)
        self._session.loop.call_in(_LOOK_EVERY, self._look)

    def follow(self) -> dict[str, str] | None:
        """Store the new paths of folders that have moved. Returns each old and new path.

        None while another command has the state file locked; `on_move` is then called again.
        """
        session, followed = self._session, dict[str, str]()
        self._seen = self._moved_folders()

        def write() -> None:
            with session.ctx.store:
                followed.update(pair for pair in sorted(self._seen.items()) if self._store_move(*pair))

        if self._seen and not session.try_write(write, retry=self.on_move):
            return None
        for old in (old for old in followed if followed.keys().isdisjoint(names.ancestors(old))):
            new, option = followed[old], names.agent_option(session.agent.name)
            session.ctx.notice(
                f"{old} has moved to {new}, and its grant has followed",
                f"to end that: agentuser revoke{option} {quote(new)}",
            )
        self.new_paths += followed.values()
        return followed

    def has_news(self) -> bool:
        """Whether a folder has moved since `follow`."""
        return self._moved_folders() != self._seen

    def is_spent(self, path: str) -> bool:
        """Whether what was granted there is deleted, or was renamed within a grant that still guards it."""
        if path not in self._held:
            return False
        fd, around = self._held[path][0], [one for one in names.ancestors(path) if one in self._held]
        return not os.fstat(fd).st_nlink or any(names.inside(_path_of(fd), one) for one in around)

    def close(self) -> None:
        """Before handback, which must find a folder that was moved at the last moment."""
        self.follow()
        self.hold([])

    def _look(self) -> None:
        self._session.loop.call_in(_LOOK_EVERY, self._look)
        if self._moved_folders():
            self.on_move()

    def _moved_folders(self) -> dict[str, str]:
        """A file is not followed, since an editor renames it to make a backup."""
        found = {}
        for path, (fd, _) in self._held.items():
            if (now := _path_of(fd)) != path and stat.S_ISDIR((one := os.fstat(fd)).st_mode) and one.st_nlink:
                found[path] = now
        return found

    def _store_move(self, old: str, new: str) -> bool:
        """False if it lay or now lies in another grant, where an agent may have moved it."""
        from agentuser.store import moves  # few sessions see one

        ctx, identity = self._session.ctx, self._held[old][1]
        rows = grants.every(ctx.store)
        if opening.identity(new) != identity or validity.forbidden_by(ctx.policy, ctx.owner, new):
            return False
        if old not in (places := {row.path for row in rows if row.identity == identity}):
            return new in places  # it went with a folder above it, or another session was first
        for other in (row.path for row in rows if not names.inside(row.path, old)):
            if names.inside(old, other) or names.inside(new, other) or names.inside(other, new):
                return False
        moves.move_tree(ctx.store, old, new)
        return True


def _path_of(fd: int) -> str:
    try:
        return os.readlink(descriptors.link_to(fd))
    except OSError:  # too long to name
        return ""
