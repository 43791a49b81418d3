"""Reading git's index, for where git itself must not run."""

from collections.abc import Iterator

MAX_SIZE = 64 << 20

_STAT_SIZE = 40
_MODE = slice(24, 28)
_EXTENDED, _NAME_LENGTH = 0x4000, 0xFFF
_MAX_NAME = 8192


def entries(raw: bytes, hash_size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each path, with its mode, object and flags. Raises ValueError for what is no index."""
    version, count = int.from_bytes(raw[4:8], "big"), int.from_bytes(raw[8:12], "big")
    if raw[:4] != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    start, name = 12, b""
    for _ in range(count):
        at = start + _STAT_SIZE + hash_size
        flags = int.from_bytes(raw[at : at + 2], "big")
        at += 4 if flags & _EXTENDED else 2
        staged = raw[start : start + _STAT_SIZE][_MODE] + raw[start + _STAT_SIZE : at]
        kept = b""
        if version == 4:  # a name is what it shares with the one before, and the rest
            dropped, at = _number(raw, at)
            kept = name[: len(name) - dropped]
        end = raw.index(b"\0", at)
        name = kept + raw[at:end]
        if min(len(name), _NAME_LENGTH) != flags & _NAME_LENGTH or len(name) > _MAX_NAME:
            raise ValueError("not an index")
        start = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
        yield name, staged


def hash_size(raw: bytes) -> int:
    """SHA-1's or SHA-256's, whichever makes sense of the first entries."""
    try:
        for _ in zip(range(8), entries(raw, 20), strict=False):
            pass
    except ValueError:
        return 32
    return 20


def same(one: bytes | None, other: bytes | None) -> bool:
    """Whether they stage the same. `git status` rewrites an index only to note its files' times."""
    if one is None or other is None:
        return False
    try:
        pairs = zip(entries(one, hash_size(one)), entries(other, hash_size(other)), strict=True)
        return all(left == right for left, right in pairs)
    except ValueError:
        return False


def _number(raw: bytes, at: int) -> tuple[int, int]:
    value = -1
    for count, byte in enumerate(raw[at : at + 4], 1):
        value = (value + 1) << 7 | byte & 0x7F
        if byte < 0x80:
            return value, at + count
    raise ValueError("not an index")
