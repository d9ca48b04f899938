//! The journal's versions. A new one is a file in `schema/`, a step in [`SCHEMA`], and what
//! readers of older journals see in its place.

use std::path::Path;

use rusqlite::Connection;

use super::row;
use crate::Error;
use crate::migrations::Schema;

pub const DATABASE_FILE: &str = "journal.db";
pub const WAL_FILE: &str = "journal.db-wal";
pub const SHM_FILE: &str = "journal.db-shm";
/// The first version that has rollups and backends' costs.
pub const FIRST_WITH_ROLLUPS: usize = 5;
pub const FIRST_WITH_SPILL: usize = 6;
pub const SCHEMA: Schema = Schema {
    application_id: i32::from_be_bytes(*b"Tlws"),
    steps: &[
        include_str!("schema/1.sql"),
        include_str!("schema/2.sql"),
        include_str!("schema/3.sql"),
        include_str!("schema/4.sql"),
        include_str!("schema/5.sql"),
        include_str!("schema/6.sql"),
    ],
};

/// What version 1 would have noted in the table that version 2 adds.
const LOSSES_VIEW: &str = "
    CREATE TEMP VIEW losses (cause, from_us, until_us, requests) AS
    SELECT 'retention', 0, arrived_at_us - 1, seq - 1
    FROM (SELECT seq, arrived_at_us FROM requests ORDER BY seq LIMIT 1) WHERE seq > 1;";

/// For each step after the first, the columns that it adds to `requests`, as older rows have them.
const ADDED_COLUMNS: [&str; SCHEMA.steps.len() - 1] = [
    "",
    ", NULL AS server, NULL AS context, NULL AS deadline_tokens, NULL AS failed_backend, \
    NULL AS failed_engine, NULL AS failed_for_us",
    ", 0 AS resumes",
    ", NULL AS key, NULL AS user, 0 AS translated, NULL AS empty, NULL AS malformed, \
    NULL AS looped, NULL AS prompt_bytes, NULL AS agreement, NULL AS ahead, NULL AS ahead_tenant, \
    NULL AS ahead_of_tenant, 0 AS model_load, NULL AS cost, NULL AS cost_per_hour, \
    NULL AS gpu_time_us, NULL AS running, NULL AS on_gpu, NULL AS prefix_cache, NULL AS weights",
    ", NULL AS spilled_from, 0 AS batch",
];

/// A reader never upgrades a journal: it may be an archive, or an older gateway's. Temporary views
/// show it what the later steps would add.
pub fn present_as_current(connection: &Connection, version: usize) -> rusqlite::Result<()> {
    let Some(first) = version.checked_sub(1) else { return Ok(()) };
    if version == 1 {
        connection.execute_batch(LOSSES_VIEW)?;
    }
    match &*ADDED_COLUMNS[first..].concat() {
        "" => Ok(()),
        added => connection.execute_batch(&format!(
            "CREATE TEMP VIEW requests AS SELECT *{added} FROM main.requests"
        )),
    }
}

pub fn prepare_for_writing(connection: &mut Connection, path: &Path) -> Result<(), Error> {
    let failed = |cause| Error::sqlite(path, cause);
    if SCHEMA.version_of(connection, path)? == 0 {
        // Lets the file shrink when its limit is lowered. It can only be chosen now.
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL").map_err(failed)?;
    }
    connection.execute_batch("PRAGMA journal_mode = WAL").map_err(failed)?;
    SCHEMA.migrate(connection, path)?;
    // Shows a missing table or column now, and not at the first request.
    connection.prepare_cached(&row::INSERT).map(drop).map_err(failed)
}
