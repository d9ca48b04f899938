ALTER TABLE requests ADD COLUMN server          INTEGER;
ALTER TABLE requests ADD COLUMN context         INTEGER;
ALTER TABLE requests ADD COLUMN deadline_tokens INTEGER;
ALTER TABLE requests ADD COLUMN failed_backend  TEXT;
ALTER TABLE requests ADD COLUMN failed_engine   TEXT;
ALTER TABLE requests ADD COLUMN failed_for_us   INTEGER;
