//! Who won a benchmark, and the reasons not to believe it.

use tailwise_analysis::present::figure;
use tailwise_analysis::{Finding, Key, Row, in_context};

use crate::summary::{Measured, Point};

/// Mean lengths that differ by more than this are different work.
const UNLIKE_LENGTHS: f64 = 1.1;
/// A smaller lead in throughput is a tie.
const LEAD: f64 = 1.05;
/// The generator's lag matters if it is over this many milliseconds, and this share of the TTFT.
const NOTABLE_LAG: (f64, f64) = (20.0, 0.1);

pub(crate) fn findings(targets: &[Measured]) -> Vec<Finding> {
    let of_each = targets.iter().flat_map(|it| [bottleneck(it), failures(it), highest_rate(it)]);
    let mut findings: Vec<_> = of_each.flatten().collect();
    if let [first, others @ ..] = targets {
        findings.extend(others.iter().filter_map(|other| unlike(first, other)));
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
            "It ran {:.0} ms late at P99, which the latencies include. Give it idle cores, or another machine.",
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
        Some(point) => (format!("{name} holds the SLO up to {median} requests a second."), point),
        None => (format!("{name} held the SLO at no rate that was tried."), target.points.first()?),
    };
    let evidence = format!(
        "At {} it gave {}. Each repeat found: {rates:?}.",
        load(point),
        in_context(&point.figures)
    );
    Some(Finding { kind: "highest_rate", text, evidence })
}

fn unlike(a: &Measured, b: &Measured) -> Option<Finding> {
    let mut reasons = Vec::new();
    let known = |it: &Option<String>| it.clone().unwrap_or("unknown".into());
    let (of_a, of_b) = (&a.contract, &b.contract);
    let is_same_quantization = of_a
        .quantization
        .as_ref()
        .zip(of_b.quantization.as_ref())
        .is_some_and(|(a, b)| a.eq_ignore_ascii_case(b));
    if !is_same_quantization {
        reasons.push(format!(
            "quantization is {} and {}",
            known(&of_a.quantization),
            known(&of_b.quantization)
        ));
    }
    if let Some((a, b)) = of_a.revision.as_ref().zip(of_b.revision.as_ref()).filter(|(a, b)| a != b)
    {
        reasons.push(format!("the revision is {a} and {b}"));
    }
    for ((name, a), b) in
        ["workload", "SLO"].iter().zip(&a.setting).zip(&b.setting).filter(|((_, a), b)| a != b)
    {
        reasons.push(format!("the {name} is {a} and {b}"));
    }
    let mean = |target: &Measured, pick: fn(&Row) -> u64| {
        let sum =
            |pick: fn(&Row) -> u64| target.points.iter().map(|it| pick(&it.figures)).sum::<u64>();
        sum(pick) as f64 / sum(|row| row.ok).max(1) as f64
    };
    let sides: [(_, fn(&Row) -> u64); 2] =
        [("prompts", |it| it.prompt_tokens), ("outputs", |it| it.output_tokens)];
    for (name, pick) in sides {
        let (a, b) = (mean(a, pick), mean(b, pick));
        if a.max(b) > UNLIKE_LENGTHS * a.min(b) {
            reasons.push(format!("{name} have {a:.0} and {b:.0} tokens on average"));
        }
    }
    let is_only_unknown = reasons.len() == 1
        && !is_same_quantization
        && (of_a.quantization.is_none() || of_b.quantization.is_none());
    (!reasons.is_empty()).then(|| Finding {
        kind: "not_comparable",
        text: format!(
            "{} and {} {} comparable.",
            of_a.name,
            of_b.name,
            if is_only_unknown { "may not be" } else { "are not" }
        ),
        evidence: format!("Their {}.", reasons.join("; ")).replacen("Their the ", "Their ", 1),
    })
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
