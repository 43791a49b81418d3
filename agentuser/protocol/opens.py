"""Between a session's supervisor and its open checker."""

from typing import NamedTuple

from agentuser.protocol.wire import AnyText, Message


class ToChecker(Message):
    pass


class CheckerStart(ToChecker, tag="CheckerStart"):
    """Comes first, with the owner's log of renames and the agent's record of opened files."""

    agent: int
    owner: int
    home: str  # the owner's, with no symlink in it
    began: float  # when the session did
    lists: list[tuple[str, AnyText]]  # the name and the text of each paths.toml


class CheckedGrant(NamedTuple):
    path: str
    rights: int  # 0 for a deny
    include_private: bool
    is_draft: bool


class OpenRules(ToChecker, tag="OpenRules"):
    """What the session has now, and what walks have found in it."""

    grants: list[CheckedGrant]
    secrets: list[AnyText]  # also those that only their place makes so
    named: list[AnyText]  # paths that the owner's git settings point at
    git_configs: list[AnyText]  # the git folders whose real configs the session is not to have
    made: dict[AnyText, str]  # the secrets that the agent made itself, with their identities


class PassOnChanges(ToChecker, tag="PassOnChanges"):
    """Comes with the descriptors of a `ChangeLog`."""


class RecordIncomplete(Message, tag="RecordIncomplete"):
    """From the checker, which can add no more to the record of opened files."""
