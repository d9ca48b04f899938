//! Sums of records by hour and by month, which outlive the records and are quicker to read.
//!
//! They are made from the stored rows, in the order of `seq`, and the transaction that adds a row
//! to them also moves a mark past it. So each row counts once, whichever process or release wrote
//! it, and a reader takes the rows after the mark from the records.

mod contents;
mod copies;
mod grain;
mod read;
mod write;

use rusqlite::{Connection, Result};

pub use contents::{Histograms, Rollup, View};
pub use grain::Grain;
pub use read::{Cut, Remainder, RollupUse};
pub(super) use write::{advance, copy, is_behind, lack, mark_all_as_rolled_up, trim};

/// The table `rolled_up`, which `schema/5.sql` explains.
#[derive(Clone, Copy)]
struct Progress {
    seq: i64,
    whole_from: i64,
    /// By grain.
    kept_from: [i64; 2],
    bytes: [i64; 2],
}

impl Progress {
    fn load(connection: &Connection) -> Result<Self> {
        let sql = "SELECT seq, whole_from_us, hour_from_us, month_from_us, hour_bytes, month_bytes \
                   FROM rolled_up";
        let (seq, whole_from, hour_from, month_from, hour_bytes, month_bytes) =
            connection.prepare_cached(sql)?.query_row([], |row| row.try_into())?;
        let (kept_from, bytes) = ([hour_from, month_from], [hour_bytes, month_bytes]);
        Ok(Self { seq, whole_from, kept_from, bytes })
    }

    fn save(self, connection: &Connection) -> Result<()> {
        let sql = "UPDATE rolled_up SET seq = ?, whole_from_us = ?, hour_from_us = ?, \
                   month_from_us = ?, hour_bytes = ?, month_bytes = ?";
        let Self { seq, whole_from, kept_from, bytes } = self;
        let values = [seq, whole_from, kept_from[0], kept_from[1], bytes[0], bytes[1]];
        connection.prepare_cached(sql)?.execute(values).map(drop)
    }
}
