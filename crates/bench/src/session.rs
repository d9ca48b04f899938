//! A whole benchmark: the warm-up, then every load on every target, again for each repeat.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use tailwise_config::TokenizerSource;
use tailwise_prompt::{Hub, Tokenizer};

use crate::http_runner::HttpRunner;
use crate::prompts::{self, Prompts};
use crate::runner::Benchmark;
use crate::target::Target;
use crate::{Additions, Results, Spec};

pub struct Session {
    spec: Arc<Spec>,
    prompts: Arc<Prompts>,
    out: PathBuf,
    results: Results,
    bar: ProgressBar,
}

impl Session {
    /// It may block on the disk or on a download. `command` is only recorded.
    pub fn new(
        spec: Spec,
        additions: Additions,
        command: &[String],
        out: PathBuf,
    ) -> anyhow::Result<Self> {
        spec.validate()?;
        let tokenizer = spec.tokenizer.as_deref().map(load_tokenizer).transpose()?;
        let prompts = Prompts::new(&spec, tokenizer.as_ref(), additions)?;
        let results = Results::new(&spec, &prompts, command);
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {elapsed}")?;
        let bar = ProgressBar::no_length().with_style(style);
        Ok(Self { spec: spec.into(), prompts: prompts.into(), out, results, bar })
    }

    /// How its trace was understood, in a sentence or two.
    pub fn trace_note(&self) -> Option<&str> {
        self.results.trace_note.as_deref()
    }

    /// Fails if its trace or its prompts are no longer those that `earlier` was measured with.
    pub fn check_repeats(&self, earlier: &Results) -> anyhow::Result<()> {
        ensure!(
            self.results.trace_hash == earlier.trace_hash
                || (earlier.version == 1
                    && prompts::version_1_hash(&self.spec)? == earlier.trace_hash),
            "the trace has changed since that result was measured, or its times are now read in \
             another unit"
        );
        ensure!(
            self.results.prompts_hash == earlier.prompts_hash,
            "the prompts have changed since that result was measured"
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
        let Self { spec, prompts, out, results, bar } = self;
        let mut runner = HttpRunner {
            spec: spec.clone(),
            prompts: prompts.clone(),
            targets: Vec::new(),
            out: out.clone(),
            bar: bar.clone(),
        };
        let mut seconds_each = Vec::new();
        for wanted in &spec.targets {
            let variable = key_variables.get(&wanted.name).map(String::as_str);
            let target = Arc::new(Target::find(wanted, variable).await?);
            seconds_each.push(runner.warm_up(&target).await?);
            results.targets.push(target.contract(wanted, spec, &prompts.additions).await);
            runner.targets.push(target);
        }
        results.write(out)?;
        Benchmark { spec, prompts, runner, results, seconds_each }.measure().await
    }
}

fn load_tokenizer(name: &str) -> anyhow::Result<Tokenizer> {
    Ok(match TokenizerSource::resolve(name, Path::new("")).map_err(anyhow::Error::msg)? {
        TokenizerSource::Path(path) => Tokenizer::load(&path)?,
        TokenizerSource::Hub(id) => Hub::from_env("tailwise-data/tokenizers".into()).load(&id)?,
    })
}
