"""One token as the gateway holds it: what it allows, and how it is swapped in a header."""

import hmac
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence

from agentuser.gateway.swap import masking
from agentuser.model import allow, secrets
from agentuser.protocol.gateway import SwappedToken

Headers = list[tuple[bytes, bytes]]

AUTHORIZATION = b"authorization"

# Frameworks take these for the request's real method or path.
_OVERRIDES = {
    *(b"x-http-method", b"x-http-method-override", b"x-method-override"),
    *(b"x-original-url", b"x-original-uri", b"x-rewrite-url"),
}
_PREFIX = secrets.TOKEN_PREFIX.encode()


class RequestRefused(Exception):
    """A request that the gateway answers by itself."""

    def __init__(self, status: int, reason: str, challenge: bool = False) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason
        self.challenge = challenge  # it lacked only a token that the agent has


class Permit:
    def __init__(self, given: SwappedToken) -> None:
        self.name = given.name
        self.token = given.token.encode()
        self.hosts = given.hosts
        self.rules = given.allow
        self.form = given.header
        self.header = AUTHORIZATION if self.form in (secrets.BEARER, secrets.BASIC) else self.form.encode()
        self.headers = (
            [n.encode() for n in secrets.KEY_HEADERS] if self.form == secrets.AUTO else [self.header]
        )
        self.expires = given.expires or float("inf")
        self.revoked = given.revoked
        self.patience = given.patience
        self._good_until = given.good_until
        self._username = given.username.encode() or None
        self._secret = given.credential.encode(errors="surrogateescape")
        if self.form == secrets.BASIC and self._username is None and b":" in self._secret:
            self._username, _, self._secret = self._secret.partition(b":")
        self.needles = masking.forms(self._secret or self._username or b"")

    @property
    def ended(self) -> str:
        return "was revoked" if self.revoked else "has expired" if self.expires <= time.time() else ""

    @property
    def ready(self) -> bool:
        return time.time() < self._good_until

    def covers(self, host: str, port: int) -> bool:
        return any(rule.covers(host, port) for rule in self.hosts)

    def is_in(self, value: bytes) -> bool:
        return any(hmac.compare_digest(part, self.token) for part in _split(value)[1])

    def check(self, method: str, path: str, headers: Headers) -> None:
        names = [name.lower().replace(b"_", b"-") for name, _ in headers]
        for header in self.headers:
            if names.count(header.replace(b"_", b"-")) > 1:
                raise RequestRefused(403, f"the request has more than one {header.decode()} header")
        if self.rules and (found := _OVERRIDES.intersection(names)):
            raise RequestRefused(403, f"the header {min(found).decode()} could get around the token's rules")
        if method == "TRACE":
            raise RequestRefused(403, "TRACE would echo the credential")
        if reason := allow.refusal(self.rules, method, path):
            raise RequestRefused(403, reason)

    def allows(self, method: str, path: str) -> bool:
        return not (self.rules and allow.refusal(self.rules, method, path))

    def swap(self, value: bytes) -> bytes:
        """The header's value with the real credential.

        A client's choice of scheme stands: git sends as a Basic password what an API takes as Bearer.
        """
        scheme, parts = _split(value)
        basic = scheme.lower() == b"basic"
        if self.form == secrets.BASIC:
            user = parts[0] if basic and parts[0] != self.token else secrets.GIT_USER.encode()
            return _basic([user if self._username is None else self._username, self._secret])
        if basic:
            return _basic([self._secret if part == self.token else part for part in parts])
        if self.form == secrets.BEARER and scheme.lower() != b"token":
            scheme = b"Bearer"
        return (scheme + b" " + self._secret).lstrip()


def looks_like_token(value: bytes) -> bool:
    return any(part.startswith(_PREFIX) for part in _split(value)[1])


def _split(value: bytes) -> tuple[bytes, Sequence[bytes]]:
    """The scheme, which may be empty, and the places where a token can be."""
    words = value.split()
    if len(words) != 2:
        return b"", [value]
    if words[0].lower() != b"basic":
        return words[0], words[1:]
    try:
        user, _, password = b64decode(words[1], validate=True).partition(b":")
    except ValueError:
        return b"", [value]
    return words[0], [user, password]


def _basic(parts: list[bytes]) -> bytes:
    return b"Basic " + b64encode(b":".join(parts))
