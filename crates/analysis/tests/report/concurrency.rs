use serde_json::json;
use tailwise_analysis::{Key, Report, Selection};
use tailwise_core::{Outcome, Record, Verdict};
use tailwise_store::journal::{Journal, Options};

use crate::support::{closed_loop, ms, reported, request, success};

fn near(value: Option<f64>, expected: f64) -> bool {
    (value.unwrap() / expected - 1.0).abs() < 1e-6
}

#[test]
fn tokens_count_at_the_level_that_they_were_produced_under() {
    let running = |second, seconds: u64, tokens| Record {
        dispatched_after: Some(ms(0)),
        e2e: ms(seconds * 1000),
        output_tokens: reported(tokens),
        ..request(second, Outcome::Ok, Verdict::Met)
    };
    // Ten a second for 10 s; and beside it from 6 s to 8 s, thirty a second. Then a long silence.
    let shed = request(3, Outcome::Rejected, Verdict::Missed);
    let records = [running(0, 10, 100), running(6, 2, 60), running(5000, 2, 40), shed];
    let report = Report::from_records(&records, &[Key::Concurrency]).unwrap();
    let [one, two, none] = &report.groups[..] else { panic!("{:?}", report.groups) };
    assert!(near(one.output_tokens_per_s, 120.0 / 10.0) && near(two.output_tokens_per_s, 40.0));
    assert!(near(two.per_user_tokens_per_s, 20.0) && near(two.mean_concurrency, 2.0));
    let summary = [one, two, none].map(|row| json!([json!(row)["concurrency"], row.requests]));
    assert_eq!(summary, [json!([1, 2]), json!([2, 1]), json!([null, 1])]);
    assert_eq!(report.total, Report::from_records(&records, &[]).unwrap().total);
}

#[test]
fn the_level_is_that_of_the_rows_other_keys() {
    let both =
        [closed_loop("a", 4, 5, |_| (100, 9)), closed_loop("b", 4, 5, |_| (100, 9))].concat();
    let levels = |by: &[Key]| json!(Report::from_records(&both, by).unwrap().groups);
    assert_eq!(levels(&[Key::Concurrency])[0]["concurrency"], 8);
    let of_each = levels(&[Key::Concurrency, Key::Backend]);
    assert_eq!(json!([of_each[1]["concurrency"], of_each[1]["backend"]]), json!([4, "b"]));
    assert!(near(of_each[1]["output_tokens_per_s"].as_f64(), 404.0));
}

#[test]
fn any_traffic_keeps_every_request_and_no_rate_passes_the_fastest_stream() {
    let mut rng = fastrand::Rng::with_seed(5);
    let stream = |_| {
        let (ttft, flowing) = (rng.u64(1..900), rng.u64(1..9000));
        Record {
            arrived_at: success().arrived_at + ms(rng.u64(..300_000)),
            backend: Some("a".into()),
            dispatched_after: rng.bool().then(|| ms(rng.u64(..ttft))),
            ttft: Some(ms(ttft)),
            tpot: Some(ms(1)),
            e2e: ms(ttft + flowing),
            output_tokens: reported(flowing as u32),
            ..success()
        }
    };
    let report = Report::from_records((0..3000).map(stream), &[Key::Concurrency]).unwrap();
    assert_eq!(report.groups.iter().map(|row| row.requests).sum::<u64>(), 3000);
    let rows = report.groups.iter().chain(&report.curves[0].points);
    assert!(
        rows.filter_map(|row| row.per_user_tokens_per_s)
            .all(|speed| speed > 0.0 && speed <= 1000.001)
    );
}

#[test]
fn a_clock_that_is_set_back_piles_no_requests_up() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options { max_age: std::time::Duration::MAX, ..Options::default() };
    let journal = Journal::open(folder.path(), options).unwrap();
    for clients in [2, 1] {
        closed_loop("a", clients, 600, |_| (100, 10))
            .into_iter()
            .for_each(|record| journal.append(record));
    }
    journal.close();
    let selection = Selection { data_dirs: vec![folder.path().into()], ..Selection::default() };
    let points = &Report::build(&selection, &[]).unwrap().curves[0].points;
    assert!(points.iter().all(|point| point.concurrency() < 3.5), "{points:?}");
}

#[test]
fn a_large_journal_reads_as_its_records_do_and_its_curve_stays_within_a_percent() {
    let folder = tempfile::tempdir().unwrap();
    let mut records = closed_loop("a", 2, 18_000, |_| (100, 10));
    for (nth, record) in (0..).zip(&mut records) {
        record.ttft = Some(ms(1 + nth % 997));
    }
    let options = Options { max_age: std::time::Duration::MAX, ..Options::default() };
    let journal = Journal::open(folder.path(), options).unwrap();
    records.iter().for_each(|record| journal.append(record.clone()));
    journal.close();
    let selection = Selection { data_dirs: vec![folder.path().into()], ..Selection::default() };
    let report = Report::build(&selection, &[]).unwrap();
    assert_eq!(report.total, Report::from_records(&records, &[]).unwrap().total);
    let (exact, pooled) = (report.total.ttft_ms, report.curves[0].total.ttft_ms);
    assert!(
        (pooled.p95.unwrap() / exact.p95.unwrap() - 1.0).abs() < 0.01 && pooled.mean == exact.mean
    );
    assert!(near(report.curves[0].points[0].mean_concurrency, 2.0));
}
