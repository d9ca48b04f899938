//! The requests that have been admitted and have not ended, each with a copy of its record.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tailwise_core::{Ahead, Moment, Record, TokenCount, Verdict};
use tailwise_router::Router;
use tailwise_scheduler::{Ticket, Wait};

use super::Routing;
use super::slo_now::Misses;

/// Bounded by `limits.max_connections` and the queues' limits, as the requests themselves are.
#[derive(Default)]
pub(crate) struct Running(DashMap<Ticket, Box<Progress>, foldhash::fast::RandomState>);

#[derive(Clone)]
pub(super) struct Progress {
    /// As it would be if its client left at the last [`Self::refresh`], so that the usual rule tells
    /// whether it is late already.
    pub record: Record,
    pub routing: Option<Routing>,
    pub wait: Option<Wait>,
    arrived: Moment,
    /// While it has no backend: since when, and how long it had been queued before that.
    waiting: Option<(Moment, Duration)>,
}

/// The running requests at one moment.
#[derive(Clone, Default)]
pub(super) struct Census {
    pub on_backends: u64,
    /// Without batch work, like the two below.
    pub waiting: u64,
    pub at_tenant_cap: u64,
    pub longest_wait: Option<Duration>,
    pub batch_waiting: u64,
    /// Those that have missed a target already.
    pub late: Misses,
}

/// A request that has a backend, or waits for one.
struct Contender {
    ticket: Ticket,
    model: Option<Arc<str>>,
    tenant: Option<Arc<str>>,
    needs_ahead: bool,
}

impl Running {
    pub(super) fn waits(&self, ticket: Ticket, mut record: Record, arrived: Moment, now: Moment) {
        let waiting = Some((now, record.queued));
        let routing;
        (record.ahead, routing) = self.take_notes(ticket);
        self.0.insert(ticket, Box::new(Progress { record, routing, wait: None, arrived, waiting }));
    }

    pub(super) fn routed(&self, ticket: Ticket, record: Record, routing: Routing) {
        let Some(mut progress) = self.0.get_mut(&ticket) else { return };
        let ahead = progress.record.ahead.take();
        // That of a reply which does not stream is from its output limit.
        let deadline_tokens = progress.record.deadline_tokens.filter(|_| !record.streamed);
        progress.record = Record { ahead, deadline_tokens, ..record };
        (progress.routing, progress.waiting) = (Some(routing), None);
    }

    pub(super) fn streams(&self, ticket: Ticket, first_token: Moment, tokens: u32, now: Moment) {
        let Some(mut progress) = self.0.get_mut(&ticket) else { return };
        let Progress { record, arrived, .. } = &mut **progress;
        record.ttft = Some(first_token.since(*arrived));
        record.output_tokens = Some(TokenCount { tokens, estimated: true });
        // It is judged now, since the count will be out of date when it is next read.
        let (prompt, next) =
            (record.prompt_tokens.map_or(0, |it| it.tokens), tokens.saturating_add(1));
        let is_behind =
            record.slo.deadline(prompt, next).is_some_and(|due| now.since(*arrived) > due);
        record.deadline_tokens = is_behind.then_some(next);
    }

    /// Takes what is known here alone.
    pub(super) fn take_notes(&self, ticket: Ticket) -> (Option<Ahead>, Option<Routing>) {
        let progress = self.0.get_mut(&ticket);
        progress.map(|mut it| (it.record.ahead.take(), it.routing.take())).unwrap_or_default()
    }

    pub(super) fn remove(&self, ticket: Ticket) {
        self.0.remove(&ticket);
    }

    /// The oldest of those that `matches` takes, and how many it takes in all.
    pub(super) fn oldest(
        &self,
        router: &Router,
        most: usize,
        matches: impl Fn(&Record) -> bool,
    ) -> (Vec<Progress>, usize) {
        let mut tickets = Vec::new();
        for mut entry in self.0.iter_mut() {
            let (ticket, progress) = entry.pair_mut();
            progress.refresh(*ticket, router);
            tickets.extend(matches(&progress.record).then_some(*ticket));
        }
        tickets.sort_unstable();
        let copy = |ticket| self.0.get(ticket).map(|progress| Progress::clone(&progress));
        (tickets.iter().take(most).filter_map(copy).collect(), tickets.len())
    }

    /// Also notes what each queued request is behind, so that no request does that work itself.
    pub(super) fn census(&self, router: &Router) -> Census {
        let (mut census, mut contenders) = (Census::default(), Vec::new());
        for mut entry in self.0.iter_mut() {
            let (&ticket, progress) = entry.pair_mut();
            progress.refresh(ticket, router);
            let Progress { record, wait, .. } = &**progress;
            if record.verdict == Verdict::Missed {
                census.late.add(record);
            }
            census.on_backends += u64::from(progress.waiting.is_none());
            // It is meant to wait, and holds nobody up meanwhile.
            if record.batch && wait.is_some() {
                census.batch_waiting += 1;
                continue;
            }
            census.waiting += u64::from(wait.is_some());
            census.longest_wait = census.longest_wait.max(wait.and(Some(record.queued)));
            if *wait == Some(Wait::TenantCap) {
                census.at_tenant_cap += 1;
                continue;
            }
            let (model, tenant) = (record.model.clone(), record.tenant.clone());
            let needs_ahead = wait.is_some() && record.ahead.is_none();
            contenders.push(Contender { ticket, model, tenant, needs_ahead });
        }
        if contenders.iter().any(|contender| contender.needs_ahead) {
            self.note_ahead(contenders);
        }
        census
    }

    /// A request is behind those for the same model that came before it, and run or still wait.
    fn note_ahead(&self, mut contenders: Vec<Contender>) {
        contenders.sort_unstable_by_key(|contender| contender.ticket);
        let (mut by_model, mut by_tenant) = (HashMap::new(), HashMap::new());
        for Contender { ticket, model, tenant, needs_ahead } in contenders {
            let none = Ahead { requests: 0, tenant: None, of_tenant: 0 };
            let ahead = by_model.entry(model.clone()).or_insert(none);
            if needs_ahead
                && ahead.requests > 0
                && let Some(mut progress) = self.0.get_mut(&ticket)
            {
                progress.record.ahead = Some(ahead.clone());
            }
            let own = by_tenant.entry((model, tenant.clone())).or_insert(0);
            *own += 1;
            ahead.requests += 1;
            if *own > ahead.of_tenant {
                (ahead.tenant, ahead.of_tenant) = (tenant, *own);
            }
        }
    }
}

impl Progress {
    fn refresh(&mut self, ticket: Ticket, router: &Router) {
        let (now, record) = (router.clock().now(), &mut self.record);
        record.e2e = now.since(self.arrived);
        if let Some((since, before)) = self.waiting {
            record.queued = before + now.since(since);
        }
        // Most requests never wait, and cost the router's lock nothing here.
        if !record.queued.is_zero() {
            let capped;
            (self.wait, capped) = router.status().wait(ticket);
            record.tenant_queued = capped.min(record.queued);
        }
        record.verdict = record.slo.judge(record);
    }
}
