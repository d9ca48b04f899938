//! From the command line to the runs that are still to do. Bad input fails here, before any run.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::value_parser;
use tailwise_emulator::Profile;
use tailwise_workload::{Conversations, Trace};

use super::heat::{Heat, Outcome, Point};
use crate::args::parse_results;
use crate::binaries::Binaries;
use crate::contender::Contender;

const STANDARD_CONTENDERS: &str =
    "tailwise,tailwise:prefix,haproxy,smg,vllm-router:programs,vllm-router:calibrated";
/// The agent trace holds its prompts at an eighth of their recorded length.
const PROMPT_SCALE: u32 = 8;
/// More than a standard run gets through.
const GENERATED_CONVERSATIONS: usize = 500;
/// Room in the context for a real chat template, which is longer than the emulator's.
const TEMPLATE_TOKENS: u32 = 64;

#[derive(clap::Args)]
pub struct Args {
    /// A Mooncake JSONL file of agents' sessions [default: generated conversations]
    #[arg(long, value_name = "PATH")]
    trace: Option<PathBuf>,
    /// How many work at once, in each run
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "12,16,20,32,64")]
    #[arg(value_parser = value_parser!(u16).range(1..=4096))]
    agents: Vec<u16>,
    /// As in the open loop
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', default_value = STANDARD_CONTENDERS)]
    contenders: Vec<Contender>,
    #[command(flatten)]
    binaries: Binaries,
    /// How many of the h100 fleet's engines serve
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u8).range(1..=4))]
    engines: u8,
    /// Serves with real vLLM in timed steps, from the folder of tests/real/engines/install.sh
    #[arg(long, value_name = "DIR")]
    vllm: Option<PathBuf>,
    /// Of each run; the first quarter is warm-up
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = value_parser!(u16).range(1..))]
    seconds: u16,
    /// A run for each; it seeds the emulated engines' noise
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "0")]
    seeds: Vec<u64>,
    /// Runs at a time
    #[arg(long, value_name = "N", default_value = "15")]
    pub parallel: NonZeroUsize,
    /// Results are appended here, and the chart goes beside it as .svg
    #[arg(long, value_name = "FILE", default_value = "target/agents.jsonl")]
    #[arg(value_parser = parse_results)]
    pub results: PathBuf,
    /// Runs nothing, and reports the results so far
    #[arg(long)]
    pub report_only: bool,
}

pub fn heats(args: &Args, done: &[Outcome]) -> anyhow::Result<Vec<Heat>> {
    let mut fleet = Profile::fleet("h100")?;
    fleet.truncate(args.engines.into());
    let (traffic, conversations) = conversations(args, &fleet)?;
    let (conversations, vllm) = (Arc::new(conversations), vllm_folder(args)?);
    let kind = if vllm.is_some() { "real vLLM in timed steps" } else { "emulated" };
    let case = format!("{traffic} on {} x h100 ({kind}, {} s)", fleet.len(), args.seconds);

    let mut heats: Vec<Heat> = Vec::new();
    for &contender in &args.contenders {
        let (binary, build) = args.binaries.locate(contender.program)?;
        for (&agents, &seed) in
            args.agents.iter().flat_map(|agents| args.seeds.iter().map(move |seed| (agents, seed)))
        {
            let (case, build) = (case.clone(), build.clone());
            let point = Point { case, contender: contender.to_string(), build, agents, seed };
            let trusted = done.iter().filter(|it| !it.timeliness.starved).map(|it| &it.point);
            if trusted.chain(heats.iter().map(|it| &it.point)).all(|known| *known != point) {
                heats.push(Heat {
                    point,
                    contender,
                    binary: binary.clone(),
                    engines: contender.engines(&fleet)?.to_vec(),
                    vllm: vllm.clone(),
                    conversations: Arc::clone(&conversations),
                    duration: Duration::from_secs(args.seconds.into()),
                });
            }
        }
    }
    Ok(heats)
}

/// With their name. They are the same for every seed, so that any two runs compare.
fn conversations(args: &Args, fleet: &[Profile]) -> anyhow::Result<(String, Conversations)> {
    let context = fleet[0].context - TEMPLATE_TOKENS;
    let Some(path) = &args.trace else {
        let generated = Conversations::generate(GENERATED_CONVERSATIONS, context, 0);
        return Ok(("generated conversations".into(), generated));
    };
    let conversations = Conversations::of(&Trace::read(path)?, PROMPT_SCALE, context);
    ensure!(
        !conversations.turns(0).is_empty(),
        "no request of {} fits {context} tokens once its prompt is {PROMPT_SCALE} times as long",
        path.display()
    );
    Ok((path.file_stem().unwrap_or_default().display().to_string(), conversations))
}

fn vllm_folder(args: &Args) -> anyhow::Result<Option<PathBuf>> {
    let Some(folder) = &args.vllm else { return Ok(None) };
    let installed = folder.join("vllm/bin/vllm").metadata().and_then(|_| folder.canonicalize());
    installed.map(Some).with_context(|| {
        format!("no vLLM there; run tests/real/engines/install.sh {} vllm", folder.display())
    })
}
