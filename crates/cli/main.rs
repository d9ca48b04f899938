//! The `tailwise` binary: commands, and nothing else.

mod admin;
mod batch;
mod bench;
mod check;
mod demo;
mod emulate;
mod experiment;
mod explain;
mod export;
mod key;
mod plan;
mod report;
mod select;
mod serve;
mod tenant;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser};
use tailwise_config::without_passwords;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// An OpenAI-compatible gateway for self-hosted LLM engines
#[derive(Parser)]
#[command(name = "tailwise", version)]
enum Command {
    /// Run an emulated fleet, live traffic and the gateway, in one process
    Demo(demo::Args),
    /// Run the gateway
    Serve(Box<serve::Args>),
    /// Validate a config, and say what its backends are and what will hurt
    Check(check::Args),
    /// Change a running gateway: drain, add or remove a backend, stop an arm, reload, upgrade
    Admin(admin::Args),
    /// Say why a request was slow, and where its time went
    Explain(explain::Args),
    /// Print throughput, latency and SLO attainment from the journal
    Report(report::Args),
    /// Print the journal's records, or a trace of them with no text
    Export(export::Args),
    /// Judge an A/B or shadow experiment
    #[command(subcommand)]
    Experiment(experiment::Command),
    /// Run a file in OpenAI's batch format through the gateway, in its idle capacity
    Batch(batch::Args),
    /// Measure OpenAI endpoints: sweeps, rates, an SLO search or a trace
    Bench(Box<bench::Args>),
    /// Tell whether servers give the same answers, and why not
    Verify(Box<verify::Args>),
    /// Size a fleet, forecast it under other traffic, or split a GPU's memory
    Plan(Box<plan::Args>),
    /// Make, change, list or remove the tenants of a running gateway
    Tenant(tenant::Args),
    /// Make, list or revoke tenants' keys
    #[command(subcommand)]
    Key(key::Command),
    /// Run emulated engines
    Emulate(emulate::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// A command ran, and has printed why what it checks does not hold.
#[derive(Debug, thiserror::Error)]
#[error("the check failed")]
struct CheckFailed;

impl CheckFailed {
    /// An error exits with 1, and a wrong command line with 2.
    const STATUS: u8 = 3;
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tailwise", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// Clap quotes a value that it refuses, and under a service manager that goes to a log.
fn exit_with_usage(mut error: clap::Error) -> ! {
    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg] {
        if let Some(ContextValue::String(text)) = error.get(kind) {
            error.insert(kind, ContextValue::String(without_passwords(text)));
        }
    }
    error.exit()
}

fn main() -> ExitCode {
    let command = Command::try_parse().unwrap_or_else(|error| exit_with_usage(error));
    let log = tailwise_gateway::log::install();
    let result = match command {
        Command::Demo(args) => demo::run(args),
        Command::Serve(args) => serve::run(*args),
        Command::Check(args) => check::run(args),
        Command::Admin(args) => admin::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Report(args) => report::run(args),
        Command::Export(args) => export::run(args),
        Command::Experiment(command) => experiment::run(command),
        Command::Batch(args) => batch::run(args),
        Command::Bench(args) => bench::run(*args),
        Command::Plan(args) => plan::run(*args),
        Command::Tenant(args) => tenant::run(args),
        Command::Verify(args) => verify::run(*args),
        Command::Key(command) => key::run(command),
        Command::Emulate(args) => emulate::run(args),
        Command::Completions { shell } => print_completions(shell),
    };
    drop(log);
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<CheckFailed>() => ExitCode::from(CheckFailed::STATUS),
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
