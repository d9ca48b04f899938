//! Seeded traces of the common kinds of traffic.

use std::time::Duration;

use fastrand::Rng;

use super::{Call, Trace};
use crate::random::{exponential, log_normal};

const BLOCK_TOKENS: u32 = 128;
const LONGEST_INPUT: u32 = 14_000;
const LONGEST_OUTPUT: u32 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Conversations of a few turns under a handful of system prompts.
    Chat,
    /// Single questions after one long system prompt.
    SharedPrefix,
    /// Long sessions that add a little to a large context at each turn.
    Agent,
    /// Single requests with nothing in common.
    NoReuse,
}

/// Lengths are medians, in tokens.
struct TrafficShape {
    system_prompts: u64,
    system_tokens: u32,
    first_message: f64,
    later_messages: f64,
    reply: f64,
    mean_turns: f64,
    /// How many other calls arrive between two turns, on average.
    turn_gap: f64,
}

impl Pattern {
    pub const ALL: [Self; 4] = [Self::Chat, Self::SharedPrefix, Self::Agent, Self::NoReuse];

    pub fn name(self) -> &'static str {
        ["chat", "shared-prefix", "agent", "no-reuse"][self as usize]
    }

    fn shape(self) -> TrafficShape {
        let single = TrafficShape {
            system_prompts: 1,
            system_tokens: 0,
            first_message: 1500.0,
            later_messages: 0.0,
            reply: 120.0,
            mean_turns: 1.0,
            turn_gap: 0.0,
        };
        match self {
            Self::NoReuse => single,
            Self::SharedPrefix => {
                TrafficShape { system_tokens: 6144, first_message: 200.0, ..single }
            }
            Self::Chat => TrafficShape {
                system_prompts: 5,
                system_tokens: 512,
                later_messages: 300.0,
                reply: 200.0,
                mean_turns: 4.0,
                turn_gap: 120.0,
                ..single
            },
            Self::Agent => TrafficShape {
                system_prompts: 2,
                system_tokens: 2048,
                later_messages: 250.0,
                reply: 150.0,
                mean_turns: 25.0,
                turn_gap: 80.0,
                ..single
            },
        }
    }
}

impl Trace {
    /// Several generated traces side by side, each at `rate`, as for a fleet that many times as
    /// large. One trace at the whole rate would leave no time between a conversation's turns.
    pub fn generate_many(pattern: Pattern, traces: u64, count: usize, rate: f64) -> Self {
        let one = |seed| Self::generate(pattern, count, seed).at_rate(rate).calls;
        let mut calls: Vec<_> = (0..traces).flat_map(one).collect();
        calls.sort_by_key(|call| call.at);
        Self { block_tokens: BLOCK_TOKENS, calls }
    }

    /// About one call a second; conversations start as a Poisson process.
    pub fn generate(pattern: Pattern, count: usize, seed: u64) -> Self {
        let (shape, mut rng) = (pattern.shape(), Rng::with_seed(seed));
        let mut calls = Vec::new();
        let mut start = 0.0;
        // Past this, conversations would only start after the last call that is kept.
        while calls.len() < count || start < 2.0 * count as f64 {
            start += exponential(&mut rng, shape.mean_turns);
            converse(&shape, &mut rng, start, &mut calls);
        }
        calls.sort_by_key(|call| call.at);
        // The start is dropped: it has only first turns, and so less load than the rest.
        let settled = calls.len().saturating_sub(count) / 2;
        Self {
            block_tokens: BLOCK_TOKENS,
            calls: calls.into_iter().skip(settled).take(count).collect(),
        }
    }
}

fn converse(shape: &TrafficShape, rng: &mut Rng, mut at: f64, calls: &mut Vec<Call>) {
    let system = rng.u64(..shape.system_prompts) << 32;
    let mut block_ids: Vec<u64> =
        (0..shape.system_tokens / BLOCK_TOKENS).map(|n| system + u64::from(n)).collect();
    let mut input_tokens =
        (shape.system_tokens + length(rng, shape.first_message)).min(LONGEST_INPUT);
    while input_tokens <= LONGEST_INPUT {
        block_ids.resize_with(input_tokens.div_ceil(BLOCK_TOKENS) as usize, || rng.u64(..));
        let output_tokens = length(rng, shape.reply).min(LONGEST_OUTPUT);
        calls.push(Call {
            at: Duration::from_secs_f64(at),
            input_tokens,
            output_tokens,
            block_ids: block_ids.clone(),
        });
        if rng.f64() * shape.mean_turns < 1.0 {
            return;
        }
        block_ids.truncate((input_tokens / BLOCK_TOKENS) as usize);
        input_tokens += output_tokens + length(rng, shape.later_messages);
        at += exponential(rng, shape.turn_gap);
    }
}

/// Log-normal. About 1% of draws are over ten times the median, and 1% under a tenth.
fn length(rng: &mut Rng, median: f64) -> u32 {
    log_normal(rng, median, 1.0).clamp(1.0, f64::from(LONGEST_INPUT)) as u32
}
