//! The load that each arm was offered. It comes from the shares and not from the concurrency that
//! was seen, since a slower arm runs at a higher concurrency by itself.

use std::collections::BTreeMap;

use super::sample::{LEAST_REQUESTS, Sample};
use crate::Finding;
use crate::present::{figure, percent};

/// The most by which like loads differ. It lets shares of 0.66 and 0.34 stand for thirds. Near an
/// engine's capacity, little more than this already shows in its queue.
const LIKE_LOAD: f64 = 1.035;
/// Other traffic is measured and not set, so it needs a wider gap to stand out from chance.
const LIKE_OTHER_TRAFFIC: f64 = 1.1;
/// Load played no part if at most this share of requests met another, or of time was in a queue.
const IDLE: f64 = 0.01;

pub(super) fn is_like_load(ratio: f64) -> bool {
    ratio.max(1.0 / ratio) <= LIKE_LOAD
}

/// One reason why two arms' backends were offered unlike loads.
pub(super) struct Imbalance {
    /// The second arm's load over the first's, for this reason alone.
    pub ratio: f64,
    pub finding: Finding,
}

pub(super) fn imbalances(sample: &Sample, arms: [usize; 2]) -> Vec<Imbalance> {
    let found = [by_shares(sample, arms), by_skipping(sample, arms), by_others(sample, arms)];
    found.into_iter().flatten().collect()
}

/// Those that would offer every backend the same load. A shadow can get no more than a copy of all.
pub(super) fn fair_shares(sample: &Sample) -> BTreeMap<String, f64> {
    let whole = match sample.evidence.is_shadowed() {
        true => sample.backends[0],
        false => sample.backends.iter().sum(),
    };
    let share = |backends: u32| (1e3 * f64::from(backends) / f64::from(whole)).round() / 1e3;
    let arms = sample.backends.iter().enumerate();
    arms.map(|(arm, backends)| (sample.name(arm).into(), share(*backends).min(1.0))).collect()
}

/// Whether requests had their backend to themselves, and did not wait for it.
pub(super) fn is_idle(sample: &Sample) -> bool {
    sample.points.iter().all(|points| {
        let crowded = points.iter().filter(|it| it.concurrency > Some(1) || it.spilled).count();
        let queued: f64 = points.iter().map(|point| f64::from(point.queued_ms)).sum();
        let in_all: f64 = points.iter().map(|point| f64::from(point.e2e_ms)).sum();
        crowded as f64 <= IDLE * points.len() as f64 && queued <= IDLE * in_all
    })
}

fn by_shares(sample: &Sample, arms: [usize; 2]) -> Option<Imbalance> {
    let [first, second] =
        arms.map(|arm| sample.evidence.epoch.arms[arm].share / f64::from(sample.backends[arm]));
    let ratio = Some(second / first).filter(|ratio| !is_like_load(*ratio))?;
    let [light, heavy] = if ratio > 1.0 { arms } else { [arms[1], arms[0]] };
    let shares = fair_shares(sample);
    let evidence = match sample.evidence.is_shadowed() {
        true if sample.backends[1] > sample.backends[0] => {
            "For like load, give the shadow as many backends as the control, and shadow = 1.".into()
        }
        true => format!("For like load, set shadow = {}.", shares[sample.name(1)]),
        false => {
            let each = shares.iter().map(|(arm, share)| format!("{share} for {arm}"));
            format!("Fair shares are {}.", each.collect::<Vec<_>>().join(" and "))
        }
    };
    let text = format!(
        "Each backend of {} was offered {} times the load of each of {}.",
        sample.name(heavy),
        figure(Some(ratio.max(1.0 / ratio))),
        sample.name(light)
    );
    Some(Imbalance { ratio, finding: Finding { kind: "unlike_load", text, evidence } })
}

fn by_skipping(sample: &Sample, arms: [usize; 2]) -> Option<Imbalance> {
    let due = sample.unpaired + sample.points[0].len();
    let copied = 1.0 - sample.unpaired as f64 / due as f64;
    (due >= LEAST_REQUESTS && !is_like_load(copied)).then(|| Imbalance {
        ratio: if arms[0] == 0 { copied } else { 1.0 / copied },
        finding: Finding {
            kind: "copies_skipped",
            text: format!(
                "{} of the copies were skipped, which flatters the shadow.",
                percent(1.0 - copied)
            ),
            evidence: format!(
                "{} of {due} requests have none. Raise its max_concurrency above the control's \
                 peak, and give it as many slots, or split the traffic by shares instead.",
                sample.unpaired
            ),
        },
    })
}

fn by_others(sample: &Sample, arms: [usize; 2]) -> Option<Imbalance> {
    let [first, second] = arms.map(|arm| sample.evidence.work[arm].in_all_over_own());
    let ratio = second / first;
    let has_enough = arms.iter().all(|arm| sample.points[*arm].len() >= LEAST_REQUESTS);
    (has_enough && ratio.max(1.0 / ratio) > LIKE_OTHER_TRAFFIC).then(|| Imbalance {
        ratio,
        finding: Finding {
            kind: "other_traffic",
            text: format!(
                "Requests outside the experiment were {} of the work of {}, and {} of that of {}.",
                percent(1.0 - 1.0 / first),
                sample.name(arms[0]),
                percent(1.0 - 1.0 / second),
                sample.name(arms[1])
            ),
            evidence: "Include every tenant, and keep other models off the arms' backends.".into(),
        },
    })
}
