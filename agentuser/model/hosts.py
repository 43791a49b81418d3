"""Host grants: what people type, what each one covers, and what host policy forbids."""

from collections.abc import Iterable
from typing import NamedTuple

from agentuser.errors import Error, usage
from agentuser.model import addresses
from agentuser.model.addresses import Range
from agentuser.quoting import quote

ANY = "*"
LOCALHOST = "localhost"
# All that mean LOCALHOST. Servers such as LiteLLM print 0.0.0.0 in their URL.
OWN_NAMES = (LOCALHOST, "127.0.0.1", "::1", "0.0.0.0", "::")
WEB_PORTS = (80, 443)

_MAX_TEXT = 8192
_FORMS = "write it like example.com, example.com:22, '*.example.com', 10.0.0.5:5432 or localhost:8080"
_LETTERS = frozenset("abcdefghijklmnopqrstuvwxyz0123456789-_")
_SCHEMES = {
    "http": 80,
    "ws": 80,
    "https": 443,
    "wss": 443,
    "ssh": 22,
    "sftp": 22,
    "git": 9418,
    "rsync": 873,
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "redis": 6379,
    "mongodb": 27017,
}


class Rule(NamedTuple):
    host: str  # a name, *.domain, *, localhost, an address or a CIDR block; always in its one canonical form
    port: int = 0  # 0 is 80 and 443, and for * every port
    local: bool = False  # may lead to addresses that are not public

    @property
    def text(self) -> str:
        return join(self.host, self.port)

    @property
    def ports(self) -> range | tuple[int, ...]:
        return (self.port,) if self.port else range(1, 65536) if self.host == ANY else WEB_PORTS

    @property
    def block(self) -> Range | None:
        return addresses.parse(self.host)

    def matches(self, host: str) -> bool:
        """Whether a name, an address or a narrower pattern falls under this rule, on some port."""
        if host == self.host:
            return True
        if self.host.startswith("*."):
            return host.endswith(self.host[1:])
        target = addresses.parse(host)
        if host == LOCALHOST or (target and addresses.is_loopback(target)):
            # The host's loopback is never thrown in with something wider.
            block = self.block
            return bool(block and target and addresses.is_loopback(block) and block.contains(target))
        return self.host == ANY or bool(target and (block := self.block) and block.contains(target))

    def covers(self, host: str, port: int) -> bool:
        return port in self.ports and self.matches(host)

    def reaches(self, kind: str) -> bool:
        """Whether this rule may lead to an address of that kind (see `addresses.kind`)."""
        if kind == "public" or self.local or self.host == LOCALHOST:
            return True
        block = self.block
        if block is None:
            return False
        return not _is_vast(block) if kind == "on-link" else addresses.kind(block) != "public"


class HostLimits:
    """What host policy lets nobody reach."""

    def __init__(self, forbidden: Iterable[str], allow_any: bool) -> None:
        self.allow_any = allow_any
        try:
            self.forbidden = [parse_pattern(text) for text in forbidden]
        except Error as error:
            message = f"host policy: forbidden_hosts: {error.message}"
            raise Error(message, "ask an admin to correct it") from None

    def forbids(self, host: str, port: int) -> bool:
        """Whether host policy forbids the host at that port, or with port 0 at every port.

        An entry without a port stands for every port.
        """
        block = addresses.parse(host)
        forms = {host, addresses.unwrapped(block).text} if block else {host}
        if host in OWN_NAMES or (block and addresses.is_loopback(block)):
            forms |= {LOCALHOST, "127.0.0.1", "::1"}
        return any(entry.port in (0, port) and any(map(entry.matches, forms)) for entry in self.forbidden)

    def permits_width(self, rule: Rule) -> bool:
        return self.allow_any or not (rule.host == ANY or ((block := rule.block) and _is_vast(block)))

    def check(self, rule: Rule) -> None:
        """Refuse a grant all of whose hosts are forbidden. For a wider one, the gateway checks each host."""
        if not self.permits_width(rule):
            raise Error(
                "host policy does not allow the whole internet", "name the hosts that the agent needs"
            )
        if all(self.forbids(rule.host, port) for port in rule.ports):
            raise Error(f"host policy forbids {rule.text}", "ask an admin about forbidden_hosts")


def parse(text: str, local: bool = False) -> Rule:
    """A grant, from HOST[:PORT] or a pasted URL."""
    rule = parse_pattern(text)
    block = rule.block
    if not rule.port and (block or rule.host == LOCALHOST):
        raise usage(f"{rule.text} needs a port", f"for example: {quote(join(rule.host, 443))}")
    if block and addresses.STAND_INS.contains(block):
        raise usage(
            f"{rule.host} is in {addresses.STAND_INS.text}, which sessions use for granted names",
            "grant the host by its name, with --local",
        )
    if local and rule.host == ANY:
        raise usage("'*' never opens the local network", "grant each local host by its name or address")
    return rule._replace(local=local)


def parse_target(text: str) -> tuple[str, int]:
    """One host and port to ask about. The port defaults to 443."""
    rule = parse_pattern(text)
    if rule.host.startswith(ANY) or "/" in rule.host:
        raise usage(f"{rule.text} is more than one host", "ask about one, like example.com:443")
    return rule.host, rule.port or (80 if text.strip().lower().startswith("http://") else 443)


def site_name(url: str) -> str:
    """The URL's host if it is NAME.localhost. A grant has no such name, but a server may go by it."""
    name = _split(_authority(url)[1])[0].lower().removesuffix(".")
    return name if is_name(name) and name.endswith(f".{LOCALHOST}") else ""


def best(rules: Iterable[Rule], host: str, port: int) -> Rule | None:
    """The rule that decides a connection: one that may reach a private address, then the narrowest."""
    return max(
        (rule for rule in rules if rule.covers(host, port)),
        key=lambda rule: (rule.reaches("private"), rule.host == host, len(rule.host), rule.port),
        default=None,
    )


def join(host: str, port: int) -> str:
    return host if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def shortest(host: str, port: int) -> str:
    """What a person would type to grant this."""
    return host if port in WEB_PORTS and is_name(host) and host != LOCALHOST else join(host, port)


def is_name(name: str) -> bool:
    """A lower-case ASCII host name that no resolver would take for an address, as it does 0x7f.1."""
    labels = name.split(".")
    if len(name) > 253 or labels[-1].isdigit() or labels[-1].startswith("0x"):
        return False
    return all(0 < len(label) < 64 and label[0] != "-" and _LETTERS.issuperset(label) for label in labels)


def is_host(text: str) -> bool:
    """Whether `text` reads as a host and not as a path. A bare word such as `src` counts as a path."""
    try:
        rule = parse_pattern(text)
    except Error:
        return False
    dotted = "." in rule.host or ":" in text or rule.host == LOCALHOST
    return "://" in text or (dotted and "/" not in text and not text.startswith("."))


def check_port(port: int) -> int:
    if not 0 < port < 65536:
        raise usage(f"{port} is not a port", "use a number from 1 to 65535")
    return port


def _is_vast(block: Range) -> bool:
    return block.prefix < block.bits // 4 and addresses.kind(block) == "public"


def parse_pattern(text: str) -> Rule:
    if len(text) > _MAX_TEXT:
        raise usage(f"a host of {len(text):,} characters is too long", _FORMS)
    scheme, authority = _authority(text.strip())
    host, port = _split(authority)
    host = _canonical(host)
    if scheme and not port:
        if scheme not in _SCHEMES:
            raise usage(f"the port of {scheme[:20]}:// is not known", f"name it: {quote(host + ':PORT')}")
        port = _SCHEMES[scheme]
        if port in WEB_PORTS and host != LOCALHOST and not addresses.parse(host):
            port = 0
    return Rule(host, port)


def _authority(text: str) -> tuple[str, str]:
    """The scheme and HOST[:PORT]. A URL's user and password are dropped here, and so are never shown."""
    scheme, found, rest = text.partition("://")
    if not (found and scheme.replace("+", "").replace(":", "").isalnum()):
        scheme, rest = "", text
        head, _, tail = rest.partition("/")
        if addresses.parse(head.strip("[]")) and tail[:1].isdigit():  # a CIDR block, not a path
            return "", text
    for mark in "/?#\\":
        rest, _, after = rest.partition(mark)
        if ":" in rest and "@" in after and "@" not in rest and not rest.rpartition(":")[2].isdigit():
            raise usage("this URL cannot be read; its password may need escaping", "give just HOST[:PORT]")
    _, at, rest = rest.rpartition("@")
    if at and not scheme:  # git@github.com:org/repo.git
        host, _, tail = rest.partition(":")
        return "ssh", rest if tail.isdigit() and "/" not in text else host
    return scheme.lower().replace(":", "+").rpartition("+")[2], rest  # git+ssh, jdbc:postgresql


def _split(authority: str) -> tuple[str, int]:
    host, colon, port = authority.rpartition(":")
    if not colon or authority.endswith("]") or addresses.parse(authority):
        return authority, 0
    if not (port.isascii() and port.isdigit() and len(port) <= 5):
        raise usage(f"'{port[:20]}' is not a port", _FORMS)
    return host, check_port(int(port))


def _canonical(typed: str) -> str:
    if block := addresses.parse(typed.replace("[", "", 1).replace("]", "", 1)):
        return LOCALHOST if block.text in OWN_NAMES else block.text
    if typed == ANY:
        return ANY
    # A leading dot is how proxy lists write a wildcard.
    wildcard = "*." if typed.startswith(("*.", ".")) else ""
    name = _to_ascii(typed.partition(".")[2] if wildcard else typed).removesuffix(".")
    if not is_name(name):
        raise usage(f"'{typed[:80]}' is not a host", _FORMS)
    return LOCALHOST if name.rpartition(".")[2] == LOCALHOST else wildcard + name


def _to_ascii(name: str) -> str:
    if name.isascii():
        return name.lower()
    import idna  # the standard library's codec is IDNA 2003, which sends straße.de to strasse.de

    try:
        return idna.encode(name[:1024], uts46=True).decode()
    except (UnicodeError, ValueError):
        return ""
