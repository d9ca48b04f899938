//! What a reader must know before acting on a verdict.

use std::collections::BTreeSet;

use tailwise_store::state::Log;

use super::sample::Sample;
use super::{ArmReport, Level, Standing, Stopped};
use crate::Finding;
use crate::present::{figure, percent};

/// The ratio of two arms' mean concurrencies that is worth a word, if it is beyond chance.
const UNLIKE_CONCURRENCY: f64 = 1.5;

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

pub(super) fn left_out(sample: &Sample) -> Option<Finding> {
    (sample.left_out > 0).then(|| Finding {
        kind: "left_out",
        text: format!("{} requests count in no figure.", sample.left_out),
        evidence: "They came while an arm had backends drained, down or added, or while the queue \
            from that lasted, so the arms were not at their usual loads."
            .into(),
    })
}

pub(super) fn batch(sample: &Sample) -> Option<Finding> {
    let count = sample.evidence.batch_requests;
    (count > 0).then(|| Finding {
        kind: "batch_left_out",
        text: format!("{count} batch requests count in no figure."),
        evidence: "They wait for spare room and have no targets, so they count only as load on \
            the arms."
            .into(),
    })
}

pub(super) fn spilled(arms: &[ArmReport]) -> impl Iterator<Item = Finding> {
    arms.iter().filter(|arm| arm.spilled > 0).map(|arm| Finding {
        kind: "arm_spilled",
        text: format!("{} spilled {} of its {} requests.", arm.arm.name, arm.spilled, arm.requests),
        evidence: "Each counts as a failure and a miss of that arm. Latencies that would look \
            better for lacking them are not given."
            .into(),
    })
}

pub(super) fn concurrency(arms: &[ArmReport]) -> impl Iterator<Item = Finding> {
    const MEAN: &str = "mean_concurrency";
    arms.iter().skip(1).filter_map(|arm| {
        let (usual, own, gap) = (arms[0].mean(MEAN)?, arm.mean(MEAN)?, arm.differences.get(MEAN)?);
        let is_clear = gap.low? * gap.high? > 0.0;
        let (control, name) = (&arms[0].arm.name, &arm.arm.name);
        (is_clear && own.max(usual) > UNLIKE_CONCURRENCY * own.min(usual)).then(|| Finding {
            kind: "unlike_concurrency",
            text: format!("{control} and {name} differ in the concurrency that they ran at."),
            evidence: format!(
                "{control} has a mean of {}, and {name} of {}. At like load, a slower arm runs at \
                 a higher one by itself.",
                figure(Some(usual)),
                figure(Some(own))
            ),
        })
    })
}

pub(super) fn same_host(arms: &[ArmReport]) -> Option<Finding> {
    let mut pairs = (0..arms.len()).flat_map(|at| arms[..at].iter().map(move |it| [it, &arms[at]]));
    pairs.find_map(|[first, second]| {
        let host = first.arm.facts.hosts.intersection(&second.arm.facts.hosts).next()?;
        Some(Finding {
            kind: "same_host",
            text: format!("{} and {} both run on {host}.", first.arm.name, second.arm.name),
            evidence: "If they share a GPU or cores, each slows the other and their speeds look \
                more alike than they are. A shadow suffers most, as it runs just when the control does."
                .into(),
        })
    })
}

pub(super) fn agreement(arms: &[ArmReport]) -> Option<Finding> {
    let (shadow, agreement) = arms.iter().find_map(|arm| Some((arm, arm.mean("agreement")?)))?;
    Some(Finding {
        kind: "agreement",
        text: format!(
            "The replies of {} agree {} with those of {}.",
            shadow.arm.name,
            percent(agreement),
            arms[0].arm.name
        ),
        evidence: "It is the share of their first words that a pair has in common. Sampling lowers \
            it too, so it decides nothing; near zero at temperature 0, the arms are not the same model."
            .into(),
    })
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
