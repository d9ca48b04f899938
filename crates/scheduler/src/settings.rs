//! How the scheduler and its pools are configured.

use std::time::Duration;

use tailwise_core::{Policy, Slo};

/// The limits that apply to every pool.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How long a request may wait for a tenant slot, and then again for a backend.
    pub queue_timeout: Duration,
    /// How long a turn may be held until its conversation gets a place in the working set.
    pub max_hold: Duration,
    /// How many requests may wait for a backend, in all pools together.
    pub max_queue: usize,
    /// How many of a request's attempts may fail after a backend has worked on them.
    pub max_attempts: u32,
    /// The size of each deployment's prefix index.
    pub max_prefix_blocks: usize,
    pub tuning: Tuning,
}

/// How one pool is run.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub policy: Policy,
    /// Sets the pool's time scale. Each request brings the targets that it is judged by.
    pub slo: Slo,
}

/// The parameters of the `slo` policy that are worth sweeping.
///
/// The gateway always runs [`Self::DEFAULT`]. The benchmarks in `benches/routing` vary them in
/// simulation, to measure what each is worth. Costs are in expected SLO misses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// Hold a request at the gateway until its backend can start it, so that it can still take
    /// whichever backend frees up first.
    pub late_binding: bool,
    /// Charge a prefill for the running streams that it would push over their TPOT target.
    pub charge_interference: bool,
    /// Hold a request until its backend has the KV memory for it.
    pub wait_for_kv: bool,
    /// Let a request that would probably be late give up its place to those that can be on time.
    pub yielding: bool,

    /// The cost of one mean request's work on a backend that is half utilized. It keeps the time
    /// of busy backends for the requests that need it.
    pub price_weight: f64,
    /// How far a backend's price follows the whole pool's utilization and not its own. Its own
    /// swings with every long prompt, and conversations that follow those swings lose their caches.
    pub price_pooling: f64,
    /// The cost of a delay of one TTFT target. It is small, so that it decides only when no target
    /// is at risk.
    pub latency_weight: f64,
    /// What a second of decoding counts for, against a second before the first token. It is less,
    /// because the client is already reading.
    pub decode_latency_weight: f64,
    /// How much later a conversation may start on the backend that it has affinity to, in TTFT
    /// targets. Staying also saves the prefill of its later turns.
    pub affinity_bonus: f64,
    /// How far a batch may lengthen the decode step, as a share of the gap between a lone stream's
    /// step and the TPOT target. The rest is left for prefills.
    pub max_step_share: f64,
    /// The share of the KV memory that running requests may hold. The rest is for their replies to
    /// grow into, since an engine that runs out preempts a request.
    pub max_kv_share: f64,
    /// Utilization counts as at most this share, so that `1 / (1 - utilization)` stays finite.
    pub max_utilization: f64,
    /// The share of the decode step that a deprioritized tenant leaves free, so that another
    /// tenant's request can start at once. It leaves half that share of the KV memory.
    pub headroom: f64,
    /// The chance of a miss above which a request yields. Above one half, its place is more likely
    /// wasted than not.
    pub yield_risk: f64,
    /// Under lasting overload, the prompt tokens reserved for requests that would always yield, for
    /// each token of the others. It keeps long prompts from starving.
    pub reserved_share: f64,
    /// After how many TTFT targets a deferred request goes first, so that it is served in the end.
    pub max_deferral: f64,
    /// The share of a deployment's memory up to which conversations are given places. The rest is
    /// for them to grow into.
    pub max_resident_share: f64,
    /// For how many of an agent's turns another is held, if that is under the longest hold. An
    /// exchange costs a whole prefill and a missed target, so it should be rare among turns.
    pub turns_per_hold: f64,
}

impl Tuning {
    pub const DEFAULT: Self = Self {
        late_binding: true,
        charge_interference: true,
        wait_for_kv: true,
        yielding: true,
        price_weight: 0.02,
        price_pooling: 0.8,
        latency_weight: 0.01,
        decode_latency_weight: 0.2,
        affinity_bonus: 0.1,
        max_step_share: 0.8,
        max_kv_share: 0.95,
        max_utilization: 0.9,
        headroom: 0.25,
        yield_risk: 0.5,
        reserved_share: 0.25,
        max_deferral: 10.0,
        max_resident_share: 0.9,
        turns_per_hold: 20.0,
    };
}
