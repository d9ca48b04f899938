//! Gives what a benchmark measured to the diagnosis that `check`, `serve` and `report` share.

use tailwise_core::{EngineKind, EngineState};
use tailwise_diagnosis::{Finding, Observation, Preemptions, Subject, diagnose};

use crate::contract::Contract;
use crate::measured::Measured;
use crate::results::Run;
use crate::{Results, Workload};

/// A shorter prefix may fill no block of an engine's cache.
const LONGEST_BLOCK_TOKENS: f64 = 256.0;
/// llama.cpp reuses any prefix, and generated prompts share at least this much if they share any.
const LEAST_SHARED_TOKENS: f64 = 16.0;
/// A later turn repeats at least this share of its prompt, if messages are about equally long.
const HISTORY_SHARE: f64 = 0.5;

/// `runs` are all those of the target of `contract`.
pub(crate) fn subject(
    results: &Results,
    contract: &Contract,
    name: &str,
    runs: &[&Run],
) -> Subject {
    let engine = contract.engine_kind().unwrap_or(EngineKind::Generic);
    let least =
        if engine == EngineKind::LlamaCpp { LEAST_SHARED_TOKENS } else { LONGEST_BLOCK_TOKENS };
    let shared = match results.spec.workload {
        Workload::Generated { shared_prefix, turns: 1, .. } => shared_prefix,
        Workload::Generated { .. } => HISTORY_SHARE,
        Workload::Trace { .. } | Workload::Prompts { .. } => 0.0,
    };
    let records = results.records_of(contract, runs.iter().copied());
    let mut rest = records.iter();
    let mut requests = Vec::new();
    for run in runs {
        let seen: Vec<_> =
            rest.by_ref().take(run.requests.len()).filter_map(Observation::of).collect();
        // Each run has new text, so nothing of it is cached until a request has ended.
        let warm_at = seen.iter().map(|request| request.ended).fold(f64::INFINITY, f64::min);
        requests.extend(seen.into_iter().map(|request| Observation {
            repeats_prefix: request.sent >= warm_at
                && shared * f64::from(request.prompt_tokens) >= least,
            // A late send is the generator's doing.
            queued: 0.0,
            ..request
        }));
    }
    let loads = runs.iter().map(|run| run.engine_load);
    let count =
        loads.clone().filter_map(|load| load.preemptions.map(u64::from)).reduce(|a, b| a + b);
    let kv_usage_peak = loads.filter_map(|load| load.kv_usage_peak).reduce(f64::max);
    // Targets run in turn, so one run that a neighbour disturbed would look like a slow twin.
    let is_repeated = runs.iter().any(|run| run.repeat > 0);
    let weights_id = contract.weights_id.as_ref().filter(|_| is_repeated);
    Subject {
        backend: name.into(),
        model: contract.model.as_str().into(),
        engine,
        labels: Some(contract.labels.clone().into()),
        state: EngineState {
            slots: contract.slots,
            on_gpu: contract.on_gpu,
            prefix_cache: contract.prefix_cache,
            weights: weights_id.and_then(|id| u64::from_str_radix(id, 16).ok()),
            ..EngineState::default()
        },
        preemptions: count.map(|count| Preemptions {
            count,
            requests: records.len() as u64,
            kv_usage_peak,
        }),
        requests,
    }
}

/// For each target.
pub(crate) fn of(targets: &[Measured]) -> Vec<Vec<Finding>> {
    let all = targets.iter().map(|target| &target.subject);
    // Twins must have one model's name, and engines give the same weights different names.
    let renamed = |subject: &Subject| {
        let weights = subject.state.weights;
        let first = all.clone().find(|other| weights.is_some() && other.state.weights == weights);
        Subject { model: first.unwrap_or(subject).model.clone(), ..subject.clone() }
    };
    diagnose(&all.clone().map(renamed).collect::<Vec<_>>())
}
