//! `tailwise bench compare`

use std::io::Write;
use std::path::PathBuf;

use anyhow::bail;
use clap::error::ErrorKind;
use tailwise_bench::{Gate, Outcome, Question, Summary};

use super::output::Output;
use super::read_all;

#[derive(clap::Args)]
pub struct Args {
    /// With two, the first is the base and the second is new
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Exit 3 if the new result is clearly worse by more than this or breaks the contract, and 1 if that cannot be decided
    #[arg(long, value_name = "PERCENT", value_parser = parse_limit)]
    max_regression: Option<f64>,
    #[command(flatten)]
    output: Output,
}

pub fn run(Args { files, max_regression, output }: Args) -> anyhow::Result<()> {
    if max_regression.is_some() && files.len() != 2 {
        let usage = "--max-regression takes two files: the base, and then the new result\n";
        clap::Error::raw(ErrorKind::WrongNumberOfValues, usage).exit();
    }
    let question = Question { vary: output.vary.clone(), max_regression };
    let summary = Summary::of(&read_all(&files)?, &question)?;
    output.show(&summary)?;
    let Some(Gate { outcome, finding, .. }) = summary.gate else { return Ok(()) };
    match outcome {
        Outcome::Passed => Ok(()),
        Outcome::Undecided => bail!("the gate cannot decide, so it does not pass"),
        Outcome::Regressed | Outcome::NotComparable => {
            let _ = writeln!(std::io::stderr(), "{}", finding.text);
            Err(crate::CheckFailed.into())
        }
    }
}

/// The sign is required, since 0.1 could mean a tenth or a thousandth.
fn parse_limit(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.parse::<f64>().ok());
    let share = percent.filter(|percent| (0.0..100.0).contains(percent)).map(|it| it / 100.0);
    share.ok_or("write a percentage under 100, such as 10%")
}
