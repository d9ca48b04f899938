use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tailwise_analysis::{Report, Row};
use tailwise_core::{
    Endpoint, EngineKind, Gaps, Labels, Outcome, Record, Slo, TokenCount, Verdict,
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn reported(tokens: u32) -> Option<TokenCount> {
    Some(TokenCount { tokens, estimated: false })
}

pub fn estimated(tokens: u32) -> Option<TokenCount> {
    Some(TokenCount { tokens, estimated: true })
}

pub fn gpu(name: &str) -> Option<Arc<Labels>> {
    Some(Arc::new([("gpu".into(), name.into())].into()))
}

/// Gaps under 128 microseconds are kept exactly.
pub fn gaps(micros: impl IntoIterator<Item = u64>) -> Gaps {
    let mut gaps = Gaps::default();
    micros.into_iter().for_each(|gap| gaps.record(Duration::from_micros(gap)));
    gaps
}

/// A request that arrived this many seconds into 2026.
pub fn request(second: u64, outcome: Outcome, verdict: Verdict) -> Record {
    let arrived_at = UNIX_EPOCH + Duration::from_secs(1_767_225_600 + second);
    Record {
        outcome,
        verdict,
        ..Record::new("r".into(), arrived_at, Endpoint::Chat, Slo::default())
    }
}

pub fn success() -> Record {
    request(0, Outcome::Ok, Verdict::Met)
}

pub fn total(records: impl IntoIterator<Item = Record>) -> Row {
    Report::from_records(records, &[]).unwrap().total
}

/// Ten seconds of traffic with every outcome.
pub fn traffic() -> Vec<Record> {
    let on = |backend: &str, waited, e2e, record| Record {
        backend: Some(backend.into()),
        engine: Some(if backend == "big" { EngineKind::Vllm } else { EngineKind::Ollama }),
        labels: gpu("A100 40GB").filter(|_| backend == "big"),
        dispatched_after: Some(ms(waited)),
        e2e: ms(e2e),
        ..record
    };
    let streamed = |ttft, tpot, gap_micros: &[u64], record| Record {
        streamed: true,
        ttft: Some(ms(ttft)),
        tpot: Some(ms(tpot)),
        gaps: gaps(gap_micros.iter().copied()),
        ..record
    };
    let counted = |prompt_tokens, cached_tokens, output_tokens, record| Record {
        prompt_tokens,
        cached_tokens,
        output_tokens,
        ..record
    };
    let fast = on("big", 0, 2000, success());
    let late = on("big", 1000, 4000, request(1, Outcome::Ok, Verdict::Missed));
    let broken = on("big", 0, 3000, request(2, Outcome::Error, Verdict::Missed));
    let whole = on("desk", 0, 4000, request(2, Outcome::Ok, Verdict::Met));
    let left = on("desk", 0, 1000, request(9, Outcome::Cancelled, Verdict::Excluded));
    let shed = Record { e2e: ms(1000), ..request(3, Outcome::Rejected, Verdict::Missed) };
    vec![
        counted(reported(100), Some(0), reported(50), streamed(100, 10, &[10, 20], fast)),
        counted(reported(300), Some(200), reported(150), streamed(2100, 30, &[90], late)),
        counted(estimated(70), None, None, broken),
        counted(reported(2000), None, reported(30), whole),
        counted(estimated(40), None, estimated(10), streamed(5, 99, &[127], left)),
        counted(estimated(500), None, None, shed),
        request(4, Outcome::ClientError, Verdict::Excluded),
    ]
}

/// Rounds of `clients` streams of 101 tokens that start together, each level on its own day.
/// `speed` gives a level's TTFT and TPOT in milliseconds.
pub fn closed_loop(
    backend: &str,
    clients: u64,
    rounds: u64,
    speed: impl Fn(u64) -> (u64, u64),
) -> Vec<Record> {
    let (ttft, tpot) = speed(clients);
    let e2e = ms(ttft + 100 * tpot);
    let stream = |nth: u64| {
        let start = request(clients * 86_400, Outcome::Ok, Verdict::Met);
        let mut record = Record {
            arrived_at: start.arrived_at + e2e * (nth / clients) as u32,
            backend: Some(backend.into()),
            streamed: true,
            dispatched_after: Some(ms(0)),
            ttft: Some(ms(ttft)),
            tpot: Some(ms(tpot)),
            e2e,
            prompt_tokens: reported(500),
            output_tokens: reported(101),
            ..start
        };
        record.verdict = record.slo.judge(&record);
        record
    };
    (0..clients * rounds).map(stream).collect()
}
