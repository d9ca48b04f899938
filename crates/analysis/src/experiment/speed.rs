//! Whether one arm's engine is itself the faster, whatever its queue and its load were.

use foldhash::HashMap;
use tailwise_core::Metric;

use super::compare::{LEAST_CONVERSATIONS, LEAST_MS};
use super::estimate::{ALPHA, Difference, Mean};
use super::overlap::{Overlap, overlaps};
use super::sample::{Point, Sample};

/// The widths of the bands that requests are matched in, on a logarithmic scale.
const CONCURRENCY_BAND: f64 = 0.1;
const PREFILL_BAND: f64 = 0.3;
/// Matching is not exact, so a lead of under 5% may be what it leaves of the load's effect.
const LEAST_LEAD: f64 = 0.05;
/// Noise in the concurrency flattens a slope that is fitted to it, so that is multiplied by this.
const ATTENUATION: f64 = 2.0;
const TIMES: [Metric; 3] = [Metric::Tpot, Metric::Ttft, Metric::E2e];

/// The logarithms of one of a request's times, and of the load that it met.
#[derive(Clone, Copy)]
struct Timing {
    time: f64,
    concurrency: f64,
    /// Prompt tokens that the backend prefilled for each token of this reply.
    prefill: f64,
}

/// By [`Point::index`].
type Timings = [Option<Timing>];

/// Whether the first arm is clearly faster under equal load, in any time from dispatch on.
pub(super) fn is_faster_under_equal_load(sample: &Sample, arms: [usize; 2]) -> bool {
    let (estimates, overlaps) = ([stratified, regressed], overlaps(sample));
    let alpha = ALPHA / (TIMES.len() * estimates.len()) as f64;
    TIMES.into_iter().any(|time| {
        let mut timings = vec![None; overlaps.len()];
        for point in sample.all() {
            timings[point.index] = Timing::of(point, time, overlaps[point.index]);
        }
        let mut differences =
            estimates.iter().filter_map(|estimate| estimate(sample, arms, &timings));
        differences.any(|difference| is_lead(difference, alpha))
    })
}

/// Whether the first arm's TPOT is clearly the lower.
pub(super) fn decodes_faster(sample: &Sample, arms: [usize; 2]) -> bool {
    let term = |point: &Point| Some([point.latency_ms(Metric::Tpot)?.max(LEAST_MS).ln(), 1.0]);
    let [own, other] = arms.map(|arm| Mean::of(sample, arm, term));
    own.zip(other).is_some_and(|(own, other)| is_lead(own.minus(&other, 1.0), ALPHA))
}

fn is_lead(difference: Difference, alpha: f64) -> bool {
    difference.conversations >= LEAST_CONVERSATIONS
        && -difference.value > difference.half_width(alpha).max(LEAST_LEAD)
}

/// In each band of load, both arms weigh as much as the one with fewer requests there.
fn stratified(sample: &Sample, arms: [usize; 2], timings: &Timings) -> Option<Difference> {
    let banded = |point: &Point| {
        let Timing { time, concurrency, prefill } = timings[point.index]?;
        Some((
            [concurrency / CONCURRENCY_BAND, prefill / PREFILL_BAND].map(|band| band as u32),
            time,
        ))
    };
    let mut bands: HashMap<_, ([f64; 2], f64)> = HashMap::default();
    for (side, arm) in arms.into_iter().enumerate() {
        for (band, time) in sample.points[arm].iter().filter_map(banded) {
            let (counts, sum) = bands.entry(band).or_default();
            counts[side] += 1.0;
            *sum += time;
        }
    }
    let mean = |side: usize| {
        Mean::of(sample, arms[side], |point| {
            let (band, time) = banded(point)?;
            let (counts, sum) = bands[&band];
            let weight = counts[0].min(counts[1]) / counts[side];
            Some([weight * (time - sum / (counts[0] + counts[1])), weight])
        })
    };
    Some(mean(0)?.minus(&mean(1)?, 1.0))
}

/// For arms that seldom ran under equal load: the difference that is left after taking out the
/// effect that concurrency has within each arm.
fn regressed(sample: &Sample, arms: [usize; 2], timings: &Timings) -> Option<Difference> {
    let (mut covariance, mut variance, mut centres) = (0.0, 0.0, [0.0; 2]);
    for (centre, arm) in centres.iter_mut().zip(arms) {
        let seen = || sample.points[arm].iter().filter_map(|point| timings[point.index]);
        *centre = seen().map(|timing| timing.concurrency).sum::<f64>() / seen().count() as f64;
        for Timing { time, concurrency, .. } in seen() {
            covariance += (concurrency - *centre) * time;
            variance += (concurrency - *centre).powi(2);
        }
    }
    let slope = (covariance / variance.max(1e-9)).max(0.0);
    let rest = |point: &Point| {
        timings[point.index].map(|timing| [timing.time - slope * timing.concurrency, 1.0])
    };
    let difference = Mean::of(sample, arms[0], rest)?.minus(&Mean::of(sample, arms[1], rest)?, 1.0);
    // A slope of 1 is a saturated engine's, so a steeper one needs no allowance.
    let allowance = ((ATTENUATION * slope).min(1.0) - slope).max(0.0);
    let value = difference.value + allowance * (centres[1] - centres[0]).max(0.0);
    Some(Difference { value, ..difference })
}

impl Timing {
    /// From dispatch on. A whole reply's time is for each of its tokens.
    fn of(point: &Point, time: Metric, overlap: Overlap) -> Option<Self> {
        let (latency, tokens) =
            (point.latency_ms(time)?, f64::from(point.output_tokens.unwrap_or(1).max(1)));
        let (running_ms, own_prefill) =
            (f64::from(point.running_ms), f64::from(point.uncached_tokens()));
        let (ms, concurrency, prefill) = match time {
            Metric::Tpot => (latency, overlap.concurrency, overlap.prefill_tokens / tokens),
            // What comes after a request does not delay its first token.
            Metric::Ttft => (
                latency - (f64::from(point.e2e_ms) - running_ms),
                point.concurrency?.into(),
                own_prefill,
            ),
            _ => (
                running_ms / tokens,
                overlap.concurrency,
                (overlap.prefill_tokens + own_prefill) / tokens,
            ),
        };
        Some(Self {
            time: ms.max(LEAST_MS).ln(),
            concurrency: concurrency.max(1.0).ln(),
            prefill: prefill.ln_1p(),
        })
    }
}
