-- The port in the session. `port` is the one on the host.
ALTER TABLE published ADD COLUMN inside INTEGER NOT NULL DEFAULT 0;
UPDATE published SET inside = port;
