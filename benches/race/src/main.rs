//! Races tailwise against other routers, in front of emulated engines.
//! See docs/internals/performance.md.

mod args;
mod case;
mod chart;
mod contender;
mod heat;
mod plan;
mod replicas;
mod report;
mod results;
mod router;
mod runner;
mod score;
mod standings;
mod tuning;

use std::io::Write;

use anyhow::{Context, ensure};
use clap::Parser;

use crate::args::Args;

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let chart_path = args.results.with_extension("svg");
    ensure!(chart_path != args.results, "the chart would overwrite --results; end it in .jsonl");
    let broken = if args.report_only { 0 } else { race(&args)? };

    let outcomes = results::read(&args.results)?;
    let tables = standings::tables(&outcomes);
    ensure!(!tables.is_empty(), "{} has no results", args.results.display());
    std::fs::write(&chart_path, chart::svg(&tables))
        .with_context(|| format!("cannot write {}", chart_path.display()))?;
    writeln!(std::io::stdout(), "{}Chart: {}", report::text(&tables), chart_path.display())?;
    ensure!(broken == 0, "{broken} of the runs broke; the same command tries them again");
    Ok(())
}

/// Returns how many runs broke.
fn race(args: &Args) -> anyhow::Result<usize> {
    let done = if args.results.exists() { results::read(&args.results)? } else { Vec::new() };
    let heats = plan::heats(args, &done)?;
    // A file that cannot be written should fail now, and not after the first long run.
    results::append(&args.results, "")?;
    eprintln!("{} runs to do, {} at a time, on emulated engines", heats.len(), args.parallel);
    runner::run_all(heats, args.parallel.get(), &args.results)
}
