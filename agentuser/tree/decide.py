"""What is to be done with one inode. These functions are pure: `inspect.py` reads, and `executor.py` writes.

An inode's ACL is a function of its baseline, which is the ACL that it would have without any agent, and of
the grants in force. So a grant, a revoke, `sync`, handback and the watcher all ask the same question here.
"""

import stat

from agentuser.model import acl, guards, rules, targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.rights import RWX, R, W, X
from agentuser.model.rules import Facts, Scope
from agentuser.protocol.operations import InodeChange
from agentuser.tree.facts import Decision, Inherited, Inode, NewFiles, Particulars, Parties, Write

_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX


def file(parties: Parties, parent: Inherited, inode: Inode, known: Particulars) -> Decision:
    """For anything but a folder."""
    is_link, is_regular = stat.S_ISLNK(inode.mode), stat.S_ISREG(inode.mode)
    is_agents, current = inode.uid in parties.agents, inode.acl
    is_busy = known.is_busy and not known.kind.protected
    # An ACL would show an agent's 0600 file as 0660, and ssh refuses such a key of its caller's.
    goes_early = is_regular and not (inode.mode & 0o077 or is_busy or known.must_stay)
    is_done = is_agents and is_done_with(parties, parent, known, inode.uid)
    taking = is_done or (is_agents and goes_early)
    if taking:
        baseline, gid = _handed_back(parties, parent, inode, known)
    elif restored := _restored_baseline(parties, parent, inode, known):
        baseline = restored
    else:
        baseline = _baseline(parties, current, known)

    # While the agent runs, what it made stays its own to change and delete.
    is_guarded = known.kind.protected and known.treatment != "inert" and (taking or not is_agents)
    facts = Facts(
        protected=is_guarded,
        special=not (is_link or is_regular),
        replaceable=known.treatment != "mounted",
        rewritable=known.treatment == "rewritable",
        is_lock=known.is_lock and not is_guarded,
    )
    scopes, needed = _scopes(parties, parent, inode, known, baseline, facts)
    wants = _wants(scopes, known)
    if facts.special:  # its cover alone shuts an agent out
        wants = tuple(want for want in wants if want[1])
    decision = Decision(scopes, wants, needed, baseline, is_guarded=is_guarded, has_acl=is_agents)
    shared = wants if known.shared is None else known.shared

    if taking:
        handback = _take(parties, inode, known, baseline, gid, shared)
        writes: tuple[Write, ...] = (handback if is_done else _unless_chmod(handback, inode),)
        return decision._replace(writes=writes, needs_all_names=True)
    if is_busy:
        return decision._replace(skipped="busy")
    if is_link:
        return decision
    if is_agents:
        # Nobody edits the files of installed packages, so those that the owner can read stay as they are.
        is_left = parent.kind.dependency and current.other & R and len(wants) == 1
        return decision._replace(writes=() if is_left else lend(parties, inode, wants))
    if inode.uid != parties.owner.uid:
        return decision._replace(skipped="not_yours")
    if loses_setgid(parties, inode):
        return decision._replace(skipped="setgid")
    # An inherited ACL passes for the owner's fresh work, so a session does not keep one for long.
    exactly = bool(restored or known.kind.protected or (parties.running and not known.is_git_lock))
    writes = _set_access(parties, inode, known, baseline, shared, exactly)
    new_files = parent.new_files
    is_usual = inode.gid == new_files.gid and targets.usual(baseline, new_files.default, new_files.umask)
    is_replaceable = is_regular and any(rights & W for _, rights in wants)
    return decision._replace(
        writes=writes,
        has_acl=bool(inode.access or writes),
        needs_all_names=True,
        original=(inode.gid, acl.encode(baseline)) if is_replaceable and not is_usual else None,
    )


def folder(parties: Parties, parent: Inherited, inode: Inode, known: Particulars) -> Decision:
    is_agents, current, owner = inode.uid in parties.agents, inode.acl, parties.owner.uid
    taking = is_agents and is_done_with(parties, parent, known, inode.uid)
    if is_agents and not taking:
        if known.too_deep:
            return Decision(skipped="too_deep")
        # postgres and gpg refuse a folder with an ACL, so an owner-only one stays as it is until handback.
        # But no mode keeps root's programs out, and under umask 077 this mode says nothing.
        if not inode.mode & 0o077 and owner != 0 and parent.new_files.umask & 0o077 != 0o077:
            return Decision(skipped="private")
    baseline = (
        _handed_back(parties, parent, inode, known)[0] if taking else _baseline(parties, current, known)
    )
    mounted = known.kind.protected and known.treatment == "mounted"
    scopes, needed = _scopes(parties, parent, inode, known, baseline, Facts(protected=mounted))
    if known.too_deep:
        scopes, needed = tuple(Scope(scope.grant, 0, rules.TOO_DEEP) for scope in parent.scopes), ()
    wants, default = _wants(scopes, known), acl.decode(inode.default) if inode.default else None
    gone = {grant.agent for grant in known.at.leaving if grant.include_private or grant.private_tree}
    inherited = Inherited(
        kind=known.kind,
        new_files=_new_files(parties, parent, inode, known, scopes, default),
        scopes=scopes,
        wants=wants,
        default_before=default,
        default_after=default,
        writers=targets.holders(current, parties.agents, W) | ({inode.uid} & parties.agents),
        distrusted=parent.distrusted | gone,
        in_agents_repository=parent.in_agents_repository or known.history.is_agents_repository,
        mounted=mounted,
        too_deep=known.too_deep,
    )
    decision = Decision(scopes, wants, needed, baseline, inherited=inherited)
    if not is_agents and inode.uid != owner:
        return decision._replace(skipped="not_yours")

    heirs = {s.grant.agent for s in scopes if known.kind.in_git or s.grant.id in parties.inheriting}
    if not is_agents:
        # A reader needs no entry on a folder that all may read. A grant's top has one, for all to see.
        shown = heirs | {grant.agent for grant in known.at.entering}
        entries = tuple(
            (agent, rights)
            for agent, rights in wants
            if not rights or rights & W or agent in shown or (rights | X) & baseline.user != baseline.other
        )
        writes = _set_access(parties, inode, known, baseline, entries)
    elif taking and current.allows(owner) & (R | X) == R | X:
        writes = ()
    else:
        writes = lend(parties, inode, wants)
    new_files = inherited.new_files
    target = targets.default(
        new_files.default, tuple(want for want in wants if want[0] in heirs), owner, new_files.umask
    )
    if target != default:
        writes += (_set_default(parties, parent, inode, known, new_files.default, target),)
    return decision._replace(
        writes=writes,
        has_acl=bool(inode.access or inode.default or writes),
        inherited=inherited._replace(default_after=target),
        handback=_take(parties, inode, known, baseline, new_files.gid, wants, new_files.setgid)
        if taking
        else None,
    )


def entered(parent: Inherited, known: Particulars) -> dict[int, Scope]:
    """Each agent's standing at a path before any rule about the inode there."""
    scopes = {scope.grant.agent: scope for scope in parent.scopes}
    return scopes | {grant.agent: rules.enter(grant) for grant in known.at.entering}


def is_done_with(parties: Parties, parent: Inherited, known: Particulars, agent: int) -> bool:
    """Whether the agent can write here no more, so that its files are handed back."""
    scope = entered(parent, known).get(agent)
    return agent not in parties.running or scope is None or not scope.grant.rights & W


def loses_setgid(parties: Parties, inode: Inode) -> bool:
    """Whether the owner's own write of an ACL would clear the bit."""
    return bool(inode.mode & stat.S_ISGID) and inode.gid not in parties.owner.groups


def derive(parties: Parties, current: Acl) -> Acl:
    """The baseline, as far as the ACL itself shows it."""
    return acl.strip(current, parties.agents, parties.owner.uid)


def without_agents(parties: Parties, inode: Inode, known: Particulars) -> tuple[Write, ...]:
    """Take every agent's entry off a file of the owner's."""
    return _set_access(parties, inode, known, _baseline(parties, inode.acl, known), ())


def _set_access(
    parties: Parties, inode: Inode, known: Particulars, baseline: Acl, wants: Entries, exactly: bool = False
) -> tuple[Write, ...]:
    """For an inode of the owner's. Unless `exactly`, an ACL that gives the same rights is left alone."""
    current, target = inode.acl, _access(inode, known, baseline, wants)
    if target == current or (not exactly and targets.fits(current, target, wants, parties.agents)):
        return ()
    journalled = known.history.journalled or derive(parties, target) != baseline
    return (_write(target, baseline, loses_setgid(parties, inode), journalled)._replace(seen=current),)


def after_chmod(write: Write, mode: int) -> Write:
    """An ACL sets the mode too, so a write must carry any chmod that has come since it was decided."""
    seen, now = write.seen, acl.from_mode(mode)
    if not (seen and write.acl and write.baseline) or seen.mode == now.mode:
        return write
    target, baseline = (acl.carry_chmod(one, seen, now) for one in (write.acl, write.baseline))
    if seen.user == now.user:  # a withheld file's mode is not the one that it is to get
        target, baseline = target._replace(user=write.acl.user), baseline._replace(user=write.baseline.user)
    return _write(target, baseline, bool(write.by_root))


def lend(parties: Parties, inode: Inode, wants: Entries) -> tuple[Write, ...]:
    """Open an agent's inode to the owner. It stays the agent's, since only an inode's owner can chmod it."""
    is_folder, current, owner = stat.S_ISDIR(inode.mode), inode.acl, parties.owner.uid
    baseline = derive(parties, current)
    entries = targets.entries(baseline, wants, is_folder)
    entries[owner] = RWX if is_folder else baseline.user | R
    entries[inode.uid] = entries[owner]  # has no effect, but marks the owner's entry as ours
    is_sticky = is_folder and inode.mode & stat.S_ISVTX  # which would keep the owner from its entries
    if not is_sticky and all(current.allows(u) == rights for u, rights in entries.items() if u != inode.uid):
        return ()
    mode = inode.mode & (stat.S_ISGID | 0o777) if is_sticky else None
    write = _write(acl.add(baseline, entries), Acl(baseline.user, 0, baseline.other), True, mode=mode)
    return (_unless_chmod(write, inode),)


def _unless_chmod(write: Write, inode: Inode) -> Write:
    """A running agent's chmod may come at any moment, and must not be undone. It brings another walk."""
    assert write.by_root
    change, seen = write.by_root, inode.mode & ~0o777 | inode.acl.mode
    return write._replace(by_root=InodeChange(change.mode, change.group, change.access, if_mode=seen))


def _take(
    parties: Parties,
    inode: Inode,
    known: Particulars,
    baseline: Acl,
    gid: int,
    wants: Entries,
    setgid: bool = False,
) -> Write:
    """Make an agent's inode the owner's."""
    owner = parties.owner
    if gid not in (owner.gid, *owner.groups):  # kept only if the kernel gave it that, in a setgid folder
        setgid = setgid and gid == inode.gid and bool(inode.mode & stat.S_ISGID)
        gid = gid if gid == inode.gid else owner.gid
    if stat.S_ISLNK(inode.mode):
        only_owner = Write(None, None, b"", by_root=InodeChange(group=gid))
        return only_owner._replace(fallback=only_owner)
    target = _access(inode, known, baseline, wants)
    # An ACL sets all of the mode but the special bits.
    mode = baseline.mode | stat.S_ISGID * setgid if setgid or inode.mode & _SPECIAL_BITS else None
    write = _write(target, baseline, True, derive(parties, target) != baseline, mode=mode, group=gid)
    return write._replace(fallback=write.fallback or write._replace(journalled=False))


def _access(inode: Inode, known: Particulars, baseline: Acl, wants: Entries) -> Acl:
    # On a protected file that its owner cannot write, an entry would pass for an agent's doing.
    movable = known.kind.protected and known.treatment != "mounted" and bool(baseline.user & W)
    return targets.access(baseline, wants, stat.S_ISDIR(inode.mode), movable)


def _set_default(
    parties: Parties,
    parent: Inherited,
    inode: Inode,
    known: Particulars,
    baseline: Acl | None,
    target: Acl | None,
) -> Write:
    is_derivable = targets.strip_default(target, parties.agents, parties.owner.uid) == baseline
    # With its parent's default ACL, the folder would pass for one that was made during the grant.
    is_misleading = parent.new_files.default not in (None, baseline) and target == parent.default_after
    by_root = inode.uid != parties.owner.uid or loses_setgid(parties, inode)
    journalled = known.history.journalled or is_misleading or not is_derivable
    return _write(target, baseline, by_root, journalled, is_default=True)


def _write(
    target: Acl | None,
    baseline: Acl | None,
    by_root: bool,
    journalled: bool = False,
    *,
    is_default: bool = False,
    mode: int | None = None,
    group: int | None = None,
) -> Write:
    def to(value: Acl | None) -> Write:
        encoded = acl.encode(value) if value else b""
        change = InodeChange(default=encoded.hex()) if is_default else InodeChange(mode, group, encoded.hex())
        return Write(value, baseline, encoded, is_default, by_root=change if by_root else None)

    return to(target)._replace(journalled=journalled, fallback=None if baseline == target else to(baseline))


def _baseline(parties: Parties, current: Acl, known: Particulars) -> Acl:
    derived = derive(parties, current)
    return derived if derived == current else known.history.baseline or derived


def _restored_baseline(parties: Parties, parent: Inherited, inode: Inode, known: Particulars) -> Acl | None:
    """For a file whose present mode is not what its owner meant."""
    current, new_files, original = inode.acl, parent.new_files, known.history.original
    if targets.is_withheld(current, inode.uid, parties.owner.uid, parties.service):
        return new_files.acl(targets.withheld_mode(current, inode.uid))  # it has passed, or has a new name
    # A program that saves through a temporary file copies the mode, with the mask in it, but not the ACL.
    if not (known.is_new and parent.writers and stat.S_ISREG(inode.mode) and current.mask is None):
        return None
    before = acl.decode(original[1]) if original else acl.inherit(None, new_files.umask, current.user * 0o111)
    is_widened = targets.is_widened(current.mode, before)
    return current._replace(group=before.group & before.group_bits) if is_widened else None


def _handed_back(parties: Parties, parent: Inherited, inode: Inode, known: Particulars) -> tuple[Acl, int]:
    """The permissions and group that the owner would have given an agent's inode, or its forerunner had."""
    new_files, original = parent.new_files, known.history.original if stat.S_ISREG(inode.mode) else None
    gid = original[0] if original and original[0] in parties.owner.groups else new_files.gid
    replaced, made = acl.decode(original[1]) if original else None, derive(parties, inode.acl)
    baseline = targets.handed_back(
        made, replaced, new_files.default, new_files.umask, stat.S_ISDIR(inode.mode)
    )
    return baseline, gid


def _new_files(
    parties: Parties,
    parent: Inherited,
    inode: Inode,
    known: Particulars,
    scopes: tuple[Scope, ...],
    default: Acl | None,
) -> NewFiles:
    umasks = [scope.grant.umask for scope in scopes if scope.rights]
    umask = 0 if umasks else parent.new_files.umask
    for one in umasks:
        umask |= one
    if inode.uid in parties.agents:
        return parent.new_files._replace(umask=umask)
    if default is None or derive(parties, default) == default:
        baseline = default
    elif known.history.default:
        baseline = known.history.default[0]
    elif parent.new_files.default and default == parent.default_before:
        baseline = parent.new_files.default  # the folder was made during the grant
    else:
        baseline = targets.strip_default(default, parties.agents, parties.owner.uid)
    setgid = bool(inode.mode & stat.S_ISGID)
    return NewFiles(umask, inode.gid if setgid else parties.owner.gid, setgid, baseline)


def _scopes(
    parties: Parties, parent: Inherited, inode: Inode, known: Particulars, baseline: Acl, facts: Facts
) -> tuple[tuple[Scope, ...], tuple[tuple[int, str], ...]]:
    """Each agent's standing at the inode, and the guards that it needs. `facts` say how it is protected."""
    before, outer = entered(parent, known), {scope.grant.agent for scope in parent.scopes}
    needed = [(grant.agent, guards.INNER) for grant in known.at.entering if grant.agent in outer]
    if known.kind.settings:
        needed += [(agent, guards.SEARCHED) for agent, scope in before.items() if scope.rights]
    readers = targets.holders(inode.acl, parties.agents, R) - parent.distrusted
    readers -= {grant.agent for grant in known.at.leaving}
    # In a folder that an agent can write, each inode of the owner's gets an entry once a walk has seen it.
    is_unchecked = inode.uid == parties.owner.uid and bool(parent.writers) and not readers & parent.writers
    facts = facts._replace(
        owner_only=not (baseline.mode & 0o077 or known.is_jj_record),
        secret=known.kind.secret,
        renamed=known.history.is_closed_as_renamed or (known.was_renamed and is_unchecked),
        readers=readers,
        makers=known.history.makers & readers | {inode.uid},
    )
    scopes = []
    for agent in sorted(before):
        scope, kind = rules.decide(before[agent], known.at.path, facts)
        scopes.append(scope)
        if kind:
            needed.append((agent, kind))
        if kind and known.kind.dotenv:
            needed.append((agent, guards.DOTENV))
    return tuple(scopes), tuple(needed)


def _wants(scopes: tuple[Scope, ...], known: Particulars) -> Entries:
    rights = {scope.grant.agent: scope.rights for scope in scopes}
    for agent in known.at.passing:
        rights[agent] = rights.get(agent, 0) | X
    return tuple(sorted(rights.items()))
