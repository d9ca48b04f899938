//! Which conversations have a place on which deployment, and who gets or gives up one.

use super::PoolState;
use super::conversation::{Conversation, ConversationId};
use super::registry::Registry;
use super::residents::{Neighbours, Residents};
use super::shares::Shares;
use crate::fleet::{Attempts, eligible_among};
use crate::request::Request;

/// A place is named by its deployment's index in the pool.
#[derive(Debug, Default)]
pub(super) struct Places {
    pub conversations: Registry,
    residents: Vec<Residents>,
}

/// Where a conversation without a place could have one.
pub(super) enum Vacancy {
    /// It fits there, or another tenant there owes it a place.
    Now(usize),
    /// It fits nowhere. It comes nearest there, of the deployments that do not already overflow.
    Later(Option<usize>),
    /// No backend can take the request at all.
    None,
}

impl Places {
    /// Call it again whenever a resident's prompt has changed.
    pub fn set(&mut self, id: ConversationId, place: Option<usize>) {
        let before = std::mem::replace(&mut self.conversations[id].place, place);
        if let Some(before) = before.filter(|before| Some(*before) != place) {
            self.residents[before].remove(id, &self.conversations);
        }
        if let Some(place) = place {
            self.residents.resize_with(self.residents.len().max(place + 1), Residents::default);
            self.residents[place].put(id, &self.conversations);
        }
    }

    pub fn vacancy(
        &self,
        state: PoolState<'_>,
        id: ConversationId,
        request: &Request,
        shares: &Shares,
    ) -> Vacancy {
        let (PoolState { now, pool, backends, .. }, new) = (state, &self.conversations[id]);
        let all = 0..pool.deployments.len();
        let eligible = eligible_among(all, now, pool, backends, request, &Attempts::default());
        let places = eligible.iter().flat_map(|it| &it.deployments).map(|it| it.deployment);
        let mut rooms: Vec<_> = places.map(|at| (at, self.room_after(state, new, at))).collect();
        rooms.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        let owed = || {
            let debtor = shares.debtor_of(new)?;
            rooms.iter().find(|(place, _)| self.at(*place).any(|other| other.tenant == debtor))
        };
        let later = || rooms.iter().map(|(place, _)| *place).find(|at| !self.overflows(state, *at));
        match rooms.first() {
            None => Vacancy::None,
            Some(&(place, room)) if room >= 0.0 => Vacancy::Now(place),
            Some(_) => owed().map_or_else(|| Vacancy::Later(later()), |(at, _)| Vacancy::Now(*at)),
        }
    }

    /// The tokens that would be left if a conversation came here; negative if it does not fit. One
    /// that would be alone always fits, and so does any where the memory's size is only a guess.
    pub fn room_after(&self, state: PoolState<'_>, new: &Conversation, place: usize) -> f64 {
        let Some(memory) = state.memory(place) else { return f64::INFINITY };
        let size = memory * state.settings.tuning.max_resident_share;
        match self.residents.get(place).filter(|residents| !residents.members().is_empty()) {
            Some(residents) => residents.room(size) - residents.added_by(new, &self.conversations),
            None => (size - f64::from(new.tokens)).max(0.0),
        }
    }

    /// Whether several residents need more memory than there is.
    pub fn overflows(&self, state: PoolState<'_>, place: usize) -> bool {
        self.needs_over(state, place, 1.0)
    }

    /// Whether a resident is to give up its place: the memory overflows, no tenant there has a larger
    /// share, and the conversation has had at least the mean service of those that could go.
    pub fn must_leave(&self, state: PoolState<'_>, id: ConversationId, place: usize) -> bool {
        /// A resident keeps its place for at least this many turns. With fewer, the prefills of
        /// those that take it would leave little time for anything else.
        const MIN_TURNS: u32 = 3;
        /// That does not hold while the residents need over this many times the memory, since they
        /// then all miss the cache.
        const THRASHING: f64 = 1.4;

        let own = &self.conversations[id];
        if !self.needs_over(state, place, if own.turns < MIN_TURNS { THRASHING } else { 1.0 }) {
            return false;
        }
        let shares = self.shares();
        let most = self.at(place).map(|it| shares.less_one(it.tenant)).fold(0.0, f64::max);
        let could_go = |it: &&Conversation| shares.of_tenant(it.tenant) > most;
        let lead = self.at(place).filter(could_go).map(|other| own.service() - other.service());
        could_go(&own) && lead.sum::<f64>() >= 0.0
    }

    pub fn shares(&self) -> Shares {
        Shares::of((0..self.residents.len()).flat_map(|place| self.at(place)))
    }

    /// Frees the places of those that have been idle for over `max_pause` seconds, and takes note of
    /// the memory that other requests have held for the last `elapsed` seconds.
    pub fn update(
        &mut self,
        state: PoolState<'_>,
        neighbours: &[Neighbours],
        max_pause: f64,
        elapsed: f64,
    ) {
        for (place, neighbours) in neighbours.iter().enumerate().take(self.residents.len()) {
            self.residents[place].neighbours = *neighbours;
            let has_gone = |id: &ConversationId| {
                self.conversations[*id].pause(state.now).is_some_and(|pause| pause > max_pause)
            };
            let members = self.residents[place].members().iter().copied();
            for id in members.filter(has_gone).collect::<Vec<_>>() {
                self.set(id, None);
            }
            let deployment = &state.pool.deployments[place];
            let ledger = &state.backends[deployment.backend.0].ledger;
            let used = deployment.kv_used(ledger) - ledger.backfill_tokens();
            let own = self.at(place).map(|it| f64::from(it.tokens) * f64::from(it.open_turns));
            let others = (used - own.sum::<f64>()).max(0.0);
            self.residents[place].note_others(others, elapsed / state.pool.recent_window());
        }
    }

    pub fn tokens_at(&self, place: usize) -> f64 {
        self.residents.get(place).map_or(0.0, Residents::tokens)
    }

    pub fn is_unused(&self) -> bool {
        self.residents.is_empty()
    }

    fn needs_over(&self, state: PoolState<'_>, place: usize, memories: f64) -> bool {
        let residents = self.residents.get(place).filter(|it| it.members().len() > 1);
        residents.zip(state.memory(place)).is_some_and(|(it, size)| it.room(size * memories) < 0.0)
    }

    fn at(&self, place: usize) -> impl Iterator<Item = &Conversation> {
        let members = self.residents.get(place).into_iter().flat_map(Residents::members);
        members.map(|id| &self.conversations[*id])
    }
}
