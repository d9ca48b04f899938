//! `tailwise plan`

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use tailwise_analysis::{Key, Selection};
use tailwise_config::SloPatch;
use tailwise_core::{OnOverload, Policy, Record, parse_duration};
use tailwise_sim::plan::{Change, Demand, Fleet, Hardware, History, Memory, Model, Sizing, Usage};
use tailwise_workload::Recording;

use crate::bench::read_all;
use crate::report::PageFormat as Format;
use crate::select::{SelectArgs, warn_of};

/// A sizing keeps so many of the latest records in memory, at about half a KiB each.
const SIZING_RECORDS: usize = 100_000;
/// A person who pauses for longer is not active.
const LONGEST_THINK_TIME: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// How to print the plan
    #[arg(long, value_enum, default_value = "table", global = true)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Whether the fleet holds some people or requests at once, and how many of which backend would
    Size(SizeArgs),
    /// Replay recorded traffic in the simulator, with more of it or on another fleet
    WhatIf(WhatIfArgs),
    /// Split a GPU's memory into weights, KV cache and headroom
    Memory(MemoryArgs),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("who").args(["users", "people", "busy_hour"]).required(true))]
struct SizeArgs {
    /// Requests at once
    #[arg(long, value_name = "N", requires = "per_user", conflicts_with = "think_time")]
    users: Option<NonZeroU32>,
    /// People, who think between requests
    #[arg(long, value_name = "N")]
    people: Option<NonZeroU32>,
    /// The share of them who are active at once in the busy hour [default: 1]
    #[arg(long, value_name = "RATIO", conflicts_with_all = ["users", "busy_hour"])]
    busy_share: Option<f64>,
    /// As many people as were active in the journal's busy hour, or so many times that
    #[arg(long, value_name = "FACTOR", num_args = 0..=1, default_missing_value = "1", conflicts_with = "bench")]
    busy_hour: Option<f64>,
    /// The mean pause from a reply to the person's next request [default: the journal's]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    think_time: Option<Duration>,
    /// Output tokens a second for each of them
    #[arg(long, value_name = "TOK/S")]
    per_user: Option<f64>,
    /// Use the targets of bench results as the fleet, and no journal
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "SelectArgs")]
    bench: Vec<PathBuf>,
    #[command(flatten)]
    select: SelectArgs,
}

#[derive(clap::Args)]
struct WhatIfArgs {
    /// Times the recorded rate
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    scale: f64,
    /// More of a recorded or benchmarked backend; repeatable
    #[arg(long, value_name = "NAME[=COUNT]", value_parser = parse_addition)]
    add: Vec<(String, usize)>,
    /// Without this backend; repeatable
    #[arg(long, value_name = "NAME")]
    remove: Vec<String>,
    /// A backend's context, if not the recorded one; repeatable
    #[arg(long, value_name = "NAME=TOKENS", value_parser = parse_context)]
    context: Vec<(String, u32)>,
    /// Bench results, whose targets can be added
    #[arg(long, value_name = "FILE", num_args = 1..)]
    bench: Vec<PathBuf>,
    /// Other targets than the recorded ones
    #[arg(long, value_name = "KEY=VALUE,...")]
    slo: Option<SloPatch>,
    /// The policy that the gateway runs
    #[arg(long, value_name = "NAME", default_value = "slo")]
    policy: Policy,
    /// And its answer to overload
    #[arg(long, value_name = "NAME", default_value = "defer")]
    on_overload: OnOverload,
    /// How many of the latest requests to replay
    #[arg(long, value_name = "N", default_value = "5000")]
    requests: NonZeroU32,
    #[command(flatten)]
    select: SelectArgs,
}

#[derive(clap::Args)]
struct MemoryArgs {
    /// A Hub id, a model's folder, its config.json, or a GGUF file
    model: String,
    /// One GPU's memory, such as 24GB, which is 24 GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_gpu_memory)]
    gpu: ByteSize,
    /// GPUs that share the model
    #[arg(long, value_name = "N", default_value = "1")]
    gpus: NonZeroU32,
    /// The share of the memory that the engine may take
    #[arg(long, value_name = "RATIO", default_value_t = 0.9)]
    utilization: f64,
    /// For activations and the runtime, on each GPU
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    overhead: ByteSize,
    /// Of each weight but the embeddings [default: as the model's files say]
    #[arg(long, value_name = "BITS")]
    weight_bits: Option<f64>,
    /// The size of all the weights, for a model whose files do not tell
    #[arg(long, value_name = "SIZE", conflicts_with = "weight_bits")]
    weights: Option<ByteSize>,
    /// What one request keeps over all the GPUs, for a model whose files do not tell
    #[arg(long, value_name = "SIZE", conflicts_with = "kv_bits")]
    cache_per_request: Option<ByteSize>,
    /// Of each value in the KV cache
    #[arg(long, value_name = "BITS", default_value_t = 16.0)]
    kv_bits: f64,
    /// Tokens of one request [default: the model's most]
    #[arg(long, value_name = "N")]
    context: Option<NonZeroU32>,
}

fn parse_addition(text: &str) -> Result<(String, usize), String> {
    let Some((name, count)) = text.rsplit_once('=') else { return Ok((text.into(), 1)) };
    Ok((name.into(), count.parse().map_err(|_| "write NAME, or NAME=2 for two of it")?))
}

fn parse_context(text: &str) -> Result<(String, u32), String> {
    let parsed = text
        .rsplit_once('=')
        .and_then(|(name, tokens)| Some((name.into(), tokens.parse::<NonZeroU32>().ok()?.get())));
    parsed.ok_or_else(|| "write NAME=TOKENS, such as big=32768".into())
}

/// Memory is sold in powers of two, whichever way the unit is spelt.
fn parse_gpu_memory(text: &str) -> Result<ByteSize, String> {
    let text = text.trim().to_lowercase();
    let stem = text.strip_suffix('b').unwrap_or(&text);
    if stem.ends_with(['m', 'g', 't']) { format!("{stem}ib").parse() } else { text.parse() }
}

pub fn run(Args { command, format }: Args) -> anyhow::Result<()> {
    match command {
        Command::Size(args) => size(args, format),
        Command::WhatIf(args) => what_if(args, format),
        Command::Memory(args) => memory(&args, format),
    }
}

fn size(args: SizeArgs, format: Format) -> anyhow::Result<()> {
    let is_positive = |number: f64| number > 0.0 && number.is_finite();
    ensure!(args.per_user.is_none_or(is_positive), "--per-user must be above zero");
    ensure!(args.busy_hour.is_none_or(is_positive), "--busy-hour must be above zero");
    let busy_share = args.busy_share.unwrap_or(1.0);
    ensure!(busy_share > 0.0 && busy_share <= 1.0, "--busy-share must be above 0 and at most 1");
    ensure!(args.think_time <= Some(LONGEST_THINK_TIME), "--think-time must be at most 1h");

    let (selection, mut usage) = (args.select.into_selection()?, Usage::default());
    ensure!(
        !filters_by(&selection, Key::Tenant) && !filters_by(&selection, Key::Arm),
        "a part of a backend's requests does not show its limit; leave out --tenant and --arm"
    );
    let fleet = if args.bench.is_empty() {
        let records = latest(&selection, SIZING_RECORDS, false, |record| usage.add(record))?;
        if filters_by(&selection, Key::Backend) {
            Fleet::of_all(&records)
        } else {
            Fleet::of_present(&records)
        }
    } else {
        Fleet::of_bench(&bench_records(&args.bench)?)
    }?;
    let speed = args.per_user.unwrap_or(0.0);
    let demand = if let Some(users) = args.users {
        Demand { users: users.get(), speed, think_time: None, busy_hour: None }
    } else {
        // No one of several journals has every turn of a conversation.
        let recorded = usage.think_time().filter(|_| selection.data_dirs.len() == 1);
        let think_time = args.think_time.or(recorded).context(
            "give --think-time, such as 30s; it is read only from one journal with 100 follow-up requests",
        )?;
        let (people, busy_hour) = match args.people {
            Some(people) => (f64::from(people.get()) * busy_share, None),
            None => {
                let hour = usage
                    .busy_hour()
                    .context("no hour of the journal has 50 requests; give --people")?;
                (hour.people(think_time) * args.busy_hour.unwrap_or(1.0), Some(hour))
            }
        };
        Demand {
            users: (people.round() as u32).max(1),
            speed,
            think_time: Some(think_time),
            busy_hour,
        }
    };
    let sizing = Sizing::new(demand, fleet)?;
    format.print(&sizing, sizing.to_page())
}

fn what_if(args: WhatIfArgs, format: Format) -> anyhow::Result<()> {
    let selection = args.select.into_selection()?;
    let records = latest(&selection, args.requests.get() as usize, true, |_| {})?;
    let slo = args.slo.unwrap_or_default().over(
        records.iter().rfind(|record| !record.batch).map(|record| record.slo).unwrap_or_default(),
    );
    let history = History {
        records,
        is_fleet_named: filters_by(&selection, Key::Backend),
        measured: bench_records(&args.bench)?,
        policy: args.policy,
        on_overload: args.on_overload,
    };
    let contexts = args.context.into_iter().collect();
    let change = Change { scale: args.scale, add: args.add, remove: args.remove, contexts, slo };
    let forecast = history.forecast(&change)?;
    format.print(&forecast, forecast.to_page())
}

fn filters_by(selection: &Selection, key: Key) -> bool {
    selection.filters.iter().any(|(filtered, _)| *filtered == key)
}

/// The last `count` requests for generation, in order of arrival. `see` is shown every one.
fn latest(
    selection: &Selection,
    count: usize,
    prefix_hashes: bool,
    mut see: impl FnMut(&Record),
) -> anyhow::Result<Vec<Record>> {
    let mut records = Vec::new();
    let keep_latest = |records: &mut Vec<Record>| {
        records.sort_by_key(|record| record.arrived_at);
        records.drain(..records.len().saturating_sub(count));
    };
    let missing = selection.each_as_asked(prefix_hashes, |record| {
        records.extend(Some(record).filter(Recording::wants).inspect(&mut see));
        if records.len() >= 2 * count {
            keep_latest(&mut records);
        }
        anyhow::Ok(())
    })?;
    warn_of(&missing);
    keep_latest(&mut records);
    Ok(records)
}

/// One machine must not count twice, nor two machines as one.
fn bench_records(files: &[PathBuf]) -> anyhow::Result<Vec<Record>> {
    let (mut records, mut seen) = (Vec::new(), HashSet::new());
    for (file, results) in read_all(files)? {
        for target in &results.spec.targets {
            let place = format!("{} {:?} {:?}", target.url, target.model, target.labels);
            ensure!(
                seen.insert(target.name.clone()) && seen.insert(place),
                "{file} has {} as an earlier result does; give one of them",
                target.name
            );
        }
        records.extend(results.records());
    }
    Ok(records)
}

fn memory(args: &MemoryArgs, format: Format) -> anyhow::Result<()> {
    let sizes = [
        ("--gpu", Some(args.gpu)),
        ("--overhead", Some(args.overhead).filter(|size| size.as_u64() > 0)),
        ("--weights", args.weights),
        ("--cache-per-request", args.cache_per_request),
    ];
    for (flag, size) in sizes {
        ensure!(
            size.is_none_or(|size| size >= ByteSize::mb(1)),
            "{flag} needs a unit, as in 24GiB"
        );
    }
    let hardware = Hardware {
        gpu_bytes: args.gpu.as_u64(),
        gpus: args.gpus.get(),
        utilization: args.utilization,
        overhead_bytes: args.overhead.as_u64(),
        weight_bits: args.weight_bits,
        weights_bytes: args.weights.map(|size| size.as_u64()),
        request_cache_bytes: args.cache_per_request.map(|size| size.as_u64()),
        kv_bits: args.kv_bits,
        context: args.context.map(NonZeroU32::get),
    };
    let memory = Model::read(&args.model).and_then(|model| Memory::of(&model, hardware));
    let memory = memory.with_context(|| args.model.clone())?;
    format.print(&memory, memory.to_page())
}
