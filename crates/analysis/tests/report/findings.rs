use std::time::Duration;

use tailwise_analysis::Report;
use tailwise_core::{Outcome, Record, Verdict};

use crate::support::{closed_loop, ms, reported};

fn sweep(backend: &str, speed: impl Fn(u64) -> (u64, u64) + Copy) -> Vec<Record> {
    [1, 2, 4, 8, 16, 32]
        .into_iter()
        .flat_map(|level| closed_loop(backend, level, 5, speed))
        .collect()
}

fn texts(records: &[Record]) -> Vec<String> {
    Report::from_records(records, &[])
        .unwrap()
        .findings
        .into_iter()
        .map(|finding| finding.text)
        .collect()
}

#[track_caller]
fn assert_finds(records: &[Record], start: &str) {
    let texts = texts(records);
    assert!(texts.iter().any(|text| text.starts_with(start)), "{texts:#?}");
}

#[test]
fn a_backend_that_scales_and_holds_has_nothing_said_against_it() {
    assert_eq!(texts(&sweep("big", |level| (50, 10 + level / 8))), ["The SLO holds."]);
}

#[test]
fn plateaus_slo_limits_and_crossings_are_found() {
    let desk = sweep("desk", |level| (500 * (level - 1) + 10, 5));
    assert_finds(&desk, "desk serves one request at a time");
    assert_finds(&desk, "desk holds the SLO up to concurrency 4.");
    let shared = sweep("shared", |level| (10, 10 * level.max(8) / 8));
    assert_finds(&shared, "shared plateaus at concurrency 8: more requests only slow each other");

    let report = Report::from_records([desk, shared].concat(), &[]).unwrap();
    let [crossing] = &report.crossings[..] else { panic!("{:?}", report.crossings) };
    assert!(crossing.faster_below == "desk" && (1.8..2.2).contains(&crossing.concurrency));
    assert_eq!((report.curves[0].slo_held_to, report.curves[1].plateau_at), (Some(4.0), Some(8.0)));
}

#[test]
fn unlike_work_at_two_levels_makes_no_plateau_and_no_crossing() {
    let with = |change: &dyn Fn(&mut Record), mut records: Vec<Record>| {
        records.iter_mut().for_each(change);
        records
    };
    let of = |model: &str, records| with(&|record| record.model = Some(model.into()), records);
    let slow = || closed_loop("b", 8, 10, |_| (10, 80));
    let plateau = |at_eight: Vec<Record>| {
        let records = [of("small", closed_loop("b", 1, 80, |_| (10, 10))), at_eight].concat();
        Report::from_records(records, &[]).unwrap().curves[0].plateau_at
    };
    assert_eq!(plateau(of("small", slow())), Some(1.0));
    assert_eq!(plateau(of("large", slow())), None);
    let long = |record: &mut Record| record.prompt_tokens = reported(30_000);
    assert_eq!(plateau(of("small", with(&long, slow()))), None);
    let mixed = [of("small", closed_loop("b", 1, 80, |_| (10, 10))), of("large", slow())];
    assert_finds(&mixed.concat(), "b served several models");

    let desk = of("small", sweep("desk", |level| (500 * (level - 1) + 10, 5)));
    let shared = of("large", sweep("shared", |level| (10, 10 * level.max(8) / 8)));
    assert_eq!(Report::from_records([desk, shared].concat(), &[]).unwrap().crossings, []);
}

#[test]
fn a_backend_that_hung_has_no_plateau() {
    let plateau = |hung: Vec<Record>| {
        let records = [closed_loop("b", 1, 80, |_| (10, 10)), hung].concat();
        Report::from_records(records, &[]).unwrap().curves[0].plateau_at
    };
    assert_eq!(plateau(closed_loop("b", 16, 1, |_| (60_000, 10))), None, "it came back");
    for outcome in [Outcome::Error, Outcome::Cancelled] {
        let mut hung = closed_loop("b", 16, 12, |_| (60_000, 10));
        for record in &mut hung[64..] {
            (record.outcome, record.output_tokens) = (outcome, None);
        }
        assert_eq!(plateau(hung), None, "{outcome}");
    }
}

#[test]
fn a_backend_that_the_gateway_feeds_one_by_one_is_told_from_a_quiet_one() {
    let mut records = closed_loop("desk", 1, 40, |_| (100, 5));
    assert_eq!(texts(&records), ["The requests so far meet the SLO."]);
    for record in &mut records {
        record.arrived_at -= ms(900);
        (record.dispatched_after, record.ttft, record.e2e) =
            (Some(ms(900)), Some(ms(1000)), ms(1500));
    }
    assert_finds(&records, "desk serves one request at a time.");
}

#[test]
fn a_wait_at_the_gateway_does_not_make_a_backend_too_slow_for_one_request() {
    let missing = |ttft: u64, queued: u64| {
        let mut records = closed_loop("b", 1, 40, |_| (ttft, 5));
        for record in &mut records {
            record.arrived_at -= ms(queued);
            (record.dispatched_after, record.queued) = (Some(ms(queued)), ms(queued));
            (record.ttft, record.e2e) = (Some(ms(ttft + queued)), record.e2e + ms(queued));
            record.verdict = Verdict::Missed;
        }
        texts(&records).contains(&"b misses the SLO even at concurrency 1.".to_owned())
    };
    assert!(missing(5000, 0) && !missing(100, 5000));
}

#[test]
fn a_change_of_speed_is_found_only_at_like_concurrency() {
    let last_week = |clients, tpot| {
        let mut records = closed_loop("b", clients, 40, |_| (100, tpot));
        records
            .iter_mut()
            .for_each(|record| record.arrived_at -= Duration::from_secs((clients + 2) * 86_400));
        records
    };
    let today = closed_loop("b", 4, 40, |_| (100, 20));
    assert_finds(
        &[last_week(4, 10), today.clone()].concat(),
        "b runs at half its speed of the week before.",
    );
    assert_eq!(texts(&[last_week(1, 10), today].concat()), ["The SLO holds."]);
}

#[test]
fn misses_are_put_down_to_where_their_time_went() {
    let mut records = closed_loop("a", 1, 10, |_| (3000, 5));
    for record in &mut records[..6] {
        record.tenant = Some("x".into());
        (record.tenant_queued, record.dispatched_after) = (ms(2900), Some(ms(2900)));
    }
    assert!(records.iter().all(|record| record.verdict == Verdict::Missed));
    assert_finds(&records, "60% of misses waited in tenant x's own queue.");
    assert_finds(&records, "40% of misses had a late first token on a.");
}

#[test]
fn a_wait_behind_a_tenants_cap_is_not_held_against_the_backend() {
    for (own_ttft, is_blamed) in [(100, false), (2100, true)] {
        let mut records = closed_loop("a", 1, 20, |_| (3000 + own_ttft, 5));
        for record in &mut records {
            (record.tenant_queued, record.dispatched_after) = (ms(3000), Some(ms(3000)));
        }
        let report = Report::from_records(&records, &[]).unwrap();
        assert_eq!(report.total.slo_missed, 20);
        assert_eq!(report.curves[0].total.ttft_ms.p50, Some(own_ttft as f64));
        assert_eq!(report.curves[0].first_outside_slo().is_some(), is_blamed);
    }
}
