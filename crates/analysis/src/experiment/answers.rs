//! Whether the arms' answers are alike, as far as that shows without their text.

use tailwise_core::signs::{Contrast, Reading, Tally};
use tailwise_core::{Metric, Sign};

use super::sample::{Point, Sample};
use super::{ArmReport, Question};
use crate::Finding;

pub(super) struct Answers<'a> {
    sample: &'a Sample<'a>,
    question: Question,
    /// By arm, then by sign.
    tallies: Vec<Vec<Tally>>,
}

impl<'a> Answers<'a> {
    pub fn of(sample: &'a Sample<'a>, question: Question) -> Self {
        let of_arm = |points: &Vec<Point>| {
            let mut turns: Vec<_> =
                points.iter().filter_map(|it| Some((it.cluster, it.reading?))).collect();
            turns.sort_by_key(|(cluster, _)| *cluster);
            let conversations = turns.chunk_by(|a, b| a.0 == b.0);
            let readings: Vec<_> = conversations
                .filter_map(|turns| Reading::mean_of(turns.iter().map(|(_, reading)| reading)))
                .collect();
            Sign::ALL.iter().map(|sign| Tally::of(*sign, &readings)).collect()
        };
        Self { sample, question, tallies: sample.points.iter().map(of_arm).collect() }
    }

    /// The first arm against the second, on each sign that both have shown often enough.
    fn contrasts(&self, [own, other]: [usize; 2]) -> impl Iterator<Item = Contrast> {
        let sides = self.tallies[own].iter().zip(&self.tallies[other]);
        sides.filter_map(|(own, other)| own.against(other))
    }

    /// The same without cut-off replies if either arm has a fault, since an empty reply is never
    /// cut off and a looping one always is.
    pub fn telling_contrasts(&self, arms: [usize; 2]) -> impl Iterator<Item = Contrast> {
        let has_fault =
            self.contrasts(arms).any(|it| Sign::FAULTS.contains(&it.sign) && it.is_clear());
        self.contrasts(arms).filter(move |it| !(has_fault && it.sign == Sign::CutOff))
    }

    /// Whether the first side may not win if the difference is real. Scores judge the answers
    /// themselves, so then only a fault counts.
    pub fn counts_against_first(&self, contrast: &Contrast) -> bool {
        let is_scored = self.question.metric == Metric::Feedback;
        match contrast.sign {
            Sign::PromptCount => {
                !is_scored && !self.sample.evidence.epoch.may_differ.contains("template")
            }
            Sign::CutOff if is_scored => false,
            _ => contrast.difference() > 0.0,
        }
    }

    /// The signs that keep an arm from winning.
    pub fn worse_on(&self, arm: usize) -> Vec<Sign> {
        let others = (0..self.tallies.len()).filter(|other| *other != arm);
        let contrasts = others.flat_map(|other| self.telling_contrasts([arm, other]));
        let against = contrasts.filter(|it| it.is_clear() && self.counts_against_first(it));
        let mut signs: Vec<_> = against.map(|contrast| contrast.sign).collect();
        signs.sort();
        signs.dedup();
        signs
    }

    /// `contrast` is of the first arm against the second.
    pub fn finding(&self, arms: [usize; 2], contrast: &Contrast) -> Finding {
        let ([own, other], is_clear) = (arms.map(|arm| self.sample.name(arm)), contrast.is_clear());
        let (kind, text, advice) = match contrast.sign {
            _ if !is_clear => (
                "doubtful_answers",
                format!("{own} may not answer as well as {other}."),
                "More traffic will settle it.",
            ),
            Sign::PromptCount => (
                "unlike_template",
                format!("{own} and {other} do not give the model the same prompt."),
                "Give both the same chat template, or add \"template\" to may_differ.",
            ),
            Sign::CutOff => (
                "unlike_finish",
                format!("{own} and {other} differ in how their replies end."),
                "The first rambles or the second stops short. Give both the same chat template, \
                 sampling defaults and stop words.",
            ),
            _ => (
                "worse_answers",
                format!("{own} answers worse than {other}."),
                "It cannot win. tailwise verify can name the cause.",
            ),
        };
        Finding { kind, text, evidence: format!("{}. {advice}", contrast.describe([own, other])) }
    }

    /// What a verdict rests on, and what it says nothing about.
    pub fn scope(&self, metric: String, arms: &[ArmReport]) -> [Vec<String>; 2] {
        let is_seen = |sign: &Sign| {
            let has_it = |arm| self.contrasts([arm, 0]).any(|contrast| contrast.sign == *sign);
            arms.len() > 1 && (1..arms.len()).all(has_it)
        };
        let has = |mean: &str, arms: &[ArmReport]| {
            !arms.is_empty() && arms.iter().all(|arm| arm.mean(mean).is_some())
        };
        let (mut compared, mut not_compared) = (Vec::new(), Vec::new());
        let mut list = |is_compared: bool, what: &str| {
            if is_compared { &mut compared } else { &mut not_compared }.push(what.into());
        };
        let has_effect = |arm: &ArmReport| arm.comparison.is_some_and(|it| it.effect.is_some());
        list(arms.len() > 1 && arms[1..].iter().all(has_effect), &metric);
        list(arms.len() > 1 && has("error_rate", arms), "failures");
        list(arms.len() > 1 && has("mean_output_tokens", arms), "reply lengths");
        for sign in Sign::ALL {
            let what = match sign {
                Sign::Empty => "empty replies",
                Sign::Malformed => "the validity of tool calls and JSON",
                Sign::Looped => "replies that loop",
                Sign::CutOff => "replies cut off at their limit",
                Sign::PromptCount => "prompt counts (the chat template)",
            };
            list(is_seen(sign), what);
        }
        if self.sample.evidence.is_shadowed() {
            list(has("agreement", &arms[1..]), "the wording of each pair of replies");
        }
        if self.question.metric != Metric::Feedback {
            list(arms.len() > 1 && has("feedback", arms), "clients' scores");
        }
        list(false, "whether the answers are right");
        list(false, "the engines' sampling defaults, which may differ");
        [compared, not_compared]
    }
}
