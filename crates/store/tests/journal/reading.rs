use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tailwise_core::{
    Endpoint, EngineKind, FinishReason, Gaps, Outcome, Prediction, Record, Slo, TokenCount, Verdict,
};
use tailwise_store::Error;
use tailwise_store::journal::{Cause, Options, Period, Query, Reader};
use tempfile::tempdir;

use crate::support::{bulky, numbered, numbers, open, read, sql, wait_until, write};

fn version_1_records() -> [Record; 2] {
    let us = Duration::from_micros;
    let full = Record {
        id: "full".into(),
        arrived_at: UNIX_EPOCH + us(1_767_225_600_000_001),
        conversation: Some(u64::MAX - 1),
        tenant: Some("search".into()),
        model: Some("qwen3-8b".into()),
        backend: Some("big".into()),
        engine: Some(EngineKind::Vllm),
        labels: Some(std::sync::Arc::new([("gpu".into(), "A100 40GB".into())].into())),
        arm: Some("control".into()),
        trial: Some(tailwise_core::Trial {
            experiment: "engines".into(),
            epoch: 3,
            role: tailwise_core::Role::Diverted,
            pair: Some(u64::MAX - 4),
        }),
        endpoint: Endpoint::Chat,
        streamed: true,
        outcome: Outcome::Ok,
        status: Some(200),
        error_code: None,
        finish_reason: Some(FinishReason::Stop),
        attempts: 2,
        queued: us(1500),
        tenant_queued: us(700),
        dispatched_after: Some(us(1700)),
        ttft: Some(us(80_000)),
        tpot: Some(us(13_336)),
        gaps: Gaps::from_parts(vec![(5, 1), (590, 2)], us(40_008)).unwrap(),
        e2e: us(121_000),
        prompt_tokens: Some(TokenCount { tokens: 900, estimated: false }),
        cached_tokens: Some(512),
        output_tokens: Some(TokenCount { tokens: 4, estimated: true }),
        prediction: Some(Prediction { prompt_tokens: 890, cached_tokens: 500, ttft: us(75_000) }),
        concurrency: Some(3),
        engine_state: tailwise_core::EngineState {
            slots: Some(8),
            kv_tokens: Some(65_536),
            context: None,
            kv_usage: Some(0.25),
            preemptions: Some(2),
            ..Default::default()
        },
        slo: Slo {
            ttft: Some(us(2_000_000)),
            ttft_per_1k_tokens: us(250_000),
            tpot: Some(us(50_000)),
            e2e: Some(us(30_000_000)),
            percentile: 99.9,
        },
        verdict: Verdict::Met,
        prefix_hashes: vec![1, u64::MAX],
        ..Record::new("".into(), UNIX_EPOCH, Endpoint::Chat, Slo::default())
    };
    let arrived_at = UNIX_EPOCH + Duration::from_secs(1_767_225_601);
    let bare = Record {
        outcome: Outcome::ClientError,
        status: Some(404),
        error_code: Some("model_not_found".into()),
        e2e: us(90),
        ..Record::new("bare".into(), arrived_at, Endpoint::Embeddings, Slo::default())
    };
    [full, bare]
}

#[test]
fn a_version_1_journal_is_read_whole_and_takes_new_records() {
    let dir = tempdir().unwrap();
    sql(dir.path()).execute_batch(include_str!("../fixtures/version_1.sql")).unwrap();
    assert_eq!(read(dir.path()), version_1_records());

    write(dir.path(), Options { max_age: Duration::MAX, ..Options::default() }, [numbered(0)]);
    let records = read(dir.path());
    assert_eq!((&records[..2], records.len()), (&version_1_records()[..], 3));
}

#[test]
fn reading_creates_no_journal() {
    let dir = tempdir().unwrap();
    for missing in [dir.path(), &dir.path().join("typo")] {
        assert!(matches!(Reader::open(missing), Err(Error::Missing { .. })));
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn a_query_selects_by_arrival_and_can_skip_the_hashes() {
    let parent = tempdir().unwrap();
    let dir = parent.path().join("odd ?name#50% é");
    let start = SystemTime::now() - Duration::from_hours(1);
    let at = |second: usize| start + Duration::from_secs(second as u64);
    write(&dir, Options::default(), (0..1200).map(|n| Record { arrived_at: at(n), ..bulky(n) }));

    let reader = Reader::open(&dir).unwrap();
    let query = Query { period: Period { since: Some(at(176)), until: None }, ..Query::default() };
    let found: Vec<_> = reader.records(query).unwrap().map(Result::unwrap).collect();
    assert_eq!((found.len(), &*found[0].id), (1024, "176"));
    assert!(found.iter().all(|record| record.prefix_hashes.is_empty()));
}

#[test]
fn a_paused_reader_neither_holds_up_the_writer_nor_chases_it() {
    let dir = tempdir().unwrap();
    write(dir.path(), Options::default(), (0..1000).map(numbered));
    let journal = open(dir.path());
    let reader = Reader::open(dir.path()).unwrap();
    let mut records = reader.records(Query::default()).unwrap();
    assert!(records.next().is_some());

    journal.append(numbered(1000));
    wait_until(|| journal.stats().written == 1);
    let blocked: bool =
        sql(dir.path()).query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0)).unwrap();
    assert!(!blocked);
    assert_eq!(records.count(), 999);
}

/// Permissions do not stop root, so dangling links stand for files that cannot be created.
fn copy_where_nothing_can_be_created(from: &Path, to: &Path) {
    for name in ["journal.db", "journal.db-wal", "journal.db-shm"] {
        if name.ends_with("shm") || fs::copy(from.join(name), to.join(name)).is_err() {
            std::os::unix::fs::symlink("nowhere/at/all", to.join(name)).unwrap();
        }
    }
}

#[test]
fn read_only_copies_of_a_running_and_a_closed_journal_are_read_whole() {
    let [live, running, closed] = [(); 3].map(|()| tempdir().unwrap());
    let journal = open(live.path());
    journal.append(numbered(7));
    wait_until(|| journal.stats().written == 1);
    copy_where_nothing_can_be_created(live.path(), running.path());
    journal.close();
    copy_where_nothing_can_be_created(live.path(), closed.path());
    assert_eq!(numbers(running.path()), [7]);
    assert_eq!(numbers(closed.path()), [7]);
}

#[test]
fn a_spoilt_row_is_skipped_and_told_of() {
    for spoil in ["gaps = x'80'", "outcome = 'fine'", "e2e_us = -1", "attempts = 'two'"] {
        let dir = tempdir().unwrap();
        write(dir.path(), Options::default(), (0..3).map(numbered));
        let update = format!("UPDATE requests SET {spoil} WHERE seq = 2");
        sql(dir.path()).execute_batch(&update).unwrap();
        let reader = Reader::open(dir.path()).unwrap();
        let ids =
            reader.records(Query::default()).unwrap().map(|record| record.unwrap().id.to_string());
        assert_eq!(ids.collect::<Vec<_>>(), ["0", "2"], "{spoil}");
        assert_eq!(reader.losses(Period::default()).unwrap()[0].cause, Cause::Damaged);
    }
}

#[test]
fn the_spilled_records_of_a_period_are_read_without_the_others() {
    let (dir, start) = (tempdir().unwrap(), SystemTime::now());
    let at = |nth: usize| start - Duration::from_secs(2000 - nth as u64);
    let record = |nth: usize| Record {
        arrived_at: at(nth),
        spilled_from: nth.is_multiple_of(2).then(|| nth.to_string().into()),
        ..numbered(nth)
    };
    write(dir.path(), Options::default(), (0..2000).map(record));
    let (period, mut read) = (Period { since: Some(at(101)), until: Some(at(1901)) }, Vec::new());
    let take = |record: &Record| read.extend(record.spilled_from.clone());
    Reader::open(dir.path())
        .unwrap()
        .each_spilled(Query { period, ..Query::default() }, take)
        .unwrap();
    assert!(read.iter().map(|name| name.parse::<usize>().unwrap()).eq((102..=1900).step_by(2)));
}
