//! What the gateway has running on one backend, and the sums over it that planning reads.

mod batch;

use std::collections::{BTreeMap, VecDeque};

use tailwise_core::Moment;

use super::Charge;
use super::stall::Waiting;
use crate::id::{PoolId, Ticket};
use crate::model::{DecodePeriod, MICROSECOND, NANOSECOND, Timing, Work};
use crate::request::Progress;
pub(crate) use batch::Preemptible;

/// How many of the streams with the least slack are watched. Every cost estimate reads them all,
/// so a few stand for the rest.
pub(crate) const MAX_WATCHED: usize = 6;

/// One attempt on a backend. Times are in seconds.
#[derive(Debug)]
pub(super) struct Run {
    pub pool: PoolId,
    /// Its deployment's index in the pool.
    pub deployment: usize,
    pub streams: bool,
    /// Another gateway sent it, so it does not show whether this one can reach the backend.
    pub is_adopted: bool,
    pub progress: Progress,
    /// Its progress at the last sample.
    pub sampled_chunks: u32,
    pub reserved_kv: u32,
    /// The output that is expected of it, if it does not stream.
    pub unseen_tokens: u32,
    /// For how long its prefill should keep others from starting.
    pub occupancy: f64,
    pub expected_ttft: f64,
    /// Its TPOT target, if it is judged by one.
    pub tpot: Option<f64>,
    /// The time that it may take for each chunk, to keep that target.
    pub pace: Option<f64>,
    /// If it does not stream: when its first token is due, and what each further one adds to that.
    pub deadline: Option<(Moment, f64)>,
    pub charge: Charge,
    /// It may be preempted, until its first token.
    pub gives_way: bool,
    pub is_preempted: bool,
    /// It loads its model on an idle backend, so its wait shows what a load takes.
    pub times_load: bool,
    pub timing: Timing,
    pub waiting: Waiting,
    /// It seems to have queued in the engine, which then ran this many requests.
    pub queued_behind: Option<u32>,
    pub marks: Marks,
}

impl Run {
    /// The KV tokens that it has reserved, or holds if that is more.
    pub fn kv_held(&self) -> u32 {
        self.reserved_kv.max(self.timing.prompt_tokens.saturating_add(self.progress.get()))
    }

    fn watched(&self, ticket: Ticket) -> Option<Watched> {
        Some(Watched {
            ticket,
            first_token: self.timing.first_token?,
            pace: self.pace?,
            is_deprioritized: self.charge.is_deprioritized,
            progress: self.progress.clone(),
        })
    }
}

/// Readings that the ledger takes for a run, to subtract from later ones.
#[derive(Debug, Default)]
pub(super) struct Marks {
    /// Another stream, and its chunks when this run started. Its progress counts the engine's steps.
    reference_stream: Option<(Ticket, u32)>,
    /// The totals at its first token, or at its start if it has had none.
    totals: Totals,
    /// [`Totals::shared_seconds`] at its start.
    shared_seconds: f64,
}

/// Running sums, whose differences tell what the engine did during any one run.
#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    as_of: Moment,
    /// The integrals over time of the requests in flight, and of their tokens.
    stream_seconds: f64,
    context_seconds: f64,
    /// The integral over time of one request's share: 1 / the requests in flight.
    shared_seconds: f64,
    prefill: Work,
}

/// A prefill whose end no first token will mark. It is taken to end when it was predicted to, or
/// with that of a later stream.
#[derive(Clone, Copy, Debug)]
struct UnseenPrefill {
    ticket: Ticket,
    started: Moment,
    /// In seconds after [`Moment::ORIGIN`].
    ends_at: f64,
    work: Work,
    occupancy: f64,
}

/// A stream that a prefill could push over its TPOT target.
#[derive(Clone, Debug)]
pub(crate) struct Watched {
    ticket: Ticket,
    first_token: Moment,
    pace: f64,
    pub is_deprioritized: bool,
    progress: Progress,
}

impl Watched {
    pub fn chunks(&self) -> f64 {
        f64::from(self.progress.get().max(1))
    }

    /// For how many seconds it could stall and still meet its TPOT target if it then ended.
    pub fn slack(&self, now: Moment) -> f64 {
        (self.chunks() - 1.0) * self.pace - now.seconds_after(self.first_token)
    }
}

/// The streams that advanced between two samples.
#[derive(Default)]
pub(super) struct Advanced {
    /// Whether one of them is this gateway's own.
    pub has_own: bool,
    /// Those that had begun before the first sample, and so certainly ran at the same time.
    pub concurrently: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    runs: BTreeMap<Ticket, Run>,
    prompt_tokens: u64,
    /// As of the last sample.
    output_tokens: u64,
    unseen_tokens: u64,
    totals: Totals,

    watched: Vec<Watched>,
    /// How many streams had little slack at the last sample, whether or not they are watched.
    tight_streams: u32,
    /// Among the runs, including those that have ended since the last sample.
    tightest_tpot: Option<f64>,
    /// The stream that [`Self::time_running_stream`] will time next.
    stream_to_time: Option<Ticket>,

    /// The prefill that has been sent and not yet seen to end, and its occupancy.
    pending: Work,
    pending_seconds: f64,
    /// When that should be done, in seconds after [`Moment::ORIGIN`].
    pending_ends_at: f64,
    /// The part of it that is for replies which do not stream, in the order in which it was sent.
    unseen_prefills: VecDeque<UnseenPrefill>,
    /// The streams that have had no first token yet, and the deprioritized ones among them.
    awaited: u32,
    awaited_deprioritized: u32,
    /// Since when streams have been awaited without any first token.
    silent_since: Moment,
}

/// The lower of two TPOT targets.
pub(crate) fn tighter(one: Option<f64>, other: Option<f64>) -> Option<f64> {
    one.into_iter().chain(other).reduce(f64::min)
}

impl Ledger {
    pub fn in_flight(&self) -> u32 {
        self.runs.len() as u32
    }

    /// The tokens of all runs, prompts and replies together.
    pub fn context(&self) -> f64 {
        (self.prompt_tokens + self.output_tokens) as f64
    }

    pub fn output_tokens(&self) -> u64 {
        self.output_tokens
    }

    /// The output that replies which do not stream are expected to add to [`Self::context`].
    pub fn unseen_tokens(&self) -> f64 {
        self.unseen_tokens as f64
    }

    pub fn watched(&self) -> &[Watched] {
        &self.watched
    }

    /// How many streams with little slack each watched one stands for.
    pub fn streams_per_watched(&self) -> f64 {
        (f64::from(self.tight_streams) / MAX_WATCHED as f64).max(1.0)
    }

    pub fn tightest_tpot(&self) -> Option<f64> {
        self.tightest_tpot
    }

    /// How many streams have had no first token yet.
    pub fn awaited(&self) -> u32 {
        self.awaited
    }

    pub fn awaits_only_deprioritized(&self) -> bool {
        self.awaited_deprioritized == self.awaited
    }

    /// Seconds until another prefill could start.
    pub fn prefill_ahead(&self, now: Moment) -> f64 {
        /// A late first token is waited for until it is overdue by this share of its prefill. No
        /// longer, since the engine may be buffering a tool call or its reasoning.
        const MAX_OVERDUE: f64 = 0.5;
        /// Meanwhile, the prefill divided by this is taken to remain.
        const REMAINDER_DIVISOR: f64 = 10.0;

        let left = self.pending_ends_at - now.seconds_after(Moment::ORIGIN);
        let is_awaited = self.awaited > 0 && left > -self.pending_seconds * MAX_OVERDUE;
        left.max(if is_awaited { self.pending_seconds / REMAINDER_DIVISOR } else { 0.0 })
    }

    /// Seconds for which first tokens have been overdue, as when the engine hangs or queues them.
    pub fn overdue(&self, now: Moment) -> f64 {
        let silence = now.seconds_after(self.silent_since) - self.pending_seconds;
        if self.awaited > 0 { silence.max(0.0) } else { 0.0 }
    }

    /// A run's seconds so far, with each moment split among the runs in it, other replicas' too.
    pub fn shared_seconds(&self, now: Moment, ticket: Ticket) -> f64 {
        self.run(ticket).map_or(0.0, |run| {
            let latest = now.seconds_after(self.totals.as_of) / f64::from(self.in_flight());
            self.totals.shared_seconds - run.marks.shared_seconds + latest
        })
    }

    /// Keeps a run's TTFT from being learnt from.
    pub fn ignore_wait(&mut self, ticket: Ticket) {
        if let Some(run) = self.run_mut(ticket) {
            run.timing.is_representative = false;
        }
    }

    pub fn has_run_of(&self, pool: PoolId) -> bool {
        self.runs().any(|run| run.pool == pool)
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    pub(super) fn run(&self, ticket: Ticket) -> Option<&Run> {
        self.runs.get(&ticket)
    }

    pub(super) fn run_mut(&mut self, ticket: Ticket) -> Option<&mut Run> {
        self.runs.get_mut(&ticket)
    }

    pub(super) fn start(&mut self, now: Moment, ticket: Ticket, mut run: Run) {
        /// The steps until a first token are put down to the run's own prompt only if that takes
        /// this many times as long as the prefill ahead of it.
        const OWN_TO_AHEAD: f64 = 10.0;

        self.advance(now);
        let (ahead, prefill) = (self.prefill_ahead(now), run.timing.prefill());
        run.timing.prefill_ahead = self.pending_left(now);
        (run.timing.batch_size, run.timing.batch_context) = (self.in_flight(), self.context());
        // Another gateway's stream is reported too seldom to count the few steps of a prefill.
        if let Some((oldest_ticket, oldest)) = self.runs.iter().find(|(_, run)| !run.is_adopted)
            && oldest.timing.first_token.is_some()
            && ahead < run.occupancy / OWN_TO_AHEAD
        {
            run.marks.reference_stream = Some((*oldest_ticket, oldest.progress.get()));
        }
        if self.awaited == 0 {
            self.silent_since = now;
        }
        if run.streams {
            self.awaited += 1;
            self.awaited_deprioritized += u32::from(run.charge.is_deprioritized);
        } else {
            // No first token will mark the end of its prefill, so that is counted now.
            self.totals.prefill = self.totals.prefill + prefill;
        }
        run.marks.totals = self.totals;
        run.marks.shared_seconds = self.totals.shared_seconds;
        self.pending = self.pending + prefill;
        self.pending_seconds += run.occupancy;
        self.pending_ends_at = now.seconds_after(Moment::ORIGIN) + ahead + run.occupancy;
        if !run.streams {
            let (ends_at, occupancy) = (self.pending_ends_at, run.occupancy);
            let unseen = UnseenPrefill { ticket, started: now, ends_at, work: prefill, occupancy };
            self.unseen_prefills.push_back(unseen);
        }
        self.unseen_tokens += u64::from(run.unseen_tokens);
        self.prompt_tokens += u64::from(run.timing.prompt_tokens);
        self.tightest_tpot = tighter(self.tightest_tpot, run.tpot);
        self.runs.insert(ticket, run);
    }

    pub(super) fn first_token(&mut self, now: Moment, ticket: Ticket) {
        self.advance(now);
        let Some(mut run) = self.runs.remove(&ticket) else { return };
        if run.timing.first_token.is_none() {
            self.end_unseen_prefills(|earlier| earlier.started <= run.timing.started);
            self.end_prefill(now, ticket, &run);
            self.silent_since = now;
            if run.streams {
                self.totals.prefill = self.totals.prefill + run.timing.prefill();
            }
            let chunks_since = |(other, chunks_then): (Ticket, u32)| {
                self.runs.get(&other)?.progress.get().checked_sub(chunks_then)
            };
            run.timing.chunks_during_prefill = run.marks.reference_stream.and_then(chunks_since);
            run.timing.first_token = Some(now);
            run.marks.totals = self.totals;
            self.watched.extend(run.watched(ticket));
            self.keep_tightest_watched(now);
        }
        self.runs.insert(ticket, run);
    }

    /// Returns the run, and what the engine did while it decoded.
    pub(super) fn end(&mut self, now: Moment, ticket: Ticket) -> Option<(Run, DecodePeriod)> {
        self.advance(now);
        let period = self.decode_period(self.runs.get(&ticket)?);
        let run = self.runs.remove(&ticket)?;
        if run.timing.first_token.is_none() {
            self.end_prefill(now, ticket, &run);
        }
        self.watched.retain(|watched| watched.ticket != ticket);
        self.unseen_tokens -= u64::from(run.unseen_tokens);
        self.prompt_tokens -= u64::from(run.timing.prompt_tokens);
        self.output_tokens -= u64::from(run.sampled_chunks);
        Some((run, period))
    }

    /// Call it right after `ticket`'s first token. Returns an earlier stream that has run for long
    /// enough to time, and what the engine has done meanwhile. Each stream is timed at most once.
    pub(super) fn time_running_stream(&mut self, ticket: Ticket) -> Option<(&Run, DecodePeriod)> {
        /// Over this many chunks, being one step off makes an error of under 10%.
        const MIN_CHUNKS: u32 = 12;
        let earlier = self.stream_to_time.and_then(|earlier| self.runs.get(&earlier));
        // A prefill that is under way has taken time, and is not yet in the totals.
        if earlier.is_some_and(|run| run.progress.get() <= MIN_CHUNKS || self.awaited > 0) {
            return None;
        }
        self.stream_to_time = Some(ticket);
        earlier.map(|run| (run, self.decode_period(run)))
    }

    /// Reads every stream's progress, and picks the streams to watch: those with under `horizon`
    /// seconds of slack, unless they are too far behind to save.
    pub(super) fn sample(&mut self, now: Moment, horizon: f64) -> Advanced {
        /// Slack under this share of the horizon is little, and a deficit as small can be made up.
        const TIGHT: f64 = 0.1;

        self.advance(now);
        self.watched.clear();
        (self.tight_streams, self.tightest_tpot) = (0, None);
        let mut advanced = Advanced::default();
        for (ticket, run) in &mut self.runs {
            let chunks = run.progress.get();
            if chunks > run.sampled_chunks {
                advanced.has_own |= !run.is_adopted;
                advanced.concurrently += u32::from(run.sampled_chunks > 0);
                self.output_tokens += u64::from(chunks - run.sampled_chunks);
                run.sampled_chunks = chunks;
            }
            self.tightest_tpot = tighter(self.tightest_tpot, run.tpot);
            let Some(watched) = run.watched(*ticket) else { continue };
            let slack = watched.slack(now);
            if (-horizon * TIGHT..horizon).contains(&slack) {
                self.tight_streams += u32::from(slack < horizon * TIGHT);
                self.watched.push(watched);
            }
        }
        self.keep_tightest_watched(now);
        advanced
    }

    fn keep_tightest_watched(&mut self, now: Moment) {
        /// A deprioritized stream is ranked as if it were this many chunks further ahead, so that
        /// a flood cannot crowd other tenants' streams out of the watched ones.
        const HANDICAP_CHUNKS: f64 = 20.0;
        const MICROS_PER_SECOND: f64 = 1e6;

        if self.watched.len() > MAX_WATCHED {
            // The keys are cached, as other threads advance the streams during the sort.
            self.watched.sort_by_cached_key(|stream| {
                let handicap = f64::from(stream.is_deprioritized) * HANDICAP_CHUNKS * stream.pace;
                ((stream.slack(now) + handicap) * MICROS_PER_SECOND) as i64
            });
            self.watched.truncate(MAX_WATCHED);
        }
    }

    fn decode_period(&self, run: &Run) -> DecodePeriod {
        let (then, now) = (run.marks.totals, self.totals);
        let seconds = now.as_of.seconds_after(then.as_of);
        let mean = |integral: f64, present: f64| {
            if seconds > MICROSECOND { integral / seconds } else { present }
        };
        let streams = mean(now.stream_seconds - then.stream_seconds, self.in_flight().into());
        let context = mean(now.context_seconds - then.context_seconds, self.context());
        // Without streams, each prefill is in the totals from its dispatch, though it may still wait.
        let undone = if self.awaited == 0 { self.pending_left(now.as_of) } else { Work::default() };
        DecodePeriod {
            seconds,
            mean_step: Work::decode(1.0, streams, context),
            prefill: now.prefill - then.prefill - undone,
        }
    }

    /// The part of the pending prefill that should still be to do.
    fn pending_left(&self, now: Moment) -> Work {
        let share = self.prefill_ahead(now) / self.pending_seconds.max(NANOSECOND);
        self.pending.scaled(share.min(1.0))
    }

    fn end_unseen_prefills(&mut self, has_ended: impl Fn(&UnseenPrefill) -> bool) {
        while let Some(ended) = self.unseen_prefills.pop_front_if(|first| has_ended(first)) {
            self.take_from_pending(ended.work, ended.occupancy);
        }
    }

    fn take_from_pending(&mut self, prefill: Work, occupancy: f64) {
        self.pending = self.pending - prefill;
        self.pending_seconds = (self.pending_seconds - occupancy).max(0.0);
    }

    fn end_prefill(&mut self, now: Moment, ticket: Ticket, run: &Run) {
        self.awaited -= u32::from(run.streams);
        self.awaited_deprioritized -= u32::from(run.streams && run.charge.is_deprioritized);
        let unseen = self.unseen_prefills.iter().position(|it| it.ticket == ticket);
        if run.streams || unseen.and_then(|nth| self.unseen_prefills.remove(nth)).is_some() {
            self.take_from_pending(run.timing.prefill(), run.occupancy);
        }
        self.pending_ends_at =
            self.pending_ends_at.min(now.seconds_after(Moment::ORIGIN) + self.pending_seconds);
    }

    /// Brings the totals up to `now`. Call it before the runs change.
    fn advance(&mut self, now: Moment) {
        self.end_unseen_prefills(|prefill| prefill.ends_at <= now.seconds_after(Moment::ORIGIN));
        let span = now.seconds_after(std::mem::replace(&mut self.totals.as_of, now));
        self.totals.stream_seconds += span * f64::from(self.in_flight());
        self.totals.context_seconds += span * self.context();
        self.totals.shared_seconds += span / f64::from(self.in_flight().max(1));
    }
}
