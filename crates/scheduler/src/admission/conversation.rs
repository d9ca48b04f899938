//! One conversation: how large it is, how its client behaves, and where it stands.

use tailwise_core::Moment;

use super::fingerprint::Fingerprint;
use super::habits::Kind;
use crate::id::TenantId;
use crate::request::Request;

/// It stays valid for as long as the conversation has an open turn or a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConversationId(pub(super) usize);

#[derive(Debug)]
pub(super) struct Conversation {
    pub tenant: TenantId,
    /// Its tenant's share of the working set, against other tenants'.
    pub weight: f64,
    pub session: Option<u64>,
    /// Of its latest turn.
    pub fingerprint: Fingerprint,
    pub tokens: u32,
    /// The deployment in whose memory it has a place.
    pub place: Option<usize>,
    /// Since when it has waited for a place. That outlasts a request that its client sends again.
    pub held_since: Option<Moment>,
    /// Its turns that have come and not ended.
    pub open_turns: u32,
    pub ended_turns: u32,
    pub last_start: Moment,
    pub last_end: Moment,
    /// Those that have started since it was last held.
    pub turns: u32,
    pub kind: Kind,
    /// A moving average of whether a turn came soon after the reply to the one before.
    pub return_rate: f64,
}

impl Conversation {
    /// One that has had no turn yet.
    pub fn new(now: Moment, request: &Request, kind: Kind, return_rate: f64) -> Self {
        Self {
            tenant: request.tenant,
            weight: 1.0,
            session: request.session,
            fingerprint: Fingerprint::default(),
            tokens: 0,
            place: None,
            held_since: None,
            open_turns: 0,
            ended_turns: 0,
            last_start: now,
            last_end: now,
            turns: 0,
            kind,
            return_rate,
        }
    }

    /// About how much memory it has had since it was last held, and for how long.
    pub fn service(&self) -> f64 {
        f64::from(self.turns) * f64::from(self.tokens)
    }

    /// For how many seconds it has been idle, if it is.
    pub fn pause(&self, now: Moment) -> Option<f64> {
        (self.open_turns == 0).then(|| now.seconds_after(self.last_end))
    }

    /// Whether its client mostly waits for each reply and soon sends the next turn. Only then is its
    /// cache worth keeping memory idle for.
    pub fn is_agent(&self) -> bool {
        self.return_rate >= 0.5
    }

    /// Holding its one open turn puts off its later ones. That is not so if it sends several at once.
    pub fn gains_by_holding(&self) -> bool {
        self.is_agent() && self.open_turns == 1
    }

    pub fn note_return(&mut self, was_soon: bool) {
        /// In turns: one slow tool does not make an agent a person.
        const WINDOW: f64 = 3.0;
        self.return_rate += (f64::from(was_soon) - self.return_rate) / WINDOW;
    }
}
