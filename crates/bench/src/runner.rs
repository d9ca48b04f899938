//! What a sweep and a search have in common: they choose runs, and a runner carries them out.

use tailwise_workload::Trace;

use crate::prompts::Prompts;
use crate::results::{Run, Sample};
use crate::{Results, Spec};

/// Real targets, or engines in virtual time.
pub(crate) trait Runner {
    /// Adds samples to `run` as they come, and stops early when `goes_on` returns false. `left`
    /// describes the time that remains.
    async fn send(
        &mut self,
        trace: Trace,
        run: &mut Run,
        left: &str,
        goes_on: impl FnMut(&Sample) -> bool,
    );

    /// Called after each run.
    fn save(&self, results: &Results) -> anyhow::Result<()>;
}

/// A benchmark whose targets are warm.
pub(crate) struct Benchmark<'a, R> {
    pub spec: &'a Spec,
    pub prompts: &'a Prompts,
    pub runner: R,
    pub results: &'a mut Results,
    /// For each target, how long the quickest request of its warm-up took.
    pub seconds_each: Vec<f64>,
}

impl<R: Runner> Benchmark<'_, R> {
    pub async fn measure(&mut self) -> anyhow::Result<()> {
        match self.spec.load {
            crate::Load::Search => self.search().await,
            _ => self.sweep().await,
        }
    }

    /// The run is in the results from its start, so that an interruption keeps what has ended.
    pub async fn record(
        &mut self,
        run: Run,
        trace: Trace,
        left: &str,
        goes_on: impl FnMut(&Sample) -> bool,
    ) -> anyhow::Result<&Run> {
        let at = self.results.runs.len();
        self.runner.send(trace, self.results.runs.push_mut(run), left, goes_on).await;
        self.runner.save(self.results)?;
        Ok(&self.results.runs[at])
    }

    pub fn blank_run(&self, target: usize, repeat: u32) -> Run {
        Run { target: self.spec.targets[target].name.clone(), repeat, ..Run::default() }
    }

    /// Every target gets the same lengths and arrivals in a repeat.
    pub fn calls(&self, count: usize, repeat: u32) -> Trace {
        self.prompts.calls(self.spec, count, self.spec.seed.wrapping_add(repeat.into()))
    }
}
