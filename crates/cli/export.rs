//! `tailwise export`

use std::io::Write;
use std::time::SystemTime;

use serde_json::Value;
use tailwise_analysis::present::spreadsheet_cell;
use tailwise_analysis::{Key, Missing, Selection, exported};
use tailwise_core::{Endpoint, Record, Slo};
use tailwise_workload::Recording;

use crate::select::{SelectArgs, print, warn_of};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    select: SelectArgs,
    /// Records as jsonl or csv, or a trace for `tailwise bench --trace`
    #[arg(long, value_enum)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Jsonl,
    Csv,
    Trace,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let selection = args.select.into_selection()?;
    let mut missing = Vec::new();
    print(|out| write(&selection, args.format, out).map(|found| missing = found))?;
    warn_of(&missing);
    Ok(())
}

fn write(
    selection: &Selection,
    format: Format,
    out: &mut impl Write,
) -> anyhow::Result<Vec<Missing>> {
    match format {
        Format::Jsonl => {
            selection.each_record(false, |record| Ok(writeln!(out, "{}", exported(&record))?))
        }
        Format::Csv => write_csv(selection, out),
        Format::Trace => {
            let mut recording = Recording::default();
            // A trace has no priorities, so a replay would send batch work as one great burst.
            let names_tenant = selection.filters.iter().any(|(key, _)| *key == Key::Tenant);
            let missing = selection.each_as_asked(true, |record| {
                if names_tenant || !record.batch {
                    recording.add(&record);
                }
                anyhow::Ok(())
            })?;
            recording.into_trace().write_mooncake(out)?;
            Ok(missing)
        }
    }
}

fn write_csv(selection: &Selection, out: impl Write) -> anyhow::Result<Vec<Missing>> {
    let fields = |record: &Record| match exported(record) {
        Value::Object(fields) => fields,
        _ => Default::default(),
    };
    let blank = Record::new("".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, Slo::default());
    // The header is written with the first record, so that a missing journal prints nothing.
    let mut header = Some(fields(&blank));
    let mut writer = csv::Writer::from_writer(out);
    let mut write_header = |writer: &mut csv::Writer<_>| {
        header.take().map_or(Ok(()), |names| writer.write_record(names.keys()))
    };
    let missing = selection.each_record(false, |record| {
        write_header(&mut writer)?;
        anyhow::Ok(writer.write_record(fields(&record).values().map(spreadsheet_cell))?)
    })?;
    write_header(&mut writer)?;
    writer.flush()?;
    Ok(missing)
}
