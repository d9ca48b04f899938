//! Runs a benchmark into its result file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use tailwise_bench::{Additions, Question, Results, Session, Source, Spec, Summary};

use super::output::Output;
use super::targets::key_variables;
use crate::serve::{Signals, runtime};

#[derive(clap::Args)]
pub struct How {
    /// A system prompt for every request; the result keeps only its hash
    #[arg(long, value_name = "TEXT|@FILE")]
    pub system: Option<Source>,
    /// More fields for every request, such as '{"top_p": 0.9}'; null takes one out
    #[arg(long, value_name = "JSON|@FILE")]
    pub extra_body: Option<Source>,
    /// The environment variable that holds the API key; with several servers, one for each that needs it
    #[arg(long, value_name = "[NAME=]VARIABLE")]
    api_key_env: Vec<String>,
    /// The result file, which must not exist [default: bench-TIME.json]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    pub output: Output,
}

pub fn measure(
    spec: Spec,
    additions: Additions,
    earlier: Option<&Results>,
    how: How,
) -> anyhow::Result<()> {
    let keys = key_variables(&how.api_key_env, &spec.targets)?;
    let out = reserve(how.out)?;
    let results = measure_into(&out, spec, additions, earlier, &keys);
    if fs::metadata(&out).is_ok_and(|file| file.len() == 0) {
        let _ = fs::remove_file(&out);
    }
    let files = [(out.file_name().unwrap_or_default().to_string_lossy().into(), results?)];
    let shown = Summary::of(&files, &Question::default()).and_then(|mut summary| {
        if let Some(earlier) = earlier {
            summary.note_changes_since(earlier);
        }
        how.output.show(&summary)
    });
    let _ = writeln!(std::io::stderr(), "The result is in {}.", out.display());
    ensure!(files[0].1.complete, "interrupted; the figures are of what had been measured");
    shown
}

/// Creates the result file, empty, so that no other benchmark takes its name.
fn reserve(out: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    const MOST_IN_A_SECOND: u32 = 1000;
    let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
    for nth in 1..=MOST_IN_A_SECOND {
        let suffix = if nth == 1 { String::new() } else { format!("-{nth}") };
        let path = out.clone().unwrap_or_else(|| format!("bench-{time}{suffix}.json").into());
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                ensure!(out.is_none(), "{} exists; choose another --out", path.display())
            }
            Err(error) => bail!("cannot write {}: {error}", path.display()),
            Ok(_) => return Ok(path),
        }
    }
    bail!("bench-{time}.json exists; choose another --out")
}

fn measure_into(
    out: &Path,
    spec: Spec,
    additions: Additions,
    earlier: Option<&Results>,
    keys: &BTreeMap<String, String>,
) -> anyhow::Result<Results> {
    let command: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    let session = Session::new(spec, additions, &command, out.into())?;
    earlier.map_or(Ok(()), |earlier| session.check_repeats(earlier))?;
    if let Some(note) = session.trace_note() {
        let _ = writeln!(std::io::stderr(), "{note}");
    }
    let runtime = runtime(std::thread::available_parallelism().ok())?;
    let results = runtime.block_on(async {
        let mut signals = Signals::install()?;
        session.run(keys, signals.stop()).await
    })?;
    runtime.shutdown_background();
    Ok(results)
}
