//! A few of a prompt's block hashes: enough to tell roughly how much two prompts share.

use tailwise_prompt::Prompt;

/// Each sampled block lies this share further into the prompt than the one before. A prompt of
/// 130,000 tokens then has about fifty samples.
const SPACING_DIVISOR: usize = 8;

/// Hashes are chained, and all prompts are sampled at the same blocks, so two prompts have the same
/// samples for as long as they have the same text. Sorting puts like prompts side by side.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fingerprint(Vec<Sample>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Sample {
    hash: u64,
    /// The prompt's tokens up to here.
    tokens: u32,
}

impl Fingerprint {
    pub fn of(prompt: &Prompt, tokens: u32) -> Self {
        let positions = std::iter::successors(Some(0), |at| Some(at + 1 + at / SPACING_DIVISOR));
        let blocks = positions.map_while(|at| prompt.blocks.get(at));
        let samples = blocks
            .map(|block| Sample { hash: block.hash, tokens: (block.end * tokens as f32) as u32 });
        Self(samples.collect())
    }

    /// At least this many tokens begin both prompts.
    pub fn shared_with(&self, other: &Self) -> u32 {
        let same = self.0.iter().zip(&other.0).take_while(|(own, other)| own.hash == other.hash);
        same.last().map_or(0, |(own, _)| own.tokens)
    }

    /// A hash that the conversation's next turn will have too. It is not the last, since clients
    /// rewrite the end of their history.
    pub fn anchor(&self) -> Option<u64> {
        self.longest_first().nth(1)
    }

    pub fn longest_first(&self) -> impl Iterator<Item = u64> {
        self.0.iter().rev().map(|sample| sample.hash)
    }
}
