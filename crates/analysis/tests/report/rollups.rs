//! Reports of records that retention has deleted, against reports of the records themselves.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use serde_json::{Value, json};
use tailwise_analysis::{Key, Report, Selection, Traffic};
use tailwise_core::{EngineKind, Failover, Outcome, Record};
use tailwise_store::journal::{Journal, Options, Period, Reader};
use tempfile::{TempDir, tempdir};

use crate::support::{gaps, gpu, ms, reported, success};

const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);

fn midnight(days_ago: u32) -> SystemTime {
    let today = UNIX_EPOCH.elapsed().unwrap().as_secs() / DAY.as_secs();
    UNIX_EPOCH + DAY * (today as u32 - days_ago)
}

/// Requests of every kind, at even steps from `start` on.
fn mixed(count: u32, start: SystemTime, step: Duration) -> Vec<Record> {
    let mut rng = Rng::with_seed(7);
    let record = |nth: u32| {
        let mut name = |kind: &str| Some(format!("{kind}{}", rng.u8(..3)).into());
        let (tenant, key, user, backend) = (name("t"), name("k"), name("u"), name("b"));
        let failover = Failover { backend: "b0".into(), engine: EngineKind::Vllm, time: ms(1500) };
        let mut record = Record {
            arrived_at: start + step * nth,
            tenant,
            key,
            user,
            backend,
            model: Some("m".into()),
            engine: Some(EngineKind::Vllm),
            labels: gpu("A100"),
            translated: rng.bool(),
            streamed: rng.bool(),
            outcome: if rng.bool() { Outcome::Ok } else { *rng.choice(Outcome::ALL).unwrap() },
            failover: (rng.u8(..8) == 0).then_some(failover),
            dispatched_after: Some(ms(1500)),
            ttft: Some(ms(rng.u64(1500..2500))),
            tpot: Some(ms(rng.u64(5..110))),
            gaps: gaps([rng.u64(..90_000), rng.u64(..90_000)]),
            e2e: ms(rng.u64(2500..9000)),
            prompt_tokens: reported(rng.u32(1..5000)),
            output_tokens: reported(rng.u32(1..500)),
            cost: Some(rng.f64() / 100.0),
            gpu_time: Some(ms(rng.u64(..1000))),
            ..success()
        };
        record.verdict = record.slo.judge(&record);
        record
    };
    (0..count).map(record).collect()
}

/// A journal that had the records, and has deleted those over `max_age`.
fn journal_of(records: &[Record], max_age: Duration, max_bytes: u64) -> TempDir {
    let (dir, options) = (tempdir().unwrap(), Options { max_bytes, ..Options::default() });
    let journal = Journal::open(dir.path(), Options { max_age: Duration::MAX, ..options }).unwrap();
    records.iter().for_each(|record| journal.append(record.clone()));
    journal.close();
    let _journal = Journal::open(dir.path(), Options { max_age, ..options }).unwrap();
    let is_old = |record: Record| {
        record.arrived_at.elapsed().is_ok_and(|age| age.saturating_sub(HOUR) > max_age)
    };
    let (reader, give_up) = (Reader::open(dir.path()).unwrap(), Instant::now() + ms(60_000));
    while reader.records(Default::default()).unwrap().flatten().any(is_old) {
        assert!(Instant::now() < give_up);
        std::thread::sleep(ms(20));
    }
    dir
}

fn during(dir: &Path, since: Option<SystemTime>, until: Option<SystemTime>) -> Selection {
    Selection { data_dirs: vec![dir.into()], period: Period { since, until }, ..Default::default() }
}

/// Every figure is equal, except that a percentile may be 0.8% off, and a month has no latencies.
#[track_caller]
fn assert_alike(report: &Report, expected: &Report, has_latencies: bool) {
    let rows = |report: &Report| -> Vec<Value> {
        let summaries = report.summaries.iter().map(|summary| &summary.row);
        report.groups.iter().chain([&report.total]).chain(summaries).map(|row| json!(row)).collect()
    };
    assert_eq!(report.total.e2e_ms.p50.is_some(), has_latencies);
    assert_eq!(rows(report).len(), rows(expected).len());
    for (row, expected) in rows(report).iter().zip(rows(expected)) {
        for (field, value) in expected.as_object().unwrap() {
            let is_detail = field.ends_with("_ms") || field == "few_samples" || field == "labels";
            if is_detail && !has_latencies && row[field]["p50"].is_null() {
                continue;
            } else if field.ends_with("_ms") && field != "itl_ms" {
                assert_eq!(row[field]["mean"], value["mean"]);
                for rank in ["p50", "p95", "p99"] {
                    let [got, exact] =
                        [&row[field], value].map(|it| it[rank].as_f64().unwrap_or(0.0));
                    assert!((got - exact).abs() <= exact * 0.008, "{field} {rank}: {got} {exact}");
                }
            } else {
                assert_eq!(row[field], *value, "{field} of {expected}");
            }
        }
    }
}

fn kinds(report: &Report) -> Vec<&str> {
    report.findings.iter().map(|finding| finding.kind).collect()
}

#[test]
fn a_months_totals_equal_the_sum_of_its_records_after_they_are_deleted() {
    let records = mixed(600, midnight(100), 4 * HOUR - ms(9));
    let (whole, pruned) = (Duration::MAX, 50 * DAY);
    let [whole, pruned] = [whole, pruned].map(|max_age| journal_of(&records, max_age, 1 << 30));
    let only = |key, name: &str| vec![(key, vec![name.to_owned()])];
    for (by, filters, has_latencies) in [
        (&[Key::Tenant, Key::Month][..], vec![], true),
        (&[Key::Backend, Key::Translated, Key::Day], vec![], true),
        (&[Key::Month], only(Key::Backend, "b0"), true),
        (&[Key::Month, Key::KeyId, Key::User], only(Key::Tenant, "t1"), false),
    ] {
        let [expected, report] = [&whole, &pruned].map(|dir| {
            let selection =
                Selection { filters: filters.clone(), ..during(dir.path(), None, None) };
            Report::build(&selection, by).unwrap()
        });
        assert!(report.scope.from_rollups && !expected.scope.from_rollups);
        assert_eq!((&report.missing, &report.scope.slos), (&vec![], &expected.scope.slos));
        assert_alike(&report, &expected, has_latencies);
    }
    let all = during(pruned.path(), None, None);
    let billed = Report::build(&all, &[Key::Month]).unwrap().total.cost.unwrap();
    assert!((billed - records.iter().flat_map(|record| record.cost).sum::<f64>()).abs() < 1e-9);
    // No rollup has prompts' lengths.
    for report in [
        Report::build(&all, &[Key::Month, Key::PromptLength]),
        Report::build_from_records(&all, &[Key::Month]),
    ] {
        assert_eq!(kinds(&report.unwrap())[0], "incomplete");
    }
}

#[test]
fn findings_say_how_few_of_the_requests_they_rest_on() {
    let records = mixed(120, midnight(30), 6 * HOUR);
    let dir = journal_of(&records, 20 * DAY, 1 << 30);
    let all = during(dir.path(), None, None);
    let [report, left] = [Report::build, Report::build_from_records]
        .map(|build| build(&all, &[Key::Month]).unwrap());
    assert_eq!(report.total.requests, 120);
    assert_eq!(
        [report.scope.curves_of_newest, left.scope.curves_of_newest],
        [Some(left.total.requests), None]
    );
    let of_misses = report.findings.iter().find(|it| it.kind.starts_with("misses_")).unwrap();
    assert!(of_misses.evidence.ends_with(&format!("last {} requests.", left.total.requests)));
}

#[test]
fn a_backup_is_not_billed_on_top_of_the_rollups_that_have_its_requests() {
    let records = mixed(60, midnight(30), HOUR);
    let of_replica = mixed(60, midnight(30) + ms(1), HOUR);
    let [live, replica] = [&records, &of_replica].map(|it| journal_of(it, DAY, 1 << 30));
    let requests = |dirs: [&TempDir; 2]| {
        let data_dirs = dirs.map(|dir| dir.path().into()).into();
        let report = Report::build(&Selection { data_dirs, ..Default::default() }, &[Key::Month]);
        report.map(|report| report.total.requests).map_err(|error| error.to_string())
    };
    assert_eq!(requests([&live, &replica]), Ok(120));
    // One has only records, as an older release's does, and the other only rollups.
    let [older, pruned] = [Duration::MAX, DAY].map(|age| journal_of(&records[..40], age, 1 << 30));
    let database = rusqlite::Connection::open(older.path().join("journal.db")).unwrap();
    database.execute_batch("DELETE FROM rollups").unwrap();
    for dirs in [[&live, &older], [&older, &live], [&pruned, &live]] {
        assert!(requests(dirs).unwrap_err().contains("would count twice"));
    }
}

#[test]
fn a_period_that_cuts_a_rollup_says_so_unless_the_records_are_there() {
    let records = mixed(96, midnight(5), HOUR / 2);
    let [kept, deleted] = [Duration::MAX, DAY].map(|age| journal_of(&records, age, 1 << 30));
    let report = |dir: &TempDir, late: Duration, by| {
        let selection = during(dir.path(), Some(midnight(5) + late), None);
        Report::build(&selection, &[by, Key::Month]).unwrap()
    };
    for (dir, late, by, requests, is_cut) in [
        (&deleted, HOUR, Key::Tenant, 94, false),
        (&deleted, HOUR / 2, Key::Tenant, 94, true),
        (&kept, HOUR / 2, Key::Tenant, 95, false),
    ] {
        let report = report(dir, late, by);
        let said = ["incomplete", "period_cut"].map(|kind| kinds(&report).contains(&kind));
        assert_eq!((report.total.requests, said), (requests, [is_cut; 2]));
    }
    let text = report(&deleted, HOUR, Key::User).to_page().to_text().replace("\n ", "");
    assert!(text.contains("the first of a month"), "{text}");
}

#[test]
fn months_are_billed_after_their_hours_have_gone_for_size() {
    let records = mixed(1500, midnight(60), HOUR / 2);
    let dir = journal_of(&records, DAY, Options::MIN_BYTES);
    let report = |by: &[Key]| Report::build(&during(dir.path(), None, None), by).unwrap();
    let by = [Key::Tenant, Key::Month];
    assert_alike(&report(&by), &Report::from_records(&records, &by).unwrap(), false);
    assert!(report(&by).missing.is_empty());
    let by_day = report(&[Key::Day]);
    assert!((1..1500).contains(&by_day.total.requests) && kinds(&by_day)[0] == "incomplete");
}

#[test]
fn users_past_a_tenants_limit_are_summed_together_and_none_is_split() {
    let mut records = mixed(400, midnight(3), ms(1));
    for (nth, record) in records.iter_mut().enumerate() {
        let (tenant, user) = if nth < 390 { ("flood", nth % 130) } else { ("calm", nth) };
        (record.tenant, record.user) = (Some(tenant.into()), Some(user.to_string().into()));
    }
    let dir = journal_of(&records, DAY, Options::MIN_BYTES);
    let by = [Key::Tenant, Key::User, Key::Month];
    let report = Report::build(&during(dir.path(), None, None), &by).unwrap();
    let exact = Report::from_records(&records, &by).unwrap();
    let (others, named): (Vec<_>, Vec<_>) =
        report.groups.iter().partition(|row| row.key(Key::User) == Some("(other)"));
    assert_eq!((others.len(), named.len(), report.total.cost), (1, 32 + 10, exact.total.cost));
    for row in named {
        assert!(exact.groups.iter().any(|it| (&it.keys, it.cost) == (&row.keys, row.cost)));
    }
}

#[test]
fn the_overview_of_a_day_is_complete_without_its_records() {
    let now = SystemTime::now();
    let records = mixed(200, now - 22 * HOUR, HOUR / 10);
    let dir = journal_of(&records, HOUR, 1 << 30);
    let overview = json!(Traffic::build(dir.path(), now, DAY).unwrap());
    let steps = overview["timeline"].as_array().unwrap();
    let in_steps: u64 = steps.iter().map(|step| step["requests"].as_u64().unwrap()).sum();
    assert_eq!(
        json!([overview["total"]["requests"], in_steps, steps.len(), overview["missing"]]),
        json!([200, 200, 24, []])
    );
}

#[test]
fn the_overview_of_a_day_is_not_cut_to_the_newest_records() {
    let now = SystemTime::now();
    let records = mixed(200, now - 22 * HOUR, HOUR / 10);
    let dir = journal_of(&records[..100], Duration::MAX, 1 << 30);
    // Records are counted by their numbers, so a gap stands in for 50,000 that are slow to write.
    let database = rusqlite::Connection::open(dir.path().join("journal.db")).unwrap();
    let skip = "UPDATE requests SET seq = 50100 WHERE seq = 100; UPDATE rolled_up SET seq = 50100";
    database.execute_batch(skip).unwrap();
    let journal = Journal::open(dir.path(), Options::default()).unwrap();
    records[100..].iter().for_each(|record| journal.append(record.clone()));
    journal.close();

    let overview = json!(Traffic::build(dir.path(), now, DAY).unwrap());
    let steps = overview["timeline"].as_array().unwrap().iter();
    let in_steps: u64 = steps.map(|step| step["requests"].as_u64().unwrap()).sum();
    assert_eq!(
        json!([in_steps, overview["truncated"], overview["scope"]["from_rollups"]]),
        json!([200, false, true])
    );
    let expected = json!(Report::from_records(&records, &[Key::Backend]).unwrap().total);
    for field in ["requests", "slo_missed", "output_tokens", "cost"] {
        assert_eq!(overview["total"][field], expected[field]);
    }
}
