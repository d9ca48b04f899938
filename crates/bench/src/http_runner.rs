//! Carries out runs on real targets, and shows their progress.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::bail;
use indicatif::ProgressBar;
use tailwise_workload::Trace;
use tokio::time::Instant;

use crate::engine_load;
use crate::exchange::Caller;
use crate::prompts::Prompts;
use crate::results::{Run, Sample};
use crate::runner::Runner;
use crate::target::Target;
use crate::{Results, Spec};

/// How long a target gets to notice that requests were abandoned.
const TIME_TO_CANCEL: Duration = Duration::from_secs(1);

pub(crate) struct HttpRunner {
    pub spec: Arc<Spec>,
    pub prompts: Arc<Prompts>,
    /// In the same order as the spec's targets.
    pub targets: Vec<Arc<Target>>,
    pub out: PathBuf,
    pub bar: ProgressBar,
}

impl HttpRunner {
    /// Returns the seconds that the quickest request took.
    pub async fn warm_up(&self, target: &Arc<Target>) -> anyhow::Result<f64> {
        self.announce(format!("{}, warm-up", target.name));
        let mut samples = self.send_unmeasured(target, self.spec.warm_up).await;
        let successes = samples.iter().filter(|sample| sample.error.is_none());
        let quickest = successes.map(|sample| sample.e2e_ms / 1e3).reduce(f64::min);
        match (quickest, samples.pop().and_then(|sample| sample.error)) {
            (None, Some(error)) => {
                bail!("{} failed every request of the warm-up: {error:?}", target.name)
            }
            (seconds, _) => Ok(seconds.unwrap_or(1.0).max(1e-3)),
        }
    }

    async fn send_unmeasured(&self, target: &Arc<Target>, count: u32) -> Vec<Sample> {
        let trace = self.prompts.calls(&self.spec, count as usize, self.spec.seed);
        let mut run = Run { concurrency: Some(1), ..Run::default() };
        self.drive(target, trace, &mut run, |_| true).await;
        run.requests
    }

    /// Prompts get new text in every run, whatever the seed, so that none is already cached.
    async fn drive(
        &self,
        target: &Arc<Target>,
        trace: Trace,
        run: &mut Run,
        mut goes_on: impl FnMut(&Sample) -> bool,
    ) {
        self.bar.reset();
        self.bar.set_length(trace.calls.len() as u64);
        let withheld_error = Arc::new(OnceLock::new());
        let caller = Caller {
            spec: self.spec.clone(),
            target: target.clone(),
            prompts: self.prompts.clone(),
            block_tokens: trace.block_tokens,
            salt: fastrand::u64(..),
            start: Instant::now(),
            withheld_error: Arc::clone(&withheld_error),
        };
        let goes_on = |sample: &Sample| {
            self.bar.inc(1);
            goes_on(sample)
        };
        caller.drive(trace, run, goes_on).await;
        if let Some(error) = withheld_error.get() {
            let line = format!("{} answered {error:?}; the result omits its words", target.name);
            let _ = self.bar.suspend(|| writeln!(std::io::stderr(), "{line}"));
        }
    }

    fn announce(&self, title: String) {
        if self.bar.is_hidden() {
            let _ = writeln!(std::io::stderr(), "{title}");
        }
        self.bar.set_message(title);
    }
}

impl Runner for HttpRunner {
    async fn send(
        &mut self,
        trace: Trace,
        run: &mut Run,
        left: &str,
        goes_on: impl FnMut(&Sample) -> bool,
    ) {
        let mut targets = self.targets.iter().zip(self.spec.targets.iter().map(|spec| &spec.url));
        let mut others = targets.clone();
        let Some((target, url)) = targets.find(|(target, _)| target.name == run.target) else {
            return;
        };
        self.announce(format!("{}, {}, repeat {}; {left}", run.target, run.load(), run.repeat + 1));
        let one_if_warming = self.spec.warm_up.min(1);
        // The server may have unloaded this model for another target's.
        if others.any(|(other, other_url)| other_url == url && other.model != target.model) {
            self.send_unmeasured(target, one_if_warming).await;
        }
        run.engine_load = engine_load::watch(target, self.drive(target, trace, run, goes_on)).await;
        if !run.complete {
            tokio::time::sleep(TIME_TO_CANCEL).await;
            // Some servers keep working on abandoned requests. Waiting for this one lets them
            // finish.
            self.send_unmeasured(target, one_if_warming).await;
        }
    }

    fn save(&self, results: &Results) -> anyhow::Result<()> {
        results.write(&self.out)
    }
}
