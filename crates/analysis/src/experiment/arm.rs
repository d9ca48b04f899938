//! One arm's figures, and how each differs from the control's.

use std::collections::BTreeMap;

use serde::Serialize;
use tailwise_core::{Metric, Outcome};
use tailwise_store::state::EpochArm;
use utoipa::ToSchema;

use super::estimate::{ALPHA, Mean, share};
use super::sample::{Point, Sample};
use super::{Comparison, Interval};
use crate::Latency;

type Term = fn(&Point) -> Option<[f64; 2]>;

pub(super) const PER_USER: Term =
    |it| it.is_served().then(|| [it.output_tokens.into(), f64::from(it.running_ms) / 1e3]);

/// Each with whether it is a share.
const MEANS: [(&str, bool, Term); 7] = [
    ("slo_attainment", true, |it| it.has_met().map(share)),
    ("error_rate", true, |it| it.has_failed().map(share)),
    ("unanswered_rate", true, |it| Some(share(it.is_unanswered()))),
    ("per_user_tokens_per_s", false, PER_USER),
    ("mean_output_tokens", false, |it| Some([it.served_tokens()?, 1.0])),
    ("cache_hit_rate", true, |it| {
        Some([it.cached_tokens.filter(|_| it.is_served())?.into(), it.prompt_tokens.into()])
    }),
    ("mean_concurrency", false, |it| Some([it.concurrency?.into(), 1.0])),
];
const LATENCIES: [Metric; 3] = [Metric::Ttft, Metric::Tpot, Metric::E2e];
const PERCENTILES: [u8; 3] = [50, 95, 99];

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ArmReport {
    #[serde(flatten)]
    pub arm: EpochArm,
    pub control: bool,
    pub conversations: u64,
    pub requests: u64,
    pub errors: u64,
    pub failovers: u64,
    pub rejected: u64,
    pub cancelled: u64,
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
    pub(super) fn of(sample: &Sample, at: usize, comparison: Option<Comparison>) -> Self {
        let points = &sample.points[at];
        let count = |is_so: fn(&Point) -> bool| points.iter().filter(|it| is_so(it)).count() as u64;
        let (mut means, mut differences) = (BTreeMap::new(), BTreeMap::new());
        for (name, is_share, term) in MEANS {
            let own = Mean::of(sample, at, term);
            means.insert(name, own.as_ref().map(|it| it.value));
            if let Some((own, control)) = own.filter(|_| at > 0).zip(Mean::of(sample, 0, term)) {
                let (scale, most) = if is_share { (1.0, 1.0) } else { (control.value, f64::MAX) };
                let interval =
                    own.minus(&control, scale).interval(ALPHA, |it| it.clamp(-most, most));
                differences.insert(name.to_owned(), interval);
            }
        }
        let [ttft_ms, tpot_ms, e2e_ms] = LATENCIES.map(|metric| {
            let own = Sorted::of(sample, at, metric);
            let control = (at > 0).then(|| Sorted::of(sample, 0, metric));
            for percent in PERCENTILES {
                let interval = control.as_ref().and_then(|it| own.minus(it, sample, percent));
                differences.extend(interval.map(|it| (format!("{metric}_ms.p{percent}"), it)));
            }
            own.summary()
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
            failovers: count(|it| it.failed_over && it.outcome != Outcome::Error),
            rejected: count(|it| it.outcome == Outcome::Rejected),
            cancelled: count(|it| it.outcome == Outcome::Cancelled),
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

/// One latency of one arm.
struct Sorted {
    arm: usize,
    metric: Metric,
    values: Vec<f64>,
}

impl Sorted {
    fn of(sample: &Sample, arm: usize, metric: Metric) -> Self {
        let mut values: Vec<_> =
            sample.points[arm].iter().filter_map(|it| it.latency_ms(metric)).collect();
        values.sort_unstable_by(f64::total_cmp);
        Self { arm, metric, values }
    }

    /// `None` outside what was seen.
    fn quantile(&self, share: f64) -> Option<f64> {
        let last = self.values.len().checked_sub(1).filter(|_| (0.0..=1.0).contains(&share))?;
        let rank = last as f64 * share;
        let (below, above) =
            (self.values[rank.floor() as usize], self.values[rank.ceil() as usize]);
        Some(below + (above - below) * rank.fract())
    }

    fn summary(&self) -> Latency {
        let [p50, p95, p99] = PERCENTILES.map(|it| self.quantile(f64::from(it) / 100.0));
        let mean = p50.map(|_| self.values.iter().sum::<f64>() / self.values.len() as f64);
        Latency { mean, p50, p95, p99 }
    }

    /// Woodruff's method: the doubt about the share of requests under a percentile, read back as
    /// latencies. The two arms' doubts then add as squares.
    fn minus(&self, other: &Self, sample: &Sample, percent: u8) -> Option<Interval> {
        let rank = f64::from(percent) / 100.0;
        let under = |it: &Self| {
            let value = it.quantile(rank)?;
            let is_under = |point: &Point| Some(share(point.latency_ms(it.metric)? <= value));
            Some((value, Mean::of(sample, it.arm, is_under)?))
        };
        let ((own, own_share), (others, other_share)) = (under(self)?, under(other)?);
        let difference = own_share.minus(&other_share, 1.0);
        let variances = [own_share.variance(1.0), other_share.variance(1.0)];
        let [own_doubt, other_doubt] = variances
            .map(|it| difference.half_width(ALPHA) * (it / (variances[0] + variances[1])).sqrt());
        let end = |side: f64| {
            let own_way = self.quantile(rank + side * own_doubt)? - own;
            let other_way = other.quantile(rank - side * other_doubt)? - others;
            difference.is_bounded().then(|| own - others + side * own_way.hypot(other_way))
        };
        Some(Interval { estimate: own - others, low: end(-1.0), high: end(1.0) })
    }
}
