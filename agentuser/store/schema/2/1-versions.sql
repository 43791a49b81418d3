-- Content that the owner has had at a protected path, as git's name for it. `source` is a repository's
-- identity, and `path` is then relative; or it is empty for the disk. A row that does not pass is an agent's.
CREATE TABLE versions (
    path TEXT NOT NULL,
    source TEXT NOT NULL,
    digest TEXT NOT NULL,
    passes INTEGER NOT NULL,
    UNIQUE (path, source, digest)
);

-- These outlive grants and agents, or a later agent would be trusted with an earlier one's commits.
CREATE TABLE repositories (
    identity TEXT PRIMARY KEY,
    stamp TEXT NOT NULL,
    tips TEXT NOT NULL,
    exposed INTEGER NOT NULL
);

-- The repositories and worktrees that agents made.
CREATE TABLE made (inode INTEGER NOT NULL, identity TEXT NOT NULL, PRIMARY KEY (inode, identity)) WITHOUT ROWID;

-- The owner's version of each protected file that an agent can replace.
CREATE TABLE kept (
    path TEXT PRIMARY KEY,
    identity TEXT NOT NULL,
    is_own INTEGER NOT NULL,
    mode INTEGER NOT NULL,
    content BLOB
);

-- Withheld files that could not be disarmed yet.
CREATE TABLE stuck (path TEXT PRIMARY KEY, agent INTEGER NOT NULL, identity TEXT NOT NULL);
