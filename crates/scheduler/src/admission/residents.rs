//! The conversations that have a place on one deployment, and the memory that they take.

use super::conversation::{Conversation, ConversationId};
use super::registry::Registry;

#[derive(Debug, Default)]
pub(super) struct Residents {
    /// In the order of their fingerprints.
    members: Vec<ConversationId>,
    /// With each shared prefix counted once.
    tokens: f64,
    /// A moving average of the tokens that the backend's other requests hold.
    other_tokens: f64,
    pub neighbours: Neighbours,
}

/// The residents that the same backend has under other model names.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Neighbours {
    pub pools: u32,
    pub tokens: f64,
}

impl Residents {
    pub fn members(&self) -> &[ConversationId] {
        &self.members
    }

    pub fn tokens(&self) -> f64 {
        self.tokens
    }

    /// Adds a conversation, or takes note of its new turn.
    pub fn put(&mut self, id: ConversationId, registry: &Registry) {
        self.members.retain(|member| *member != id);
        self.members.insert(self.rank(&registry[id], registry), id);
        self.count(registry);
    }

    pub fn remove(&mut self, id: ConversationId, registry: &Registry) {
        self.members.retain(|member| *member != id);
        self.count(registry);
    }

    /// Other requests have held `tokens` for this `share` of the time that the average spans.
    pub fn note_others(&mut self, tokens: f64, share: f64) {
        self.other_tokens += (tokens - self.other_tokens) * share.min(1.0);
    }

    /// The tokens that are free in a memory of `size`; negative if it overflows.
    pub fn room(&self, size: f64) -> f64 {
        // However much other traffic there is, these may keep half the memory, or an even share.
        let least = size / f64::from(self.neighbours.pools.max(1) + 1);
        (size - self.other_tokens.max(self.neighbours.tokens)).max(least) - self.tokens
    }

    /// The tokens that one more conversation would add.
    pub fn added_by(&self, new: &Conversation, registry: &Registry) -> f64 {
        // In sorted order, the longest common prefix is with a neighbour.
        let neighbours =
            self.members.iter().skip(self.rank(new, registry).saturating_sub(1)).take(2);
        let shared = neighbours.map(|id| new.fingerprint.shared_with(&registry[*id].fingerprint));
        new.tokens.saturating_sub(shared.max().unwrap_or(0)).into()
    }

    fn rank(&self, conversation: &Conversation, registry: &Registry) -> usize {
        self.members.partition_point(|id| registry[*id].fingerprint < conversation.fingerprint)
    }

    fn count(&mut self, registry: &Registry) {
        let all = || self.members.iter().map(|id| &registry[*id]);
        let shared = all()
            .zip(all().skip(1))
            .map(|(one, next)| next.fingerprint.shared_with(&one.fingerprint));
        self.tokens =
            all().map(|it| f64::from(it.tokens)).sum::<f64>() - shared.map(f64::from).sum::<f64>();
    }
}
