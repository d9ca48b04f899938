//! The state of one request, from its submission until it is finished.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use tailwise_core::{Moment, Priority};

use crate::admission::ConversationId;
use crate::fleet::Attempts;
use crate::id::{BackendId, PoolId, Ticket};
use crate::queue::{Entry, Queues};
use crate::request::Request;
use crate::tenant::Claim;

pub(crate) type Jobs = HashMap<Ticket, Job, FixedState>;

#[derive(Debug)]
pub(crate) struct Job {
    ticket: Ticket,
    pub request: Request,
    pub claim: Claim,
    pub state: State,
    pub attempts: Attempts,
    /// The conversation that it is a turn of, in the pool that it first asked for.
    pub conversation: Option<(PoolId, ConversationId)>,
    /// It is another gateway's request.
    pub is_adopted: bool,
    /// When it would have given up in the queue, which still holds if its placement is denied.
    pub queued_until: Option<Moment>,
    /// Its share of backends' time in the attempts whose streams broke.
    pub gpu_seconds: f64,
    /// It spills whatever the plan says, since its conversation has, or would be held.
    pub must_spill: bool,
    /// Its sweep of the backlog, to which it returns if it is preempted.
    sweep: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum State {
    /// It waits for a tenant slot, is held, has been refused, or is between the other states.
    Unrouted,
    Queued(Entry),
    Running(BackendId),
}

impl Job {
    pub fn new(ticket: Ticket, request: Request) -> Self {
        Self {
            ticket,
            claim: Claim::new(ticket, request.tenant),
            request,
            state: State::Unrouted,
            attempts: Attempts::default(),
            conversation: None,
            is_adopted: false,
            queued_until: None,
            gpu_seconds: 0.0,
            must_spill: false,
            sweep: None,
        }
    }

    /// Its conversation, unless it has moved on to another pool.
    pub fn conversation_here(&self) -> Option<ConversationId> {
        self.conversation.filter(|(pool, _)| *pool == self.request.pool).map(|(_, id)| id)
    }

    pub fn entry(&self) -> Option<Entry> {
        if let State::Queued(entry) = self.state { Some(entry) } else { None }
    }

    pub fn backend(&self) -> Option<BackendId> {
        if let State::Running(backend) = self.state { Some(backend) } else { None }
    }

    /// Whether it is batch work with no deadline, which only fills the room that others leave.
    pub fn is_backfill(&self, queues: &Queues) -> bool {
        let own = queues[self.request.pool].tenant(self.request.queues_as());
        !self.request.has_deadline() && own.is_some_and(|own| own.share.priority == Priority::Batch)
    }

    /// Queues it until `expires`. One that is already queued is moved, and keeps its time limit.
    pub fn enqueue(
        &mut self,
        queues: &mut Queues,
        latest_start: Option<Moment>,
        wakes_at: Option<Moment>,
        expires: Moment,
    ) {
        let (pool, tenant) = (self.request.pool, self.request.queues_as());
        let sweep = self.sweep.or(queues[pool].open_sweep(tenant));
        self.sweep = sweep.filter(|_| self.is_backfill(queues));
        let entry = Entry {
            ticket: self.ticket,
            pool,
            tenant,
            latest_start,
            wakes_at,
            sweep: self.sweep,
            expires: self.dequeue(queues).or(self.queued_until).unwrap_or(expires),
            rejects: self.request.rejects() || self.request.spills(),
            is_adopted: self.is_adopted,
        };
        self.state = State::Queued(entry);
        queues.insert(entry, &self.request.prompt);
    }

    /// Takes it out of the queue. Returns when it would have given up, if it was there.
    pub fn dequeue(&mut self, queues: &mut Queues) -> Option<Moment> {
        let entry = self.entry()?;
        self.state = State::Unrouted;
        queues.remove(entry);
        Some(entry.expires)
    }
}
