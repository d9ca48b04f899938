//! `tailwise check`

mod json;
mod text;

use std::io::Write as _;

use tailwise_config::{Config, Flags};
use tailwise_gateway::Findings;

use crate::serve::{Source, runtime};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Only validate the config; contact nothing
    #[arg(long)]
    offline: bool,
    /// Only read what the engines state; send them no chat to time
    #[arg(long, conflicts_with = "offline")]
    passive: bool,
    /// Exit with status 3 if there is a warning
    #[arg(long)]
    strict: bool,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (mut config, _) = args.source.load(Flags::default())?;
    tailwise_gateway::Reloader::check_against_stored_tenants(&config)
        .map_err(anyhow::Error::msg)?;
    let findings = if args.offline { None } else { Some(contact(&mut config, !args.passive)?) };
    let out = match (args.format, &findings) {
        (Format::Table, None) => text::of_config(&config)?,
        (Format::Table, Some(findings)) => text::of_findings(&config, findings)?,
        (Format::Json, _) => format!("{:#}\n", json::of(&config, findings.as_ref())),
    };
    // The exit status carries the result, so a closed stdout is no error.
    let _ = std::io::stdout().write_all(out.as_bytes());
    let Findings { errors, warnings, .. } = findings.unwrap_or_default();
    anyhow::ensure!(errors.is_empty(), "the config is valid, but not usable as it stands");
    if args.strict && !warnings.is_empty() { Err(crate::CheckFailed.into()) } else { Ok(()) }
}

/// It also adds the backends that DNS lists to `config`.
fn contact(config: &mut Config, measures: bool) -> anyhow::Result<Findings> {
    let runtime = runtime(None)?;
    let (addresses, failures) = runtime.block_on(tailwise_gateway::resolve(config));
    *config = config.clone().with_members(&addresses);
    let mut findings = runtime.block_on(tailwise_gateway::check(config, measures));
    let unresolved = failures.iter().map(|(host, cause)| format!("cannot resolve {host}: {cause}"));
    findings.errors.splice(..0, unresolved);
    Ok(findings)
}
