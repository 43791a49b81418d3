"""Requests about secrets. No result holds a value."""

import json

from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.model import issuers, names, secrets
from agentuser.model.records import Agent
from agentuser.model.secrets import Secret
from agentuser.network import requests as network
from agentuser.protocol import requests, results
from agentuser.running import control
from agentuser.store import agents, tokens
from agentuser.tokens import renewer
from agentuser.tokens.requests import find_secret, recover

MAX_SECRETS = 200


def add(ctx: Context, request: requests.SecretAdd) -> results.SecretAddResult:
    name, issuer, variable = request.name, request.issuer, request.variable
    header = secrets.check_header(request.header)
    secret = Secret(
        id=0,
        session=None,
        name=names.check_name(name, "secret"),
        settings=json.dumps(issuers.check_settings(issuer, dict(request.settings))),
        hosts=" ".join(secrets.check_hosts(list(request.hosts), issuer)),
        local=request.local,
        env=variable and secrets.check_variable(variable),
        header=header,
        username=secrets.check_username(request.username, header),
        issuer=issuer,
        value=secrets.check_value(request.value, issuer, header),
        rotated="",
    )
    network.check_hosts(ctx, secret.hosts.split())
    if issuer == secrets.SSH and (variable or header != secrets.BEARER):
        raise usage("an SSH certificate has no variable and no header", "leave out --env and --header")
    stored = {other.name: other for other in tokens.stored_secrets(ctx.store)}
    old = stored.get(name)
    if old is None and len(stored) >= MAX_SECRETS:
        raise Error(
            f"an owner can have at most {MAX_SECRETS} secrets", "remove one with `agentuser secret remove`"
        )
    changed = old is None or secret != old._replace(id=0, rotated="")
    if changed and issuer != secrets.FIXED:
        renewer.check(ctx, secret)
    if changed and not request.dry_run:
        if old:
            _replace(ctx, old, secret)
        else:
            tokens.add_secret(ctx.store, secret)
    return {"changed": changed, "secret": _shown(secret)}


def remove(ctx: Context, request: requests.SecretRemove) -> results.SecretRemoveResult:
    name = request.name
    old = find_secret(ctx, name)
    with ctx.store:  # so that no token is issued in between
        holders = _holders(ctx, old) if old else []
        if old and not request.dry_run:
            tokens.delete_secret(ctx.store, old.id)
    if old and not request.dry_run:
        _tell(ctx, holders)
    return {"changed": old is not None, "name": name, "revoked": [agent.name for agent in holders]}


def list_secrets(ctx: Context, request: requests.SecretList) -> results.SecretListResult:
    return {"secrets": [_shown(secret) for secret in tokens.stored_secrets(ctx.store)]}


def _replace(ctx: Context, old: Secret, new: Secret) -> None:
    """Tokens go on with a new value, but not for new hosts: those would be outlets that nobody issued."""
    same_reach = (old.hosts, old.local, old.issuer) == (new.hosts, new.local, new.issuer)
    with ctx.store:
        holders = _holders(ctx, old)
        if (old.issuer, old.value, old.settings) != (new.issuer, new.value, new.settings):
            tokens.disown_credentials(ctx.store, old)
        tokens.replace_secret(ctx.store, old, new)
        if not same_reach:
            tokens.delete_secrets_tokens(ctx.store, old.id)
    if holders and not same_reach:
        ctx.notice(
            f"the hosts or the issuer of '{old.name}' changed, so its tokens were revoked",
            f"agentuser token issue {old.name} -a {holders[0].name}",
        )
    _tell(ctx, holders)


def _holders(ctx: Context, secret: Secret) -> list[Agent]:
    uids = tokens.holders(ctx.store, secret.id)
    return [agent for agent in agents.every(ctx.store) if agent.uid in uids]


def _tell(ctx: Context, holders: list[Agent]) -> None:
    for agent in holders:
        control.refresh(ctx, agent)
    recover(ctx)
    tokens.erase_deleted(ctx.store)


def _shown(secret: Secret) -> results.SecretInfo:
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
