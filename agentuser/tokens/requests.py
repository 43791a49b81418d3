"""Requests about tokens, and the tokens of single runs."""

import os
import time

from agentuser.agents import exposure
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.model import issuers, names, units
from agentuser.model import secrets as model
from agentuser.model.hosts import Rule
from agentuser.model.records import Agent
from agentuser.model.secrets import Secret, Token
from agentuser.network import requests as net
from agentuser.protocol import wire
from agentuser.protocol.wire import Message
from agentuser.session import control
from agentuser.store import queries, traffic
from agentuser.store import tokens as state
from agentuser.store.database import Store

RunKeys = dict[int, str]  # by the secret's id, the values that are kept in memory alone


def issue(
    ctx: Context,
    *,
    agent: str,
    secret: str,
    ttl: int | None = None,
    allow: list[str] | None = None,
    reveal: bool = False,
    renew: bool = False,
    accept_exposure: bool = False,
    dry_run: bool = False,
) -> Message:
    from agentuser.agents import accounts as lifecycle
    from agentuser.model.allow import parse

    source, rules = _secret(ctx, secret), "\n".join(parse(allow or []))
    _check_use(ctx, source, reveal, rules)
    seconds = _lifetime(ctx, ttl)
    found = ctx.existing(agent, dry_run)
    lasting = "agent = ? AND secret = ? AND tokens.session IS NULL"
    old = next((token for token, _ in state.tokens(ctx.store, lasting, found and found.uid, source.id)), None)
    if old and renew and not (rules or reveal):  # asking for more time must not widen a token
        rules, reveal = old.allow, bool(old.reveal)
    if old and (old.allow, old.reveal) == (rules, reveal) and ttl in (None, old.ttl):
        if not renew:
            return {"changed": False, "token": _shown(agent, old, source)}
        seconds = min(old.ttl, ctx.policy.max_token_ttl or old.ttl)
    elif found and not (old and _within(rules, reveal, old)):
        exposure.check_outlet(ctx, found, accept_exposure)
    token = Token(0, 0, None, source.id, _stand_in(), rules, reveal, seconds, time.time() + seconds)
    if not dry_run:
        found = found or lifecycle.ensure(ctx, agent)
        if old:
            # Running programs hold the stand-in in their environment, so it stays the same.
            _change(ctx, old, token._replace(id=old.id, agent=old.agent, value=old.value), source, renew)
        else:
            _add(ctx, token._replace(agent=found.uid), source)
        control.refresh(ctx, found)
    return {"changed": True, "token": _shown(agent, token, source)}


def revoke(ctx: Context, *, agent: str, secret: str, dry_run: bool = False) -> Message:
    """Takes the secret from single runs too."""
    found = ctx.existing(agent, dry_run)
    held = state.tokens(
        ctx.store, "agent = ? AND name = ?", found and found.uid, names.check_name(secret, "secret")
    )
    if found and held and not dry_run:
        ctx.store.change_many("DELETE FROM tokens WHERE id = ?", [(token.id,) for token, _ in held])
        control.refresh(ctx, found)
        settle(ctx)
        if any(token.reveal and not issuers.KINDS[source.issuer].revocable for token, source in held):
            ctx.notice(
                f"{agent} may still hold the real credential of '{secret}', which works until it expires"
            )
    return {"changed": bool(held), "agent": agent, "secret": secret}


def list_tokens(ctx: Context, *, agent: str | None = None) -> Message:
    agents = queries.agents(ctx.store, ctx.owner.uid) if agent is None else [ctx.existing(agent)]
    return {"tokens": [token for one in agents if one for token in describe(ctx.store, one)["tokens"]]}


def describe(store: Store, agent: Agent) -> Message:
    return {"tokens": [_shown(agent.name, *pair) for pair in state.tokens(store, "agent = ?", agent.uid)]}


def host_rules(store: Store, agent: int) -> list[tuple[Rule, str]]:
    """The hosts that the agent's tokens open, each with its secret's name."""
    held = state.tokens(store, "agent = ?", agent)
    return [(rule, secret.name) for _, secret in held for rule in model.rules(secret)]


def find_secret(ctx: Context, name: str) -> Secret | None:
    names.check_name(name, "secret")
    return next(
        (secret for secret in state.stored_secrets(ctx.store, ctx.owner) if secret.name == name), None
    )


def check_secrets(ctx: Context, names: list[str]) -> list[Secret]:
    """The secrets of `run --token`."""
    found = [_secret(ctx, name) for name in dict.fromkeys(names)]
    for secret in found:
        _check_use(ctx, secret, False, "")
    return found


def issue_for_run(
    ctx: Context,
    agent: Agent,
    session_id: int,
    secrets: list[str],
    keys: list[dict[str, str]],
    accept_exposure: bool,
) -> RunKeys:
    """A key has name, hosts, env and header. Without a value it stands for the secret with that variable."""
    if not (secrets or keys):
        return {}
    named = check_secrets(ctx, secrets)
    lasting = state.tokens(ctx.store, "agent = ? AND tokens.session IS NULL", agent.uid)
    wanted = named + _for_keys(ctx, session_id, keys, named, [secret for _, secret in lasting])
    if wanted and ctx.store.value("SELECT bare FROM sessions WHERE id = ?", session_id):
        if named:
            raise Error(
                "a --bare session has no gateway to swap a token", "use `agentuser token issue --reveal`"
            )
        ctx.notice("a --bare session has no gateway, so the agent gets no key", f"pass --env {wanted[0].env}")
        return {}
    if {secret.id for secret in wanted} - {token.secret for token, _ in lasting if not token.allow}:
        exposure.check_outlet(ctx, agent, accept_exposure)
    run_keys = {}
    for secret in wanted:
        value = _stand_in() if secret in named else _steady_stand_in(agent, secret)
        if secret.session:
            secret = secret._replace(id=state.insert(ctx.store, secret._replace(value="")))
            run_keys[secret.id] = secret.value
        _add(ctx, Token(0, agent.uid, session_id, secret.id, value, "", False, _lifetime(ctx), None), secret)
    return run_keys


def settle(ctx: Context) -> None:
    """Drop the tokens that are over, and revoke their credentials at the source."""
    over = """FROM tokens WHERE agent IN (SELECT uid FROM agents WHERE owner = ?)
              AND (expires <= ? OR session IN (SELECT id FROM sessions WHERE ended NOTNULL))"""
    if ctx.store.value(f"SELECT 1 {over}", ctx.owner.uid, time.time()):  # looking takes no write lock
        ctx.store.change(f"DELETE {over}", ctx.owner.uid, time.time())
    if state.drop_spent(ctx.store, ctx.owner.uid):
        from agentuser.tokens import renewer as keeper

        try:
            wire.checked(keeper.start_revoking(ctx.policy, ctx.owner.uid).result())
        except Error as error:
            ctx.notice(*keeper.not_revoked(error))


def before_destroy(ctx: Context, agent: Agent) -> None:
    if ctx.store.change("DELETE FROM tokens WHERE agent = ?", agent.uid):
        settle(ctx)


def _secret(ctx: Context, name: str) -> Secret:
    secret = find_secret(ctx, name)
    if secret is None:
        raise Error(
            f"{ctx.owner.name} has no secret '{name}'",
            f"see `agentuser secret list`, or store it with `agentuser secret add {name} --host HOST`",
        )
    return secret


def _for_keys(
    ctx: Context, session: int, keys: list[dict[str, str]], named: list[Secret], held: list[Secret]
) -> list[Secret]:
    """A token that the owner issued for the variable comes first: it may have been narrowed on purpose."""
    taken = {secret.env for secret in named + held}
    stored = state.stored_secrets(ctx.store, ctx.owner)
    found: dict[str, Secret] = {}
    for key in keys:
        variable, value = model.check_variable(key.get("env", "")), key.get("value", "").strip()
        name = names.check_name(key.get("name", ""), "secret")
        if variable in taken:
            continue
        taken.add(variable)
        if value:
            header = model.check_header(key.get("header") or model.BEARER)
            if fault := model.header_fault(value, header):
                raise Error(f"the key in {variable} {fault}", f"correct {variable}, or unset it")
            hosts = " ".join(model.check_hosts(key.get("hosts", "").split(), model.FIXED))
            name = name if name not in found else f"{name}.{variable}"
            place = (0, ctx.owner.uid, session, name, hosts, False)
            found[name] = Secret(*place, variable, header, "", model.FIXED, "{}", value, "")
        elif secret := next((secret for secret in stored if secret.env == variable), None):
            found[f" {secret.name}"] = secret
    for secret in found.values():
        _check_use(ctx, secret, False, "")
    return list(found.values())


def _check_use(ctx: Context, secret: Secret, reveal: bool, rules: str) -> None:
    net.check_hosts(ctx, secret.hosts.split())
    if reveal and not issuers.KINDS[secret.issuer].revealable:
        raise Error(
            f"'{secret.name}' has the issuer {secret.issuer}, whose values are never revealed",
            "leave out --reveal, or add the secret with a --command that prints a short-lived value",
        )
    if rules and (reveal or secret.issuer == model.SSH):
        raise usage("--allow narrows only HTTP requests that the gateway swaps", "narrow it at the issuer")
    if not (reveal or secret.hosts):
        raise Error(
            f"'{secret.name}' has no hosts for which it could be swapped",
            f"add it again with --host, or use: agentuser token issue {secret.name} --reveal",
        )


def _within(rules: str, reveal: bool, old: Token) -> bool:
    """Whether a token with these rules can send nothing that the old one could not."""
    if old.reveal or reveal:
        return bool(old.reveal)
    return not old.allow or (bool(rules) and set(rules.split("\n")) <= set(old.allow.split("\n")))


def _lifetime(ctx: Context, ttl: int | None = None) -> int:
    longest = ctx.policy.lifetime("token", ttl) or model.DEFAULT_TTL
    return min(longest, model.DEFAULT_TTL) if ttl is None else longest


def _stand_in() -> str:
    return model.TOKEN_PREFIX + os.urandom(20).hex()


def _steady_stand_in(agent: Agent, secret: Secret) -> str:
    """The same in each run: Claude Code asks about any key that is new to it, and Codex saves its key.

    It need not be hard to guess, since it works only in a session that was given it.
    """
    import hashlib

    digest = hashlib.sha256(f"{agent.uid} {agent.created!r} {secret.env}".encode())
    return model.TOKEN_PREFIX + digest.hexdigest()[:40]


def _add(ctx: Context, token: Token, secret: Secret) -> None:
    with ctx.store:
        sql = (
            "DELETE FROM tokens WHERE agent = ? AND secret = ? AND session IS ?"  # one that has just expired
        )
        ctx.store.change(sql, token.agent, token.secret, token.session)
        token = token._replace(id=state.insert(ctx.store, token))
        if secret.issuer == model.FIXED:
            _note_outlet(ctx, token, secret)
            return
    try:
        _obtain(ctx, token, secret, False)
    except Error:
        ctx.store.change("DELETE FROM tokens WHERE id = ?", token.id)
        raise
    _note_outlet(ctx, token, secret)


def _change(ctx: Context, old: Token, new: Token, secret: Secret, renew: bool) -> None:
    sql = "UPDATE tokens SET allow = ?, reveal = ?, ttl = ?, expires = ? WHERE id = ?"
    ctx.store.change(sql, new.allow, new.reveal, new.ttl, new.expires, old.id)
    try:
        if secret.issuer != model.FIXED:
            _obtain(ctx, new, secret, renew or secret.issuer == model.SSH)
    except Error:
        ctx.store.change(sql, old.allow, old.reveal, old.ttl, old.expires, old.id)
        raise


def _note_outlet(ctx: Context, token: Token, secret: Secret) -> None:
    if secret.hosts:
        traffic.add_sent(ctx.store, token.agent, model.outlet(secret.name), 0)


def _obtain(ctx: Context, token: Token, secret: Secret, force: bool) -> None:
    """Ask the issuer now, so that whoever issues the token hears of a failure."""
    credential = state.credential(ctx.store, token, secret)
    if force or model.is_due(token, credential):
        from agentuser.tokens import renewer as keeper

        try:
            wire.checked(keeper.start_renewal(ctx.policy, token, secret, force).result())
        except Error as error:
            raise keeper.failed(secret, error) from None


def _shown(agent: str, token: Token, secret: Secret) -> Message:
    return {
        "agent": agent,
        "secret": secret.name,
        "issuer": secret.issuer,
        "hosts": secret.hosts.split(),
        "env": secret.env or None,
        "allow": token.allow.splitlines(),
        "reveal": bool(token.reveal),
        "ttl": None if token.session else token.ttl,
        "expires": units.timestamp(token.expires),
        "session": token.session,
    }
