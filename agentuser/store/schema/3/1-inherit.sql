-- A grant's folders get default ACLs only if it asks for them. Earlier grants may have had them unasked, so
-- each is due for a walk that takes them off.
ALTER TABLE grants RENAME COLUMN no_inherit TO inherit;
UPDATE grants SET inherit = 0;
ALTER TABLE grants ADD COLUMN walk_due INTEGER NOT NULL DEFAULT 1;
