//! From the comparisons of every two arms to one verdict, in words too.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tailwise_core::Metric;
use utoipa::ToSchema;

use super::answers::Answers;
use super::compare::{Judge, LEAST_CONVERSATIONS};
use super::fairness::Fairness;
use super::headline::{UNMEASURED, headline};
use super::mismatch::mismatch;
use super::page::{effect, margin, metric_name};
use super::sample::{Point, Sample};
use super::{Comparison, Question, Standing, busy_time};
use crate::present::percent;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    Undecided,
    Winner,
    Equivalent,
    Invalid,
}

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Decision {
    pub verdict: Ruling,
    pub winner: Option<String>,
    /// One plain sentence with the metric, the direction and the size.
    #[serde(default)]
    pub headline: String,
    pub summary: String,
    /// About what an undecided one still needs, over all arms and at the pace so far.
    pub more_conversations: Option<u64>,
    pub more_seconds: Option<u64>,
}

impl Decision {
    fn new(verdict: Ruling, summary: String) -> Self {
        Self {
            verdict,
            winner: None,
            headline: String::new(),
            summary,
            more_conversations: None,
            more_seconds: None,
        }
    }
}

pub(super) struct Judgement {
    pub decision: Decision,
    /// Each arm's, with the control.
    pub comparisons: Vec<Option<Comparison>>,
    pub fairness: Fairness,
}

pub(super) fn decide(
    sample: &Sample,
    question: Question,
    answers: &Answers,
    now: SystemTime,
) -> Judgement {
    let (judge, arms) = (Judge::new(sample, question), 0..sample.points.len());
    let scores: Vec<_> = arms.clone().map(|arm| judge.score(sample, arm, |_| true)).collect();
    let row = |arm: usize| {
        let with =
            |other: usize| (other != arm).then(|| judge.compare(&scores[arm], &scores[other]));
        arms.clone().map(with).collect::<Vec<_>>()
    };
    let table: Vec<_> = arms.clone().map(row).collect();
    let mut comparisons: Vec<_> = table.iter().map(|row| row[0]).collect();
    let obstacle = obstacle(sample, &judge, question, now);
    let leader = leader(&table).filter(|_| obstacle.is_none());
    let fairness = Fairness::of(sample, question, answers, leader.map(|arm| (arm, &*table[arm])));
    let finding = fairness.unfair.iter().chain(&fairness.doubts).next();
    let kind = obstacle.as_ref().map_or(finding.map(|it| it.kind), |_| Some(UNMEASURED));
    let objection = finding.map(|finding| {
        let summary = format!("There is no verdict. {} {}", finding.text, finding.evidence);
        Decision::new(Ruling::Undecided, summary)
    });
    let withheld = obstacle.or(objection);
    if withheld.is_some() {
        comparisons.iter_mut().flatten().for_each(Comparison::withhold);
    }
    let mut decision = withheld.unwrap_or_else(|| rule(sample, question, &table));
    decision.headline = headline(sample, question, &table, &decision, kind);
    Judgement { decision, comparisons, fairness }
}

fn obstacle(
    sample: &Sample,
    judge: &Judge,
    question: Question,
    now: SystemTime,
) -> Option<Decision> {
    let arms = &sample.evidence.epoch.arms;
    if arms.len() < 2 {
        let why = "Only the control gets traffic, so there is nothing to compare.";
        return Some(Decision::new(Ruling::Undecided, why.into()));
    } else if let Some(counts) = mismatch(sample, now) {
        let all: u64 = counts.iter().sum();
        let got = arms.iter().zip(counts).map(|(arm, count)| {
            format!("{} has {count} for a share of {}", arm.name, percent(arm.share))
        });
        let summary = format!(
            "The split is not the one that was asked for: of {all} conversations, {}. Records were \
             lost, or clients pick their arm.",
            got.collect::<Vec<_>>().join(", ")
        );
        return Some(Decision::new(Ruling::Invalid, summary));
    }
    if question.metric == Metric::Feedback {
        let summary = format!(
            "The tenants that have scored every arm send {} of the requests, and it takes half. \
             Have more of them call /v1/feedback, or list only those in tenants.",
            percent(judge.scores.coverage)
        );
        return (!judge.scores.speak_for_most()).then(|| Decision::new(Ruling::Undecided, summary));
    }
    let unmeasured = |arm| busy_time::obstacle(sample, arm, question.metric);
    if let Some(summary) = (0..arms.len()).find_map(unmeasured) {
        return Some(Decision::new(Ruling::Undecided, summary));
    }
    let served = sample.all().filter(|it| it.is_served());
    let is_unseen = |it: &&Point| judge.term(it).is_none();
    let (unseen, all) = (served.clone().filter(is_unseen).count(), served.count());
    // Else a few failures would stand for all the traffic.
    let mostly_failed = question.metric != Metric::SloAttainment
        && sample.all().filter(|it| it.has_failed() == Some(true)).count() * 5 > all;
    (unseen * 10 > all * 9 && !mostly_failed).then(|| {
        let fix = match question.metric {
            Metric::SloAttainment | Metric::Throughput => {
                "give the model an SLO with ttft and tpot, or set metric = \"e2e\""
            }
            _ => "have them stream, or set metric = \"e2e\"",
        };
        let summary =
            format!("{unseen} of {all} replies show no {}; {fix}.", metric_name(question.metric));
        Decision::new(Ruling::Undecided, summary)
    })
}

fn is(comparison: &Option<Comparison>, any: &[Standing]) -> bool {
    comparison.is_none_or(|comparison| any.contains(&comparison.standing))
}

/// The arm that wins if the comparison is fair. `table` compares each arm with each other.
fn leader(table: &[Vec<Option<Comparison>>]) -> Option<usize> {
    use Standing::{Better, Equivalent};
    (0..table.len()).find(|arm| {
        let enough: &[_] = if *arm == 0 { &[Better] } else { &[Better, Equivalent] };
        is(&table[*arm][0], &[Better]) && table[*arm].iter().all(|other| is(other, enough))
    })
}

fn rule(sample: &Sample, question: Question, table: &[Vec<Option<Comparison>>]) -> Decision {
    use Standing::{Better, Equivalent, Undecided, Worse};
    let described = |(arm, row): (usize, &Vec<Option<Comparison>>)| {
        let Comparison { effect: seen, by_failures, standing, .. } = row[0]?;
        let (name, control) = (sample.name(arm), sample.name(0));
        Some(match (by_failures, standing) {
            (true, Better) => format!(" {name} fails clearly less often than {control}."),
            (true, _) => format!(" {name} fails clearly more often than {control}."),
            _ => format!(" Against {control}, {name} is at {}.", effect(question.metric, seen?)),
        })
    };
    let evidence: String = table.iter().enumerate().filter_map(described).collect();
    let metric = metric_name(question.metric);
    if let Some(winner) = leader(table).map(|arm| sample.name(arm)) {
        let decision =
            Decision::new(Ruling::Winner, format!("{winner} wins on {metric}.{evidence}"));
        return Decision { winner: Some(winner.into()), ..decision };
    } else if table.iter().all(|row| is(&row[0], &[Equivalent, Worse])) {
        let alike = (0..table.len()).filter(|arm| is(&table[*arm][0], &[Equivalent]));
        let names = alike.map(|arm| sample.name(arm)).collect::<Vec<_>>().join(" and ");
        let margin = margin(question);
        let summary = format!("{names} are equivalent on {metric}, to within {margin}.{evidence}");
        return Decision::new(Ruling::Equivalent, summary);
    }
    let contenders =
        table.iter().filter(|row| !row.iter().flatten().any(|it| it.standing == Worse));
    let open = contenders.flatten().flatten().filter(|it| it.standing == Undecided);
    let times = open.map(|it| it.needs).collect::<Option<Vec<_>>>();
    undecided(sample, times.and_then(|all| all.into_iter().reduce(f64::max)), &evidence)
}

/// `times` is the traffic that it needs in all, as a multiple of that so far.
fn undecided(sample: &Sample, times: Option<f64>, evidence: &str) -> Decision {
    let (so_far, one_in) = (sample.conversations.len() as f64, sample.evidence.one_in as f64);
    let serving = sample.evidence.epoch.arms.iter().filter(|arm| !arm.shadow && arm.share > 0.0);
    let least = LEAST_CONVERSATIONS / serving.map(|arm| arm.share).fold(1.0, f64::min);
    let wanted = times.map_or(least, |times| times * so_far);
    let more = roughly((wanted - so_far).max(so_far / 10.0).max(1.0) * one_in);
    let arrivals = sample.all().map(|it| it.arrived);
    let span = arrivals.clone().fold(0.0, f64::max) - arrivals.fold(f64::INFINITY, f64::min);
    let seconds = times.map(|_| roughly((span * more as f64 / (so_far * one_in)).max(1.0)));
    let summary = match seconds {
        Some(seconds) => format!(
            "It needs about {more} more conversations, or {} at this pace.{evidence}",
            spoken(seconds)
        ),
        None => format!("It needs at least {more} more conversations."),
    };
    let decision = Decision::new(Ruling::Undecided, summary);
    Decision { more_conversations: Some(more), more_seconds: seconds, ..decision }
}

/// Up, to two digits.
fn roughly(count: f64) -> u64 {
    let unit = 10f64.powf((count.log10().floor() - 1.0).max(0.0));
    ((count / unit).ceil() * unit) as u64
}

fn spoken(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} minutes", seconds / 60),
        7200..172_800 => format!("{} hours", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}
