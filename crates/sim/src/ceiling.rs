//! The rate that no router could beat on a fleet, with the calls in their order: a fluid estimate.
//!
//! Requests come evenly, each batch is as full as slots, KV memory and the TPOT target allow, one
//! cache has the size of the whole fleet's, and the costliest requests that the SLO lets miss are
//! left out. The time of a step is the sum of its terms, whatever the profile's curve.

use lru::LruCache;
use tailwise_core::Slo;
use tailwise_emulator::Profile;
use tailwise_workload::{Call, Trace};

/// In requests a second. `None` if no engine can take any of the calls.
pub fn ceiling(fleet: &[Profile], slo: Slo, trace: &Trace) -> Option<f64> {
    let costs = |(call, cached): (&Call, u32)| {
        fleet.iter().map(|profile| seconds(profile, slo, call, cached)).collect::<Vec<_>>()
    };
    let least = |costs: &[f64]| costs.iter().copied().fold(f64::INFINITY, f64::min);
    let mut costs: Vec<_> = trace.calls.iter().zip(ideal_hits(fleet, trace)).map(costs).collect();
    costs.retain(|costs| least(costs).is_finite());
    costs.sort_by(|one, other| least(one).total_cmp(&least(other)));
    let offered = costs.len() as f64;
    costs.truncate((offered * slo.percentile / 100.0).ceil() as usize);
    Some(offered / shortest_time(&costs, fleet.len())).filter(|rate| rate.is_finite())
}

/// Whether the calls evict so much that later ones need that another order could beat the ceiling,
/// as when agents' turns are held.
pub(crate) fn depends_on_order(fleet: &[Profile], trace: &Trace) -> bool {
    /// Evictions that multiply the prefill by less than this leave little for an order to gain.
    const MAX_EXCESS: f64 = 1.5;
    let prefilled = |hits: Vec<u32>| -> f64 {
        trace.calls.iter().zip(hits).map(|(call, hit)| f64::from(call.input_tokens - hit)).sum()
    };
    prefilled(ideal_hits(fleet, trace)) > MAX_EXCESS * prefilled(hits_in(u64::MAX, trace))
}

/// For each call, the tokens that one LRU cache of the whole fleet's size would have.
pub(crate) fn ideal_hits(fleet: &[Profile], trace: &Trace) -> Vec<u32> {
    hits_in(fleet.iter().map(|profile| u64::from(profile.kv_tokens)).sum(), trace)
}

fn hits_in(tokens: u64, trace: &Trace) -> Vec<u32> {
    let blocks = (tokens / u64::from(trace.block_tokens.max(1))) as usize;
    let mut cache = LruCache::unbounded();
    let hit = |call: &Call| {
        let cached = call.block_ids.iter().take_while(|id| cache.contains(*id)).count() as u32;
        call.block_ids.iter().rev().for_each(|id| _ = cache.put(*id, ()));
        while cache.len() > blocks {
            cache.pop_lru();
        }
        cached.saturating_mul(trace.block_tokens).min(call.input_tokens.saturating_sub(1))
    };
    trace.calls.iter().map(hit).collect()
}

/// How much of an engine's time a call takes; infinite if the engine cannot serve it.
fn seconds(profile: &Profile, slo: Slo, call: &Call, cached: u32) -> f64 {
    let steps = f64::from(call.output_tokens);
    let context = f64::from(call.input_tokens) + steps / 2.0;
    let own_step = (profile.per_sequence_ms + profile.per_1k_context_ms * context / 1e3) / 1e3;
    let own = profile.prefill_seconds(cached, call.input_tokens - cached) + steps * own_step;
    let base = profile.base_ms / 1e3;
    let tpot = slo.tpot.map_or(f64::INFINITY, |target| target.as_secs_f64());
    if call.input_tokens > profile.context || base + own_step > tpot {
        return f64::INFINITY;
    }
    // At best, its cached prefix is one that other running requests hold anyway.
    let memory = (context - f64::from(cached)) / f64::from(profile.kv_tokens);
    let share_of_batch = memory.max(1.0 / f64::from(profile.slots));
    // The TPOT target sets the fewest steps a second, and each of them takes the base time.
    (own + steps * base * share_of_batch).max(own / (1.0 - base / tpot))
}

/// The least time in which the engines can share out the calls, given each one's `costs` on each.
///
/// That is a linear program, and this solves its dual: with a price on each engine's time, all calls
/// at their cheapest cost no more than that time. An engine's price rises while it gets over its
/// share.
fn shortest_time(costs: &[Vec<f64>], engines: usize) -> f64 {
    /// Enough for the bound to settle within a percent.
    const ROUNDS: u32 = 200;

    let (mut prices, mut bound) = (vec![1.0; engines], 0f64);
    for round in 1..=ROUNDS {
        let mut loads = vec![0.0; engines];
        for costs in costs {
            let priced = |engine: &usize| prices[*engine] * costs[*engine];
            let least = (0..engines).map(|engine| priced(&engine)).fold(f64::INFINITY, f64::min);
            // Like engines split a call, and so keep the same price.
            let cheapest = || (0..engines).filter(|engine| priced(engine) == least);
            let ways = cheapest().count() as f64;
            cheapest().for_each(|engine| loads[engine] += costs[engine] / ways);
        }
        let paid: f64 = prices.iter().zip(&loads).map(|(price, load)| price * load).sum();
        let time = paid / prices.iter().sum::<f64>();
        bound = bound.max(time);
        for (price, load) in prices.iter_mut().zip(loads) {
            *price *= ((load / time - 1.0).min(1.0) / f64::from(round)).exp();
        }
    }
    bound
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn conversations_that_evict_each_other_have_no_ceiling_in_their_order() {
        let call = |nth: u64| Call {
            at: Duration::ZERO,
            input_tokens: 10_000,
            output_tokens: 10,
            block_ids: vec![nth % 5],
        };
        let trace = Trace { block_tokens: 10_000, calls: (0..50).map(call).collect() };
        let on = |kv_tokens| depends_on_order(&[Profile { kv_tokens, ..Profile::ALL[1] }], &trace);
        assert_eq!([40_000, 50_000].map(on), [true, false]);
    }
}
