-- `session` is set on what lasts for one run. `ttl` is the lifetime as it was asked for, in seconds.
CREATE TABLE net_grants (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    host TEXT NOT NULL,
    port INTEGER NOT NULL,
    local INTEGER NOT NULL,
    ttl INTEGER,
    expires REAL
);
CREATE INDEX net_grants_by_agent ON net_grants (agent);

CREATE TABLE published (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    port INTEGER NOT NULL
);

-- Everywhere an agent could send since its last reset, and the bytes that it did send.
CREATE TABLE outlets (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    outlet TEXT NOT NULL,
    sent INTEGER NOT NULL,
    PRIMARY KEY (agent, outlet)
) WITHOUT ROWID;

-- The network log. It names agents, so that it outlives a throwaway one.
CREATE TABLE traffic (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    agent TEXT NOT NULL,
    action TEXT NOT NULL,
    host TEXT NOT NULL,
    port INTEGER NOT NULL,
    detail TEXT NOT NULL,
    result TEXT NOT NULL,
    denied INTEGER NOT NULL,
    sent INTEGER NOT NULL,
    received INTEGER NOT NULL,
    count INTEGER NOT NULL
);
CREATE INDEX traffic_by_denied ON traffic (denied, id);
