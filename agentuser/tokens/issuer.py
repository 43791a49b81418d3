"""What an issuer is, and the job in which one runs."""

import importlib
import os
import signal
from typing import Literal, Protocol, cast

from agentuser.errors import Error
from agentuser.model import secrets
from agentuser.model.policy import Policy
from agentuser.protocol.wire import failure
from agentuser.tokens.jobs import BackgroundJob
from agentuser.tokens.order import Issued, Minted, MintOrder

Action = Literal["check", "mint", "revoke"]

# Only the job imports one: cryptography and urllib would slow every session that has a token.
_MODULES = {
    "command": "command",
    "oauth-client": "oauth",
    "oauth-refresh": "oauth",
    "github-app": "github",
    "ssh": "ssh",
}
_OVERTIME = 5  # seconds past its timeout, after which a job ends itself


class Issuer(Protocol):
    """A module. One whose kind is `revocable` has `revoke(order)` too."""

    def check(self, order: MintOrder) -> object:
        """Raise if the secret cannot work. Contacts and runs nothing."""

    def mint(self, order: MintOrder) -> Minted: ...

    def revoke(self, order: MintOrder) -> None: ...


def ask(action: Action, order: MintOrder, policy: Policy, timeout: int) -> Issued:
    """An issuer's own failure is in the answer; see `check_answer`. One that is late is killed."""
    job = BackgroundJob("agentuser-issue", lambda: _work(action, order, policy, timeout), Issued, timeout)
    return job.result(kill=True)


def check_answer(answer: Issued) -> None:
    if failed := answer.failure:
        raise Error(failed.error, failed.hint, failed.code)


def _work(action: Action, order: MintOrder, policy: Policy, timeout: int) -> Issued:
    # The process that would end this one and its group on time may itself be killed.
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(os.getpid(), signal.SIGKILL))
    signal.alarm(timeout + _OVERTIME)
    os.umask(0o077)
    os.environ.clear()
    os.environ["LANG"] = "C.UTF-8"
    if policy.proxy:
        os.environ.update(https_proxy=policy.proxy, no_proxy=",".join(policy.no_proxy))
    issuer = cast(Issuer, importlib.import_module(f"agentuser.tokens.{_MODULES[order.issuer]}"))
    try:
        if action == "mint":
            minted = _checked(issuer.mint(order))
            return Issued(order.rotated, minted.value, minted.expires)
        if action == "revoke":
            issuer.revoke(order)
        else:
            issuer.check(order)
    except Error as error:
        return Issued(order.rotated, failure=failure(error))
    return Issued(order.rotated)


def _checked(minted: Minted) -> Minted:
    if not 0 < len(minted.value) <= secrets.MAX_VALUE or "\0" in minted.value:
        raise Error(
            f"its credential is empty, binary or longer than {secrets.MAX_VALUE >> 10} KiB",
            "check the issuer",
        )
    return minted
