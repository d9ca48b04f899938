//! Who won a benchmark, and the reasons not to believe it.

use tailwise_analysis::present::figure;
use tailwise_analysis::{Finding, Key, Row, in_context};

use crate::summary::{Measured, Point};
use crate::unlike::unlike;

/// A search's run is short if the wait that the SLO allows is over this share of it.
const SHORT_RUN: f64 = 0.1;
/// A smaller lead in throughput is a tie.
const LEAD: f64 = 1.05;
/// The generator's lag matters if it is over this many milliseconds, and this share of the TTFT.
const NOTABLE_LAG: (f64, f64) = (20.0, 0.1);

pub(crate) fn findings(targets: &[Measured]) -> Vec<Finding> {
    let of_each = targets.iter().flat_map(|it| [bottleneck(it), failures(it), highest_rate(it)]);
    let mut findings: Vec<_> = of_each.flatten().collect();
    for (at, later) in targets.iter().enumerate() {
        findings.extend(targets[..at].iter().filter_map(|earlier| unlike(earlier, later)));
    }
    let mut levels: Vec<_> =
        targets.iter().flat_map(|it| &it.points).filter_map(|it| it.concurrency).collect();
    levels.sort_unstable();
    levels.dedup();
    findings.extend(levels.into_iter().filter_map(|level| winner(targets, level)));
    findings
}

fn load(point: &Point) -> &str {
    point.figures.key(Key::Load).unwrap_or_default()
}

fn bottleneck(target: &Measured) -> Option<Finding> {
    let lags = |point: &&Point| {
        let bar = NOTABLE_LAG.0.max(NOTABLE_LAG.1 * point.figures.ttft_ms.p50.unwrap_or(0.0));
        f64::from(point.generator_lag_ms) > bar
            || f64::from(point.generator_lag_ms) > 10.0 * NOTABLE_LAG.0
    };
    let point = target.points.iter().find(lags)?;
    Some(Finding {
        kind: "generator_bottleneck",
        text: format!(
            "The generator itself was a bottleneck for {} at {}.",
            target.contract.name,
            load(point)
        ),
        evidence: format!(
            "It ran {:.0} ms late at P99, which the latencies include. \
             Give it idle cores, or another machine.",
            point.generator_lag_ms
        ),
    })
}

fn failures(target: &Measured) -> Option<Finding> {
    let (point, error) =
        target.points.iter().find_map(|it| Some((it, it.first_error.as_ref()?)))?;
    Some(Finding {
        kind: "failures",
        text: format!("{} began to fail requests at {}.", target.contract.name, load(point)),
        evidence: format!(
            "{} of {} failed there; the first with: {error}",
            point.figures.requests - point.figures.ok,
            point.figures.requests
        ),
    })
}

fn highest_rate(target: &Measured) -> Option<Finding> {
    let mut rates: Vec<_> = target.highest_rates.iter().map(|rate| rate.unwrap_or(0.0)).collect();
    rates.sort_by(f64::total_cmp);
    let (median, name) = (*rates.get(rates.len().checked_sub(1)? / 2)?, &target.contract.name);
    let (text, point) = match target.points.iter().find(|point| point.rate == Some(median)) {
        Some(point) if target.limit_not_found => (
            format!("No limit was found for {name}; raise --requests, or use a longer trace."),
            point,
        ),
        Some(point) => (format!("{name} holds the SLO up to {median} requests a second."), point),
        None => (format!("{name} held the SLO at no rate that was tried."), target.points.first()?),
    };
    let mut evidence = format!(
        "At {} it gave {}. Each repeat found: {rates:?}.",
        load(point),
        in_context(&point.figures)
    );
    let seconds = point.repeats[0].requests as f64 / median;
    if target.patience.as_secs_f64() > SHORT_RUN * seconds {
        evidence += &format!(
            " A run of {seconds:.1} s can end before its queue shows; more --requests would tell."
        );
    }
    Some(Finding { kind: "highest_rate", text, evidence })
}

fn winner(targets: &[Measured], level: u32) -> Option<Finding> {
    let points = targets
        .iter()
        .flat_map(|it| &it.points)
        .filter(|it| it.concurrency == Some(level) && it.complete);
    let mut rows: Vec<_> = points.map(|point| &point.figures).collect();
    rows.sort_by(|a, b| b.throughput().total_cmp(&a.throughput()));
    let [best, second, ..] = rows[..] else { return None };
    let name = |row: &Row| row.key(Key::Backend).unwrap_or_default().to_owned();
    let lead = figure(Some(best.throughput() / second.throughput().max(1e-9)));
    let (kind, verdict) = if best.throughput() <= LEAD * second.throughput() {
        ("tie", format!("{} and {} tie on throughput", name(best), name(second)))
    } else if best.slo_held == Some(false) {
        let holder = rows.iter().find(|row| row.slo_held == Some(true));
        let instead = holder.map(|row| format!("; {} holds it", name(row))).unwrap_or_default();
        (
            "winner_fails_slo",
            format!("{} wins on throughput, but FAILS the SLO{instead}", name(best)),
        )
    } else {
        ("winner", format!("{} wins on throughput, by {lead} times", name(best)))
    };
    let evidence = format!(
        "{} gave {}; {} gave {}.",
        name(best),
        in_context(best),
        name(second),
        in_context(second)
    );
    Some(Finding { kind, text: format!("At concurrency {level}, {verdict}."), evidence })
}
