"""What a decision about one inode is made from, and what it says. All of these are plain values."""

from typing import Literal, NamedTuple

from agentuser.model import acl
from agentuser.model.acl import Acl, Entries
from agentuser.model.owner import Owner
from agentuser.model.records import Grant
from agentuser.model.rules import Scope
from agentuser.protocol.operations import InodeChange
from agentuser.tree.classify import ORDINARY, PathKind

Original = tuple[int, bytes]  # the group and the encoded baseline that a file had before an agent replaced it

# How a protected path is held: by a read-only mount; by checking its content, since git must be able to
# replace it or to write it in place; or not at all, since nothing runs a file of that name.
Treatment = Literal["mounted", "replaceable", "rewritable", "inert"]


class Parties(NamedTuple):
    """Who is involved. This stays the same for a whole walk."""

    owner: Owner
    service: int  # the service's own uid, whose ACL entry marks a withheld file
    agents: frozenset[int]  # every uid that the owner's agents ever had
    running: frozenset[int]  # those that have a session
    inheriting: frozenset[int]  # the ids of the grants whose folders get default ACLs
    have_renamed: bool = False  # whether any session that is not handed back yet has renamed anything


class Inode(NamedTuple):
    """What stat and getxattr say. An ACL is in the kernel's encoding, and empty where there is none."""

    mode: int
    uid: int
    gid: int
    access: bytes
    default: bytes = b""

    @property
    def acl(self) -> Acl:
        return acl.decode(self.access) if self.access else acl.from_mode(self.mode)


class NewFiles(NamedTuple):
    """What a file that the owner makes in a folder would get, were there no grant."""

    umask: int
    gid: int
    setgid: bool = False
    default: Acl | None = None  # the baseline of the folder's default ACL

    def acl(self, mode: int) -> Acl:
        return acl.inherit(self.default, self.umask, mode)


class Inherited(NamedTuple):
    """All that a folder passes on to its entries."""

    kind: PathKind
    new_files: NewFiles
    scopes: tuple[Scope, ...] = ()
    wants: Entries = ()  # the rights that each agent is to have on the folder itself
    default_before: Acl | None = None  # its default ACL before this walk
    default_after: Acl | None = None
    writers: frozenset[int] = frozenset()  # agents that could write here before this walk
    distrusted: frozenset[int] = frozenset()  # agents whose entries come from a wider grant that has gone
    in_agents_repository: bool = False  # inside a repository or a worktree that an agent made
    mounted: bool = False  # inside a protected folder that is read-only as a whole
    too_deep: bool = False  # past the limit on depth, and so closed


class AtPath(NamedTuple):
    """What the grants say about one very path. For most paths they say nothing."""

    path: str = ""  # given only where a rule compares it: at a grant, or with `unprotect`
    entering: tuple[Grant, ...] = ()  # the grants and denies in force that start here
    leaving: tuple[Grant, ...] = ()  # those that are being removed from here
    passing: frozenset[int] = frozenset()  # agents that pass through this folder to a --traverse grant


class History(NamedTuple):
    """What the state file remembers of one inode. Of most it remembers nothing."""

    journalled: bool = False
    baseline: Acl | None = None  # from the journal
    default: tuple[Acl | None] | None = None  # likewise; in a tuple, since "no default ACL" is a baseline too
    original: Original | None = None  # of the file that had this name
    makers: frozenset[int] = frozenset()  # agents that made it, though it has been handed back
    is_agents_repository: bool = False
    is_closed_as_renamed: bool = False


class Particulars(NamedTuple):
    """All that can set an inode apart from a neighbour with the same mode, owner and ACL."""

    kind: PathKind = ORDINARY  # `secret` is set for a settings file that holds a credential, too
    at: AtPath = AtPath()
    history: History = History()
    treatment: Treatment = "mounted"  # counts only if the kind is protected
    too_deep: bool = False
    is_lock: bool = False  # an empty file that is named as one
    is_git_lock: bool = False
    is_jj_record: bool = False
    is_new: bool = False  # made since the last walk
    was_renamed: bool = False  # by a session, or a folder above it was, since it was made
    is_busy: bool = False  # made just now, and its maker has not done with it
    must_stay: bool = False  # an agent's file that cannot be handed back while the agent runs
    shared: Entries | None = None  # for a file with several names, the rights that all of them allow


class Write(NamedTuple):
    """One change to an inode."""

    acl: Acl | None  # None removes a default ACL
    baseline: Acl | None  # what it hides
    encoded: bytes
    is_default: bool = False
    journalled: bool = False  # the journal must hear of it first
    by_root: InodeChange | None = None  # set where the owner cannot make it
    fallback: "Write | None" = None  # where the ACL does not fit, this at least takes the entries away
    seen: Acl | None = None  # of an inode of the owner's, the access ACL on which this was decided

    @property
    def hands_back(self) -> bool:
        return self.by_root is not None and self.by_root.group is not None


class Decision(NamedTuple):
    scopes: tuple[Scope, ...] = ()
    wants: Entries = ()
    guards: tuple[tuple[int, str], ...] = ()  # each agent and kind of guard that the inode needs
    baseline: Acl | None = None
    writes: tuple[Write, ...] = ()
    skipped: Literal["", "not_yours", "setgid", "busy", "private", "too_deep"] = ""
    has_acl: bool = False  # before the writes or after them
    needs_all_names: bool = False  # the writes wait until every hard link has been found inside the tree
    is_guarded: bool = False  # a protected file that is the owner's, or is about to be
    original: Original | None = None  # to remember, in case an agent replaces the file
    inherited: Inherited | None = None  # of a folder that the walk may go into
    handback: Write | None = None  # of an agent's folder, once all that it holds has been handed back
