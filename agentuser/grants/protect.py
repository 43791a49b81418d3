"""Files that run as the owner: recognising them, and disarming those that an agent put there."""

import os
import stat

from agentuser.grants import handback, opening
from agentuser.grants.job import Job, Node, Place, Tally
from agentuser.linux import descriptors, inodes
from agentuser.model import gitconfig, guards, names, rules, tomlfile
from agentuser.model.records import Grant, Guard
from agentuser.protocol.operations import Change, ChangeInodes, GiveFile, OpenFile

SUFFIX = ".disarmed"

_INERT = (SUFFIX, ".sample")
_SAVE_TIME = 5.0  # the longest that an editor or git is taken to need between writing a file and renaming it


def is_git_folder(fd: int, name: str) -> bool:
    """By the signs that git goes by, whatever its name. The folder that a worktree shares needs no HEAD."""

    def has(entry: str) -> bool:
        return os.access(entry, os.F_OK, dir_fd=fd, effective_ids=True, follow_symlinks=False)

    return name.lower() == ".git" or (has("refs") and has("objects")) or (has("commondir") and has("HEAD"))


class Protection:
    def __init__(self, job: Job, tally: Tally) -> None:
        self.job = job
        self.tally = tally
        self.named = {guard.path for guard in job.known if guard.kind == guards.NAMED}
        guarded = [guard for guard in job.known if guard.kind == guards.PROTECTED]
        self._paths = {guard.path for guard in guarded}
        self._identities = {guard.identity for guard in guarded}
        self._global_hooks: list[str] | None = None

    def applies(self, node: Node, parent: Place) -> bool:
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

    def was_guarded(self, node: Node) -> bool:
        return inodes.identity(node.fd) in self._identities

    def planter(self, node: Node, parent: Place, writers: frozenset[int]) -> Grant | None:
        """The grant of the agent that put a protected name here, if one did."""
        maker = node.stat.st_uid
        suspects = {maker} if maker in self.job.agents else parent.writers & self.job.started.keys()
        for agent in suspects:
            grant = rules.nearest((grant for grant in self.job.former if grant.agent == agent), node.path)
            if agent == maker:
                if grant is None:  # its grant is long gone, or was somewhere else
                    return self.job.former[0]._replace(agent=agent, path=self.job.root)
                if not any(names.inside(node.path, path) for path in rules.unprotected(grant)):
                    return grant
            elif (
                grant and rules.protects(grant, node.path) and self._moved_here(node, parent, grant, writers)
            ):
                return grant
        return None

    def _moved_here(self, node: Node, parent: Place, grant: Grant, writers: frozenset[int]) -> bool:
        """An agent can also edit one of the owner's files and rename it, or a folder above it.

        Such a file is older than the last look at the tree, which found it under another name.
        """
        born, started = inodes.born(node.fd)[1] / 1e9, self.job.started[grant.agent]
        if not born or grant.state == "adding" or parent.trusted or self.was_guarded(node):
            return False
        if any(names.inside(node.path, path) for path in self.named):
            return False  # the setting that points here may be newer than the file
        if born >= started:
            return node.path not in self._paths and born < grant.scanned - _SAVE_TIME
        touched = node.stat.st_ctime >= started and grant.agent in writers
        return parent.changed >= started and (born < grant.scanned or touched)

    def disarm(self, node: Node, parent: Place, grant: Grant) -> list[str]:
        """Rename it out of harm's way unless it is harmless; the names that then need a look."""
        if node.name.endswith(_INERT):
            return []
        harmless, replacement = self._judge(node, parent, grant)
        if harmless:
            return []
        name = _free_name(node.name, parent.fd)
        os.rename(node.name, name, src_dir_fd=parent.fd, dst_dir_fd=parent.fd)
        self.tally.find(grant.agent, node.path, guards.DISARMED, f"{parent.path}/{name}")
        if replacement is None:
            return [name]
        fd = os.open(node.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent.fd)
        try:
            os.write(fd, replacement.encode())
            if node.stat.st_uid in self.job.running:  # so that it can go on using, or delete, its repository
                self.job.monitor.ask(GiveFile(node.stat.st_uid), fd)
        finally:
            os.close(fd)
        return [name, node.name]

    def _judge(self, node: Node, parent: Place, grant: Grant) -> tuple[bool, str | None]:
        """Whether it is harmless as it stands, and what can take its place if not. git needs these files."""

        def within(relative: str) -> bool:
            return handback.leads_inside(os.path.join(parent.path, relative), grant.path)

        if not node.is_file or parent.protected:
            return False, None
        of_worktree = (
            parent.is_git and node.name == "commondir" and names.parent(parent.path).endswith("/worktrees")
        )
        if (
            (of_worktree or node.name == ".git")
            and not node.stat.st_size
            and node.stat.st_uid in self.job.running
        ):
            return True, None  # git is writing it just now, and it is looked at again when that is done
        if node.name == ".git":
            text = self._read(node).removesuffix("\n")
            return text.startswith("gitdir: ") and text.isprintable() and within(text[8:]), None
        if of_worktree:
            return self._read(node) == "../..\n", None
        if parent.is_git and node.name in ("config", "config.worktree"):
            kept = gitconfig.harmless(self._read(node), within)
            return kept is None, kept
        return False, None

    def _read(self, node: Node) -> str:
        """Too large a file reads as nonsense, which is never harmless."""
        if node.stat.st_uid in self.job.agents:
            with open(self.job.monitor.open(OpenFile(), node.fd)[0], "rb") as file:
                raw: bytes | None = file.read(tomlfile.MAX_SIZE + 1)
        else:
            raw = opening.read_small(descriptors.link_to(node.fd))
        return "\0" if raw is None or len(raw) > tomlfile.MAX_SIZE else raw.decode(errors="replace")

    def follow(self, node: Node, parent: Place, agents: list[int]) -> None:
        """Protect, too, whatever one of the owner's protected symlinks or git settings points at."""
        pointed: list[str] = []
        if node.is_link:
            pointed.append(node.path)
        elif node.is_file and parent.is_git and node.name.startswith("config"):
            text = self._read(node)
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
                self.tally.guards.update(Guard(agent, real, guards.NAMED, "") for agent in agents)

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


def seal(node: Node, job: Job) -> None:
    """The last resort for an agent's file that could not be renamed: nobody reads or runs it."""
    if node.stat.st_uid in job.agents and stat.S_ISREG(node.stat.st_mode):
        job.monitor.ask(ChangeInodes([Change(mode=0)]), node.fd)


def _free_name(name: str, folder: int) -> str:
    stem = os.fsdecode(os.fsencode(name)[:200])
    candidate = stem + SUFFIX
    while os.access(candidate, os.F_OK, dir_fd=folder, effective_ids=True, follow_symlinks=False):
        candidate = f"{stem}.{os.urandom(3).hex()}{SUFFIX}"
    return candidate
