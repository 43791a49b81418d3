"""Between an agent and its session's ask server, and what `approve` gives the owner."""

from typing import Literal, TypedDict

from agentuser.protocol.results import Changed, Noted
from agentuser.protocol.wire import AnyText, Message

# The server's socket among the session's files, and the variable that holds its path.
SOCKET_NAME, SOCKET_VARIABLE = "ask", "AGENTUSER_ASK"
MAX_MESSAGE = 1 << 20


class AskRequest(Message):
    """From the agent. One to a connection, and a `AskReply` comes back."""


class WantsHost(AskRequest, tag="WantsHost"):
    host: str
    reason: str


class WantsPath(AskRequest, tag="WantsPath"):
    path: str
    rights: str
    reason: str


class WantsSignature(AskRequest, tag="WantsSignature"):
    commit: AnyText


class AskReply(Message, tag="AskReply"):
    yes: bool
    text: AnyText = ""  # the signature, or why not


class RequestInfo(TypedDict):
    id: int
    agent: str
    session: int
    kind: Literal["host", "path"]
    target: str
    rights: str | None
    reason: str  # the agent's own words
    refused: bool  # the agent did not ask: it tried to connect
    time: str | None
    exposes: str
    obstacle: str | None  # why it cannot be approved
    fix: str | None  # the command that would give it all the same


class RequestsResult(Noted):
    requests: list[RequestInfo]


class ApproveResult(Changed):
    request: RequestInfo
    approved: bool
