//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, ensure};

use crate::agents;
use crate::binaries::Binaries;
use crate::case::{Case, parse_rate, parse_within};
use crate::contender::Contender;

/// Races tailwise against other routers. Without a command, it replays traces in an open loop on
/// emulated engines.
#[derive(clap::Parser)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// A Mooncake JSONL or Azure CSV file; the standard cases use chat, agent and short
    #[arg(long, value_name = "NAME=PATH", value_parser = parse_trace)]
    #[arg(required_unless_present = "report_only")]
    pub trace: Vec<(String, PathBuf)>,
    /// Such as mixed:chat or uniform:agent=12,14 [default: the standard cases of the traces given]
    #[arg(long, value_name = "FLEET:TRACE[=RATES]")]
    pub case: Vec<Case>,
    /// Requests a second, for every case [default: each case's own]
    #[arg(long, value_name = "RATE,...", value_delimiter = ',', value_parser = parse_rate)]
    pub rates: Vec<f64>,
    /// Each is PROGRAM[:topN][:balanceN][:completions][:replicasN][:prefix][:programs|:calibrated],
    /// such as haproxy:top5 [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub contenders: Vec<Contender>,
    #[command(flatten)]
    pub binaries: Binaries,
    /// Runs the engines' clock this much faster, and scales the SLO; smg stays in real time
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    #[arg(value_parser = |text: &str| parse_within(text, 0.1, 1000.0))]
    pub speed: f64,
    /// Runs at a time
    #[arg(long, value_name = "N", default_value = "4")]
    pub parallel: NonZeroUsize,
    /// Stops a run once more than this percentage of its scored requests has missed
    #[arg(long, value_name = "PERCENT", default_value_t = 10.0)]
    #[arg(value_parser = |text: &str| parse_within(text, 1.0, 100.0))]
    pub give_up: f64,
    /// In each run; the first tenth is warm-up
    #[arg(long, value_name = "N", default_value = "2000")]
    pub requests: NonZeroUsize,
    /// Of the engines' noise, and of the scatter of arrivals that share a timestamp
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Results are appended here, and the chart goes beside it as .svg
    #[arg(long, value_name = "FILE", default_value = "target/race.jsonl")]
    #[arg(value_parser = parse_results)]
    pub results: PathBuf,
    /// Runs nothing, and reports the results so far
    #[arg(long)]
    pub report_only: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Races with agents in a closed loop, in real time
    Agents(agents::Args),
}

pub fn parse_results(text: &str) -> anyhow::Result<PathBuf> {
    let path = PathBuf::from(text);
    ensure!(path.with_extension("svg") != path, "the chart would overwrite it; end it in .jsonl");
    Ok(path)
}

fn parse_trace(text: &str) -> anyhow::Result<(String, PathBuf)> {
    let (name, path) = text.split_once('=').context("write NAME=PATH, such as chat=trace.jsonl")?;
    Ok((name.into(), path.into()))
}
