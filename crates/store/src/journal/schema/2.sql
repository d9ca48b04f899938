CREATE TABLE losses (
    cause    TEXT NOT NULL,
    from_us  INTEGER NOT NULL,
    until_us INTEGER NOT NULL,
    requests INTEGER
);

-- Version 1 noted nothing, but `seq` starts at 1, so the first row tells how many went before.
INSERT INTO losses
SELECT 'retention', 0, arrived_at_us - 1, seq - 1
FROM (SELECT seq, arrived_at_us FROM requests ORDER BY seq LIMIT 1) WHERE seq > 1;

CREATE TABLE clock (
    trusted_us       INTEGER NOT NULL,
    jump_us          INTEGER NOT NULL,
    jump_seen_at_us  INTEGER NOT NULL
);

INSERT INTO clock SELECT arrived_at_us, 0, 0 FROM requests ORDER BY seq DESC LIMIT 1;
