//! The prefix index's storage: runs of blocks, in the order of their last use.
//!
//! Hashes are chained, so a run is found by its first block, and a prompt that has any of its blocks
//! has all before that one. A long prompt therefore takes a few lookups, not one for each block.

use std::collections::{BTreeMap, HashMap};

use foldhash::fast::FixedState;
use tailwise_prompt::Block;

/// Consecutive blocks that were last used together.
#[derive(Debug)]
pub(super) struct Run {
    /// Never empty. They are those of the last prompt that was entered with them.
    pub blocks: Vec<Block>,
    /// That prompt's tokens, and how many of them lie before the run.
    pub prompt_tokens: u32,
    pub start: u32,
    /// The reply that followed its last block, which the engine has cached too.
    pub reply_tokens: u32,
    /// How many running requests hold it.
    pub pins: u32,
    /// The index's count of prompts when it was last used.
    pub last_prompt: u32,
    /// A request with these blocks has run to its end, so the engine really has them.
    pub is_confirmed: bool,
    /// [`Runs::touch`] sets it.
    pub last_use: u64,
}

#[derive(Debug, Default)]
pub(super) struct Runs {
    by_first: HashMap<u64, Run, FixedState>,
    /// Each run's first hash, by whether it is pinned and then by its last use.
    order: BTreeMap<(bool, u64), u64>,
    uses: u64,
    pub blocks: usize,
    pub tokens: u64,
    pub pinned_tokens: u64,
}

impl Run {
    pub fn first(&self) -> u64 {
        self.blocks[0].hash
    }

    /// In tokens, with its reply.
    pub fn size(&self) -> u64 {
        self.own_tokens() + u64::from(self.reply_tokens)
    }

    /// How many of its blocks `others` begin with. They must have its first.
    pub fn shared_with(&self, others: &[Block]) -> usize {
        let (mut shared, mut most) = (1, self.blocks.len().min(others.len()));
        while shared < most {
            let middle = (shared + most).div_ceil(2);
            if self.blocks[middle - 1].hash == others[middle - 1].hash {
                shared = middle;
            } else {
                most = middle - 1;
            }
        }
        shared
    }

    /// The most of its blocks, short of all, that have no more than so many tokens.
    pub fn blocks_within(&self, tokens: u64) -> usize {
        self.blocks[..self.blocks.len() - 1].partition_point(|it| self.tokens_to(it) <= tokens)
    }

    fn own_tokens(&self) -> u64 {
        self.blocks.last().map_or(0, |last| self.tokens_to(last))
    }

    fn pinned_tokens(&self) -> u64 {
        if self.pins > 0 { self.own_tokens() } else { 0 }
    }

    fn tokens_to(&self, block: &Block) -> u64 {
        end_of(block, self.prompt_tokens).saturating_sub(self.start).into()
    }

    fn place(&self) -> (bool, u64) {
        (self.pins > 0, self.last_use)
    }

    /// Keeps at least one block, and returns the rest with the reply.
    fn split_off(&mut self, kept: usize) -> Self {
        let start = end_of(&self.blocks[kept - 1], self.prompt_tokens);
        let reply_tokens = std::mem::take(&mut self.reply_tokens);
        Self { blocks: self.blocks.split_off(kept), start, reply_tokens, ..*self }
    }
}

impl Runs {
    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.by_first.len()
    }

    pub fn get(&self, first: u64) -> Option<&Run> {
        self.by_first.get(&first)
    }

    pub fn oldest_unpinned(&self) -> Option<&Run> {
        self.get(*self.order.range(..(true, 0)).next()?.1)
    }

    pub fn oldest(&self) -> Option<&Run> {
        let pinned = self.order.range((true, 0)..).next();
        let both = self.order.first_key_value().into_iter().chain(pinned);
        self.get(*both.min_by_key(|((_, last_use), _)| last_use)?.1)
    }

    /// Takes out all that it holds of a prompt, each run with the place where it starts. The rest of
    /// a run that leaves the prompt, or goes on after it, stays.
    pub fn take_along(&mut self, blocks: &[Block]) -> Vec<(usize, Run)> {
        let (mut taken, mut at) = (Vec::new(), 0);
        while let Some(block) = blocks.get(at) {
            // A failed request may have taken back the start of what another still has pinned.
            let Some(mut run) = self.remove(block.hash) else {
                at += 1;
                continue;
            };
            let shared = run.shared_with(&blocks[at..]);
            if shared < run.blocks.len() {
                self.insert(run.split_off(shared));
            }
            taken.push((at, run));
            at += shared;
        }
        taken
    }

    /// Enters a run as the most recently used.
    pub fn touch(&mut self, run: Run) {
        self.uses += 1;
        self.insert(Run { last_use: self.uses, ..run });
    }

    /// Drops a run's reply, and all but so many of its blocks.
    pub fn truncate(&mut self, first: u64, kept: usize) {
        if let Some(mut run) = self.remove(first).filter(|_| kept > 0) {
            run.blocks.truncate(kept);
            self.insert(Run { reply_tokens: 0, ..run });
        }
    }

    fn insert(&mut self, mut run: Run) {
        // There is another only if the hashes are no chain, as a trace's may not be.
        self.remove(run.first());
        // The bound on blocks must bound the memory too.
        if run.blocks.len() < run.blocks.capacity() / 2 {
            run.blocks = run.blocks.to_vec();
        }
        self.blocks += run.blocks.len();
        self.tokens += run.size();
        self.pinned_tokens += run.pinned_tokens();
        self.order.insert(run.place(), run.first());
        self.by_first.insert(run.first(), run);
    }

    fn remove(&mut self, first: u64) -> Option<Run> {
        let run = self.by_first.remove(&first)?;
        self.order.remove(&run.place());
        self.blocks -= run.blocks.len();
        self.tokens -= run.size();
        self.pinned_tokens -= run.pinned_tokens();
        Some(run)
    }
}

/// The prompt's tokens up to the end of `block`.
pub(super) fn end_of(block: &Block, prompt_tokens: u32) -> u32 {
    (block.end * prompt_tokens as f32).round() as u32
}
