//! `tailwise check`

use std::fmt::Write as _;
use std::io::Write as _;

use tailwise_config::{Backend, Flags};
use tailwise_gateway::{BackendFindings, ModelFindings};

use crate::serve::{Source, runtime};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Only validate the config; contact nothing
    #[arg(long)]
    offline: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (config, _) = args.source.load(Flags::default())?;
    let mut out = String::new();
    let mut errors = 0;
    if args.offline {
        for backend in &config.backends {
            writeln!(out, "backend {} at {}", backend.name, backend.url)?;
        }
        for group in &config.groups {
            writeln!(out, "backends {} from {}", group.name, group.source)?;
        }
        for model in &config.models {
            writeln!(out, "model {}, policy {}", model.name, model.routing.policy)?;
        }
        for tenant in &config.tenants {
            writeln!(out, "tenant {}, keys: {}", tenant.name, tenant.keys.len())?;
        }
        for experiment in &config.experiments {
            writeln!(out, "experiment {} on {}", experiment.name, experiment.model)?;
        }
        writeln!(out, "The config is valid. No backend was contacted.")?;
    } else {
        let runtime = runtime(None)?;
        let (addresses, failures) = runtime.block_on(tailwise_gateway::resolve(&config));
        let config = config.with_members(&addresses);
        let mut findings = runtime.block_on(tailwise_gateway::check(&config));
        let unresolved =
            failures.iter().map(|(host, cause)| format!("cannot resolve {host}: {cause}"));
        findings.errors.splice(..0, unresolved);
        for (backend, found) in config.backends.iter().zip(&findings.backends) {
            print_backend(&mut out, backend, found)?;
        }
        findings.models.iter().try_for_each(|model| print_model(&mut out, model))?;
        findings.warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))?;
        findings.errors.iter().try_for_each(|error| writeln!(out, "error: {error}"))?;
        errors = findings.errors.len();
        if errors == 0 {
            writeln!(out, "The config is valid and usable.")?;
        }
    }
    // The exit status carries the result, so a closed stdout is no error.
    let _ = std::io::stdout().write_all(out.as_bytes());
    anyhow::ensure!(errors == 0, "the config is valid, but not usable as it stands");
    Ok(())
}

fn print_backend(out: &mut String, backend: &Backend, found: &BackendFindings) -> std::fmt::Result {
    writeln!(out, "backend {} at {}", backend.name, backend.url)?;
    let Ok(facts) = &found.facts else { return writeln!(out, "  down\n") };
    writeln!(
        out,
        "  engine     {} (version {})",
        facts.engine,
        or_unknown(facts.version.as_ref())
    )?;
    writeln!(out, "  slots      {}", or_unknown(facts.slots))?;
    writeln!(out, "  KV tokens  {}", or_unknown(facts.kv_tokens))?;
    let load = found.load.map(|load| format!("{} running, {} waiting", load.running, load.waiting));
    writeln!(out, "  load       {}", or_unknown(load))?;
    for model in &facts.models {
        let state = if model.unloaded { ", not loaded" } else { "" };
        writeln!(out, "  model      {} (context {}{state})", model.id, or_unknown(model.context))?;
    }
    for (key, value) in &backend.labels {
        writeln!(out, "  label      {key} = {value:?}")?;
    }
    writeln!(out)
}

fn print_model(out: &mut String, model: &ModelFindings) -> std::fmt::Result {
    writeln!(out, "model {}, policy {}", model.name, model.policy)?;
    writeln!(out, "  tokens     {}", model.tokenizer.as_deref().unwrap_or("estimated"))?;
    for (backend, own_name, context) in &model.members {
        writeln!(out, "  backend    {backend} as {own_name} (context {})", or_unknown(*context))?;
    }
    writeln!(out)
}

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "unknown".into(), |value| value.to_string())
}
