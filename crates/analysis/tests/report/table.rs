use tailwise_analysis::{Key, Report};
use tailwise_core::{Outcome, Record, Verdict};

use crate::support::{request, success, traffic};

fn table(records: impl IntoIterator<Item = Record>, by: &[Key]) -> String {
    Report::from_records(records, by).unwrap().to_table()
}

#[test]
fn the_manual_shows_what_is_printed() {
    let table = table(traffic(), &[Key::Backend]);
    assert!(include_str!("../../../../docs/reports.md").contains(&table), "\n{table}");
}

#[test]
fn names_cannot_steer_the_terminal() {
    let model = Some("a\x1b[2J\r\nb\u{202e}é".into());
    let table = table([Record { model, ..success() }], &[Key::Model]);
    assert!(table.contains(r"a\u{1b}[2J\r\nb\u{202e}é"), "{table}");
}

#[test]
fn a_near_miss_is_not_rounded_up_to_the_target() {
    let misses = std::iter::repeat_n(request(0, Outcome::Error, Verdict::Missed), 2);
    let table = table(std::iter::repeat_n(success(), 197).chain(misses), &[]);
    assert!(table.contains("98.99% FAILS p99") && !table.contains('~'), "{table}");
}

#[test]
fn an_empty_report_says_so() {
    assert_eq!(table([], &[Key::Backend]), "No requests were recorded in this period.\n");
}
