use std::time::{Duration, Instant};

use super::Stats;
use crate::Error;

const WARNING_INTERVAL: Duration = Duration::from_secs(30);
/// A failure that loses no record is logged only if it lasts this long. Gateways that share a
/// folder often wait a moment for each other.
const FAILURE_GRACE: Duration = Duration::from_secs(5);

/// Tells the operator about failures and lost records, without flooding a log that may be on the
/// same full disk.
#[derive(Default)]
pub struct LossLog {
    warned_at: Option<Instant>,
    /// The counts at the last warning.
    warned_of: Stats,
    failing_since: Option<Instant>,
    awaiting_recovery: bool,
    /// The latest failure that has not been logged yet.
    unlogged: Option<Error>,
}

impl LossLog {
    pub fn observe(&mut self, failure: Option<Error>, stats: Stats, now: Instant) {
        let failing = failure.is_some();
        let lost_more = stats.dropped > self.warned_of.dropped;
        self.failing_since = failing.then(|| self.failing_since.unwrap_or(now));
        self.unlogged = failure.or(self.unlogged.take().filter(|_| lost_more));
        if self.awaiting_recovery && !failing && stats.written > self.warned_of.written {
            self.awaiting_recovery = false;
            tracing::info!(dropped = stats.dropped, "the journal is being written again");
        }
        let may_warn = self.warned_at.is_none_or(|at| now - at >= WARNING_INTERVAL);
        let lasting = self.failing_since.is_some_and(|since| now - since >= FAILURE_GRACE);
        if may_warn && (lost_more || lasting) {
            self.warn(stats);
            (self.warned_at, self.warned_of, self.awaiting_recovery) = (Some(now), stats, failing);
        }
    }

    pub fn close(mut self, stats: Stats) {
        if stats.dropped > self.warned_of.dropped {
            self.warn(stats);
        }
    }

    fn warn(&mut self, Stats { dropped, .. }: Stats) {
        match self.unlogged.take() {
            Some(error) if dropped > self.warned_of.dropped => {
                tracing::warn!(dropped, "journal records were lost: {error}");
            }
            Some(error) => tracing::warn!("cannot write the journal: {error}"),
            None => tracing::warn!(
                dropped,
                "records came faster than the journal could take them; raise journal.max_pending"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a failure that lasts for 70 s is told.
    fn warnings(dropped_per_second: u64) -> Vec<u64> {
        let start = Instant::now();
        let mut log = LossLog::default();
        let warned_at = (0..70).filter(|&second| {
            let now = start + Duration::from_secs(second);
            let stats = Stats { written: 0, dropped: (second + 1) * dropped_per_second };
            log.observe(Some(Error::Busy { path: "journal.db".into() }), stats, now);
            log.warned_at == Some(now)
        });
        warned_at.collect()
    }

    #[test]
    fn losses_are_told_at_once_and_then_once_an_interval() {
        assert_eq!(warnings(1), [0, 30, 60]);
    }

    #[test]
    fn a_failure_that_loses_nothing_is_told_only_if_it_lasts() {
        assert_eq!(warnings(0), [5, 35, 65]);
    }
}
