"""The session's certificate authorities. Their keys exist only in this process's memory."""

import ipaddress
import os
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agentuser.model import hosts
from agentuser.model.hosts import Rule

# Node and Go read their roots once, so a CA should outlast the programs that a session runs.
LIFETIME = 7 * 86400
OVERLAP = 86400  # its successor is among the roots for this long before it is needed

_CLOCK_DRIFT = 300
_EVERY_ADDRESS = [x509.IPAddress(ipaddress.ip_network(block)) for block in ("0.0.0.0/0", "::/0")]


class Authority:
    """Can vouch only for the hosts that it was made for."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = frozenset(patterns)
        self.expires = time.time() + LIFETIME
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _subject(f"agentuser session CA {os.urandom(6).hex()}")
        names = [name for host in sorted(self.patterns) for name in _names(host.removeprefix("*."))]
        domains = [name for name in names if isinstance(name, x509.DNSName)]
        blocks = [x509.IPAddress(ipaddress.ip_network(name.value)) for name in names if name not in domains]
        # A kind of name that the constraints leave out would be free.
        permitted: list[x509.GeneralName] = [*(domains or [x509.DNSName("invalid")]), *blocks]
        constraints = x509.NameConstraints(permitted, None if blocks else _EVERY_ADDRESS)
        builder = self._builder(self._name, self._key, True).add_extension(constraints, True)
        self.certificate = self._sign(builder)

    def covers(self, host: str) -> bool:
        return self.expires > time.time() and any(Rule(pattern).matches(host) for pattern in self.patterns)

    def server_identity(self, *served: str) -> bytes:
        """A new key and its certificate, as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        builder = self._builder(_subject("agentuser gateway"), key, False)
        names = [name for host in served for name in _names(host)]
        builder = builder.add_extension(x509.SubjectAlternativeName(names), False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return key.private_bytes(*form) + self._sign(builder).encode()

    def _builder(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, ca: bool
    ) -> x509.CertificateBuilder:
        """With the key identifiers and usage that Python 3.13's strict checks ask for."""
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(datetime.fromtimestamp(time.time() - _CLOCK_DRIFT, UTC))
            .not_valid_after(datetime.fromtimestamp(self.expires + _CLOCK_DRIFT, UTC))
            .add_extension(x509.BasicConstraints(ca, 0 if ca else None), True)
            .add_extension(x509.KeyUsage(not ca, False, False, False, False, ca, ca, False, False), True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )

    def _sign(self, builder: x509.CertificateBuilder) -> str:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


class Authorities:
    """A host keeps its oldest CA, so that a token for another host does not disturb running programs."""

    def __init__(self) -> None:
        self._all: list[Authority] = []

    def cover(self, patterns: Iterable[str]) -> str:
        """Make a CA for the hosts that need one. Returns the certificates of all."""
        now = time.time()
        valid = [authority for authority in self._all if authority.expires > now]
        lasting = [authority.patterns for authority in valid if authority.expires > now + OVERLAP]
        missing = set(patterns).difference(*lasting)
        self._all = [*valid, Authority(missing)] if missing else valid
        return "".join(authority.certificate for authority in self._all)

    def for_host(self, host: str) -> Authority | None:
        return next((authority for authority in self._all if authority.covers(host)), None)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _names(host: str) -> list[x509.GeneralName]:
    texts = [host, "127.0.0.1", "::1"] if host == hosts.LOCALHOST else [host]
    return [
        x509.DNSName(text) if hosts.is_name(text) else x509.IPAddress(ipaddress.ip_address(text))
        for text in texts
    ]
