//! Rows as CSV, with a column for each field of their JSON.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use crate::Report;

impl Report {
    /// A line above the header would break readers, so what the report is of ends each row.
    pub fn write_csv(&self, out: impl Write) -> io::Result<()> {
        let total = self.groups.is_empty().then_some(&self.total);
        write(out, self.groups.iter().chain(total), &self.scope_cells(true))
    }

    /// One row for each model that spilled.
    pub fn write_spill_csv(&self, out: impl Write) -> io::Result<()> {
        let is_whole = self.spills().iter().all(|spill| spill.since.is_none());
        write(out, self.spills().iter(), &self.scope_cells(is_whole))
    }

    fn scope_cells(&self, is_whole: bool) -> Vec<(String, String)> {
        let [from, until] = self.scope.bounds();
        let scope = json!({
            "period_from": from,
            "period_until": until,
            "period_complete": is_whole && self.gaps().next().is_none(),
            "filters": self.scope.filters_text(),
            "slo": self.scope.slo_text(),
        });
        flatten(scope)
    }
}

/// The columns are those of the first row. Other rows leave empty the columns that they lack.
pub fn write_rows(out: impl Write, rows: impl Iterator<Item: Serialize>) -> io::Result<()> {
    write(out, rows, &[])
}

fn write(
    out: impl Write,
    rows: impl Iterator<Item: Serialize>,
    last_cells: &[(String, String)],
) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let mut columns: Option<Vec<String>> = None;
    for row in rows {
        let mut cells = flatten(serde_json::to_value(row)?);
        cells.extend_from_slice(last_cells);
        if columns.is_none() {
            writer.write_record(cells.iter().map(|(name, _)| name))?;
        }
        let columns =
            columns.get_or_insert_with(|| cells.iter().map(|cell| cell.0.clone()).collect());
        let cell =
            |name: &String| cells.iter().find(|cell| cell.0 == *name).map_or("", |cell| &cell.1);
        writer.write_record(columns.iter().map(cell))?;
    }
    writer.flush()
}

fn flatten(row: Value) -> Vec<(String, String)> {
    let mut cells = Vec::new();
    for (name, value) in row.as_object().into_iter().flatten() {
        match value {
            Value::Object(ranks) if name.ends_with("_ms") => {
                cells.extend(
                    ranks.iter().map(|(rank, latency)| {
                        (format!("{name}_{rank}"), spreadsheet_cell(latency))
                    }),
                );
            }
            value => cells.push((name.clone(), spreadsheet_cell(value))),
        }
    }
    cells
}

/// A value as a cell that no spreadsheet takes for a formula.
pub fn spreadsheet_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text)
            if text.trim_start().starts_with(['=', '+', '-', '@'])
                || text.starts_with(['\t', '\r']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        value => value.to_string(),
    }
}
