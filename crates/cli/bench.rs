//! `tailwise bench`

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tailwise_bench::{Lengths, Load, Results, Session, Spec, Summary, TargetSpec, Workload};
use tailwise_config::{BackendUrl, SloPatch};
use tailwise_core::{Slo, parse_duration};
use tailwise_workload::TimeUnit;

use crate::report::Format;
use crate::serve::{Signals, runtime};

const SWEEP: [u32; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];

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
    /// Run the benchmark of a result file again
    Rerun {
        file: PathBuf,
        #[command(flatten)]
        how: How,
    },
    /// Print one result file, or several side by side
    Compare {
        #[arg(required = true)]
        files: Vec<PathBuf>,
        #[arg(long, value_enum, default_value = "table")]
        format: Format,
    },
}

#[derive(clap::Args)]
struct How {
    /// The environment variable that holds the API key; with several servers, one for each that needs it
    #[arg(long, value_name = "[NAME=]VARIABLE")]
    api_key_env: Vec<String>,
    /// The result file, which must not exist [default: bench-TIME.json]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// How to print the figures
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("load").args(["concurrency", "rate", "speed", "search"]))]
struct What {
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
    /// Of the lengths and arrivals; the text is always new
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

pub fn run(args: Args) -> anyhow::Result<()> {
    match args.command {
        None => measure(args.what.into_spec()?, None, args.how),
        Some(Command::Rerun { file, how }) => {
            let earlier = Results::read(&file)?;
            measure(earlier.spec.clone(), Some(&earlier), how)
        }
        Some(Command::Compare { files, format }) => show(&read_all(&files)?, format),
    }
}

pub fn read_all(files: &[PathBuf]) -> anyhow::Result<Vec<(String, Results)>> {
    files.iter().map(|file| Ok((file.display().to_string(), Results::read(file)?))).collect()
}

fn measure(spec: Spec, earlier: Option<&Results>, how: How) -> anyhow::Result<()> {
    let keys = key_variables(&how.api_key_env, &spec.targets)?;
    let out = reserve(how.out)?;
    let result = measure_into(&out, spec, earlier, &keys, how.format);
    if fs::metadata(&out).is_ok_and(|file| file.len() == 0) {
        let _ = fs::remove_file(&out);
    }
    result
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

/// Maps target names to environment variables. A variable given without a target name is accepted
/// only if that cannot send the key to a second server.
pub fn key_variables(
    flags: &[String],
    targets: &[TargetSpec],
) -> anyhow::Result<BTreeMap<String, String>> {
    let server = |target: &TargetSpec| {
        target.url.parse().ok().map(|url: BackendUrl| (url.tls, url.host, url.port))
    };
    let is_one_server = targets.windows(2).all(|pair| server(&pair[0]) == server(&pair[1]));
    let names: Vec<_> = targets.iter().map(|target| target.name.as_str()).collect();
    let mut variables = BTreeMap::new();
    for flag in flags {
        let (owners, variable) = match flag.rsplit_once('=') {
            Some((name, variable)) if names.contains(&name) => (vec![name], variable),
            None if is_one_server => (names.clone(), flag.as_str()),
            _ => bail!(
                "say whose key it is: write --api-key-env NAME=VARIABLE, with one of {names:?}"
            ),
        };
        for name in owners {
            let earlier = variables.insert(name.to_owned(), variable.to_owned());
            ensure!(earlier.is_none(), "--api-key-env: {name} is given two keys");
        }
    }
    Ok(variables)
}

fn measure_into(
    out: &Path,
    spec: Spec,
    earlier: Option<&Results>,
    keys: &BTreeMap<String, String>,
    format: Format,
) -> anyhow::Result<()> {
    let command = std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    let session = Session::new(spec, command, out.into())?;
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
    let is_complete = results.complete;
    show(&[(String::new(), results)], format)?;
    let _ = writeln!(std::io::stderr(), "The result is in {}.", out.display());
    ensure!(is_complete, "interrupted; the figures are of what had been measured");
    Ok(())
}

fn show(files: &[(String, Results)], format: Format) -> anyhow::Result<()> {
    let summary = Summary::of(files)?;
    format.print(&summary, &summary.rows(), || summary.to_page())
}

impl What {
    fn into_spec(self) -> anyhow::Result<Spec> {
        let Self { input, output, shared_prefix, turns, max_tokens, trace_unit: unit, .. } = self;
        let load = match () {
            () if self.search => Some(Load::Search),
            () if !self.concurrency.is_empty() => Some(Load::Concurrency(self.concurrency)),
            () if !self.rate.is_empty() => Some(Load::Rate(self.rate)),
            () if !self.speed.is_empty() => Some(Load::Speed(self.speed)),
            () => self.trace.is_some().then(|| Load::Speed(vec![1.0])),
        };
        Ok(Spec {
            targets: targets(&self.url, &self.model, &self.label)?,
            completions: self.completions,
            tokenizer: self.tokenizer,
            stops_at_plateau: load.is_none(),
            load: load.unwrap_or(Load::Concurrency(SWEEP.into())),
            workload: match self.trace {
                Some(path) => {
                    Workload::Trace { path: std::path::absolute(path)?, max_tokens, unit }
                }
                None => Workload::Generated { input, output, shared_prefix, turns },
            },
            requests: self.requests,
            warm_up: self.warm_up,
            repeats: self.repeats,
            seed: self.seed,
            slo: self.slo.unwrap_or_default().over(Slo::default()).into(),
            timeout_s: self.timeout.as_secs_f64(),
            ignore_eos: !self.no_ignore_eos,
        })
    }
}

pub fn targets(
    urls: &[String],
    models: &[String],
    labels: &[String],
) -> anyhow::Result<Vec<TargetSpec>> {
    ensure!(
        models.len() <= 1 || models.len() == urls.len(),
        "give --model once, or once for each --url"
    );
    let target = |(at, text): (usize, &String)| {
        let (name, url) = text.split_once('=').filter(|(name, _)| !name.contains('/')).unzip();
        let url: BackendUrl = url.unwrap_or(text).parse().map_err(|why: String| {
            anyhow!("--url: {}", why.replace("as api_key", "with --api-key-env"))
        })?;
        let name = name.map_or_else(|| url.short_name(), Into::into);
        ensure!(tailwise_config::is_name(&name), "--url: write NAME=URL with a printable name");
        let model = models.get(at).or(models.first()).cloned();
        Ok(TargetSpec { name, url: url.to_string(), model, labels: Default::default() })
    };
    let mut targets: Vec<_> = urls.iter().enumerate().map(target).collect::<Result<_, _>>()?;
    for label in labels {
        let (key, value) = label.split_once('=').context("write --label KEY=VALUE")?;
        let (owner, key) =
            key.rsplit_once(':').map_or((None, key), |(owner, key)| (Some(owner), key));
        let mut owners = targets
            .iter_mut()
            .filter(|target| owner.is_none_or(|owner| target.name == owner))
            .peekable();
        ensure!(owners.peek().is_some(), "--label {label}: no --url has that name");
        owners.for_each(|target| drop(target.labels.insert(key.into(), value.into())));
    }
    Ok(targets)
}
