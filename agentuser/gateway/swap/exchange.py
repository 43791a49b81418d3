"""One swapped request and its masked reply."""

import select
import zlib
from collections.abc import Callable

import h11

from agentuser.gateway.connection import Outbound, Refusal
from agentuser.gateway.swap import peer
from agentuser.gateway.swap.masking import Mask
from agentuser.gateway.swap.peer import Peer
from agentuser.gateway.swap.permit import RequestRefused
from agentuser.model import traffic

_PAUSE = 0.05  # seconds of silence in mid-line after which held bytes are passed on
_RECHECK = 0.5  # seconds between looks at the token while a request is idle
_OF_PACKED_BODY = (b"content-encoding", b"content-length")
_END = h11.EndOfMessage()  # without trailers, which are neither checked nor masked


class Exchange:
    """Moves both ways at once, since a server may answer while it still reads."""

    def __init__(
        self, connection: Outbound, client: Peer, upstream: Peer, mask: Mask, fresh: bool, is_head: bool
    ) -> None:
        self._connection, self._client, self._upstream, self._mask = connection, client, upstream, mask
        self._fresh, self._is_head = fresh, is_head
        self._inflater: zlib._Decompress | None = None
        self._inflating = False
        self._switched = False
        self._paused = False
        self._client_left = False

    def run(self, allowed: Callable[[], bool]) -> None:
        client, upstream = self._client, self._upstream
        while client.out or not self._answered:
            if not allowed():
                raise Refusal("closed: its token or grant has ended")
            moved = self._upload()
            try:
                self._connection.sent += (sent := upstream.flush())
            except OSError:  # its reply may say why
                upstream.shut, sent = True, 1
            moved |= self._download()
            self._connection.received += (received := client.flush())
            if not (moved or sent or received):
                self._wait()

    @property
    def _answered(self) -> bool:
        if self._switched:
            return self._upstream.at_end
        return self._client.http.our_state not in (h11.SEND_RESPONSE, h11.SEND_BODY)

    @property
    def _uploading(self) -> bool:
        client = self._client
        more = not client.at_end if self._switched else client.http.their_state is h11.SEND_BODY
        return more and not self._upstream.full

    @property
    def _downloading(self) -> bool:
        return not (self._answered or self._client.full)

    def _wait(self) -> None:
        client, upstream = self._client, self._upstream
        sending = not client.at_end if self._switched else client.http.their_state is h11.SEND_BODY
        if not sending and (self._client_left or client.at_end):
            upstream.half_close()  # so that a server stops streaming to a client that has gone
        interests = {client: select.POLLIN if self._uploading else 0}
        if not (sending or self._client_left):
            interests[client] = select.POLLRDHUP
        if self._downloading or upstream.out:
            interests[upstream] = select.POLLIN if self._downloading else 0
        holding = bool(self._mask.held) and self._downloading and not self._paused
        events = peer.wait(interests, _PAUSE if holding else _RECHECK)
        own = events.get(client.sock.fileno(), 0)
        if own & (select.POLLERR | select.POLLHUP):
            raise ConnectionResetError
        self._client_left |= bool(own & select.POLLRDHUP)
        if holding and not events:
            self._paused = True
            self._pass_on(self._mask.pause())

    def _upload(self) -> bool:
        client, upstream, moved = self._client, self._upstream, False
        while self._uploading:
            if self._switched:
                if (data := client.read()) is None:
                    break
                upstream.out += data
            else:
                try:
                    event = client.event()
                except h11.RemoteProtocolError:
                    raise RequestRefused(403, "the request's body is malformed or cut short") from None
                if event is None:
                    break
                upstream.put(event if isinstance(event, h11.Data) else _END)
            moved = True
        return moved

    def _download(self) -> bool:
        moved = False
        try:
            while self._downloading and self._download_piece():
                moved, self._paused = True, False
        except (h11.ProtocolError, zlib.error, OSError) as error:
            if not self._fresh and (self._upstream.at_end or isinstance(error, OSError)):
                raise ConnectionResetError from None  # it may have closed when idle; clients retry that
            # h11's own message would quote the reply.
            raise RequestRefused(
                502, f"{traffic.FAILED}: the server's reply is malformed or cut short"
            ) from None
        return moved

    def _download_piece(self) -> bool:
        if self._switched:
            data = self._upstream.read()
            self._client.out += self._mask.feed(data) + self._mask.flush() if data else b""
            return data is not None
        if self._inflater and self._inflating:
            self._take(self._inflater.unconsumed_tail)
            return True
        event = self._upstream.event()
        if isinstance(event, h11.Data):
            self._take(bytes(event.data))
        elif isinstance(event, h11.EndOfMessage):
            self._pass_on(self._mask.flush())
            self._client.put(_END)
        elif isinstance(event, h11.Response | h11.InformationalResponse):
            self._begin_reply(event)
        elif event is not None:
            raise ConnectionResetError
        return event is not None

    def _begin_reply(self, reply: h11.Response | h11.InformationalResponse) -> None:
        client, mask = self._client, self._mask.whole
        headers = reply.headers.raw_items()
        codings = [value.lower() for name, value in headers if name.lower() == b"content-encoding"]
        if self._is_head or reply.status_code in (204, 304):
            pass  # it names the coding of a body that does not follow
        elif codings in ([b"gzip"], [b"deflate"]) and reply.status_code != 206:  # although none was asked for
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            headers = [pair for pair in headers if pair[0].lower() not in _OF_PACKED_BODY]
        elif set(codings) - {b"identity", b""}:
            raise RequestRefused(
                502, f"{traffic.FAILED}: the server's reply is compressed, so it cannot be checked"
            )
        head = b"\n".join([reply.reason, *map(b"\n".join, headers)])
        # Rebuilt only when it must be, since h11 takes long to check headers.
        if self._inflater or mask(head) != head or reply.http_version != b"1.1":
            headers = [(mask(name), mask(value)) for name, value in headers]
            reply = type(reply)(status_code=reply.status_code, headers=headers, reason=mask(reply.reason))
        if isinstance(reply, h11.Response) or client.http.their_http_version == b"1.1":
            client.put(reply)
        if reply.status_code == 101:
            self._switched = True
            self._upstream.out += client.http.trailing_data[0]
            client.out += self._mask.feed(self._upstream.http.trailing_data[0]) + self._mask.flush()

    def _take(self, data: bytes) -> None:
        if self._inflater:
            data = self._inflater.decompress(data, peer.CHUNK)
            self._inflating = len(data) == peer.CHUNK
            if self._inflater.unused_data:
                raise zlib.error
        self._pass_on(self._mask.feed(data))

    def _pass_on(self, data: bytes) -> None:
        if data:
            self._client.put(h11.Data(data=data))
