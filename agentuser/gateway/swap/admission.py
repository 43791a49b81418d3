"""The tokens in force, and which of them a request may use."""

import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from agentuser.gateway.swap import permit
from agentuser.gateway.swap.authority import Authorities
from agentuser.gateway.swap.permit import Headers, Permit, RequestRefused
from agentuser.gateway.swap.ssh_agent import SshAgent
from agentuser.model import hosts, secrets
from agentuser.protocol.gateway import GatewayStart, OpenHosts, SwapSettings


class Passage(NamedTuple):
    """A request that may go upstream."""

    headers: Headers
    permits: list[Permit]  # none if a host grant lets it pass as it is
    outlet: str
    needles: set[bytes]  # what the reply must not show


class Swap:
    def __init__(self, log: Callable[..., None], start: GatewayStart) -> None:
        self.log = log
        self.owners_roots, self.plain_http = start.authorities, start.plain_http
        self._sites = start.sites
        self.authorities = Authorities()
        self._permits: dict[bytes, Permit] = {}
        self._open: OpenHosts = []
        self._ssh = SshAgent()
        self._changed = threading.Condition()

    def configure(self, settings: SwapSettings, fds: list[int]) -> str:
        """Returns the certificates that the session must trust."""
        permits = [Permit(token) for token in settings.tokens]
        certificates = self.authorities.cover(rule.host for one in permits for rule in one.hosts)
        with self._changed:
            self._permits = {one.token: one for one in permits}
            self._open = settings.open
            self._changed.notify_all()
        self._ssh.configure(settings.keys)
        for fd in fds:
            self._ssh.start(socket.socket(fileno=fd))
        return certificates

    def wants(self, host: str, port: int) -> bool:
        return any(one.covers(host, port) for one in self._permits.values())

    def sites_at(self, host: str, port: int) -> list[str]:
        """The names under localhost that the owner has chosen. Another could lead a key to another server."""
        return [name for name, at in self._sites if (hosts.LOCALHOST, at) == (host, port)]

    def admit(self, host: str, port: int, method: str, path: str, headers: Headers) -> Passage:
        """Raises Refused, or gives the headers to send."""
        permits = [one for one in self._permits.values() if one.covers(host, port)]
        needles = set[bytes]().union(*(one.needles for one in permits))
        swapped, used = list(headers), list[Permit]()
        for index, (name, value) in enumerate(headers):  # a company's gateway may want a key of its own too
            if one := next(
                (one for one in permits if name.lower() in one.headers and one.is_in(value)), None
            ):
                one = self._ready(one)
                one.check(method, path, headers)
                real = one.swap(value)
                needles |= one.needles | ({real[6:].rstrip(b"=")} if real.startswith(b"Basic ") else set())
                swapped[index] = name, real
                used.append(one)
        if used:
            return Passage(swapped, used, secrets.outlet(used[0].name), needles)
        expected = {header for one in permits for header in one.headers}
        outlet = self._open_outlet(host, port)
        live = [one for one in permits if not one.ended]
        if any(name.lower() in expected and permit.looks_like_token(value) for name, value in headers):
            raise RequestRefused(
                401, "the token is not valid here; the current ones are in $AGENTUSER_TOKENS"
            )
        if outlet:
            return Passage(headers, [], outlet, needles)
        if not live:
            raise _ended(permits[-1]) if permits else RequestRefused(403, "the host is no longer granted")
        form = live[-1].form.title() if live[-1].header.decode() != live[-1].form else live[-1].form
        raise RequestRefused(
            401, f"this host needs the token in $AGENTUSER_TOKENS/{live[-1].name} ({form})", True
        )

    def still_allows(self, passage: Passage, host: str, port: int, method: str, path: str) -> bool:
        """Asked all through a long request, which must not outlive its token or its rules."""
        if not passage.permits:
            return bool(self._open_outlet(host, port))
        return all(
            (one := self._permits.get(used.token))
            and not one.ended
            and (one is used or one.allows(method, path))
            for used in passage.permits
        )

    def _open_outlet(self, host: str, port: int) -> str:
        for rule, outlet, expires in self._open:
            if rule.covers(host, port) and (expires is None or expires > time.time()):
                return outlet
        return ""

    def _ready(self, one: Permit) -> Permit:
        """Waits for a credential that is on its way, as at a session's start or after the machine slept."""
        deadline = time.monotonic() + one.patience
        while not (one.ended or one.ready):
            with self._changed:
                if one is self._permits.get(one.token):
                    left = deadline - time.monotonic()
                    if not (one.patience and self._changed.wait(left)):
                        raise RequestRefused(
                            403, f"the issuer of '{one.name}' gave no valid credential; tell the owner"
                        )
                if one.token not in self._permits:
                    raise _ended(one)
                one = self._permits[one.token]
        if one.ended:
            raise _ended(one)
        return one


def _ended(one: Permit) -> RequestRefused:
    how = one.ended or "has ended"
    return RequestRefused(
        401, f"the token for '{one.name}' {how}; the owner can run: agentuser token issue {one.name}"
    )
