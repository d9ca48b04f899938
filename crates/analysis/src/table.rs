//! The report as three narrow tables, since one row of every figure would fit no terminal.

use std::collections::BTreeSet;

use comfy_table::{CellAlignment, Table, presets};

use crate::{Key, Latency, Report, Row};

const UNOBSERVED: &str = "-";

/// A heading, and how to fill the cells under it.
type Column = (&'static str, fn(&Row) -> String);

const REQUESTS: &[Column] = &[
    ("\nrequests", |row| row.requests.to_string()),
    ("\nerrors", |row| row.errors.to_string()),
    ("client\nerrors", |row| row.client_errors.to_string()),
    ("\nrejected", |row| row.rejected.to_string()),
    ("\ncancelled", |row| row.cancelled.to_string()),
    ("\nunjudged", |row| row.slo_unjudged.to_string()),
    ("SLO\nattainment", attainment),
];

const THROUGHPUT: &[Column] = &[
    ("prompt\ntokens", |row| marked(row, row.prompt_tokens.to_string())),
    ("cached\ntokens", |row| row.cached_tokens.map_or(UNOBSERVED.into(), |n| n.to_string())),
    ("output\ntokens", |row| marked(row, row.output_tokens.to_string())),
    ("output\ntok/s", |row| marked(row, figure(row.output_tokens_per_s))),
    ("at mean\nconcurrency", |row| figure(row.mean_concurrency)),
    ("tok/s\nper user", |row| marked(row, figure(row.per_user_tokens_per_s))),
];

const LATENCIES: &[Column] = &[
    ("TTFT ms\np50/p95/p99", |row| percentiles(row.ttft_ms)),
    ("TPOT ms\np50/p95/p99", |row| percentiles(row.tpot_ms)),
    ("ITL ms\np50/p95/p99", |row| percentiles(row.itl_ms)),
    ("end-to-end ms\np50/p95/p99", |row| percentiles(row.e2e_ms)),
];

pub fn render(report: &Report) -> String {
    let Row { requests, estimated_requests, .. } = report.total;
    if requests == 0 {
        return "No requests were recorded in this period.\n".into();
    }
    let mut text = [REQUESTS, THROUGHPUT, LATENCIES].map(|part| table(report, part)).join("\n");
    text += &labels(report);
    if estimated_requests > 0 {
        text += &format!(
            "\n~ Includes estimates: the engine gave no token count for {estimated_requests} of \
             {requests} requests.\n"
        );
    }
    text
}

/// A line for each backend, which may have many rows.
fn labels(report: &Report) -> String {
    let line = |row: &Row| {
        let labels = row.labels.as_ref().filter(|labels| !labels.is_empty())?;
        let pairs: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Some(printable(Some(&format!("{}: {}", row.key(Key::Backend)?, pairs.join(", ")))) + "\n")
    };
    let lines: BTreeSet<String> = report.groups.iter().filter_map(line).collect();
    if lines.is_empty() { String::new() } else { format!("\nlabels\n{}", String::from_iter(lines)) }
}

fn table(report: &Report, columns: &[Column]) -> String {
    let mut key_headings: Vec<_> = report.groups.first().map_or(Vec::new(), |group| {
        group.keys.iter().map(|(key, _)| format!("\n{}", key.as_str())).collect()
    });
    let key_columns = key_headings.len().max(1);
    key_headings.resize(key_columns, String::new());

    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(key_headings.into_iter().chain(columns.iter().map(|column| column.0.into())));
    for row in report.groups.iter().chain([&report.total]) {
        let mut cells: Vec<_> =
            row.keys.iter().map(|(_, name)| printable(name.as_deref())).collect();
        if cells.is_empty() {
            cells.push("total".into());
            cells.resize(key_columns, String::new());
        }
        cells.extend(columns.iter().map(|(_, fill)| fill(row)));
        table.add_row(cells);
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
        if index >= key_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}

/// Backends choose model names, and must not be able to steer the operator's terminal with them.
fn printable(name: Option<&str>) -> String {
    let mut text = String::new();
    for c in name.unwrap_or("(none)").chars() {
        let reorders_text = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    text
}

fn attainment(row: &Row) -> String {
    let (Some(held), Some(percentile)) = (row.slo_held, row.slo_percentile) else {
        return UNOBSERVED.into();
    };
    // Rounded down, so that a near miss never reads as the target itself.
    let hundredths = row.slo_met * 10_000 / (row.slo_met + row.slo_missed).max(1);
    let verdict = if held { "holds" } else { "FAILS" };
    format!("{}.{:02}% {verdict} p{percentile}", hundredths / 100, hundredths % 100)
}

fn marked(row: &Row, figure: String) -> String {
    if row.estimated_requests > 0 && figure != UNOBSERVED { format!("~{figure}") } else { figure }
}

fn percentiles(latency: Latency) -> String {
    match latency.p50 {
        Some(_) => [latency.p50, latency.p95, latency.p99].map(figure).join("/"),
        None => UNOBSERVED.into(),
    }
}

fn figure(value: Option<f64>) -> String {
    match value {
        None => UNOBSERVED.into(),
        Some(value @ ..1.0) => format!("{value:.2}"),
        Some(value @ ..100.0) => format!("{value:.1}"),
        Some(value) => format!("{value:.0}"),
    }
}
