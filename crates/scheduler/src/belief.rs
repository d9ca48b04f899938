//! What one backend is believed to have in its prefix cache.

use foldhash::fast::FixedState;
use lru::LruCache;
use tailwise_prompt::Block;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub tokens: u64,
    pub prompts: u64,
    pub blocks: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Overlap {
    pub blocks: usize,
    pub tokens: u32,
}

#[derive(Debug)]
struct Entry {
    tokens: u32,
    /// The reply that followed this block, which the engine has cached too.
    reply_tokens: u32,
    last_prompt: u64,
}

/// An LRU of blocks. A block is always more recent than those after it, so what is held of any
/// prompt is a prefix of it.
#[derive(Debug)]
pub(crate) struct Belief {
    entries: LruCache<u64, Entry, FixedState>,
    tokens: u64,
    prompts: u64,
}

impl Default for Belief {
    fn default() -> Self {
        Self {
            entries: LruCache::unbounded_with_hasher(FixedState::default()),
            tokens: 0,
            prompts: 0,
        }
    }
}

impl Belief {
    pub fn blocks(&self) -> usize {
        self.entries.len()
    }

    pub fn overlap(&self, blocks: &[Block], prompt_tokens: u32) -> Overlap {
        if !blocks.first().is_some_and(|first| self.entries.contains(&first.hash)) {
            return Overlap::default();
        }
        let held = blocks.partition_point(|block| self.entries.contains(&block.hash));
        let Some(last) = blocks[..held].last() else { return Overlap::default() };
        let reply = self.entries.peek(&last.hash).map_or(0, |entry| entry.reply_tokens);
        let tokens = tokens_before(last, prompt_tokens).saturating_add(reply);
        // An engine always computes the last token.
        Overlap { blocks: held, tokens: tokens.min(prompt_tokens.saturating_sub(1)) }
    }

    pub fn insert(&mut self, blocks: &[Block], prompt_tokens: u32, bounds: Bounds) {
        self.prompts += 1;
        for (at, block) in blocks.iter().enumerate().rev() {
            let start =
                blocks[..at].last().map_or(0, |before| tokens_before(before, prompt_tokens));
            let tokens = tokens_before(block, prompt_tokens).saturating_sub(start);
            // A reply that the prompt has taken in is counted by the blocks that now hold it.
            let entry = Entry { tokens, reply_tokens: 0, last_prompt: self.prompts };
            self.tokens += entry.weight();
            self.tokens -= self.entries.put(block.hash, entry).map_or(0, |old| old.weight());
        }
        self.trim(bounds);
    }

    pub fn add_reply(&mut self, blocks: &[Block], reply_tokens: u32, bounds: Bounds) {
        if let Some(entry) = blocks.last().and_then(|last| self.entries.peek_mut(&last.hash)) {
            self.tokens -= entry.weight();
            entry.reply_tokens = reply_tokens;
            self.tokens += entry.weight();
            self.trim(bounds);
        }
    }

    /// Takes back blocks that the engine never got to compute.
    pub fn remove(&mut self, blocks: &[Block]) {
        for block in blocks {
            self.tokens -= self.entries.pop(&block.hash).map_or(0, |old| old.weight());
        }
    }

    fn trim(&mut self, bounds: Bounds) {
        while let Some((_, oldest)) = self.entries.peek_lru() {
            let displaced = self.prompts - oldest.last_prompt >= bounds.prompts;
            if !displaced && self.tokens <= bounds.tokens && self.entries.len() <= bounds.blocks {
                break;
            }
            self.tokens -= self.entries.pop_lru().map_or(0, |(_, old)| old.weight());
        }
    }
}

impl Entry {
    fn weight(&self) -> u64 {
        u64::from(self.tokens) + u64::from(self.reply_tokens)
    }
}

fn tokens_before(block: &Block, prompt_tokens: u32) -> u32 {
    (block.end * prompt_tokens as f32).round() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: Bounds = Bounds { tokens: u64::MAX, prompts: u64::MAX, blocks: usize::MAX };

    /// A block of 10 tokens for each letter.
    fn prompt(letters: &str) -> (Vec<Block>, u32) {
        let mut hash = 1;
        let block = |(at, letter): (usize, u8)| {
            hash = hash * 31 + u64::from(letter);
            Block { hash, end: (at + 1) as f32 / letters.len() as f32 }
        };
        (letters.bytes().enumerate().map(block).collect(), letters.len() as u32 * 10)
    }

    fn after(prompts: &[&str], bounds: Bounds) -> Belief {
        let mut belief = Belief::default();
        for (blocks, tokens) in prompts.iter().map(|letters| prompt(letters)) {
            belief.insert(&blocks, tokens, bounds);
        }
        belief
    }

    fn cached(belief: &Belief, letters: &str) -> u32 {
        let (blocks, tokens) = prompt(letters);
        belief.overlap(&blocks, tokens).tokens
    }

    #[test]
    fn old_prompts_are_evicted_from_their_ends() {
        let belief = after(&["abcd", "xyz"], Bounds { tokens: 50, ..ROOMY });
        assert_eq!((cached(&belief, "abcdq"), cached(&belief, "xyzq")), (20, 30));
    }

    #[test]
    fn a_single_slot_holds_only_the_last_prompt() {
        let belief = after(&["abcd", "abx"], Bounds { prompts: 1, ..ROOMY });
        assert_eq!((cached(&belief, "abcd"), cached(&belief, "abxq")), (20, 30));
    }

    #[test]
    fn a_reply_counts_as_cached_for_the_next_turn() {
        let mut belief = after(&["ab"], ROOMY);
        belief.add_reply(&prompt("ab").0, 10, ROOMY);
        assert_eq!(cached(&belief, "abcd"), 30);
    }

    #[test]
    fn it_stays_bounded_and_holds_only_prefixes() {
        let bounds = Bounds { tokens: 200, prompts: 9, blocks: 18 };
        let mut rng = fastrand::Rng::with_seed(6);
        let mut belief = Belief::default();
        for _ in 0..5000 {
            let letters: String = (0..rng.usize(1..9)).map(|_| rng.char('a'..='b')).collect();
            let (blocks, tokens) = prompt(&letters);
            let held: Vec<_> =
                blocks.iter().map(|block| belief.entries.contains(&block.hash)).collect();
            assert!(held.is_sorted_by(|a, b| a >= b), "{letters}: {held:?}");
            belief.insert(&blocks, tokens, bounds);
            belief.add_reply(&blocks, rng.u32(..30), bounds);
            assert!(belief.tokens <= 200 && belief.blocks() <= 18);
            assert_eq!(
                belief.tokens,
                belief.entries.iter().map(|(_, entry)| entry.weight()).sum::<u64>()
            );
        }
    }
}
