//! The prefix index: a model of what one deployment has in its prefix cache.
//!
//! Engines do not say what they cache, so the index records what was sent and evicts as they do.

use tailwise_prompt::Block;

use super::runs::{Run, Runs, end_of};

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

/// An LRU of blocks, held in runs. A prompt's blocks are touched from last to first, so they are
/// evicted from its end, and what remains of any prompt is a prefix of it.
#[derive(Debug, Default)]
pub(crate) struct PrefixIndex {
    runs: Runs,
    /// How many prompts have been entered. It wraps around.
    prompts: u32,
    has_evicted: bool,
}

impl PrefixIndex {
    pub fn blocks(&self) -> usize {
        self.runs.blocks
    }

    pub fn tokens(&self) -> u64 {
        self.runs.tokens
    }

    /// The prompt tokens that running requests hold, with each shared one counted once.
    pub fn pinned_tokens(&self) -> u64 {
        self.runs.pinned_tokens
    }

    /// Whether its bounds have ever made it drop a block.
    pub fn has_evicted(&self) -> bool {
        self.has_evicted
    }

    pub fn overlap(&self, blocks: &[Block], prompt_tokens: u32) -> Overlap {
        let (mut cached, mut pinned, mut reply_tokens) = (0, 0, 0);
        while let Some(run) = blocks.get(cached).and_then(|block| self.runs.get(block.hash)) {
            let shared = run.shared_with(&blocks[cached..]);
            cached += shared;
            reply_tokens = if shared == run.blocks.len() { run.reply_tokens } else { 0 };
            if run.pins > 0 {
                pinned = cached;
            }
        }
        let tokens = |count: usize| tokens_of(&blocks[..count], prompt_tokens);
        // An engine always computes the last token.
        let most = prompt_tokens.saturating_sub(1);
        Overlap {
            blocks: cached,
            tokens: tokens(cached).saturating_add(reply_tokens).min(most),
            pinned_tokens: tokens(pinned),
        }
    }

    /// Enters the prompt of a request that has been sent, and keeps it while the request runs.
    pub fn pin(&mut self, blocks: &[Block], prompt_tokens: u32, bounds: Bounds) {
        self.prompts = self.prompts.wrapping_add(1);
        // Where the pins or the confirmation change. The runs in between become one, so a
        // conversation does not gain a run with each turn.
        let (mut cuts, new) = (Vec::new(), (0, false));
        let mut end = 0;
        for (start, run) in self.runs.take_along(blocks) {
            cuts.extend((start > end).then_some((end, new)));
            cuts.push((start, (run.pins, run.is_confirmed)));
            end = start + run.blocks.len();
        }
        cuts.extend((blocks.len() > end).then_some((end, new)));
        cuts.dedup_by_key(|(_, state)| *state);

        let mut end = blocks.len();
        for (start, (pins, is_confirmed)) in cuts.into_iter().rev() {
            self.runs.touch(Run {
                blocks: blocks[start..end].to_vec(),
                prompt_tokens,
                start: tokens_of(&blocks[..start], prompt_tokens),
                // An earlier reply is now part of the prompt, whose later blocks count its tokens.
                reply_tokens: 0,
                pins: pins + 1,
                last_prompt: self.prompts,
                is_confirmed,
                last_use: 0,
            });
            end = start;
        }
        self.evict(bounds);
    }

    /// A request has ended. Its blocks are touched again, as an engine starts to age them only now.
    pub fn unpin(&mut self, blocks: &[Block], reply_tokens: u32, bounds: Bounds) {
        for (start, mut run) in self.runs.take_along(blocks).into_iter().rev() {
            if start + run.blocks.len() == blocks.len() {
                run.reply_tokens = run.reply_tokens.max(reply_tokens);
            }
            run.pins = run.pins.saturating_sub(1);
            self.runs.touch(Run { last_prompt: self.prompts, is_confirmed: true, ..run });
        }
        self.evict(bounds);
    }

    /// A request has ended before the engine computed its prompt. The blocks that it alone put here go.
    pub fn take_back(&mut self, blocks: &[Block]) {
        for (_, mut run) in self.runs.take_along(blocks).into_iter().rev() {
            run.pins = run.pins.saturating_sub(1);
            if run.pins > 0 || run.is_confirmed {
                self.runs.touch(run);
            }
        }
    }

    fn evict(&mut self, bounds: Bounds) {
        while let Some((first, kept)) = self.next_eviction(bounds) {
            self.runs.truncate(first, kept);
            self.has_evicted = true;
        }
    }

    /// The run that must be shortened, and how many of its blocks may stay. Pinned blocks are spared
    /// by the bound on tokens, but not by the other two.
    fn next_eviction(&self, bounds: Bounds) -> Option<(u64, usize)> {
        let oldest = self.runs.oldest()?;
        if u64::from(self.prompts.wrapping_sub(oldest.last_prompt)) >= bounds.prompts {
            return Some((oldest.first(), 0));
        }
        if let Some(excess @ 1..) = self.blocks().checked_sub(bounds.blocks) {
            return Some((oldest.first(), oldest.blocks.len().saturating_sub(excess)));
        }
        let room = bounds.tokens.max(self.pinned_tokens());
        let excess = self.tokens().checked_sub(room).filter(|excess| *excess > 0)?;
        let oldest = self.runs.oldest_unpinned()?;
        let kept = oldest.size().checked_sub(excess).map_or(0, |room| oldest.blocks_within(room));
        Some((oldest.first(), kept))
    }
}

/// The tokens in a prefix of a prompt.
fn tokens_of(prefix: &[Block], prompt_tokens: u32) -> u32 {
    prefix.last().map_or(0, |block| end_of(block, prompt_tokens))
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
    fn a_conversation_stays_a_few_runs_however_many_turns_it_has() {
        let mut index = PrefixIndex::default();
        for turn in 1..100 {
            let blocks: Vec<_> = (0..turn * 7).map(|hash| Block { hash, end: 1.0 }).collect();
            index.pin(&blocks, 1000, ROOMY);
            index.unpin(&blocks, 10, ROOMY);
            assert!(index.runs.len() <= 2 && index.blocks() == blocks.len());
        }
    }

    #[test]
    fn a_trace_whose_hashes_are_no_chain_leaves_it_bounded() {
        let bounds = Bounds { tokens: 100, blocks: 12, ..ROOMY };
        let (mut rng, mut index) = (fastrand::Rng::with_seed(2), PrefixIndex::default());
        for _ in 0..2000 {
            let (mut blocks, tokens) = prompt(&"a".repeat(rng.usize(..9)));
            blocks.iter_mut().for_each(|block| block.hash = rng.u64(..10));
            assert!(index.overlap(&blocks, tokens).blocks <= blocks.len());
            index.pin(&blocks, tokens, bounds);
            index.unpin(&blocks, 5, bounds);
            assert!(index.blocks() <= 12);
        }
    }

    /// The same rules with an entry for each block, the least recently used first.
    #[derive(Default)]
    struct ByBlock {
        entries: Vec<Entry>,
        prompts: u32,
    }

    #[derive(Clone, Copy, Default)]
    struct Entry {
        hash: u64,
        tokens: u32,
        reply_tokens: u32,
        pins: u32,
        last_prompt: u32,
        is_confirmed: bool,
    }

    impl ByBlock {
        fn take(&mut self, block: &Block) -> Option<Entry> {
            let at = self.entries.iter().position(|entry| entry.hash == block.hash)?;
            Some(self.entries.remove(at))
        }

        /// Blocks, tokens and pinned tokens.
        fn totals(&self) -> (usize, u64, u64) {
            let sum = |of: fn(&Entry) -> u32| self.entries.iter().map(of).sum::<u32>().into();
            let pinned = sum(|entry| entry.tokens * entry.pins.min(1));
            (self.entries.len(), sum(|entry| entry.tokens + entry.reply_tokens), pinned)
        }

        fn overlap(&self, blocks: &[Block], prompt_tokens: u32) -> Overlap {
            let find = |block: &Block| self.entries.iter().find(|entry| entry.hash == block.hash);
            let held: Vec<_> = blocks.iter().map_while(find).collect();
            let pinned = held.iter().rposition(|entry| entry.pins > 0).map_or(0, |at| at + 1);
            let tokens = tokens_of(&blocks[..held.len()], prompt_tokens)
                + held.last().map_or(0, |entry| entry.reply_tokens);
            Overlap {
                blocks: held.len(),
                tokens: tokens.min(prompt_tokens - 1),
                pinned_tokens: tokens_of(&blocks[..pinned], prompt_tokens),
            }
        }

        fn pin(&mut self, blocks: &[Block], prompt_tokens: u32) {
            self.prompts += 1;
            for (nth, block) in blocks.iter().enumerate().rev() {
                let old = self.take(block).unwrap_or_default();
                self.entries.push(Entry {
                    hash: block.hash,
                    tokens: end_of(block, prompt_tokens) - tokens_of(&blocks[..nth], prompt_tokens),
                    reply_tokens: 0,
                    pins: old.pins + 1,
                    last_prompt: self.prompts,
                    ..old
                });
            }
        }

        /// Without a reply, the prompt is taken back.
        fn end(&mut self, blocks: &[Block], reply_tokens: Option<u32>) {
            for block in blocks.iter().rev() {
                let Some(mut entry) = self.take(block) else { continue };
                entry.pins = entry.pins.saturating_sub(1);
                if let Some(tokens) = reply_tokens {
                    let tokens = if blocks.last() == Some(block) { tokens } else { 0 };
                    entry.reply_tokens = entry.reply_tokens.max(tokens);
                    (entry.last_prompt, entry.is_confirmed) = (self.prompts, true);
                }
                self.entries.extend(Some(entry).filter(|it| it.pins > 0 || it.is_confirmed));
            }
        }

        fn evict(&mut self, bounds: Bounds) {
            while let Some(oldest) = self.entries.first() {
                let (blocks, tokens, pinned) = self.totals();
                let is_displaced = u64::from(self.prompts - oldest.last_prompt) >= bounds.prompts;
                let at = match self.entries.iter().position(|entry| entry.pins == 0) {
                    _ if is_displaced || blocks > bounds.blocks => 0,
                    Some(at) if tokens > bounds.tokens.max(pinned) => at,
                    _ => break,
                };
                self.entries.remove(at);
            }
        }
    }

    #[test]
    fn it_agrees_with_an_lru_of_single_blocks() {
        let mut rng = fastrand::Rng::with_seed(6);
        for bounds in [
            Bounds { tokens: 200, ..ROOMY },
            Bounds { prompts: 3, ..ROOMY },
            Bounds { blocks: 18, ..ROOMY },
            Bounds { tokens: 200, prompts: 9, blocks: 18 },
        ] {
            let (mut index, mut plain) = (PrefixIndex::default(), ByBlock::default());
            let mut running: Vec<Vec<Block>> = Vec::new();
            for _ in 0..5000 {
                let mut letter = || if rng.u8(..5) == 0 { 'b' } else { 'a' };
                let letters: String = (0..12).map(|_| letter()).collect();
                let (blocks, tokens) = prompt(&letters[..rng.usize(1..=12)]);
                let tokens = tokens + rng.u32(..9);
                assert_eq!(index.overlap(&blocks, tokens), plain.overlap(&blocks, tokens));
                if running.len() <= rng.usize(..6) {
                    index.pin(&blocks, tokens, bounds);
                    plain.pin(&blocks, tokens);
                    plain.evict(bounds);
                    running.push(blocks);
                } else if rng.u8(..4) == 0 {
                    let blocks = running.swap_remove(rng.usize(..running.len()));
                    index.take_back(&blocks);
                    plain.end(&blocks, None);
                } else {
                    let blocks = running.swap_remove(rng.usize(..running.len()));
                    let reply_tokens = rng.u32(..30);
                    index.unpin(&blocks, reply_tokens, bounds);
                    plain.end(&blocks, Some(reply_tokens));
                    plain.evict(bounds);
                }
                assert_eq!((index.blocks(), index.tokens(), index.pinned_tokens()), plain.totals());
            }
        }
    }
}
