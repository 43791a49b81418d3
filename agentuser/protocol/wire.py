"""Typed messages between agentuser's own processes: length-prefixed JSON objects, with descriptors."""

import functools
import json
import socket
import types
from collections.abc import Mapping, Sequence
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

from agentuser.errors import Error, usage

MAX_REQUEST = 4 << 20  # twice what the kernel usually allows for a command's arguments
MAX_REPLY = 256 << 20
MAX_FDS = 64  # in one message
_FDS_SPACE = socket.CMSG_LEN(MAX_FDS * 4)

# A plain `str` field is fit for a system call and for SQLite. This one may hold anything, even NUL.
AnyText = Annotated[str, "unchecked"]


@dataclass_transform()
class Message:
    """Its annotations are its fields, as in a dataclass, which would cost each launch 15 ms to import.

    Its `tag` is its name on the wire and on disk, so a class can be renamed without changing either.
    A class without one only groups others, and cannot be sent.
    """

    TAG: ClassVar[str] = ""
    FIELDS: ClassVar[dict[str, Any]] = {}
    FAMILY: ClassVar[dict[str, type["Message"]]] = {}  # the class and all that derive from it, by tag

    def __init_subclass__(cls, tag: str = "") -> None:
        super().__init_subclass__()
        own = {name: kind for name, kind in cls.__annotations__.items() if not name.isupper()}
        cls.TAG, cls.FIELDS, cls.FAMILY = tag, cls.FIELDS | own, {}
        for base in cls.__mro__:
            if tag and issubclass(base, Message):
                base.FAMILY[tag] = cls

    def __init__(self, *values: Any, **named: Any) -> None:
        named.update(zip(self.FIELDS, values, strict=False))
        for name in self.FIELDS:
            vars(self)[name] = named[name] if name in named else getattr(self, name)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)


M = TypeVar("M", bound=Message)


class Failure(Message, tag="Failure"):
    """May come in place of any message. Receiving it raises."""

    error: AnyText
    hint: AnyText
    code: int


class Done(Message, tag="Done"):
    """A reply that has nothing to say."""


def failure(error: Error) -> Failure:
    return Failure(error.message, error.hint, error.code)


def parse(body: bytes, family: type[M]) -> M:
    """A message of that class or of one derived from it, checked field by field."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if type(fields) is not dict:
        raise usage("a message is not a JSON object")
    if fields.get("type") == Failure.TAG:
        failed = _message(fields, Failure)
        raise Error(failed.error, failed.hint, failed.code)
    return _message(fields, family)


def _message(fields: dict[str, Any], family: type[M]) -> M:
    name = fields.pop("type", None)
    kind: Any = family.FAMILY.get(name) if type(name) is str else None
    if kind is None:
        raise usage("a message is of no kind that is expected here", "run `sudo agentuser setup` to update")
    for field in kind.FIELDS:
        if field not in fields and not hasattr(kind, field):
            raise usage(f"the message {name} lacks its field '{field}'")
    for field, value in fields.items():
        try:
            fields[field] = _value(value, kind.FIELDS[field])
        except (KeyError, ValueError):
            raise usage(f"the message {name} has a bad field '{field[:60]}'") from None
    message: M = kind(**fields)
    return message


@functools.cache
def _origin_and_parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def _value(value: Any, kind: Any) -> Any:
    """Raises ValueError unless the value is of that very type. Tuples travel as lists."""
    (origin, parts), found = _origin_and_parts(kind), type(value)
    if found is kind is str:
        if b"\0" not in value.encode(errors="surrogateescape"):
            return value
    elif found is int and kind in (int, float):
        if abs(value) < 1 << 62:
            return value
    elif (
        found is kind
        or kind is object
        or (found is str and kind == AnyText)
        or (origin is Literal and found is str and value in parts)
    ):
        return value
    elif origin in (types.UnionType, Union):
        return _value(value, found if found in parts else parts[0])
    elif found is list and origin in (list, Sequence):
        return [_value(item, parts[0]) for item in value]
    elif found is list and origin is tuple:
        return tuple(_value(item, part) for item, part in zip(value, parts, strict=True))
    elif found is list and hasattr(kind, "_fields"):
        return kind(*_value(value, tuple[*kind.__annotations__.values()]))  # type: ignore[misc]
    elif found is dict and origin in (dict, Mapping):
        return {_value(key, parts[0]): _value(item, parts[1]) for key, item in value.items()}
    elif found is dict and origin is None and issubclass(kind, Message):
        return _message(value, kind)
    raise ValueError


def encode(message: Message) -> bytes:
    body = json.dumps(message, default=lambda inner: {"type": inner.TAG, **vars(inner)}).encode()
    return len(body).to_bytes(4, "big") + body


class Channel:
    """One end of a Unix stream socket. Descriptors that arrive are appended to `fds`."""

    def __init__(self, sock: socket.socket, limit: int = MAX_REQUEST) -> None:
        self.sock = sock
        self.limit = limit
        self.fds: list[int] = []

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        left, right = socket.socketpair()
        return cls(left), cls(right)

    @classmethod
    def on(cls, fd: int) -> "Channel":
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.sock.close()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        frame = encode(message)
        sent = socket.send_fds(self.sock, [frame], fds) if fds else 0
        if sent < len(frame):
            self.sock.sendall(frame[sent:], socket.MSG_NOSIGNAL)

    def tell(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Send to a peer that may be gone, where the work goes on either way."""
        try:
            self.send(message, fds)
        except OSError:
            pass

    def receive(self, family: type[M]) -> M | None:
        """The next message, or None when the peer is gone."""
        body = self.receive_body()
        return None if body is None else parse(body, family)

    def receive_body(self) -> bytes | None:
        """After an error from here, the stream is out of step and of no more use."""
        header = self._read(4)
        if header is None:
            return None
        size = int.from_bytes(header, "big")
        if size > self.limit:
            raise Error(f"a message of {size} bytes is over the limit of {self.limit}")
        return self._read(size)

    def take_fds(self) -> list[int]:
        fds, self.fds = self.fds, []
        return fds

    def _read(self, size: int) -> bytes | None:
        data = bytearray()
        while len(data) < size:
            try:
                # socket.recv_fds drops its flags, and so would need a call for each descriptor.
                chunk, extras, flags, _ = self.sock.recvmsg(
                    size - len(data), _FDS_SPACE, socket.MSG_CMSG_CLOEXEC
                )
            except ConnectionError:
                return None
            for level, kind, numbers in extras:
                if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                    self.fds += memoryview(numbers).cast("i")
            if len(self.fds) > MAX_FDS or flags & socket.MSG_CTRUNC:
                raise Error(f"more than {MAX_FDS} descriptors were sent")
            if not chunk:
                return None
            data += chunk
        return bytes(data)
