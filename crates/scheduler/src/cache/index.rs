//! The prefix index: a model of what one deployment has in its prefix cache.
//!
//! Engines do not say what they cache, so the index records what was sent and evicts as they do.

use tailwise_prompt::Block;

use super::lru_map::LruMap;

/// The limits beyond which the index evicts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    /// The size of the engine's cache.
    pub tokens: u64,
    /// How many of the latest prompts the engine keeps.
    pub prompts: u64,
    /// The gateway's own limit on the index.
    pub blocks: usize,
}

/// The prefix of a prompt that is cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Overlap {
    pub blocks: usize,
    pub tokens: u32,
    /// The part that running requests hold, and that therefore takes no more KV memory.
    pub pinned_tokens: u32,
}

/// One cached block.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    tokens: u32,
    /// The reply that followed this block, which the engine has cached too.
    reply_tokens: u32,
    /// How many running requests hold it.
    pins: u32,
    /// The index's count of prompts when it was last used.
    last_prompt: u32,
    /// A request with this block has run to its end, so the engine really has it.
    is_confirmed: bool,
}

impl Entry {
    fn size(self) -> u64 {
        u64::from(self.tokens) + u64::from(self.reply_tokens)
    }

    fn pinned_size(self) -> u64 {
        if self.pins > 0 { self.tokens.into() } else { 0 }
    }
}

/// An LRU of blocks. A prompt's blocks are touched from last to first, so they are evicted from its
/// end, and what remains of any prompt is a prefix of it.
#[derive(Debug, Default)]
pub(crate) struct PrefixIndex {
    entries: LruMap<Entry>,
    tokens: u64,
    pinned_tokens: u64,
    /// How many prompts have been entered. It wraps around.
    prompts: u32,
    has_evicted: bool,
}

impl PrefixIndex {
    pub fn blocks(&self) -> usize {
        self.entries.len()
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The prompt tokens that running requests hold, with each shared one counted once.
    pub fn pinned_tokens(&self) -> u64 {
        self.pinned_tokens
    }

    /// Whether its bounds have ever made it drop a block.
    pub fn has_evicted(&self) -> bool {
        self.has_evicted
    }

    pub fn overlap(&self, blocks: &[Block], prompt_tokens: u32) -> Overlap {
        let cached = count_leading(blocks, |block| self.entries.peek(block.hash).is_some());
        let entry = |block: &Block| self.entries.peek(block.hash).copied().unwrap_or_default();
        let Some(last) = blocks[..cached].last() else { return Overlap::default() };
        let last_entry = entry(last);
        let tokens = end_of(last, prompt_tokens).saturating_add(last_entry.reply_tokens);
        let pinned = if last_entry.pins > 0 {
            cached
        } else {
            count_leading(&blocks[..cached], |block| entry(block).pins > 0)
        };
        Overlap {
            blocks: cached,
            // An engine always computes the last token.
            tokens: tokens.min(prompt_tokens.saturating_sub(1)),
            pinned_tokens: blocks[..pinned].last().map_or(0, |block| end_of(block, prompt_tokens)),
        }
    }

    /// Enters the prompt of a request that has been sent, and keeps it while the request runs.
    pub fn pin(&mut self, blocks: &[Block], prompt_tokens: u32, bounds: Bounds) {
        self.prompts = self.prompts.wrapping_add(1);
        for (nth, block) in blocks.iter().enumerate().rev() {
            let start = blocks[..nth].last().map_or(0, |before| end_of(before, prompt_tokens));
            let tokens = end_of(block, prompt_tokens).saturating_sub(start);
            let entry = self.entries.touch(block.hash);
            // An earlier reply is now part of the prompt, whose later blocks count its tokens.
            let (pins, last_prompt) = (entry.pins + 1, self.prompts);
            let new = Entry { tokens, reply_tokens: 0, pins, last_prompt, ..*entry };
            let old = std::mem::replace(entry, new);
            self.update_totals(old, new);
        }
        self.evict(bounds);
    }

    /// A request has ended. Its blocks are touched again, as an engine starts to age them only now.
    pub fn unpin(&mut self, blocks: &[Block], mut reply_tokens: u32, bounds: Bounds) {
        for block in blocks.iter().rev() {
            // The reply is counted with the last block alone.
            let reply_tokens = std::mem::take(&mut reply_tokens);
            if self.entries.peek(block.hash).is_some() {
                let entry = self.entries.touch(block.hash);
                let new = Entry {
                    tokens: entry.tokens,
                    reply_tokens: reply_tokens.max(entry.reply_tokens),
                    pins: entry.pins.saturating_sub(1),
                    last_prompt: self.prompts,
                    is_confirmed: true,
                };
                let old = std::mem::replace(entry, new);
                self.update_totals(old, new);
            }
        }
        self.evict(bounds);
    }

    /// A request has ended before the engine computed its prompt. The blocks that it alone put here go.
    pub fn take_back(&mut self, blocks: &[Block]) {
        for block in blocks.iter().rev() {
            let Some(&old) = self.entries.peek(block.hash) else { continue };
            let mut new = Entry { pins: old.pins.saturating_sub(1), ..old };
            if new.pins > 0 || new.is_confirmed {
                *self.entries.touch(block.hash) = new;
            } else {
                self.entries.remove(block.hash);
                new = Entry::default();
            }
            self.update_totals(old, new);
        }
    }

    /// Pinned blocks are spared by the bound on tokens, but not by the other two.
    fn evict(&mut self, bounds: Bounds) {
        let mut spared = 0;
        while let Some((hash, &oldest)) = self.entries.oldest() {
            let is_displaced =
                u64::from(self.prompts.wrapping_sub(oldest.last_prompt)) >= bounds.prompts;
            if !is_displaced && self.entries.len() <= bounds.blocks {
                if self.tokens <= bounds.tokens.max(self.pinned_tokens)
                    || spared >= self.entries.len()
                {
                    break;
                }
                if oldest.pins > 0 {
                    self.entries.touch(hash);
                    spared += 1;
                    continue;
                }
            }
            self.entries.remove(hash);
            self.update_totals(oldest, Entry::default());
            self.has_evicted = true;
        }
    }

    fn update_totals(&mut self, old: Entry, new: Entry) {
        self.tokens = self.tokens + new.size() - old.size();
        self.pinned_tokens = self.pinned_tokens + new.pinned_size() - old.pinned_size();
    }
}

/// How many blocks from the start pass `test`, which those after them all fail. It is an
/// exponential search, since most deployments cache few of a prompt's blocks or none.
fn count_leading(blocks: &[Block], test: impl Fn(&Block) -> bool) -> usize {
    /// The stride grows by this factor, which reaches the end of any prompt in a few lookups.
    const GROWTH: usize = 8;
    let (mut passed, mut stride) = (0, 1);
    while blocks.get(passed + stride - 1).is_some_and(&test) {
        passed += stride;
        stride *= GROWTH;
    }
    passed + blocks[passed..blocks.len().min(passed + stride - 1)].partition_point(test)
}

/// The prompt's tokens up to the end of `block`.
fn end_of(block: &Block, prompt_tokens: u32) -> u32 {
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

    fn after(prompts: &[&str], bounds: Bounds) -> PrefixIndex {
        let mut index = PrefixIndex::default();
        for (blocks, tokens) in prompts.iter().map(|letters| prompt(letters)) {
            index.pin(&blocks, tokens, bounds);
        }
        index
    }

    fn cached(index: &PrefixIndex, letters: &str) -> u32 {
        let (blocks, tokens) = prompt(letters);
        index.overlap(&blocks, tokens).tokens
    }

    #[test]
    fn prompts_are_evicted_from_their_ends_once_they_have_run() {
        let bounds = Bounds { tokens: 50, ..ROOMY };
        let mut index = after(&["abcd", "xyz"], bounds);
        assert_eq!(cached(&index, "abcdq"), 40);
        index.unpin(&prompt("abcd").0, 0, bounds);
        assert_eq!((cached(&index, "abcdq"), cached(&index, "xyzq")), (20, 30));
    }

    #[test]
    fn a_single_slot_holds_only_the_last_prompt() {
        let index = after(&["abcd", "abx"], Bounds { prompts: 1, ..ROOMY });
        assert_eq!((cached(&index, "abcd"), cached(&index, "abxq")), (20, 30));
    }

    #[test]
    fn a_reply_counts_as_cached_for_the_next_turn() {
        let mut index = after(&["ab"], ROOMY);
        index.unpin(&prompt("ab").0, 10, ROOMY);
        assert_eq!(cached(&index, "abcd"), 30);
    }

    #[test]
    fn a_prefix_that_running_requests_share_takes_memory_once() {
        let mut index = after(&["abc", "abx"], ROOMY);
        assert_eq!(index.pinned_tokens(), 40);
        index.unpin(&prompt("abc").0, 0, ROOMY);
        assert_eq!(index.pinned_tokens(), 30);
        let overlap = index.overlap(&prompt("abcd").0, 40);
        assert_eq!((overlap.tokens, overlap.pinned_tokens), (30, 20));
    }

    #[test]
    fn a_failed_request_takes_back_only_what_no_other_has_sent() {
        let mut index = after(&["abcd", "abx", "ay"], ROOMY);
        index.unpin(&prompt("ay").0, 0, ROOMY);
        index.take_back(&prompt("abcd").0);
        assert_eq!((cached(&index, "abcdq"), cached(&index, "abxq")), (20, 30));
        index.take_back(&prompt("abx").0);
        assert_eq!((cached(&index, "abxq"), index.pinned_tokens()), (10, 0));
    }

    #[test]
    fn it_stays_bounded_and_holds_only_prefixes() {
        let bounds = Bounds { tokens: 200, prompts: 9, blocks: 18 };
        let mut rng = fastrand::Rng::with_seed(6);
        let mut index = PrefixIndex::default();
        for _ in 0..5000 {
            let letters: String = (0..rng.usize(1..9)).map(|_| rng.char('a'..='b')).collect();
            let (blocks, tokens) = prompt(&letters);
            let held: Vec<_> =
                blocks.iter().map(|block| index.entries.peek(block.hash).is_some()).collect();
            assert!(held.is_sorted_by(|a, b| a >= b), "{letters}: {held:?}");
            index.pin(&blocks, tokens, bounds);
            index.unpin(&blocks, rng.u32(..30), bounds);
            assert!(index.tokens <= 200 && index.blocks() <= 18);
            assert_eq!(index.tokens, index.entries.values().map(|entry| entry.size()).sum::<u64>());
        }
    }
}
