ALTER TABLE requests ADD COLUMN spilled_from TEXT;
ALTER TABLE requests ADD COLUMN batch        INTEGER NOT NULL DEFAULT 0;

-- Spill is read from the records, and the rollups keep their shape. An older release, which writes
-- during an upgrade, would add its requests to a rollup whatever a new column of it said.
CREATE INDEX requests_that_spilled ON requests (seq) WHERE spilled_from IS NOT NULL;
