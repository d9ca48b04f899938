//! The conversations that a pool has seen lately, and which of them a request continues.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use foldhash::fast::FixedState;

use super::conversation::{Conversation, ConversationId};
use super::fingerprint::Fingerprint;
use crate::id::TenantId;
use crate::request::Request;

/// Each takes about a kilobyte.
const MAX_CONVERSATIONS: usize = 8192;

#[derive(Debug, Default)]
pub(super) struct Registry {
    all: Vec<Conversation>,
    /// Once `all` is full, where to look next for a conversation to forget.
    clock_hand: usize,
    /// By the keys of [`keys`].
    by_key: HashMap<u64, ConversationId, FixedState>,
}

/// The conversation that a request continues.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub id: ConversationId,
    /// Most of its last prompt begins the new one. Otherwise only the session's name is the same.
    pub has_same_text: bool,
}

impl Registry {
    /// A session's name alone matches only while its conversation is idle: the client has then
    /// rewritten its history. A busy one has started a subagent.
    pub fn find(&self, request: &Request, fingerprint: &Fingerprint) -> Option<Match> {
        let (name, session) = (name(request.tenant, request.session), request.session);
        let by_text = fingerprint.longest_first().find_map(|hash| self.by_key.get(&(hash ^ name)));
        let by_name = || self.by_key.get(&session?).filter(|id| self[**id].open_turns == 0);
        Some(Match { id: *by_text.or_else(by_name)?, has_same_text: by_text.is_some() })
    }

    pub fn knows(&self, session: u64) -> bool {
        self.by_key.contains_key(&session)
    }

    /// `None` if there is no room, as the conversations that could be forgotten are still in use.
    pub fn insert(&mut self, conversation: Conversation) -> Option<ConversationId> {
        /// Bounds the search, which seldom takes a second step.
        const MAX_STEPS: usize = 16;

        if self.all.len() < MAX_CONVERSATIONS {
            self.all.push(conversation);
            return Some(ConversationId(self.all.len() - 1));
        }
        for _ in 0..MAX_STEPS {
            let id = ConversationId(self.clock_hand);
            self.clock_hand = (self.clock_hand + 1) % MAX_CONVERSATIONS;
            if self[id].open_turns == 0 && self[id].place.is_none() {
                self.remove_keys(id);
                self[id] = conversation;
                return Some(id);
            }
        }
        None
    }

    /// Makes this the conversation's latest turn.
    pub fn update(&mut self, id: ConversationId, fingerprint: Fingerprint, tokens: u32) {
        self.remove_keys(id);
        (self[id].fingerprint, self[id].tokens) = (fingerprint, tokens);
        self.by_key.extend(keys(&self[id]).map(|key| (key, id)));
    }

    fn remove_keys(&mut self, id: ConversationId) {
        for key in keys(&self[id]) {
            if self.by_key.get(&key) == Some(&id) {
                self.by_key.remove(&key);
            }
        }
    }
}

/// Its text under its name, and its session alone.
fn keys(conversation: &Conversation) -> impl Iterator<Item = u64> + use<> {
    let Conversation { tenant, session, ref fingerprint, .. } = *conversation;
    fingerprint.anchor().map(|hash| hash ^ name(tenant, session)).into_iter().chain(session)
}

/// Keeps tenants' conversations apart, even if they share a cache. A session is already one tenant's.
fn name(tenant: TenantId, session: Option<u64>) -> u64 {
    session.unwrap_or(tenant.0)
}

impl Index<ConversationId> for Registry {
    type Output = Conversation;

    fn index(&self, id: ConversationId) -> &Conversation {
        &self.all[id.0]
    }
}

impl IndexMut<ConversationId> for Registry {
    fn index_mut(&mut self, id: ConversationId) -> &mut Conversation {
        &mut self.all[id.0]
    }
}
