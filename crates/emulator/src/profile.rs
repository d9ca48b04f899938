//! How fast and how large an emulated engine is.

use std::str::FromStr;

use tailwise_core::EngineKind;

/// One engine on one card. A step takes `base_ms`, plus `per_sequence_ms` for each decoding
/// sequence, plus `per_1k_context_ms` for each 1,000 tokens of their context, plus its prefill.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Profile {
    pub name: &'static str,
    pub engine: EngineKind,
    pub base_ms: f64,
    pub per_sequence_ms: f64,
    pub per_1k_context_ms: f64,
    /// At the start of a prompt. Deeper tokens cost more.
    pub prefill_tokens_per_s: f64,
    /// The most by which a step strays from the formula, as a fraction. It averages to nothing.
    pub noise: f64,
    pub curve: Curve,
    /// Prefill and decode tokens in one step.
    pub step_tokens: u32,
    pub slots: u32,
    /// Rounded up to whole blocks.
    pub kv_tokens: u32,
    /// Prompt plus output of one request.
    pub context: u32,
    /// Requests that may wait; the next is refused.
    pub max_waiting: u32,
}

/// How the terms of a step add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    Sum,
    /// A roofline model: a step takes the longer of its compute and its memory traffic. Batches are
    /// padded to multiples of eight, and some steps stall. It lets simulations test the scheduler
    /// on a formula other than its own.
    Roofline,
}

#[derive(Debug, thiserror::Error)]
#[error("{given:?} is not one of: {known}")]
pub struct UnknownName {
    given: String,
    known: String,
}

#[derive(Debug, thiserror::Error)]
#[error("profile {profile}: {problem}")]
pub struct InvalidProfile {
    profile: &'static str,
    problem: String,
}

const MAX_CONTEXT: u32 = 1 << 24;

const VLLM_4090: Profile = Profile {
    name: "vllm-4090",
    engine: EngineKind::Vllm,
    base_ms: 5.65,
    per_sequence_ms: 0.10,
    per_1k_context_ms: 0.057,
    prefill_tokens_per_s: 9_000.0,
    noise: 0.1,
    curve: Curve::Sum,
    step_tokens: 2_048,
    slots: 256,
    kv_tokens: 250_000,
    context: 16_384,
    max_waiting: 16_384,
};

const LLAMACPP: Profile =
    Profile { engine: EngineKind::LlamaCpp, slots: 8, kv_tokens: 270_000, ..VLLM_4090 };

const OLLAMA: Profile = Profile {
    engine: EngineKind::Ollama,
    step_tokens: 512,
    slots: 1,
    kv_tokens: 16_384,
    max_waiting: 512,
    ..VLLM_4090
};

/// An 8B model at 16 bits, with a context for coding agents.
const VLLM_H100: Profile =
    Profile { step_tokens: 8_192, slots: 1_024, kv_tokens: 467_000, context: 131_072, ..VLLM_4090 }
        .timed("vllm-h100", [6.5, 0.03, 0.05], 45_000.0);

impl Profile {
    /// Qwen2.5-7B at 4 bits on each engine and card, and then a card for long contexts.
    pub const ALL: [Self; 7] = [
        Self { kv_tokens: 380_000, ..VLLM_4090 }.timed("vllm-5090", [3.92, 0.07, 0.032], 13_000.0),
        VLLM_4090,
        Self { kv_tokens: 600_000, ..VLLM_4090 }.timed("vllm-l40s", [7.25, 0.10, 0.066], 11_000.0),
        LLAMACPP.timed("llamacpp-4090", [5.15, 0.60, 0.057], 8_000.0),
        LLAMACPP.timed("llamacpp-l40s", [6.60, 0.70, 0.066], 6_000.0),
        OLLAMA.timed("ollama-l40s", [15.0, 1.40, 0.130], 3_000.0),
        VLLM_H100,
    ];

    const fn timed(self, name: &'static str, step_ms: [f64; 3], prefill_tokens_per_s: f64) -> Self {
        let [base_ms, per_sequence_ms, per_1k_context_ms] = step_ms;
        Self { name, base_ms, per_sequence_ms, per_1k_context_ms, prefill_tokens_per_s, ..self }
    }

    /// `mixed` is one of each profile but `vllm-h100`, `uniform` is six of `vllm-4090`, and `h100` is
    /// four of `vllm-h100`.
    pub fn fleet(name: &str) -> Result<Vec<Self>, UnknownName> {
        match name {
            "mixed" => Ok(Self::ALL.into_iter().filter(|profile| *profile != VLLM_H100).collect()),
            "h100" => Ok(vec![VLLM_H100; 4]),
            "uniform" => Ok(vec![VLLM_4090; 6]),
            _ => Err(UnknownName { given: name.into(), known: "mixed, uniform, h100".into() }),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidProfile> {
        let step_terms = [self.base_ms, self.per_sequence_ms, self.per_1k_context_ms];
        let problem = if !step_terms.iter().all(|ms| (0.0..=60_000.0).contains(ms)) {
            "each term of a step must be from 0 to 60000 ms".into()
        } else if !(1.0..).contains(&self.prefill_tokens_per_s) {
            "the prefill rate must be at least 1 token a second".into()
        } else if !(0.0..1.0).contains(&self.noise) {
            "noise must be at least 0 and below 1".into()
        } else if [self.slots, self.step_tokens, self.max_waiting].contains(&0) {
            "slots, tokens a step and the queue's length must each be at least 1".into()
        } else if !(2..=MAX_CONTEXT).contains(&self.context) {
            format!("the context must be from 2 to {MAX_CONTEXT} tokens")
        } else if self.kv_tokens < self.context {
            format!(
                "{} KV tokens cannot hold a context of {}; raise the first or lower the second",
                self.kv_tokens, self.context
            )
        } else {
            return Ok(());
        };
        Err(InvalidProfile { profile: self.name, problem })
    }
}

impl FromStr for Profile {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        Self::ALL.into_iter().find(|profile| profile.name == name).ok_or_else(|| UnknownName {
            given: name.into(),
            known: Self::ALL.map(|profile| profile.name).join(", "),
        })
    }
}
