//! What the figures say, in plain words, each with its evidence.

mod drift;
mod faults;
mod misses;
mod peers;
mod shape;

pub use tailwise_diagnosis::Finding;

use crate::present::{figure, percent};
use crate::{Crossing, Curve, Row};
pub(crate) use drift::Drift;
pub(crate) use faults::faults;
pub(crate) use misses::Misses;
pub(crate) use peers::Peers;

const NOTABLE_ERROR_RATE: f64 = 0.01;
const LEAST_ERRORS: u64 = 3;

/// The findings that need only curves, and no records. `had_queue` says that requests missed the
/// SLO by waiting at the gateway.
pub(crate) fn of_curves(curves: &[Curve], crossings: &[Crossing], had_queue: bool) -> Vec<Finding> {
    let of_each = curves.iter().flat_map(|curve| {
        // A request that waited and then ran alone does not show that its backend is too slow.
        let slo_limit =
            shape::slo_limit(curve).filter(|_| !had_queue || curve.last_inside_slo().is_some());
        [shape::plateau(curve), slo_limit, errors(curve)]
    });
    of_each
        .chain(crossings.iter().map(|crossing| shape::crossing(crossing, curves)))
        .flatten()
        .collect()
}

pub(crate) fn slo(total: &Row, is_whole: bool) -> Option<Finding> {
    let (target, judged) = (total.slo_percentile?, total.slo_met + total.slo_missed);
    if total.is_slo_undecided() {
        return Some(Finding {
            kind: "slo_undecided",
            text: "The SLO cannot be judged: clients left replies that may have been late.".into(),
            evidence: format!(
                "{} of {judged} requests met it, against a target of {target}%. Another {} did not \
                 stream, and had no reply when their clients left after the TTFT target, as on a \
                 hung backend. To judge those, set an e2e target below the clients' timeout, or \
                 have the clients stream or send a lower max_tokens.",
                total.slo_met, total.slo_unjudged_cancelled
            ),
        });
    }
    let held = total.slo_held?;
    let needed = (100.0 / (100.0 - target).max(1e-3)).round();
    let caveat = if (judged as f64) < needed {
        format!("; it takes {needed} requests to judge that target")
    } else {
        String::new()
    };
    Some(Finding {
        kind: if held { "slo_held" } else { "slo_failed" },
        text: match (is_whole, held) {
            (true, true) if (judged as f64) < needed => "The requests so far meet the SLO.",
            (true, true) => "The SLO holds.",
            (true, false) => "The SLO does not hold.",
            (false, true) => "The requests that are left meet the SLO.",
            (false, false) => "The requests that are left do not meet the SLO.",
        }
        .into(),
        evidence: format!(
            "{} of {judged} requests met it, against a target of {target}%{caveat}.",
            total.slo_met
        ),
    })
}

fn errors(Curve { backend, total, .. }: &Curve) -> Option<Finding> {
    let (failed, all) = (total.errors + total.failed_over, total.requests + total.failed_over);
    let rate = failed as f64 / all as f64;
    (rate >= NOTABLE_ERROR_RATE && failed >= LEAST_ERRORS).then(|| Finding {
        kind: "errors",
        text: format!("{backend} fails {} of its requests.", percent(rate)),
        evidence: format!(
            "Of {all}, {} ended in an error and {} went on to another backend.",
            total.errors, total.failed_over
        ),
    })
}

/// A throughput figure with the conditions that it was measured under.
pub fn in_context(row: &Row) -> String {
    let (latency, name, field) = match row.ttft_ms.p99 {
        Some(_) => (row.ttft_ms, "TTFT", "ttft_ms"),
        None => (row.e2e_ms, "end-to-end", "e2e_ms"),
    };
    let caveat = if row.few_samples.contains(&field) { " from too few samples" } else { "" };
    format!(
        "{} tok/s at concurrency {} ({} per user, {} tokens in and {} out, {name} p99 {} ms{caveat})",
        figure(row.output_tokens_per_s),
        figure(row.mean_concurrency),
        figure(row.per_user_tokens_per_s),
        row.mean_prompt_tokens.unwrap_or(0.0).round(),
        row.mean_output_tokens.unwrap_or(0.0).round(),
        figure(latency.p99),
    )
}
