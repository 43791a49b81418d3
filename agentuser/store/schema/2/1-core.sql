-- Every uid that the owner's agents ever had.
-- Rows are never deleted: a copied file can carry an ACL entry anywhere.
CREATE TABLE uids (uid INTEGER PRIMARY KEY);

CREATE TABLE agents (
    uid INTEGER PRIMARY KEY REFERENCES uids,
    name TEXT NOT NULL,
    user TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    ttl INTEGER,
    expires REAL,
    throwaway INTEGER NOT NULL,
    profiles TEXT NOT NULL,
    UNIQUE (name)
);

-- A row is deleted once its processes are gone; what lasts for one run goes with it.
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    pid INTEGER NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    command TEXT NOT NULL,
    bare INTEGER NOT NULL,
    nested INTEGER NOT NULL,
    outdated INTEGER NOT NULL DEFAULT 0
);

-- One whose ACL entries could not be removed outlives its agent.
CREATE TABLE grants (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL REFERENCES uids,
    session INTEGER,
    path TEXT NOT NULL,
    rights INTEGER NOT NULL,
    identity TEXT NOT NULL,
    state TEXT NOT NULL,
    ttl INTEGER,
    expires REAL,
    umask INTEGER NOT NULL,
    private_tree INTEGER NOT NULL,
    include_private INTEGER NOT NULL,
    unprotect TEXT NOT NULL,
    traverse INTEGER NOT NULL,
    sensitive INTEGER NOT NULL,
    scanned REAL NOT NULL,
    checked REAL NOT NULL,
    disk TEXT NOT NULL DEFAULT '',
    no_inherit INTEGER NOT NULL DEFAULT 0,
    socket_user INTEGER
);
CREATE INDEX grants_by_agent ON grants (agent);

-- The owner's paths.toml, as it last was without a fault.
CREATE TABLE name_lists (path TEXT NOT NULL, content BLOB NOT NULL);

-- The folders of each outermost grant; see grants/index.py.
CREATE TABLE folders (root TEXT PRIMARY KEY, stamps BLOB NOT NULL);
-- What needs an entry or a guard in a read-only tree; see grants/shortcut.py.
CREATE TABLE exceptions (root TEXT PRIMARY KEY, terms TEXT NOT NULL, found BLOB NOT NULL);

CREATE TABLE guards (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    path TEXT NOT NULL,
    kind TEXT NOT NULL,
    identity TEXT NOT NULL,
    PRIMARY KEY (agent, path, kind)
) WITHOUT ROWID;

-- Baselines that cannot be derived from the ACL that was written over them.
CREATE TABLE baselines (
    inode INTEGER NOT NULL,
    is_default INTEGER NOT NULL,
    written BLOB NOT NULL,
    identity TEXT NOT NULL,
    baseline BLOB NOT NULL,
    PRIMARY KEY (inode, is_default, written)
) WITHOUT ROWID;

-- Group and permissions of files that differ from their folder's, for when an agent replaces one.
CREATE TABLE originals (
    folder TEXT NOT NULL,
    name TEXT NOT NULL,
    gid INTEGER NOT NULL,
    acl BLOB NOT NULL,
    PRIMARY KEY (folder, name)
) WITHOUT ROWID;

-- What an agent's latest sessions left. `ended` is set at handback. A review outlives a throwaway agent.
CREATE TABLE reviews (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL UNIQUE,
    name TEXT NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    roots TEXT NOT NULL
);
CREATE TABLE findings (
    review INTEGER NOT NULL REFERENCES reviews ON DELETE CASCADE,
    path TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL,
    PRIMARY KEY (review, path, kind)
) WITHOUT ROWID;
