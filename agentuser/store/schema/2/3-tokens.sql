-- A row with a session stands for a key from the caller's environment. Its value is never stored.
CREATE TABLE secrets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    name TEXT NOT NULL,
    hosts TEXT NOT NULL,
    local INTEGER NOT NULL,
    env TEXT NOT NULL,
    header TEXT NOT NULL,
    username TEXT NOT NULL,
    issuer TEXT NOT NULL,
    settings TEXT NOT NULL,
    value TEXT NOT NULL,
    rotated TEXT NOT NULL
);
CREATE UNIQUE INDEX secrets_by_name ON secrets (name, coalesce(session, 0));

CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    secret INTEGER NOT NULL REFERENCES secrets ON DELETE CASCADE,
    value TEXT NOT NULL,
    allow TEXT NOT NULL,
    reveal INTEGER NOT NULL,
    ttl INTEGER NOT NULL,
    expires REAL
);
CREATE UNIQUE INDEX tokens_by_agent ON tokens (agent, secret, coalesce(session, 0));

-- What issuers have given out: to one token, or to all tokens of a secret. A row outlives its holder
-- until it is revoked at the source, which is why it has its own copy of the issuer's settings.
CREATE TABLE credentials (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    secret INTEGER REFERENCES secrets ON DELETE SET NULL,
    token INTEGER REFERENCES tokens ON DELETE SET NULL,
    issuer TEXT NOT NULL,
    settings TEXT NOT NULL,
    value TEXT NOT NULL,
    renew REAL NOT NULL,
    expires REAL NOT NULL,
    revoke_after REAL NOT NULL DEFAULT 0
);

-- All that an agent could read since its last reset.
CREATE TABLE exposed_paths (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    path TEXT NOT NULL,
    writable INTEGER NOT NULL,
    sensitive INTEGER NOT NULL,
    since REAL NOT NULL,
    PRIMARY KEY (agent, path)
) WITHOUT ROWID;

-- The secrets whose real credentials were put in its sessions since then.
CREATE TABLE exposed_secrets (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    name TEXT NOT NULL,
    since REAL NOT NULL,
    PRIMARY KEY (agent, name)
) WITHOUT ROWID;
