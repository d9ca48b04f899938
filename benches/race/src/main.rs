//! Races tailwise against other routers. See docs/internals/performance.md.

mod agents;
mod args;
mod binaries;
mod case;
mod chart;
mod contender;
mod heat;
mod plan;
mod process;
mod replicas;
mod report;
mod results;
mod router;
mod runner;
mod score;
mod standings;
mod tuning;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};
use clap::Parser;

use crate::args::{Args, Command};

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let broken = match &args.command {
        Some(Command::Agents(args)) => closed_loop(args)?,
        None => open_loop(&args)?,
    };
    ensure!(broken == 0, "{broken} of the runs broke; the same command tries them again");
    Ok(())
}

/// Returns how many runs broke.
fn open_loop(args: &Args) -> anyhow::Result<usize> {
    let plan = |done: &[_]| plan::heats(args, done);
    let broken =
        if args.report_only { 0 } else { runner::resume(plan, args.parallel, &args.results)? };
    let outcomes = results::read(&args.results)?;
    let tables = standings::tables(&outcomes);
    publish(&report::text(&tables), &report::chart(&tables), &args.results)?;
    Ok(broken)
}

fn closed_loop(args: &agents::Args) -> anyhow::Result<usize> {
    let plan = |done: &[_]| agents::heats(args, done);
    let broken =
        if args.report_only { 0 } else { runner::resume(plan, args.parallel, &args.results)? };
    let outcomes = results::read(&args.results)?;
    let tables = agents::tables(&outcomes);
    publish(&agents::text(&tables), &agents::chart(&tables), &args.results)?;
    Ok(broken)
}

fn publish(text: &str, chart: &str, results: &Path) -> anyhow::Result<()> {
    let path = results.with_extension("svg");
    std::fs::write(&path, chart).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(writeln!(std::io::stdout(), "{text}Chart: {}", path.display())?)
}
