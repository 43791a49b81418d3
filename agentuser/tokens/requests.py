"""Requests about tokens, and the tokens of single runs."""

import os
import time
from collections.abc import Sequence

from agentuser.agents import accounts, exposure
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.model import issuers, lifetimes, names, units
from agentuser.model import secrets as model
from agentuser.model.hosts import parse_target
from agentuser.model.records import Agent
from agentuser.model.secrets import Secret, Token
from agentuser.network import requests as network
from agentuser.protocol import requests, results
from agentuser.protocol.requests import RunKey
from agentuser.running import control
from agentuser.store import agents, sessions, tokens, traffic
from agentuser.store.database import Store

RunKeys = dict[int, str]  # by the secret's id, the values that are kept in memory alone


def issue(ctx: Context, request: requests.TokenIssue) -> results.TokenIssueResult:
    from agentuser.model import allow  # a launch has no rules to parse

    agent, ttl, reveal, renew = request.agent, request.ttl, request.reveal, request.renew
    source, rules = _secret(ctx, request.secret), "\n".join(allow.parse(list(request.allow)))
    _check_use(ctx, source, reveal, rules)
    seconds = _lifetime(ctx, ttl)
    found = ctx.existing(agent, request.dry_run)
    lasting = tokens.lasting(ctx.store, found.uid) if found else []
    old = next((token for token, _ in lasting if token.secret == source.id), None)
    if old and renew and not (rules or reveal):  # asking for more time must not widen a token
        rules, reveal = old.allow, bool(old.reveal)
    if old and (old.allow, old.reveal) == (rules, reveal) and ttl in (None, old.ttl):
        if not renew:
            return {"changed": False, "token": _shown(agent, old, source)}
        seconds = min(old.ttl, ctx.policy.max_token_ttl or old.ttl)
    elif found and not (old and _within(rules, reveal, old)):
        exposure.check_outlet(ctx, found, request.accept_exposure)
    token = Token(0, 0, None, source.id, _stand_in(), rules, reveal, seconds, time.time() + seconds)
    if not request.dry_run:
        found = found or accounts.ensure(ctx, agent)
        if old:
            # Running programs hold the stand-in in their environment, so it stays the same.
            _change(ctx, old, token._replace(id=old.id, agent=old.agent, value=old.value), source, renew)
        else:
            _add(ctx, token._replace(agent=found.uid), source)
        control.refresh(ctx, found)
    return {"changed": True, "token": _shown(agent, token, source)}


def revoke(ctx: Context, request: requests.TokenRevoke) -> results.TokenRevokeResult:
    """Takes the secret from single runs too."""
    agent, secret = request.agent, request.secret
    found = ctx.existing(agent, request.dry_run)
    names.check_name(secret, "secret")
    every = tokens.of_agent(ctx.store, found.uid) if found else []
    held = [(token, source) for token, source in every if source.name == secret]
    if found and held and not request.dry_run:
        tokens.delete_tokens(ctx.store, (token for token, _ in held))
        control.refresh(ctx, found)
        recover(ctx)
        if any(token.reveal and not issuers.KINDS[source.issuer].revocable for token, source in held):
            ctx.notice(
                f"{agent} may still hold the real credential of '{secret}', which works until it expires"
            )
    return {"changed": bool(held), "agent": agent, "secret": secret}


def list_tokens(ctx: Context, request: requests.TokenList) -> results.TokenListResult:
    asked = agents.every(ctx.store) if request.agent is None else [ctx.existing(request.agent)]
    return {"tokens": [token for one in asked if one for token in describe(ctx.store, one)["tokens"]]}


def describe(store: Store, agent: Agent) -> results.TokenListResult:
    return {"tokens": [_shown(agent.name, *pair) for pair in tokens.of_agent(store, agent.uid)]}


def find_secret(ctx: Context, name: str) -> Secret | None:
    names.check_name(name, "secret")
    return next((secret for secret in tokens.stored_secrets(ctx.store) if secret.name == name), None)


def check_secrets(ctx: Context, names: Sequence[str]) -> list[Secret]:
    """The secrets of `run --token`."""
    found = [_secret(ctx, name) for name in dict.fromkeys(names)]
    for secret in found:
        _check_use(ctx, secret, False, "")
    return found


def check_required(ctx: Context, request: requests.Run) -> None:
    """Refuse a run whose chosen endpoint would get no key."""
    given = {*request.env, *(key.env for key in request.keys if key.value)}
    for wanted in request.required_keys:
        stored = (secret.env for secret in tokens.stored_secrets(ctx.store) if _serves(secret, wanted.host))
        if given.union(stored).isdisjoint(wanted.variables.split()):
            raise Error(wanted.message, wanted.hint)


def issue_for_run(
    ctx: Context,
    agent: Agent,
    session_id: int,
    secrets: Sequence[str],
    keys: Sequence[RunKey],
    accept_exposure: bool,
) -> RunKeys:
    if not (secrets or keys):
        return {}
    named = check_secrets(ctx, secrets)
    lasting = tokens.lasting(ctx.store, agent.uid)
    wanted = named + _for_keys(ctx, session_id, keys, named, [secret for _, secret in lasting])
    if wanted and sessions.is_bare(ctx.store, session_id):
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
            secret = secret._replace(id=tokens.add_secret(ctx.store, secret._replace(value="")))
            run_keys[secret.id] = secret.value
        _add(ctx, Token(0, agent.uid, session_id, secret.id, value, "", False, _lifetime(ctx), None), secret)
    return run_keys


def recover(ctx: Context) -> None:
    """Drop the tokens that are over, and revoke their credentials at the source."""
    tokens.drop_ended(ctx.store)
    if tokens.drop_spent(ctx.store):
        from agentuser.tokens import renewer  # most launches ask no issuer

        try:
            renewer.start_revoking(ctx).result()
        except Error as error:
            ctx.notice(*renewer.not_revoked(error))


def before_destroy(ctx: Context, agent: Agent) -> None:
    if tokens.delete_agents_tokens(ctx.store, agent.uid):
        recover(ctx)


def _secret(ctx: Context, name: str) -> Secret:
    secret = find_secret(ctx, name)
    if secret is None:
        raise Error(
            f"{ctx.owner.name} has no secret '{name}'",
            f"see `agentuser secret list`, or store it with `agentuser secret add {name} --host HOST`",
        )
    return secret


def _for_keys(
    ctx: Context, session: int, keys: Sequence[RunKey], named: list[Secret], held: list[Secret]
) -> list[Secret]:
    """A token that the owner issued for the variable comes first: it may have been narrowed on purpose."""
    taken = {secret.env for secret in named + held}
    stored = tokens.stored_secrets(ctx.store)
    found: dict[str, Secret] = {}
    for key in keys:
        variable, value = model.check_variable(key.env), key.value.strip()
        name = names.check_name(key.name, "secret")
        if variable in taken:
            continue
        taken.add(variable)
        if value:
            header = model.check_header(key.header or model.BEARER)
            if fault := model.header_fault(value, header):
                raise Error(f"the key in {variable} {fault}", f"correct {variable}, or unset it")
            hosts = " ".join(model.check_hosts(key.hosts.split(), model.FIXED))
            name = name if name not in found else f"{name}.{variable}"
            place = (0, session, name, hosts, False)
            found[name] = Secret(*place, variable, header, "", model.FIXED, "{}", value, "")
        elif named_so := [secret for secret in stored if secret.env == variable]:
            fitting = [one for one in named_so if not key.for_endpoint or _serves(one, key.hosts)]
            if fitting:
                found[f" {fitting[0].name}"] = fitting[0]
            else:
                ctx.notice(
                    f"the secret '{named_so[0].name}' stays behind: it is not for {key.hosts}",
                    f"store that one's key: agentuser secret add NAME --host {key.hosts.split()[0]} "
                    f"--env {variable} --header {model.AUTO}",
                )
    for secret in found.values():
        _check_use(ctx, secret, False, "")
    return list(found.values())


def _serves(secret: Secret, wanted: str) -> bool:
    """Whether it may go to any of these hosts."""
    targets = [parse_target(text) for text in wanted.split()]
    return any(rule.covers(*target) for rule in model.rules(secret) for target in targets)


def _check_use(ctx: Context, secret: Secret, reveal: bool, rules: str) -> None:
    network.check_hosts(ctx, secret.hosts.split())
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
    longest = lifetimes.allowed(ctx.policy, "token", ttl) or model.DEFAULT_TTL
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
        token = token._replace(id=tokens.add_token(ctx.store, token))
        if secret.issuer == model.FIXED:
            _note_outlet(ctx, token, secret)
            return
    try:
        _obtain(ctx, token, secret, False)
    except Error:
        tokens.delete_tokens(ctx.store, [token])
        raise
    _note_outlet(ctx, token, secret)


def _change(ctx: Context, old: Token, new: Token, secret: Secret, renew: bool) -> None:
    tokens.set_terms(ctx.store, new)
    try:
        if secret.issuer != model.FIXED:
            _obtain(ctx, new, secret, renew or secret.issuer == model.SSH)
    except Error:
        tokens.set_terms(ctx.store, old)
        raise


def _note_outlet(ctx: Context, token: Token, secret: Secret) -> None:
    if secret.hosts:
        traffic.add_sent(ctx.store, token.agent, model.outlet(secret.name), 0)


def _obtain(ctx: Context, token: Token, secret: Secret, force: bool) -> None:
    """Ask the issuer now, so that whoever issues the token hears of a failure."""
    credential = tokens.credential(ctx.store, token, secret)
    if force or model.is_due(token, credential):
        from agentuser.tokens import renewer  # most launches ask no issuer

        try:
            renewer.start_renewal(ctx, token, secret, force).result()
        except Error as error:
            raise renewer.failed(secret, error) from None


def _shown(agent: str, token: Token, secret: Secret) -> results.TokenInfo:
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
