//! What one target's runs say about it, in terms of the loads that were asked for.

use tailwise_analysis::Finding;
use tailwise_analysis::present::figure;
use tailwise_diagnosis::Fault;

use crate::interval::Interval;
use crate::measured::{Measured, Point};
use crate::queue::median;
use crate::sweep::PLATEAU;

/// The generator's lag matters if it is over this many milliseconds, and this share of the TTFT.
const NOTABLE_LAG: (f64, f64) = (20.0, 0.1);
/// Requests queue, and do not slow each other, if TTFT grows more than the first and TPOT less
/// than the second.
const QUEUEING: (f64, f64) = (1.5, 1.4);

/// `faults` are what the diagnosis found in it.
pub(crate) fn of(target: &Measured, faults: Vec<Finding>) -> impl Iterator<Item = Finding> {
    let has_one_slot = faults.iter().any(|fault| fault.kind == Fault::OneSlot.kind());
    let limits = if target.searches.is_empty() {
        [plateau(target).filter(|_| !has_one_slot), slo_limit(target), growing_queue(target)]
    } else {
        [highest_rate(target), None, None]
    };
    let others = [bottleneck(target), failures(target)].into_iter().chain(limits).flatten();
    faults.into_iter().chain(others)
}

fn bottleneck(target: &Measured) -> Option<Finding> {
    let lags = |point: &&Point| {
        let bar = NOTABLE_LAG.0.max(NOTABLE_LAG.1 * point.figures.ttft_ms.p50.unwrap_or(0.0));
        f64::from(point.generator_lag_ms) > bar.min(10.0 * NOTABLE_LAG.0)
    };
    let point = target.points.iter().find(lags)?;
    Some(Finding {
        kind: "generator_bottleneck",
        text: format!(
            "The generator itself was a bottleneck for {} at {}.",
            target.contract.name,
            point.load()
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
        target.points.iter().find_map(|point| Some((point, point.first_error.as_ref()?)))?;
    Some(Finding {
        kind: "failures",
        text: format!("{} began to fail requests at {}.", target.contract.name, point.load()),
        evidence: format!(
            "{} of {} failed there; the first with: {error}",
            point.figures.requests - point.figures.ok,
            point.figures.requests
        ),
    })
}

fn plateau(target: &Measured) -> Option<Finding> {
    let mut points = target.complete_points().filter(|point| point.figures.ok > 0);
    let best = points.clone().map(|point| point.figures.throughput()).reduce(f64::max)?;
    let (last, name) = (points.clone().next_back()?, &target.contract.name);
    let ttft = |start: &Point| [start, last].map(|point| point.figures.ttft_ms.p50);
    let tpot = |start: &Point| [start, last].map(|point| point.figures.tpot_ms.p50);
    let growth = |[from, to]: [Option<f64>; 2]| Some(to? / from?);
    let queues_after = |start: &Point| {
        growth(ttft(start)).is_some_and(|growth| growth > QUEUEING.0)
            && growth(tpot(start)).is_some_and(|growth| growth < QUEUEING.1)
    };
    let start = points.find(|point| point.figures.throughput() >= PLATEAU * best)?;
    let level = start.concurrency?;
    let effect = if queues_after(start) { "make its TTFT grow" } else { "slow each other" };
    let [ttft, tpot] = [ttft(start), tpot(start)].map(|medians| medians.map(figure).join(" to "));
    (last.concurrency? >= 2 * level).then(|| Finding {
        kind: "plateau",
        text: format!("{name} plateaus at concurrency {level}: more requests only {effect}."),
        evidence: format!(
            "It gave {}, and {}. Its median TTFT went from {ttft} ms, and its TPOT from {tpot} ms.",
            start.in_context(),
            last.in_context(),
        ),
    })
}

fn slo_limit(target: &Measured) -> Option<Finding> {
    let points: Vec<_> = target.complete_points().collect();
    let first_miss = points.iter().position(|point| point.figures.slo_held == Some(false))?;
    let (failed, name) = (points[first_miss], &target.contract.name);
    let below = points[..first_miss].iter().take_while(|point| !point.queue_grows).last();
    let verdict = match below {
        Some(held) if held.figures.slo_held == Some(true) => {
            format!("holds the SLO up to {}, and misses it at {}", held.load(), failed.load())
        }
        Some(unsure) => format!(
            "misses the SLO at {}; to tell if it holds at {}, raise --requests",
            failed.load(),
            unsure.load()
        ),
        None if first_miss == 0 => format!("misses the SLO even at {}", failed.load()),
        None => format!("misses the SLO at {}", failed.load()),
    };
    let tallies: Vec<_> = below.copied().into_iter().chain([failed]).map(tally).collect();
    let (text, evidence) = (format!("{name} {verdict}."), format!("{}.", tallies.join("; ")));
    Some(Finding { kind: "slo_limit", text, evidence })
}

fn tally(point: &Point) -> String {
    let (met, missed) = (point.figures.slo_met, point.figures.slo_missed);
    format!("{met} of {} met it, with {}", met + missed, point.in_context())
}

fn growing_queue(target: &Measured) -> Option<Finding> {
    let point = target.complete_points().find(|point| point.queue_grows)?;
    Some(Finding {
        kind: "queue_grows",
        text: format!(
            "{} falls behind at {}: its queue grows.",
            target.contract.name,
            point.load()
        ),
        evidence: format!("{}. A longer run would do worse.", tally(point)),
    })
}

fn highest_rate(target: &Measured) -> Option<Finding> {
    let rates: Vec<_> = target.highest_rates.iter().map(|rate| rate.unwrap_or(0.0)).collect();
    let (rate, name) = (median(rates.iter().copied()), &target.contract.name);
    let search = target.searches.iter().find(|search| search.held == Some(rate));
    let text = match search {
        None => format!("{name} held the SLO at no rate that was tried."),
        Some(search) if search.failed.is_none() => {
            format!("No limit was found for {name}; raise --requests, or use a longer trace.")
        }
        Some(search) if search.lasted.is_none() => format!(
            "No rate is known to last for {name}, as this result has no long run; \
             `tailwise bench rerun` would make one."
        ),
        Some(_) => format!("{name} holds the SLO up to {rate} requests a second."),
    };
    let tried = search.and_then(|search| search.lasted.or(search.held));
    let point = target.points.iter().find(|point| tried.is_none() || point.rate == tried)?;
    let growth = if point.queue_grows { ", and its queue grew" } else { "" };
    let spread = Interval::of(target.highest_rates.iter().copied())
        .map(|interval| format!(", a 95% interval of {}", interval.ends()));
    let evidence = format!(
        "{}{growth}. Each repeat found: {rates:?}{}.",
        tally(point),
        spread.unwrap_or_default()
    );
    Some(Finding { kind: "highest_rate", text, evidence })
}
