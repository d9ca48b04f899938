//! Findings from the shape of a curve.

use super::{Finding, in_context};
use crate::present::{figure, level};
use crate::{Crossing, Curve, Row};

pub(super) fn plateau(curve: &Curve) -> Option<Finding> {
    let Plateau { concurrency, queues, evidence } =
        read_plateau(curve).filter(|it| !it.is_one_slot())?;
    let effect = if queues { "make its TTFT grow" } else { "slow each other" };
    let (backend, at) = (&curve.backend, level(concurrency));
    let text = format!("{backend} plateaus at concurrency {at}: more requests only {effect}.");
    Some(Finding { kind: "plateau", text, evidence })
}

/// The evidence, if its throughput plateaus at once and more requests only wait.
pub(super) fn one_slot(curve: &Curve) -> Option<String> {
    read_plateau(curve).filter(Plateau::is_one_slot).map(|plateau| plateau.evidence)
}

struct Plateau {
    concurrency: f64,
    queues: bool,
    evidence: String,
}

impl Plateau {
    fn is_one_slot(&self) -> bool {
        self.queues && self.concurrency < 1.5
    }
}

fn read_plateau(curve: &Curve) -> Option<Plateau> {
    let (start, last) = (curve.plateau()?, curve.sound_points().next_back()?);
    let growth = |pick: fn(&Row) -> Option<f64>| Some(pick(last)? / pick(start)?);
    // If TTFT grows with load and TPOT does not, the extra requests are queueing.
    let queues = growth(|row| row.ttft_ms.p50).is_some_and(|factor| factor > 1.5)
        && growth(|row| row.tpot_ms.p50).is_some_and(|factor| factor < 1.4);
    let medians = |name, pick: fn(&Row) -> Option<f64>| {
        Some(format!(
            " Its median {name} went from {} to {} ms.",
            figure(Some(pick(start)?)),
            figure(Some(pick(last)?))
        ))
    };
    let evidence = format!(
        "It gave {}, and {}.{}{}",
        in_context(start),
        in_context(last),
        medians("TTFT", |row| row.ttft_ms.p50).unwrap_or_default(),
        medians("TPOT", |row| row.tpot_ms.p50).unwrap_or_default(),
    );
    Some(Plateau { concurrency: start.concurrency(), queues, evidence })
}

pub(super) fn slo_limit(curve: &Curve) -> Option<Finding> {
    let (failed, backend) = (curve.first_outside_slo()?, &curve.backend);
    let tally = |row: &Row| {
        format!("{} of {} met it at {}", row.slo_met, row.slo_met + row.slo_missed, in_context(row))
    };
    let (text, evidence) = match curve.last_inside_slo() {
        Some(held) => (
            format!("{backend} holds the SLO up to concurrency {}.", level(held.concurrency())),
            format!("{}; {}.", tally(held), tally(failed)),
        ),
        None => (
            format!(
                "{backend} misses the SLO even at concurrency {}.",
                level(failed.concurrency())
            ),
            format!("{}.", tally(failed)),
        ),
    };
    Some(Finding { kind: "slo_limit", text, evidence })
}

pub(super) fn crossing(crossing: &Crossing, curves: &[Curve]) -> Option<Finding> {
    let Crossing { faster_below, faster_above, concurrency } = crossing;
    let near = |name: &String| {
        let point = curves.iter().find(|curve| curve.backend == *name)?.nearest(*concurrency)?;
        Some(format!("{name} gave {}", in_context(point)))
    };
    Some(Finding {
        kind: "crossing",
        text: format!(
            "{faster_below} is faster below concurrency {}, and {faster_above} above it.",
            level(*concurrency)
        ),
        evidence: format!("Near there, {}; {}.", near(faster_below)?, near(faster_above)?),
    })
}
