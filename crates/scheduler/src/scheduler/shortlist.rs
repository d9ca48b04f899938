//! In a large pool, a request that is safe on one of a few backends is not quoted on them all.

use std::cmp::Reverse;

use tailwise_core::Moment;

use super::Scheduler;
use super::dispatch::demand;
use crate::candidate::{Candidate, candidates};
use crate::eligibility::eligible_among;
use crate::plan::{Choice, Pick, choose};
use crate::pool::Pool;
use crate::{Request, Ticket};

/// A pool up to this size is always weighed whole.
const LARGE: usize = 32;
const WARMEST: usize = 4;
const SAMPLED: usize = 8;
/// The misses that it may expect for itself and for others.
const SAFE: f64 = 0.005;

impl Scheduler {
    /// `None` unless it can start safely at once, with nobody waiting.
    pub(super) fn shortlisted(&self, now: Moment, ticket: Ticket) -> Option<Pick> {
        let flight = self.flights.get(&ticket)?;
        let (request, pool) = (&flight.request, &self.pools[flight.request.pool.0]);
        if pool.replicas.len() <= LARGE || pool.queue.len() > 0 {
            return None;
        }
        let few = shortlist(pool, request).into_iter();
        let (eligible, is_doubtful) =
            eligible_among(few, now, pool, &self.backends, request, &flight.tried).ok()?;
        let demand = demand(now, pool, request, eligible.first()?.count.tokens);
        let mut best_speed = None;
        let quote = |candidate: Candidate| {
            let lane = self.lane(now, pool, candidate.replica, &mut best_speed);
            Choice { candidate, quote: lane.quote(&candidate, demand) }
        };
        let candidates = candidates(now, pool, &self.backends, request, &eligible);
        choose(pool, candidates.into_iter().map(quote).collect()).filter(|pick| {
            let quote = pick.choice.quote;
            !is_doubtful && quote.starts_now && quote.risk + quote.harm < SAFE
        })
    }
}

/// Those that hold most of the prompt, the conversation's home, and an even sample that moves on
/// with each request.
fn shortlist(pool: &Pool, request: &Request) -> Vec<usize> {
    let size = pool.replicas.len();
    let held = |at: usize| pool.replicas[at].belief.overlap(&request.prompt.blocks, 0).blocks;
    let offset = pool.dispatches as usize % size;
    let mut warm: Vec<_> =
        (offset..size).chain(0..offset).map(|at| (held(at), at)).filter(|it| it.0 > 0).collect();
    warm.sort_by_key(|(blocks, _)| Reverse(*blocks));
    let sample = (0..SAMPLED).map(|nth| (offset + nth * size / SAMPLED) % size);
    let warmest = warm.into_iter().take(WARMEST).map(|(_, at)| at);
    let mut few: Vec<_> = warmest.chain(pool.session_home(request)).chain(sample).collect();
    few.sort_unstable();
    few.dedup();
    few
}
