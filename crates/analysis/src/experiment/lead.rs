//! Leads that a fair comparison of equal engines can show too. Such a lead wins only once the
//! engine is seen to be better itself.

use tailwise_core::{Metric, Outcome};

use super::estimate::{ALPHA, BLOCKS, Mean, share};
use super::sample::{Conversation, Point, Sample};
use super::{Comparison, Question, load, speed};
use crate::Finding;

/// Shorter replies, or less to prefill, may explain a lead from this ratio on.
pub(super) const NOTABLE_ADVANTAGE: f64 = 1.02;
/// Between two busy arms the backlog moves as a random walk, which takes about the square of the
/// requests in flight, in conversations, to cross over. An epoch needs this many crossings.
const CROSSINGS: f64 = 8.0;
/// Conversations last if each takes up this much of the epoch on average. The longest stretches of
/// time that the variance is taken over then share them.
const LASTING: f64 = 4.0 / BLOCKS as f64;

/// That of the first arm over the second.
pub(super) struct Lead<'a> {
    pub sample: &'a Sample<'a>,
    pub question: Question,
    pub arms: [usize; 2],
    pub comparison: Comparison,
}

impl Lead<'_> {
    /// What else may explain it.
    pub fn doubt(&self) -> Option<Finding> {
        let [leader, other] = self.arms.map(|arm| self.sample.name(arm));
        let (cause, remedy) = self.other_cause().filter(|_| !self.is_by_errors())?;
        Some(Finding {
            kind: "unconfirmed_lead",
            text: format!("{leader} is ahead of {other}, which may come from {cause}."),
            evidence: format!("Its engine is not yet seen to be faster itself. {remedy}"),
        })
    }

    /// With what would rule it out.
    fn other_cause(&self) -> Option<(&'static str, &'static str)> {
        const SHORTER: (&str, &str) =
            ("its shorter replies", "Wait, or have both write replies of one length.");
        let (sample, lengths) = (self.sample, self.length_ratio());
        let is_busy = !load::is_idle(sample);
        if lengths > NOTABLE_ADVANTAGE && !self.holds_at_equal_length(lengths) {
            return Some(SHORTER);
        } else if is_busy && self.is_within_a_step() {
            return Some((
                "when in an engine's step a copy arrives",
                "Split the traffic by shares.",
            ));
        }
        let cause = if self.question.metric == Metric::Cost {
            // The cheaper backend need not be the faster.
            return None;
        } else if lengths > NOTABLE_ADVANTAGE {
            SHORTER
        } else if is_busy && self.question.metric == Metric::Throughput {
            ("chance giving it fuller batches", "More traffic will settle it.")
        } else if is_busy && sample.backends[self.arms[0]] != sample.backends[self.arms[1]] {
            ("their unlike numbers of backends", "Wait, or give both the same number.")
        } else if is_busy && self.may_be_by_chance_load() {
            ("chance giving it less work", "More traffic will settle it.")
        } else {
            return None;
        };
        let is_better =
            self.has_more_slots() || speed::is_faster_under_equal_load(sample, self.arms);
        (!is_better).then_some(cause)
    }

    /// The other arm's replies over the leader's.
    fn length_ratio(&self) -> f64 {
        let lengths = self.sample.averages(self.arms, |point| point.served_tokens());
        lengths.map_or(1.0, |[own, other]| other / own)
    }

    fn holds_at_equal_length(&self, length_ratio: f64) -> bool {
        let (Question { metric, margin }, effect) = (self.question, self.comparison.effect);
        (metric.latency() != Some(Metric::E2e) && metric != Metric::Cost)
            || effect.is_some_and(|effect| {
                (1.0 + effect.estimate) * length_ratio * (1.0 + margin) <= 1.0
            })
    }

    /// Clients that wait for a reply send again just as the control begins a step, and wait for all
    /// of it. Their copies reach the shadow at any point of its step.
    fn is_within_a_step(&self) -> bool {
        if !self.sample.evidence.is_shadowed()
            || self.question.metric.latency() != Some(Metric::Ttft)
        {
            return false;
        }
        let means = |time| self.sample.averages(self.arms, |point| point.latency_ms(time));
        let gap_and_step = means(Metric::Ttft).zip(means(Metric::Tpot));
        gap_and_step.is_some_and(|([own, other], [_, step])| other - own < step)
            && !speed::decodes_faster(self.sample, self.arms)
    }

    /// Whether the epoch is too short for time to have evened out the work that chance deals.
    fn may_be_by_chance_load(&self) -> bool {
        let conversations = &self.sample.conversations;
        let (mut first, mut last, mut lasted) = (f64::INFINITY, f64::NEG_INFINITY, 0.0);
        for Conversation { began, ended, .. } in conversations {
            (first, last, lasted) = (first.min(*began), last.max(*ended), lasted + ended - began);
        }
        let (span, count) = (last - first, conversations.len() as f64);
        let one_in = self.sample.evidence.one_in as f64;
        // As requests meet it, so that a silence between two busy times does not thin it out.
        let in_flight = |arm: usize| {
            let points = &self.sample.points[arm];
            let sum = |value: fn(&Point) -> f64| points.iter().map(value).sum::<f64>();
            let running =
                sum(|point| point.concurrency.map_or(0.0, f64::from)) / points.len() as f64;
            let with_queue =
                sum(|point| point.e2e_ms.into()) / sum(|point| point.running_ms.into());
            running * with_queue * f64::from(self.sample.backends[arm])
        };
        let in_flight = in_flight(self.arms[0]) + in_flight(self.arms[1]);
        !self.sample.evidence.is_shadowed()
            && (lasted > LASTING * span * count || count * one_in < CROSSINGS * in_flight.powi(2))
    }

    /// Whether it runs more at once than the other arm can.
    fn has_more_slots(&self) -> bool {
        let [own, other] = self.arms.map(|arm| &self.sample.points[arm]);
        let slots = other.iter().filter_map(|point| point.slots).max();
        let own_slots = own.iter().filter_map(|point| point.slots).min();
        let is_full = |point: &Point| point.concurrency >= slots;
        slots.is_some_and(|slots| own_slots.is_none_or(|own| own > slots))
            && other.iter().filter(|point| is_full(point)).count() * 10 > other.len()
    }

    /// Whether the other arm clearly fails more often, and not because its queue is full.
    fn is_by_errors(&self) -> bool {
        let had_no_room = |point: &Point| point.outcome == Outcome::Rejected || point.spilled;
        let broke = |point: &Point| Some(share(point.has_failed()? && !had_no_room(point)));
        let [own, other] = self.arms.map(|arm| Mean::of(self.sample, arm, broke));
        let excess = other.zip(own).map(|(other, own)| other.minus(&own, 1.0));
        excess.is_some_and(|excess| excess.value > excess.half_width(ALPHA))
    }
}
