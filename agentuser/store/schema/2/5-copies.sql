-- One tree before and after a session, or an undo. `before` and `after` name snapshots on the tree's shelf.
-- A row belongs to the owner and the tree, and so outlives its agent.
CREATE TABLE checkpoints (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session INTEGER,  -- NULL while the session is being set up
    name TEXT NOT NULL,
    command TEXT NOT NULL,
    root TEXT NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    before TEXT NOT NULL,  -- empty if none was taken
    after TEXT NOT NULL,
    packs TEXT NOT NULL,  -- those that the two need, separated by spaces
    missing TEXT NOT NULL,  -- why none was taken
    changes INTEGER NOT NULL,
    summary TEXT NOT NULL,  -- JSON: the risks and branches, as they were judged when the session ended
    undoes INTEGER  -- the session that this undo took back, or this accept took
);

-- An agent's own copy of a project. It goes by the agent's name, and outlives the agent too.
CREATE TABLE drafts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    root TEXT NOT NULL,
    shelf TEXT NOT NULL,
    started REAL NOT NULL,
    used REAL NOT NULL,
    base TEXT NOT NULL,  -- the snapshot that it started from, with all that has been accepted since
    latest TEXT NOT NULL,
    notes TEXT NOT NULL,  -- JSON; see copies/drafts.py
    agent INTEGER NOT NULL,  -- the uid that last worked in it
    first_session INTEGER NOT NULL,  -- earlier ones go on seeing the real tree; 0 before the first
    session INTEGER NOT NULL,  -- the latest
    state TEXT NOT NULL,
    accepted INTEGER NOT NULL,  -- at least once
    dropped INTEGER  -- the number of the undo that dropped it
);
