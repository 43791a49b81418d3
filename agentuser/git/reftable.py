"""git's binary store of refs, as its Documentation/technical/reftable describes it.

git itself is not asked: it must not run in a draft, and it cannot read a snapshot. An agent may have written
every byte, so all work is bounded.
"""

import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping

_MAGIC = b"REFT"
_HEADER_SIZES = {1: 24, 2: 28}  # by version. The second also names its hash
_SHA256 = b"s256"
_FOOTER_REST = 44  # after its copy of the header: five positions and a CRC-32
_REFS, _LOGS = b"r", b"g"  # types of blocks. The others are indexes
_DELETED, _OBJECT, _PEELED, _SYMBOLIC = range(4)  # types of ref records. A log record is 0 or 1 too
_BLOCK_SIZE = 4096
_MAX_WORK = 64 << 20  # bytes of tables, inflated blocks and whole keys, all together
_NOT_PADDING = re.compile(rb"[^\0]")


def read(tables: Iterable[bytes], logged: str) -> tuple[dict[str, str], list[str]]:
    """From a stack of tables, oldest first: each ref's value, and the reflog of `logged`, newest first.

    A symbolic ref has the name of its target as its value. Raises ValueError for what is no reftable.
    """
    stack = _Stack(os.fsencode(logged) + b"\0")
    for table in tables:
        stack.add(table)
    refs = {os.fsdecode(name): value for name, value in stack.refs.items() if value}
    return refs, [value for _, value in sorted(stack.log.items()) if value]


def table_with_head(head: str, newest: bytes) -> bytes:
    """A table to put on the stack that ends with `newest`. It sets HEAD to a ref's name or to an object."""
    return table_with({"HEAD": head}, newest)


def name_of(table: bytes) -> str:
    """A file name for it, in git's own form."""
    return "0x{0:012x}-0x{0:012x}-{1:08x}.ref".format(int.from_bytes(table[16:24], "big"), zlib.crc32(table))


def table_with(updates: Mapping[str, str | None], newest: bytes) -> bytes:
    """The same for any refs, in one block. None deletes a ref."""
    records = b""
    for name, value in sorted((os.fsencode(name), value) for name, value in updates.items()):
        if value is None:
            kind, raw = _DELETED, b""
        elif value.startswith("refs/"):
            kind, raw = _SYMBOLIC, _to_varint(len(target := os.fsencode(value))) + target
        else:
            kind, raw = _OBJECT, bytes.fromhex(value)
        records += b"\0" + _to_varint(len(name) << 3 | kind) + name + b"\0" + raw
    number = (int.from_bytes(newest[16:24], "big") + 1).to_bytes(8, "big")
    block_size = (len(records) // _BLOCK_SIZE + 2 * (len(records) > _BLOCK_SIZE // 2) or 1) * _BLOCK_SIZE
    header = newest[:5] + block_size.to_bytes(3, "big") + 2 * number + newest[24 : _header_size(newest)]
    start = len(header) + 4
    body = records + start.to_bytes(3, "big") + (1).to_bytes(2, "big")
    footer = header + bytes(_FOOTER_REST - 4)
    block = _REFS + (start + len(body)).to_bytes(3, "big") + body
    return header + block + footer + zlib.crc32(footer).to_bytes(4, "big")


class _Block:
    """The records of one block, read from front to back."""

    def __init__(self, body: bytes) -> None:
        restarts = int.from_bytes(body[-2:], "big")
        self._raw, self._at = body[: -2 - 3 * restarts], 0

    def records(self) -> Iterator[tuple[bytes, int]]:
        """Each record's key and type. The caller reads its value before it asks for the next."""
        key = b""
        while self._at < len(self._raw):
            shared, rest = self.varint(), self.varint()
            key = key[:shared] + self.take(rest >> 3)
            yield key, rest & 7

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._raw):
            raise ValueError("a reftable's record is cut short")
        return self._raw[self._at - size : self._at]

    def text(self) -> bytes:
        return self.take(self.varint())

    def varint(self) -> int:
        value = -1
        for _ in range(10):
            byte = self.take(1)[0]
            value = (value + 1) << 7 | byte & 0x7F
            if byte < 0x80:
                return value
        raise ValueError("a reftable's number is too long")


class _Stack:
    """What the tables so far amount to. A deleted record has an empty value."""

    def __init__(self, log_prefix: bytes) -> None:
        self.refs: dict[bytes, str] = {}
        self.log: dict[bytes, str] = {}  # the later an entry, the lower its key
        self._log_prefix, self._room, self._id_size = log_prefix, _MAX_WORK, 0

    def add(self, table: bytes) -> None:
        self._spend(len(table))
        at = size = _header_size(table)
        self._id_size = 32 if table[24:size] == _SHA256 else 20
        end, start = len(table) - size - _FOOTER_REST, 0  # the first block's length counts the header too
        if end < size or zlib.crc32(table[end:-4]) != int.from_bytes(table[-4:], "big"):
            raise ValueError("a reftable is cut short")
        while at < end:
            kind, length = table[at : at + 1], start + int.from_bytes(table[at + 1 : at + 4], "big") - at - 4
            if length < 2:
                raise ValueError("a reftable's block is damaged")
            if kind == _LOGS:
                at = self._read_logs(table, at + 4, length)
            else:
                if kind == _REFS:
                    self._read_refs(_Block(table[at + 4 : at + 4 + length]))
                at += 4 + length
            at = start = found.start() if (found := _NOT_PADDING.search(table, at, end)) else end

    def _read_refs(self, block: _Block) -> None:
        for name, kind in block.records():
            self._spend(len(name) + 100)
            block.varint()  # when it was updated
            if kind == _SYMBOLIC:
                self.refs[name] = os.fsdecode(block.text())
            elif kind in (_DELETED, _OBJECT, _PEELED):  # which is also how many ids follow
                self.refs[name] = block.take(kind * self._id_size)[: self._id_size].hex()
            else:
                raise ValueError("a reftable's record is of an unknown type")

    def _read_logs(self, table: bytes, at: int, length: int) -> int:
        """Returns where the block ends, which only inflating it tells."""
        self._spend(length + _BLOCK_SIZE)
        inflater, packed = zlib.decompressobj(), table[at : at + 2 * length + _BLOCK_SIZE]
        try:
            block = _Block(inflater.decompress(packed, length + 1))
        except zlib.error as error:
            raise ValueError(f"a reftable's log is damaged: {error}") from None
        if not inflater.eof:
            raise ValueError("a reftable's log is cut short")
        for key, kind in block.records():
            self._spend(len(key) + 100)
            value = ""
            if kind != _DELETED:
                value = block.take(2 * self._id_size)[self._id_size :].hex()
                _name, _email, _time, _zone = block.text(), block.text(), block.varint(), block.take(2)
                block.text()  # the message
            if key.startswith(self._log_prefix):
                self.log[key] = value
        return at + len(packed) - len(inflater.unused_data)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError("the reftables are too large")


def _header_size(table: bytes) -> int:
    if table[:4] != _MAGIC or (version := int.from_bytes(table[4:5], "big")) not in _HEADER_SIZES:
        raise ValueError("not a reftable")
    return _HEADER_SIZES[version]


def _to_varint(value: int) -> bytes:
    digits = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        digits.append(0x80 | value & 0x7F)
    return bytes(reversed(digits))
