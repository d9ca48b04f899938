//! Whether the arms differed in more than their speed. If they did there is no verdict, unless the
//! leading arm leads in spite of the difference.

use std::collections::BTreeSet;

use tailwise_core::{Metric, Sign};
use tailwise_store::state::{ArmFacts, Epoch};

use super::answers::Answers;
use super::compare::{Judge, NOTABLY_UNANSWERED};
use super::estimate::{ALPHA, Mean, share};
use super::lead::{Lead, NOTABLE_ADVANTAGE};
use super::sample::{Point, Sample};
use super::{Comparison, Question, Standing, load, speed};
use crate::Finding;
use crate::present::{figure, percent};

/// An arm whose replies are clearly shorter, and by this ratio, cannot win.
const UNLIKE_LENGTHS: f64 = 1.1;
/// Nor can one whose clients' scores are clearly lower, and by this much.
const LOWER_SCORES: Question = Question { metric: Metric::Feedback, margin: 0.05 };

#[derive(Default)]
pub(super) struct Fairness {
    /// Each is a reason to give no verdict.
    pub unfair: Vec<Finding>,
    /// Each is a reason to give none yet.
    pub doubts: Vec<Finding>,
    /// The differences that do not stand in the way of one.
    pub harmless: Vec<Finding>,
}

/// The arm that would win, with its comparison with each arm.
pub(super) type Leader<'a> = (usize, &'a [Option<Comparison>]);

/// The leader, or else the control, and one other arm.
struct Pair<'a> {
    sample: &'a Sample<'a>,
    question: Question,
    arms: [usize; 2],
    /// Of the first with the second, if the first is the leader.
    lead: Option<Comparison>,
}

impl Fairness {
    pub fn of(
        sample: &Sample,
        question: Question,
        answers: &Answers,
        leader: Option<Leader>,
    ) -> Self {
        let (mut fairness, first) = (Self::default(), leader.map_or(0, |(arm, _)| arm));
        for second in (0..sample.points.len()).filter(|arm| *arm != first) {
            let lead = leader.and_then(|(_, comparisons)| comparisons[second]);
            let pair = Pair { sample, question, arms: [first, second], lead };
            pair.check_signs(answers, &mut fairness);
            pair.check_answers(&mut fairness);
            // Load and length explain a lead in speed. For scores they are part of what is judged.
            if question.metric == Metric::Feedback {
                pair.check_facts(&mut fairness);
                continue;
            }
            pair.check_scores(&mut fairness);
            pair.check_load(&mut fairness);
            pair.check_facts(&mut fairness);
            pair.check_lengths(&mut fairness);
            let lead =
                lead.filter(|lead| lead.standing == Standing::Better && fairness.unfair.is_empty());
            let lead =
                lead.map(|comparison| Lead { sample, question, arms: pair.arms, comparison });
            fairness.doubts.extend(lead.and_then(|lead| lead.doubt()));
        }
        // The summary gives the first.
        fairness.unfair.sort_by_key(|finding| finding.kind != "worse_answers");
        fairness
    }

    fn add(&mut self, finding: Finding, is_harmless: bool) {
        if is_harmless { &mut self.harmless } else { &mut self.unfair }.push(finding);
    }
}

impl Pair<'_> {
    fn check_signs(&self, answers: &Answers, fairness: &mut Fairness) {
        let [first, second] = self.arms;
        for arms in [[first, second], [second, first]] {
            // The second arm's prompt counts are the first's, seen from the other side.
            let is_news = |sign| arms[0] == first || sign != Sign::PromptCount;
            let is_loser = self.lead.is_some() && arms[0] == second;
            for contrast in
                answers.telling_contrasts(arms).filter(|contrast| is_news(contrast.sign))
            {
                let counts = answers.counts_against_first(&contrast);
                if contrast.is_clear() && (counts || contrast.sign == Sign::PromptCount) {
                    fairness.add(answers.finding(arms, &contrast), is_loser || !counts);
                } else if contrast.is_suspect() && counts && !is_loser {
                    fairness.doubts.push(answers.finding(arms, &contrast));
                }
            }
        }
    }

    fn check_scores(&self, fairness: &mut Fairness) {
        if self.sample.evidence.scores.is_empty() {
            return;
        }
        let judge = Judge::new(self.sample, LOWER_SCORES);
        let scores = self.arms.map(|arm| judge.score(self.sample, arm, |_| true));
        let Comparison { standing, by_failures, .. } = judge.compare(&scores[0], &scores[1]);
        let is_clear = matches!(standing, Standing::Better | Standing::Worse) && !by_failures;
        if is_clear && judge.scores.speak_for_most() {
            let finding = self.unlike(
                "unlike_scores",
                "their clients' scores",
                scores.map(|score| format!("a mean of {}", figure(judge.value(&score)))),
                "The arm with the lower cannot win.",
            );
            fairness.add(finding, self.lead.is_some() && standing == Standing::Better);
        }
    }

    fn check_answers(&self, fairness: &mut Fairness) {
        let Some([own, other]) = self.averages(|point| Some(share(point.is_unanswered())[0]))
        else {
            return;
        };
        if (own - other).abs() > NOTABLY_UNANSWERED {
            let finding = self.unlike(
                "unlike_answers",
                "how many requests were cancelled or got a 4xx",
                [own, other].map(percent),
                "The arm with more cannot win on the rest.",
            );
            fairness.add(finding, self.lead.is_some() && own < other);
        }
    }

    fn check_load(&self, fairness: &mut Fairness) {
        let imbalances = load::imbalances(self.sample, self.arms);
        let ratio: f64 = imbalances.iter().map(|imbalance| imbalance.ratio).product();
        // A heavier load fills the batches, which makes each token cheaper.
        let is_handicap = !matches!(self.question.metric, Metric::Throughput | Metric::Cost);
        let leads_anyway = self.lead.is_some()
            && !imbalances.is_empty()
            && (is_handicap && ratio <= 1.0 || load::is_idle(self.sample))
            && !self.may_lead_by_its_cache();
        for load::Imbalance { mut finding, .. } in imbalances {
            if leads_anyway {
                let name = self.sample.name(self.arms[0]);
                finding.evidence += &format!(" That does not explain why {name} is ahead.");
            }
            fairness.add(finding, leads_anyway);
        }
    }

    /// More traffic is no pure handicap, since it keeps a prefix cache warm.
    fn may_lead_by_its_cache(&self) -> bool {
        let uncached = |point: &Point| {
            Some(
                (f64::from(point.uncached_tokens().max(1)) / f64::from(point.prompt_tokens.max(1)))
                    .ln(),
            )
        };
        self.question.metric.latency() != Some(Metric::Tpot)
            && self
                .averages(uncached)
                .is_some_and(|[own, other]| other - own > NOTABLE_ADVANTAGE.ln())
            && !speed::decodes_faster(self.sample, self.arms)
    }

    fn check_facts(&self, fairness: &mut Fairness) {
        let epoch = &self.sample.evidence.epoch;
        for (kind, fact, values, why) in unlike_facts(self.arms.map(|arm| &epoch.arms[arm].facts)) {
            let is_meant = epoch.may_differ.contains(fact);
            let advice = match is_meant {
                true => format!("{why}."),
                false => format!("{why}. Make them alike, or add \"{fact}\" to may_differ."),
            };
            fairness.add(self.unlike(kind, fact, values, &advice), is_meant);
        }
    }

    fn check_lengths(&self, fairness: &mut Fairness) {
        let tokens = |point: &Point| point.served_tokens();
        let Some([own, other]) = self.averages(tokens) else { return };
        let is_clear = || {
            let mean = |arm| Mean::of(self.sample, arm, |point| Some([tokens(point)?, 1.0]));
            let difference = mean(self.arms[0])?.minus(&mean(self.arms[1])?, own.min(other));
            Some(difference.is_bounded() && difference.value.abs() > difference.half_width(ALPHA))
        };
        if own.max(other) > UNLIKE_LENGTHS * own.min(other) && is_clear() == Some(true) {
            let finding = self.unlike(
                "unlike_output",
                "output length",
                [own, other].map(|mean| format!("a mean of {} tokens", figure(Some(mean)))),
                "Shorter replies end sooner and leave more room, so they win nothing. Give both \
                 the same chat template, sampling defaults and stop words.",
            );
            // Longer replies have less prefill for each of their tokens.
            let is_handicap = own > other && self.question.metric != Metric::Throughput;
            fairness.add(finding, self.lead.is_some() && is_handicap);
        }
    }

    fn averages(&self, value: impl Fn(&Point) -> Option<f64>) -> Option<[f64; 2]> {
        self.sample.averages(self.arms, value)
    }

    fn unlike(&self, kind: &'static str, what: &str, values: [String; 2], advice: &str) -> Finding {
        let ([first, second], [own, other]) = (self.arms.map(|arm| self.sample.name(arm)), values);
        Finding {
            kind,
            text: format!("{first} and {second} differ in {what}."),
            evidence: format!("{first} has {own}, and {second} has {other}. {advice}"),
        }
    }
}

/// Whether this arm differs from another in a fact that `may_differ` does not name.
pub(super) fn has_unfair_facts(epoch: &Epoch, arm: &ArmFacts) -> bool {
    let mut unlike = epoch.arms.iter().flat_map(|other| unlike_facts([arm, &other.facts]));
    unlike.any(|(_, fact, ..)| !epoch.may_differ.contains(fact))
}

/// For each: its finding's kind, its name, both values, and why it matters.
fn unlike_facts(
    [own, other]: [&ArmFacts; 2],
) -> impl Iterator<Item = (&'static str, &'static str, [String; 2], &'static str)> + use<> {
    let quantizations = sets_apart(&own.quantizations, &other.quantizations);
    let contexts = sets_apart(&own.contexts, &other.contexts);
    let facts = [
        ("unlike_quantization", "quantization", quantizations, "Fewer bits may answer worse"),
        ("unlike_context", "context", contexts, "A prompt that one cannot take counts against it"),
    ];
    facts.into_iter().filter_map(|(kind, fact, values, why)| Some((kind, fact, values?, why)))
}

fn sets_apart<T: Ord + ToString>(a: &BTreeSet<T>, b: &BTreeSet<T>) -> Option<[String; 2]> {
    let listed = |set: &BTreeSet<T>| set.iter().map(T::to_string).collect::<Vec<_>>().join(" or ");
    (a != b && !a.is_empty() && !b.is_empty()).then(|| [a, b].map(listed))
}
