"""Paths as the owner types them."""

import os

from agentuser.errors import usage


def absolute(path: str | os.PathLike[str]) -> str:
    """Symlinks and `..` are left for the service to resolve, as the kernel would."""
    text = os.path.expanduser(path)
    if not text:
        raise usage("the path is empty", "use . for the current folder")
    whole = text if text.startswith("/") else f"{current()}/{text}"
    return "/" + "/".join(part for part in whole.split("/") if part not in ("", "."))


def current() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise usage("the current folder has been deleted", "cd to one that exists") from None
