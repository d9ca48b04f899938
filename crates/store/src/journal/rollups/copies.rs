//! Tells a backup of a journal from another replica's, once they have no record in common.

use rusqlite::{Connection, Result, Row};

use super::Grain;
use super::contents::Contents;
use super::read::{Span, span_of};
use crate::Error;
use crate::journal::schema::FIRST_WITH_ROLLUPS;
use crate::journal::{Period, Reader};

/// The rollups that are compared. One would do, but its first record is not always its first arrival.
const SAMPLES: u32 = 32;

/// What a month's rollup began with. Two replicas do not share that to the microsecond.
#[derive(Clone, Copy, PartialEq)]
struct First {
    seq: i64,
    arrived_at_us: i64,
}

impl Reader {
    /// Whether its rollups of the period have requests that `other` has too, in rollups or records.
    pub fn has_rollups_of(&self, other: &Self, period: Period) -> Result<bool, Error> {
        let period = span_of(period);
        let own = self.firsts(period.clone())?;
        let Some(earliest) = own.first() else { return Ok(false) };
        let others = other.firsts(earliest.arrived_at_us..period.end)?;
        let is_stored = |first: &First| {
            let sql = "SELECT 1 FROM requests WHERE seq = ?1 AND arrived_at_us = ?2";
            other.connection.query_row(sql, (first.seq, first.arrived_at_us), |_| Ok(())).is_ok()
        };
        Ok(own.iter().any(|first| others.contains(first) || is_stored(first)))
    }

    fn firsts(&self, span: Span) -> Result<Vec<First>, Error> {
        if self.version < FIRST_WITH_ROLLUPS {
            return Ok(Vec::new());
        }
        Ok(self.despite_damage(firsts(&self.connection, span))?.unwrap_or_default())
    }
}

fn firsts(connection: &Connection, span: Span) -> Result<Vec<First>> {
    let mut select = connection.prepare(
        "SELECT first_seq, sums FROM rollups WHERE grain = 'month' AND start_us >= ?1 \
         AND start_us < ?2 ORDER BY start_us, first_seq LIMIT ?3",
    )?;
    let decode = |row: &Row| {
        let (seq, window) =
            (row.get(0)?, row.get::<_, Contents>(1).ok().and_then(|it| it.sums.window));
        Ok(window.map(|(first, _)| First { seq, arrived_at_us: first.as_micros() as i64 }))
    };
    let rows = select.query_map((Grain::Month.floor(span.start), span.end, SAMPLES), decode)?;
    rows.filter_map(Result::transpose).collect()
}
