"""The lists of secret and protected names: the packaged ones, the host's and the owner's.

A typo in the owner's file must not keep access from being taken away, nor open what the file closed. So the
last version that could be read is kept with the state, and stands in for it.
"""

import functools
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from agentuser import layout
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.linux import opening
from agentuser.model.owner import Owner
from agentuser.store import grants

if TYPE_CHECKING:
    from agentuser.model.lists import Lists
    from agentuser.tree.classify import Classifier


def classifier(ctx: Context, named: Collection[str] = ()) -> "Classifier":
    from agentuser.tree.classify import Classifier  # most launches classify nothing

    lists = load(ctx)
    in_home = (f"{ctx.owner.home}/{path}" for path in lists.home_secret)
    # Where the owner's keys really are, wherever symlinks have put them.
    places = {os.path.realpath(path) for path in in_home if os.access(path, os.F_OK, effective_ids=True)}
    return Classifier(lists, places, named)


def load(ctx: Context) -> "Lists":
    return _parse(*sources(ctx))


def sources(ctx: Context) -> list[tuple[str, bytes]]:
    """The name and the content of each file of lists."""
    try:
        check(ctx)
    except Error as error:
        ctx.notice_once(f"{error.message}; its last good version is used", error.hint)
    return _with_others(ctx, grants.owners_lists(ctx.store))


def check(ctx: Context) -> None:
    """Before access is given."""
    own = _list_files(ctx.owner)
    if added := _with_others(ctx, own)[1:]:
        _parse(*added, strictly=True)
    if own != grants.owners_lists(ctx.store):
        grants.set_owners_lists(ctx.store, own)


def _with_others(ctx: Context, own: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
    hosts = [] if ctx.host_lists is None else [(f"{layout.CONFIG_DIR}/paths.toml", ctx.host_lists)]
    return [packaged_lists(), *hosts, *own]


@functools.lru_cache(2)
def _parse(*files: tuple[str, bytes], strictly: bool = False) -> "Lists":
    from agentuser.model import lists  # most launches walk nothing

    return lists.parse(files, strictly)


@functools.cache
def packaged_lists() -> tuple[str, bytes]:
    """Cached, so that it can be read ahead where the owner cannot read the installation."""
    path = f"{layout.DATA_DIR}/paths.toml"
    with open(path, "rb") as file:
        return path, file.read()


def _list_files(owner: Owner) -> list[tuple[str, bytes]]:
    """The owner's additions to the name lists, if any."""
    path = f"{owner.home}/{layout.OWNER_CONFIG_DIR}/paths.toml"
    try:
        raw = opening.read_small(path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", "make it readable, or remove it") from None
    return [] if raw is None else [(path, raw)]
