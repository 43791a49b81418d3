"""Making an ordinary `.git` folder from a copy of a linked worktree's or a submodule's.

gitrepository-layout(5) says which files all worktrees share, and which each has for itself.
"""

import os
from contextlib import suppress

from agentuser.git import config_format, lfs, refs, reftable, repository
from agentuser.git.repository import Repository
from agentuser.linux import files, opening

_SHARED = {"config", "hooks", "objects", "packed-refs", "refs", "reftable", "rr-cache", "shallow", lfs.FOLDER}
_MIXED = {"info", "logs"}
_OWN_IN_SHARED = {"info/sparse-checkout", "logs/HEAD", "refs/bisect", "refs/rewritten", "refs/worktree"}
_OF_OTHERS = {"worktrees", "modules"}
_LINKS = {"commondir", "gitdir", "locked"}
_TABLES = "reftable/tables.list"


def parts(git: Repository) -> list[tuple[str, set[str]]]:
    """The folders to copy into the new one, each with the paths that are to be left out."""
    if (common := git.common()) == git.folder:
        return [(common, _OF_OTHERS)]
    return [
        (common, set(os.listdir(common)) - _SHARED - _MIXED | _OWN_IN_SHARED),
        (git.folder, _SHARED | _OF_OTHERS | _LINKS | {"logs/refs"}),
    ]


def finish(git: Repository, copy: int) -> None:
    """In the open folder with those copies, which no agent has had yet: set what told git where it was."""
    for name in repository.CONFIGS:
        with suppress(FileNotFoundError):
            settings = config_format.parse(os.fsdecode(_read(copy, name)))
            kept = {
                key: given for key, given in settings.items() if key not in ("core.worktree", "core.bare")
            }
            _replace(copy, name, os.fsencode(config_format.render(kept)))
    if git.common() != git.folder and os.path.exists(f"{git.folder}/{_TABLES}"):

        def text_of(name: str, most: int) -> str:
            return (opening.read_plain(f"{git.folder}/{name}", most) or b"").decode(errors="surrogateescape")

        listed = _read(copy, _TABLES).decode().split()
        try:
            table = reftable.table_with_head(
                refs.read_all((), text_of)["HEAD"], _read(copy, f"reftable/{listed[-1]}")
            )
        except (ValueError, LookupError):
            raise OSError(0, "its refs are damaged", git.folder) from None
        _replace(copy, "reftable/head.ref", table)
        _replace(copy, _TABLES, "\n".join([*listed, "head.ref", ""]).encode())


def _read(folder: int, path: str) -> bytes:
    with open(files.open_exact(path, os.O_RDONLY, dir_fd=folder), "rb") as file:
        return file.read()


def _replace(folder: int, path: str, content: bytes) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path, dir_fd=folder)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as file:
        file.write(content)
