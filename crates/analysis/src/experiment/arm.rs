//! One arm's figures, and how each differs from the control's.

use std::collections::BTreeMap;

use serde::Serialize;
use tailwise_core::{Metric, Outcome, Sign};
use tailwise_store::state::EpochArm;
use utoipa::ToSchema;

use super::busy_time;
use super::estimate::{ALPHA, Mean, share};
use super::percentile::Sorted;
use super::sample::{Point, Sample};
use super::scores::Scores;
use super::{Comparison, Interval};
use crate::Latency;

type Term = fn(&Point) -> Option<[f64; 2]>;

pub(super) const PER_USER: Term = |it| {
    it.is_served().then(|| [it.served_tokens().unwrap_or(0.0), f64::from(it.running_ms) / 1e3])
};

/// Each with whether it is a share.
const MEANS: [(&str, bool, Term); 13] = [
    ("slo_attainment", true, |it| it.has_met().map(share)),
    ("error_rate", true, |it| it.has_failed().map(share)),
    ("unanswered_rate", true, |it| Some(share(it.is_unanswered()))),
    ("per_user_tokens_per_s", false, PER_USER),
    ("mean_output_tokens", false, |it| Some([it.served_tokens()?, 1.0])),
    ("cache_hit_rate", true, |it| {
        Some([it.cached_tokens.filter(|_| it.is_served())?.into(), it.prompt_tokens.into()])
    }),
    ("mean_concurrency", false, |it| Some([it.concurrency?.into(), 1.0])),
    ("empty_rate", true, |it| showing(it, Sign::Empty)),
    ("malformed_rate", true, |it| showing(it, Sign::Malformed)),
    ("looped_rate", true, |it| showing(it, Sign::Looped)),
    ("cut_off_rate", true, |it| showing(it, Sign::CutOff)),
    ("mean_prompt_tokens", false, |it| {
        showing(it, Sign::PromptCount).map(|_| [it.prompt_tokens.into(), 1.0])
    }),
    ("agreement", true, |it| Some([it.agreement?.into(), 1.0])),
];
const LATENCIES: [Metric; 3] = [Metric::Ttft, Metric::Tpot, Metric::E2e];
const PERCENTILES: [u8; 3] = [50, 95, 99];
/// The requests that spilled would have been an arm's slowest. A percentile of the rest is given
/// only if they are at most this share of those above it.
const MOST_SPILLED_OF_TAIL: f64 = 0.1;

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ArmReport {
    #[serde(flatten)]
    pub arm: EpochArm,
    pub control: bool,
    pub conversations: u64,
    pub requests: u64,
    pub errors: u64,
    pub failovers: u64,
    /// Each counts as a failure of the arm, since it would have missed the SLO there.
    pub spilled: u64,
    pub rejected: u64,
    pub cancelled: u64,
    /// The requests that a client scored.
    pub scores: u64,
    /// The signs that keep it from winning, such as `empty`.
    pub worse_on: Vec<&'static str>,
    #[serde(flatten)]
    pub means: BTreeMap<&'static str, Option<f64>>,
    pub ttft_ms: Latency,
    pub tpot_ms: Latency,
    pub e2e_ms: Latency,
    /// With the control, on the metric that decides.
    pub comparison: Option<Comparison>,
    /// Its figures less the control's, by names such as `error_rate` and `ttft_ms.p99`.
    pub differences: BTreeMap<String, Interval>,
}

impl ArmReport {
    pub(super) fn of(
        sample: &Sample,
        at: usize,
        comparison: Option<Comparison>,
        worse_on: &[Sign],
    ) -> Self {
        let points = &sample.points[at];
        let count = |is_so: fn(&Point) -> bool| points.iter().filter(|it| is_so(it)).count() as u64;
        let (mut means, mut differences) = (BTreeMap::new(), BTreeMap::new());
        let scores = Scores::of(sample);
        let mut add = |name: &'static str, is_share, term: &dyn Fn(&Point) -> Option<[f64; 2]>| {
            let own = Mean::of(sample, at, term);
            means.insert(name, own.as_ref().map(|it| it.value));
            if let Some((own, control)) = own.filter(|_| at > 0).zip(Mean::of(sample, 0, term)) {
                let (scale, most) = if is_share { (1.0, 1.0) } else { (control.value, f64::MAX) };
                let interval =
                    own.minus(&control, scale).interval(ALPHA, |it| it.clamp(-most, most));
                differences.insert(name.to_owned(), interval);
            }
        };
        MEANS.iter().for_each(|(name, is_share, term)| add(name, *is_share, term));
        let all_show = |value: fn(&Point) -> Option<f32>| -> Vec<_> {
            (0..sample.points.len()).map(|arm| busy_time::all_show(sample, arm, value)).collect()
        };
        let (is_timed, is_priced) = (all_show(|it| it.busy_seconds), all_show(|it| it.cost));
        add("goodput_tokens_per_s", false, &|it| {
            it.goodput().filter(|_| is_timed[usize::from(it.arm)])
        });
        add("cost_per_request", false, &|it| {
            it.cost_of_serving().filter(|_| is_priced[usize::from(it.arm)])
        });
        add("feedback", true, &|point| scores.term(point));
        let [spilled, control_spilled] = [at, 0].map(|arm| {
            let points = &sample.points[arm];
            points.iter().filter(|it| it.spilled).count() as f64 / points.len().max(1) as f64
        });
        let is_sound = |percent: u8, spilled: f64| {
            spilled <= MOST_SPILLED_OF_TAIL * (1.0 - f64::from(percent) / 100.0)
        };
        let [ttft_ms, tpot_ms, e2e_ms] = LATENCIES.map(|metric| {
            let latency = |point: &Point| point.latency_ms(metric);
            let own = Sorted::of(sample, at, latency);
            let control = (at > 0).then(|| Sorted::of(sample, 0, latency));
            for percent in
                PERCENTILES.into_iter().filter(|it| is_sound(*it, spilled.max(control_spilled)))
            {
                let interval = control.as_ref().and_then(|control| {
                    let usual = control.percentile(sample, 0, latency, percent)?;
                    Some(own.percentile(sample, at, latency, percent)?.interval(&usual, ALPHA))
                });
                differences.extend(interval.map(|it| (format!("{metric}_ms.p{percent}"), it)));
            }
            let [p50, p95, p99] = PERCENTILES
                .map(|it| own.quantile(f64::from(it) / 100.0).filter(|_| is_sound(it, spilled)));
            Latency { mean: p95.and(own.mean()), p50, p95, p99 }
        });
        let conversations = match sample.evidence.is_shadowed() {
            true => sample.conversations.len(),
            false => sample.conversations_of(at),
        };
        Self {
            arm: sample.evidence.epoch.arms[at].clone(),
            control: at == 0,
            conversations: conversations as u64,
            requests: count(|_| true),
            errors: count(|it| it.outcome == Outcome::Error),
            failovers: count(|it| it.failed_over && !it.spilled && it.outcome != Outcome::Error),
            spilled: count(|it| it.spilled),
            rejected: count(|it| it.outcome == Outcome::Rejected),
            cancelled: count(|it| it.outcome == Outcome::Cancelled),
            scores: points.iter().filter(|point| scores.is_scored(point)).count() as u64,
            worse_on: worse_on.iter().map(|sign| sign.as_str()).collect(),
            means,
            ttft_ms,
            tpot_ms,
            e2e_ms,
            comparison,
            differences,
        }
    }

    pub fn mean(&self, name: &str) -> Option<f64> {
        self.means.get(name).copied().flatten()
    }
}

fn showing(point: &Point, sign: Sign) -> Option<[f64; 2]> {
    Some([point.reading?.value(sign)?.into(), 1.0])
}
