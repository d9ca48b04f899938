//! Whether a backend's speed has changed, compared at like concurrency and context.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tailwise_core::{Outcome, Record};

use super::Finding;
use crate::present::figure;

const HOUR: u64 = 3600;
/// Counted back from the backend's last request: its last hour, the day before, the week before.
const AGES: [u64; 3] = [HOUR, 24 * HOUR, 8 * 24 * HOUR];
const LEAST_STREAMS: f64 = 30.0;
const NOTABLE: f64 = 1.3;

/// Streams are compared only if they share a band of concurrency, a power of two of context length,
/// and a model.
type Conditions = (u32, u32, Option<Arc<str>>);

#[derive(Default)]
pub(crate) struct Drift {
    last: Option<SystemTime>,
    /// One entry for each period in [`AGES`].
    alike: BTreeMap<Conditions, [Tpots; 3]>,
}

#[derive(Clone, Copy, Default)]
struct Tpots {
    count: f64,
    log_sum: f64,
}

impl Drift {
    /// Ages count back from the first record added, so records must come roughly newest first.
    pub fn add(&mut self, record: &Record, band: u32) {
        let Some(tpot) =
            record.tpot.filter(|tpot| record.outcome == Outcome::Ok && !tpot.is_zero())
        else {
            return;
        };
        let age = self.last.get_or_insert(record.arrived_at).duration_since(record.arrived_at);
        let age = age.unwrap_or(Duration::ZERO).as_secs();
        let Some(period) = AGES.iter().position(|limit| age < *limit) else { return };
        let context = (record.prompt_tokens.map_or(0, |count| count.tokens) / 1024 + 1).ilog2();
        let tpots =
            &mut self.alike.entry((band, context, record.model.clone())).or_default()[period];
        tpots.count += 1.0;
        tpots.log_sum += (tpot.as_secs_f64() * 1e3).ln();
    }

    pub fn finding(&self, backend: &str) -> Option<Finding> {
        let against = |recent: usize, lately: &str, before: &str| {
            let (streams, now, then) = self.compare(recent)?;
            let (kind, speed) = match now / then {
                1.8..2.25 => ("slowed", "half".into()),
                ratio @ NOTABLE.. => ("slowed", format!("{:.0}% of", 100.0 / ratio)),
                ratio if ratio <= 1.0 / NOTABLE => ("sped_up", format!("{:.1} times", 1.0 / ratio)),
                _ => return None,
            };
            let [now, then] = [now, then].map(|tpot| figure(Some(tpot)));
            Some(Finding {
                kind,
                text: format!("{backend} runs at {speed} its speed of {before}."),
                evidence: format!(
                    "A token took {now} ms in its last {lately} and {then} ms before, over \
                     {streams} or more streams in each at like concurrency and context."
                ),
            })
        };
        against(2, "day", "the week before").or_else(|| against(1, "hour", "the day before"))
    }

    /// The streams compared, and the typical TPOT in the first `recent` periods and in the next.
    fn compare(&self, recent: usize) -> Option<(f64, f64, f64)> {
        let (mut streams, mut now, mut then) = (0.0, 0.0, 0.0);
        for periods in self.alike.values() {
            let sum = |pick: fn(&Tpots) -> f64| periods[..recent].iter().map(pick).sum::<f64>();
            let (count, before) = (sum(|tpots| tpots.count), periods[recent]);
            let weight = count.min(before.count);
            if weight > 0.0 {
                streams += weight;
                now += weight * sum(|tpots| tpots.log_sum) / count;
                then += weight * before.log_sum / before.count;
            }
        }
        (streams >= LEAST_STREAMS).then(|| (streams, (now / streams).exp(), (then / streams).exp()))
    }
}
