//! What this replica holds of the shared limits and waits for. It builds each call to Redis, and
//! applies the reply.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::sync::oneshot;

use crate::news::Unsent;
use crate::share::Share;
use crate::{Claim, Cluster, Denied, Grant, Place, Rate, Resource, Status, Verdict};

/// A restarted Redis does not know the other replicas until they call it. For this long, a lower
/// count of replicas is not trusted.
const REJOIN_GRACE: Duration = Duration::from_secs(3);

pub(crate) struct Ledger {
    pub wanted: HashMap<Resource, u32>,
    pub unsent: Unsent,
    pub is_leaving: bool,
    held: HashMap<Resource, u32>,
    /// Claims for the next call. Each belongs to a request in the scheduler, which bounds their
    /// number.
    pending: Vec<Pending>,
    surpluses: HashMap<Resource, Rate>,
    share: Share,
    link: LinkState,
    calls: u64,
    claims: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum LinkState {
    Down,
    Rejoining(Instant),
    Up,
}

#[derive(Serialize)]
pub(crate) struct Pending {
    #[serde(flatten)]
    claim: Claim,
    #[serde(skip)]
    answer: oneshot::Sender<Verdict>,
}

pub(crate) struct Judged(Pending, Result<(), Denied>);

/// The argument of `sync.lua`.
#[derive(Serialize)]
pub(crate) struct Call {
    replica: String,
    number: u64,
    is_leaving: bool,
    held: HashMap<Resource, u32>,
    claims: Vec<Pending>,
    surpluses: Vec<Rate>,
    wants: Vec<Place>,
}

/// What `sync.lua` returns: the number of replicas; this one's rank; for each claim, the position
/// (from 1, or 0 if granted) of the limit that denied it, with the wait or the allowance; and the
/// allowance for each resource that this replica waits for.
pub(crate) type Reply = (u32, u32, Vec<Vec<u64>>, Vec<u32>);

#[derive(Default)]
pub(crate) struct Outcome {
    pub judged: Vec<Judged>,
    pub allowances: Vec<(Place, u32)>,
}

impl Ledger {
    pub fn new() -> Self {
        Self {
            wanted: HashMap::new(),
            unsent: Unsent::default(),
            is_leaving: false,
            held: HashMap::new(),
            pending: Vec::new(),
            surpluses: HashMap::new(),
            share: Share::whole(),
            link: LinkState::Down,
            calls: 0,
            claims: 0,
        }
    }

    /// Whether Redis should be called again soon, rather than at the next heartbeat.
    pub fn has_more_to_sync(&self) -> bool {
        self.link != LinkState::Up || !self.wanted.is_empty() || !self.surpluses.is_empty()
    }

    pub fn status(&self) -> Status {
        let is_up = self.link == LinkState::Up;
        Status { is_up, replicas: self.share.replicas, claims: self.claims }
    }

    /// Decides at once while Redis is down. Otherwise queues the claim for the next call, and
    /// returns `None`.
    pub fn submit(&mut self, claim: Claim, answer: oneshot::Sender<Verdict>) -> Option<Judged> {
        let pending = Pending { claim, answer };
        if self.link != LinkState::Up {
            return Some(self.judge_alone(pending));
        }
        self.claims += 1;
        self.pending.push(pending);
        None
    }

    pub fn release(&mut self, resource: Resource) {
        let others = self.held.remove(&resource).filter(|held| *held > 1);
        self.held.extend(others.map(|held| (resource, held - 1)));
    }

    pub fn settle(&mut self, surplus: Rate) {
        if self.link == LinkState::Up {
            self.surpluses
                .entry(surplus.resource)
                .or_insert(Rate { amount: 0.0, ..surplus })
                .amount += surplus.amount;
        } else {
            self.share.spend(surplus);
        }
    }

    pub fn call(&mut self, replica: u64) -> Call {
        self.calls += 1;
        Call {
            replica: format!("{replica:016x}"),
            number: self.calls,
            is_leaving: self.is_leaving,
            held: self.held.clone(),
            claims: std::mem::take(&mut self.pending),
            surpluses: self.surpluses.drain().map(|(_, rate)| rate).collect(),
            wants: self.wanted.iter().map(|(&resource, &cap)| Place { resource, cap }).collect(),
        }
    }

    pub fn answered(
        &mut self,
        call: Call,
        (replicas, rank, verdicts, allowances): Reply,
    ) -> Outcome {
        if self.link == LinkState::Down {
            self.link = LinkState::Rejoining(Instant::now());
        }
        if let LinkState::Rejoining(since) = self.link
            && replicas < self.share.replicas
            && since.elapsed() < REJOIN_GRACE
        {
            return self.decide_alone(call);
        }
        self.link = LinkState::Up;
        (self.share.replicas, self.share.rank) = (replicas.max(1), rank);
        self.share.take_spent().into_iter().for_each(|spent| self.settle(spent));
        let judged = call.claims.into_iter().zip(verdicts).map(|(pending, verdict)| {
            let verdict = read_verdict(&pending.claim, &verdict);
            self.enter(pending, verdict)
        });
        let judged = judged.collect();
        self.take_wants(judged, call.wants.into_iter().zip(allowances).collect())
    }

    pub fn failed(&mut self, mut call: Call) -> Outcome {
        self.link = LinkState::Down;
        call.claims.append(&mut self.pending);
        self.decide_alone(call)
    }

    fn decide_alone(&mut self, call: Call) -> Outcome {
        let judged = call.claims.into_iter().map(|claim| self.judge_alone(claim)).collect();
        let allowances =
            call.wants.into_iter().map(|place| (place, self.share.of(place.cap))).collect();
        self.take_wants(judged, allowances)
    }

    /// Removes the answered entries from `wanted` before the host sees their allowances, so that an
    /// entry which the host adds meanwhile is kept.
    fn take_wants(&mut self, judged: Vec<Judged>, allowances: Vec<(Place, u32)>) -> Outcome {
        allowances.iter().for_each(|(place, _)| _ = self.wanted.remove(&place.resource));
        Outcome { judged, allowances }
    }

    fn judge_alone(&mut self, pending: Pending) -> Judged {
        let verdict = self.share.judge(&pending.claim, &self.held);
        self.enter(pending, verdict)
    }

    fn enter(&mut self, pending: Pending, verdict: Result<(), Denied>) -> Judged {
        for place in pending.claim.places.iter().filter(|_| verdict.is_ok()) {
            *self.held.entry(place.resource).or_default() += 1;
        }
        Judged(pending, verdict)
    }
}

fn read_verdict(claim: &Claim, verdict: &[u64]) -> Result<(), Denied> {
    let &[nth, figure] = verdict else { return Ok(()) };
    let Some(at) = (nth as usize).checked_sub(1) else { return Ok(()) };
    if let Some(&rate) = claim.rates.get(at) {
        return Err(Denied::Rate { rate, wait: Duration::from_millis(figure) });
    }
    let place = claim.places.get(at - claim.rates.len());
    place.map_or(Ok(()), |&place| Err(Denied::Full { place, allowance: figure as u32 }))
}

impl Judged {
    /// Must be called without the ledger's lock: if the client has left, the grant is dropped here,
    /// and dropping it takes that lock.
    pub fn deliver(self, cluster: &Arc<Cluster>) {
        let Self(Pending { claim, answer }, verdict) = self;
        let _ = answer.send(verdict.map(|()| Grant::of(&claim, cluster)));
    }
}
