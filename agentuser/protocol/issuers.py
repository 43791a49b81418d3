"""What an issuer's job answers. A job is forked with its work in hand, so there is no request."""

from agentuser.protocol.wire import AnyText, Failure, Message


class Issued(Message, tag="Issued"):
    """Has a `value` only after minting."""

    rotated: str  # the refresh token now in force, which must be stored even after a failure
    value: AnyText = ""
    expires: float = 0
    failure: Failure | None = None
