"""Requests about secrets. No result holds a value."""

import json

from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.model import issuers, names, secrets
from agentuser.model.records import Agent
from agentuser.model.secrets import Secret
from agentuser.network import requests as net
from agentuser.protocol.wire import Message
from agentuser.session import control
from agentuser.store import queries
from agentuser.store import tokens as state
from agentuser.store.database import Store
from agentuser.tokens import renewer as keeper
from agentuser.tokens import requests as tokens

MAX_SECRETS = 200


def add(
    ctx: Context,
    *,
    name: str,
    value: str = "",
    hosts: list[str] | None = None,
    local: bool = False,
    variable: str = "",
    header: str = secrets.BEARER,
    username: str = "",
    issuer: str = secrets.FIXED,
    settings: dict[str, str] | None = None,
    dry_run: bool = False,
) -> Message:
    header = secrets.check_header(header)
    secret = Secret(
        id=0,
        owner=ctx.owner.uid,
        session=None,
        name=names.check_name(name, "secret"),
        settings=json.dumps(issuers.check_settings(issuer, settings or {})),
        hosts=" ".join(secrets.check_hosts(hosts or [], issuer)),
        local=local,
        env=variable and secrets.check_variable(variable),
        header=header,
        username=secrets.check_username(username, header),
        issuer=issuer,
        value=secrets.check_value(value, issuer, header),
        rotated="",
    )
    net.check_hosts(ctx, secret.hosts.split())
    if issuer == secrets.SSH and (variable or header != secrets.BEARER):
        raise usage("an SSH certificate has no variable and no header", "leave out --env and --header")
    stored = {other.name: other for other in state.stored_secrets(ctx.store, ctx.owner)}
    old = stored.get(name)
    if old is None and len(stored) >= MAX_SECRETS:
        raise Error(
            f"an owner can have at most {MAX_SECRETS} secrets", "remove one with `agentuser secret remove`"
        )
    changed = old is None or secret != old._replace(id=0, rotated="")
    if changed and issuer != secrets.FIXED:
        keeper.check(ctx.store, secret)
    if changed and not dry_run:
        if old:
            _replace(ctx, old, secret)
        else:
            state.insert(ctx.store, secret)
    return {"changed": changed, "secret": _shown(secret)}


def remove(ctx: Context, *, name: str, dry_run: bool = False) -> Message:
    old = tokens.find_secret(ctx, name)
    holders = _holders(ctx, old) if old else []
    if old and not dry_run:
        ctx.store.change("DELETE FROM secrets WHERE id = ?", old.id)
        _tell(ctx, holders)
    return {"changed": old is not None, "name": name, "revoked": [agent.name for agent in holders]}


def list_secrets(ctx: Context) -> Message:
    return {"secrets": [_shown(secret) for secret in state.stored_secrets(ctx.store, ctx.owner)]}


def purge(store: Store) -> None:
    """Erase every owner's secrets."""
    with store:
        store.change("DELETE FROM credentials")
        store.change("DELETE FROM secrets")
    state.erase_deleted(store)


def _replace(ctx: Context, old: Secret, new: Secret) -> None:
    """Tokens go on with a new value, but not for new hosts: those would be outlets that nobody issued."""
    holders = _holders(ctx, old)
    same_reach = (old.hosts, old.local, old.issuer) == (new.hosts, new.local, new.issuer)
    columns = {key: item for key, item in new._asdict().items() if key not in ("id", "rotated")}
    with ctx.store:
        if (old.issuer, old.value, old.settings) != (new.issuer, new.value, new.settings):
            state.disown_credentials(ctx.store, old)
        if (old.issuer, old.value) != (new.issuer, new.value):
            columns["rotated"] = ""
        assignments = ", ".join(f"{column} = ?" for column in columns)
        ctx.store.change(f"UPDATE secrets SET {assignments} WHERE id = ?", *columns.values(), old.id)
        if not same_reach:
            ctx.store.change("DELETE FROM tokens WHERE secret = ?", old.id)
    if holders and not same_reach:
        ctx.notice(
            f"the hosts or the issuer of '{old.name}' changed, so its tokens were revoked",
            f"agentuser token issue {old.name} -a {holders[0].name}",
        )
    _tell(ctx, holders)


def _holders(ctx: Context, secret: Secret) -> list[Agent]:
    uids = {token.agent for token, _ in state.tokens(ctx.store, "secret = ?", secret.id)}
    return [agent for agent in queries.agents(ctx.store, ctx.owner.uid) if agent.uid in uids]


def _tell(ctx: Context, holders: list[Agent]) -> None:
    for agent in holders:
        control.refresh(ctx, agent)
    tokens.settle(ctx)
    state.erase_deleted(ctx.store)


def _shown(secret: Secret) -> Message:
    return {
        "name": secret.name,
        "hosts": secret.hosts.split(),
        "local": bool(secret.local),
        "env": secret.env or None,
        "header": None if secret.issuer == secrets.SSH else secret.header,
        "username": secret.username or None,
        "issuer": secret.issuer,
        "settings": json.loads(secret.settings),
    }
