"""A published port, as people write it: PORT, or HOST_PORT:SESSION_PORT."""

from typing import NamedTuple

from agentuser.errors import usage

Port = int | str


class PortPair(NamedTuple):
    host: int
    inside: int

    @property
    def written(self) -> Port:
        return self.host if self.host == self.inside else f"{self.host}:{self.inside}"


def parse(given: object) -> PortPair:
    parts = str(given).strip().split(":") if type(given) in (int, str) else []
    if not 0 < len(parts) < 3 or not all(
        part.isascii() and part.isdigit() and len(part) < 10 for part in parts
    ):
        raise usage(f"'{str(given)[:40]}' is not a port", "write it like 5173, or 5174:5173 for your 5174")
    for number in map(int, parts):
        if not 0 < number < 65536:
            raise usage(f"{number} is not a port", "use a number from 1 to 65535")
    return PortPair(int(parts[0]), int(parts[-1]))
