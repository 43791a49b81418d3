-- What running sessions have asked for. `rights` is 0 for a host. `answer` is NULL while it waits.
CREATE TABLE asks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    target TEXT NOT NULL,
    rights INTEGER NOT NULL,
    reason TEXT NOT NULL,
    was_refused INTEGER NOT NULL,
    time REAL NOT NULL,
    answer INTEGER
);
