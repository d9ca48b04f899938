//! How a pool's clients go on with their conversations.

use std::time::Duration;

use foldhash::fast::FixedState;
use lru::LruCache;

use super::PoolState;
use crate::fleet::Deployment;
use crate::id::TenantId;
use crate::model::{Work, moving_average};

/// Bounds the memory taken by a pool's habits.
const MAX_KINDS: usize = 4096;

/// New conversations that are expected to behave alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    pub tenant: TenantId,
    /// The first turn has tools, or a session's name that no other conversation has.
    pub looks_like_agent: bool,
}

#[derive(Debug)]
pub(super) struct Habits {
    first_turns: LruCache<Kind, FirstTurns, FixedState>,
    /// A moving average of the time from the start of an agent's turn to its next; zero at first.
    pub turn_time: Duration,
    /// A decaying maximum of agents' pauses, in seconds.
    long_pause: Option<f64>,
}

/// Decaying counts of the first turns that have ended, and of those that a second soon followed.
#[derive(Clone, Copy, Debug)]
struct FirstTurns {
    ended: f64,
    followed: f64,
}

impl FirstTurns {
    /// Until a few have ended, a conversation is taken for what it looks like.
    fn prior(kind: Kind) -> Self {
        const TURNS: f64 = 4.0;
        Self { ended: TURNS, followed: if kind.looks_like_agent { TURNS } else { 0.0 } }
    }
}

impl Default for Habits {
    fn default() -> Self {
        let first_turns = LruCache::unbounded_with_hasher(FixedState::default());
        Self { first_turns, turn_time: Duration::ZERO, long_pause: None }
    }
}

impl Habits {
    /// What is presumed of a new conversation, from how often a second turn has soon followed a first
    /// one of its kind.
    pub fn return_rate_of_new(&self, kind: Kind) -> f64 {
        /// A crowd of agents end their first turns before any is followed, so for those that look
        /// like agents the share counts for this many times as much.
        const WEIGHT: f64 = 2.0;
        /// From this rate, one quick turn makes an agent.
        const LEAST: f64 = 0.3;

        let known = self.first_turns.peek(&kind).copied();
        let FirstTurns { ended, followed } = known.unwrap_or(FirstTurns::prior(kind));
        let weight = if kind.looks_like_agent { WEIGHT } else { 1.0 };
        (weight * followed / ended).clamp(LEAST, 1.0)
    }

    pub fn first_turn_ended(&mut self, kind: Kind) {
        /// The counts span about 32 conversations.
        const KEPT: f64 = 1.0 - 1.0 / 32.0;
        let turns = self.first_turns.get_or_insert_mut(kind, || FirstTurns::prior(kind));
        *turns = FirstTurns { ended: turns.ended * KEPT + 1.0, followed: turns.followed * KEPT };
        if self.first_turns.len() > MAX_KINDS {
            self.first_turns.pop_lru();
        }
    }

    pub fn first_turn_followed(&mut self, kind: Kind) {
        if let Some(turns) = self.first_turns.get_mut(&kind) {
            turns.followed += 1.0;
        }
    }

    /// An agent has come back after a `pause` in seconds, `turn_time` after its last turn started.
    pub fn agent_returned(&mut self, pause: f64, turn_time: Duration) {
        /// Both figures span about this many turns.
        const WINDOW: u32 = 64;
        let decayed = self.long_pause.unwrap_or(0.0) * (1.0 - 1.0 / f64::from(WINDOW));
        self.long_pause = Some(pause.max(decayed));
        self.turn_time = moving_average(self.turn_time, turn_time, WINDOW);
    }

    /// For how many seconds an idle agent keeps its place. Nothing says when a conversation is over,
    /// so each leaves memory unused for that long.
    pub fn max_pause(&self, state: PoolState<'_>) -> f64 {
        /// In long pauses, so that few agents lose their place just before they come back.
        const MARGIN: f64 = 2.0;
        self.long_pause.map_or(quick_pause(state), |pause| refill_time(state).min(MARGIN * pause))
    }
}

/// The longest pause, in seconds, after which a client has come back *soon*. A memory full of clients
/// that take longer asks for no more prefill than the engine can do, even if every turn misses.
pub(super) fn quick_pause(state: PoolState<'_>) -> f64 {
    /// A turn itself takes about as long again.
    const SHARE_OF_REFILL: f64 = 0.5;
    refill_time(state) * SHARE_OF_REFILL
}

/// The seconds that the slowest deployment takes to fill its memory with mean prompts.
fn refill_time(PoolState { pool, backends, .. }: PoolState<'_>) -> f64 {
    /// However slow the engine is, a pause of over half a minute is more a person's than a tool's.
    const MAX_SECONDS: f64 = 30.0;

    let tokens = pool.mean_prompt_tokens.max(1.0);
    let refill = |deployment: &Deployment| {
        let speed = Some(deployment.speed()).filter(|speed| speed.is_measured())?;
        Some(speed.seconds(Work::prefill(0, tokens as u32)) * deployment.memory(backends)? / tokens)
    };
    pool.listed()
        .filter_map(refill)
        .reduce(f64::max)
        .map_or(MAX_SECONDS, |time| time.min(MAX_SECONDS))
}
