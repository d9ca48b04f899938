//! Moving requests into and out of the pools' queues.

use std::time::Duration;

use tailwise_core::{Moment, Policy, Priority};

use super::{Flight, Scheduler, State};
use crate::pool::Pool;
use crate::queue::{Line, Place};
use crate::{BackendId, PoolId, Refusal, Ticket};

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Between models that share a backend, batch gets one request in ten.
const STARTS_BEFORE_BATCH: u32 = 9;

impl Scheduler {
    /// Routes a request that holds one of its tenant's places.
    pub(super) fn admit(&mut self, now: Moment, ticket: Ticket) {
        let Some(flight) = self.flights.get(&ticket) else { return };
        let (pool, slo, rejects) =
            (flight.request.pool, flight.request.slo, flight.request.rejects());
        match self.pools[pool.0].rules.policy {
            _ if flight.request.scope.is_copy => {
                if !self.try_start(now, pool, ticket) {
                    self.refuse(ticket, Refusal::QueueFull { retry_after: Duration::ZERO });
                }
            }
            _ if self.reconfiguring => {
                let deadline = slo.ttft.or(slo.e2e).map(|target| flight.request.arrived + target);
                self.enqueue(now, ticket, deadline.filter(|deadline| *deadline > now));
            }
            Policy::Slo if flight.request.endpoint.is_opaque() => {
                if self.pools[pool.0].queue.len() > 0 || !self.try_start(now, pool, ticket) {
                    self.enqueue(now, ticket, None);
                    self.pump(now, pool);
                }
            }
            Policy::Slo => self.admit_by_deadline(now, pool, ticket),
            _ => self.admit_in_turn(now, pool, ticket),
        }
        let Some((loser, refusal, is_queueless)) = self.crowded_out_by(ticket) else { return };
        // With no queue to hold it in, any free slot is better than a refusal.
        if !(is_queueless && !rejects && self.try_start(now, pool, ticket)) {
            self.refuse(loser, refusal);
        }
    }

    /// Who must go if a queue is now over its limit, why, and whether that limit is zero. The
    /// longest line pays for a full gateway, or one tenant's flood would shut the others out.
    fn crowded_out_by(&self, ticket: Ticket) -> Option<(Ticket, Refusal, bool)> {
        let flight = self.flights.get(&ticket)?;
        let State::Queued { .. } = flight.state else { return None };
        let own_length = self.line_of(flight)?.1.len();
        let rules = self.tenants.get(&flight.request.tenant)?.rules;
        let own_limit = rules.max_queue.filter(|_| rules.max_concurrency.is_none());
        if let Some(limit) = own_limit.filter(|limit| own_length > *limit as usize) {
            let retry_after = self.retry_after(ticket);
            return Some((ticket, Refusal::TenantQueueFull { limit, retry_after }, limit == 0));
        }
        if self.expiries.len() <= self.settings.max_queue {
            return None;
        }
        let lines = self.pools.iter().filter_map(|pool| pool.queue.longest_line());
        let longest = lines.max_by_key(|line| line.len()).filter(|line| line.len() > own_length);
        let loser = longest.and_then(Line::last).unwrap_or(ticket);
        let refusal = Refusal::QueueFull { retry_after: self.retry_after(loser) };
        Some((loser, refusal, self.settings.max_queue == 0))
    }

    /// Queues it, or moves it within the queue, where it keeps its time limit.
    pub(super) fn enqueue(&mut self, now: Moment, ticket: Ticket, latest_start: Option<Moment>) {
        let until = self.dequeue(ticket);
        let Some(Flight { request, state, queued_until, .. }) = self.flights.get_mut(&ticket)
        else {
            return;
        };
        let until = until.or(*queued_until).unwrap_or(now + self.settings.queue_timeout);
        let place =
            Place { ticket, tenant: request.tenant, latest_start, rejects: request.rejects() };
        *state = State::Queued { until, place };
        self.expiries.insert((until, ticket));
        self.pools[request.pool.0].queue.insert(place);
    }

    /// Returns when it would have given up, if it was queued.
    pub(super) fn dequeue(&mut self, ticket: Ticket) -> Option<Moment> {
        let flight = self.flights.get_mut(&ticket)?;
        let State::Queued { until, place } = flight.state else { return None };
        flight.state = State::Idle;
        self.expiries.remove(&(until, ticket));
        self.pools[flight.request.pool.0].queue.remove(place);
        Some(until)
    }

    pub(super) fn refuse(&mut self, ticket: Ticket, refusal: Refusal) {
        self.dequeue(ticket);
        self.decisions.push_back((ticket, Err(refusal)));
    }

    pub(super) fn expire_queued(&mut self, now: Moment) {
        while let Some(&(_, ticket)) = self.expiries.first().filter(|(until, _)| *until <= now) {
            self.refuse(ticket, Refusal::QueueTimeout { retry_after: self.retry_after(ticket) });
            if let Some(line) = self.line_mut(ticket) {
                line.last_timeout = Some(now);
            }
        }
    }

    /// Offers a backend's room to the pools that share it: by priority, then to the tenant that
    /// was served longest ago, and among one tenant's pools to the request that has waited longest.
    pub(super) fn pump_backend(&mut self, now: Moment, backend: BackendId) {
        let pools = &self.backends[backend.0].pools;
        let is_batchs_turn = self.backends[backend.0].starts_since_batch >= STARTS_BEFORE_BATCH;
        let claim = |id: &PoolId| {
            let (tenant, priority, line) = self.pools[id.0].queue.front()?;
            let lines = pools.iter().filter_map(|other| self.pools[other.0].queue.line(tenant));
            let last_served = lines.filter_map(|line| line.last_start).max();
            Some((
                (priority == Priority::Batch) != is_batchs_turn,
                last_served,
                line.oldest(),
                id.0,
            ))
        };
        let mut waiting: Vec<_> = pools.iter().filter_map(claim).collect();
        waiting.sort_unstable();
        for (.., pool) in waiting {
            self.pump(now, PoolId(pool));
        }
    }

    pub(super) fn pump(&mut self, now: Moment, pool: PoolId) {
        let queue = &mut self.pools[pool.0].queue;
        queue.saved.clear();
        queue.wake_at = None;
        match self.pools[pool.0].rules.policy {
            _ if self.reconfiguring || self.pools[pool.0].queue.len() == 0 => {}
            Policy::Slo => self.steer(now, pool),
            _ => self.start_in_turn(now, pool),
        }
    }

    /// About how long its tenant's line will take to clear.
    pub(super) fn retry_after(&self, ticket: Ticket) -> Duration {
        let found = self.flights.get(&ticket).and_then(|flight| self.line_of(flight));
        found
            .map_or(Duration::ZERO, |(pool, line)| self.time_to_clear(pool, line))
            .min(LONGEST_RETRY_AFTER)
    }

    pub(super) fn time_to_clear(&self, pool: &Pool, line: &Line) -> Duration {
        let running: u32 =
            pool.replicas.iter().map(|it| self.backends[it.backend.0].in_flight()).sum();
        let even_share = running / pool.queue.waiting_tenants().max(1) as u32;
        pool.service_time.saturating_mul(line.len() as u32 + 1)
            / even_share.max(line.running).max(1)
    }

    pub(super) fn line_mut(&mut self, ticket: Ticket) -> Option<&mut Line> {
        let request = &self.flights.get(&ticket)?.request;
        self.pools[request.pool.0].queue.line_mut(request.tenant)
    }

    fn line_of(&self, flight: &Flight) -> Option<(&Pool, &Line)> {
        let pool = &self.pools[flight.request.pool.0];
        Some((pool, pool.queue.line(flight.request.tenant)?))
    }
}
