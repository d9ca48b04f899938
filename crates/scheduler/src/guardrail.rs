//! Whether an arm of an experiment is clearly harming its users.

use std::collections::VecDeque;

use tailwise_core::{Outcome, Record, Verdict};

/// The requests that count as recent, so that an arm that breaks late is caught as soon.
const WINDOW: usize = 256;
/// Older ones fade over this many requests.
const MEMORY: f64 = 4096.0;
/// One conversation that keeps failing says little about an arm.
const MOST_OF_A_CONVERSATION: usize = 2;
/// In standard errors. It is high because the question is asked after every request.
const DOUBT: f64 = 4.0;
/// A burst can overload one arm by chance, and then its misses come in a run. So shares of misses
/// must be further apart by these gaps, over the recent requests and over the longer stretch. Or
/// else this many misses count as one.
const RECENT_GAP: f64 = 0.6;
const LASTING_GAP: f64 = 0.5;
const BURST_LENGTH: f64 = 20.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    None,
    /// It was turned away, or late only for its wait. A healthy arm's queue can hold hundreds of
    /// these after one burst, so they count only over the longer stretch.
    Queued,
    /// It was late even without its wait.
    Missed,
    Failed,
}

/// What has become of an arm's requests.
#[derive(Debug, Default)]
pub struct Harms {
    /// Each with its conversation.
    recent: VecDeque<(u64, Harm)>,
    older: Count,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub harmed: f64,
    pub all: f64,
}

impl Harm {
    /// `None` if the request says nothing about its arm.
    pub fn of(record: &Record) -> Option<Self> {
        match (record.outcome, record.verdict) {
            // The control has the same clients, so only an arm that refuses more is stopped.
            (Outcome::ClientError, _) if record.attempts > 0 => Some(Self::Failed),
            (_, Verdict::Excluded) => None,
            (outcome, _) if outcome == Outcome::Error || record.attempts > 1 => Some(Self::Failed),
            (Outcome::Rejected, _) => Some(Self::Queued),
            (_, Verdict::Missed) => {
                let mut unqueued = record.clone();
                unqueued.leave_out_wait(record.queued);
                Some(if unqueued.verdict == Verdict::Missed { Self::Missed } else { Self::Queued })
            }
            (_, Verdict::Met | Verdict::Unjudged) => Some(Self::None),
        }
    }
}

impl Harms {
    pub fn note(&mut self, conversation: u64, harm: Harm) {
        let own = || self.recent.iter().enumerate().filter(|(_, it)| it.0 == conversation);
        if let Some((oldest, _)) = own().next().filter(|_| own().count() >= MOST_OF_A_CONVERSATION)
        {
            self.recent.remove(oldest);
        } else if self.recent.len() >= WINDOW {
            let was_harmed = self.recent.pop_front().is_some_and(|it| it.1 > Harm::None);
            let Count { harmed, all } = self.older.times(1.0 - 1.0 / MEMORY);
            self.older = Count { harmed: harmed + f64::from(was_harmed), all: all + 1.0 };
        }
        self.recent.push_back((conversation, harm));
    }

    /// If its share of harm is beyond doubt more than `excess` above the control's: the counts of
    /// the two that show it.
    pub fn exceeds(&self, control: &Self, excess: f64) -> Option<[Count; 2]> {
        let tests = [
            ([self, control].map(|it| it.recently(Harm::Failed)), 1.0, excess),
            (
                [self.recently(Harm::Missed), control.recently(Harm::Queued)],
                1.0,
                excess + RECENT_GAP,
            ),
            ([self, control].map(Self::lately), 1.0, excess + LASTING_GAP),
            ([self, control].map(Self::lately), 1.0 / BURST_LENGTH, excess),
        ];
        let is_clear = |([own, usual], weight, gap): &([Count; 2], f64, f64)| {
            own.times(*weight).bound(-DOUBT) - usual.times(*weight).bound(DOUBT) > *gap
        };
        tests.into_iter().find(is_clear).map(|(counts, ..)| counts)
    }

    fn recently(&self, least: Harm) -> Count {
        let harmed = self.recent.iter().filter(|(_, harm)| *harm >= least).count();
        Count { harmed: harmed as f64, all: self.recent.len() as f64 }
    }

    fn lately(&self) -> Count {
        let Count { harmed, all } = self.recently(Harm::Queued);
        Count { harmed: harmed + self.older.harmed, all: all + self.older.all }
    }
}

impl Count {
    fn times(self, weight: f64) -> Self {
        Self { harmed: self.harmed * weight, all: self.all * weight }
    }

    /// Wilson's, for the share of harm.
    fn bound(self, z: f64) -> f64 {
        let Self { harmed, all } = self;
        let spread = (harmed * (all - harmed) / all.max(1e-9) + z * z / 4.0).sqrt();
        (harmed + z * z / 2.0 + z * spread) / (all + z * z)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(requests: u64, harm: Harm, is_harmed: fn(u64) -> bool) -> Harms {
        let mut harms = Harms::default();
        (0..requests).for_each(|it| harms.note(it, if is_harmed(it) { harm } else { Harm::None }));
        harms
    }

    #[test]
    fn failures_stop_an_arm_soon_and_misses_once_they_are_gross_or_last() {
        let well = after(10_000, Harm::None, |_| true);
        let is_stopped = |harms: Harms| harms.exceeds(&well, 0.1).is_some();
        assert!(is_stopped(after(10, Harm::Failed, |_| true)));
        assert!(is_stopped(after(10_000, Harm::Failed, |it| it > 9900)));
        assert!(is_stopped(after(60, Harm::Missed, |_| true)));
        assert!(is_stopped(after(3000, Harm::Missed, |it| it % 3 == 0)));
        assert!(!is_stopped(after(1000, Harm::Missed, |it| it > 850)));
        assert!(is_stopped(after(5000, Harm::Missed, |it| it > 4700)));
        assert!(!is_stopped(after(5000, Harm::Queued, |it| it > 4500)));
        assert!(is_stopped(after(60, Harm::Queued, |_| true)));
    }

    #[test]
    fn it_takes_many_conversations_and_a_control_that_does_better() {
        let (broken, mut one) = (after(999, Harm::Failed, |_| true), Harms::default());
        (0..999).for_each(|_| one.note(7, Harm::Failed));
        assert!(one.exceeds(&after(999, Harm::None, |_| true), 0.1).is_none());
        assert!(broken.exceeds(&Harms::default(), 0.1).or(broken.exceeds(&broken, 0.0)).is_none());
    }
}
