"""Files that run as the owner: recognising them, and telling whether an agent may have put one in place.

Each file of the owner's that an agent could write and rename has that agent's entry. So one without it, at
a protected path, is the owner's own work. All others are judged by their content, in `verdict.py`.
"""

import os
from functools import cached_property

from agentuser.git import gitconfig
from agentuser.linux import inodes, opening
from agentuser.model import budget, guards, names, rules, tomlfile
from agentuser.model.acl import Acl
from agentuser.model.records import Guard
from agentuser.model.rights import W
from agentuser.protect import known_versions, set_aside
from agentuser.store import versions
from agentuser.store.versions import Kept
from agentuser.tree import acls, handback
from agentuser.tree.state import DirState, Node, WalkConfig, WalkResult

INERT = (set_aside.SUFFIX, ".sample", ".gitignore")  # husky keeps one beside its hooks

_MAX_KEPT = 16 << 20  # bytes, from one walk


def has_entry(folder: int, name: str) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder, effective_ids=True, follow_symlinks=False)


def is_git_folder(fd: int, name: str) -> bool:
    """By the signs that git goes by, whatever its name. The folder that a worktree shares needs no HEAD."""
    return (
        name.lower() == ".git"
        or (has_entry(fd, "refs") and has_entry(fd, "objects"))
        or (has_entry(fd, "commondir") and has_entry(fd, "HEAD"))
    )


class Protection:
    def __init__(self, job: WalkConfig, tally: WalkResult) -> None:
        self.job = job
        self.tally = tally
        self.record = known_versions.KnownVersions(job.store, job.repositories)
        self.named = {guard.path for guard in job.known if guard.kind == guards.NAMED}
        guarded = [guard for guard in job.known if guard.kind == guards.PROTECTED]
        self._mounted_paths = {guard.path for guard in guarded}
        self._mounted = {guard.identity for guard in guarded}
        self._git_folders = {guard.path for guard in job.known if guard.kind == guards.GIT}
        self._global_hooks: list[str] | None = None
        self._room = _MAX_KEPT

    @cached_property
    def _kept_at(self) -> dict[str, str]:
        return {file.identity: file.path for file in versions.kept_files(self.job.store)}

    @cached_property
    def made(self) -> set[int]:
        return versions.made_inodes(self.job.store)

    def applies(self, node: Node, parent: DirState) -> bool:
        name, lists = node.name.lower(), self.job.lists
        if parent.protected or node.path in self.named or (parent.is_git and name in lists.git):
            return True
        if name == ".git":
            return not node.is_folder
        if node.is_link and any(names.inside(path, node.path) for path in self.named):
            return True
        if parent.vendored or not lists.may_match(name):
            return False
        return lists.protected.match(node.path) or (node.is_link and lists.leading.match(node.path))

    def is_replaceable(self, node: Node, parent: DirState) -> bool:
        """Whether a protected inode must not be a mount point, since git or `rm -r` has to remove it."""
        if parent.mounted:
            return False
        if parent.made or node.stat.st_uid in self.job.running or self.was_made(node):
            return True
        if not node.is_folder and (node.name.endswith(INERT) or self._is_a_tie(node, parent)):
            return True
        can_pass = node.is_folder or (node.is_file and node.stat.st_size <= known_versions.MAX_SIZE)
        return can_pass and self.record.is_tracked(node.path)

    def _is_a_tie(self, node: Node, parent: DirState) -> bool:
        """Of a worktree or a submodule to a git folder in the same tree. git deletes it along with those."""
        if node.name == "commondir":
            return parent.is_git and names.parent(parent.path).endswith("/worktrees")
        if node.name != ".git" or not node.is_file:
            return False
        text = os.fsdecode(set_aside.read(node, self.job.monitor, budget.MAX_STORED_PATH) or b"").strip()
        own = os.path.normpath(os.path.join(parent.path, text.removeprefix("gitdir: ")))
        if not names.inside(own, self.job.root):
            return False
        if names.parent(own).endswith("/worktrees"):
            return True
        if is_submodule := "/modules/" in own[len(self.job.root) :]:
            self.note_made(node.fd)  # before an agent can write it, and so change this answer
        return is_submodule

    def is_rewritable(self, node: Node) -> bool:
        """git writes a submodule's `.git` file in place: after its clone, and at each forced checkout.

        No event need follow such a write. But the file only names a git folder, and of those that an agent
        can write, each is either guarded or closed to every owner but root.
        """
        if node.name != ".git" or not node.is_file or node.stat.st_nlink > 1 or self.job.owner.uid == 0:
            return False
        return node.stat.st_uid in self.job.running or self.was_made(node)

    def was_made(self, node: Node) -> bool:
        """Whether an agent made this repository or file of git's. A submodule's `.git` counts as such."""
        return versions.inode_key(node.stat.st_ino) in self.made and versions.is_made(
            self.job.store, inodes.identity(node.fd)
        )

    def note_made(self, fd: int) -> None:
        """Before the inode changes hands, which is all that showed who made it."""
        if not self.job.dry_run:
            versions.add_made(self.job.store, inodes.identity(fd))
            self.made.add(versions.inode_key(os.fstat(fd).st_ino))

    def suspects(self, node: Node, parent: DirState, current: Acl) -> set[int]:
        """The agents that may have put this protected file here."""
        job, maker = self.job, node.stat.st_uid
        if node.name.endswith(INERT):
            return set()
        if maker in job.agents:
            return set() if self._is_exempt(maker, node.path) else {maker}
        entries = {uid: rights for uid, rights in current.users if uid in job.agents}
        if set_aside.is_withheld(node.stat, current):
            writers = {uid for uid, rights in entries.items() if rights & W} or {job.former[0].agent}
            return {uid for uid in writers if not self._is_exempt(uid, node.path)}
        if any(names.inside(node.path, path) for path in job.newly_named):
            return set()  # the owner has only just pointed a setting here
        return {
            agent
            for agent in job.started.keys() & (entries.keys() | parent.writers)
            if not self._is_exempt(agent, node.path) and self._may_have_moved(node, parent, current, agent)
        }

    def _is_exempt(self, agent: int, path: str) -> bool:
        mine = [grant for grant in self.job.former if grant.agent == agent]
        nearest = rules.nearest(mine, path)
        same = (grant for grant in mine if nearest and grant.path == nearest.path)
        return any(names.inside(path, exempt) for grant in same for exempt in rules.unprotected(grant))

    def _may_have_moved(self, node: Node, parent: DirState, current: Acl, agent: int) -> bool:
        """An agent can also edit one of the owner's files, and rename it or a folder above it."""
        owner, entries = self.job.owner.uid, dict(current.users)
        is_new = inodes.born(node.fd)[1] / 1e9 >= self.job.started[agent]
        if entries.get(agent, 0) & W:
            # Under a default ACL the owner's new files have the entry too, with the owner's own beside it.
            is_expected = parent.path not in self._git_folders or node.path in self._mounted_paths
            is_fresh = is_new and owner in entries and parent.found_default and not self.was_made(node)
            return not (is_fresh and is_expected)
        identity = inodes.identity(node.fd)
        if agent not in parent.writers or identity in self._mounted:
            return False
        if identity in self._kept_at:
            return self._kept_at[identity] != node.path
        takes_entries = node.is_file and node.stat.st_uid == owner and node.stat.st_nlink == 1
        if not takes_entries or acls.loses_setgid(node, self.job):
            return not is_new
        return agent in entries and not current.user & W

    def remember(self, node: Node, parent: DirState, mode: int, is_watched: bool) -> None:
        """Note one of the owner's own versions."""
        job, tally = self.job, self.tally
        if len(node.path) > budget.MAX_STORED_PATH or len(tally.versions) >= budget.MAX_GUARDS:
            return
        if node.is_link:
            target = os.readlink(b"", dir_fd=node.fd)
            tally.versions.append((node.path, known_versions.digest(target, kind=b"link")))
            return
        is_old = job.focus and not parent.deep and node.stat.st_ctime < job.focus.since - 2
        if not node.is_file or node.name.endswith(INERT) or (is_old and not is_watched):
            return
        content = set_aside.read(node, job.monitor, known_versions.MAX_SIZE)
        if content is not None and len(content) <= known_versions.MAX_SIZE:
            tally.versions.append((node.path, known_versions.digest(content)))
            if is_watched:
                self._room -= len(content)
                kept = content if self._room > 0 else None
                tally.kept.append(Kept(node.path, inodes.identity(node.fd), not parent.made, mode, kept))

    def follow(self, node: Node, parent: DirState, agents: list[int]) -> None:
        """Protect, too, whatever one of the owner's protected symlinks or git settings points at."""
        pointed: list[str] = []
        if node.is_link:
            pointed.append(node.path)
        elif node.is_file and parent.is_git and node.name.startswith("config"):
            if node.name.endswith(INERT):
                return
            text = (set_aside.read(node, self.job.monitor, tomlfile.MAX_SIZE) or b"").decode(errors="replace")
            trees = [os.path.join(parent.path, path) for path in gitconfig.values(text, "core", "worktree")]
            top = trees[-1] if trees else parent.path.removesuffix("/.git")
            hooks = gitconfig.values(text, "core", "hookspath") or self._hooks_for_all()
            includes = gitconfig.values(text, "include", "path") + gitconfig.values(text, "includeif", "path")
            pointed += [os.path.join(top, self._expand(path)) for path in hooks]
            pointed += [os.path.join(parent.path, self._expand(path)) for path in includes]
        for path in pointed:
            if (
                handback.leads_inside(path, self.job.root)
                and (real := os.path.realpath(path)) != self.job.root
            ):
                self.tally.guard(Guard(agent, real, guards.NAMED, "") for agent in agents)

    def _expand(self, path: str) -> str:
        return self.job.owner.home + path[1:] if path.startswith("~/") else path

    def _hooks_for_all(self) -> list[str]:
        if self._global_hooks is None:
            self._global_hooks = []
            for path in ("/etc/gitconfig", "~/.config/git/config", "~/.gitconfig"):
                try:
                    text = (opening.read_small(self._expand(path)) or b"").decode(errors="replace")
                except OSError:
                    continue
                self._global_hooks += gitconfig.values(text, "core", "hookspath")
        return self._global_hooks
