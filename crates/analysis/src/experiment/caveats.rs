//! What a reader must know before acting on a verdict.

use std::collections::BTreeSet;

use tailwise_store::state::Log;

use super::compare::NOTABLY_UNANSWERED;
use super::sample::Sample;
use super::{ArmReport, Level, Standing, Stopped};
use crate::Finding;
use crate::present::{figure, percent};

const UNLIKE_CONCURRENCY: f64 = 1.5;
const UNLIKE_LENGTHS: f64 = 1.1;
const NOTABLY_SKIPPED: f64 = 0.1;
const LEAST_REQUESTS: u64 = 20;

pub(super) fn stop(Stopped { arm, reason, .. }: &Stopped, log: &Log) -> Finding {
    let last = log.epochs.iter().rfind(|epoch| epoch.arms.iter().any(|it| it.name == *arm));
    let figures =
        last.map(|it| format!(" It last ran in epoch {}.", it.number)).unwrap_or_default();
    Finding {
        kind: "arm_stopped",
        text: format!("{arm} is stopped, and the control has its users."),
        evidence: format!(
            "Why: {reason}.{figures} To resume it, run tailwise admin resume-arm EXPERIMENT ARM."
        ),
    }
}

pub(super) fn unfairness(sample: &Sample, arms: &[ArmReport]) -> Vec<Finding> {
    let Some((control, others)) = arms.split_first() else { return Vec::new() };
    let of_each = others.iter().flat_map(|arm| {
        let (a, b) = (&control.arm.facts, &arm.arm.facts);
        let unlike = |kind, what: &str, advice: &str, values: Option<[String; 2]>| {
            let ([a, b], names) = (values?, [&control.arm.name, &arm.arm.name]);
            Some(Finding {
                kind,
                text: format!("{} and {} differ in {what}.", names[0], names[1]),
                evidence: format!("{} has {a}, and {} has {b}. {advice}", names[0], names[1]),
            })
        };
        [
            unlike(
                "unlike_answers",
                "how many requests were cancelled or got a 4xx",
                "Those count in no other figure, so the arm with more cannot win.",
                unanswered_apart(control, arm),
            ),
            unlike(
                "unlike_concurrency",
                "the concurrency that they ran at",
                "Split the traffic by hardware, or compare at matched concurrency.",
                means_apart(control, arm, "mean_concurrency", UNLIKE_CONCURRENCY),
            ),
            unlike(
                "unlike_quantization",
                "quantization",
                "Fewer bits run faster, and may answer worse.",
                sets_apart(&a.quantizations, &b.quantizations),
            ),
            unlike(
                "unlike_context",
                "context",
                "A prompt that one cannot take counts against it.",
                sets_apart(&a.contexts, &b.contexts),
            ),
            unlike(
                "unlike_output",
                "output length",
                "Shorter replies end sooner, and leave more room.",
                means_apart(control, arm, "mean_output_tokens", UNLIKE_LENGTHS),
            ),
        ]
    });
    of_each.chain([skipped(sample, control)]).flatten().collect()
}

/// An arm that is clearly better at one concurrency, and clearly worse at another.
pub(super) fn reversals(levels: &[Level]) -> Vec<Finding> {
    let first = |name: &str, standing| {
        let is_so = |level: &&Level| {
            let arm = level.arms.iter().find(|it| it.name == name);
            arm.and_then(|it| it.comparison).is_some_and(|it| it.standing == standing)
        };
        levels.iter().find(is_so).map(Level::range)
    };
    let reversal = |name: &str| {
        let (better, worse) = first(name, Standing::Better).zip(first(name, Standing::Worse))?;
        Some(Finding {
            kind: "depends_on_concurrency",
            text: format!("Whether {name} wins depends on the load."),
            evidence: format!(
                "It beats the control at concurrency {better}, and loses at {worse}."
            ),
        })
    };
    let names: BTreeSet<_> = levels.iter().flat_map(|it| &it.arms).map(|it| &*it.name).collect();
    names.into_iter().filter_map(reversal).collect()
}

/// A gap that chance could explain is none, unless it is the ratio twice over.
fn means_apart(
    control: &ArmReport,
    arm: &ArmReport,
    name: &str,
    ratio: f64,
) -> Option<[String; 2]> {
    let (a, b, difference) = (control.mean(name)?, arm.mean(name)?, arm.differences.get(name)?);
    let is_clear = difference.low.zip(difference.high).is_some_and(|(low, high)| low * high > 0.0);
    let needed = if is_clear { ratio } else { ratio * ratio };
    (a.max(b) > needed * a.min(b) && control.requests.min(arm.requests) >= LEAST_REQUESTS)
        .then(|| [a, b].map(|mean| format!("a mean of {}", figure(Some(mean)))))
}

fn unanswered_apart(control: &ArmReport, arm: &ArmReport) -> Option<[String; 2]> {
    let (a, b) = control.mean("unanswered_rate").zip(arm.mean("unanswered_rate"))?;
    ((a - b).abs() > NOTABLY_UNANSWERED && control.requests.min(arm.requests) >= LEAST_REQUESTS)
        .then(|| [a, b].map(percent))
}

fn sets_apart<T: Ord + ToString>(a: &BTreeSet<T>, b: &BTreeSet<T>) -> Option<[String; 2]> {
    let listed = |set: &BTreeSet<T>| set.iter().map(T::to_string).collect::<Vec<_>>().join(" or ");
    (a != b && !a.is_empty() && !b.is_empty()).then(|| [a, b].map(listed))
}

fn skipped(sample: &Sample, control: &ArmReport) -> Option<Finding> {
    let due = sample.unpaired as u64 + control.requests;
    let share = sample.unpaired as f64 / due as f64;
    (share > NOTABLY_SKIPPED && due >= LEAST_REQUESTS).then(|| Finding {
        kind: "copies_skipped",
        text: format!("{} of the copies were skipped, which flatters the shadow.", percent(share)),
        evidence: format!(
            "{} of {due} requests have none: it was at its max_concurrency, or had no free slot.",
            sample.unpaired
        ),
    })
}
