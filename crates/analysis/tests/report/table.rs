use tailwise_analysis::present::write_rows;
use tailwise_analysis::{Key, Report};
use tailwise_core::{Outcome, Record, Verdict};

use crate::support::{closed_loop, request, success, traffic};

fn table(records: impl IntoIterator<Item = Record>, by: &[Key]) -> String {
    Report::from_records(records, by).unwrap().to_page().to_text()
}

#[test]
fn the_manual_shows_what_is_printed() {
    let table = table(traffic(), &[Key::Backend]);
    let (tables, _) = table.split_once("\nLabels").unwrap();
    assert!(include_str!("../../../../docs/reference/reports.md").contains(tables), "\n{table}");
}

#[test]
fn every_format_says_what_the_report_is_of_before_any_figure() {
    let mut report = Report::from_records(traffic(), &[]).unwrap();
    report.scope.filters.insert("tenant".into(), vec!["a".into(), "b".into()]);
    let (page, mut csv) = (report.to_page(), Vec::new());
    for text in [page.to_text(), page.to_markdown(), page.to_html()] {
        let parts = [
            "2026-01-01 00:00:00 to 2026-01-01 00:00:10 UTC",
            "tenant a or b",
            "within 2 s",
            "40.00%",
        ];
        assert!(parts.map(|part| text.find(part).unwrap()).is_sorted(), "{text}");
    }
    let parts = ["SLO does not hold", "<h2>Backends", "<h2>Latency", "<dt>TTFT"];
    assert!(parts.map(|part| page.to_html().find(part).unwrap()).is_sorted());
    report.write_csv(&mut csv).unwrap();
    let csv = String::from_utf8(csv).unwrap();
    assert!(
        csv.starts_with("requests,") && csv.contains(":10Z,true,tenant a or b,99% of"),
        "{csv}"
    );
}

#[test]
fn names_cannot_steer_the_terminal() {
    let model = Some("a\x1b[2J\r\nb\u{202e}é".into());
    let table = table([Record { model, ..success() }], &[Key::Model]);
    assert!(table.contains(r"a\u{1b}[2J\r\nb\u{202e}é"), "{table}");
}

#[test]
fn names_stay_text_in_every_format() {
    let name = "=<script>alert(1)</script>|*[a](b)\",";
    let records = closed_loop(name, 1, 9, |_| (100, 10));
    let report = Report::from_records(records, &[Key::Backend]).unwrap();
    let (html, markdown) = (report.to_page().to_html(), report.to_page().to_markdown());
    assert!(html.contains("=&lt;script&gt;") && html.contains("<svg") && !html.contains("<script"));
    assert!(markdown.contains(r#"| =\<script\>alert(1)\</script\>\|\*\[a\](b)", |"#), "{markdown}");
    let mut csv = Vec::new();
    write_rows(&mut csv, report.groups.iter()).unwrap();
    let mut reader = csv::Reader::from_reader(&csv[..]);
    assert!(reader.headers().unwrap().iter().any(|column| column == "ttft_ms_p99"));
    assert_eq!(reader.records().next().unwrap().unwrap()[0], format!("'{name}"));
}

#[test]
fn a_p99_of_too_few_samples_is_marked() {
    for (count, is_marked) in [(99, true), (100, false)] {
        let table = table(closed_loop("a", 1, count, |_| (100, 10)), &[]);
        assert_eq!(table.contains("100*"), is_marked, "{table}");
    }
}

#[test]
fn a_near_miss_is_not_rounded_up_to_the_target() {
    let misses = std::iter::repeat_n(request(0, Outcome::Error, Verdict::Missed), 2);
    let table = table(std::iter::repeat_n(success(), 197).chain(misses), &[]);
    assert!(table.contains("98.99% FAILS p99") && !table.contains('~'), "{table}");
}

#[test]
fn an_empty_report_says_so() {
    assert_eq!(
        table([], &[Key::Backend]),
        "No recorded request is in this period and passes the filters.\n"
    );
}
