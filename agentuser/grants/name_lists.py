"""The lists of secret and protected names: the packaged ones, the host's and the owner's.

A typo in the owner's file must not keep access from being taken away, nor open what the file closed. So the
last version that could be read is kept with the state, and stands in for it.
"""

from typing import TYPE_CHECKING

from agentuser import layout
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import opening
from agentuser.store import grants

if TYPE_CHECKING:
    from agentuser.model.lists import Lists


def load(ctx: Context) -> "Lists":
    try:
        check(ctx)
    except Error as error:
        ctx.notice_once(f"{error.message}; its last good version is used", error.hint)
    return _parse(ctx, grants.owners_lists(ctx.store))


def check(ctx: Context) -> None:
    """Before access is given."""
    if (own := opening.list_files(ctx.owner)) != grants.owners_lists(ctx.store):
        _parse(ctx, own)
        grants.set_owners_lists(ctx.store, own)


def _parse(ctx: Context, own: list[tuple[str, bytes]]) -> "Lists":
    from agentuser.model import lists  # most launches walk nothing

    hosts = [] if ctx.host_lists is None else [(f"{layout.CONFIG_DIR}/paths.toml", ctx.host_lists)]
    return lists.parse([opening.packaged_lists(), *hosts, *own])
