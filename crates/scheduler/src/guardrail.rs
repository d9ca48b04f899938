//! Whether an arm of an experiment is clearly harming its users.

use std::collections::{BTreeMap, VecDeque};

use tailwise_core::{Outcome, Record, Verdict};

/// How many requests count as recent. They are tested apart from the older ones, so that an arm
/// that breaks after a long good run is stopped as soon as one that was broken from the start.
const RECENT_REQUESTS: usize = 256;
/// The weight of an older request falls by a factor of e over this many later ones.
const DECAY_REQUESTS: f64 = 4096.0;
/// One conversation that keeps failing says little about an arm, so only this many of its requests
/// are counted.
const MOST_OF_A_CONVERSATION: usize = 2;
/// The width of the confidence bounds, in standard errors. It is high because the test is repeated
/// after every request.
const Z_SCORE: f64 = 4.0;
/// A burst can overload a healthy arm by chance, and its misses then come in a run, which is not
/// what the bounds assume. So recent misses stop an arm only if their share is this much further
/// above the control's than the guardrail asks.
const RECENT_GAP: f64 = 0.6;
/// The same for all its misses, recent and older.
const LASTING_GAP: f64 = 0.5;
/// A smaller excess of misses stops an arm if it is still clear with this many requests counted as
/// one, which is about how many a burst takes in.
const BURST_LENGTH: f64 = 20.0;
/// With this many recent requests, the other tenants can gainsay the one that is harmed most.
const LEAST_OF_OTHER_TENANTS: f64 = 16.0;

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
    recent: VecDeque<Noted>,
    older: Count,
}

#[derive(Clone, Copy, Debug)]
struct Noted {
    tenant: u32,
    conversation: u64,
    harm: Harm,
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
            (_, Verdict::Excluded) | (Outcome::Cancelled, Verdict::Unjudged) => None,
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
    /// `tenant` and `conversation` are hashes.
    pub fn note(&mut self, tenant: u32, conversation: u64, harm: Harm) {
        let own =
            || self.recent.iter().enumerate().filter(|(_, it)| it.conversation == conversation);
        if let Some((oldest, _)) = own().next().filter(|_| own().count() >= MOST_OF_A_CONVERSATION)
        {
            self.recent.remove(oldest);
        } else if self.recent.len() >= RECENT_REQUESTS {
            let was_harmed = self.recent.pop_front().is_some_and(|it| it.harm > Harm::None);
            let Count { harmed, all } = self.older.times(1.0 - 1.0 / DECAY_REQUESTS);
            self.older = Count { harmed: harmed + f64::from(was_harmed), all: all + 1.0 };
        }
        self.recent.push_back(Noted { tenant, conversation, harm });
    }

    /// Those that it counts, of which few are from any one conversation.
    pub fn recent_requests(&self) -> usize {
        self.recent.len()
    }

    /// Tests whether its share of harmed requests is more than `excess` above the control's, with
    /// high confidence. If so, returns its counts and the control's from the test that showed it.
    pub fn exceeds(&self, control: &Self, excess: f64) -> Option<[Count; 2]> {
        let tests = [
            ([self, control].map(|arm| arm.recently(Harm::Failed)), 1.0, excess),
            (
                [self.recently(Harm::Missed), control.recently(Harm::Queued)],
                1.0,
                excess + RECENT_GAP,
            ),
            ([self, control].map(Self::lately), 1.0, excess + LASTING_GAP),
            ([self, control].map(Self::lately), 1.0 / BURST_LENGTH, excess),
        ];
        let is_clear = |([own, usual], weight, gap): &([Count; 2], f64, f64)| {
            own.times(*weight).bound(-Z_SCORE) - usual.times(*weight).bound(Z_SCORE) > *gap
        };
        let (counts, ..) = tests.into_iter().find(is_clear)?;
        (!self.harms_one_tenant_only(control, excess)).then_some(counts)
    }

    /// A tenant can bring harm on itself, and must not end the experiment for the others by that.
    fn harms_one_tenant_only(&self, control: &Self, excess: f64) -> bool {
        let mut harmed = BTreeMap::<u32, usize>::new();
        for noted in self.recent.iter().filter(|it| it.harm > Harm::None) {
            *harmed.entry(noted.tenant).or_default() += 1;
        }
        let most = harmed.into_iter().max_by_key(|(_, count)| *count).map(|(tenant, _)| tenant);
        let [own, usual] =
            [self, control].map(|arm| arm.among(Harm::Queued, |it| Some(it.tenant) != most));
        own.all >= LEAST_OF_OTHER_TENANTS
            && own.harmed / own.all - usual.harmed / usual.all.max(1.0) <= excess
    }

    fn recently(&self, least: Harm) -> Count {
        self.among(least, |_| true)
    }

    fn among(&self, least: Harm, counts: impl Fn(&&Noted) -> bool) -> Count {
        let counted = || self.recent.iter().filter(&counts);
        let harmed = counted().filter(|it| it.harm >= least).count();
        Count { harmed: harmed as f64, all: counted().count() as f64 }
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

    /// A bound of the Wilson score interval for the share of harmed requests: the lower one for a
    /// negative `z`.
    fn bound(self, z: f64) -> f64 {
        let Self { harmed, all } = self;
        let spread = (harmed * (all - harmed) / all.max(f64::EPSILON) + z * z / 4.0).sqrt();
        (harmed + z * z / 2.0 + z * spread) / (all + z * z)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(requests: u64, harm: Harm, is_harmed: fn(u64) -> bool) -> Harms {
        let mut harms = Harms::default();
        (0..requests)
            .for_each(|it| harms.note(0, it, if is_harmed(it) { harm } else { Harm::None }));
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
    fn one_tenants_failures_stop_no_arm_that_serves_the_others() {
        let well = after(999, Harm::None, |_| true);
        for (others, is_stopped) in [(Harm::None, false), (Harm::Failed, true)] {
            let mut harms = Harms::default();
            for conversation in 0..500 {
                harms.note(1, conversation, Harm::Failed);
                harms.note(2, conversation + 500, others);
            }
            assert_eq!(harms.exceeds(&well, 0.1).is_some(), is_stopped);
        }
    }

    #[test]
    fn it_takes_many_conversations_and_a_control_that_does_better() {
        let (broken, mut one) = (after(999, Harm::Failed, |_| true), Harms::default());
        (0..999).for_each(|_| one.note(0, 7, Harm::Failed));
        assert!(one.exceeds(&after(999, Harm::None, |_| true), 0.1).is_none());
        assert!(broken.exceeds(&Harms::default(), 0.1).or(broken.exceeds(&broken, 0.0)).is_none());
    }
}
