//! Whether the arms got the shares of conversations that they were meant to.

use std::time::SystemTime;

use super::sample::{Conversation, Sample};

/// The odds at which it is called, so that a sound split is called once in a thousand epochs.
const ODDS: f64 = 1000.0;
/// The weight, in conversations, of the belief that the split is about right.
const PRIOR: f64 = 20.0;

/// Each arm's conversations, if they do not fit the shares. It is a sequential multinomial test.
pub(super) fn mismatch(sample: &Sample, now: SystemTime) -> Option<Vec<u64>> {
    let (evidence, arms) = (sample.evidence, &sample.evidence.epoch.arms);
    if evidence.is_shadowed() {
        return None;
    }
    // A fast arm reports first, so only conversations that any arm has had time for are counted.
    let longest = sample.all().map(|it| it.e2e_ms / 1e3).fold(0.0, f32::max);
    let settled = evidence.seconds_until(now) - f64::from(longest);
    // Journal by journal, as one conversation may be in several under other names.
    (0..evidence.journals).find_map(|journal| {
        let (mut counts, mut log_odds) = (vec![0; arms.len()], 0.0);
        let counted = sample.conversations.iter().filter(|conversation| {
            conversation.journal == journal && conversation.began <= settled
        });
        for (earlier, Conversation { arm, .. }) in counted.enumerate() {
            let (count, share) = (&mut counts[*arm], arms[*arm].share);
            let seen = (PRIOR * share + *count as f64) / (PRIOR + earlier as f64);
            log_odds += (seen / share).ln();
            *count += 1;
        }
        (log_odds > ODDS.ln()).then_some(counts)
    })
}
