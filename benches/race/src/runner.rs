//! Runs heats side by side, and saves each as it ends.

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::bail;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::results;

/// A heat of the open loop or of the closed one.
pub trait Run: Send + 'static {
    type Outcome: Display + Serialize + DeserializeOwned + Send;

    fn name(&self) -> String;

    async fn run(&self) -> anyhow::Result<Self::Outcome>;
}

/// Runs the heats that `plan` finds missing from `file`. Returns how many could not be run.
pub fn resume<H: Run>(
    plan: impl FnOnce(&[H::Outcome]) -> anyhow::Result<Vec<H>>,
    parallel: NonZeroUsize,
    file: &Path,
) -> anyhow::Result<usize> {
    let heats = plan(&if file.exists() { results::so_far(file)? } else { Vec::new() })?;
    // A file that cannot be written should fail now, and not after the first long run.
    results::append(file, "")?;
    eprintln!("{} runs to do, {parallel} at a time", heats.len());
    run_all(heats, parallel.get(), file)
}

/// One router's crash does not cost the other runs.
#[tokio::main(flavor = "current_thread")]
async fn run_all(heats: Vec<impl Run>, parallel: usize, file: &Path) -> anyhow::Result<usize> {
    // A request in flight takes two descriptors here, and two in the router, which inherits this.
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // Any return drops the sender, which ends every heat and kills its router.
    let (_racing, called_off) = watch::channel(());
    let (mut waiting, mut running, mut broken) = (heats.into_iter(), JoinSet::new(), 0);
    loop {
        for heat in waiting.by_ref().take(parallel - running.len()) {
            let called_off = called_off.clone();
            running.spawn_blocking(move || (heat.name(), run_alone(&heat, called_off)));
        }
        let ended = tokio::select! {
            ended = running.join_next() => ended,
            _ = interrupt.recv() => bail!("interrupted; the same command resumes"),
            _ = terminate.recv() => bail!("terminated; the same command resumes"),
        };
        match ended.transpose()? {
            None => return Ok(broken),
            Some((name, Ok(outcome))) => {
                results::append(file, &(serde_json::to_string(&outcome)? + "\n"))?;
                let left = waiting.len() + running.len();
                eprintln!("{name}: {outcome}; {left} to go");
            }
            Some((name, Err(error))) => {
                eprintln!("{name}: {error:#}");
                broken += 1;
            }
        }
    }
}

/// On a runtime of its own, so that an overloaded heat delays no other.
fn run_alone<H: Run>(heat: &H, mut called_off: watch::Receiver<()>) -> anyhow::Result<H::Outcome> {
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            outcome = heat.run() => outcome,
            _ = called_off.changed() => bail!("called off"),
        }
    })
}
