"""Secrets, tokens and credentials in the state file."""

import time

from agentuser.model import issuers, secrets
from agentuser.model.owner import Owner
from agentuser.model.secrets import Credential, Secret, Token
from agentuser.store.database import Store

_IN_FORCE = "coalesce(tokens.expires > ?, 1)"
_NO_TOKEN = f"NOT EXISTS (SELECT 1 FROM tokens WHERE (id = c.token OR secret = c.secret) AND {_IN_FORCE})"
_TOKEN_FIELDS = len(Token._fields)


def insert(store: Store, record: Secret | Token) -> int:
    columns = {key: value for key, value in record._asdict().items() if key != "id"}
    return store.insert("secrets" if isinstance(record, Secret) else "tokens", **columns)


def stored_secrets(store: Store, owner: Owner) -> list[Secret]:
    sql = "SELECT * FROM secrets WHERE owner = ? AND session IS NULL ORDER BY name"
    return [Secret(*row) for row in store.rows(sql, owner.uid)]


def tokens(store: Store, where: str, *values: object) -> list[tuple[Token, Secret]]:
    """Those in force, lasting ones before those of single runs. `where` comes from our code alone."""
    sql = f"""SELECT * FROM tokens JOIN secrets ON secrets.id = secret WHERE {where} AND {_IN_FORCE}
              ORDER BY tokens.session NOTNULL, name"""
    rows = store.rows(sql, *values, time.time())
    return [(Token(*row[:_TOKEN_FIELDS]), Secret(*row[_TOKEN_FIELDS:])) for row in rows]


def session_tokens(store: Store, agent: int, session: int) -> list[tuple[Token, Secret]]:
    return tokens(store, "agent = ? AND coalesce(tokens.session = ?, 1)", agent, session)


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


def drop_spent(store: Store, owner: int) -> list[tuple[int, str, str, str]]:
    """Erase the credentials that have expired or lost their holder, except those to be revoked first.

    Returns the id, issuer, settings and value of each of those.
    """
    sql = f"""SELECT expires, id, issuer, settings, value FROM credentials c
              WHERE owner = ? AND (expires <= ? OR revoke_after <= ? AND {_NO_TOKEN})"""
    now, revocable = time.time(), []
    for expires, row, issuer, settings, value in store.rows(sql, owner, now, now, now):
        if expires > now and issuers.KINDS[issuer].revocable:
            revocable.append((row, issuer, settings, value))
        else:
            store.change("DELETE FROM credentials WHERE id = ?", row)
    return revocable


def disown_credentials(store: Store, secret: Secret) -> None:
    """From now on they are spent, and the secret's tokens need new ones."""
    sql = """UPDATE credentials SET secret = NULL, token = NULL
             WHERE secret = ? OR token IN (SELECT id FROM tokens WHERE secret = ?)"""
    store.change(sql, secret.id, secret.id)


def erase_deleted(store: Store) -> None:
    """SQLite zeroes deleted rows in the state file, but its write-ahead log keeps the old pages."""
    store.rows("PRAGMA wal_checkpoint(TRUNCATE)")
