//! `tailwise plan`

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use tailwise_analysis::{Curve, Key, Report};
use tailwise_config::SloPatch;
use tailwise_core::{OnOverload, Policy, Record};
use tailwise_sim::plan::{Change, Hardware, History, Memory, Model, Sizing, keep_present};
use tailwise_workload::Recording;

use crate::bench::read_all;
use crate::report::PageFormat as Format;
use crate::select::{SelectArgs, warn_of};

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
    /// Whether the fleet holds some users at some speed, and how many of which backend would
    Size(SizeArgs),
    /// Replay recorded traffic in the simulator, with more of it or on another fleet
    WhatIf(WhatIfArgs),
    /// Split a GPU's memory into weights, KV cache and headroom
    Memory(MemoryArgs),
}

#[derive(clap::Args)]
struct SizeArgs {
    /// Requests at once
    #[arg(long, value_name = "N")]
    users: NonZeroU32,
    /// Output tokens a second for each of them
    #[arg(long, value_name = "TOK/S")]
    per_user: f64,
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
    ensure!(args.per_user > 0.0 && args.per_user.is_finite(), "--per-user must be above zero");
    let (curves, notes) = match args.bench.is_empty() {
        true => present_fleet(args.select)?,
        false => (Report::from_records(bench_records(&args.bench)?, &[])?.curves, Vec::new()),
    };
    ensure!(
        !curves.is_empty(),
        "no backend has been measured; widen the period, and leave out --tenant and --arm"
    );
    let mut sizing = Sizing::new(args.users.get(), args.per_user, &curves);
    sizing.notes = notes;
    format.print(&sizing, sizing.to_page())
}

fn present_fleet(select: SelectArgs) -> anyhow::Result<(Vec<Curve>, Vec<String>)> {
    let Report { groups, mut curves, missing, .. } =
        Report::build(&select.into_selection()?, &[Key::Model])?;
    warn_of(&missing);
    let generating = groups.iter().filter(|row| row.output_tokens > 0);
    let models: Vec<_> = generating.filter_map(|row| row.key(Key::Model)).collect();
    ensure!(
        models.len() <= 1,
        "the traffic is for several models; pick one with --model: {models:?}"
    );
    curves.retain(|curve| curve.total.output_tokens > 0);
    let notes = keep_present(&mut curves);
    Ok((curves, notes))
}

fn what_if(args: WhatIfArgs, format: Format) -> anyhow::Result<()> {
    let (mut records, most) = (Vec::new(), args.requests.get() as usize);
    let keep_latest = |records: &mut Vec<Record>| {
        records.sort_by_key(|record| record.arrived_at);
        records.drain(..records.len().saturating_sub(most));
    };
    let missing = args.select.into_selection()?.each_record(true, |record| {
        records.extend(Some(record).filter(Recording::wants));
        if records.len() >= 2 * most {
            keep_latest(&mut records);
        }
        anyhow::Ok(())
    })?;
    warn_of(&missing);
    keep_latest(&mut records);
    let slo =
        args.slo.unwrap_or_default().over(records.last().map(|it| it.slo).unwrap_or_default());
    let measured = bench_records(&args.bench)?;
    let history = History { records, measured, policy: args.policy, on_overload: args.on_overload };
    let forecast =
        history.forecast(&Change { scale: args.scale, add: args.add, remove: args.remove, slo })?;
    format.print(&forecast, forecast.to_page())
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
