"""What an issuer is, and the process in which one runs with the owner's credentials."""

import importlib
import os
import signal
from typing import NamedTuple, Protocol, cast

from agentuser.errors import Error
from agentuser.linux import process
from agentuser.model import secrets, units
from agentuser.model.owner import Owner
from agentuser.protocol import wire
from agentuser.protocol.wire import Message
from agentuser.tokens import jobs

_MODULES = {
    "command": "command",
    "oauth-client": "oauth",
    "oauth-refresh": "oauth",
    "github-app": "github",
    "ssh": "ssh",
}
_DEFAULT_LIFETIME = "5m"


class Order:
    """All that an issuer is told."""

    def __init__(self, request: Message) -> None:
        self.owner = Owner(*request["owner"])
        self.issuer: str = request["issuer"]
        self.settings: dict[str, str] = request["settings"]
        self.value: str = request["value"]  # the secret; for `revoke`, the credential
        self.rotated: str = request.get(
            "rotated", ""
        )  # an issuer may set it; it is stored even after a failure
        self.until: float = request.get("until", 0)  # when the token ends
        self.label: str = request.get("label", "")  # the agent's account
        self.writable: list[str] = request.get("writable", [])  # by any of the owner's agents

    @property
    def lifetime(self) -> int:
        """How long to use a credential that does not say."""
        return units.parse_duration(self.settings.get("lifetime", _DEFAULT_LIFETIME))


class Minted(NamedTuple):
    value: str
    expires: float


class Issuer(Protocol):
    """A module. One whose kind is `revocable` has `revoke(order)` too."""

    def check(self, order: Order) -> object:
        """Raise if the secret cannot work. Contacts and runs nothing."""

    def mint(self, order: Order) -> Minted: ...

    def revoke(self, order: Order) -> None: ...


def main() -> None:
    jobs.serve(_work)


def _work(request: Message) -> Message:
    order = Order(request)
    issuer = cast(Issuer, importlib.import_module(f"agentuser.tokens.{_MODULES[order.issuer]}"))
    # The process that would end this one and its group on time may itself be killed.
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(os.getpid(), signal.SIGKILL))
    signal.alarm(int(request["timeout"]) + 5)
    process.become(order.owner.uid, order.owner.gid, order.owner.groups)
    os.umask(0o077)
    os.environ.update(request.get("proxy", {}))
    answer: Message = {}
    try:
        if request["action"] == "mint":
            answer = _checked(issuer.mint(order))._asdict()
        elif request["action"] == "revoke":
            issuer.revoke(order)
        else:
            issuer.check(order)
    except Error as error:
        answer = wire.failure(error)
    return {**answer, "rotated": order.rotated}


def _checked(minted: Minted) -> Minted:
    if not 0 < len(minted.value) <= secrets.MAX_VALUE or "\0" in minted.value:
        raise Error(
            f"its credential is empty, binary or longer than {secrets.MAX_VALUE >> 10} KiB",
            "check the issuer",
        )
    return minted
