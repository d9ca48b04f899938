//! What one backend is believed to have in its prefix cache.

use tailwise_prompt::Block;

use crate::recency::Recency;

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
    /// The part that running requests hold, and that therefore takes no more KV memory.
    pub pinned_tokens: u32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    tokens: u32,
    /// The reply that followed this block, which the engine has cached too.
    reply_tokens: u32,
    /// Running requests that hold it.
    pins: u32,
    last_prompt: u32,
}

/// An LRU of blocks. A block is always more recent than those after it, so what is held of any
/// prompt is a prefix of it.
#[derive(Debug, Default)]
pub(crate) struct Belief {
    entries: Recency<Entry>,
    tokens: u64,
    pinned_tokens: u64,
    prompts: u32,
    /// Something has been evicted, so the bounds have had a say in what it believes.
    pub has_evicted: bool,
}

impl Belief {
    pub fn blocks(&self) -> usize {
        self.entries.len()
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The prompt tokens that running requests hold, each shared one counted once.
    pub fn pinned_tokens(&self) -> u64 {
        self.pinned_tokens
    }

    pub fn overlap(&self, blocks: &[Block], prompt_tokens: u32) -> Overlap {
        let held = leading(blocks, |block| self.entries.peek(block.hash).is_some());
        let entry = |block: &Block| self.entries.peek(block.hash).copied().unwrap_or_default();
        let Some(last) = blocks[..held].last() else { return Overlap::default() };
        let last_entry = entry(last);
        let tokens = tokens_before(last, prompt_tokens).saturating_add(last_entry.reply_tokens);
        let pinned = if last_entry.pins > 0 {
            held
        } else {
            leading(&blocks[..held], |it| entry(it).pins > 0)
        };
        Overlap {
            blocks: held,
            // An engine always computes the last token.
            tokens: tokens.min(prompt_tokens.saturating_sub(1)),
            pinned_tokens: blocks[..pinned].last().map_or(0, |it| tokens_before(it, prompt_tokens)),
        }
    }

    /// A request has been sent.
    pub fn pin(&mut self, blocks: &[Block], prompt_tokens: u32, bounds: Bounds) {
        self.prompts = self.prompts.wrapping_add(1);
        for (at, block) in blocks.iter().enumerate().rev() {
            let start =
                blocks[..at].last().map_or(0, |before| tokens_before(before, prompt_tokens));
            let tokens = tokens_before(block, prompt_tokens).saturating_sub(start);
            let entry = self.entries.touch(block.hash);
            // A reply that the prompt has taken in is counted by the blocks that now hold it.
            let new =
                Entry { tokens, reply_tokens: 0, pins: entry.pins + 1, last_prompt: self.prompts };
            let old = std::mem::replace(entry, new);
            self.account(old, new);
        }
        self.trim(bounds);
    }

    /// A request has ended. Only now does an engine start to age its blocks.
    pub fn unpin(&mut self, blocks: &[Block], mut reply_tokens: u32, bounds: Bounds) {
        for block in blocks.iter().rev() {
            let reply_tokens = std::mem::take(&mut reply_tokens);
            if self.entries.peek(block.hash).is_some() {
                let entry = self.entries.touch(block.hash);
                let reply_tokens = reply_tokens.max(entry.reply_tokens);
                let new = Entry {
                    pins: entry.pins.saturating_sub(1),
                    reply_tokens,
                    last_prompt: self.prompts,
                    ..*entry
                };
                let old = std::mem::replace(entry, new);
                self.account(old, new);
            }
        }
        self.trim(bounds);
    }

    /// Takes back blocks that the engine never got to compute.
    pub fn remove(&mut self, blocks: &[Block]) {
        for block in blocks {
            if let Some(old) = self.entries.remove(block.hash) {
                self.account(old, Entry::default());
            }
        }
    }

    fn trim(&mut self, bounds: Bounds) {
        let mut spared = 0;
        while let Some((hash, &oldest)) = self.entries.oldest() {
            let displaced =
                u64::from(self.prompts.wrapping_sub(oldest.last_prompt)) >= bounds.prompts;
            if !displaced && self.entries.len() <= bounds.blocks {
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
            self.account(oldest, Entry::default());
            self.has_evicted = true;
        }
    }

    fn account(&mut self, old: Entry, new: Entry) {
        self.tokens = self.tokens + new.weight() - old.weight();
        self.pinned_tokens = self.pinned_tokens + new.pinned_weight() - old.pinned_weight();
    }
}

impl Entry {
    fn weight(self) -> u64 {
        u64::from(self.tokens) + u64::from(self.reply_tokens)
    }

    fn pinned_weight(self) -> u64 {
        if self.pins > 0 { self.tokens.into() } else { 0 }
    }
}

/// How many blocks from the start pass `test`. It gallops, as most backends hold few or none.
fn leading(blocks: &[Block], test: impl Fn(&Block) -> bool) -> usize {
    let (mut passed, mut stride) = (0, 1);
    while blocks.get(passed + stride - 1).is_some_and(&test) {
        passed += stride;
        stride *= 8;
    }
    passed + blocks[passed..blocks.len().min(passed + stride - 1)].partition_point(test)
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
            belief.pin(&blocks, tokens, bounds);
        }
        belief
    }

    fn cached(belief: &Belief, letters: &str) -> u32 {
        let (blocks, tokens) = prompt(letters);
        belief.overlap(&blocks, tokens).tokens
    }

    #[test]
    fn prompts_are_evicted_from_their_ends_once_they_have_run() {
        let bounds = Bounds { tokens: 50, ..ROOMY };
        let mut belief = after(&["abcd", "xyz"], bounds);
        assert_eq!(cached(&belief, "abcdq"), 40);
        belief.unpin(&prompt("abcd").0, 0, bounds);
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
        belief.unpin(&prompt("ab").0, 10, ROOMY);
        assert_eq!(cached(&belief, "abcd"), 30);
    }

    #[test]
    fn a_prefix_that_running_requests_share_takes_memory_once() {
        let mut belief = after(&["abc", "abx"], ROOMY);
        assert_eq!(belief.pinned_tokens(), 40);
        belief.unpin(&prompt("abc").0, 0, ROOMY);
        assert_eq!(belief.pinned_tokens(), 30);
        let overlap = belief.overlap(&prompt("abcd").0, 40);
        assert_eq!((overlap.tokens, overlap.pinned_tokens), (30, 20));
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
                blocks.iter().map(|block| belief.entries.peek(block.hash).is_some()).collect();
            assert!(held.is_sorted_by(|a, b| a >= b), "{letters}: {held:?}");
            belief.pin(&blocks, tokens, bounds);
            belief.unpin(&blocks, rng.u32(..30), bounds);
            assert!(belief.tokens <= 200 && belief.blocks() <= 18);
            assert_eq!(
                belief.tokens,
                belief.entries.values().map(|entry| entry.weight()).sum::<u64>()
            );
        }
    }
}
