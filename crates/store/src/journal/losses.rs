//! The journal's account of the records that it lacks, so that a report can say so.

use std::time::{Duration, SystemTime};

use rusqlite::{Connection, Result, Row};

use super::Period;
use super::row::{from_unix_micros, micros, unix_micros};

/// Losses this close in time share a row.
const NEAR: Duration = Duration::from_secs(60);
/// With this many rows, a new loss is merged into the last row of its cause, however far apart.
const MAX_ROWS: i64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    MaxAge,
    MaxSize,
    /// Deleted by age or by size, by a release that did not record which.
    Retention,
    /// They were never written.
    Dropped,
    Damaged,
    Moved,
}

/// Records that are missing, of requests that arrived between two times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    pub cause: Cause,
    /// `None` if it reaches back to the journal's start.
    pub from: Option<SystemTime>,
    pub until: SystemTime,
    pub requests: Option<u64>,
}

impl Cause {
    const ALL: [Self; 6] =
        [Self::MaxAge, Self::MaxSize, Self::Retention, Self::Dropped, Self::Damaged, Self::Moved];

    pub fn is_retention(self) -> bool {
        matches!(self, Self::MaxAge | Self::MaxSize | Self::Retention)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::MaxAge => "max_age",
            Self::MaxSize => "max_size",
            Self::Retention => "retention",
            Self::Dropped => "dropped",
            Self::Damaged => "damaged",
            Self::Moved => "moved",
        }
    }
}

impl Loss {
    pub(super) fn new(cause: Cause, from_us: i64, until_us: i64, requests: Option<u64>) -> Self {
        let from = (from_us > 0).then(|| from_unix_micros(from_us));
        Self { cause, from, until: from_unix_micros(until_us), requests }
    }

    pub(super) fn until_now(cause: Cause) -> Self {
        Self { cause, from: None, until: SystemTime::now(), requests: None }
    }

    /// One loss that covers both.
    pub fn with(self, other: Self) -> Self {
        Self {
            cause: self.cause,
            from: self.from.min(other.from),
            until: self.until.max(other.until),
            requests: self.requests.zip(other.requests).map(|(a, b)| a.saturating_add(b)),
        }
    }
}

pub(super) fn note(connection: &Connection, loss: &Loss) -> Result<()> {
    // Retention deletes the oldest rows first, so its losses form one continuous period.
    let near =
        if matches!(loss.cause, Cause::MaxAge | Cause::MaxSize) { i64::MAX } else { micros(NEAR) };
    let (cause, requests) = (loss.cause.as_str(), loss.requests.map(u64::cast_signed));
    let (from, until) = (loss.from.map_or(0, unix_micros), unix_micros(loss.until));
    let mut extend = connection.prepare_cached(
        "UPDATE losses SET from_us = min(from_us, ?2), until_us = max(until_us, ?3), \
             requests = requests + ?4 \
         WHERE rowid = (SELECT max(rowid) FROM losses WHERE cause = ?1) \
             AND (?2 - until_us <= ?5 OR (SELECT count(*) FROM losses) >= ?6)",
    )?;
    if extend.execute((cause, from, until, requests, near, MAX_ROWS))? == 0 {
        let insert = "INSERT INTO losses VALUES (?1, ?2, ?3, ?4)";
        connection.execute(insert, (cause, from, until, requests))?;
    }
    Ok(())
}

/// At most one for each cause, which covers all of its losses that reach into the period.
pub(super) fn during(connection: &Connection, period: Period) -> Result<Vec<Loss>> {
    let mut select = connection.prepare(
        "SELECT min(from_us), max(until_us), sum(requests) FROM losses \
         WHERE cause = ?1 AND until_us >= ?2 AND from_us < ?3 GROUP BY cause",
    )?;
    let since = period.since.map_or(i64::MIN, unix_micros);
    let until = period.until.map_or(i64::MAX, unix_micros);
    let mut losses = Vec::new();
    for cause in Cause::ALL {
        let decode = |row: &Row| {
            let requests = row.get::<_, Option<i64>>(2)?.map(i64::cast_unsigned);
            Ok(Loss::new(cause, row.get(0)?, row.get(1)?, requests))
        };
        losses
            .extend(select.query_map((cause.as_str(), since, until), decode)?.next().transpose()?);
    }
    Ok(losses)
}
