//! Whether requests piled up during a run at a fixed rate.
//!
//! A short run above a target's capacity can end before any request misses the SLO. It still
//! shows, as a wait or a count of unfinished requests that climbs from start to end.

use crate::results::Sample;

/// Each quarter of a run needs this many requests for its median to be usable.
const LEAST_IN_A_QUARTER: usize = 5;
/// The share by which a target must fall behind its arrivals for that to count.
const SHORTFALL: f64 = 0.02;
/// The first requests meet an idle engine, so some rise in TTFT is usual.
const USUAL_RISE: f64 = 1.2;
/// How far the count of unfinished requests may move by chance, in standard deviations of a Poisson
/// count.
const USUAL_SWING: f64 = 3.0;

pub(crate) fn grows(requests: &[Sample]) -> bool {
    let mut requests: Vec<_> = requests.iter().collect();
    requests.sort_by(|a, b| a.start_ms.total_cmp(&b.start_ms));
    let quarter = requests.len() / 4;
    quarter >= LEAST_IN_A_QUARTER
        && (wait_grows(&requests, quarter) || unfinished_grow(&requests, quarter))
}

fn wait_grows(requests: &[&Sample], quarter: usize) -> bool {
    let ends = [&requests[..quarter], &requests[requests.len() - quarter..]];
    let wait = |sample: &&Sample| sample.ttft_ms.unwrap_or(sample.e2e_ms);
    let [early, late] = ends.map(|part| median(part.iter().map(wait)));
    let [from, to] = ends.map(|part| part[quarter / 2].start_ms);
    late > USUAL_RISE * early && late - early > SHORTFALL * (to - from)
}

/// An engine with no queue shows no growing wait under overload. Its unfinished requests pile up
/// instead.
fn unfinished_grow(requests: &[&Sample], quarter: usize) -> bool {
    let mut ends: Vec<_> = requests.iter().map(|sample| sample.start_ms + sample.e2e_ms).collect();
    ends.sort_by(f64::total_cmp);
    let unfinished =
        |nth: usize| nth as f64 - ends.partition_point(|end| *end <= requests[nth].start_ms) as f64;
    // The first quarter is left out, as the engine is still filling up.
    let [early, late] =
        [quarter, 3 * quarter].map(|first| median((first..first + quarter).map(unfinished)));
    late - early > SHORTFALL * 2.0 * quarter as f64 + USUAL_SWING * late.max(1.0).sqrt()
}

/// Of at least one value.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    let middle = (values.len() - 1) / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A request every 10 ms, each with the TTFT and the whole time that `times` gives.
    fn run(times: impl Fn(f64) -> (f64, f64)) -> Vec<Sample> {
        let sample = |nth: u32| {
            let start_ms = f64::from(nth) * 10.0;
            let (ttft, e2e_ms) = times(start_ms);
            Sample { start_ms, ttft_ms: Some(ttft), e2e_ms, ..Sample::default() }
        };
        (0..1000).rev().map(sample).collect()
    }

    #[test]
    fn a_target_that_falls_behind_is_told_from_one_that_is_slow_or_stalls_once() {
        assert!(grows(&run(|at| (50.0 + 0.04 * at, 300.0 + 0.04 * at))));
        assert!(grows(&run(|at| (50.0, 300.0 + 0.2 * at))));
        assert!(!grows(&run(|_| (900.0, 2000.0))));
        let stall = |at: f64| if (8000.0..8900.0).contains(&at) { 8950.0 - at } else { 50.0 };
        assert!(!grows(&run(|at| (stall(at), stall(at) + 250.0))));
    }
}
