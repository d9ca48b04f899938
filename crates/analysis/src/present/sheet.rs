//! Rows as narrow tables, since one row of every figure would fit no terminal.

use super::{UNOBSERVED, figure, level, percent};
use crate::{Curve, Latency, Row};

pub struct Sheet {
    pub title: String,
    /// A heading may have a line break.
    pub headings: Vec<String>,
    /// How many columns, from the left, hold names and not figures.
    pub name_columns: usize,
    pub rows: Vec<Vec<String>>,
}

/// A heading, and how to fill the cells under it.
pub(super) type Column = (&'static str, fn(&Row) -> String);

pub(super) const REQUESTS: &[Column] = &[
    ("requests", |row| row.requests.to_string()),
    ("errors", |row| row.errors.to_string()),
    ("client\nerrors", |row| row.client_errors.to_string()),
    ("rejected", |row| row.rejected.to_string()),
    ("cancelled", |row| row.cancelled.to_string()),
    ("failed\nover", |row| row.failed_over.to_string()),
    ("unjudged", |row| row.slo_unjudged.to_string()),
    ("unstreamed\nattainment", |row| share(row.unstreamed_slo_met, row.unstreamed_slo_missed)),
    ("SLO\nattainment", attainment),
];

pub(super) const TOKENS: &[Column] = &[
    ("prompt\ntokens", |row| marked(row, row.prompt_tokens.to_string())),
    ("output\ntokens", |row| marked(row, row.output_tokens.to_string())),
    ("cached\ntokens", |row| or_unobserved(row.cached_tokens)),
    ("cache\nhits", |row| or_unobserved(row.cache_hit_rate.map(percent))),
    ("peak\nKV use", |row| or_unobserved(row.kv_usage_peak.map(percent))),
    ("preemptions", |row| or_unobserved(row.preemptions)),
];

pub(super) const THROUGHPUT: &[Column] = &[
    ("output\ntok/s", |row| marked(row, figure(row.output_tokens_per_s))),
    ("at mean\nconcurrency", |row| figure(row.mean_concurrency)),
    ("tok/s\nper user", |row| marked(row, figure(row.per_user_tokens_per_s))),
    ("mean tokens\nin/out", lengths),
    ("TTFT ms\np99", |row| p99(row, row.ttft_ms, "ttft_ms")),
    ("end-to-end\nms p99", |row| p99(row, row.e2e_ms, "e2e_ms")),
];

const LATENCIES: &[Column] = &[
    ("TTFT ms\np50/p95/p99", |row| percentiles(row, row.ttft_ms, "ttft_ms")),
    ("TPOT ms\np50/p95/p99", |row| percentiles(row, row.tpot_ms, "tpot_ms")),
    ("ITL ms\np50/p95/p99", |row| percentiles(row, row.itl_ms, "itl_ms")),
    ("end-to-end ms\np50/p95/p99", |row| percentiles(row, row.e2e_ms, "e2e_ms")),
];

const LEVEL: &[Column] = &[("concurrency", |row| level(row.concurrency()))];
const OF_POINT: &[Column] = &[REQUESTS[0], REQUESTS[1], REQUESTS[8]];

pub fn sheets<'a>(qualifier: &str, rows: impl Iterator<Item = &'a Row> + Clone) -> [Sheet; 4] {
    let parts = [
        ("Requests", REQUESTS),
        ("Tokens", TOKENS),
        ("Throughput", THROUGHPUT),
        ("Latency", LATENCIES),
    ];
    parts.map(|(title, columns)| sheet(format!("{title}{qualifier}"), columns, rows.clone()))
}

pub(super) fn of_curves(curves: &[Curve]) -> Vec<Sheet> {
    let points = curves.iter().flat_map(|curve| &curve.points);
    let parts = [
        ("Throughput", [&THROUGHPUT[..5], OF_POINT].concat()),
        ("Latency", [LEVEL, LATENCIES].concat()),
    ];
    let sheet = |(title, columns): (&str, Vec<_>)| {
        sheet(format!("{title} by concurrency"), &columns, points.clone())
    };
    parts.into_iter().map(sheet).filter(|sheet| !sheet.rows.is_empty()).collect()
}

pub(super) fn labels(curves: &[Curve]) -> Option<Sheet> {
    let row = |curve: &Curve| {
        let labels = curve.total.labels.as_ref().filter(|labels| !labels.is_empty())?;
        let pairs: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Some(vec![curve.backend.clone(), pairs.join(", ")])
    };
    let rows: Vec<_> = curves.iter().filter_map(row).collect();
    let headings = vec!["backend".into(), "labels".into()];
    (!rows.is_empty()).then(|| Sheet { title: "Labels".into(), headings, name_columns: 2, rows })
}

pub(super) fn sheet<'a>(
    title: String,
    columns: &[Column],
    rows: impl Iterator<Item = &'a Row> + Clone,
) -> Sheet {
    let keys = rows.clone().next().into_iter().flat_map(|first| &first.keys);
    let mut headings: Vec<String> = keys.map(|(key, _)| key.as_str().into()).collect();
    let name_columns = headings.len().max(1);
    headings.resize(name_columns, String::new());
    headings.extend(columns.iter().map(|(heading, _)| (*heading).into()));
    let cells = |row: &Row| {
        let names = row.keys.iter().map(|(_, name)| name.as_deref().unwrap_or("(none)").to_owned());
        let mut cells: Vec<_> = names.chain(row.keys.is_empty().then(|| "total".into())).collect();
        cells.resize(name_columns, String::new());
        cells.extend(columns.iter().map(|(_, fill)| fill(row)));
        cells
    };
    Sheet { title, headings, name_columns, rows: rows.map(cells).collect() }
}

pub(super) fn attainment(row: &Row) -> String {
    let Some(percentile) = row.slo_percentile else { return UNOBSERVED.into() };
    let verdict = match row.slo_held {
        Some(true) => " holds",
        Some(false) => " FAILS",
        None if row.is_slo_undecided() => ", undecided for",
        None => ", too few for",
    };
    format!("{}{verdict} p{percentile}", share(row.slo_met, row.slo_missed))
}

/// Rounded down, so that a near miss never reads as the target itself.
fn share(met: u64, missed: u64) -> String {
    let hundredths = (met * 10_000).checked_div(met + missed);
    or_unobserved(hundredths.map(|share| format!("{}.{:02}%", share / 100, share % 100)))
}

pub(super) fn or_unobserved(value: Option<impl ToString>) -> String {
    value.map_or(UNOBSERVED.into(), |value| value.to_string())
}

pub(super) fn marked(row: &Row, figure: String) -> String {
    if row.estimated_requests > 0 && figure != UNOBSERVED { format!("~{figure}") } else { figure }
}

fn lengths(row: &Row) -> String {
    let both = row.mean_prompt_tokens.zip(row.mean_output_tokens);
    or_unobserved(both.map(|(prompt, output)| format!("{prompt:.0}/{output:.0}")))
}

fn p99(row: &Row, latency: Latency, field: &str) -> String {
    figure(latency.p99) + few_samples(row, field)
}

pub(super) fn few_samples(row: &Row, field: &str) -> &'static str {
    if row.few_samples.contains(&field) { "*" } else { "" }
}

fn percentiles(row: &Row, latency: Latency, field: &str) -> String {
    match latency.p50 {
        Some(_) => [figure(latency.p50), figure(latency.p95), p99(row, latency, field)].join("/"),
        None => UNOBSERVED.into(),
    }
}
