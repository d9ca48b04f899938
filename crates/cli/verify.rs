//! `tailwise verify`

use std::collections::HashSet;
use std::io::Write;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use clap::error::ErrorKind;
use tailwise_config::{Backend, Config, Flags};
use tailwise_core::parse_duration;
use tailwise_verify::{DEFAULT_TOLERANCE, Pool, Settings, Target, Verdict, verify};
use tailwise_workload::Prompt;

use crate::bench::targets;
use crate::serve::runtime;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("servers").args(["url", "config"]).required(true))]
pub struct Args {
    /// A server; give two or more, the reference first
    #[arg(long, value_name = "[NAME=]URL")]
    url: Vec<String>,
    /// Compare the backends of every pool in this config
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Once for all, or once for each --url [default: the only one listed]; with --config, only these pools
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// The backend that the others are held against [default: a pool's first by name]
    #[arg(long, value_name = "BACKEND", conflicts_with = "url")]
    reference: Option<String>,
    /// The environment variable that holds the API key; with several servers, one for each that needs it
    #[arg(long, value_name = "[NAME=]VARIABLE", conflicts_with = "config")]
    api_key_env: Vec<String>,
    /// Also send requests to hosted APIs, which charge for them
    #[arg(long)]
    hosted: bool,
    /// The largest gap in log-probability that counts as the same
    #[arg(long, value_name = "NATS", default_value_t = DEFAULT_TOLERANCE, value_parser = parse_tolerance)]
    tolerance: f64,
    /// Your own prompts too: JSONL with prompt or messages, and expected if known; or one a line
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// How many of the file's prompts to send
    #[arg(long, value_name = "N", default_value = "100", requires = "prompts")]
    max_prompts: NonZeroUsize,
    /// The output limit for the file's prompts
    #[arg(long, value_name = "N", default_value = "32", requires = "prompts")]
    max_tokens: NonZeroU32,
    /// How long to wait for one reply
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    timeout: Duration,
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    #[value(alias = "text")]
    Table,
    Json,
}

fn parse_tolerance(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("write a number from 0 up, such as 0.15")
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if args.url.len() == 1 {
        let usage = "give --url twice or more: the reference, and each server to compare with it\n";
        clap::Error::raw(ErrorKind::TooFewValues, usage).exit();
    }
    let settings = Settings {
        tolerance: args.tolerance,
        timeout: args.timeout,
        own_prompts: own_prompts(&args)?,
        max_tokens: args.max_tokens.get(),
    };
    let report = runtime(None)?.block_on(async {
        let (pools, unreachable) = match &args.config {
            Some(path) => pools_of_config(path, &args).await?,
            None => (vec![Pool::of_targets(targets_of(&args)?, args.hosted).await?], Vec::new()),
        };
        if let Format::Table = args.format {
            let _ = writeln!(std::io::stderr(), "Asking each server. This takes about a minute.");
        }
        anyhow::Ok(verify(&pools, unreachable, &settings).await)
    })?;
    let text = match args.format {
        Format::Table => report.to_text(),
        Format::Json => serde_json::to_string_pretty(&report)? + "\n",
    };
    // The exit status carries the result, so a closed stdout is no error.
    let _ = std::io::stdout().write_all(text.as_bytes());
    match report.verdict {
        Verdict::Same => Ok(()),
        Verdict::Differs => Err(crate::CheckFailed.into()),
        Verdict::NotCompared => bail!("not every server could be compared"),
        Verdict::Skipped | Verdict::Reference => bail!("no pool has two backends to compare"),
    }
}

fn own_prompts(args: &Args) -> anyhow::Result<Vec<Prompt>> {
    let Some(path) = &args.prompts else { return Ok(Vec::new()) };
    let (mut prompts, most) = (Prompt::read_all(path)?, args.max_prompts.get());
    if prompts.len() > most {
        let all = prompts.len();
        let _ = writeln!(
            std::io::stderr(),
            "Sending the first {most} of {all} prompts (--max-prompts)."
        );
        prompts.truncate(most);
    }
    Ok(prompts)
}

fn targets_of(args: &Args) -> anyhow::Result<Vec<Target>> {
    let specs = targets::new(&args.url, &args.model, &[])?;
    let keys = targets::key_variables(&args.api_key_env, &specs)?;
    let (mut names, mut targets) = (HashSet::new(), Vec::new());
    for spec in specs {
        let name = spec.name;
        ensure!(names.insert(name.clone()), "two servers are named {name}; write --url NAME=URL");
        let key = keys.get(&name).map(String::as_str);
        let backend = spec.url.parse().and_then(|url| Backend::for_client(url, key));
        let backend = backend.map_err(|why| anyhow!("{name}: {why}"))?;
        targets.push(Target { backend: Backend { name, ..backend }, model: spec.model });
    }
    Ok(targets)
}

async fn pools_of_config(path: &Path, args: &Args) -> anyhow::Result<(Vec<Pool>, Vec<String>)> {
    let config = Config::load(path, &Flags::default())?;
    let (addresses, unresolved) = tailwise_gateway::resolve(&config).await;
    let config = config.with_members(&addresses);
    let reference = args.reference.as_deref();
    if let Some(name) = reference {
        let is_known = config.backends.iter().any(|it| it.name == name || it.entry() == name);
        ensure!(is_known, "--reference: the config has no backend {name:?}");
    }
    let served = |backend: &_, facts: &_| tailwise_gateway::served_names(&config, backend, facts);
    let (mut pools, mut unreachable) =
        Pool::of_config(&config, served, reference, args.hosted).await;
    unreachable
        .extend(unresolved.iter().map(|(host, why)| format!("cannot resolve {host}: {why}")));
    for name in &args.model {
        ensure!(
            pools.iter().any(|pool| pool.is_named(name)),
            "--model: no backend serves {name:?}"
        );
    }
    pools.retain(|pool| args.model.is_empty() || args.model.iter().any(|name| pool.is_named(name)));
    Ok((pools, unreachable))
}
