use std::time::{Duration, UNIX_EPOCH};

use tailwise_analysis::{Key, Report, Selection};
use tailwise_core::{Outcome, Record, Verdict};
use tailwise_store::journal::{Journal, Options};
use tempfile::{TempDir, tempdir};

use crate::support::{closed_loop, ms, reported, request, success};

fn used(tenant: &str, cost: Option<f64>) -> Record {
    Record { tenant: Some(tenant.into()), prompt_tokens: reported(10), cost, ..success() }
}

#[test]
fn a_partly_priced_row_has_no_cost() {
    let refused = Record { outcome: Outcome::Rejected, ..used("a", None) };
    let records = [
        used("a", Some(0.1)),
        used("a", Some(0.2)),
        refused,
        used("b", Some(2.0)),
        used("b", None),
        used("c", None),
    ];
    let report = Report::from_records(records, &[Key::Tenant]).unwrap();
    let rows = report.groups.iter().chain([&report.total]);
    let costs: Vec<_> =
        rows.map(|row| (row.cost, row.priced_cost, row.unpriced_requests)).collect();
    assert_eq!(
        costs,
        [(Some(0.3), Some(0.3), 0), (None, Some(2.0), 1), (None, None, 1), (None, Some(2.3), 2)]
    );
    assert!(report.to_page().to_html().contains("2.00 + 1 unpriced"));
}

#[test]
fn gpu_time_is_shared_within_each_month_whose_requests_all_have_it() {
    let on = |day: u64, tenant: &str, time: Option<u64>| Record {
        tenant: Some(tenant.into()),
        backend: Some("gpu".into()),
        gpu_time: time.map(ms),
        ..request(day * 86_400, Outcome::Ok, Verdict::Met)
    };
    let records = [
        on(0, "a", Some(1000)),
        on(30, "b", Some(3000)),
        on(31, "a", Some(5)),
        on(59, "a", Some(5)),
        on(59, "b", None),
    ];
    let report = Report::from_records(records, &[Key::Month, Key::Tenant]).unwrap();
    let shares: Vec<_> =
        report.groups.iter().map(|row| (row.key(Key::Month).unwrap(), row.gpu_share)).collect();
    assert_eq!(
        shares,
        [
            ("2026-01", Some(0.25)),
            ("2026-01", Some(0.75)),
            ("2026-02", Some(1.0)),
            ("2026-03", None),
            ("2026-03", None)
        ]
    );
}

/// A gateway's journal of 1,000 hours, with `gpu` at 2 an hour and `idle` at 1. Its streams take a
/// second for 101 tokens, and start late from 8 at once.
fn journal(levels: &[u64], replicas: u32) -> TempDir {
    let dir = tempdir().unwrap();
    let options = Options { max_age: Duration::MAX, ..Options::default() };
    let journal = Journal::open(dir.path(), options).unwrap();
    let speed = |clients| if clients < 8 { (100, 9) } else { (2100, 9) };
    for record in levels.iter().flat_map(|level| closed_loop("gpu", *level, 10, speed)) {
        journal.append(Record { cost_per_hour: Some(2.0), ..record });
    }
    journal.close();
    let from = success().arrived_at.duration_since(UNIX_EPOCH).unwrap().as_micros() as i64;
    let insert =
        r#"INSERT INTO backend_costs VALUES (?1, ?1 + 3600000000000, ?2, '{"gpu":2,"idle":1}')"#;
    let database = rusqlite::Connection::open(dir.path().join("journal.db")).unwrap();
    database.execute(insert, (from, replicas)).unwrap();
    dir
}

fn report(dirs: &[&TempDir], filters: Vec<(Key, Vec<String>)>) -> Report {
    let data_dirs = dirs.iter().map(|dir| dir.path().into()).collect();
    Report::build(&Selection { data_dirs, filters, ..Selection::default() }, &[]).unwrap()
}

#[test]
fn tokens_cost_the_idle_hours_too_and_less_at_a_capacity_that_was_seen() {
    for (levels, is_seen) in [(&[1, 2, 4, 8][..], true), (&[1, 2, 4], false), (&[1, 8], false)] {
        let report = report(&[&journal(levels, 1)], vec![]);
        let [gpu, idle] = [0, 1].map(|at| report.summaries[at].token_cost.clone().unwrap());
        let is_open_ended = report.to_page().to_text().contains("or more at once");
        assert_eq!(is_open_ended, !levels.contains(&8));
        let millions = levels.iter().sum::<u64>() as f64 * 10.0 / 1e6;
        let is_near =
            |cost: Option<f64>, expected: f64| (cost.unwrap() / expected - 1.0).abs() < 1e-6;
        assert!(is_near(gpu.per_million_tokens, 2000.0 / (601.0 * millions)), "{gpu:?}");
        assert_eq!((idle.hours, idle.cost, idle.per_million_tokens), (1000.0, 1000.0, None));
        let fleet = report.token_cost.unwrap();
        assert!(is_near(fleet.per_million_output_tokens, 3000.0 / (101.0 * millions)));
        assert_eq!(fleet.per_million_output_tokens_at_capacity, None);
        let at_capacity = gpu.per_million_output_tokens_at_capacity;
        assert_eq!(at_capacity.is_some(), is_seen, "{levels:?}");
        assert!(!is_seen || is_near(at_capacity, 2e6 / (404.0 * 3600.0)), "{gpu:?}");
    }
}

#[test]
fn replicas_hours_count_once_and_a_part_of_the_tokens_gives_no_cost() {
    let (one, other) = (journal(&[1], 2), journal(&[2], 2));
    let both = report(&[&one, &other], vec![]).token_cost.unwrap();
    assert_eq!((both.cost, both.withheld), (3000.0, None));
    let alone = report(&[&one], vec![]);
    assert!(alone.to_page().to_text().contains("other replicas"));
    assert_eq!(alone.gaps().map(|gap| gap.kind).collect::<Vec<_>>(), ["replica_left_out"]);
    assert_eq!(report(&[&one, &other], vec![]).gaps().count(), 0);
    let mut csv = Vec::new();
    alone.write_csv(&mut csv).unwrap();
    assert!(String::from_utf8(csv).unwrap().contains("Z,false,none,"));
    assert_eq!(alone.token_cost.unwrap().per_million_tokens, None);
}
