"""To a session's recorder: from its supervisor, or through that from another of the owner's services."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from agentuser.protocol.session import SessionOrder
from agentuser.protocol.wire import AnyText, Message


class RecorderOrder(SessionOrder):
    """The supervisor passes it on with the connection on which it came, and the recorder answers there."""


class SaveVersions(RecorderOrder, tag="SaveVersions"):
    """Store the files that have changed now, without waiting for quiet."""


class NoteAuthors(RecorderOrder, tag="NoteAuthors"):
    """Write down who has changed what so far. The asker has just taken a snapshot, which has the contents."""


class SessionOver(RecorderOrder, tag="SessionOver"):
    """Its processes are gone, the open checker among them, and handback is about to begin."""

    is_settled: bool  # the checker had passed on the last change that any of them made


class AddCheckpoint(RecorderOrder, tag="AddCheckpoint"):
    """The agent is about to be granted this path, with w."""

    path: str
    include_private: bool
    private_tree: bool


class Seal(NamedTuple):
    """How much of a checkpoint's journal leads up to a snapshot, and what its authors are known by."""

    records: int
    known_by: Literal["events", "ownership"]


class Recorded(Message, tag="Recorded"):
    seals: Mapping[str, Seal]  # by the root of each checkpoint whose journal is whole
    notices: Sequence[tuple[AnyText, AnyText]] = ()
