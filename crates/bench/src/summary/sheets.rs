//! The tables that a benchmark has and a report does not.

use serde::Serialize;
use tailwise_analysis::Row;
use tailwise_analysis::present::{Sheet, figure};

use crate::contract::{Contract, TERMS, pairs};
use crate::interval::Interval;
use crate::measured::{Measured, Point};

/// Enough of a digest to tell it from another.
const REVISION_CHARS: usize = 16;

pub(super) fn contracts(targets: &[Measured]) -> Sheet {
    let line = |field: &str, value: &dyn Fn(&Contract) -> Option<String>| {
        let most = if field == "revision" { REVISION_CHARS } else { usize::MAX };
        let cell = |target: &Measured| {
            value(&target.contract).unwrap_or("unknown".into()).chars().take(most).collect()
        };
        [field.to_owned()].into_iter().chain(targets.iter().map(cell)).collect::<Vec<_>>()
    };
    let mut rows = vec![line("model", &|contract| Some(contract.model.clone()))];
    rows.extend(TERMS.iter().map(|term| line(term.name, &|contract| term.of(contract))));
    rows.push(line("tokenizer", &|contract| contract.tokenizer.clone()));
    rows.push(line("hardware", &|contract| pairs(&contract.hardware())));
    let headings = line("", &|contract| Some(contract.name.clone()));
    Sheet { title: "Measured on".into(), name_columns: headings.len(), headings, rows }
}

pub(super) fn request_rates<'a>(points: impl Iterator<Item = &'a Point>) -> Sheet {
    let headings = ["requests\na second", "95%\ninterval", "goodput,\nreq/s", "95%\ninterval"];
    by_load("Request rates", &headings, points, |point| {
        vec![
            figure(point.requests_per_s),
            ends(point.intervals.requests_per_s),
            figure(point.goodput_per_s),
            ends(point.intervals.goodput_per_s),
        ]
    })
}

pub(super) fn spread<'a>(points: impl Iterator<Item = &'a Point>) -> Option<Sheet> {
    let repeated = points.filter(|point| point.complete && point.repeats.len() > 1);
    let headings = [
        "repeats",
        "output\ntok/s",
        "tok/s\nper user",
        "TTFT ms\np50",
        "TTFT ms\np99",
        "TPOT ms\np50",
    ];
    let sheet = by_load("Spread over repeats, as 95% intervals", &headings, repeated, |point| {
        let intervals = &point.intervals;
        vec![
            point.repeats.len().to_string(),
            ends(intervals.output_tokens_per_s),
            ends(intervals.per_user_tokens_per_s),
            ends(intervals.ttft_p50_ms),
            ends(intervals.ttft_p99_ms),
            ends(intervals.tpot_p50_ms),
        ]
    });
    (!sheet.rows.is_empty()).then_some(sheet)
}

fn by_load<'a>(
    title: &str,
    headings: &[&str],
    points: impl Iterator<Item = &'a Point>,
    cells: impl Fn(&Point) -> Vec<String>,
) -> Sheet {
    let row = |point: &Point| {
        let names = point.figures.keys.iter().filter_map(|(_, name)| name.clone());
        names.chain(cells(point)).collect()
    };
    let headings = ["backend", "load"].iter().chain(headings).map(|text| (*text).into()).collect();
    Sheet { title: title.into(), headings, name_columns: 2, rows: points.map(row).collect() }
}

fn ends(interval: Option<Interval>) -> String {
    interval.map_or("-".into(), |interval| interval.ends())
}

/// A report's columns come first, where scripts expect them.
#[derive(Serialize)]
pub(super) struct CsvRow<'a> {
    #[serde(flatten)]
    figures: &'a Row,
    requests_per_s: Option<f64>,
    goodput_per_s: Option<f64>,
    output_tokens_per_s_low: Option<f64>,
    output_tokens_per_s_high: Option<f64>,
    model: &'a str,
    engine: Option<&'a str>,
    engine_version: Option<&'a str>,
    quantization: Option<&'a str>,
    started_at: &'a str,
}

pub(super) fn csv_rows(target: &Measured) -> impl Iterator<Item = CsvRow<'_>> {
    let contract = &target.contract;
    target.points.iter().map(|point| CsvRow {
        figures: &point.figures,
        requests_per_s: point.requests_per_s,
        goodput_per_s: point.goodput_per_s,
        output_tokens_per_s_low: point.intervals.output_tokens_per_s.map(|it| it.low),
        output_tokens_per_s_high: point.intervals.output_tokens_per_s.map(|it| it.high),
        model: &contract.model,
        engine: contract.engine.as_deref(),
        engine_version: contract.engine_version.as_deref(),
        quantization: contract.quantization.as_deref(),
        started_at: &target.method.date,
    })
}
