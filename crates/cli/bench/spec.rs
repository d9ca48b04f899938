//! The flags that say what to measure.

use std::path::PathBuf;
use std::time::Duration;

use tailwise_bench::{Lengths, Load, Spec, Workload};
use tailwise_config::SloPatch;
use tailwise_core::{Slo, parse_duration};
use tailwise_workload::TimeUnit;

use super::targets;

const SWEEP: [u32; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("load").args(["concurrency", "rate", "speed", "search"]))]
pub struct What {
    /// An OpenAI endpoint; repeat it to compare several
    #[arg(long, value_name = "[NAME=]URL", required = true)]
    url: Vec<String>,
    /// Once for all, or once for each --url [default: the only one listed]
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// Such as gpu=A100, or big:quantization=AWQ for one target; repeatable
    #[arg(long, value_name = "[NAME:]KEY=VALUE")]
    label: Vec<String>,
    /// Makes prompt lengths exact: a tokenizer.json, its folder, or a Hub id
    #[arg(long, value_name = "PATH_OR_HUB_ID")]
    tokenizer: Option<String>,
    /// Clients that each send again on a reply [default: 1,2,4,...,256, until throughput stops growing]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    concurrency: Vec<u32>,
    /// Requests a second, whatever the replies do
    #[arg(long, value_name = "RATE,...", value_delimiter = ',')]
    rate: Vec<f64>,
    /// Times the trace's own pace [default with --trace: 1]
    #[arg(long, value_name = "FACTOR,...", value_delimiter = ',')]
    speed: Vec<f64>,
    /// Find the highest rate that holds the SLO, with no growing queue
    #[arg(long)]
    search: bool,
    /// Replay an exported, Azure, Bailian, BurstGPT, Mooncake or Vidur trace
    #[arg(long, value_name = "FILE", conflicts_with_all = ["input", "output", "shared_prefix", "turns"])]
    trace: Option<PathBuf>,
    /// What the trace's timestamps count [default: as its format has it]
    #[arg(long, value_name = "s|ms|us", requires = "trace")]
    trace_unit: Option<TimeUnit>,
    /// Leave out the trace's requests whose prompt and output are longer
    #[arg(long, value_name = "N", requires = "trace")]
    max_tokens: Option<u32>,
    /// Real prompts: one a line, or JSON lines with prompt or messages
    #[arg(long, value_name = "FILE", conflicts_with_all = ["trace", "tokenizer", "input", "shared_prefix", "turns"])]
    prompts: Option<PathBuf>,
    /// Put no random words before each real prompt, though a cache then helps its repeats
    #[arg(long, requires = "prompts")]
    verbatim: bool,
    /// Tokens in a message: 512, 256..1024 or lognormal:512
    #[arg(long, value_name = "LENGTHS", default_value = "512")]
    input: Lengths,
    /// Tokens in a reply
    #[arg(long, value_name = "LENGTHS", default_value = "128")]
    output: Lengths,
    /// The share of each first message that all have in common
    #[arg(long, value_name = "RATIO", default_value_t = 0.0)]
    shared_prefix: f64,
    /// Requests in a conversation
    #[arg(long, value_name = "N", default_value_t = 1)]
    turns: u32,
    /// In each run [default: 8 a client and at least 16; 200 at a rate; 500 in a search; a whole trace]
    #[arg(long, value_name = "N")]
    requests: Option<u32>,
    /// Requests to each target that are not measured
    #[arg(long, value_name = "N", default_value_t = 3)]
    warm_up: u32,
    #[arg(long, value_name = "N", default_value_t = 3)]
    repeats: u32,
    /// Sent with the seed; engine sends neither, and leaves sampling to each engine
    #[arg(long, value_name = "T|engine", default_value = "0", value_parser = parse_temperature)]
    temperature: Temperature,
    /// Of sampling, lengths and arrivals; the text is always new
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Latency targets [default: ttft=2s,tpot=100ms]
    #[arg(long, value_name = "KEY=VALUE,...")]
    slo: Option<SloPatch>,
    /// For one whole reply
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    /// Use /v1/completions, and so no chat template
    #[arg(long)]
    completions: bool,
    /// Do not send ignore_eos, for a server that refuses it
    #[arg(long)]
    no_ignore_eos: bool,
}

/// `None` leaves sampling to the engine.
#[derive(Clone)]
struct Temperature(Option<f64>);

fn parse_temperature(text: &str) -> Result<Temperature, &'static str> {
    match text.parse::<f64>() {
        Ok(value) if value.is_finite() && value >= 0.0 => Ok(Temperature(Some(value))),
        _ if text == "engine" => Ok(Temperature(None)),
        _ => Err("write a number from 0 up, or engine"),
    }
}

impl What {
    pub fn into_spec(self, vary: Vec<String>) -> anyhow::Result<Spec> {
        let Self { input, output, shared_prefix, turns, max_tokens, trace_unit: unit, .. } = self;
        let load = match () {
            () if self.search => Some(Load::Search),
            () if !self.concurrency.is_empty() => Some(Load::Concurrency(self.concurrency)),
            () if !self.rate.is_empty() => Some(Load::Rate(self.rate)),
            () if !self.speed.is_empty() => Some(Load::Speed(self.speed)),
            () => self.trace.is_some().then(|| Load::Speed(vec![1.0])),
        };
        Ok(Spec {
            targets: targets::new(&self.url, &self.model, &self.label)?,
            completions: self.completions,
            tokenizer: self.tokenizer,
            stops_at_plateau: load.is_none(),
            load: load.unwrap_or(Load::Concurrency(SWEEP.into())),
            workload: match (self.trace, self.prompts) {
                (Some(path), _) => {
                    Workload::Trace { path: std::path::absolute(path)?, max_tokens, unit }
                }
                (None, Some(path)) => Workload::Prompts {
                    path: std::path::absolute(path)?,
                    output,
                    verbatim: self.verbatim,
                },
                (None, None) => Workload::Generated { input, output, shared_prefix, turns },
            },
            requests: self.requests,
            warm_up: self.warm_up,
            repeats: self.repeats,
            seed: self.seed,
            temperature: self.temperature.0,
            vary,
            slo: self.slo.unwrap_or_default().over(Slo::default()).into(),
            timeout_s: self.timeout.as_secs_f64(),
            ignore_eos: !self.no_ignore_eos,
        })
    }
}
