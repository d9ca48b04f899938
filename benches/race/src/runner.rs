//! Runs heats side by side, and saves each as it ends.

use std::path::Path;

use anyhow::{Context, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::heat::Heat;
use crate::results::{self, Outcome};

/// Returns how many could not be run. One router's crash does not cost the other runs.
#[tokio::main(flavor = "current_thread")]
pub async fn run_all(heats: Vec<Heat>, parallel: usize, file: &Path) -> anyhow::Result<usize> {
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
            running.spawn_blocking(move || {
                run_alone(&heat, called_off).with_context(|| heat.point.to_string())
            });
        }
        let ended = tokio::select! {
            ended = running.join_next() => ended,
            _ = interrupt.recv() => bail!("interrupted; the same command resumes"),
            _ = terminate.recv() => bail!("terminated; the same command resumes"),
        };
        match ended.transpose()? {
            None => return Ok(broken),
            Some(Ok(outcome)) => {
                results::append(file, &(serde_json::to_string(&outcome)? + "\n"))?;
                let left = waiting.len() + running.len();
                eprintln!("{}: {outcome}; {left} to go", outcome.point);
            }
            Some(Err(error)) => {
                eprintln!("{error:#}");
                broken += 1;
            }
        }
    }
}

/// On a runtime of its own, so that an overloaded heat delays no other.
fn run_alone(heat: &Heat, mut called_off: watch::Receiver<()>) -> anyhow::Result<Outcome> {
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            outcome = heat.run() => outcome,
            _ = called_off.changed() => bail!("called off"),
        }
    })
}
