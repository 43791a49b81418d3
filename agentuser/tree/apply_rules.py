"""Where the owner's keys really are."""

import os


def secret_places(home: str, relative: list[str]) -> frozenset[str]:
    return frozenset(os.path.realpath(f"{home}/{path}") for path in relative)
