//! `tailwise emulate`: emulated engines, served until a signal ends them.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tailwise_core::EngineKind;
use tailwise_emulator::{Emulator, Options, Profile, Script};
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
pub struct Args {
    /// An engine to run; repeat it for several
    #[arg(long = "profile", value_name = "NAME", value_parser = profile_parser())]
    profiles: Vec<Profile>,

    /// A set of engines: mixed (six unlike ones), uniform (six of vllm-4090) or h100 (four of vllm-h100)
    #[arg(long, value_name = "NAME", default_value = "mixed", conflicts_with = "profiles")]
    fleet: String,

    /// The engine that each answers as, in place of its profile's: vllm, llamacpp, ollama, lmdeploy, sglang, tgi or tensorrt-llm
    #[arg(long, value_name = "NAME")]
    engine: Option<EngineKind>,

    /// The first engine's address; the others take the next ports, or any free ones for port 0
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8100")]
    listen: SocketAddr,

    /// The name of the model that every engine serves
    #[arg(long, value_name = "NAME", default_value = Options::DEFAULT_MODEL)]
    model: String,

    /// How many times faster than real time the engines run
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    speed: f64,

    /// Seeds the noise in step times
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Requests that each engine runs at once, in place of its profile's
    #[arg(long, value_name = "N")]
    slots: Option<u32>,

    /// Requests that may wait in each engine before it says that it is busy
    #[arg(long, value_name = "N")]
    max_waiting: Option<u32>,

    /// The most tokens of prompt plus output, in place of the profile's
    #[arg(long, value_name = "TOKENS")]
    context: Option<u32>,

    /// Each engine's KV memory, in place of its profile's
    #[arg(long, value_name = "TOKENS")]
    kv_tokens: Option<u32>,

    /// A JSON list of rules that give replies and tool calls in place of filler
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
}

/// Parses from a list of names, so that `--help` shows them.
fn profile_parser() -> impl clap::builder::TypedValueParser<Value = Profile> {
    use clap::builder::{PossibleValuesParser, TypedValueParser};
    PossibleValuesParser::new(Profile::ALL.map(|profile| profile.name)).try_map(|name| name.parse())
}

pub fn run(args: Args) -> anyhow::Result<()> {
    tokio::runtime::Runtime::new().context("cannot start the runtime")?.block_on(async {
        // Handlers are installed before any URL is printed, as a script may signal right after.
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let engines = start(&args).await?;
        announce(&args.model, &engines).context("cannot print the engines' URLs")?;
        tokio::select! {
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}

async fn start(args: &Args) -> anyhow::Result<Vec<(&'static str, Emulator)>> {
    let profiles = match args.profiles.as_slice() {
        [] => Profile::fleet(&args.fleet).context("unknown fleet")?,
        chosen => chosen.to_vec(),
    };
    let script = args.script.as_deref().map(read_script).transpose()?.unwrap_or_default();
    let mut ports = args.listen.port()..=u16::MAX;
    let mut engines = Vec::new();
    for (profile, index) in profiles.into_iter().zip(0..) {
        let mut address = args.listen;
        if address.port() != 0 {
            address.set_port(ports.next().context("the engines' ports would pass 65535")?);
        }
        let profile = Profile {
            engine: args.engine.unwrap_or(profile.engine),
            max_waiting: args.max_waiting.unwrap_or(profile.max_waiting),
            slots: args.slots.unwrap_or(profile.slots),
            context: args.context.unwrap_or(profile.context),
            kv_tokens: args.kv_tokens.unwrap_or(profile.kv_tokens),
            ..profile
        };
        let seed = args.seed.wrapping_add(index);
        let (model, script) = (args.model.clone(), script.clone());
        let options = Options { model, speed: args.speed, seed, script, ..Options::new(profile) };
        engines.push((profile.name, Emulator::start(address, options).await?));
    }
    Ok(engines)
}

fn read_script(path: &Path) -> anyhow::Result<Script> {
    let context = || format!("cannot read the script {}", path.display());
    std::fs::read_to_string(path).with_context(context)?.parse().with_context(context)
}

/// Stdout gets only the URLs, for scripts; the rest is for people.
fn announce(model: &str, engines: &[(&str, Emulator)]) -> std::io::Result<()> {
    let (mut out, mut err) = (std::io::stdout(), std::io::stderr());
    let names: Vec<&str> = engines.iter().map(|(name, _)| *name).collect();
    let urls: Vec<String> =
        engines.iter().map(|(_, engine)| format!("http://{}", engine.address())).collect();
    writeln!(
        err,
        "These engines are emulated: their timing is modelled and their text is filler."
    )?;
    writeln!(err, "Serving model {model:?} on {}:", names.join(", "))?;
    writeln!(out, "{}", urls.join("\n"))?;
    writeln!(err, "\nTo put the gateway in front of them:")?;
    writeln!(err, "  tailwise serve --backend {}", urls.join(" --backend "))
}
