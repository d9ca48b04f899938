use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use rusqlite::{Connection, Result, TransactionBehavior};

use super::budget::{Budget, ROW_BYTES};
use super::clock::Clock;
use super::pending::Pending;
use super::row::{micros, unix_micros};
use super::{Cause, Loss, losses, rollups};

const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// A full journal deletes rows with every batch, so deletions are logged as totals, this often.
const LOG_INTERVAL: Duration = Duration::from_mins(10);

/// Deletes rows that are too old or too many, one small transaction at a time.
///
/// Rows are stored in the order in which requests ended, which is near enough to the order of age
/// that deleting from the front needs no index.
pub struct Retention {
    max_age: Duration,
    budget: Budget,
    may_be_too_large: bool,
    next_sweep: Instant,
    sweep: Sweep,
    clock: Clock,
    /// The clock's time at the last sweep.
    swept_at: i64,
    counts: Arc<Pending>,
    /// The rows deleted by age and by size that have not been logged yet.
    unlogged: [u64; 2],
    told_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Sweep {
    Done,
    Due,
    /// Deleting what arrived before this time. It is fixed, so that the sweep ends.
    Before(i64),
}

impl Retention {
    pub fn new(max_age: Duration, budget: Budget, clock: Clock, counts: Arc<Pending>) -> Self {
        Self {
            max_age,
            budget,
            may_be_too_large: true,
            next_sweep: Instant::now(),
            sweep: Sweep::Done,
            clock,
            swept_at: 0,
            counts,
            unlogged: [0; 2],
            told_at: None,
        }
    }

    pub fn note_growth(&mut self) {
        self.may_be_too_large = true;
    }

    pub fn has_work(&mut self) -> bool {
        let now = Instant::now();
        if self.sweep == Sweep::Done && now >= self.next_sweep {
            self.sweep = Sweep::Due;
            self.next_sweep =
                now + (self.max_age / 10).clamp(Duration::from_millis(100), LONGEST_SWEEP_INTERVAL);
        }
        self.may_be_too_large || self.sweep != Sweep::Done
    }

    pub fn step(&mut self, connection: &mut Connection) -> Result<()> {
        // Measuring under the write lock keeps two gateways from both deleting the same excess.
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if self.sweep == Sweep::Due {
            self.swept_at =
                self.clock.advance(&transaction, self.max_age, &self.counts.has_warned_of_clock)?;
            self.sweep = Sweep::Before(self.swept_at.saturating_sub(micros(self.max_age)));
        }
        // First, so that records are not deleted to make room for rollups that are due to go.
        if rollups::trim(&transaction, self.budget, self.swept_at)? {
            self.may_be_too_large = true;
            return transaction.commit();
        }
        let (by_size, mut by_age) = (self.reduce_size(&transaction)?, 0);
        self.may_be_too_large = by_size.is_some();
        if let (None, Sweep::Before(limit)) = (by_size, self.sweep) {
            // Rows dated in the future by a wrong clock must not block the deletion of later rows.
            let last =
                end_of_front(&transaction, self.budget.prune, unix_micros(SystemTime::now()))?;
            by_age = delete(&transaction, self.budget, Cause::MaxAge, last, limit)?;
            if by_age == 0 {
                self.sweep = Sweep::Done;
            }
        }
        transaction.commit()?;
        let by_size = by_size.unwrap_or(0);
        self.counts.deleted_by_age.fetch_add(by_age, Relaxed);
        self.counts.deleted_by_size.fetch_add(by_size, Relaxed);
        self.unlogged = [self.unlogged[0] + by_age, self.unlogged[1] + by_size];
        if !self.has_work() && self.told_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            self.tell();
        }
        Ok(())
    }

    fn tell(&mut self) {
        let [by_age, by_size] = std::mem::take(&mut self.unlogged);
        if by_age > 0 {
            tracing::info!(records = by_age, "deleted the records older than journal.max_age");
        }
        if by_size > 0 {
            tracing::warn!(records = by_size, "deleted the oldest records, for journal.max_size");
        }
        if by_age + by_size > 0 {
            self.told_at = Some(Instant::now());
        }
    }

    /// How many rows it deleted, or `None` if there was nothing to do.
    fn reduce_size(&self, connection: &Connection) -> Result<Option<u64>> {
        let read = |pragma| {
            connection.pragma_query_value(None, pragma, |row| row.get::<_, u32>(0).map(u64::from))
        };
        let page = read("page_size")?;
        let file = read("page_count")? * page;
        if file <= self.budget.rows {
            return Ok(None);
        }
        let excess =
            file.saturating_sub(read("freelist_count")? * page).saturating_sub(self.budget.rows);
        if excess > 0 {
            let last = end_of_front(connection, excess.min(self.budget.prune), i64::MAX)?;
            let deleted = delete(connection, self.budget, Cause::MaxSize, last, i64::MAX)?;
            return Ok((deleted > 0).then_some(deleted));
        }
        let pages = file.saturating_sub(self.budget.file).min(self.budget.prune).div_ceil(page);
        let mut shrunk = false;
        if pages > 0 {
            // It frees one page for each row that is fetched.
            connection.pragma(None, "incremental_vacuum", pages as i64, |_| {
                shrunk = true;
                Ok(())
            })?;
        }
        Ok(shrunk.then_some(0))
    }
}

impl Drop for Retention {
    fn drop(&mut self) {
        self.tell();
    }
}

/// Deletes the rows up to `last` that arrived before `limit`, notes the loss, and counts them.
/// Any that are not yet in the rollups are added first.
fn delete(
    connection: &Connection,
    budget: Budget,
    cause: Cause,
    last: Option<i64>,
    limit: i64,
) -> Result<u64> {
    const ROWS: &str = "FROM requests WHERE seq <= ?1 AND arrived_at_us < ?2";
    let sql = format!("SELECT count(*), min(arrived_at_us), max(arrived_at_us) {ROWS}");
    let mut summary = connection.prepare_cached(&sql)?;
    let found = summary.query_row((last, limit), |row| <(u32, Option<i64>, _)>::try_from(row))?;
    let (count, Some(from), Some(until)) = found else { return Ok(0) };
    rollups::advance(connection, budget, u32::MAX, last.unwrap_or(0))?;
    connection.prepare_cached(&format!("DELETE {ROWS}"))?.execute((last, limit))?;
    // Capped at now, or a row dated in the future would mark reports as incomplete until then.
    let until = unix_micros(SystemTime::now()).min(until);
    losses::note(connection, &Loss::new(cause, from.min(until), until, Some(count.into())))?;
    Ok(count.into())
}

/// The last `seq` of the first rows that take about `bytes`, among those that arrived by then.
fn end_of_front(connection: &Connection, bytes: u64, arrived_by: i64) -> Result<Option<i64>> {
    let mut front = connection.prepare_cached(
        "SELECT seq, octet_length(id) + octet_length(gaps) + octet_length(prefix_hashes) \
         FROM requests WHERE arrived_at_us <= ?1 ORDER BY seq",
    )?;
    let mut rows = front.query([arrived_by])?;
    let (mut last, mut passed) = (None, 0);
    while passed < bytes
        && let Some(row) = rows.next()?
    {
        last = Some(row.get(0)?);
        passed += ROW_BYTES + u64::from(row.get::<_, u32>(1)?);
    }
    Ok(last)
}
