use std::time::Duration;

use tailwise_analysis::Latency;
use tailwise_core::Record;

use crate::support::{gaps, success, total};

/// `[mean, *percentile(v, [50, 95, 99])]` from NumPy 2.4.6, where `v` is [`micros`] / 1000.
const NUMPY: [(u64, [f64; 4]); 5] = [
    (1, [0.013, 0.013, 0.013, 0.013]),
    (2, [3.9725, 3.9725, 7.53605, 7.852810000000001]),
    (7, [102.96000000000001, 71.284, 258.9642999999999, 279.8704599999999]),
    (100, [481.97293999999994, 494.054, 954.994, 972.1821100000001]),
    (1001, [500.0700859140859, 500.184, 951.626, 982.011]),
];

fn micros(count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(|i| (i * i * 7919 + 13) % 1_000_003)
}

#[track_caller]
fn assert_near(latency: Latency, expected: [f64; 4], percentile_tolerance: f64) {
    let Latency { mean, p50, p95, p99 } = latency;
    for (at, got) in [mean, p50, p95, p99].into_iter().enumerate() {
        let tolerance = if at == 0 { 1e-12 } else { percentile_tolerance };
        assert!((got.unwrap() / expected[at] - 1.0).abs() <= tolerance, "{latency:?} {expected:?}");
    }
}

#[test]
fn request_latencies_equal_numpys() {
    for (count, expected) in NUMPY {
        let row = total(micros(count).map(Duration::from_micros).map(|span| Record {
            ttft: Some(span),
            tpot: Some(span),
            e2e: span,
            ..success()
        }));
        for latency in [row.ttft_ms, row.tpot_ms, row.e2e_ms] {
            assert_near(latency, expected, 1e-12);
        }
    }
}

#[test]
fn pooled_gaps_have_numpys_mean_and_nearly_its_percentiles() {
    for (count, expected) in NUMPY {
        let all: Vec<_> = micros(count).collect();
        let streams =
            all.chunks(64).map(|some| Record { gaps: gaps(some.iter().copied()), ..success() });
        assert_near(total(streams).itl_ms, expected, 0.008);
    }
}

#[test]
fn requests_that_take_hours_are_exact_too() {
    let row =
        total([1, 5000, 2, 9000].map(|s| Record { e2e: Duration::from_secs(s), ..success() }));
    assert_near(row.e2e_ms, [3_500_750.0, 2_501_000.0, 8_400_000.0, 8_880_000.0], 1e-12);
}
