"""Secrets, tokens and credentials, and what makes them valid. No error here quotes a value."""

import json
import re
import time
from typing import NamedTuple

from agentuser.errors import usage
from agentuser.model import hosts, issuers, names, units

DEFAULT_TTL = 15 * 60
ISSUER_TIMEOUT = 15
MAX_VALUE = 32 << 10
MAX_HOSTS = 32
TOKEN_PREFIX = "agentuser_"

FIXED, SSH = "fixed", "ssh"
BEARER, BASIC = "bearer", "basic"
# The token counts in whichever of the model APIs' headers the client puts it.
AUTO, KEY_HEADERS = "auto", ("authorization", "x-api-key", "api-key", "x-goog-api-key")
GIT_USER = "x-access-token"  # what GitHub asks for; other forges take any name with a token

# These frame or route a request, so the gateway sets or checks them itself.
_RESERVED_HEADERS = (
    "host|connection|keep-alive|upgrade|expect|te|trailer|(accept|transfer)-encoding|content-.*"
)


class Secret(NamedTuple):
    id: int
    session: int | None  # set for a key that lasts for one run
    name: str
    hosts: str  # patterns, separated by spaces
    local: bool
    env: str
    header: str  # bearer, basic or a header's name, in lower case
    username: str
    issuer: str
    settings: str  # JSON
    value: str  # as the owner gave it
    rotated: str  # the refresh token that has replaced the one in `value`

    def __repr__(self) -> str:
        return f"Secret({self.name})"

    @property
    def timeout(self) -> int:
        """How many seconds its issuer has to answer."""
        text = json.loads(self.settings).get("timeout")
        return units.parse_duration(text) if text else ISSUER_TIMEOUT


class Token(NamedTuple):
    id: int
    agent: int
    session: int | None  # set when it lasts for one run
    secret: int
    value: str  # the stand-in
    allow: str  # rules, one a line
    reveal: bool
    ttl: int
    expires: float | None  # None for as long as its session lives


class Credential(NamedTuple):
    """The real value that a server accepts, as an issuer made it from a secret."""

    value: str
    renew: float
    expires: float

    def __repr__(self) -> str:
        return f"Credential(until {self.expires})"

    @property
    def good_until(self) -> float:
        """The last moment to send a credential: early enough that it does not expire on its way."""
        return self.expires - (min(5, (self.expires - self.renew) / 4) if self.expires > self.renew else 0)


def renewal(token: Token, credential: Credential | None) -> float | None:
    """When the token needs a new credential. None if this one lasts as long as the token does."""
    if credential is None:
        return 0
    return None if credential.expires >= (token.expires or float("inf")) else credential.renew


def is_due(token: Token, credential: Credential | None) -> bool:
    moment = renewal(token, credential)
    return moment is not None and moment <= time.time()


def check_header(text: str) -> str:
    header = text.strip().removesuffix(":").lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", header) or re.fullmatch(_RESERVED_HEADERS, header):
        # The text is not quoted: people write the whole header here, with the key in it.
        raise usage(
            "the header cannot carry a credential", "use bearer, basic, or only a name, such as x-api-key"
        )
    return header


def check_variable(name: str) -> str:
    if "=" in name:
        raise usage("the variable's name has '=' in it", "give only the name; the value is read from stdin")
    if names.check_variable(name) in ("PATH", "HOME", "USER", "SHELL") or name.startswith("AGENTUSER_"):
        raise usage(
            f"a session needs {name} for itself", "name the variable that the client reads its key from"
        )
    return name


def check_username(name: str, header: str) -> str:
    if name and header != BASIC:
        raise usage("only Basic authentication has a user name", "add --header basic")
    if ":" in name or not name.isprintable() or len(name) > 256:
        raise usage(
            "the user name is not valid", "give only the name, without ':'; the password goes on stdin"
        )
    return name


def trim(value: str) -> str:
    """A secret's value without the byte order mark and the line ends that editors and `echo` add."""
    return value.removeprefix("\ufeff").rstrip("\r\n")


def check_value(value: str, issuer: str, header: str) -> str:
    """Refuse a value that cannot be a secret. An issuer checks its own private keys and JSON."""
    value, wanted = trim(value), issuers.kind_of(issuer).value
    if value and not wanted:
        raise usage(f"the issuer {issuer} takes no value", "leave it out")
    fault = header_fault(value, header) if wanted else ""
    if fault and (issuer == FIXED or "\0" in value or not 0 < len(value) <= MAX_VALUE):
        raise usage(f"the {wanted} {fault}", "pass it on stdin, alone and as UTF-8 text")
    return value


def header_fault(value: str, header: str) -> str:
    """Why the value cannot travel in that header, or nothing."""
    if not value:
        return "is empty"
    if len(value) > MAX_VALUE:
        return f"is longer than {MAX_VALUE >> 10} KiB"
    if re.search(r"[\x00-\x1f\x7f]", value):
        return "has a line break or a control character in it"
    if header != BASIC and value != value.strip(" "):
        return "starts or ends with a space"
    if header != BASIC and not value.isascii():
        return "has characters that are not ASCII"
    return ""


def rules(secret: Secret) -> list[hosts.Rule]:
    return [hosts.parse(text, bool(secret.local)) for text in secret.hosts.split()]


def check_hosts(texts: list[str], issuer: str) -> list[str]:
    found = set()
    for rule in map(hosts.parse, texts):
        if rule.host == hosts.ANY or "/" in rule.host:
            raise usage(
                f"a secret cannot be bound to all of {rule.text}", "name each host that may receive it"
            )
        found.add(rule._replace(port=rule.port or 22).text if issuer == SSH else rule.text)
    if not found and issuer != "command":  # whose credential may be only for revealing
        raise usage(
            "a secret needs the hosts that may receive it", "add --host, as in --host api.example.com"
        )
    if len(found) > MAX_HOSTS:
        raise usage(f"a secret has at most {MAX_HOSTS} hosts", "use '*.domain' in place of many")
    return sorted(found)


def is_swapped(token: Token, secret: Secret) -> bool:
    """Whether the gateway swaps this token for the credential. If not, it only relays to the hosts."""
    return not token.reveal and secret.issuer != SSH


def outlet(name: str) -> str:
    """The label under which the bytes sent with a secret's tokens are counted."""
    return f"token {name}"
