use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use rusqlite::Connection;
use tailwise_core::{
    Endpoint, EngineKind, FinishReason, Gaps, Outcome, Prediction, Record, Slo, TokenCount, Verdict,
};
use tailwise_store::journal::{Journal, Options, Query, Reader};

pub fn numbered(number: usize) -> Record {
    Record::new(number.to_string().into(), SystemTime::now(), Endpoint::Chat, Slo::default())
}

/// About 1 KiB on disk.
pub fn bulky(number: usize) -> Record {
    Record { prefix_hashes: vec![7; 110], ..numbered(number) }
}

pub fn open(dir: &Path) -> Journal {
    Journal::open(dir, Options::default()).unwrap()
}

pub fn write(dir: &Path, options: Options, records: impl IntoIterator<Item = Record>) {
    let journal = Journal::open(dir, options).unwrap();
    records.into_iter().for_each(|record| journal.append(record));
    journal.close();
    assert_eq!(journal.stats().dropped, 0);
}

pub fn read(dir: &Path) -> Vec<Record> {
    let reader = Reader::open(dir).unwrap();
    let records =
        reader.records(Query { prefix_hashes: true, shadows: true, ..Query::default() }).unwrap();
    records.map(Result::unwrap).collect()
}

pub fn numbers(dir: &Path) -> Vec<usize> {
    read(dir).iter().map(|record| record.id.parse().unwrap()).collect()
}

pub fn sql(dir: &Path) -> Connection {
    Connection::open(dir.join("journal.db")).unwrap()
}

pub fn bytes_in(dir: &Path) -> u64 {
    let files = fs::read_dir(dir).unwrap();
    files.filter_map(|file| file.ok()?.metadata().ok()).map(|file| file.len()).sum()
}

#[track_caller]
pub fn wait_until(mut done: impl FnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < give_up, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn maybe<T>(rng: &mut Rng, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    rng.bool().then(|| make(rng))
}

/// Every field varies, in whole microseconds.
pub fn random(rng: &mut Rng) -> Record {
    let name = |rng: &mut Rng| -> Arc<str> {
        (0..rng.usize(..12)).map(|_| rng.char(..)).collect::<String>().into()
    };
    let span = |rng: &mut Rng| Duration::from_micros(rng.u64(..1 << 40) >> rng.u32(..40));
    let count = |rng: &mut Rng| TokenCount { tokens: rng.u32(..), estimated: rng.bool() };
    let mut gaps = Gaps::default();
    (0..rng.usize(..50)).for_each(|_| gaps.record(span(rng)));
    Record {
        id: name(rng),
        // Far ahead, where no retention reaches.
        arrived_at: UNIX_EPOCH + Duration::from_secs(1 << 36) + span(rng),
        conversation: maybe(rng, |rng| rng.u64(..)),
        tenant: maybe(rng, name),
        model: maybe(rng, name),
        spilled_from: maybe(rng, name),
        batch: rng.bool(),
        backend: maybe(rng, name),
        engine: maybe(rng, |rng| *rng.choice(EngineKind::ALL).unwrap()),
        labels: maybe(rng, |rng| Arc::new([(name(rng).to_string(), name(rng).to_string())].into())),
        arm: maybe(rng, name),
        trial: maybe(rng, |rng| tailwise_core::Trial {
            experiment: name(rng),
            epoch: rng.u32(..),
            role: *rng.choice(tailwise_core::Role::ALL).unwrap(),
            pair: maybe(rng, |rng| rng.u64(..)),
        }),
        endpoint: *rng.choice(Endpoint::ALL).unwrap(),
        streamed: rng.bool(),
        outcome: *rng.choice(Outcome::ALL).unwrap(),
        status: maybe(rng, |rng| rng.u16(..)),
        error_code: maybe(rng, name),
        finish_reason: maybe(rng, |rng| *rng.choice(FinishReason::ALL).unwrap()),
        attempts: rng.u32(..),
        resumes: rng.u32(..),
        server: maybe(rng, |rng| rng.u64(..)),
        failover: maybe(rng, |rng| tailwise_core::Failover {
            backend: name(rng),
            engine: *rng.choice(EngineKind::ALL).unwrap(),
            time: span(rng),
        }),
        deadline_tokens: maybe(rng, |rng| rng.u32(..)),
        key: maybe(rng, name),
        user: maybe(rng, name),
        translated: rng.bool(),
        quality: tailwise_core::Quality {
            empty: maybe(rng, Rng::bool),
            malformed: maybe(rng, Rng::bool),
            looped: maybe(rng, Rng::bool),
            prompt_bytes: maybe(rng, |rng| rng.u32(..)),
            agreement: maybe(rng, Rng::f64),
        },
        ahead: maybe(rng, |rng| tailwise_core::Ahead {
            requests: rng.u32(..),
            tenant: maybe(rng, name),
            of_tenant: rng.u32(..),
        }),
        model_load: rng.bool(),
        cost: maybe(rng, Rng::f64),
        cost_per_hour: maybe(rng, Rng::f64),
        gpu_time: maybe(rng, span),
        queued: span(rng),
        tenant_queued: span(rng),
        dispatched_after: maybe(rng, span),
        ttft: maybe(rng, span),
        tpot: maybe(rng, span),
        gaps,
        e2e: span(rng),
        prompt_tokens: maybe(rng, count),
        cached_tokens: maybe(rng, |rng| rng.u32(..)),
        output_tokens: maybe(rng, count),
        prediction: maybe(rng, |rng| Prediction {
            prompt_tokens: rng.u32(..),
            cached_tokens: rng.u32(..),
            ttft: span(rng),
        }),
        concurrency: maybe(rng, |rng| rng.u32(..)),
        engine_state: tailwise_core::EngineState {
            slots: maybe(rng, |rng| rng.u32(..)),
            kv_tokens: maybe(rng, |rng| rng.u32(..)),
            context: maybe(rng, |rng| rng.u32(..)),
            kv_usage: maybe(rng, Rng::f64),
            preemptions: maybe(rng, |rng| rng.u32(..)),
            running: maybe(rng, |rng| rng.u32(..)),
            on_gpu: maybe(rng, Rng::f64),
            prefix_cache: maybe(rng, Rng::bool),
            weights: maybe(rng, |rng| rng.u64(..)),
        },
        slo: Slo {
            ttft: maybe(rng, span),
            ttft_per_1k_tokens: span(rng),
            tpot: maybe(rng, span),
            e2e: maybe(rng, span),
            percentile: rng.f64() * 100.0,
        },
        verdict: *rng.choice(Verdict::ALL).unwrap(),
        prefix_hashes: (0..rng.usize(..1000) >> rng.u32(..10)).map(|_| rng.u64(..)).collect(),
    }
}

/// Returns once the writer has warned that another program keeps it from the journal in `dir`.
#[track_caller]
pub fn wait_until_writer_is_blocked(dir: &Path) {
    // The writer has its own thread, so the subscriber is global and every test shares its file.
    static LOG: LazyLock<Arc<fs::File>> = LazyLock::new(|| {
        let file = Arc::new(tempfile::tempfile().unwrap());
        tracing_subscriber::fmt().with_writer(file.clone()).init();
        file
    });
    let warning = format!("another program holds {}", dir.display());
    wait_until(|| {
        let mut log = vec![0; LOG.metadata().unwrap().len() as usize];
        LOG.read_exact_at(&mut log, 0).unwrap();
        String::from_utf8_lossy(&log).contains(&warning)
    });
}
