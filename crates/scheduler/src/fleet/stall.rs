//! Whether a backend that says nothing has stopped, or is only busy.

use std::time::Duration;

use tailwise_core::Moment;

use super::ledger::Run;
use super::{Backend, Fleet, Health, Load};
use crate::id::{BackendId, Ticket};
use crate::model::{Slots, Speed, duration};
use crate::request::Request;

/// Output is overdue after this many times its estimate, which already assumes no cache hit.
const OVERDUE_FACTOR: f64 = 10.0;

/// What a backend has shown of working, besides its output to this gateway.
#[derive(Debug, Default)]
pub(super) struct Activity {
    /// To this gateway or another.
    pub last_output: Moment,
    last_report: Option<(Moment, Load)>,
    /// The first of the reports in a row that say it runs nothing.
    idle_since: Option<Moment>,
    has_reported_work: bool,
    /// It has served a request that its reports left out, as when its URL leads to several engines.
    reports_miss_work: bool,
}

impl Activity {
    pub fn reported(&mut self, now: Moment, load: Load) {
        self.last_report = Some((now, load));
        self.has_reported_work |= load.running > 0;
        self.idle_since = self.idle_since.or(Some(now)).filter(|_| load.running == 0);
    }

    pub fn served(&mut self, now: Moment, started: Moment) {
        /// In seconds. An engine's gauges lag by less than this.
        const MAX_LAG: f64 = 2.0;
        self.last_output = now;
        self.reports_miss_work |= self.idle_seconds_after(started) > MAX_LAG;
    }

    /// For how long after `start` its reports have said that it runs nothing, if they can be trusted.
    fn idle_seconds_after(&self, start: Moment) -> f64 {
        let is_trusted = self.has_reported_work && !self.reports_miss_work;
        let idle = self.idle_since.zip(self.last_report).filter(|_| is_trusted);
        idle.map_or(0.0, |(since, (until, _))| until.seconds_after(since.max(start)))
    }

    /// Whether requests wait in the engine, if it has said so after `moment`.
    fn has_queue_after(&self, moment: Moment) -> Option<bool> {
        self.last_report.filter(|(at, _)| *at > moment).map(|(_, load)| load.waiting > 0)
    }
}

/// What is known of a run's wait for its first output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Waiting {
    begins: Begins,
    /// It is kept, as that stream moves to another backend.
    late_stream: Option<LateStream>,
}

/// When the engine could begin a run.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Begins {
    At(Moment),
    WhenSlotFrees,
    /// Its model must load first, or its cost is unknown.
    Unknown,
}

/// A stream on the same backend whose first token is overdue, or nearly.
#[derive(Clone, Copy, Debug)]
struct LateStream {
    started: Moment,
    silent_since: Moment,
    overdue_at: Moment,
}

impl Waiting {
    pub fn new(now: Moment, has_slot: bool, is_predictable: bool) -> Self {
        let begins = match (is_predictable, has_slot) {
            (false, _) => Begins::Unknown,
            (true, false) => Begins::WhenSlotFrees,
            (true, true) => Begins::At(now),
        };
        Self { begins, late_stream: None }
    }
}

impl Fleet {
    /// Whether it is down or ejected, and has sent nothing to anyone for as long as probes take to
    /// find a backend frozen.
    pub fn has_gone_silent(&self, now: Moment, id: BackendId) -> bool {
        /// Two probes' timeouts.
        const SILENCE: Duration = Duration::from_secs(4);

        let (backend, since) =
            (self.backend(id), Moment::ORIGIN + now.since(Moment::ORIGIN + SILENCE));
        backend.health() != Health::Up && backend.is_silent_since(since)
    }

    /// Whether a request has had no output long after the latest that it could be due, while its
    /// backend sent none to anyone. It is not if a model's load, a full engine or a tool call
    /// could explain that.
    pub fn is_overdue(
        &mut self,
        now: Moment,
        ticket: Ticket,
        id: BackendId,
        request: &Request,
    ) -> bool {
        let late_stream = self.late_stream(now, self.backend(id));
        let backend = &mut self.backends[id.0];
        let has_slot = backend.parallelism.slots().is_none_or(|slots| backend.load(now) <= slots);
        let last_output = backend.activity.last_output;
        let Some(Run { waiting, .. }) = backend.ledger.run_mut(ticket) else { return false };
        if has_slot && waiting.begins == Begins::WhenSlotFrees {
            waiting.begins = Begins::At(now);
        }
        let earlier = waiting.late_stream.filter(|late| last_output <= late.silent_since);
        waiting.late_stream = earlier.or(late_stream);

        let backend = self.backend(id);
        let Some(run) = backend.ledger.run(ticket) else { return false };
        let may_buffer = self.buffers_tool_calls(run) && request.prompt.has_tools();
        !may_buffer && self.is_run_overdue(now, backend, run, request)
    }

    fn is_run_overdue(&self, now: Moment, backend: &Backend, run: &Run, request: &Request) -> bool {
        /// In place of [`OVERDUE_FACTOR`] for decoding, once a stream is overdue there too.
        const FACTOR_WITH_EVIDENCE: f64 = 3.0;
        /// In tokens. Few replies are longer, and very few by the factor above.
        const LONG_REPLY: f64 = 4096.0;

        let late_stream = run.waiting.late_stream.filter(|late| now >= late.overdue_at);
        // It has less to lose than the stream ahead of it, whatever that is stuck on.
        let is_behind = late_stream.is_some_and(|late| late.started < run.timing.started);
        let begins = match run.waiting.begins {
            Begins::Unknown => return false,
            Begins::At(begins) if !is_behind => begins,
            _ => return is_behind,
        };
        // Older replies may end after the backend has stopped taking new requests.
        let silent_since = begins.max(backend.last_output);
        let (silence, least) = (now.seconds_after(silent_since), self.least_wait(run));
        if silence < least {
            return false;
        }
        let prefill = OVERDUE_FACTOR * self.prefills_up_to(backend, run);
        let is_past = |factor: f64, tokens: f64| {
            tokens.is_finite() && silence > prefill + factor * self.decode_seconds(run, tokens)
        };
        let unseen_tokens = match request.max_output {
            _ if request.streams || !request.endpoint.generates() => 0.0,
            limit => limit.map_or(f64::INFINITY, f64::from) * request.replies(),
        };
        if is_past(OVERDUE_FACTOR, unseen_tokens)
            || backend.activity.idle_seconds_after(silent_since) > least.max(prefill)
        {
            return true;
        }
        // A stream that came later says nothing of this reply, if it only waits for its end.
        let has_known_slots = matches!(backend.parallelism.declared, Slots::Known(_));
        late_stream.is_some_and(|late| match backend.activity.has_queue_after(late.started) {
            Some(true) => false,
            None if !has_known_slots => is_past(FACTOR_WITH_EVIDENCE, unseen_tokens),
            _ => is_past(FACTOR_WITH_EVIDENCE, unseen_tokens.min(LONG_REPLY * request.replies())),
        })
    }

    /// The oldest stream that has had no token, of any gateway, if no gateway has had output for
    /// most of the time that makes it overdue.
    fn late_stream(&self, now: Moment, backend: &Backend) -> Option<LateStream> {
        /// Its gateway moves it as soon as it is overdue, so it must be noticed before that.
        const NOTICED_AT_SHARE: f64 = 0.75;

        let awaited = backend.ledger.runs().filter(|run| {
            run.streams && run.timing.first_token.is_none() && !self.buffers_tool_calls(run)
        });
        let begun = awaited.filter_map(|run| match run.waiting.begins {
            Begins::At(begins) => Some((begins, run)),
            _ => None,
        });
        let (begins, run) = begun.min_by_key(|(begins, _)| *begins)?;
        let silent_since = begins.max(backend.activity.last_output);
        let (silence, least) = (now.seconds_after(silent_since), self.least_wait(run));
        if silence < NOTICED_AT_SHARE * least {
            return None;
        }
        let allowed = least.max(OVERDUE_FACTOR * self.prefills_up_to(backend, run));
        (silence >= NOTICED_AT_SHARE * allowed).then(|| LateStream {
            started: run.timing.started,
            silent_since,
            overdue_at: silent_since + duration(allowed),
        })
    }

    /// In seconds. It outlasts a pause for garbage collection or for compiling a kernel.
    fn least_wait(&self, run: &Run) -> f64 {
        const MIN_TARGETS: f64 = 5.0;
        const MIN_SECONDS: f64 = 5.0;
        MIN_SECONDS.max(MIN_TARGETS * self.pool(run.pool).time_scale())
    }

    /// The seconds that its prompt and those ahead of it take.
    fn prefills_up_to(&self, backend: &Backend, run: &Run) -> f64 {
        /// In tokens a second. With [`OVERDUE_FACTOR`], it allows for a large model on a CPU.
        const SLOW_PREFILL: f64 = 100.0;

        let speed = self.measured_speed(run);
        let is_ahead = |other: &&Run| {
            other.timing.started <= run.timing.started && other.timing.first_token.is_none()
        };
        let prefill = |other: &Run| {
            let tokens = other.timing.prompt_tokens;
            speed.map_or(f64::from(tokens) / SLOW_PREFILL, |speed| speed.idle_ttft(0, tokens))
        };
        backend.ledger.runs().filter(is_ahead).map(prefill).sum()
    }

    fn decode_seconds(&self, run: &Run, tokens: f64) -> f64 {
        /// In tokens a second, as of a large model on a CPU.
        const SLOW_DECODE: f64 = 5.0;
        let decode = |speed: &Speed| speed.idle_decode(tokens, run.timing.prompt_tokens);
        self.measured_speed(run).map_or(tokens / SLOW_DECODE, decode)
    }

    fn measured_speed(&self, run: &Run) -> Option<&Speed> {
        let speed = self.pool(run.pool).deployments[run.deployment].speed();
        speed.is_measured().then_some(speed)
    }

    fn buffers_tool_calls(&self, run: &Run) -> bool {
        self.pool(run.pool).deployments[run.deployment].model.buffers_tool_calls
    }
}
