//! The parts of a request's path, each alone. `TAILWISE_TOKENIZER` names a `tokenizer.json`.
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../load/src/prose.rs"]
mod prose;

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tailwise_core::{Endpoint, Moment, Record, Slo};
use tailwise_prompt::{Memo, Prompt, Tokenizer};
use tailwise_protocol::{RequestView, StreamObserver, StreamOptions};
use tailwise_store::journal::{Journal, Options};

use prose::Prose;

const PROMPT_TOKENS: [usize; 3] = [256, 8192, 100_000];
const CHUNK: &str = "data: {\"id\":\"chatcmpl-5f1c\",\"object\":\"chat.completion.chunk\",\
    \"created\":1700000000,\"model\":\"engines-name\",\"choices\":[{\"index\":0,\
    \"delta\":{\"content\":\" word\"},\"logprobs\":null,\"finish_reason\":null}]}\n\n";

fn body(prose: &mut Prose, tokens: usize) -> String {
    let mut body = r#"{"model":"m","stream":true,"messages":[{"role":"user","content":""#.into();
    prose.write(tokens, &mut body);
    body + r#""}]}"#
}

fn scan(body: &str) -> RequestView<'_> {
    RequestView::scan(Endpoint::Chat, body.as_bytes()).unwrap()
}

fn prompts(criterion: &mut Criterion) {
    let path = std::env::var("TAILWISE_TOKENIZER").expect("TAILWISE_TOKENIZER is not set");
    let (tokenizer, mut prose) = (Tokenizer::load(path.as_ref()).unwrap(), Prose::new());
    let mut group = criterion.benchmark_group("prompt");
    for tokens in PROMPT_TOKENS {
        let (text, id) = (body(&mut prose, tokens), |name| BenchmarkId::new(name, tokens));
        let view = scan(&text);
        group.throughput(Throughput::Bytes(text.len() as u64));
        group.bench_function(id("scan"), |timer| timer.iter(|| scan(&text)));
        group.bench_function(id("hash and estimate"), |timer| {
            timer.iter(|| Prompt::measure(&view, None));
        });
        group.bench_function(id("hash and count known text"), |timer| {
            timer.iter(|| Prompt::measure(&view, Some(&tokenizer)));
        });
        group.bench_function(id("count new text"), |timer| {
            let count = |text: &mut String| tokenizer.count(text).unwrap();
            timer.iter_batched_ref(|| body(&mut prose, tokens), count, BatchSize::PerIteration);
        });
    }
}

/// A conversation of 100,000 tokens in 200 messages, scanned, hashed and estimated.
fn further_turn(criterion: &mut Criterion) {
    let (mut prose, mut body) = (Prose::new(), String::from(r#"{"model":"m","messages":["#));
    for _ in 0..200 {
        body += r#"{"role":"user","content":""#;
        prose.write(500, &mut body);
        body += r#""},"#;
    }
    body += r#"{"role":"user","content":"Go on."}]}"#;
    let mut group = criterion.benchmark_group("a further turn");
    group.bench_function("read whole", |timer| timer.iter(|| Prompt::measure(&scan(&body), None)));
    let memo = Memo::default();
    let memo = memo.of(0);
    group.bench_function("remembered", |timer| {
        timer.iter(|| memo.measure(&memo.scan(Endpoint::Chat, body.as_bytes()).unwrap(), None));
    });
}

fn stream_observer(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("stream observer, a chunk");
    for (name, public_model) in [("passed on", "engines-name"), ("renamed", "public")] {
        let mut observer = StreamObserver::new(&StreamOptions {
            endpoint: Endpoint::Chat,
            public_model,
            keep_usage: false,
            choices: 1,
            cut_count: None,
            max_event_bytes: 1 << 20,
        });
        group.bench_function(name, |timer| {
            timer.iter(|| observer.feed(Moment::ORIGIN, Bytes::from_static(CHUNK.as_bytes())));
        });
        assert!(observer.end.is_none());
    }
}

/// From the request's thread to the disk.
fn journal(criterion: &mut Criterion) {
    let mut record = Record::new("req_1".into(), SystemTime::now(), Endpoint::Chat, Slo::default());
    (record.model, record.backend) = (Some("m".into()), Some("a".into()));
    record.prefix_hashes = vec![7; 16];
    (0..200).for_each(|nth| record.gaps.record(Duration::from_micros(20_000 + nth * 20)));
    criterion.bench_function("journal, a record", |timer| {
        timer.iter_custom(|records| {
            let folder = tempfile::tempdir().unwrap();
            let options = Options { max_pending: usize::MAX, ..Options::default() };
            let journal = Journal::open(folder.path(), options).unwrap();
            let began = Instant::now();
            (0..records).for_each(|_| journal.append(record.clone()));
            journal.close();
            assert_eq!(journal.stats().written, records);
            began.elapsed()
        });
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2)).sample_size(20);
    targets = prompts, further_turn, stream_observer, journal
}
criterion_main!(benches);
