use std::time::{Duration, UNIX_EPOCH};

use tailwise_analysis::{Key, Report, Selection, Spill};
use tailwise_core::{EngineKind, Outcome, Record, Verdict};
use tailwise_store::journal::{Journal, Options, Period};
use tempfile::{TempDir, tempdir};

use crate::support::{closed_loop, ms, reported, request, success};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

/// 1,000 output tokens, which cost 0.01.
fn spilled(second: u64) -> Record {
    Record {
        tenant: Some("t".into()),
        model: Some("cloud".into()),
        spilled_from: Some("m".into()),
        backend: Some("paid".into()),
        engine: Some(EngineKind::Hosted),
        streamed: true,
        prompt_tokens: reported(4000),
        output_tokens: reported(1000),
        cost: Some(0.01),
        ..request(second, Outcome::Ok, Verdict::Met)
    }
}

/// Four a minute for an hour, which cost 2.4.
fn steady_hour(start: u64) -> impl Iterator<Item = Record> {
    (0..240).map(move |nth| spilled(start + 15 * nth))
}

/// Five days of a gateway whose `gpu` served 40 requests for `m`, at 404 tokens a second.
fn journal(costs: &str, spill: impl IntoIterator<Item = Record>) -> TempDir {
    let dir = tempdir().unwrap();
    let options = Options { max_age: Duration::MAX, ..Options::default() };
    let journal = Journal::open(dir.path(), options).unwrap();
    let own = |record| Record { model: Some("m".into()), tenant: Some("t".into()), ..record };
    let stayed = closed_loop("gpu", 4, 10, |_| (100, 9)).into_iter().map(own);
    spill.into_iter().chain(stayed).for_each(|record| journal.append(record));
    journal.close();
    let from = micros(0);
    sql(
        &dir,
        &format!("INSERT INTO backend_costs VALUES ({from}, {}, 1, '{costs}')", micros(5 * DAY)),
    );
    dir
}

fn micros(second: u64) -> u128 {
    success().arrived_at.duration_since(UNIX_EPOCH).unwrap().as_micros()
        + u128::from(second) * 1_000_000
}

fn sql(dir: &TempDir, statements: &str) {
    let database = rusqlite::Connection::open(dir.path().join("journal.db")).unwrap();
    database.execute_batch(statements).unwrap();
}

fn all_of(dir: &TempDir) -> Selection {
    Selection { data_dirs: vec![dir.path().into()], ..Selection::default() }
}

fn report(dir: &TempDir, filters: &[(Key, &str)]) -> Report {
    let filters = filters.iter().map(|(key, name)| (*key, vec![name.to_string()])).collect();
    Report::build(&Selection { filters, ..all_of(dir) }, &[]).unwrap()
}

#[track_caller]
fn only(report: &Report) -> &Spill {
    assert_eq!(report.spills().len(), 1);
    &report.spills()[0]
}

#[track_caller]
fn assert_near(value: Option<f64>, expected: f64) {
    assert!((value.unwrap() / expected - 1.0).abs() < 1e-6, "{value:?} for {expected}");
}

#[test]
fn a_backend_is_cheaper_only_in_the_hours_whose_spill_it_could_have_taken() {
    // The burst costs 6 in one second, of which a backend can take 404 x 10 tokens.
    let burst = (0..600).map(|_| spilled(DAY + 15 * HOUR));
    let late = Record { verdict: Verdict::Missed, ..spilled(3 * HOUR) };
    let mornings = [9 * HOUR, 10 * HOUR, DAY + 9 * HOUR].into_iter().flat_map(steady_hour);
    let dir = journal(r#"{"gpu":2}"#, mornings.chain(burst).chain([late]));
    let report = report(&dir, &[]);
    let (spill, extra) = (only(&report), &only(&report).extra_backend);
    assert_eq!((spill.requests, spill.slo_met, spill.slo_missed), (1321, 1320, 1));
    assert_eq!((spill.prompt_tokens, spill.output_tokens), (5_284_000, 1_321_000));
    assert_near(spill.share, 1321.0 / 1361.0);
    assert_near(spill.cost, 13.21);
    assert_near(extra.backend_output_tokens_per_s, 404.0);
    assert_eq!(extra.cheaper_hours, Some(3));
    assert_eq!(extra.cheaper_at, Some([("09:00".into(), 2), ("10:00".into(), 1)].into()));
    assert_near(extra.saving_in_cheaper_hours, 1.2);
    assert_near(extra.period_backend_cost, 240.0);
    assert_near(extra.period_avoided_cost, 7.2 + 0.0404 + 0.01);
    assert_eq!((extra.cheaper_for_period, extra.withheld), (Some(false), None));

    for page in [report.to_page(), report.to_spill_page()] {
        for text in [page.to_text().replace("\n ", ""), page.to_markdown(), page.to_html()] {
            for part in ["One more backend", "3 hours, most often at 09:00-11:00", "not have paid"]
            {
                assert!(text.contains(part), "{part} is not in {text}");
            }
        }
    }
}

#[test]
fn a_cheap_backend_pays_for_the_whole_period() {
    let dir = journal(r#"{"gpu":0.01}"#, steady_hour(0));
    assert_eq!(only(&report(&dir, &[])).extra_backend.cheaper_for_period, Some(true));
}

#[test]
fn a_comparison_that_the_data_cannot_support_says_what_would_settle_it() {
    let priced = r#"{"gpu":2}"#;
    let unpriced = Record { cost: None, ..spilled(1) };
    let long_prompt = Record { prompt_tokens: reported(50_000), ..spilled(1) };
    for (costs, more, damage, advice) in [
        (priced, unpriced, "", "a price"),
        (r#"{"other":2}"#, spilled(1), "", "a cost_per_hour"),
        (priced, long_prompt, "", "plan what-if"),
        (priced, spilled(1), "UPDATE backend_costs SET replicas = 2", "--data-dir"),
        (priced, spilled(1), "UPDATE requests SET verdict = 'missed'", "held the SLO"),
    ] {
        let dir = journal(costs, [spilled(0), more]);
        sql(&dir, damage);
        let report = report(&dir, &[]);
        let (spill, extra) = (only(&report), &only(&report).extra_backend);
        assert_eq!(spill.cost.is_none(), advice == "a price");
        assert_eq!((extra.cheaper_hours, extra.cheaper_for_period), (None, None));
        assert!(extra.withheld.unwrap().contains(advice), "{extra:?}");
        assert!(report.to_page().to_html().contains(advice));
    }
}

#[test]
fn filters_pick_the_spill_and_withhold_what_needs_the_rest() {
    let others = Record { tenant: Some("u".into()), ..spilled(1) };
    let direct = Record { spilled_from: None, ..spilled(2) };
    let dir = journal(r#"{"gpu":2}"#, [spilled(0), others, direct]);
    for (filter, requests, share, is_compared) in [
        ((Key::Model, "m"), 2, Some(2.0 / 42.0), true),
        ((Key::Model, "cloud"), 2, None, false),
        ((Key::Tenant, "t"), 1, Some(1.0 / 41.0), false),
        ((Key::Backend, "paid"), 2, None, false),
    ] {
        let report = report(&dir, &[filter]);
        let spill = only(&report);
        assert_eq!((spill.requests, spill.share), (requests, share), "{filter:?}");
        assert_eq!(spill.extra_backend.withheld.is_none(), is_compared, "{filter:?}");
    }
    assert_eq!(report(&dir, &[(Key::Backend, "gpu")]).spills(), []);
    let period = Period { since: Some(spilled(1).arrived_at), until: None };
    let later = Report::build(&Selection { period, ..all_of(&dir) }, &[]).unwrap();
    assert_eq!(only(&later).requests, 1);
}

#[test]
fn what_a_model_took_in_is_not_among_its_own_requests() {
    let from_other =
        Record { model: Some("m".into()), spilled_from: Some("x".into()), ..spilled(1) };
    let dir = journal("{}", [spilled(0), from_other]);
    let shares: Vec<_> = report(&dir, &[]).spills().iter().map(|spill| spill.share).collect();
    assert_eq!(shares, [Some(1.0 / 41.0), Some(1.0)]);
}

#[test]
fn deleted_spill_is_said_to_be_missing_even_where_rollups_count_its_requests() {
    let dir = journal(r#"{"gpu":2}"#, [0, 2 * DAY].into_iter().flat_map(steady_hour));
    let delete_until = |second| {
        let until = micros(second);
        sql(&dir, &format!(
            "DELETE FROM requests WHERE arrived_at_us <= {until};
             INSERT INTO losses (cause, from_us, until_us, requests) VALUES ('max_age', 0, {until}, 240)"
        ));
        let by_month = Report::build(&all_of(&dir), &[Key::Month]).unwrap();
        assert_eq!(by_month.total.requests, 520);
        assert!(by_month.findings.iter().any(|finding| finding.kind == "spill_incomplete"));
        by_month
    };
    let by_month = delete_until(DAY);
    let (spill, extra) = (only(&by_month), &only(&by_month).extra_backend);
    assert_eq!((spill.requests, spill.share), (240, None));
    assert_eq!(spill.since.as_deref(), Some("2026-01-02T00:00:00Z"));
    assert_eq!((extra.cheaper_hours, extra.cheaper_for_period), (Some(1), None));

    let of_the_rest = report(&dir, &[]);
    assert_eq!(only(&of_the_rest).share, Some(240.0 / 280.0));
    assert_near(only(&of_the_rest).extra_backend.period_hours, 96.0);
    assert_eq!(delete_until(3 * DAY).spills(), []);
}

#[test]
fn batch_work_is_in_tokens_and_costs_but_in_no_latency_of_records_or_rollups() {
    let hours = ms(7_200_000);
    let batch = Record {
        batch: true,
        spilled_from: None,
        verdict: Verdict::Unjudged,
        ttft: Some(hours),
        e2e: hours,
        ..spilled(0)
    };
    let dir = journal("{}", [batch]);
    let of_records = report(&dir, &[]);
    let until = micros(5 * DAY);
    sql(
        &dir,
        &format!(
        "DELETE FROM requests;
         INSERT INTO losses (cause, from_us, until_us, requests) VALUES ('max_age', 0, {until}, 41)"
    ),
    );
    let of_rollups = Report::build(&all_of(&dir), &[Key::Month]).unwrap();
    for Report { total, .. } in [of_records, of_rollups] {
        assert_eq!(
            (total.requests, total.output_tokens, total.priced_cost),
            (41, 5040, Some(0.01))
        );
        assert_near(total.ttft_ms.mean, 100.0);
        assert_near(total.e2e_ms.mean, 1000.0);
    }
}
