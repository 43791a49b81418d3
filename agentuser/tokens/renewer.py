"""Root's side of issuing: ask an issuer under the secret's lock, and store what it gives.

This is a job of its own, so that killing the command or session that asked cannot lose a refresh token
between the server's answer and the state file.
"""

import json
import time

from agentuser import layout
from agentuser.errors import Error
from agentuser.model import issuers, rights, secrets
from agentuser.model.policy import Policy
from agentuser.model.secrets import Secret, Token
from agentuser.monitor import owners
from agentuser.protocol import wire
from agentuser.protocol.wire import Message
from agentuser.store import queries
from agentuser.store import tokens as state
from agentuser.store.database import Store
from agentuser.store.locks import Lock
from agentuser.tokens import jobs

REVOKE_TIMEOUT = 5
_REVOKE_RETRY = 300
_GRACE = 60  # a refresh token that arrives late is still the only one that works


def start_renewal(policy: Policy, token: Token, secret: Secret, force: bool = False) -> jobs.Job:
    """Have the token's credential made or renewed, unless another process has just done that."""
    request = {"token": token.id, "secret": secret.id, "force": force, "proxy": _proxy(policy)}
    return jobs.Job("keeper", request, secret.timeout)


def start_revoking(policy: Policy, owner: int) -> jobs.Job:
    return jobs.Job("keeper", {"owner": owner, "proxy": _proxy(policy)}, 2 * REVOKE_TIMEOUT)


def check(store: Store, secret: Secret) -> None:
    """Have the issuer look over its key or command, without using it."""
    wire.checked(_ask(store, secret, {"action": "check"}, secrets.ISSUER_TIMEOUT))


def failed(secret: Secret, error: Error) -> Error:
    return Error(f"the issuer of '{secret.name}' failed: {error.message}", error.hint)


def not_revoked(error: Error) -> tuple[str, str]:
    return (
        f"a credential was not revoked at its source: {error.message}",
        "it expires within an hour; until then, later commands try again",
    )


def main() -> None:
    jobs.serve(lambda request: (_renew if "token" in request else _revoke)(Store(), request))


def _proxy(policy: Policy) -> dict[str, str]:
    return {"https_proxy": policy.proxy, "no_proxy": ",".join(policy.no_proxy)} if policy.proxy else {}


def _ask(store: Store, secret: Secret, request: Message, timeout: float) -> Message:
    writable = [grant.path for grant in queries.owners_grants(store, secret.owner) if grant.rights & rights.W]
    fields = {"value": secret.value, "rotated": secret.rotated, "writable": [layout.AGENTS_DIR, *writable]}
    return _run(secret.owner, secret.issuer, secret.settings, fields | request, timeout)


def _run(owner: int, issuer: str, settings: str, request: Message, timeout: float) -> Message:
    fields = {"owner": owners.by_uid(owner), "issuer": issuer, "settings": json.loads(settings)}
    return jobs.Job("issuer", {**fields, **request, "timeout": timeout}, timeout).result(kill=True)


def _renew(store: Store, request: Message) -> Message:
    with Lock(f"secret-{request['secret']}"):
        for token, secret in state.tokens(store, "tokens.id = ?", request["token"]):
            if request["force"] or secrets.is_due(token, state.credential(store, token, secret)):
                _mint(store, token, secret, request["proxy"])
    return {}


def _mint(store: Store, token: Token, secret: Secret, proxy: dict[str, str]) -> None:
    started = time.time()
    request = {
        "action": "mint",
        "proxy": proxy,
        "until": token.expires or started + token.ttl,
        "label": store.value("SELECT user FROM agents WHERE uid = ?", token.agent),
    }
    answer = _ask(store, secret, request, secret.timeout + _GRACE * (secret.issuer == "oauth-refresh"))
    if answer.get("rotated"):
        sql = "UPDATE secrets SET rotated = ? WHERE id = ? AND value = ?"
        store.change(sql, answer["rotated"], secret.id, secret.value)
    value, expires = wire.checked(answer)["value"], answer["expires"]
    if expires <= time.time():
        raise Error("its credential has already expired", "check this machine's clock, and the issuer")
    if not token.reveal and (fault := secrets.header_fault(value, secret.header)):
        raise Error(
            f"its credential {fault}", "it must fit in a header, unless the token is issued with --reveal"
        )
    shared = issuers.KINDS[secret.issuer].shared
    with store:
        # If the token or the secret changed meanwhile, the credential has no holder and is revoked.
        wanted = (token.id, secret._replace(rotated="")) in [
            (current.id, source._replace(rotated=""))
            for current, source in state.tokens(store, "tokens.id = ?", token.id)
        ]
        store.insert(
            "credentials",
            owner=secret.owner,
            secret=secret.id if wanted and shared else None,
            token=token.id if wanted and not shared else None,
            issuer=secret.issuer,
            settings=secret.settings,
            value=value,
            renew=max(started + (expires - started) * 2 / 3, time.time() + 1),
            expires=expires,
        )


def _revoke(store: Store, request: Message) -> Message:
    """Revoke spent credentials at their source. One that fails is tried again until it expires."""
    failure: Message = {}
    with Lock(f"credentials-{request['owner']}"):
        for row, issuer, settings, value in state.drop_spent(store, request["owner"]):
            try:
                fields = {"action": "revoke", "value": value, "proxy": request["proxy"]}
                wire.checked(_run(request["owner"], issuer, settings, fields, REVOKE_TIMEOUT))
                store.change("DELETE FROM credentials WHERE id = ?", row)
            except Error as error:
                sql = "UPDATE credentials SET revoke_after = ? WHERE id = ?"
                store.change(sql, time.time() + _REVOKE_RETRY, row)
                failure = wire.failure(error)
    return failure
