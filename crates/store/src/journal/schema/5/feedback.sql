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
