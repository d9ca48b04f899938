//! How long a step takes.

use std::time::Duration;

use crate::{Curve, Profile};

/// Attention makes a prefill token this deep cost twice the first.
const DOUBLING_DEPTH: f64 = 32_000.0;
const STALL_CHANCE: f64 = 0.002;
const STALL_STEPS: f64 = 8.0;

/// The work in one step.
#[derive(Default)]
pub(super) struct Batch {
    pub tokens: u32,
    decoding: u32,
    decoding_context: u64,
    weighted_prefill: f64,
}

impl Batch {
    pub fn add_decode(&mut self, context: u32) {
        self.tokens += 1;
        self.decoding += 1;
        self.decoding_context += u64::from(context);
    }

    pub fn add_prefill(&mut self, depth: u32, tokens: u32) {
        self.tokens += tokens;
        self.weighted_prefill += weighted(depth, tokens);
    }

    pub fn duration(&self, profile: &Profile, rng: &mut fastrand::Rng) -> Duration {
        let memory =
            profile.base_ms + profile.per_1k_context_ms * self.decoding_context as f64 / 1e3;
        let prefill = self.weighted_prefill / profile.prefill_tokens_per_s * 1e3;
        let compute = |sequences: u32| profile.per_sequence_ms * f64::from(sequences) + prefill;
        let ms = match profile.curve {
            Curve::Sum => memory + compute(self.decoding),
            Curve::Roofline => {
                let compute = compute(self.decoding.next_multiple_of(8));
                let stall = if rng.f64() < STALL_CHANCE { STALL_STEPS * memory } else { 0.0 };
                memory.max(compute) + memory.min(compute) / 2.0 + stall
            }
        };
        // Triangular: bell-like and bounded, and the same on every platform's maths library.
        let stretch = 1.0 + profile.noise * (rng.f64() - rng.f64());
        Duration::from_nanos((ms * stretch * 1e6) as u64)
    }
}

impl Profile {
    /// The time to prefill `tokens` that follow `cached` ones.
    pub fn prefill_seconds(&self, cached: u32, tokens: u32) -> f64 {
        weighted(cached, tokens) / self.prefill_tokens_per_s
    }
}

/// How many tokens at the start of a prompt cost as much as `tokens` from this `depth` on.
fn weighted(depth: u32, tokens: u32) -> f64 {
    let mean_depth = f64::from(depth) + f64::from(tokens) / 2.0;
    f64::from(tokens) * (1.0 + mean_depth / DOUBLING_DEPTH)
}
