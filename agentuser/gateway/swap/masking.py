"""Blotting real credentials out of replies. A mask is as long as what it hides, so lengths stay true."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable
from urllib.parse import quote

SHORTEST = 4  # anything shorter occurs by chance, and masking it would corrupt every reply

_CONTROL = re.compile(rb"[\x00-\x1f]")


def forms(secret: bytes) -> set[bytes]:
    """The ways in which servers commonly write a value back."""
    escaped = json.dumps(secret.decode(errors="replace"))[1:-1].encode()
    found = {
        secret,
        escaped,
        escaped.replace(b"/", b"\\/"),
        quote(secret).encode(),
        quote(secret, "").encode(),
    }
    for shift in range(3):  # the characters that depend on the secret alone, wherever it starts
        text = b64encode(bytes(shift) + secret)[(shift * 4 + 2) // 3 : (shift + len(secret)) * 4 // 3]
        found |= {text, text.replace(b"+", b"-").replace(b"/", b"_")}
    return {form for form in found if len(form) >= SHORTEST} if len(secret) >= SHORTEST else set()


class Mask:
    def __init__(self, needles: Iterable[bytes]) -> None:
        self._needles = sorted(needles, key=len, reverse=True)
        self._reach = len(self._needles[0]) - 1 if self._needles else 0
        self._tail = b""  # the stream's last bytes, as they came
        self.held = b""  # those of them that were not passed on yet, masked

    def whole(self, data: bytes) -> bytes:
        """Each needle is looked for in the original, since masking one could break up another."""
        masked = None
        for needle in self._needles:
            at = data.find(needle)
            while at >= 0:
                masked = masked or bytearray(data)
                masked[at : at + len(needle)] = b"*" * len(needle)
                at = data.find(needle, at + 1)
        return data if masked is None else bytes(masked)

    def feed(self, data: bytes) -> bytes:
        """What can be passed on now: all but the end of an unfinished line.

        How much is held does not depend on whether it looks like the secret. If it did, an agent that
        can have its guesses echoed would learn the secret one byte at a time.
        """
        raw = self._tail + data
        masked = self.whole(raw)
        again = masked[len(self._tail) - len(self.held) : len(self._tail)]
        earlier = bytes(old if old == ord("*") else new for old, new in zip(self.held, again, strict=True))
        masked = earlier + masked[len(self._tail) :]
        self._tail = _CONTROL.split(raw[max(len(raw) - self._reach, 0) :])[-1]
        return self._keep(masked, len(self._tail))

    def pause(self) -> bytes:
        """The sender has paused in mid-line: pass on all but what may begin a secret."""
        starts = (
            size
            for size in range(len(self._tail), 0, -1)
            if any(needle.startswith(self._tail[-size:]) for needle in self._needles)
        )
        return self._keep(self.held, next(starts, 0))

    def flush(self) -> bytes:
        return self._keep(self.held, 0)

    def _keep(self, masked: bytes, size: int) -> bytes:
        cut = max(len(masked) - size, 0)
        self.held = masked[cut:]
        return masked[:cut]
