//! A trace's call as the gateway sees it and as an engine does, each in its own block size.

use tailwise_emulator::model::{BLOCK_TOKENS, Request};
use tailwise_prompt::Prompt;
use tailwise_workload::Call;

/// About what the gateway's blocks of text hold.
const GATEWAY_BLOCK_TOKENS: u32 = 64;

pub(crate) fn for_gateway(call: &Call, trace_block: u32) -> Prompt {
    Prompt::from_hashes(
        call.input_tokens,
        GATEWAY_BLOCK_TOKENS,
        hashes(call, trace_block, GATEWAY_BLOCK_TOKENS),
    )
}

pub(crate) fn for_engine(id: u64, call: &Call, trace_block: u32) -> Request {
    let block_hashes = hashes(call, trace_block, BLOCK_TOKENS).collect();
    Request {
        id,
        prompt_tokens: call.input_tokens,
        output_tokens: call.output_tokens,
        block_hashes,
    }
}

/// A hash for each whole block of `size` tokens. A trace's id already stands for all before it.
fn hashes(call: &Call, trace_block: u32, size: u32) -> impl Iterator<Item = u64> {
    (1..=call.input_tokens / size).map_while(move |nth| {
        let id = call.block_ids.get(((nth * size - 1) / trace_block) as usize)?;
        let mixed = (id ^ (id >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        Some(mixed.wrapping_add(nth.into()).wrapping_mul(0xbf58_476d_1ce4_e5b9))
    })
}
