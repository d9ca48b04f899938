-- When a gateway ran with these backends' `cost_per_hour`, as a JSON object, among so many replicas.
CREATE TABLE backend_costs (
    from_us  INTEGER NOT NULL,
    until_us INTEGER NOT NULL,
    replicas INTEGER NOT NULL,
    per_hour TEXT NOT NULL
);
