//! The ledger: what the gateway has running on one server.

use std::collections::BTreeMap;
use std::time::Duration;

use tailwise_core::Moment;

use crate::belief::Overlap;
use crate::health::Breaker;
use crate::parallelism::{Parallelism, Room};
use crate::{PoolId, Progress, Ticket};

/// How long a backend that said "busy" comes last.
const BUSY_PAUSE: Duration = Duration::from_millis(500);
/// A load report older than this is ignored.
const REPORT_LIFE: Duration = Duration::from_secs(10);
const SAMPLE_PERIOD: Duration = Duration::from_millis(200);

/// One attempt on a backend.
#[derive(Debug)]
pub(crate) struct Run {
    /// Its index in the pool.
    pub replica: usize,
    pub started: Moment,
    pub prompt_tokens: u32,
    pub overlap: Overlap,
    pub reserved_kv: u32,
    /// How long its prefill should keep the engine busy.
    pub prefill: Duration,
    /// Nothing was ahead of it, so its times tell the engine's speed.
    pub unhindered: bool,
    pub neighbours: u32,
    pub streams: bool,
    pub first_token: Option<Moment>,
    pub progress: Progress,
    /// The progress at the last sample, and whether it had moved then.
    pub sampled: (u32, bool),
}

#[derive(Debug, Default)]
pub(crate) struct Backend {
    pub breaker: Breaker,
    pub parallelism: Parallelism,
    pub kv_limit: Option<u32>,
    pub pools: Vec<PoolId>,
    pub last_finish: Moment,
    runs: BTreeMap<Ticket, Run>,
    backlog: Backlog,
    busy_until: Moment,
    outside: Outside,
    sampled_at: Moment,
    /// Tokens or replies have come since the last probe.
    flowed: bool,
}

/// The prefill work that has been sent and not yet seen to end.
#[derive(Debug, Default)]
struct Backlog {
    work: Duration,
    clears_at: Moment,
    streams: u32,
    /// Since when streams have waited without any first token.
    silent_since: Moment,
}

#[derive(Debug, Default)]
struct Outside {
    requests: u32,
    last_excess: u32,
    reported_at: Moment,
    peak_in_flight: u32,
}

impl Backend {
    pub fn in_flight(&self) -> u32 {
        self.runs.len() as u32
    }

    pub fn outside(&self, now: Moment) -> u32 {
        if now.since(self.outside.reported_at) < REPORT_LIFE { self.outside.requests } else { 0 }
    }

    pub fn load(&self, now: Moment) -> u32 {
        self.in_flight().saturating_add(self.outside(now))
    }

    pub fn room(&self, now: Moment) -> Room {
        let room = self.parallelism.room(now, self.in_flight());
        if now < self.busy_until { room.max(Room::Doubtful) } else { room }
    }

    /// A request that is alone always fits: only the engine can refuse it.
    pub fn has_kv_for(&self, tokens: u32) -> bool {
        let Some(limit) = self.kv_limit.filter(|_| !self.runs.is_empty()) else { return true };
        let held =
            |run: &Run| run.reserved_kv.max(run.prompt_tokens.saturating_add(run.progress.get()));
        self.runs.values().map(held).fold(tokens, u32::saturating_add) <= limit
    }

    /// How long a new prompt would wait for those ahead. It grows while first tokens are overdue,
    /// which moves traffic off an engine that hangs or queues unseen.
    pub fn prefill_wait(&self, now: Moment) -> Duration {
        let Backlog { work, clears_at, streams, silent_since } = self.backlog;
        let overdue = if streams > 0 { now.since(silent_since + work) } else { Duration::ZERO };
        clears_at.since(now).max(overdue)
    }

    /// How many runs began well before `moment` and still go on.
    pub fn runs_started_before(&self, moment: Moment) -> u32 {
        self.runs.values().filter(|run| run.started + SAMPLE_PERIOD / 4 < moment).count() as u32
    }

    pub fn start(&mut self, now: Moment, ticket: Ticket, run: Run) {
        if self.parallelism.room(now, self.in_flight()) == Room::Doubtful {
            self.parallelism.probed(now);
        }
        self.breaker.dispatched(now);
        self.backlog.add(now, &run);
        self.runs.insert(ticket, run);
        self.outside.peak_in_flight = self.outside.peak_in_flight.max(self.in_flight());
    }

    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        if let Some(run) = self.runs.get_mut(&ticket).filter(|run| run.first_token.is_none()) {
            run.first_token = Some(now);
            self.backlog.remove(now, run);
            self.backlog.silent_since = now;
        }
    }

    pub fn end(&mut self, now: Moment, ticket: Ticket) -> Option<Run> {
        let run = self.runs.remove(&ticket)?;
        if run.first_token.is_none() {
            self.backlog.remove(now, &run);
        }
        Some(run)
    }

    pub fn served(&mut self, now: Moment) {
        self.breaker.served();
        self.flowed = true;
        self.last_finish = now;
    }

    pub fn said_busy(&mut self, now: Moment) {
        self.flowed = true;
        self.busy_until = now + BUSY_PAUSE;
    }

    pub fn take_flowed(&mut self) -> bool {
        std::mem::take(&mut self.flowed)
    }

    /// Reports lag, so only an excess over the ledger's recent peak, twice in a row, is believed.
    pub fn load_reported(&mut self, now: Moment, requests: u32) {
        let excess = requests.saturating_sub(self.outside.peak_in_flight);
        self.outside = Outside {
            requests: excess.min(self.outside.last_excess),
            last_excess: excess,
            reported_at: now,
            peak_in_flight: self.in_flight(),
        };
    }

    /// Streams that all moved in two periods running cannot have run one after another.
    pub fn sample(&mut self, now: Moment) {
        if now.since(self.sampled_at) < SAMPLE_PERIOD {
            return;
        }
        self.sampled_at = now;
        let mut overlapping = 0;
        for run in self.runs.values_mut() {
            let progress = run.progress.get();
            let moved = progress > run.sampled.0;
            overlapping += u32::from(moved && run.sampled.1);
            run.sampled = (progress, moved);
            self.flowed |= moved;
        }
        self.parallelism.saw_at_once(overlapping);
    }
}

impl Backlog {
    fn add(&mut self, now: Moment, run: &Run) {
        if self.streams == 0 {
            self.silent_since = now;
        }
        self.streams += u32::from(run.streams);
        self.work += run.prefill;
        self.clears_at = self.clears_at.max(now) + run.prefill;
    }

    fn remove(&mut self, now: Moment, run: &Run) {
        self.streams -= u32::from(run.streams);
        self.work -= run.prefill;
        self.clears_at = self.clears_at.min(now + self.work);
    }
}
