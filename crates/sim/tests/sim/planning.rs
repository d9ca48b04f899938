//! Plans from the journals of simulated fleets, against what those fleets really hold.

mod memory;
mod sizing;
mod what_if;

use std::time::Duration;

use tailwise_core::{EngineKind, Record};
use tailwise_emulator::{Curve, Profile};
use tailwise_sim::Scenario;
use tailwise_workload::{Call, Trace};

const VLLM: Profile = Profile::ALL[1];
const LLAMACPP: Profile = Profile::ALL[3];
/// As with `--max-num-seqs 6`, which vLLM does not report.
const CAPPED_VLLM: Profile = Profile { slots: 6, ..VLLM };

/// Its engines follow another cost curve than the one that is fitted.
fn fleet_of(profiles: &[Profile]) -> Scenario {
    let roofline = |profile: &Profile| Profile { curve: Curve::Roofline, noise: 0.2, ..*profile };
    Scenario::new(profiles.iter().map(roofline).collect())
}

/// Short requests that arrive at random, one a second.
fn traffic(requests: usize, seed: u64) -> Trace {
    let (mut rng, mut at) = (fastrand::Rng::with_seed(seed), Duration::ZERO);
    let call = |_| {
        at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln());
        Call {
            at,
            input_tokens: rng.u32(100..900),
            output_tokens: rng.u32(30..130),
            block_ids: vec![],
        }
    };
    Trace { block_tokens: 512, calls: (0..requests).map(call).collect() }
}

/// Backends are named by their index.
fn journal(fleet: &Scenario, trace: &Trace) -> Vec<Record> {
    let mut records = Scenario { warm_up: 0, ..fleet.clone() }.run(trace).unwrap().records();
    for record in &mut records {
        let Some(index) = record.backend.as_ref().map(|name| name.parse::<usize>().unwrap()) else {
            continue;
        };
        let profile = fleet.fleet[index];
        (record.engine, record.server) = (Some(profile.engine), Some(index as u64));
        record.engine_state.kv_tokens = Some(profile.kv_tokens);
        record.engine_state.context = Some(profile.context);
        record.engine_state.slots =
            (profile.engine == EngineKind::LlamaCpp).then_some(profile.slots);
    }
    records
}

/// As older versions wrote them.
fn without_servers_and_contexts(records: &[Record]) -> Vec<Record> {
    let mut records = records.to_vec();
    for record in &mut records {
        (record.server, record.engine_state.context) = (None, None);
    }
    records
}

fn renamed(records: &[Record], name: impl Fn(usize) -> String) -> Vec<Record> {
    let rename =
        |(nth, record): (_, &Record)| Record { backend: Some(name(nth).into()), ..record.clone() };
    records.iter().enumerate().map(rename).collect()
}
