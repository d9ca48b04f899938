//! What the gateway has running on one server, and the sums that planning reads.

use std::collections::BTreeMap;

use tailwise_core::Moment;

use crate::belief::Overlap;
use crate::prefills::Prefills;
use crate::speed::Work;
use crate::{PoolId, Progress, Ticket};

/// How many of the streams with the least slack are followed between samples.
pub(crate) const MAX_WATCHED: usize = 6;

/// Slack within this share of the TTFT target from zero is little, and a deficit can be made up.
const NARROW: f64 = 0.1;
/// A stream that makes way is watched as if it had this many more tokens' worth of slack.
const HANDICAP_TOKENS: f64 = 20.0;
const CHUNKS_TO_TIME: u32 = 12;

/// One attempt on a backend.
#[derive(Debug)]
pub(crate) struct Run {
    pub pool: PoolId,
    /// Its index in the pool.
    pub replica: usize,
    pub started: Moment,
    pub prompt_tokens: u32,
    pub overlap: Overlap,
    pub reserved_kv: u32,
    /// How long its prefill should keep others' from starting, in seconds.
    pub occupancy: f64,
    /// Its predicted time to the first token, in seconds.
    pub expected: f64,
    /// It had a slot and a loaded model, so its times tell the engine's speed.
    pub unhindered: bool,
    pub streams: bool,
    pub progress: Progress,
    /// The TPOT target in seconds for each chunk, if it is judged by one.
    pub pace: Option<f64>,
    /// That target itself, for each token.
    pub tpot: Option<f64>,
    /// Its tenant was making way for others.
    pub makes_way: bool,
    /// The tokens that its tenant's share was charged.
    pub charged: f64,
    pub seen: Seen,
}

/// What the ledger notes about a run.
#[derive(Debug, Default)]
pub(crate) struct Seen {
    /// The prefill ahead of it, and the batch that it joined.
    pub ahead: Work,
    pub batch: (u32, f64),
    pub first_token: Option<Moment>,
    /// The tokens that a neighbour got before this one's first.
    pub steps_in_prefill: Option<u32>,
    pub likely_cached: Option<u32>,
    /// It seems to have waited in the engine, which then ran this many.
    pub queued_behind: Option<u32>,
    witness: Option<(Ticket, u32)>,
    /// The totals when it began to decode, or for all that is known might have.
    totals: Totals,
    chunks: u32,
}

/// Running sums, whose differences tell what went on during any one run.
#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    at: Moment,
    stream_seconds: f64,
    context_seconds: f64,
    prefill: Work,
}

/// What an engine did while one run decoded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Meanwhile {
    pub seconds: f64,
    mean_step: Work,
    prefill: Work,
}

impl Meanwhile {
    /// All of it, given how many steps the run saw.
    pub fn work(&self, steps: f64, prefills: &Prefills) -> Work {
        self.mean_step.scaled(steps) + prefills.in_the_way(self.prefill)
    }
}

/// A stream that a prefill could push over its TPOT target.
#[derive(Clone, Debug)]
pub(crate) struct Watched {
    ticket: Ticket,
    first_token: Moment,
    pace: f64,
    pub makes_way: bool,
    progress: Progress,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    runs: BTreeMap<Ticket, Run>,
    pub watched: Vec<Watched>,
    /// At the last sample, how many streams had little slack.
    pub pressed: u32,
    /// The tightest TPOT target among the runs, or among those of the last sample.
    pub tightest_tpot: Option<f64>,
    prompt_tokens: u64,
    /// As of the last sample.
    pub output_tokens: u64,
    totals: Totals,
    timed: Option<Ticket>,
    /// The prefill that has been sent and not yet seen to end.
    pending: Work,
    pending_seconds: f64,
    clears_at: f64,
    pub awaiting_first_token: u32,
    /// Those among them that make way.
    awaiting_and_making_way: u32,
    /// Since when streams have waited without any first token.
    silent_since: Moment,
}

pub(crate) fn tighter(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::min)
}

impl Run {
    pub fn prefill(&self) -> Work {
        Work::prefill(self.overlap.tokens, self.prompt_tokens - self.overlap.tokens)
    }

    fn watched(&self, ticket: Ticket) -> Option<Watched> {
        Some(Watched {
            ticket,
            first_token: self.seen.first_token?,
            pace: self.pace?,
            makes_way: self.makes_way,
            progress: self.progress.clone(),
        })
    }
}

impl Watched {
    /// How long it could stand still and yet meet its target if it then ended, and its chunks.
    pub fn slack(&self, now: Moment) -> (f64, f64) {
        let chunks = f64::from(self.progress.get().max(1));
        ((chunks - 1.0) * self.pace - now.seconds_after(self.first_token), chunks)
    }
}

impl Ledger {
    pub fn in_flight(&self) -> u32 {
        self.runs.len() as u32
    }

    pub fn context(&self) -> f64 {
        (self.prompt_tokens + self.output_tokens) as f64
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    pub fn run_mut(&mut self, ticket: Ticket) -> Option<&mut Run> {
        self.runs.get_mut(&ticket)
    }

    /// Seconds until another prefill could start. A late first token is waited for, though not
    /// for long: an engine may be holding back a tool call or its reasoning.
    pub fn prefill_ahead(&self, now: Moment) -> f64 {
        let left = self.clears_at - now.seconds_after(Moment::ORIGIN);
        let may_be_late = self.awaiting_first_token > 0 && left > -self.pending_seconds / 2.0;
        left.max(if may_be_late { self.pending_seconds / 10.0 } else { 0.0 })
    }

    pub fn all_awaited_make_way(&self) -> bool {
        self.awaiting_and_making_way == self.awaiting_first_token
    }

    /// Seconds for which first tokens have been overdue: the engine hangs, or queues unseen.
    pub fn overdue(&self, now: Moment) -> f64 {
        let silence = now.seconds_after(self.silent_since) - self.pending_seconds;
        if self.awaiting_first_token > 0 { silence.max(0.0) } else { 0.0 }
    }

    pub fn start(&mut self, now: Moment, ticket: Ticket, mut run: Run) {
        let ahead = self.prefill_ahead(now);
        self.advance(now);
        run.seen.ahead = self.pending.scaled((ahead / self.pending_seconds.max(1e-9)).min(1.0));
        run.seen.batch = (self.in_flight(), self.context());
        let witness = self
            .runs
            .iter()
            .next()
            .filter(|(_, it)| it.seen.first_token.is_some() && ahead < run.occupancy / 10.0);
        run.seen.witness = witness.map(|(ticket, it)| (*ticket, it.progress.get()));
        if self.awaiting_first_token == 0 {
            self.silent_since = now;
        }
        if run.streams {
            self.awaiting_first_token += 1;
            self.awaiting_and_making_way += u32::from(run.makes_way);
        } else {
            self.totals.prefill = self.totals.prefill + run.prefill();
        }
        run.seen.totals = self.totals;
        self.pending = self.pending + run.prefill();
        self.pending_seconds += run.occupancy;
        self.clears_at = now.seconds_after(Moment::ORIGIN) + ahead + run.occupancy;
        self.prompt_tokens += u64::from(run.prompt_tokens);
        self.tightest_tpot = tighter(self.tightest_tpot, run.tpot);
        self.runs.insert(ticket, run);
    }

    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        self.advance(now);
        let Some(mut run) = self.runs.remove(&ticket) else { return };
        if run.seen.first_token.is_none() {
            self.end_prefill(now, &run);
            self.silent_since = now;
            if run.streams {
                self.totals.prefill = self.totals.prefill + run.prefill();
            }
            let steps = |(witness, then): (Ticket, u32)| {
                self.runs.get(&witness)?.progress.get().checked_sub(then)
            };
            run.seen.steps_in_prefill = run.seen.witness.and_then(steps);
            run.seen.first_token = Some(now);
            run.seen.totals = self.totals;
            self.watched.extend(run.watched(ticket));
            self.keep_most_pressed(now);
        }
        self.runs.insert(ticket, run);
    }

    /// Returns the run, and what the engine did while it decoded.
    pub fn end(&mut self, now: Moment, ticket: Ticket) -> Option<(Run, Meanwhile)> {
        self.advance(now);
        let meanwhile = self.meanwhile(self.runs.get(&ticket)?);
        let run = self.runs.remove(&ticket)?;
        if run.seen.first_token.is_none() {
            self.end_prefill(now, &run);
        }
        self.watched.retain(|watched| watched.ticket != ticket);
        self.prompt_tokens -= u64::from(run.prompt_tokens);
        self.output_tokens -= u64::from(run.seen.chunks);
        Some((run, meanwhile))
    }

    /// Right after `ticket`'s first token: an earlier stream that has run long enough to time,
    /// and what the engine has done meanwhile. Each stream is timed at most once.
    pub fn time_a_stream(&mut self, ticket: Ticket) -> Option<(&Run, Meanwhile)> {
        let timed = self.timed.and_then(|timed| self.runs.get(&timed));
        // A prefill that is under way has taken its time and is not yet in the totals.
        if timed.is_some_and(|run| {
            run.progress.get() <= CHUNKS_TO_TIME || self.awaiting_first_token > 0
        }) {
            return None;
        }
        self.timed = Some(ticket);
        timed.map(|run| (run, self.meanwhile(run)))
    }

    fn meanwhile(&self, run: &Run) -> Meanwhile {
        let (then, now) = (run.seen.totals, self.totals);
        let seconds = now.at.seconds_after(then.at);
        let mean = |sum: f64, instant: f64| if seconds > 1e-6 { sum / seconds } else { instant };
        let streams = mean(now.stream_seconds - then.stream_seconds, self.in_flight().into());
        let context = mean(now.context_seconds - then.context_seconds, self.context());
        Meanwhile {
            seconds,
            mean_step: Work::decode(1.0, streams, context),
            prefill: now.prefill - then.prefill,
        }
    }

    /// Reads every stream's progress. Returns how many moved, and how many of those had begun by
    /// the time before. Streams with more slack than `horizon`, or too far behind to save, go unwatched.
    pub fn sample(&mut self, now: Moment, horizon: f64) -> (u32, u32) {
        self.advance(now);
        self.watched.clear();
        (self.pressed, self.tightest_tpot) = (0, None);
        let (mut moving, mut steady) = (0, 0);
        for (ticket, run) in &mut self.runs {
            let chunks = run.progress.get().max(run.seen.chunks);
            let moved = chunks > run.seen.chunks;
            moving += u32::from(moved);
            steady += u32::from(moved && run.seen.chunks > 0);
            self.output_tokens += u64::from(chunks - run.seen.chunks);
            run.seen.chunks = chunks;
            self.tightest_tpot = tighter(self.tightest_tpot, run.tpot);
            let Some(watched) = run.watched(*ticket) else { continue };
            let (slack, _) = watched.slack(now);
            if (-horizon * NARROW..horizon).contains(&slack) {
                self.pressed += u32::from(slack < horizon * NARROW);
                self.watched.push(watched);
            }
        }
        self.keep_most_pressed(now);
        (moving, steady)
    }

    fn keep_most_pressed(&mut self, now: Moment) {
        if self.watched.len() > MAX_WATCHED {
            let handicap = |it: &Watched| f64::from(it.makes_way) * HANDICAP_TOKENS * it.pace;
            self.watched.sort_by_cached_key(|it| ((it.slack(now).0 + handicap(it)) * 1e6) as i64);
            self.watched.truncate(MAX_WATCHED);
        }
    }

    fn end_prefill(&mut self, now: Moment, run: &Run) {
        self.awaiting_first_token -= u32::from(run.streams);
        self.awaiting_and_making_way -= u32::from(run.streams && run.makes_way);
        self.pending = self.pending - run.prefill();
        self.pending_seconds = (self.pending_seconds - run.occupancy).max(0.0);
        self.clears_at =
            self.clears_at.min(now.seconds_after(Moment::ORIGIN) + self.pending_seconds);
    }

    fn advance(&mut self, now: Moment) {
        let span = now.seconds_after(std::mem::replace(&mut self.totals.at, now));
        self.totals.stream_seconds += span * f64::from(self.in_flight());
        self.totals.context_seconds += span * self.context();
    }
}
