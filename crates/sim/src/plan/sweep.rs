//! The benchmark that would show a backend's limit.

use std::time::Duration;

use tailwise_core::{Record, Slo};

/// The highest concurrency that `tailwise bench` tries unless it is told another.
const DEFAULT_SWEEP_END: u32 = 256;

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
    if seen >= DEFAULT_SWEEP_END {
        let levels = [1, 2, 4, 8].map(|times| seen.saturating_mul(times).to_string());
        flags += &format!(" --concurrency {}", levels.join(","));
    }
    format!("`tailwise bench --url {name}=URL {flags} --out FILE`")
}
