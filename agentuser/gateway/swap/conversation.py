"""A connection to a secret's host: TLS is ended, and each request checked and rewritten."""

import http
import os
import select
import socket
import ssl

import h11

from agentuser.errors import printable
from agentuser.gateway import hello
from agentuser.gateway.connection import TIMEOUT, Outbound, Refusal, describe
from agentuser.gateway.swap import peer
from agentuser.gateway.swap.admission import Swap
from agentuser.gateway.swap.exchange import Exchange
from agentuser.gateway.swap.masking import Mask
from agentuser.gateway.swap.peer import Peer
from agentuser.gateway.swap.permit import AUTHORIZATION, Headers, RequestRefused
from agentuser.model import hosts

# Replies must stay readable to be masked, and any protocol but WebSocket would escape the rules.
_DROPPED = (b"accept-encoding", b"te", b"sec-websocket-extensions", b"http2-settings")


class Conversation:
    def __init__(self, swap: Swap, connection: Outbound) -> None:
        self._swap, self._connection = swap, connection
        self._upstream: Peer | None = None
        self._secure = False
        self._server_name: str | None = None
        self._sites = swap.sites_at(connection.host, connection.port)

    def serve(self) -> None:
        _share_one_core()
        sock = self._connection.client
        first = sock.recv(1, socket.MSG_PEEK)
        self._secure = bool(first) and hello.is_tls(first[0])
        with self._handshake(sock) if self._secure else sock as sock:
            client = Peer(sock, h11.SERVER)
            try:
                while self._next(client):
                    client.http.start_next_cycle()
            except (ssl.SSLError, h11.ProtocolError):  # h11's messages quote headers, and must not be logged
                raise ConnectionResetError from None
            finally:
                self._hang_up()
            client.part()

    def _handshake(self, sock: socket.socket) -> socket.socket:
        host = self._connection.host
        if (authority := self._swap.authorities.for_host(host)) is None:
            raise Refusal("the session's certificate has expired", denied=False)
        sock.settimeout(TIMEOUT)
        try:
            sock = peer.server_context(authority, host, *self._sites).wrap_socket(sock, server_side=True)
        except ssl.SSLError:
            raise Refusal("in TLS: the client must trust $SSL_CERT_FILE, and name this host", False) from None
        self._server_name = getattr(sock, "asked_for", None)
        return sock

    def _next(self, client: Peer) -> bool:
        """Serve one request. Returns whether another may follow on this connection."""
        request = None
        try:
            try:
                while (event := client.event()) is None:
                    peer.wait({client: select.POLLIN}, None)
            except h11.RemoteProtocolError:
                if client.at_end:
                    return False
                raise RequestRefused(
                    403, "the request is malformed, too large or ambiguously framed"
                ) from None
            if not isinstance(event, h11.Request):
                return False
            request = event
            return self._forward(client, request)
        except Refusal as refusal:
            self._refuse(client, request, RequestRefused(403 if refusal.denied else 502, refusal.reason))
            client.part()
            raise
        except RequestRefused as refused:
            self._refuse(client, request, refused)
            return False

    def _forward(self, client: Peer, request: h11.Request) -> bool:
        connection, swap = self._connection, self._swap
        name = self._check(request)
        asked = (connection.host, connection.port, request.method.decode(), _path(request))
        headers = _cleaned(request)
        passage = swap.admit(*asked, headers)
        upstream, fresh = self._reach(name, bool(passage.permits))
        if fresh and not all(permit.ready for permit in passage.permits):  # connecting took a while
            passage = swap.admit(*asked, headers)
        connection.outlet = passage.outlet
        upstream.put(h11.Request(method=request.method, target=request.target, headers=passage.headers))
        Exchange(connection, client, upstream, Mask(passage.needles), fresh, request.method == b"HEAD").run(
            lambda: swap.still_allows(passage, *asked)
        )
        if _reusable(upstream):
            upstream.http.start_next_cycle()
        else:
            self._hang_up()
        return _reusable(client)

    def _check(self, request: h11.Request) -> str:
        """The grant, the TLS server name and `Host` must agree. Returns the name to verify upstream."""
        host, port = self._connection.host, self._connection.port
        fields = dict(request.headers)
        if b"transfer-encoding" in fields and (b"content-length" in fields or request.http_version != b"1.1"):
            raise RequestRefused(403, "the request is ambiguously framed")
        if request.method == b"CONNECT" or not request.target.startswith(b"/"):
            raise RequestRefused(403, "the request's target must be a path")
        given = fields.get(b"host", b"").decode("latin-1").lower()
        ports = (port, 0) if port == (443 if self._secure else 80) else (port,)
        for name in (*hosts.OWN_NAMES, *self._sites) if host == hosts.LOCALHOST else (host,):
            if (self._server_name or name).lower().removesuffix(".") == name:
                written = f"[{name}]" if ":" in name else name
                if any(given == f"{written}{dot}" + f":{p}" * bool(p) for dot in ("", ".") for p in ports):
                    return name
        raise RequestRefused(
            403, f"the Host header and the TLS server name must both be {hosts.join(host, port)}"
        )

    def _reach(self, name: str, with_secret: bool) -> tuple[Peer, bool]:
        """The upstream connection, and whether it is a new one."""
        connection = self._connection
        is_chosen = (connection.host, connection.port) in self._swap.plain_http
        local_only = with_secret and not (self._secure or is_chosen)
        if self._upstream and (connection.on_machine or not local_only) and _is_idle(self._upstream):
            return self._upstream, False
        self._hang_up()
        try:
            sock = connection.connect(on_machine_only=local_only)
        except Refusal as refusal:
            if local_only and refusal.denied:
                raise RequestRefused(
                    403, f"a credential is never sent over plain HTTP: {refusal.reason}"
                ) from None
            raise
        if self._secure:
            sock.settimeout(TIMEOUT)
            try:
                sock = peer.client_context(self._swap.owners_roots).wrap_socket(sock, server_hostname=name)
            except ssl.SSLCertVerificationError as error:
                raise Refusal(f"its certificate was rejected: {error.verify_message}", denied=False) from None
            except OSError as error:
                raise Refusal(f"no TLS handshake: {describe(error)}", denied=False) from None
        self._upstream = Peer(sock, h11.CLIENT)
        return self._upstream, True

    def _hang_up(self) -> None:
        if self._upstream:
            self._upstream.sock.close()
            self._upstream = None

    def _refuse(self, client: Peer, request: h11.Request | None, refused: RequestRefused) -> None:
        status, reason = refused.status, printable(refused.reason)
        fields = dict(request.headers) if request else {}
        # git asks once without credentials, to learn which kind to send.
        if not (refused.challenge and _is_git(fields) and AUTHORIZATION not in fields):
            detail = f"{request.method.decode()} {_path(request)}" if request else ""
            host, port = self._connection.host, self._connection.port
            self._swap.log("request", host, port, reason, status != 502, detail=detail)
        if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionResetError
        body = f"agentuser: {reason}\n".encode()
        headers = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
        headers += [("Connection", "close")] + [("WWW-Authenticate", 'Basic realm="agentuser"')] * (
            status == 401
        )
        client.put(h11.Response(status_code=status, headers=headers, reason=http.HTTPStatus(status).phrase))
        if request is None or request.method != b"HEAD":
            client.put(h11.Data(data=body))


def _share_one_core() -> None:
    """These threads take turns at Python's lock anyway, and passing it between cores slows them all."""
    try:
        cores = sorted(os.sched_getaffinity(os.getpid()))
        os.sched_setaffinity(0, {cores[os.getpid() % len(cores)]})
    except OSError:
        pass


def _path(request: h11.Request) -> str:
    return request.target.partition(b"?")[0].decode("latin-1")


def _is_git(fields: dict[bytes, bytes]) -> bool:
    return fields.get(b"user-agent", b"").startswith(b"git")


def _cleaned(request: h11.Request) -> Headers:
    upgrades = [value.lower() for name, value in request.headers if name == b"upgrade"]
    dropped = _DROPPED if upgrades in ([], [b"websocket"]) else (*_DROPPED, b"upgrade", b"connection")
    kept = [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
    return [*kept, (b"Accept-Encoding", b"identity")]


def _reusable(side: Peer) -> bool:
    return side.http.our_state is side.http.their_state is h11.DONE and not (side.out or side.shut)


def _is_idle(upstream: Peer) -> bool:
    """Whether a kept connection is still open, and has sent nothing that was not asked for."""
    try:
        return not upstream.http.trailing_data[0] and upstream.read() is None
    except OSError:
        return False
