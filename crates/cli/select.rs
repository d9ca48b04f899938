//! The flags that pick records from journals, and printing to a pipe that may close.

use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use tailwise_analysis::{Finding, Key, Missing, Selection};
use tailwise_core::{EngineKind, parse_duration};
use tailwise_store::journal::Period;

#[derive(clap::Args)]
pub struct SelectArgs {
    /// The gateway's data folder; several are merged
    #[arg(long, value_name = "DIR", num_args = 1.., default_value = "./tailwise-data")]
    data_dir: Vec<PathBuf>,
    /// Only requests that arrived from then on: 15m or 7d ago, or a time such as 2026-01-31T09:00Z
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Only requests that arrived before then
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Only this public model; each of these filters may be repeated
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// Only this backend
    #[arg(long, value_name = "NAME")]
    backend: Vec<String>,
    /// Only this kind of engine
    #[arg(long, value_name = "NAME")]
    engine: Vec<EngineKind>,
    /// Only this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Vec<String>,
    /// Only this arm of an experiment
    #[arg(long, value_name = "NAME")]
    arm: Vec<String>,
}

impl SelectArgs {
    pub fn into_selection(self) -> anyhow::Result<Selection> {
        let Self { data_dir, since, until, model, backend, engine, tenant, arm } = self;
        ensure!(
            since.zip(until).is_none_or(|(since, until)| since < until),
            "--since must be before --until"
        );
        let engine = engine.iter().map(ToString::to_string).collect();
        let filters = [
            (Key::Model, model),
            (Key::Backend, backend),
            (Key::Engine, engine),
            (Key::Tenant, tenant),
            (Key::Arm, arm),
        ];
        let filters = filters.into_iter().filter(|(_, names)| !names.is_empty()).collect();
        Ok(Selection {
            data_dirs: data_dir,
            period: Period { since, until },
            filters,
            newest: None,
        })
    }
}

/// A time without an offset is in UTC, as the reports' hours and days are.
fn parse_time(text: &str) -> Result<SystemTime, String> {
    let in_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
    if let Ok(time) = text.parse::<jiff::Timestamp>().or_else(in_utc) {
        let since_1970 = Duration::try_from(time.as_duration()).unwrap_or_default();
        return Ok(SystemTime::UNIX_EPOCH + since_1970);
    }
    let ago = parse_duration(text)
        .map_err(|why| format!("{why}; or write a time such as 2026-01-31 or 2026-01-31T09:00Z"))?;
    Ok(SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH))
}

/// For output that has no place for findings.
pub fn warn_of(missing: &[Missing]) {
    missing.iter().for_each(|missing| warn(&missing.finding()));
}

pub fn warn(Finding { text, evidence, .. }: &Finding) {
    let _ = writeln!(io::stderr(), "warning: {text} {evidence}");
}

/// A reader such as `head` that has seen all that it wants is no error.
pub fn print(
    write: impl FnOnce(&mut BufWriter<StdoutLock<'_>>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let has_left = |error: &anyhow::Error| {
        let io_kind = |cause: &(dyn std::error::Error + 'static)| {
            let of_csv = cause.downcast_ref::<csv::Error>().map(csv::Error::kind);
            let of_csv =
                if let Some(csv::ErrorKind::Io(error)) = of_csv { Some(error) } else { None };
            cause.downcast_ref::<io::Error>().or(of_csv).map(io::Error::kind)
        };
        error.chain().any(|cause| io_kind(cause) == Some(ErrorKind::BrokenPipe))
    };
    match write(&mut out).and_then(|()| Ok(out.flush()?)) {
        Err(error) if has_left(&error) => Ok(()),
        result => result,
    }
}
