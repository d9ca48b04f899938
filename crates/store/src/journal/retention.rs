use std::time::{Duration, Instant, SystemTime};

use rusqlite::{Connection, Result, TransactionBehavior};

use super::budget::{Budget, ROW_BYTES};
use super::row::{micros, unix_micros};

const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// Deletes rows that are too old or too many, one small transaction at a time.
///
/// Rows are stored in the order in which requests ended, which is near enough to the order of age
/// that deleting from the front needs no index.
pub struct Retention {
    max_age: Duration,
    budget: Budget,
    may_be_too_large: bool,
    next_sweep: Instant,
    /// The time at which the running sweep for old rows began. Fixed, so that the sweep ends.
    sweep: Option<SystemTime>,
}

impl Retention {
    pub fn new(max_age: Duration, budget: Budget) -> Self {
        Self { max_age, budget, may_be_too_large: true, next_sweep: Instant::now(), sweep: None }
    }

    pub fn note_growth(&mut self) {
        self.may_be_too_large = true;
    }

    pub fn has_work(&mut self) -> bool {
        let now = Instant::now();
        if self.sweep.is_none() && now >= self.next_sweep {
            self.sweep = Some(SystemTime::now());
            self.next_sweep =
                now + (self.max_age / 10).clamp(Duration::from_millis(100), LONGEST_SWEEP_INTERVAL);
        }
        self.may_be_too_large || self.sweep.is_some()
    }

    pub fn step(&mut self, connection: &mut Connection) -> Result<()> {
        // Measuring under the write lock keeps two gateways from both deleting the same excess.
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        self.may_be_too_large = self.reduce_size(&transaction)?;
        if !self.may_be_too_large
            && let Some(now) = self.sweep
            && self.delete_expired(&transaction, now)? == 0
        {
            self.sweep = None;
        }
        transaction.commit()
    }

    /// False if there was nothing to do.
    fn reduce_size(&self, connection: &Connection) -> Result<bool> {
        let read = |pragma| {
            connection.pragma_query_value(None, pragma, |row| row.get::<_, u32>(0).map(u64::from))
        };
        let page = read("page_size")?;
        let file = read("page_count")? * page;
        if file <= self.budget.rows {
            return Ok(false);
        }
        let excess =
            file.saturating_sub(read("freelist_count")? * page).saturating_sub(self.budget.rows);
        if excess > 0 {
            let last = end_of_front(connection, excess.min(self.budget.prune), i64::MAX)?;
            let mut delete = connection.prepare_cached("DELETE FROM requests WHERE seq <= ?1")?;
            return Ok(delete.execute([last])? > 0);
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
        Ok(shrunk)
    }

    fn delete_expired(&self, connection: &Connection, now: SystemTime) -> Result<usize> {
        let now = unix_micros(now);
        // Rows from the future, left by a wrong clock, must not shield the rows behind them.
        let last = end_of_front(connection, self.budget.prune, now)?;
        connection
            .prepare_cached("DELETE FROM requests WHERE seq <= ?1 AND arrived_at_us < ?2")?
            .execute((last, now.saturating_sub(micros(self.max_age))))
    }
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
