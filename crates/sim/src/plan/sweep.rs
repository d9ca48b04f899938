//! The benchmark that would show a backend's limit.

use std::time::Duration;

use tailwise_core::{Record, Slo};

/// A sweep goes up to so many times the concurrency that was seen, and at least to `LOWEST_END`.
const REACH: u32 = 8;
const LOWEST_END: u32 = 64;

/// It has the mean lengths of the records, and goes well past the concurrency that was `seen`.
pub fn command(name: &str, records: &[Record], slo: Slo, seen: u32) -> String {
    let mean = |tokens: fn(&Record) -> Option<u32>| {
        let counts = || records.iter().filter_map(tokens).map(u64::from);
        (counts().sum::<u64>() / counts().count().max(1) as u64).max(1)
    };
    let input = mean(|record| Some(record.prompt_tokens?.tokens));
    let output = mean(|record| Some(record.output_tokens?.tokens));
    let target = |time: Option<Duration>| {
        time.map_or("off".into(), |time| format!("{}ms", time.as_millis()))
    };
    let mut flags = format!("--input {input} --output {output}");
    if slo != Slo::default() {
        let [ttft, tpot, e2e] = [slo.ttft, slo.tpot, slo.e2e].map(target);
        let (allowance, percentile) = (slo.ttft_per_1k_tokens.as_millis(), slo.percentile);
        flags += &format!(
            " --slo ttft={ttft},ttft_per_1k_tokens={allowance}ms,tpot={tpot},e2e={e2e},percentile={percentile}"
        );
    }
    // Left to itself, a sweep stops at its plateau, where the SLO may still hold.
    let doublings = seen.saturating_mul(REACH).max(LOWEST_END).ilog2();
    let levels: Vec<_> = (0..=doublings).map(|power| (1u32 << power).to_string()).collect();
    flags += &format!(" --concurrency {}", levels.join(","));
    format!("`tailwise bench --url {name}=URL {flags} --out FILE`")
}
