//! A whole benchmark: the warm-up, then every load on every target, again for each repeat.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tailwise_config::TokenizerSource;
use tailwise_core::Slo;
use tailwise_prompt::{Hub, Tokenizer};
use tailwise_workload::Trace;
use tokio::time::Instant;

use crate::drive::drive;
use crate::exchange::Caller;
use crate::prompts::Prompts;
use crate::results::{Run, VERSION};
use crate::search::Search;
use crate::target::Target;
use crate::{Load, Results, Spec};

/// How many requests a run has, unless that is given.
const REQUESTS_A_CLIENT: u32 = 8;
const LEAST_REQUESTS: u32 = 16;
const OPEN_LOOP_REQUESTS: u32 = 200;
const SEARCH_REQUESTS: u32 = 500;
/// A search starts at the rate that would keep this many requests in flight.
const FIRST_CONCURRENCY: f64 = 8.0;

pub struct Session {
    spec: Arc<Spec>,
    prompts: Arc<Prompts>,
    out: PathBuf,
    results: Results,
    bar: ProgressBar,
}

impl Session {
    /// It may block on the disk or on a download. `command` is only recorded.
    pub fn new(spec: Spec, command: Vec<String>, out: PathBuf) -> anyhow::Result<Self> {
        spec.validate()?;
        let tokenizer = spec.tokenizer.as_deref().map(load_tokenizer).transpose()?;
        let prompts = Prompts::new(&spec, tokenizer.as_ref())?;
        let results = Results {
            version: VERSION,
            tailwise_version: env!("CARGO_PKG_VERSION").into(),
            command,
            started_at: format!("{:.0}", jiff::Timestamp::now()),
            complete: false,
            spec: spec.clone(),
            trace_hash: prompts.trace_hash.clone(),
            targets: Vec::new(),
            searches: Vec::new(),
            runs: Vec::new(),
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {elapsed}")?;
        let bar = ProgressBar::no_length().with_style(style);
        Ok(Self { spec: spec.into(), prompts: prompts.into(), out, results, bar })
    }

    /// Fails if its trace is no longer the one that `earlier` was measured with.
    pub fn check_repeats(&self, earlier: &Results) -> anyhow::Result<()> {
        ensure!(
            self.results.trace_hash == earlier.trace_hash,
            "the trace has changed since that result was measured"
        );
        Ok(())
    }

    /// The file is written after each run, and when `stop` ends the benchmark early.
    /// `key_variables` names, by target, the environment variable that holds its key.
    pub async fn run(
        mut self,
        key_variables: &BTreeMap<String, String>,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<Results> {
        let outcome = tokio::select! {
            outcome = self.measure(key_variables) => outcome.map(|()| true),
            () = stop => Ok(false),
        };
        self.bar.finish_and_clear();
        self.results.complete = outcome?;
        self.results.runs.retain(|run| !run.requests.is_empty());
        self.results.write(&self.out)?;
        Ok(self.results)
    }

    async fn measure(&mut self, key_variables: &BTreeMap<String, String>) -> anyhow::Result<()> {
        let (spec, mut targets) = (self.spec.clone(), Vec::new());
        for wanted in &spec.targets {
            let variable = key_variables.get(&wanted.name).map(String::as_str);
            let target = Arc::new(Target::find(wanted, variable).await?);
            let seconds_each = self.warm_up(&target).await?;
            self.results.targets.push(target.contract(wanted, spec.tokenizer.as_deref()).await);
            targets.push((target, seconds_each));
        }
        self.results.write(&self.out)?;
        // Repeats go outermost, so that a machine that drifts does so for every target alike.
        for repeat in 0..spec.repeats {
            for (target, seconds_each) in &targets {
                self.measure_target(target, repeat, *seconds_each).await?;
            }
        }
        Ok(())
    }

    async fn measure_target(
        &mut self,
        target: &Arc<Target>,
        repeat: u32,
        seconds_each: f64,
    ) -> anyhow::Result<()> {
        let (spec, prompts) = (self.spec.clone(), self.prompts.clone());
        let calls = |count| prompts.calls(&spec, count, spec.seed.wrapping_add(repeat.into()));
        let run = |concurrency, rate| Run {
            target: target.name.clone(),
            concurrency,
            rate,
            repeat,
            ..Run::default()
        };
        match &spec.load {
            Load::Concurrency(levels) => {
                for &level in levels {
                    let trace = calls((level * REQUESTS_A_CLIENT).max(LEAST_REQUESTS));
                    self.record(target, run(Some(level), None), trace).await?;
                }
            }
            Load::Rate(values) | Load::Speed(values) => {
                let trace = calls(OPEN_LOOP_REQUESTS);
                let unit = if matches!(spec.load, Load::Speed(_)) { trace.rate() } else { 1.0 };
                for rate in values.iter().map(|value| value * unit) {
                    self.record(target, run(None, Some(rate)), trace.at_rate(rate)).await?;
                }
            }
            Load::Search => {
                let (trace, mut search) = (calls(SEARCH_REQUESTS), Search::of(&target.name));
                while let Some(rate) = search.next_rate(FIRST_CONCURRENCY / seconds_each) {
                    let held =
                        self.record(target, run(None, Some(rate)), trace.at_rate(rate)).await?;
                    search.note(rate, held);
                    // Arrivals that all fit in the wait that the SLO allows are a burst, not a rate.
                    let seconds = trace.calls.len() as f64 / rate;
                    if held && seconds < Slo::from(spec.slo).patience().as_secs_f64() {
                        break;
                    }
                }
                self.results.searches.push(search);
            }
        }
        Ok(())
    }

    /// Returns whether the SLO held. A search ends a run as soon as it cannot.
    async fn record(
        &mut self,
        target: &Arc<Target>,
        run: Run,
        trace: Trace,
    ) -> anyhow::Result<bool> {
        let (slo, gives_up) = (self.spec.slo, self.spec.load == Load::Search);
        let mut misses_left =
            (trace.calls.len() as f64 * (1.0 - slo.percentile / 100.0) + 1e-9) as i64;
        let title = format!("{}, {}, repeat {}", target.name, run.load(), run.repeat + 1);
        self.begin(title, &trace);
        let caller = self.caller(target, &trace);
        let (bar, run) = (&self.bar, self.results.runs.push_mut(run));
        drive(caller, trace, run, |sample| {
            bar.inc(1);
            misses_left -= i64::from(sample.misses(slo.into()));
            misses_left >= 0 || !gives_up
        })
        .await;
        let was_cut = !run.complete;
        self.results.write(&self.out)?;
        if was_cut {
            // The target must have dropped the abandoned requests before the next run.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        Ok(misses_left >= 0)
    }

    /// Returns the seconds that the quickest request took.
    async fn warm_up(&self, target: &Arc<Target>) -> anyhow::Result<f64> {
        let spec = Spec { requests: Some(self.spec.warm_up), ..Spec::clone(&self.spec) };
        let mut trace = self.prompts.calls(&spec, 0, spec.seed);
        trace.calls.truncate((spec.warm_up as usize).next_multiple_of(spec.turns()));
        self.begin(format!("{}, warm-up", target.name), &trace);
        let mut run = Run { concurrency: Some(1), ..Run::default() };
        drive(self.caller(target, &trace), trace, &mut run, |_| {
            self.bar.inc(1);
            true
        })
        .await;
        let successes = run.requests.iter().filter(|sample| sample.error.is_none());
        match (
            successes.map(|it| it.e2e_ms / 1e3).reduce(f64::min),
            run.requests.pop().and_then(|it| it.error),
        ) {
            (None, Some(error)) => {
                bail!("{} failed every request of the warm-up: {error:?}", target.name)
            }
            (seconds, _) => Ok(seconds.unwrap_or(1.0).max(1e-3)),
        }
    }

    fn begin(&self, title: String, trace: &Trace) {
        if self.bar.is_hidden() {
            let _ =
                std::io::Write::write_all(&mut std::io::stderr(), format!("{title}\n").as_bytes());
        }
        self.bar.reset();
        self.bar.set_length(trace.calls.len() as u64);
        self.bar.set_message(title);
    }

    /// Its text is new, whatever the seed, or an earlier run's cached prompts would flatter it.
    fn caller(&self, target: &Arc<Target>, trace: &Trace) -> Caller {
        Caller {
            spec: self.spec.clone(),
            target: target.clone(),
            prompts: self.prompts.clone(),
            block_tokens: trace.block_tokens,
            salt: fastrand::u64(..),
            start: Instant::now(),
        }
    }
}

fn load_tokenizer(name: &str) -> anyhow::Result<Tokenizer> {
    Ok(match TokenizerSource::resolve(name, Path::new("")).map_err(anyhow::Error::msg)? {
        TokenizerSource::Path(path) => Tokenizer::load(&path)?,
        TokenizerSource::Hub(id) => Hub::from_env("tailwise-data/tokenizers".into()).load(&id)?,
    })
}
