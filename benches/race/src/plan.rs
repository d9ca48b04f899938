//! From the command line to the runs that are still to do. Bad input fails here, before any run.

use std::sync::Arc;

use anyhow::{Context, ensure};
use tailwise_workload::Trace;

use crate::args::Args;
use crate::case::{self, Case};
use crate::contender::{Contender, Program};
use crate::heat::Heat;
use crate::results::{Outcome, Point};

const MOST_TOKENS: u32 = 16_000;

/// Longest first, so that parallel runs end together.
pub fn heats(args: &Args, done: &[Outcome]) -> anyhow::Result<Vec<Heat>> {
    let mut heats: Vec<Heat> = Vec::new();
    for case in cases(args)? {
        let trace = Arc::new(trace(args, &case)?);
        let rates = if args.rates.is_empty() { &case.rates } else { &args.rates };
        ensure!(!rates.is_empty(), "{} has no standard rates; give --rates", case.name);
        let contenders = match args.contenders.is_empty() {
            true => Contender::standard(&case.fleet)?,
            false => args.contenders.clone(),
        };
        for contender in contenders {
            let (binary, build) = args.binaries.locate(contender.program)?;
            for &rate in rates {
                let point = Point {
                    case: case.name.clone(),
                    contender: contender.to_string(),
                    build: build.clone(),
                    rate,
                    // smg polls its backends' load in real time, and a fast clock blinds it.
                    speed: if contender.program == Program::Smg { 1.0 } else { args.speed },
                    requests: args.requests.get(),
                    seed: args.seed,
                };
                let trusted = done.iter().filter(|it| !it.timeliness.starved).map(|it| &it.point);
                if trusted.chain(heats.iter().map(|it| &it.point)).all(|known| *known != point) {
                    heats.push(Heat {
                        point,
                        contender,
                        binary: binary.clone(),
                        engines: contender.engines(&case.fleet)?.to_vec(),
                        trace: Arc::clone(&trace),
                        give_up: args.give_up / 100.0,
                    });
                }
            }
        }
    }
    let pace = |heat: &Heat| heat.point.rate * heat.point.speed;
    heats.sort_by(|a, b| pace(a).total_cmp(&pace(b)));
    Ok(heats)
}

fn cases(args: &Args) -> anyhow::Result<Vec<Case>> {
    if !args.case.is_empty() {
        return Ok(args.case.clone());
    }
    let mut cases: Vec<Case> =
        case::STANDARD.map(str::parse).into_iter().collect::<Result<_, _>>()?;
    cases.retain(|case| args.trace.iter().any(|(name, _)| *name == case.trace));
    ensure!(!cases.is_empty(), "no trace is named chat, agent or short; give --case");
    Ok(cases)
}

fn trace(args: &Args, case: &Case) -> anyhow::Result<Trace> {
    let (_, path) = (args.trace.iter().find(|(name, _)| *name == case.trace))
        .with_context(|| format!("{} needs --trace {}=PATH", case.name, case.trace))?;
    let wanted = args.requests.get();
    let trace = Trace::read(path)?.first_fitting(wanted, MOST_TOKENS).scattered(args.seed);
    let found = trace.calls.len();
    ensure!(
        found == wanted,
        "{} has only {found} requests of at most {MOST_TOKENS} tokens; lower --requests",
        path.display()
    );
    Ok(trace)
}
