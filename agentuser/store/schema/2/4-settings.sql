-- What an agent changed in its copy of a git config. A row outlives a throwaway agent.
CREATE TABLE git_changes (
    config TEXT NOT NULL,
    identity TEXT NOT NULL,
    agent INTEGER NOT NULL,
    agent_name TEXT NOT NULL,
    name TEXT NOT NULL,
    old TEXT NOT NULL,
    new TEXT NOT NULL,
    UNIQUE (config, agent, name)
);

-- What the owner has been told, and is not to be told again.
CREATE TABLE told (subject TEXT PRIMARY KEY) WITHOUT ROWID;
