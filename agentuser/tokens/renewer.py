"""Asking an issuer under the secret's lock, and storing what it gives.

This is a job of its own, so that killing the command or session that asked cannot lose a refresh token
between the server's answer and the state file.
"""

import sqlite3
import time
from collections.abc import Callable

from agentuser import layout
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.model import issuers, rights, secrets
from agentuser.model.owner import Owner
from agentuser.model.secrets import Secret, Token
from agentuser.protocol.wire import Done
from agentuser.store import agents, database, grants, tokens
from agentuser.store.database import Store
from agentuser.store.locks import Lock
from agentuser.tokens import issuer
from agentuser.tokens.jobs import BackgroundJob
from agentuser.tokens.order import MintOrder

REVOKE_TIMEOUT = 5
_REVOKE_RETRY = 300
_GRACE = 60  # a refresh token that arrives late is still the only one that works
_KEEP_TRYING = 86400  # times, a second apart, to store such a token in a full or locked state file


def start_renewal(ctx: Context, token: Token, secret: Secret, force: bool = False) -> BackgroundJob[Done]:
    """Have the token's credential made or renewed, unless another process has just done that."""
    return _start(ctx, lambda renewer: renewer.renew(token.id, secret.id, force), secret.timeout)


def start_revoking(ctx: Context) -> BackgroundJob[Done]:
    return _start(ctx, _Renewer.revoke, 2 * REVOKE_TIMEOUT)


def check(ctx: Context, secret: Secret) -> None:
    """Have the issuer look over its key or command, without using it."""
    order = _order(ctx.store, ctx.owner, secret)
    issuer.check_answer(issuer.ask("check", order, ctx.policy, secrets.ISSUER_TIMEOUT))


def failed(secret: Secret, error: Error) -> Error:
    return Error(f"the issuer of '{secret.name}' failed: {error.message}", error.hint)


def not_revoked(error: Error) -> tuple[str, str]:
    return (
        f"a credential was not revoked at its source: {error.message}",
        "it expires within an hour; until then, later commands try again",
    )


def _start(ctx: Context, task: Callable[["_Renewer"], None], timeout: int) -> BackgroundJob[Done]:
    def work() -> Done:
        task(_Renewer(ctx))
        return Done()

    ctx.store.close()  # SQLite's locks do not survive a fork
    return BackgroundJob("agentuser-renew", work, Done, timeout)


def _order(store: Store, owner: Owner, secret: Secret) -> MintOrder:
    writable = [layout.AGENTS_DIR, *(grant.path for grant in grants.every(store) if grant.rights & rights.W)]
    return MintOrder(owner, secret.issuer, secret.settings, secret.value, secret.rotated, writable)


class _Renewer:
    """The job's side. It keeps no context, whose monitor, channel and lock are closed here."""

    def __init__(self, ctx: Context) -> None:
        self._owner, self._policy, self._places = ctx.owner, ctx.policy, ctx.places
        self._store = Store(ctx.store.path)

    def renew(self, token_id: int, secret_id: int, force: bool) -> None:
        with Lock(self._places, f"secret-{secret_id}"):
            if found := tokens.by_id(self._store, token_id):
                token, secret = found
                if force or secrets.is_due(token, tokens.credential(self._store, token, secret)):
                    self._mint(token, secret)

    def revoke(self) -> None:
        """Revoke spent credentials at their source. One that fails is tried again until it expires."""
        last_failure = None
        with Lock(self._places, "credentials"):
            for row, kind, settings, value in tokens.drop_spent(self._store):
                order = MintOrder(self._owner, kind, settings, value)
                try:
                    issuer.check_answer(issuer.ask("revoke", order, self._policy, REVOKE_TIMEOUT))
                    tokens.delete_credential(self._store, row)
                except Error as error:
                    tokens.put_off_revoking(self._store, row, time.time() + _REVOKE_RETRY)
                    last_failure = error
        if last_failure:
            raise last_failure

    def _mint(self, token: Token, secret: Secret) -> None:
        store, started = self._store, time.time()
        order = _order(store, self._owner, secret)
        order.until = token.expires or started + token.ttl
        order.label = next((agent.user for agent in agents.every(store) if agent.uid == token.agent), "")
        timeout = secret.timeout + _GRACE * (secret.issuer == "oauth-refresh")
        answer = issuer.ask("mint", order, self._policy, timeout)
        if answer.rotated:
            self._keep_rotated(secret, answer.rotated)
        issuer.check_answer(answer)
        if answer.expires <= time.time():
            raise Error("its credential has already expired", "check this machine's clock, and the issuer")
        if not token.reveal and (fault := secrets.header_fault(answer.value, secret.header)):
            raise Error(
                f"its credential {fault}", "it must fit in a header, unless the token is issued with --reveal"
            )
        shared = issuers.KINDS[secret.issuer].shared
        with store:
            # If the token or the secret changed meanwhile, the credential has no holder and is revoked.
            current = tokens.by_id(store, token.id)
            wanted = current is not None and current[1]._replace(rotated="") == secret._replace(rotated="")
            tokens.add_credential(
                store,
                secret=secret.id if wanted and shared else None,
                token=token.id if wanted and not shared else None,
                issuer=secret.issuer,
                settings=secret.settings,
                value=answer.value,
                renew=max(started + (answer.expires - started) * 2 / 3, time.time() + 1),
                expires=answer.expires,
            )

    def _keep_rotated(self, secret: Secret, refresh_token: str) -> None:
        """The server has retired the old refresh token, so this process holds the only one that works.

        It keeps the secret's lock meanwhile, since some servers end the login if the old one comes again.
        """
        database.use_reserve(self._store)
        for _ in range(_KEEP_TRYING):
            try:
                return tokens.set_rotated(self._store, secret, refresh_token)
            except sqlite3.Error:
                time.sleep(1)
        raise Error("its new refresh token could not be stored", "sign in again, and add the secret again")
