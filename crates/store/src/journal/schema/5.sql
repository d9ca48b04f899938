ALTER TABLE requests ADD COLUMN key             TEXT;
ALTER TABLE requests ADD COLUMN user            TEXT;
ALTER TABLE requests ADD COLUMN translated      INTEGER NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN empty           INTEGER;
ALTER TABLE requests ADD COLUMN malformed       INTEGER;
ALTER TABLE requests ADD COLUMN looped          INTEGER;
ALTER TABLE requests ADD COLUMN prompt_bytes    INTEGER;
ALTER TABLE requests ADD COLUMN agreement       REAL;
ALTER TABLE requests ADD COLUMN ahead           INTEGER;
ALTER TABLE requests ADD COLUMN ahead_tenant    TEXT;
ALTER TABLE requests ADD COLUMN ahead_of_tenant INTEGER;
ALTER TABLE requests ADD COLUMN model_load      INTEGER NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN cost            REAL;
ALTER TABLE requests ADD COLUMN cost_per_hour   REAL;
ALTER TABLE requests ADD COLUMN gpu_time_us     INTEGER;
ALTER TABLE requests ADD COLUMN running         INTEGER;
ALTER TABLE requests ADD COLUMN on_gpu          REAL;
ALTER TABLE requests ADD COLUMN prefix_cache    INTEGER;
ALTER TABLE requests ADD COLUMN weights         INTEGER;

CREATE TABLE feedback (
    seq           INTEGER PRIMARY KEY AUTOINCREMENT,
    arrived_at_us INTEGER NOT NULL,
    id            TEXT NOT NULL,
    score         REAL NOT NULL,
    scored_at_us  INTEGER NOT NULL,
    UNIQUE (arrived_at_us, id)
);

-- Ids are random, so an index on them slows the writer. Only an experiment's requests pay for it.
CREATE INDEX requests_of_experiments_by_id ON requests (id) WHERE experiment IS NOT NULL;

CREATE TRIGGER feedback_goes_with_its_request AFTER DELETE ON requests BEGIN
    DELETE FROM feedback WHERE arrived_at_us = old.arrived_at_us AND id = old.id;
END;

-- Sums of the records that arrived in an hour or a month. `user` is '' for the users past the limit.
CREATE TABLE rollups (
    grain      TEXT NOT NULL,
    start_us   INTEGER NOT NULL,
    tenant     TEXT,
    user       TEXT,
    key        TEXT,
    model      TEXT,
    backend    TEXT,
    engine     TEXT,
    translated INTEGER NOT NULL,
    view       TEXT NOT NULL,
    first_seq  INTEGER NOT NULL,
    last_seq   INTEGER NOT NULL,
    sums       BLOB NOT NULL
);
CREATE INDEX rollups_by_group ON rollups (grain, start_us, tenant, user, key, model, backend);

-- One row. The rollups hold the records up to `seq`, except some that arrived before
-- `whole_from_us`. Those of each grain are kept from a time on, and take about so many bytes.
CREATE TABLE rolled_up (
    seq           INTEGER NOT NULL,
    whole_from_us INTEGER NOT NULL,
    hour_from_us  INTEGER NOT NULL DEFAULT 0,
    hour_bytes    INTEGER NOT NULL DEFAULT 0,
    month_from_us INTEGER NOT NULL DEFAULT 0,
    month_bytes   INTEGER NOT NULL DEFAULT 0
);
INSERT INTO rolled_up (seq, whole_from_us)
SELECT 0, coalesce(max(until_us) + 1, 0) FROM losses
WHERE cause IN ('max_age', 'max_size', 'retention');

-- These are triggers so that they also bind an older release, which writes during an upgrade.
CREATE TRIGGER deleted_before_rollup AFTER DELETE ON requests
WHEN old.seq > (SELECT seq FROM rolled_up) BEGIN
    UPDATE rolled_up SET whole_from_us =
        max(whole_from_us, min(old.arrived_at_us, (unixepoch() + 1) * 1000000) + 1);
END;

-- SQLite uses a `seq` again once the last rows are deleted.
CREATE TRIGGER seq_used_again AFTER INSERT ON requests
WHEN new.seq <= (SELECT seq FROM rolled_up) BEGIN
    UPDATE rolled_up SET seq = new.seq - 1;
END;

-- When a gateway ran with these backends' `cost_per_hour`, as a JSON object, among so many replicas.
CREATE TABLE backend_costs (
    from_us  INTEGER NOT NULL,
    until_us INTEGER NOT NULL,
    replicas INTEGER NOT NULL,
    per_hour TEXT NOT NULL
);
