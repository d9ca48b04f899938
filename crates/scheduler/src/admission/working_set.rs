//! One pool's working set: it follows each turn, and decides which are held and for how long.

use std::collections::BTreeMap;

use tailwise_core::{Moment, Policy, Priority};

use super::PoolState;
use super::conversation::{Conversation, ConversationId};
use super::fingerprint::Fingerprint;
use super::habits::{Habits, Kind, quick_pause};
use super::places::{Places, Vacancy};
use super::registry::Match;
use super::residents::Neighbours;
use super::shares::Shares;
use crate::id::Ticket;
use crate::request::Request;
use crate::tenant::Share;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Admitted,
    Held,
}

/// How a hold ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    Admitted,
    /// There are too many conversations for each to have its turns within the longest hold.
    TimedOut,
}

#[derive(Debug, Default)]
pub(crate) struct WorkingSet {
    places: Places,
    habits: Habits,
    /// The turns that are held, by since when their conversations have waited.
    held: BTreeMap<(Moment, Ticket), ConversationId>,
    last_review: Moment,
}

/// The life of a turn.
impl WorkingSet {
    /// Finds or starts the request's conversation. A short request needs none: it fits in the
    /// memory that is left free, and costs little to prefill again.
    pub fn open_turn(
        &mut self,
        state: PoolState<'_>,
        request: &Request,
        share: Share,
    ) -> Option<ConversationId> {
        /// A request is short if the largest memory holds more than this many like it.
        const SHORT_PER_MEMORY: f64 = 32.0;
        /// In a large pool, this many stand for the rest.
        const MAX_MEMORIES: usize = 32;
        /// A batch tenant's weight counts for this much, about as it does in the queue.
        const BATCH_WEIGHT: f64 = 0.1;

        let PoolState { now, pool, backends, .. } = state;
        let tokens = pool.calibration.count(&request.prompt).tokens;
        let memories = pool.listed().filter_map(|it| it.memory(backends));
        let largest = memories.take(MAX_MEMORIES).reduce(f64::max)?;
        if f64::from(tokens) * SHORT_PER_MEMORY < largest || !request.has_one_reply() {
            return None;
        }
        let fingerprint = Fingerprint::of(&request.prompt, tokens);
        let id = if let Some(found) = self.places.conversations.find(request, &fingerprint) {
            self.note_return(state, found);
            found.id
        } else {
            let has_own_name =
                request.session.is_some_and(|it| !self.places.conversations.knows(it));
            let looks_like_agent = has_own_name || request.prompt.has_tools();
            let kind = Kind { tenant: request.tenant, looks_like_agent };
            let new = Conversation::new(now, request, kind, self.habits.return_rate_of_new(kind));
            self.places.conversations.insert(new)?
        };
        let reply = pool.expected_output(request) as u32;
        self.places.conversations.update(id, fingerprint, tokens.saturating_add(reply));
        let conversation = &mut self.places.conversations[id];
        let is_batch = share.priority == Priority::Batch;
        conversation.weight = share.weight * if is_batch { BATCH_WEIGHT } else { 1.0 };
        conversation.open_turns += 1;
        let place = conversation.place.filter(|_| conversation.is_agent());
        self.places.set(id, place);
        Some(id)
    }

    /// Decides whether a turn that has just been opened goes ahead. One that comes back after losing
    /// its place to a long pause does, since it has not had its share.
    pub fn admit(
        &mut self,
        state: PoolState<'_>,
        ticket: Ticket,
        id: ConversationId,
        request: &Request,
    ) -> Admission {
        let conversation = &self.places.conversations[id];
        let must_leave = |place| self.places.must_leave(state, id, place);
        let goes_on = conversation.turns > 0 && !conversation.place.is_some_and(must_leave);
        if goes_on || !conversation.gains_by_holding() {
            return Admission::Admitted;
        }
        self.places.set(id, None);
        if self.find_place(state, id, request, &self.places.shares(), false) {
            return Admission::Admitted;
        }
        let conversation = &mut self.places.conversations[id];
        conversation.turns = 0;
        self.held.insert((*conversation.held_since.get_or_insert(state.now), ticket), id);
        Admission::Held
    }

    /// Whether a turn could run on the deployment with this index, and evict no other conversation.
    pub fn fits(&self, state: PoolState<'_>, id: ConversationId, deployment: usize) -> bool {
        let conversation = &self.places.conversations[id];
        !conversation.is_agent()
            || conversation.place == Some(deployment)
            || self.places.room_after(state, conversation, deployment) >= 0.0
    }

    /// Whether an agent has yet to begin in its place, and so chooses a backend for many turns.
    pub fn is_newcomer(&self, id: ConversationId) -> bool {
        let conversation = &self.places.conversations[id];
        conversation.is_agent() && conversation.turns == 0
    }

    pub fn started(&mut self, now: Moment, id: ConversationId, deployment: usize) {
        let conversation = &mut self.places.conversations[id];
        conversation.turns = conversation.turns.saturating_add(1);
        conversation.last_start = now;
        // Another of its turns may still be held.
        if conversation.open_turns == 1 {
            conversation.held_since = None;
        }
        if conversation.is_agent() && conversation.place != Some(deployment) {
            self.places.set(id, Some(deployment));
        }
    }

    /// Call it once for each turn that was opened, in whatever state it ends.
    pub fn close_turn(&mut self, now: Moment, ticket: Ticket, id: ConversationId) {
        let conversation = &mut self.places.conversations[id];
        conversation.open_turns -= 1;
        conversation.last_end = now;
        if let Some(since) = conversation.held_since {
            self.held.remove(&(since, ticket));
        } else {
            conversation.ended_turns = conversation.ended_turns.saturating_add(1);
            if conversation.ended_turns == 1 {
                self.habits.first_turn_ended(conversation.kind);
            }
        }
    }

    /// Closes a turn that another model will serve, and frees its conversation's place.
    pub fn leave(&mut self, now: Moment, ticket: Ticket, id: ConversationId) {
        self.close_turn(now, ticket, id);
        self.places.set(id, None);
        let conversation = &mut self.places.conversations[id];
        conversation.turns = 0;
        if conversation.open_turns == 0 {
            conversation.held_since = None;
        }
    }

    /// Learns from the time between a conversation's last reply and its next turn.
    fn note_return(&mut self, state: PoolState<'_>, Match { id, has_same_text }: Match) {
        let conversation = &mut self.places.conversations[id];
        let pause = conversation.pause(state.now);
        let is_soon = pause.is_some_and(|pause| pause <= quick_pause(state));
        if conversation.held_since.is_some() && pause.is_some() {
            // Its last turn never started. If the client sends that again soon, it keeps its position.
            conversation.held_since.take_if(|_| !is_soon);
            return;
        }
        let follows_soon = is_soon && has_same_text;
        if let Some(pause) = pause.filter(|_| follows_soon || conversation.is_agent()) {
            self.habits.agent_returned(pause, state.now.since(conversation.last_start));
        }
        if follows_soon && conversation.ended_turns == 1 {
            self.habits.first_turn_followed(conversation.kind);
        }
        conversation.note_return(follows_soon);
    }
}

/// The turns that are held.
impl WorkingSet {
    /// Brings the places up to date, and returns the turns that are no longer held, oldest first.
    pub fn review<'r>(
        &mut self,
        state: PoolState<'_>,
        neighbours: &[Neighbours],
        request_of: impl Fn(Ticket) -> Option<&'r Request>,
    ) -> Vec<(Ticket, Release)> {
        /// Only so many of the oldest turns look for free room, which bounds the cost of a review.
        const MAX_PLACED: usize = 64;

        let elapsed = state.now.seconds_after(std::mem::replace(&mut self.last_review, state.now));
        self.places.update(state, neighbours, self.habits.max_pause(state), elapsed);
        if self.held.is_empty() {
            return Vec::new();
        }
        let (mut released, mut shares) = (Vec::new(), self.places.shares());
        let is_off = state.settings.max_hold.is_zero() || state.pool.rules.policy != Policy::Slo;
        let due = self.count_due(state, shares.residents());
        for (nth, ((since, ticket), id)) in self.held.clone().into_iter().enumerate() {
            let Some(request) = request_of(ticket) else { continue };
            let conversation = &mut self.places.conversations[id];
            if conversation.ended_turns == 0 {
                conversation.return_rate = self.habits.return_rate_of_new(conversation.kind);
            }
            let is_overdue =
                state.now.since(request.arrived.max(since)) >= request.max_hold(state.settings);
            let goes = match conversation.place {
                _ if is_off || !conversation.gains_by_holding() => true,
                Some(place) => is_overdue || !self.places.overflows(state, place),
                None if nth < MAX_PLACED || shares.debtor_of(conversation).is_some() => {
                    self.find_place(state, id, request, &shares, nth < due)
                }
                None => false,
            };
            // One that has been given a place just now goes at the next review.
            if goes || (is_overdue && self.places.conversations[id].place.is_none()) {
                self.held.remove(&(since, ticket));
                released.push((ticket, if goes { Release::Admitted } else { Release::TimedOut }));
                shares = self.places.shares();
            }
        }
        released
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// No conversation has ever had a place, and so none is held.
    pub fn is_unused(&self) -> bool {
        self.places.is_unused()
    }

    /// The memory that conversations take on the deployment with this index.
    pub fn resident_tokens(&self, deployment: usize) -> f64 {
        self.places.tokens_at(deployment)
    }

    /// Returns whether a conversation without a place may go ahead. One that may not, but `is_due`,
    /// gets a place all the same. The memory there then overflows until a resident has left.
    fn find_place(
        &mut self,
        state: PoolState<'_>,
        id: ConversationId,
        request: &Request,
        shares: &Shares,
        is_due: bool,
    ) -> bool {
        let (place, goes) = match self.places.vacancy(state, id, request, shares) {
            Vacancy::Now(place) => (Some(place), true),
            Vacancy::Later(place) => (place.filter(|_| is_due), false),
            // It goes ahead to be refused.
            Vacancy::None => (None, true),
        };
        self.places.set(id, place);
        goes
    }

    /// How many of the oldest held turns are due to take the place of a resident. Places change
    /// hands only so fast, so the front of a crowd that came together is due early.
    fn count_due(&self, PoolState { now, settings, .. }: PoolState<'_>, residents: usize) -> usize {
        /// The rest of the longest hold is for a resident to end its turn and leave.
        const SHARE_OF_MAX_HOLD: f64 = 0.9;
        /// A place can be counted on to change hands once in this many turns.
        const TURNS_PER_EXCHANGE: f64 = 6.0;

        let turn_time = self.habits.turn_time.as_secs_f64();
        let mut due_after = settings.max_hold.as_secs_f64() * SHARE_OF_MAX_HOLD;
        if turn_time > 0.0 {
            due_after = due_after.min(turn_time * settings.tuning.turns_per_hold);
        }
        let spacing = TURNS_PER_EXCHANGE * turn_time / residents.max(1) as f64;
        let mut urgency = f64::NEG_INFINITY;
        let from_the_back = self.held.keys().rev().take_while(|(since, _)| {
            urgency = now.seconds_after(*since).max(urgency + spacing);
            urgency < due_after
        });
        self.held.len() - from_the_back.count()
    }
}
