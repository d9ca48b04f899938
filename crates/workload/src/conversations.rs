//! Whole conversations, for agents that work through them in a closed loop.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;

use crate::random::log_normal;
use crate::{Call, Trace};

/// The calls' times mean nothing here: a turn is sent when the one before it has been answered.
#[derive(Clone, Debug, PartialEq)]
pub struct Conversations {
    pub block_tokens: u32,
    all: Vec<Vec<Call>>,
}

impl Conversations {
    /// Calls that begin with the same block are one conversation, as in traces of coding agents.
    /// Each prompt is made `scale` times as long, and calls that then exceed `context` are dropped.
    pub fn of(trace: &Trace, scale: u32, context: u32) -> Self {
        let (mut all, mut by_first_block) = (Vec::<Vec<Call>>::new(), HashMap::new());
        for call in &trace.calls {
            let input_tokens = call.input_tokens.saturating_mul(scale);
            if input_tokens.saturating_add(call.output_tokens) <= context {
                let nth = *by_first_block.entry(call.block_ids.first()).or_insert(all.len());
                all.resize(all.len().max(nth + 1), Vec::new());
                all[nth].push(Call { input_tokens, ..call.clone() });
            }
        }
        Self { block_tokens: trace.block_tokens.saturating_mul(scale), all }
    }

    /// Coding agents: a long first prompt, then up to 40 turns that each add a tool's output.
    pub fn generate(count: usize, context: u32, seed: u64) -> Self {
        const BLOCK_TOKENS: u32 = 256;
        const MAX_TURNS: usize = 40;
        /// Medians, in tokens, as shares of the context where they grow with it.
        const FIRST_PROMPT: f64 = 0.35;
        const TOOL_OUTPUT: f64 = 0.005;
        const REPLY: f64 = 280.0;
        const LONGEST_REPLY: f64 = 2000.0;

        let (mut rng, room) = (Rng::with_seed(seed), f64::from(context) - LONGEST_REPLY);
        let mut converse = || {
            let mut tokens = log_normal(&mut rng, FIRST_PROMPT * room, 0.7).min(0.8 * room);
            let (mut calls, mut block_ids) = (Vec::new(), Vec::new());
            let turns = rng.usize(1..=MAX_TURNS);
            while calls.len() < turns && tokens < room {
                let (input_tokens, reply) = (tokens as u32, log_normal(&mut rng, REPLY, 0.9));
                let output_tokens = reply.clamp(1.0, LONGEST_REPLY) as u32;
                block_ids.resize_with(input_tokens.div_ceil(BLOCK_TOKENS) as usize, || rng.u64(..));
                let (at, ids) = (Duration::ZERO, block_ids.clone());
                calls.push(Call { at, input_tokens, output_tokens, block_ids: ids });
                block_ids.truncate((input_tokens / BLOCK_TOKENS) as usize);
                tokens += f64::from(output_tokens) + log_normal(&mut rng, TOOL_OUTPUT * room, 1.2);
            }
            calls
        };
        Self { block_tokens: BLOCK_TOKENS, all: (0..count).map(|_| converse()).collect() }
    }

    /// The turns of conversation `nth`. After the last they begin again with other text, so that
    /// no cache knows them. There are no turns only if there are no conversations.
    pub fn turns(&self, nth: usize) -> Vec<Call> {
        let Some(round) = nth.checked_div(self.all.len()) else { return Vec::new() };
        let salt = if round == 0 { 0 } else { Rng::with_seed(round as u64).u64(..) };
        let salted = |call: &Call| {
            let block_ids = call.block_ids.iter().map(|id| id ^ salt).collect();
            Call { block_ids, ..call.clone() }
        };
        self.all[nth % self.all.len()].iter().map(salted).collect()
    }
}
