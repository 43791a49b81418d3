"""Bringing one inode in line with the grants."""

import os
import stat

from agentuser.grants import acls, handback, protect, walker
from agentuser.grants.fast_path import Plans
from agentuser.grants.job import Job, Node, Place, Tally
from agentuser.grants.journal import Originals
from agentuser.grants.links import Links
from agentuser.linux import inodes
from agentuser.model import acl, guards, names, rules, targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import R, W, X
from agentuser.model.rules import Facts, Scope


class Applier:
    def __init__(self, job: Job, tally: Tally) -> None:
        self.job = job
        self.tally = tally
        self.acls = acls.Acls(job, tally)
        self.originals = Originals(job.store)
        self.protection = protect.Protection(job, tally)
        self.links = Links()
        self.secrets = secret_places(job.owner.home, job.lists.home_secret)
        self.grants_at: dict[str, list[Grant]] = {}
        for grant in job.grants:
            self.grants_at.setdefault(grant.path, []).append(grant)
        in_force = {grant.id for grant in job.grants}
        self.leaving = [grant for grant in job.former if grant.id not in in_force]
        self._made = {guard for guard in job.known if guard.kind == guards.MADE}

    def entry(self, node: Node, parent: Place, plans: Plans | None = None) -> Place | None:
        """A folder comes back as the place to go on in. `plans` learns what holds for files like this."""
        needed: list[tuple[int, str]] = []
        place = self._apply_rules(node, parent, plans, needed)
        # Only now, since on overlayfs an inode's first change gives it a new identity.
        self.tally.guards.update(
            Guard(agent, node.path, kind, inodes.identity(node.fd)) for agent, kind in needed
        )
        return place

    def _apply_rules(
        self, node: Node, parent: Place, plans: Plans | None, needed: list[tuple[int, str]]
    ) -> Place | None:
        """Adds to `needed` each agent and kind of guard that the inode needs."""
        job, maker = self.job, node.stat.st_uid if node.stat.st_uid in self.job.agents else None
        current = acl.from_mode(0o777) if node.is_link else acls.read(node.fd, node.stat.st_mode)
        protected = self.protection.applies(node, parent)
        if protected and not node.is_folder and self._disarmed(node, parent, current):
            return None
        taking = maker is not None and self._is_done_with(maker, node.path)
        if taking:
            baseline, gid = handback.baseline_for(self.acls, node, parent, current)
        else:
            baseline, gid = self.acls.baseline(node, current), node.stat.st_gid
        # While the agent runs, what it made stays its own to change and delete.
        scopes = self._decide(
            node, parent, current, baseline, protected and (taking or maker is None), needed
        )
        wants = self.wants(scopes, node.path)
        if node.is_special:  # its cover alone shuts an agent out
            wants = tuple(want for want in wants if want[1])
        self._remember(node, parent, scopes, protected and maker is None)
        if node.is_folder:
            place = self._place(node, parent, scopes, wants, current)
            place.protected = protected
            place.trusted = protected and (parent.trusted or self.protection.was_guarded(node))
            self._set_folder(node, parent, place, current, baseline, taking)
            return place
        if maker is not None and not job.dry_run:
            if not taking:
                if not node.is_link:
                    handback.open_to_owner(self.acls, node, current, wants)
            elif (shared := self.links.complete(node, scopes, wants, True)) is not None:
                handback.note_risks(self.acls, node, parent)
                handback.take(self.acls, node, baseline, gid, shared)
        elif not node.is_link and self.is_changeable(node):
            notable = baseline != current or bool(current.other & W)
            if (shared := self.links.complete(node, scopes, wants, notable)) is not None:
                original = self._keep_original(node, parent, baseline, wants)
                target, journalled = self.acls.plan(node, current, baseline, shared)
                self.acls.set_access(node, current, baseline, shared)
                if plans is not None and node.is_file and node.stat.st_nlink == 1:
                    ordinary = not (needed or original or journalled or self.acls.derive(current) != baseline)
                    if ordinary:
                        key = (node.stat.st_mode, gid, b"" if current.mask is None else acl.encode(current))
                        plans[key] = b"" if target == current else acl.encode(target)
        return None

    def leave(self, place: Place, _: Place | None) -> None:
        """git trusts a folder that the owner owns, so a folder is taken only after all that is in it."""
        if place.baseline is not None:
            node = Node(place.fd, place.path, "", place.stat)
            handback.take(self.acls, node, place.baseline, place.new_gid, place.wants, place.setgid)

    def wants(self, scopes: tuple[Scope, ...], path: str) -> Entries:
        rights = {scope.grant.agent: scope.rights for scope in scopes}
        for agent in self.job.traverse.get(path, ()):
            rights[agent] = rights.get(agent, 0) | X
        return tuple(sorted(rights.items()))

    def guard(self, scopes: tuple[Scope, ...], path: str, kind: str, identity: str) -> None:
        self.tally.guards.update(
            Guard(scope.grant.agent, path, kind, identity) for scope in scopes if scope.rights
        )

    def is_changeable(self, node: Node) -> bool:
        owner = self.job.owner
        if node.stat.st_uid != owner.uid:
            self.tally.skipped["not_yours"] += 1
        elif acls.loses_setgid(node, self.job):
            self.tally.skipped["setgid"] += 1
        else:
            return True
        return False

    def _is_done_with(self, agent: int, path: str) -> bool:
        if agent not in self.job.running:
            return True
        grant = rules.nearest((grant for grant in self.job.grants if grant.agent == agent), path)
        return grant is None or not grant.rights & W

    def _disarmed(self, node: Node, parent: Place, current: Acl) -> bool:
        grant = self.protection.planter(node, parent, targets.holders(current, self.job.agents, W))
        if grant is None or self.job.dry_run:
            return False
        try:
            follow_ups = self.protection.disarm(node, parent, grant)
        except OSError as error:
            if error.errno not in walker.GONE:
                protect.seal(node, self.job)
                self.tally.skipped["unwritable"] += 1
            return True
        parent.pending += follow_ups
        return bool(follow_ups)

    def _decide(
        self,
        node: Node,
        parent: Place,
        current: Acl,
        baseline: Acl,
        protected: bool,
        needed: list[tuple[int, str]],
    ) -> tuple[Scope, ...]:
        inherited = {scope.grant.agent: scope for scope in parent.scopes}
        for grant in self.grants_at.get(node.path, ()):
            if grant.agent in inherited:
                needed.append((grant.agent, guards.INNER))
            inherited[grant.agent] = rules.enter(grant)
        if not inherited:
            return ()
        secret = not node.is_link and (
            node.path in self.secrets
            or (
                not parent.vendored
                and self.job.lists.may_match(node.name)
                and self.job.lists.is_secret(node.path, node.is_folder)
            )
        )
        readers = targets.holders(current, self.job.agents, R) - parent.distrusted
        readers -= {grant.agent for grant in self.leaving if grant.path == node.path}
        makers = {node.stat.st_uid}
        if secret or node.is_special:
            identity = inodes.identity(node.fd)
            makers |= {
                agent for agent in readers if Guard(agent, node.path, guards.MADE, identity) in self._made
            }
        facts = Facts(
            not baseline.mode & 0o077, secret, protected, node.is_special, readers, frozenset(makers)
        )
        scopes = []
        for agent in sorted(inherited):
            scope, kind = rules.decide(inherited[agent], node.path, facts)
            scopes.append(scope)
            if kind:
                needed.append((agent, kind))
        return tuple(scopes)

    def _remember(self, node: Node, parent: Place, scopes: tuple[Scope, ...], owners_protected: bool) -> None:
        if (scope := self.subject(scopes)) and scope.rights and not node.is_link:
            self.tally.opened += 1
            self.tally.executables += node.is_file and not scope.reason and node.stat.st_mode >> 6 & X
        writing = tuple(scope for scope in scopes if scope.rights and scope.grant.rights & W)
        if not writing or node.is_folder:
            return
        if node.name.endswith(protect.SUFFIX):
            self.guard(writing, node.path, guards.DISARMED, "")
        elif owners_protected:
            self.protection.follow(node, parent, [scope.grant.agent for scope in writing])
        elif (
            not parent.vendored
            and self.job.lists.may_match(node.name)
            and self.job.lists.build.match(node.path)
        ):
            self.guard(writing, node.path, guards.BUILD, "")

    def subject(self, scopes: tuple[Scope, ...]) -> Scope | None:
        subject = self.job.subject
        for scope in scopes if subject else ():
            if (
                subject
                and scope.grant.agent == subject.agent
                and names.inside(scope.grant.path, subject.path)
            ):
                return scope
        return None

    def _keep_original(self, node: Node, parent: Place, baseline: Acl, wants: Entries) -> bool:
        original = None
        usual = node.stat.st_gid == parent.new_gid and targets.usual(baseline, parent.default, parent.umask)
        if node.is_file and not usual and any(rights & W for _, rights in wants):
            original = (node.stat.st_gid, acl.encode(baseline))
        if original != parent.originals.get(node.name) and not self.job.dry_run:
            self.originals.set(parent.path, node.name, original)
        return original is not None

    def _place(
        self, node: Node, parent: Place, scopes: tuple[Scope, ...], wants: Entries, current: Acl
    ) -> Place:
        place = Place(node.fd, node.path, node.stat)
        place.scopes, place.wants = scopes, wants
        place.umask = 0 if any(scope.rights for scope in scopes) else parent.umask
        for scope in scopes:
            place.umask |= scope.grant.umask if scope.rights else 0
        place.writers = targets.holders(current, self.job.agents, W)
        gone = [g for g in self.leaving if g.path == node.path and (g.include_private or g.private_tree)]
        place.distrusted = parent.distrusted | {grant.agent for grant in gone}
        place.changed = max(parent.changed, node.stat.st_ctime)
        place.vendored = parent.vendored or node.name in self.job.lists.vendored
        place.found_default = place.left_default = acls.read_default(node.fd)
        return place

    def _set_folder(
        self, node: Node, parent: Place, place: Place, current: Acl, baseline: Acl, taking: bool
    ) -> None:
        agents_own = node.stat.st_uid in self.job.agents
        place.setgid = parent.setgid if agents_own else bool(node.stat.st_mode & stat.S_ISGID)
        place.new_gid = (
            parent.new_gid if agents_own else node.stat.st_gid if place.setgid else self.job.owner.gid
        )
        place.default = (
            parent.default if agents_own else self.acls.default_baseline(node, parent, place.found_default)
        )
        if agents_own:
            if not self.job.dry_run:
                place.baseline = baseline if taking else None
                handback.open_to_owner(self.acls, node, current, place.wants)
                self.acls.set_default(node, parent, place)
        # On a setgid folder that is skipped, inherited entries must still be removable.
        elif self.is_changeable(node) or (node.stat.st_uid == self.job.owner.uid and baseline != current):
            self.acls.set_access(node, current, baseline, place.wants)
            self.acls.set_default(node, parent, place)


def secret_places(home: str, relative: list[str]) -> frozenset[str]:
    """Where the owner's keys really are."""
    present = (
        f"{home}/{path}" for path in relative if os.access(f"{home}/{path}", os.F_OK, effective_ids=True)
    )
    return frozenset(map(os.path.realpath, present))
