"""A folder's part in a walk: what its entries inherit, and its two ACLs."""

import stat

from agentuser.model import targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.records import Grant
from agentuser.model.rights import R, W, X
from agentuser.model.rules import Scope
from agentuser.protect import protection
from agentuser.tree import acls, handback
from agentuser.tree.state import DirState, Node


class Folders:
    def __init__(self, writer: acls.Acls, protection: protection.Protection, leaving: list[Grant]) -> None:
        self.job = writer.job
        self.acls = writer
        self.protection = protection
        self._wider = [grant for grant in leaving if grant.include_private or grant.private_tree]

    def place(
        self, node: Node, parent: DirState, scopes: tuple[Scope, ...], wants: Entries, current: Acl
    ) -> DirState:
        place = DirState(node.fd, node.path, node.stat)
        place.scopes, place.wants, place.depth = scopes, wants, parent.depth + 1
        place.umask = 0 if any(scope.rights for scope in scopes) else parent.umask
        for scope in scopes:
            place.umask |= scope.grant.umask if scope.rights else 0
        place.writers = targets.holders(current, self.job.agents, W)
        if node.stat.st_uid in self.job.agents:
            place.writers |= {node.stat.st_uid}
        place.distrusted = parent.distrusted
        if gone := {grant.agent for grant in self._wider if grant.path == node.path}:
            place.distrusted |= gone
        place.vendored = parent.vendored or node.name in self.job.lists.vendored
        place.found_default = place.left_default = acls.read_default(node.fd)
        return place

    def bring_in_line(
        self, node: Node, parent: DirState, place: DirState, current: Acl, baseline: Acl, taking: bool
    ) -> None:
        job, agents_own = self.job, node.stat.st_uid in self.job.agents
        place.setgid = parent.setgid if agents_own else bool(node.stat.st_mode & stat.S_ISGID)
        place.new_gid = parent.new_gid if agents_own else node.stat.st_gid if place.setgid else job.owner.gid
        place.default = (
            parent.default if agents_own else self.acls.default_baseline(node, parent, place.found_default)
        )
        if agents_own and not job.dry_run:
            place.baseline = baseline if taking else None
            # What the owner's programs can pass through, the sentry must be able to list.
            owners = current.allows(job.owner.uid) & (R | X)
            if owners == X if job.hurried else owners != R | X or not taking:
                place.planned = handback.open_to_owner(self.acls, node, current, place.wants)
            else:
                place.planned = b""
        self._recognise(node, parent, place)
        if job.hurried:
            return
        if agents_own:
            if not job.dry_run:
                self.acls.set_default(node, parent, place)
        elif self.acls.is_changeable(node):
            place.planned = self.acls.set_access(node, current, baseline, self._needed(place, baseline))
            self.acls.set_default(node, parent, place)

    def _needed(self, place: DirState, baseline: Acl) -> Entries:
        """A reader needs no entry on a folder that all may read. The grant's top has one, for all to see."""
        shown = self.acls.heirs(place) | {s.grant.agent for s in place.scopes if s.grant.path == place.path}
        return tuple(
            (agent, rights)
            for agent, rights in place.wants
            if not rights or rights & W or agent in shown or (rights | X) & baseline.user != baseline.other
        )

    def _recognise(self, node: Node, parent: DirState, place: DirState) -> None:
        """An agent can make any folder look like git's, so a default ACL needs the name too."""
        place.is_git = protection.is_git_folder(node.fd, node.name)
        place.in_git = parent.in_git or (place.is_git and node.name.endswith(".git"))
        if node.stat.st_uid not in self.job.agents:
            place.made = parent.made or self.protection.was_made(node)
        elif place.is_git or protection.has_entry(node.fd, ".git"):
            place.made = True
            if place.baseline is not None and not place.too_deep:
                self.protection.note_made(node.fd)
        else:
            place.made = parent.made
