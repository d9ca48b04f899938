//! Whether the SLO holds at this moment. A report sees a request only once it has ended, which in an
//! overload is long after it became late, so this also counts the late ones that still run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use tailwise_core::{Moment, Outcome, Record, Verdict};
use utoipa::ToSchema;

use super::events::{Events, Kind, unix_seconds};
use super::running::Census;
use super::why_slow::{Blame, Cause, Miss, spoken};

/// Short, so that a recovery shows soon.
const WINDOW_SECONDS: u64 = 30;
/// Longer, since the tokens of a reply that does not stream all count when it ends.
const OUTPUT_SECONDS: u64 = 60;
/// A failure is over once the SLO has held for this long, so that a near miss is one event.
const STEADY: Duration = Duration::from_secs(2);
/// Past this many in one second, misses are counted by their cause alone.
const MAX_BLAMES: usize = 64;
const MAX_SHOWN_CAUSES: usize = 4;

#[derive(Default)]
pub(crate) struct SloWatch {
    /// Oldest first. A second in which nothing ended has none.
    seconds: Mutex<VecDeque<Second>>,
    judged: Mutex<Judged>,
}

/// The requests that ended in one second, and the tokens that came in it.
#[derive(Default)]
struct Second {
    number: u64,
    met: u64,
    /// How many misses their percentiles allow.
    allowed: f64,
    missed: Misses,
    undecided: u64,
    unjudged: u64,
    batch: u64,
    output_tokens: Output,
}

/// Output tokens, or their rates.
#[derive(Default)]
pub struct Output {
    pub by_backend: BTreeMap<Arc<str>, f64>,
    /// The part of it that was batch work.
    pub batch_by_backend: BTreeMap<Arc<str>, f64>,
    /// What other models served, by the model that was asked for.
    pub spilled_by_model: BTreeMap<Arc<str>, f64>,
}

#[derive(Clone, Default)]
pub(super) struct Misses {
    count: u64,
    allowed: f64,
    blames: BTreeMap<Blame, u64>,
}

#[derive(Default)]
struct Judged {
    now: SloNow,
    last_failing: Option<(Moment, SystemTime)>,
}

/// The requests that ended in the last `window_s`, and those that have not ended.
#[derive(Clone, Default, Serialize, ToSchema)]
pub struct SloNow {
    state: SloState,
    window_s: u64,
    met: u64,
    missed: u64,
    /// Requests that have not ended, and have missed a target already.
    late: u64,
    /// Replies that do not stream, whose clients left when they may have been late.
    undecided: u64,
    /// Other requests than batch work to which no target applies.
    unjudged: u64,
    /// Batch requests, which have no targets.
    batch: u64,
    /// The share of `met`, `missed` and `late` that must meet the targets, in percent.
    percentile: Option<f64>,
    /// Of `missed` and `late`, the most common first.
    causes: Vec<CauseCount>,
    /// The latest, which may not be over.
    failure: Option<Failure>,
    /// Requests that a backend has now.
    running: u64,
    /// Requests that wait for a backend or for their tenant's cap, other than batch work.
    waiting: u64,
    /// Those of them that wait for their tenant's cap.
    at_tenant_cap: u64,
    longest_wait_ms: Option<f64>,
    /// Batch requests that have been read, and wait.
    batch_waiting: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum SloState {
    Holding,
    Failing,
    /// It depends on the undecided requests.
    Undecided,
    /// There is no request to judge.
    #[default]
    Idle,
}

#[derive(Clone, Serialize, ToSchema)]
struct CauseCount {
    cause: Cause,
    /// The tenant or the backend that it points to.
    name: Option<Arc<str>>,
    requests: u64,
    text: String,
}

/// In seconds since 1970.
#[derive(Clone, Copy, Serialize, ToSchema)]
#[schema(as = SloFailure)]
struct Failure {
    from: f64,
    /// When it recovered.
    until: Option<f64>,
}

impl SloWatch {
    pub(super) fn add(&self, now: Moment, record: &Record) {
        self.with_second(now, |second| match (record.verdict, record.outcome) {
            (Verdict::Met, _) => {
                second.met += 1;
                second.allowed += allowance(record);
            }
            (Verdict::Missed, _) => second.missed.add(record),
            (Verdict::Unjudged, Outcome::Cancelled) => second.undecided += 1,
            (Verdict::Unjudged, _) if record.batch => second.batch += 1,
            (Verdict::Unjudged, _) => second.unjudged += 1,
            (Verdict::Excluded, _) => {}
        });
    }

    pub(super) fn add_output(&self, now: Moment, record: &Record, tokens: u32) {
        let backend = record.backend.as_ref();
        let names = [backend, backend.filter(|_| record.batch), record.spilled_from.as_ref()];
        self.with_second(now, |second| {
            for (counts, name) in second.output_tokens.parts_mut().into_iter().zip(names) {
                if let Some(name) = name {
                    *counts.entry(name.clone()).or_default() += f64::from(tokens);
                }
            }
        });
    }

    fn with_second(&self, now: Moment, change: impl FnOnce(&mut Second)) {
        let (number, mut seconds) = (second_of(now), self.seconds.lock());
        if seconds.back().is_none_or(|last| last.number < number) {
            seconds.retain(|second| second.number + OUTPUT_SECONDS > number);
            seconds.push_back(Second { number, ..Second::default() });
        }
        if let Some(second) = seconds.back_mut() {
            change(second);
        }
    }

    /// As of the last [`Self::judge`].
    pub fn now(&self) -> SloNow {
        self.judged.lock().now.clone()
    }

    /// Over the last minute.
    pub fn output_tokens_per_s(&self, now: Moment) -> Output {
        let (mut rates, span) = (Output::default(), (second_of(now) + 1).min(OUTPUT_SECONDS));
        self.each_second(now, span, |second| {
            for (rates, counts) in rates.parts_mut().into_iter().zip(second.output_tokens.parts()) {
                for (name, tokens) in counts {
                    *rates.entry(name.clone()).or_default() += tokens / span as f64;
                }
            }
        });
        rates
    }

    /// Tells `events` when a failure begins and ends.
    pub(super) fn judge(&self, now: Moment, census: Census, events: &Events) {
        let (mut new, mut judged) = (self.measure(now, census), self.judged.lock());
        let mut failure = judged.now.failure;
        let ongoing = failure.filter(|failure| failure.until.is_none());
        if new.state == SloState::Failing {
            judged.last_failing = Some((now, SystemTime::now()));
            if ongoing.is_none() {
                failure = Some(Failure { from: unix_seconds(SystemTime::now()), until: None });
                let cause = new.causes.first().map_or("", |cause| &cause.text);
                events.add(Kind::SloFailing, None, format!("The SLO stopped holding. {cause}"));
            }
        } else if let Some((Failure { from, .. }, (last, until))) = ongoing.zip(judged.last_failing)
        {
            if now.since(last) < STEADY {
                (new.state, new.causes) = (SloState::Failing, judged.now.causes.clone());
            } else {
                let until = unix_seconds(until);
                let lasted = spoken(Duration::from_secs((until - from).max(1.0) as u64));
                events.add(Kind::SloRecovered, None, format!("The SLO recovered after {lasted}."));
                failure = Some(Failure { from, until: Some(until) });
            }
        }
        judged.now = SloNow { failure, ..new };
    }

    fn measure(&self, now: Moment, census: Census) -> SloNow {
        let (late, mut all) =
            (census.late.count, Second { missed: census.late, ..Second::default() });
        self.each_second(now, WINDOW_SECONDS, |second| {
            all.met += second.met;
            all.allowed += second.allowed;
            all.missed.absorb(&second.missed);
            all.undecided += second.undecided;
            all.unjudged += second.unjudged;
            all.batch += second.batch;
        });
        let (judged, allowed) = (all.met + all.missed.count, all.allowed + all.missed.allowed);
        // The sum of the allowances is not exact, and a share that equals the target meets it.
        let is_over = |misses: u64| misses as f64 > allowed + 1e-6;
        SloNow {
            state: match () {
                () if is_over(all.missed.count) => SloState::Failing,
                () if is_over(all.missed.count + all.undecided) => SloState::Undecided,
                () if judged > 0 => SloState::Holding,
                () => SloState::Idle,
            },
            window_s: WINDOW_SECONDS,
            met: all.met,
            missed: all.missed.count - late,
            late,
            undecided: all.undecided,
            unjudged: all.unjudged,
            batch: all.batch,
            batch_waiting: census.batch_waiting,
            percentile: (judged > 0).then(|| ((1.0 - allowed / judged as f64) * 1e5).round() / 1e3),
            causes: all.missed.most_common(),
            failure: None,
            running: census.on_backends,
            waiting: census.waiting,
            at_tenant_cap: census.at_tenant_cap,
            longest_wait_ms: census.longest_wait.map(|wait| wait.as_secs_f64() * 1e3),
        }
    }

    fn each_second(&self, now: Moment, span: u64, take: impl FnMut(&Second)) {
        let seconds = self.seconds.lock();
        seconds.iter().filter(|second| second.number + span > second_of(now)).for_each(take);
    }
}

impl Output {
    fn parts(&self) -> [&BTreeMap<Arc<str>, f64>; 3] {
        [&self.by_backend, &self.batch_by_backend, &self.spilled_by_model]
    }

    fn parts_mut(&mut self) -> [&mut BTreeMap<Arc<str>, f64>; 3] {
        [&mut self.by_backend, &mut self.batch_by_backend, &mut self.spilled_by_model]
    }
}

impl Misses {
    pub fn add(&mut self, record: &Record) {
        let Some((cause, name)) = Miss::of(record).map(|miss| miss.blame()) else { return };
        let mut blame = (cause, name);
        if self.blames.len() >= MAX_BLAMES && !self.blames.contains_key(&blame) {
            blame.1 = None;
        }
        *self.blames.entry(blame).or_default() += 1;
        self.count += 1;
        self.allowed += allowance(record);
    }

    fn absorb(&mut self, other: &Self) {
        self.count += other.count;
        self.allowed += other.allowed;
        for (blame, count) in &other.blames {
            *self.blames.entry(blame.clone()).or_default() += count;
        }
    }

    fn most_common(self) -> Vec<CauseCount> {
        let mut blames: Vec<_> = self.blames.into_iter().collect();
        blames.sort_by_key(|((cause, _), requests)| (*cause, Reverse(*requests)));
        // A full fleet is one cause, whoever fills it.
        blames.dedup_by(|((cause, _), more), ((kept, _), requests)| {
            let is_same = cause == kept && matches!(cause, Cause::Queue | Cause::Overloaded);
            *requests += if is_same { *more } else { 0 };
            is_same
        });
        blames.sort_by_key(|(_, requests)| Reverse(*requests));
        let described = |((cause, name), requests): (Blame, u64)| CauseCount {
            text: describe(cause, name.as_deref()),
            cause,
            name,
            requests,
        };
        blames.into_iter().take(MAX_SHOWN_CAUSES).map(described).collect()
    }
}

fn describe(cause: Cause, name: Option<&str>) -> String {
    let backend = name.unwrap_or("a backend");
    let tenant = name.map_or("a tenant".into(), |name| format!("tenant {name}"));
    let mostly = name.map_or(String::new(), |_| format!(", mostly with requests of {tenant}"));
    let of_tenant = name.map_or(String::new(), |_| format!(" of {tenant}"));
    match cause {
        Cause::TenantCap => format!("Requests wait at the cap of {tenant}."),
        Cause::Queue => format!("Requests wait in the queue: the fleet is full{mostly}."),
        Cause::Overloaded => format!("Requests are turned away: the fleet is full{mostly}."),
        Cause::Retry => format!("Requests lose time to attempts that fail on {backend}."),
        Cause::ModelLoad => format!("Requests wait for {backend} to load the model."),
        Cause::ColdCache => format!("Long prompts find the cache cold on {backend}."),
        Cause::SlowBackend => format!("Requests run slowly on {backend}."),
        Cause::LongReply => format!("Replies{of_tenant} are too long for the e2e target."),
        Cause::Upload => format!("Requests{of_tenant} are slow to arrive."),
        Cause::Error if name.is_none() => "Requests fail before they reach a backend.".into(),
        Cause::Error => format!("Requests fail on {backend}."),
    }
}

/// The share of a miss that one request's percentile allows.
fn allowance(record: &Record) -> f64 {
    1.0 - record.slo.percentile / 100.0
}

fn second_of(moment: Moment) -> u64 {
    moment.since(Moment::ORIGIN).as_secs()
}

#[cfg(test)]
mod tests {
    use tailwise_core::{Endpoint, Slo};

    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::ORIGIN + Duration::from_secs(seconds)
    }

    fn ended(verdict: Verdict) -> Record {
        let blank = Record::new("r".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, Slo::default());
        Record { verdict, outcome: Outcome::Ok, e2e: Duration::from_mins(20), ..blank }
    }

    #[test]
    fn a_request_counts_from_its_end_however_long_it_took_and_a_failure_is_two_events() {
        let (watch, events) = (SloWatch::default(), Events::default());
        let state = |seconds| {
            watch.judge(at(seconds), Census::default(), &events);
            serde_json::json!(watch.now())["state"].clone()
        };
        (0..99).for_each(|_| watch.add(at(1200), &ended(Verdict::Met)));
        watch.add(at(1200), &ended(Verdict::Missed));
        assert_eq!(state(1200), "holding");
        watch.add(at(1201), &ended(Verdict::Missed));
        let states = [1201, 1230, 1231, 1232].map(state);
        assert_eq!(states, ["failing", "failing", "failing", "idle"]);
        assert!(watch.now().failure.unwrap().until.is_some());
        assert_eq!(events.latest(None).len(), 2);
    }
}
