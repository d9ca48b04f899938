//! `tailwise bench`

mod compare;
mod measure;
mod output;
mod rerun;
mod spec;
pub mod targets;

use std::path::PathBuf;

use tailwise_bench::{Additions, Results};

use measure::{How, measure};
use spec::What;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    what: What,
    #[command(flatten)]
    how: How,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the benchmark of a result file again, at the same URLs or at new ones
    Rerun(rerun::Args),
    /// Print one result file or several side by side, or gate a new result on its base
    Compare(compare::Args),
}

pub fn run(Args { command, what, how }: Args) -> anyhow::Result<()> {
    match command {
        None => {
            let additions = Additions::read(how.system.clone(), how.extra_body.clone())?;
            measure(what.into_spec(how.output.vary.clone())?, additions, None, how)
        }
        Some(Command::Rerun(args)) => rerun::run(args),
        Some(Command::Compare(args)) => compare::run(args),
    }
}

pub fn read_all(files: &[PathBuf]) -> anyhow::Result<Vec<(String, Results)>> {
    files.iter().map(|file| Ok((file.display().to_string(), Results::read(file)?))).collect()
}
