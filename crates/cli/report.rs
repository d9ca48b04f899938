//! `tailwise report`

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use tailwise_analysis::{Key, Report};
use tailwise_core::parse_duration;

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's data folder; several are merged
    #[arg(long, value_name = "DIR", num_args = 1.., default_value = "./tailwise-data")]
    data_dir: Vec<PathBuf>,
    /// Group by any of: model, backend, engine, tenant, arm, prompt_length, hour, day (UTC)
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    by: Vec<Key>,
    /// Only requests that arrived within this long, such as 15m, 1h or 7d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let since = args.since.and_then(|span| SystemTime::now().checked_sub(span));
    let report = Report::build(&args.data_dir, &args.by, since)?;
    match print(&report, args.format) {
        // A reader such as `head` has seen all that it wants.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot print the report"),
    }
}

fn print(report: &Report, format: Format) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match format {
        Format::Table => out.write_all(report.to_table().as_bytes())?,
        Format::Json => {
            serde_json::to_writer_pretty(&mut out, report)?;
            writeln!(out)?;
        }
    }
    out.flush()
}
