"""Secrets, tokens and credentials in the state file.

Tokens are read only while they are in force, each with its secret, lasting ones before those of single runs.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from agentuser.model import issuers, secrets
from agentuser.model.secrets import Credential, Secret, Token
from agentuser.store.database import Store

_IN_FORCE = "coalesce(tokens.expires > ?, 1)"
_NO_TOKEN = f"NOT EXISTS (SELECT 1 FROM tokens WHERE (id = c.token OR secret = c.secret) AND {_IN_FORCE})"
_TOKEN_FIELDS = len(Token._fields)


class Spent(NamedTuple):
    """A credential that is yet to be revoked at its source."""

    id: int
    issuer: str
    settings: str
    value: str

    def __repr__(self) -> str:
        return f"Spent({self.id})"


def stored_secrets(store: Store) -> list[Secret]:
    return [Secret(*row) for row in store.rows("SELECT * FROM secrets WHERE session IS NULL ORDER BY name")]


def add_secret(store: Store, secret: Secret) -> int:
    return store.insert("secrets", **_columns(secret, "id"))


def replace_secret(store: Store, old: Secret, new: Secret) -> None:
    """A refresh token that has replaced the value stays for as long as that value and its issuer do."""
    columns = _columns(new, "id", "rotated")
    if (old.issuer, old.value) != (new.issuer, new.value):
        columns["rotated"] = ""
    assignments = ", ".join(f"{column} = ?" for column in columns)
    store.change(f"UPDATE secrets SET {assignments} WHERE id = ?", *columns.values(), old.id)


def set_rotated(store: Store, secret: Secret, rotated: str) -> None:
    """Store an issuer's new refresh token, unless the owner has replaced the secret meanwhile."""
    store.change(
        "UPDATE secrets SET rotated = ? WHERE id = ? AND value = ?", rotated, secret.id, secret.value
    )


def delete_secret(store: Store, secret: int) -> None:
    """Delete a secret and its tokens."""
    store.change("DELETE FROM secrets WHERE id = ?", secret)


def erase_all(store: Store) -> None:
    with store:
        store.change("DELETE FROM credentials")
        store.change("DELETE FROM secrets")
    erase_deleted(store)


def erase_deleted(store: Store) -> None:
    """SQLite zeroes deleted rows in the state file, but its write-ahead log keeps the old pages."""
    store.rows("PRAGMA wal_checkpoint(TRUNCATE)")


def of_agent(store: Store, agent: int) -> list[tuple[Token, Secret]]:
    return _tokens(store, "agent = ?", agent)


def lasting(store: Store, agent: int) -> list[tuple[Token, Secret]]:
    return _tokens(store, "agent = ? AND tokens.session IS NULL", agent)


def session_tokens(store: Store, agent: int, session: int) -> list[tuple[Token, Secret]]:
    return _tokens(store, "agent = ? AND coalesce(tokens.session = ?, 1)", agent, session)


def by_id(store: Store, token_id: int) -> tuple[Token, Secret] | None:
    return next(iter(_tokens(store, "tokens.id = ?", token_id)), None)


def holders(store: Store, secret: int) -> set[int]:
    """The agents that have a token for it."""
    return {token.agent for token, _ in _tokens(store, "secret = ?", secret)}


def add_token(store: Store, token: Token) -> int:
    """Add a token. It replaces one for the same secret that has just expired."""
    with store:
        sql = "DELETE FROM tokens WHERE agent = ? AND secret = ? AND session IS ?"
        store.change(sql, token.agent, token.secret, token.session)
        return store.insert("tokens", **_columns(token, "id"))


def set_terms(store: Store, token: Token) -> None:
    sql = "UPDATE tokens SET allow = ?, reveal = ?, ttl = ?, expires = ? WHERE id = ?"
    store.change(sql, token.allow, token.reveal, token.ttl, token.expires, token.id)


def delete_tokens(store: Store, tokens: Iterable[Token]) -> None:
    store.change_many("DELETE FROM tokens WHERE id = ?", ((token.id,) for token in tokens))


def delete_agents_tokens(store: Store, agent: int) -> bool:
    """Returns whether the agent had any."""
    return bool(store.change("DELETE FROM tokens WHERE agent = ?", agent))


def delete_secrets_tokens(store: Store, secret: int) -> None:
    store.change("DELETE FROM tokens WHERE secret = ?", secret)


def drop_ended(store: Store) -> None:
    """Tokens that have expired, or whose session is over. Looking first spares the launch a write lock."""
    over = "FROM tokens WHERE expires <= ? OR session IN (SELECT id FROM sessions WHERE ended NOTNULL)"
    if store.value(f"SELECT 1 {over}", time.time()):
        store.change(f"DELETE {over}", time.time())


def credential(store: Store, token: Token, secret: Secret) -> Credential | None:
    """The newest one, unless it has expired. A fixed value is its own, and never expires."""
    if secret.issuer == secrets.FIXED:
        return Credential(secret.value, float("inf"), float("inf"))
    sql = (
        "SELECT value, renew, expires FROM credentials WHERE token = ? OR secret = ? ORDER BY id DESC LIMIT 1"
    )
    rows = store.rows(sql, token.id, secret.id)
    found = Credential(*rows[0]) if rows else None
    if found is None or found.expires <= time.time():
        return None
    # One that was made for another token to reveal may not fit in a header.
    return found if token.reveal or not secrets.header_fault(found.value, secret.header) else None


def add_credential(
    store: Store,
    *,
    secret: int | None,
    token: int | None,
    issuer: str,
    settings: str,
    value: str,
    renew: float,
    expires: float,
) -> None:
    """It is for all tokens of a `secret`, or for one `token`. With neither it is spent from the start."""
    holder, source = {"secret": secret, "token": token}, {"issuer": issuer, "settings": settings}
    store.insert("credentials", **holder, **source, value=value, renew=renew, expires=expires)


def disown_credentials(store: Store, secret: Secret) -> None:
    """Mark a secret's credentials as spent, so that its tokens get new ones."""
    sql = """UPDATE credentials SET secret = NULL, token = NULL
             WHERE secret = ? OR token IN (SELECT id FROM tokens WHERE secret = ?)"""
    store.change(sql, secret.id, secret.id)


def drop_spent(store: Store) -> list[Spent]:
    """Erase the credentials that have expired or lost their holder. Returns those to be revoked first."""
    sql = f"""SELECT expires, id, issuer, settings, value FROM credentials c
              WHERE expires <= ? OR revoke_after <= ? AND {_NO_TOKEN}"""
    now, revocable = time.time(), []
    for expires, *fields in store.rows(sql, now, now, now):
        spent = Spent(*fields)
        if expires > now and issuers.KINDS[spent.issuer].revocable:
            revocable.append(spent)
        else:
            delete_credential(store, spent.id)
    return revocable


def put_off_revoking(store: Store, credential_id: int, until: float) -> None:
    store.change("UPDATE credentials SET revoke_after = ? WHERE id = ?", until, credential_id)


def delete_credential(store: Store, credential_id: int) -> None:
    store.change("DELETE FROM credentials WHERE id = ?", credential_id)


def _tokens(store: Store, where: str, *values: int) -> list[tuple[Token, Secret]]:
    sql = f"""SELECT * FROM tokens JOIN secrets ON secrets.id = secret WHERE {where} AND {_IN_FORCE}
              ORDER BY tokens.session NOTNULL, name"""
    rows = store.rows(sql, *values, time.time())
    return [(Token(*row[:_TOKEN_FIELDS]), Secret(*row[_TOKEN_FIELDS:])) for row in rows]


def _columns(record: Secret | Token, *left_out: str) -> dict[str, object]:
    return {name: value for name, value in record._asdict().items() if name not in left_out}
