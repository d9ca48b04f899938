//! `tailwise report`

use std::io::Write;

use serde::Serialize;
use serde_json::json;
use tailwise_analysis::present::{Page, write_rows};
use tailwise_analysis::{Key, Report, Row};

use crate::select::{SelectArgs, print, warn};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    select: SelectArgs,
    /// Group by any of: model, backend, engine, tenant, key, user, translated, arm, concurrency,
    /// prompt_length, hour, day, month
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    by: Vec<Key>,
    /// Read every record, however many, and no rollups
    #[arg(long)]
    exact: bool,
    /// Print only what spilled, and whether one more backend would have cost less
    #[arg(long, conflicts_with = "by")]
    spill: bool,
    /// How to print the report
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
    Markdown,
    Html,
}

/// The formats of output that has no rows, and so no CSV.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum PageFormat {
    Table,
    Json,
    Markdown,
    Html,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let build = if args.exact { Report::build_from_records } else { Report::build };
    let report = build(&args.select.into_selection()?, &args.by)?;
    match (args.format, args.spill) {
        (Format::Csv, false) => {
            report.gaps().for_each(warn);
            print(|out| Ok(report.write_csv(out)?))
        }
        (Format::Csv, true) => {
            let page = report.to_spill_page();
            page.findings.iter().filter(|it| it.kind != "spill_cost").for_each(warn);
            print(|out| Ok(report.write_spill_csv(out)?))
        }
        (format, false) => format.print(&report, &[], || report.to_page()),
        (format, true) => {
            let page = report.to_spill_page();
            let json =
                json!({"scope": report.scope, "spill": report.spill, "findings": page.findings});
            format.print(&json, &[], || page)
        }
    }
}

impl Format {
    /// JSON is of `whole`, CSV of `rows`, and the others are of `page`.
    pub fn print(
        self,
        whole: &impl Serialize,
        rows: &[Row],
        page: impl FnOnce() -> Page,
    ) -> anyhow::Result<()> {
        print(|out| {
            let text = match self {
                Self::Table => page().to_text(),
                Self::Json => serde_json::to_string_pretty(whole)? + "\n",
                Self::Csv => return Ok(write_rows(out, rows.iter())?),
                Self::Markdown => page().to_markdown(),
                Self::Html => page().to_html(),
            };
            Ok(out.write_all(text.as_bytes())?)
        })
    }
}

impl PageFormat {
    pub fn print(self, whole: &impl Serialize, page: Page) -> anyhow::Result<()> {
        let format = match self {
            Self::Table => Format::Table,
            Self::Json => Format::Json,
            Self::Markdown => Format::Markdown,
            Self::Html => Format::Html,
        };
        format.print(whole, &[], || page)
    }
}
