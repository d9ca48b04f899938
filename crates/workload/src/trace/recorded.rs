//! Recorded traffic as a trace, and a trace in Mooncake's format.

use std::io::{self, Write};
use std::time::SystemTime;

use serde_json::json;
use tailwise_core::{Outcome, Record};

use super::{Call, Trace};

/// The block size of Mooncake's traces.
const BLOCK_TOKENS: u32 = 512;
/// Ids stay exact in tools that read every number as a double.
const ID_BITS: u32 = 48;

/// Gathers records, in any order.
#[derive(Default)]
pub struct Recording {
    /// Each call has the journal's hashes in place of its ids.
    calls: Vec<(SystemTime, Call)>,
    /// Over the prompts that are long enough to tell.
    hashes: f64,
    blocks: f64,
    replies: u64,
    reply_tokens: u64,
}

impl Recording {
    /// Whether the record is demand for generation. An invalid request and a tenant's 429 are not.
    pub fn wants(record: &Record) -> bool {
        record.endpoint.generates()
            && record.outcome != Outcome::ClientError
            && record.status != Some(429)
            && record.prompt_tokens.is_some()
    }

    pub fn add(&mut self, record: &Record) {
        let Some(prompt) = record.prompt_tokens.filter(|_| Self::wants(record)) else { return };
        let output_tokens = record.output_tokens.map_or(0, |count| count.tokens);
        if record.outcome == Outcome::Ok {
            self.replies += 1;
            self.reply_tokens += u64::from(output_tokens);
        }
        if record.prefix_hashes.len() >= 4 {
            self.hashes += record.prefix_hashes.len() as f64 - 0.5;
            self.blocks += f64::from(prompt.tokens) / f64::from(BLOCK_TOKENS);
        }
        let (input_tokens, block_ids) = (prompt.tokens.max(1), record.prefix_hashes.clone());
        let call = Call { at: Default::default(), input_tokens, output_tokens, block_ids };
        self.calls.push((record.arrived_at, call));
    }

    /// A request that got no output is given the mean reply.
    pub fn into_trace(mut self) -> Trace {
        self.calls.sort_by_key(|(arrived, _)| *arrived);
        let start = self.calls.first().map_or(SystemTime::UNIX_EPOCH, |(arrived, _)| *arrived);
        // The journal hashes bytes. One ratio for all keeps equal prefixes equal in blocks of tokens.
        let hashes_per_block = if self.blocks > 0.0 { self.hashes / self.blocks } else { 1.0 };
        let mean_reply = (self.reply_tokens / self.replies.max(1)).max(1) as u32;
        let call = |(nth, (arrived, call)): (u64, (SystemTime, Call))| {
            let blocks = call.input_tokens.div_ceil(BLOCK_TOKENS);
            let id = |block: u32| {
                let covering = (f64::from(block) * hashes_per_block).round().max(1.0) as usize - 1;
                let hash = call.block_ids.get(covering).filter(|_| block < blocks);
                let hash = hash.or(call.block_ids.last()).copied().unwrap_or(nth << 32);
                fastrand::Rng::with_seed(hash ^ u64::from(block)).u64(..1 << ID_BITS)
            };
            Call {
                at: arrived.duration_since(start).unwrap_or_default(),
                output_tokens: Some(call.output_tokens)
                    .filter(|tokens| *tokens > 0)
                    .unwrap_or(mean_reply),
                block_ids: (1..=blocks).map(id).collect(),
                input_tokens: call.input_tokens,
            }
        };
        Trace { block_tokens: BLOCK_TOKENS, calls: (0..).zip(self.calls).map(call).collect() }
    }
}

impl Trace {
    pub fn write_mooncake(&self, mut out: impl Write) -> io::Result<()> {
        for call in &self.calls {
            let row = json!({
                "timestamp": call.at.as_millis() as u64,
                "input_length": call.input_tokens,
                "output_length": call.output_tokens,
                "hash_ids": call.block_ids,
            });
            writeln!(out, "{row}")?;
        }
        Ok(())
    }
}
