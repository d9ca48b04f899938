//! Finds the first and the last `seq` of a journal, even if the pages at its ends are damaged.

use rusqlite::{Connection, Result};

/// Set above what a page can hold, to allow for the pages that a damaged file has lost.
const MOST_ROWS_PER_PAGE: i64 = 128;
/// Limits each search to about half a second.
const MAX_PROBES: i64 = 100_000;

/// With no rows, the first is greater than the last.
pub fn ends(connection: &Connection) -> Result<(i64, i64)> {
    let sql = "SELECT coalesce((SELECT min(seq) FROM requests), 1), \
               coalesce((SELECT max(seq) FROM requests), 0)";
    connection.query_row(sql, [], |row| row.try_into())
}

/// A range around the rows that can be read. SQLite cannot say where a damaged end lies, so this
/// takes one good row, and probes inwards from as far away as the file's size allows.
pub fn readable_ends(connection: &Connection) -> (i64, i64) {
    let number = |sql: &str| connection.query_row(sql, [], |row| row.get::<_, i64>(0)).ok();
    let lookup = "SELECT 1 FROM requests WHERE seq = ?1";
    let Ok(mut lookup) = connection.prepare(lookup) else { return (1, 0) };
    let mut exists = |seq: &i64| lookup.exists([seq]).unwrap_or(false);
    let reach = number("PRAGMA page_count").unwrap_or(0) * MOST_ROWS_PER_PAGE;
    let stride = reach / MAX_PROBES + 1;

    let first = number("SELECT min(seq) FROM requests");
    let last = number("SELECT max(seq) FROM requests");
    // About a page's rows apart in a small file, and further in a large one.
    let mut anywhere = (0..MAX_PROBES).map(|nth| 1 + nth * (reach / 1024 + 1));
    let Some(good) = first.or(last).or_else(|| anywhere.find(&mut exists)) else { return (1, 0) };
    let mut outermost = |direction: i64| {
        let inwards =
            (0..=reach / stride).rev().map(|nth| good.saturating_add(direction * nth * stride));
        let found = inwards.filter(|seq| *seq > 0).find(&mut exists);
        found.unwrap_or(good).saturating_add(direction * stride)
    };
    (first.unwrap_or_else(|| outermost(-1)), last.unwrap_or_else(|| outermost(1)))
}
