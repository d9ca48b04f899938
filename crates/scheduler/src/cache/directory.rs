//! Where each prefix was last sent, so that a large pool need not ask every deployment's index.
//!
//! It is only a hint: entries overwrite each other, and the deployment's own index has the last word.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use tailwise_prompt::Block;

/// A table of prefixes' hashes and deployments' indexes, at the slots that the hashes pick.
#[derive(Debug, Default)]
pub(crate) struct Directory(Vec<(u32, u32)>);

impl Directory {
    /// `deployments` is how many the pool has.
    pub fn record(&mut self, blocks: &[Block], deployment: usize, deployments: usize) {
        /// Room for the prefixes of a few hundred prompts, as a GPU caches, in 16 KiB.
        const SLOTS_PER_DEPLOYMENT: usize = 2048;

        let size = (deployments * SLOTS_PER_DEPLOYMENT).next_power_of_two();
        if self.0.len() < size {
            self.0 = vec![(0, 0); size];
        }
        for hash in checkpoints(blocks) {
            let (slot, tag) = self.place_of(hash);
            self.0[slot] = (tag, deployment as u32);
        }
    }

    /// The deployments that last got a prefix of these blocks, the shortest prefix first.
    pub fn lookup(&self, blocks: &[Block]) -> impl Iterator<Item = usize> {
        checkpoints(blocks).filter_map(|hash| {
            let (slot, tag) = self.place_of(hash);
            self.0.get(slot).filter(|(found, _)| *found == tag).map(|(_, at)| *at as usize)
        })
    }

    fn place_of(&self, hash: u64) -> (usize, u32) {
        let hash = FixedState::default().hash_one(hash);
        (hash as usize & self.0.len().wrapping_sub(1), (hash >> u32::BITS) as u32)
    }
}

/// The hashes of prefixes that each grow by a quarter, so a prompt has at most a few dozen.
fn checkpoints(blocks: &[Block]) -> impl Iterator<Item = u64> {
    let lengths = std::iter::successors(Some(0), |nth| Some(nth + 1 + nth / 4));
    lengths.map_while(|nth| blocks.get(nth)).map(|block| block.hash)
}
