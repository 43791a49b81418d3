"""What an issuer gets to work with, and what its job answers."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from agentuser.model import units
from agentuser.model.owner import Owner
from agentuser.protocol.wire import AnyText, Failure, Message

_DEFAULT_LIFETIME = "5m"


class MintOrder:
    def __init__(
        self,
        owner: Owner,
        issuer: str,
        settings: str,
        value: str,
        rotated: str = "",
        writable: Sequence[str] = (),
    ) -> None:
        self.owner = owner
        self.issuer = issuer
        self.settings: dict[str, str] = json.loads(settings)
        self.value = value  # the secret; for `revoke`, the credential
        self.rotated = rotated  # an issuer may set it; it is stored even after a failure
        self.writable = writable  # by any of the owner's agents
        self.until = 0.0  # for `mint`: when the token ends
        self.label = ""  # for `mint`: the agent's account

    @property
    def lifetime(self) -> int:
        """How long to use a credential that does not say."""
        return units.parse_duration(self.settings.get("lifetime", _DEFAULT_LIFETIME))


class Minted(NamedTuple):
    value: str
    expires: float


class Issued(Message, tag="Issued"):
    """Has a `value` only after minting."""

    rotated: str  # the refresh token now in force, which must be stored even after a failure
    value: AnyText = ""
    expires: float = 0
    failure: Failure | None = None
