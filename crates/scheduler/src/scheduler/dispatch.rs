//! What a request asks of the fleet, and putting it on a backend.

use std::time::Duration;

use tailwise_core::{Moment, Prediction};

use super::{Scheduler, State};
use crate::candidate::candidates;
use crate::eligibility::{eligible, longest_input};
use crate::lane::{Demand, Lane};
use crate::ledger::{Run, Seen};
use crate::plan::{Choice, DISPATCHES_BEFORE_RECHECK, Pick, Waiter, choose, quotes};
use crate::pool::Pool;
use crate::speed::{Speed, Work};
use crate::{Considered, Placement, Refusal, Request, Ticket};

/// Streams are kept a little inside their TPOT target, for the stalls that are not foreseen.
const PACE_MARGIN: f64 = 0.95;
/// How many backends an explanation lists.
const MAX_CONSIDERED: usize = 16;

impl Scheduler {
    pub(super) fn lanes<'a>(&self, now: Moment, pool: &'a Pool) -> Vec<Lane<'a>> {
        let mut best_speed = None;
        (0..pool.replicas.len()).map(|at| self.lane(now, pool, at, &mut best_speed)).collect()
    }

    /// `best_speed` is found once, if some backend is unmeasured.
    pub(super) fn lane<'a>(
        &self,
        now: Moment,
        pool: &'a Pool,
        index: usize,
        best_speed: &mut Option<Option<&'a Speed>>,
    ) -> Lane<'a> {
        let replica = &pool.replicas[index];
        let speed = match replica.speed.is_measured() {
            true => &replica.speed,
            false => best_speed.get_or_insert_with(|| pool.best_speed()).unwrap_or(&replica.speed),
        };
        Lane::new(now, pool, index, &self.backends[replica.backend.0], speed, self.settings.terms)
    }

    pub(super) fn waiter(&self, now: Moment, ticket: Ticket) -> Result<Waiter, Refusal> {
        let flight = self.flights.get(&ticket).ok_or(Refusal::NoBackend)?;
        let (request, pool) = (&flight.request, &self.pools[flight.request.pool.0]);
        let eligible = eligible(now, pool, &self.backends, request, &flight.tried)?;
        let candidates = candidates(now, pool, &self.backends, request, &eligible);
        let demand =
            demand(now, pool, request, eligible.first().map_or(0, |first| first.count.tokens));
        let (tenant, rejects) = (request.tenant, request.rejects());
        Ok(Waiter {
            ticket,
            tenant,
            demand,
            candidates,
            protected: false,
            rejects,
            most_risk: Waiter::most_risk(pool, rejects),
            has_aged: self.has_aged(now, ticket),
        })
    }

    /// What each backend would cost now, cheapest first: the reasons for a refusal.
    pub fn considered_for(&self, now: Moment, ticket: Ticket) -> Vec<Considered> {
        let (Some(flight), Ok(waiter)) = (self.flights.get(&ticket), self.waiter(now, ticket))
        else {
            return Vec::new();
        };
        let pool = &self.pools[flight.request.pool.0];
        let pick = choose(pool, quotes(&self.lanes(now, pool), &waiter));
        pick.map_or_else(Vec::new, |pick| considered(pool, pick))
    }

    pub(super) fn start(&mut self, now: Moment, ticket: Ticket, pick: Pick) {
        let until = self.dequeue(ticket);
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        flight.queued_until = until.or(flight.queued_until);
        let (request, pool) = (&flight.request, &mut self.pools[flight.request.pool.0]);
        let (Choice { candidate: chosen, quote }, reason) = (pick.choice, pick.reason);
        let considered = considered(pool, pick);
        let (memory, tpot) = (pool.memory(), tpot(request));
        let charged =
            f64::from(chosen.count.tokens) + expected_output(pool, request) * request.replies();
        let makes_way = pool.makes_way(now, request.tenant);
        pool.note_start_by(now, request.tenant);
        pool.queue.started(now, request.tenant, charged, pool.mean_tokens());
        let is_stale =
            pool.dispatches - pool.replicas[chosen.replica].last_used >= DISPATCHES_BEFORE_RECHECK;
        pool.dispatched(request, &chosen);
        let is_interactive = pool.is_interactive(request.tenant);
        let replica = &mut pool.replicas[chosen.replica];
        let backend = &mut self.backends[replica.backend.0];
        backend.starts_since_batch =
            backend.starts_since_batch.saturating_add(1) * u32::from(is_interactive);
        let has_slot = backend.parallelism.slots().is_none_or(|slots| backend.load(now) < slots);
        let run = Run {
            pool: request.pool,
            replica: chosen.replica,
            started: now,
            prompt_tokens: chosen.count.tokens,
            overlap: chosen.overlap,
            reserved_kv: chosen.reserved_kv,
            occupancy: quote.occupancy,
            expected: quote.ttft,
            unhindered: has_slot && !replica.offer.unloaded && !request.endpoint.is_opaque(),
            streams: request.streams,
            progress: request.progress.clone(),
            pace: tpot.map(|target| target * PACE_MARGIN * replica.speed.tokens_per_chunk),
            tpot,
            makes_way,
            charged,
            seen: Seen::default(),
        };
        backend.start(now, ticket, run);
        flight.state = State::Running(replica.backend);
        if replica.speed.is_measured() {
            replica.usage.add(now, memory, quote.prefill, quote.work);
        }
        if is_stale {
            replica.speed.doubt();
        }
        if request.endpoint.generates() {
            let bounds = replica.bounds(backend, self.settings.max_prefix_blocks);
            replica.belief.pin(&request.prompt.blocks, chosen.count.tokens, bounds);
        }
        let speed = Some(&replica.speed).filter(|speed| speed.is_measured());
        let idle = |work| seconds(speed.map_or(0.0, |speed| speed.seconds(work)));
        let steps = replica.speed.steps_to_first_token(chosen.uncached());
        let placement = Placement {
            backend: replica.backend,
            model: replica.offer.model.clone(),
            prediction: Prediction {
                prompt_tokens: chosen.count.tokens,
                cached_tokens: chosen.overlap.tokens,
                ttft: seconds(quote.ttft),
            },
            concurrency: backend.in_flight(),
            idle_prefill: idle(Work::REQUEST + chosen.prefill() + Work::decode(steps, 0.0, 0.0)),
            idle_step: idle(Work::decode(1.0, 1.0, chosen.count.tokens.into())),
            context: replica.offer.context,
            count: longest_input(request, chosen.count),
            reason,
            considered,
        };
        self.decisions.push_back((ticket, Ok(placement)));
    }
}

/// The chosen backend, then the cheapest others.
fn considered(pool: &Pool, Pick { choice, mut among, .. }: Pick) -> Vec<Considered> {
    among.retain(|other| other.candidate.replica != choice.candidate.replica);
    let by_cost = |a: &Choice, b: &Choice| a.quote.cost.total_cmp(&b.quote.cost);
    if among.len() >= MAX_CONSIDERED {
        among.select_nth_unstable_by(MAX_CONSIDERED - 1, by_cost);
        among.truncate(MAX_CONSIDERED - 1);
    }
    among.sort_unstable_by(by_cost);
    let entry = |Choice { candidate, quote }| Considered {
        backend: pool.replicas[candidate.replica].backend,
        cached_tokens: candidate.overlap.tokens,
        quote,
    };
    [choice].into_iter().chain(among).map(entry).collect()
}

/// Zero for a negative number, and at most a day.
pub(super) fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(86_400.0)).unwrap_or_default()
}

fn tpot(request: &Request) -> Option<f64> {
    let is_paced = request.streams && request.has_one_reply();
    request.slo.tpot.filter(|_| is_paced).map(|target| target.as_secs_f64())
}

/// For each of its replies.
pub(super) fn expected_output(pool: &Pool, request: &Request) -> f64 {
    match request.max_output {
        _ if !request.endpoint.generates() => 0.0,
        Some(limit) => pool.lengths.mean.min(limit.into()),
        None => pool.lengths.mean,
    }
}

pub(super) fn demand(now: Moment, pool: &Pool, request: &Request, prompt_tokens: u32) -> Demand {
    let slo = &request.slo;
    let left = |target: Option<Duration>| {
        target.map_or(f64::INFINITY, |it| (request.arrived + it).seconds_after(now))
    };
    Demand {
        ttft_left: left(slo.ttft_target(prompt_tokens)).min(left(slo.e2e)),
        e2e_left: left(slo.e2e),
        output_tokens: expected_output(pool, request),
        most_output: request.max_output.map_or(f64::INFINITY, f64::from),
        unavoidable_risk: 1.0,
        tpot: tpot(request),
        makes_way: pool.makes_way(now, request.tenant),
        is_sheltered: pool.shelters(now, request.tenant),
    }
}
