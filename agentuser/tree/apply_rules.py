"""Bringing one inode in line with the grants."""

import math
import os
from collections.abc import Iterable

from agentuser.linux import inodes
from agentuser.model import acl, budget, guards, names, rules, targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.lists import MAX_SEARCHED
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import R, W, X
from agentuser.model.rules import Facts, Scope
from agentuser.protect import check_content, protection, set_aside
from agentuser.protocol.operations import InodeChange
from agentuser.tree import acls, file_plans, handback
from agentuser.tree.acls import RootPlan
from agentuser.tree.file_plans import Plans
from agentuser.tree.folders import Folders
from agentuser.tree.journal import Originals
from agentuser.tree.links import Links
from agentuser.tree.state import DirState, Node, WalkConfig, WalkResult

_BUSY_TIME = 1.0  # seconds more, after which even a file that keeps changing gets its entries


class Applier:
    def __init__(self, job: WalkConfig, tally: WalkResult) -> None:
        self.job = job
        self.tally = tally
        self.acls = acls.Acls(job, tally)
        self.originals = Originals(job.store)
        self.protection = protection.Protection(job, tally)
        self.links = Links()
        self.secrets = secret_places(job.owner.home, job.lists.home_secret)
        self.grants_at: dict[str, list[Grant]] = {}
        for grant in job.grants:
            self.grants_at.setdefault(grant.path, []).append(grant)
        in_force = {grant.id for grant in job.grants}
        self.leaving = [grant for grant in job.former if grant.id not in in_force]
        self.verdicts = check_content.ContentCheck(self.protection, self.acls)
        self.folders = Folders(self.acls, self.protection, self.leaving)
        self._last_look = min((g.scanned for g in job.former if g.rights & W and g.scanned), default=math.inf)
        self._made = {guard for guard in job.known if guard.kind == guards.MADE}

    def entry(self, node: Node, parent: DirState, plans: Plans | None = None) -> DirState | None:
        """A folder comes back as the place to go on in. `plans` learns what holds for files like this."""
        needed: list[tuple[int, str]] = []
        place = None
        if node.is_folder:
            place = self._folder(node, parent, needed)
        else:
            self._file(node, parent, plans, needed)
        if needed and place:
            place.planned = None
        if needed:  # only now, since on overlayfs an inode's first change gives it a new identity
            identity = inodes.identity(node.fd)
            self.tally.guard(Guard(agent, node.path, kind, identity) for agent, kind in needed)
        return place

    def _folder(self, node: Node, parent: DirState, needed: list[tuple[int, str]]) -> DirState | None:
        """Adds to `needed` each agent and kind of guard that the inode needs."""
        job, maker = self.job, node.stat.st_uid if node.stat.st_uid in self.job.agents else None
        taking = maker is not None and not job.hurried and self._is_done_with(maker, node.path)
        too_deep = parent.depth >= budget.MAX_DEPTH or len(node.path) > budget.MAX_PATH or parent.too_deep
        if maker is not None and not taking:
            if too_deep:
                self.tally.too_deep.add(maker)
                return None
            if handback.is_private(node, parent, job.owner.uid):
                self.tally.private.add(node.path)
                return None
        current = acls.read(node.fd, node.stat.st_mode)
        if taking:
            baseline = handback.baseline_for(self.acls, node, parent, current)[0]
        else:
            baseline = self.acls.baseline(node, current)
        protected = self.protection.applies(node, parent)
        mounted = protected and not self.protection.is_replaceable(node, parent)
        if too_deep:
            scopes = tuple(Scope(scope.grant, 0, rules.TOO_DEEP) for scope in parent.scopes)
            self.tally.skipped["too_deep"] += not parent.too_deep
        else:
            scopes = self._decide(node, parent, current, baseline, Facts(protected=mounted), needed)
        self._count(node, scopes)
        place = self.folders.place(node, parent, scopes, self.wants(scopes, node.path), current)
        place.protected, place.mounted, place.too_deep, place.keeps_path = (
            protected,
            mounted,
            too_deep,
            too_deep,
        )
        self.folders.bring_in_line(node, parent, place, current, baseline, taking)
        return place

    def _file(self, node: Node, parent: DirState, plans: Plans | None, needed: list[tuple[int, str]]) -> None:
        job, maker = self.job, node.stat.st_uid if node.stat.st_uid in self.job.agents else None
        current = acl.from_mode(0o777) if node.is_link else acls.read(node.fd, node.stat.st_mode)
        protected = self.protection.applies(node, parent)
        if (protected and self._is_dealt_with(node, parent, current)) or job.hurried:
            return
        is_too_new = not protected and self._is_too_new(node)
        is_early = handback.goes_early(node) and not is_too_new and node.name != ".git"
        taking = maker is not None and (self._is_done_with(maker, node.path) or is_early)
        baseline, gid, exactly = self._baseline(node, parent, current, taking)
        # While the agent runs, what it made stays its own to change and delete.
        guarded = protected and (taking or maker is None)
        replaceable = guarded and self.protection.is_replaceable(node, parent)
        facts = Facts(
            protected=guarded and not (replaceable and node.name.endswith(protection.INERT)),
            replaceable=replaceable,
            rewritable=replaceable and self.protection.is_rewritable(node),
        )
        scopes = self._decide(node, parent, current, baseline, facts, needed)
        wants = self.wants(scopes, node.path)
        if node.is_special:  # its cover alone shuts an agent out
            wants = tuple(want for want in wants if want[1])
        self._count(node, scopes)
        # What an agent can write may have changed since it was judged.
        is_open = facts.rewritable and not taking and targets.holders(current, job.started.keys(), W)
        self._remember(node, parent, scopes, baseline if facts.protected and not is_open else None)
        if is_too_new and not taking:
            self.tally.unsettled.add(parent.path)
        elif maker is not None and not job.dry_run:
            plan = None
            if not taking:
                plan = self._lend(node, parent, current, wants)
            elif (shared := self.links.complete(node, scopes, wants, True)) is not None:
                handback.note_risks(self.acls, node, parent)
                plan = handback.take(self.acls, node, baseline, gid, shared)
            is_risk = taking and node.stat.st_mode >> 6 & X and not parent.vendored
            if plans and plan and node.is_file and node.stat.st_nlink == 1 and not (needed or is_risk):
                plans.agents[file_plans.key(node, acls.as_raw(current))] = plan
        elif not node.is_link and self.acls.is_changeable(node):
            if node.stat.st_nlink > 1 and targets.access(baseline, wants, False) != baseline:
                self.tally.exceptions = None  # it takes a whole walk to find all of its names
            notable = baseline != current or bool(current.other & W)
            if (shared := self.links.complete(node, scopes, wants, notable)) is not None:
                # An inherited ACL passes for the owner's fresh work, so a session does not keep one long.
                is_git_lock = parent.in_git and node.name.endswith(".lock")
                exactly = exactly or protected or bool(job.running and not is_git_lock)
                original = self._keep_original(node, parent, baseline, wants)
                target, journalled = self.acls.plan(node, current, baseline, shared, exactly)
                self.acls.set_access(node, current, baseline, shared, exactly)
                if plans and node.is_file and node.stat.st_nlink == 1:
                    ordinary = not (needed or original or journalled or self.acls.derive(current) != baseline)
                    if ordinary and not is_git_lock and self._narrowed(node, parent, current) is None:
                        key = (node.stat.st_mode, gid, acls.as_raw(current))
                        plans.owners[key] = b"" if target == current else acl.encode(target)

    def _lend(self, node: Node, parent: DirState, current: Acl, wants: Entries) -> RootPlan | None:
        """Nobody edits the files of installed packages, so those that the owner can read stay as they are."""
        if node.is_link or (parent.vendored and current.other & R and len(wants) == 1):
            return RootPlan()
        written = handback.open_to_owner(self.acls, node, current, wants)
        return None if written is None else RootPlan(InodeChange(access=written.hex()) if written else None)

    def _baseline(self, node: Node, parent: DirState, current: Acl, taking: bool) -> tuple[Acl, int, bool]:
        """With the file's group, and whether its ACL must be written even if it gives the same rights."""
        if taking:
            return *handback.baseline_for(self.acls, node, parent, current), True
        if set_aside.is_withheld(node.stat, current):  # it has passed, or has another name now
            mode = set_aside.intended_mode(node.stat, current)
            return acl.inherit(parent.default, parent.umask, mode), node.stat.st_gid, True
        narrowed = self._narrowed(node, parent, current)
        if narrowed and inodes.born(node.fd)[1] / 1e9 >= self._last_look:
            return narrowed, node.stat.st_gid, True
        return self.acls.baseline(node, current), node.stat.st_gid, False

    def _narrowed(self, node: Node, parent: DirState, current: Acl) -> Acl | None:
        """A program that saves through a temporary file copies the mode, mask and all, but not the ACL."""
        if not (parent.writers and node.is_file and current.mask is None):
            return None
        original = parent.originals.get(node.name)
        before = (
            acl.decode(original[1]) if original else acl.inherit(None, parent.umask, current.user * 0o111)
        )
        if not targets.is_widened(current.mode, before):
            return None
        return current._replace(group=before.group & before.group_bits)

    def _is_too_new(self, node: Node) -> bool:
        """Its maker may chmod it next, and a write of its ACL at that moment would undo that."""
        until = self.job.focus.until if self.job.focus else 0.0
        return (
            bool(until) and node.stat.st_ctime > until and inodes.born(node.fd)[1] / 1e9 > until - _BUSY_TIME
        )

    def leave(self, place: DirState, _: DirState | None) -> None:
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
        self.tally.guard(Guard(scope.grant.agent, path, kind, identity) for scope in scopes if scope.rights)

    def _is_done_with(self, agent: int, path: str) -> bool:
        if agent not in self.job.running:
            return True
        grant = rules.nearest((grant for grant in self.job.grants if grant.agent == agent), path)
        return grant is None or not grant.rights & W

    def _is_dealt_with(self, node: Node, parent: DirState, current: Acl) -> bool:
        if self.job.dry_run or not (suspects := self.protection.suspects(node, parent, current)):
            return False
        rights = {scope.grant.agent: scope.rights for scope in parent.scopes}
        rights |= {grant.agent: grant.rights for grant in self.grants_at.get(node.path, ())}
        is_live = not all(self._is_done_with(agent, node.path) for agent in suspects)
        case = check_content.Case(node, parent, current, tuple(sorted(rights.items())), suspects, is_live)
        return self.verdicts.deals_with(case)

    def _decide(
        self,
        node: Node,
        parent: DirState,
        current: Acl,
        baseline: Acl,
        facts: Facts,
        needed: list[tuple[int, str]],
    ) -> tuple[Scope, ...]:
        """`facts` say how it is protected. The others are found here."""
        inherited = {scope.grant.agent: scope for scope in parent.scopes}
        for grant in self.grants_at.get(node.path, ()):
            if grant.agent in inherited:
                needed.append((grant.agent, guards.INNER))
            inherited[grant.agent] = rules.enter(grant)
        if not inherited:
            return ()
        secret = self._is_secret(node, parent, inherited.values(), needed)
        readers = targets.holders(current, self.job.agents, R) - parent.distrusted
        readers -= {grant.agent for grant in self.leaving if grant.path == node.path}
        makers = {node.stat.st_uid}
        if secret or node.is_special:
            identity = inodes.identity(node.fd)
            makers |= {
                agent for agent in readers if Guard(agent, node.path, guards.MADE, identity) in self._made
            }
        facts = facts._replace(
            owner_only=not baseline.mode & 0o077,
            secret=secret,
            special=node.is_special,
            readers=readers,
            makers=frozenset(makers),
            is_lock=node.is_file
            and not (node.stat.st_size or facts.protected)
            and node.name.endswith("lock"),
        )
        scopes = []
        for agent in sorted(inherited):
            scope, kind = rules.decide(inherited[agent], node.path, facts)
            scopes.append(scope)
            if kind:
                needed.append((agent, kind))
        return tuple(scopes)

    def _is_secret(
        self, node: Node, parent: DirState, scopes: Iterable[Scope], needed: list[tuple[int, str]]
    ) -> bool:
        lists = self.job.lists
        if node.is_link or node.path in self.secrets:
            return not node.is_link
        if parent.vendored or not lists.may_match(node.name):
            return False
        if lists.is_secret(node.path, node.is_folder):
            return True
        if not (node.is_file and lists.may_hold_token(node.path)):
            return False
        needed += [(scope.grant.agent, guards.SEARCHED) for scope in scopes if scope.rights]
        return lists.holds_token(node.path, set_aside.read(node, self.job.monitor, MAX_SEARCHED) or b"")

    def _count(self, node: Node, scopes: tuple[Scope, ...]) -> None:
        if (scope := self.subject(scopes)) and scope.rights and not node.is_link:
            self.tally.opened += 1
            self.tally.executables += node.is_file and not scope.reason and node.stat.st_mode >> 6 & X

    def _remember(
        self, node: Node, parent: DirState, scopes: tuple[Scope, ...], protected: Acl | None
    ) -> None:
        """`protected` is the baseline of a protected file that is the owner's."""
        writing = tuple(scope for scope in scopes if scope.rights and scope.grant.rights & W)
        if protected and any(scope.grant.rights & W for scope in scopes):
            is_watched = any(scope.reason == guards.WATCHED for scope in scopes)
            self.protection.remember(node, parent, protected.mode, is_watched)
        if not writing:
            return
        if node.name.endswith(set_aside.SUFFIX):
            self.guard(writing, node.path, guards.DISARMED, "")
        elif protected:
            self.protection.follow(node, parent, [scope.grant.agent for scope in writing])
        elif (
            not parent.vendored
            and self.job.lists.may_match(node.name)
            and len(node.path) <= budget.MAX_STORED_PATH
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

    def _keep_original(self, node: Node, parent: DirState, baseline: Acl, wants: Entries) -> bool:
        original = None
        usual = node.stat.st_gid == parent.new_gid and targets.usual(baseline, parent.default, parent.umask)
        usual = usual or len(node.path) > budget.MAX_STORED_PATH
        if node.is_file and not usual and any(rights & W for _, rights in wants):
            original = (node.stat.st_gid, acl.encode(baseline))
        if original != parent.originals.get(node.name) and not self.job.dry_run:
            self.originals.set(parent.path, node.name, original)
        return original is not None


def secret_places(home: str, relative: list[str]) -> frozenset[str]:
    """Where the owner's keys really are."""
    present = (
        f"{home}/{path}" for path in relative if os.access(f"{home}/{path}", os.F_OK, effective_ids=True)
    )
    return frozenset(map(os.path.realpath, present))
