//! Whether one arm's engine is itself the faster, whatever its queue and its load were.

use foldhash::HashMap;
use tailwise_core::Metric;

use super::compare::{LEAST_CONVERSATIONS, LEAST_MS};
use super::estimate::{ALPHA, Difference, Mean};
use super::sample::{Point, Sample};

/// Concurrencies within 5% count as equal, so each up to 20 is matched only with itself.
const BAND: f64 = 0.05;
/// Matching is not exact, so a lead of under 5% may be what it leaves of the load's effect.
const LEAST_LEAD: f64 = 0.05;
/// The concurrency at dispatch is a noisy measure of that during a request, which flattens a
/// fitted slope. It is multiplied by this.
const ATTENUATION: f64 = 2.0;
const TIMES: [Metric; 3] = [Metric::Tpot, Metric::Ttft, Metric::E2e];

/// Whether the first arm is clearly faster at equal concurrency, in any time from dispatch on.
pub(super) fn is_faster_at_equal_concurrency(sample: &Sample, arms: [usize; 2]) -> bool {
    let estimates = [stratified, regressed];
    let alpha = ALPHA / (TIMES.len() * estimates.len()) as f64;
    let shows_lead = |time: Metric| {
        let mut differences = estimates.iter().filter_map(|estimate| estimate(sample, arms, time));
        differences.any(|difference| is_lead(difference, alpha))
    };
    TIMES.into_iter().any(shows_lead)
}

/// Whether the first arm's TPOT is clearly the lower.
pub(super) fn decodes_faster(sample: &Sample, arms: [usize; 2]) -> bool {
    let term = |point: &Point| Some([logarithms(point, Metric::Tpot)?[1], 1.0]);
    let [own, other] = arms.map(|arm| Mean::of(sample, arm, term));
    own.zip(other).is_some_and(|(own, other)| is_lead(own.minus(&other, 1.0), ALPHA))
}

fn is_lead(difference: Difference, alpha: f64) -> bool {
    difference.conversations >= LEAST_CONVERSATIONS
        && -difference.value > difference.half_width(alpha).max(LEAST_LEAD)
}

/// In each band of concurrency, both arms weigh as much as the one with fewer requests there.
fn stratified(sample: &Sample, arms: [usize; 2], time: Metric) -> Option<Difference> {
    let seen = |point: &Point| {
        logarithms(point, time).map(|[concurrency, value]| ((concurrency / BAND) as u32, value))
    };
    let mut bands: HashMap<u32, ([f64; 2], f64)> = HashMap::default();
    for (side, arm) in arms.into_iter().enumerate() {
        for (band, value) in sample.points[arm].iter().filter_map(seen) {
            let (counts, sum) = bands.entry(band).or_default();
            counts[side] += 1.0;
            *sum += value;
        }
    }
    let mean = |side: usize| {
        Mean::of(sample, arms[side], |point| {
            let (band, value) = seen(point)?;
            let (counts, sum) = bands[&band];
            let weight = counts[0].min(counts[1]) / counts[side];
            Some([weight * (value - sum / (counts[0] + counts[1])), weight])
        })
    };
    Some(mean(0)?.minus(&mean(1)?, 1.0))
}

/// For arms that seldom ran at the same concurrency: the difference that is left after taking out
/// the effect that concurrency has within each arm.
fn regressed(sample: &Sample, arms: [usize; 2], time: Metric) -> Option<Difference> {
    let (mut covariance, mut variance, mut centres) = (0.0, 0.0, [0.0; 2]);
    for (centre, arm) in centres.iter_mut().zip(arms) {
        let seen: Vec<_> =
            sample.points[arm].iter().filter_map(|point| logarithms(point, time)).collect();
        *centre = seen.iter().map(|[concurrency, _]| concurrency).sum::<f64>() / seen.len() as f64;
        for [concurrency, value] in seen {
            covariance += (concurrency - *centre) * value;
            variance += (concurrency - *centre).powi(2);
        }
    }
    let slope = (covariance / variance.max(1e-9)).max(0.0);
    // An engine's throughput does not fall with load, so only TTFT can grow faster than it.
    let most = if time == Metric::Ttft { f64::INFINITY } else { 1.0 };
    let rest = |point: &Point| {
        logarithms(point, time).map(|[concurrency, value]| [value - slope * concurrency, 1.0])
    };
    let difference = Mean::of(sample, arms[0], rest)?.minus(&Mean::of(sample, arms[1], rest)?, 1.0);
    let unexplained = ((ATTENUATION * slope).min(most) - slope).max(0.0);
    let value = difference.value + unexplained * (centres[1] - centres[0]).max(0.0);
    Some(Difference { value, ..difference })
}

/// Of the concurrency, and of a time from dispatch on. A whole reply's is for each of its tokens.
fn logarithms(point: &Point, time: Metric) -> Option<[f64; 2]> {
    let latency = point.latency_ms(time)?;
    let ms = match time {
        Metric::Tpot => latency,
        Metric::Ttft => latency - f64::from(point.e2e_ms - point.running_ms),
        _ => f64::from(point.running_ms) / f64::from(point.output_tokens.max(1)),
    };
    Some([f64::from(point.concurrency?.max(1)).ln(), ms.max(LEAST_MS).ln()])
}
