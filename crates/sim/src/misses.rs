//! Why the requests of a run missed the SLO.

use std::collections::BTreeMap;

use tailwise_core::{Outcome, Verdict};
use tailwise_emulator::Profile;
use tailwise_workload::Trace;

use crate::ceiling::ideal_hits;
use crate::{Fate, Results};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// It was refused, or its backend failed.
    NotServed,
    /// Its first token was late, and most of its prefill was of tokens that the fleet could have
    /// had cached.
    CacheMiss,
    /// It waited for so long that its first token was known to be late.
    Queue,
    /// Its first token was late, though predicted to be on time.
    Prediction,
    /// Its first token was on time, and other requests' work slowed the rest.
    Interference,
}

impl Cause {
    pub const ALL: [Self; 5] =
        [Self::NotServed, Self::CacheMiss, Self::Queue, Self::Prediction, Self::Interference];

    pub fn name(self) -> &'static str {
        ["not served", "cache miss", "queue", "prediction", "interference"][self as usize]
    }

    fn of(fate: &Fate, ideal_hit: u32) -> Self {
        let target = fate.slo.ttft_target(fate.prompt_tokens);
        let is_late = |ttft| target.is_some_and(|target| ttft > Some(target));
        let lost = ideal_hit.saturating_sub(fate.cached_tokens);
        if fate.outcome != Outcome::Ok {
            Self::NotServed
        } else if !is_late(fate.ttft) {
            Self::Interference
        } else if lost > (fate.prompt_tokens - fate.cached_tokens) / 2 {
            Self::CacheMiss
        } else if is_late(fate.predicted_ttft) {
            Self::Queue
        } else {
            Self::Prediction
        }
    }
}

/// Counts the scored misses of a run of one `trace` on `fleet`.
pub fn misses(fleet: &[Profile], trace: &Trace, results: &Results) -> BTreeMap<Cause, usize> {
    let mut counts = BTreeMap::new();
    let scored = results.fates.iter().zip(ideal_hits(fleet, trace)).skip(results.warm_up);
    for (fate, ideal_hit) in scored.filter(|(fate, _)| fate.verdict == Verdict::Missed) {
        *counts.entry(Cause::of(fate, ideal_hit)).or_default() += 1;
    }
    counts
}
