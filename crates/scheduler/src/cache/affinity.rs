//! Which deployment a conversation should stay on.
//!
//! A conversation has affinity to the deployment that caches most of its prompt, or that last served
//! its session. A prefix that many conversations share gives none, or all of them would pile up on
//! the first deployment to see it.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::fast::FixedState;
use lru::LruCache;
use tailwise_prompt::Prompt;

use crate::request::Request;

/// Where one pool's requests have gone. Deployments are named by their index in the pool.
#[derive(Debug)]
pub(crate) struct Affinities {
    sessions: LruCache<u64, usize, FixedState>,
    /// The latest dispatches, newest first.
    recent: VecDeque<(Arc<Prompt>, usize)>,
}

/// What the caches say about where one request belongs.
pub(crate) struct Affinity {
    pub deployment: Option<usize>,
    /// Its cached prefix is shared by so many requests that caching it elsewhere too pays off.
    pub is_popular: bool,
    /// That prefix is moreover a system prompt common enough to cache on idle deployments as well.
    pub should_spread: bool,
}

impl Default for Affinities {
    fn default() -> Self {
        // A bounded `LruCache` would allocate all of its capacity at once, for every pool.
        let sessions = LruCache::unbounded_with_hasher(FixedState::default());
        Self { sessions, recent: VecDeque::new() }
    }
}

impl Affinities {
    pub fn record(&mut self, request: &Request, deployment: usize) {
        /// Enough dispatches to tell a popular prefix, and few enough to scan for each request.
        const MAX_RECENT: usize = 32;
        /// Bounds a pool's sessions to a few megabytes.
        const MAX_SESSIONS: usize = 65_536;

        self.recent.push_front((request.prompt.clone(), deployment));
        self.recent.truncate(MAX_RECENT);
        if let Some(session) = request.session {
            self.sessions.put(session, deployment);
            if self.sessions.len() > MAX_SESSIONS {
                self.sessions.pop_lru();
            }
        }
    }

    /// The deployment that last served the request's session.
    pub fn of_session(&self, request: &Request) -> Option<usize> {
        self.sessions.peek(&request.session?).copied()
    }

    /// Of the pool's `deployments`, `warmest` caches most of the request: `cached_blocks` blocks.
    pub fn of(
        &self,
        request: &Request,
        warmest: usize,
        cached_blocks: usize,
        deployments: usize,
    ) -> Affinity {
        /// A prefix is popular if it has more than this many deployments' share of the traffic, as
        /// one deployment could then not serve it all.
        const POPULAR_SHARES: f64 = 1.5;
        /// A single earlier request is only the conversation's own last turn.
        const SHARERS_TO_BE_POPULAR: usize = 2;
        /// A quarter of the recent requests, which idle deployments will soon get some of.
        const SHARERS_TO_SPREAD: usize = 8;

        let sharers = self.recent_sharers(&request.prompt, cached_blocks);
        let is_popular = sharers >= SHARERS_TO_BE_POPULAR
            && (sharers * deployments) as f64 > POPULAR_SHARES * self.recent.len() as f64;
        let is_system_prompt = cached_blocks <= request.prompt.preamble_blocks;
        let by_session = self.of_session(request);
        let by_prefix = (cached_blocks > 0 && !is_popular).then_some(warmest);
        // A cached system prompt says less about a conversation than its session does.
        let deployment =
            if is_system_prompt { by_session.or(by_prefix) } else { by_prefix.or(by_session) };
        let should_spread = is_popular && is_system_prompt && sharers >= SHARERS_TO_SPREAD;
        Affinity { deployment, is_popular, should_spread }
    }

    pub fn recent_dispatches_to(&self, deployment: usize) -> usize {
        self.recent.iter().filter(|(_, went_to)| *went_to == deployment).count()
    }

    /// How many recent prompts begin with the same `blocks` blocks as `prompt`.
    fn recent_sharers(&self, prompt: &Prompt, blocks: usize) -> usize {
        // Hashes are chained, so a block's hash stands for the whole prefix.
        let prefix = |prompt: &Prompt| Some(prompt.blocks.get(blocks.checked_sub(1)?)?.hash);
        let Some(hash) = prefix(prompt) else { return 0 };
        self.recent.iter().filter(|(other, _)| prefix(other) == Some(hash)).count()
    }
}
