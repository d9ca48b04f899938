//! Whether a report has the journals of all the replicas that ran in its period.

use std::time::{Duration, UNIX_EPOCH};

use tailwise_store::journal::{CostSpan, Sums};

use crate::Finding;

/// The share of the time that may be unaccounted for, as replicas learn late that one has left.
const TOLERANCE: f64 = 0.01;
/// In a short period, one restart takes more than that share.
const RESTART: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct ReplicaTime {
    /// For which any of the gateways ran.
    running: Duration,
    /// Each gateway's time, divided by the replicas that it knew of.
    accounted_for: Duration,
    most_replicas: u32,
}

impl ReplicaTime {
    pub fn of<'a>(spans: impl IntoIterator<Item = &'a CostSpan>) -> Self {
        let mut spans: Vec<_> = spans.into_iter().collect();
        spans.sort_by_key(|span| span.from);
        let (mut time, mut counted_until) = (Self::default(), UNIX_EPOCH);
        for span in spans {
            let since = |from| span.until.duration_since(from).unwrap_or_default();
            time.running += since(span.from.max(counted_until));
            time.accounted_for += since(span.from) / span.costs.replicas.max(1);
            time.most_replicas = time.most_replicas.max(span.costs.replicas);
            counted_until = counted_until.max(span.until);
        }
        time
    }

    pub fn lacks_some(&self) -> bool {
        self.lacks_more_than(self.running.mul_f64(TOLERANCE))
    }

    fn lacks_more_than(&self, allowed: Duration) -> bool {
        self.running.saturating_sub(self.accounted_for) > allowed
    }

    pub fn finding(&self, total: &Sums) -> Option<Finding> {
        // A gateway that is alone, and has no costs, notes no spans.
        let window = total.window.map(|(first, last)| last - first).unwrap_or_default();
        let allowed = window.max(self.running).mul_f64(TOLERANCE).max(RESTART);
        self.lacks_more_than(allowed).then(|| Finding {
            kind: "replica_left_out",
            text: "Other replicas served in this period too, and their requests are left out."
                .into(),
            evidence: format!(
                "Up to {} replicas ran at once. Give each one's folder to --data-dir.",
                self.most_replicas
            ),
        })
    }
}
