"""Files in memory, for the caller's side, which runs on any Python."""

import os


def memory_file(name: str) -> int:
    """uv's and conda's Pythons are built against a libc without memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import tempfile

    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())
