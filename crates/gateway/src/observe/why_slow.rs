//! Why a request missed its targets, from its record alone.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tailwise_core::{Ahead, Outcome, Record, Verdict};
use utoipa::ToSchema;

use super::waterfall::{Phase, phases, sent_after};

/// Fewer tokens are prefilled too quickly for a cache to matter.
const LEAST_COLD_TOKENS: u32 = 512;
/// A prefill that takes more than this many times the prediction is the backend's doing.
const SLOW_FACTOR: u32 = 2;
/// A second wait is mentioned if it is at least this share of the main phase.
const NOTABLE_SHARE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = MissCause)]
pub(super) enum Cause {
    TenantCap,
    Queue,
    Retry,
    ModelLoad,
    ColdCache,
    SlowBackend,
    LongReply,
    Upload,
    Overloaded,
    Error,
}

/// A cause, with the tenant or the backend that it points to.
pub(super) type Blame = (Cause, Option<Arc<str>>);

pub(super) struct Miss<'a> {
    record: &'a Record,
    pub cause: Cause,
    /// The phase that did most to make it late.
    phase: Phase,
    time: Duration,
}

impl<'a> Miss<'a> {
    pub fn of(record: &'a Record) -> Option<Self> {
        if record.verdict != Verdict::Missed {
            return None;
        }
        let (started_late, ran_slowly) =
            (late_start(record).is_some(), slow_pace(record).is_some());
        let counts = |(phase, _): &(Phase, Duration)| match phase {
            Phase::Decode => !started_late,
            Phase::Reply => !started_late || !record.endpoint.generates(),
            _ => started_late || !ran_slowly,
        };
        let longest = phases(record).into_iter().filter(counts).max_by_key(|(_, time)| *time);
        let (phase, time) = longest.unwrap_or((Phase::Reply, record.e2e));
        let cause = match (record.outcome, phase) {
            (Outcome::Error, _) => Cause::Error,
            (Outcome::Rejected, _) => Cause::Overloaded,
            (_, Phase::Read) => Cause::Upload,
            (_, Phase::TenantCap) => Cause::TenantCap,
            (_, Phase::Queue) => Cause::Queue,
            (_, Phase::Retry) => Cause::Retry,
            (_, Phase::Decode) if record.resumes > 0 => Cause::Retry,
            (_, Phase::ModelLoad) => Cause::ModelLoad,
            (_, Phase::Prefill | Phase::Reply) if record.model_load => Cause::ModelLoad,
            (_, Phase::Prefill | Phase::Reply) if was_cold(record, time) => Cause::ColdCache,
            (_, Phase::Decode | Phase::Reply) if was_only_long(record, time) => Cause::LongReply,
            _ => Cause::SlowBackend,
        };
        Some(Self { record, cause, phase, time })
    }

    pub fn blame(&self) -> Blame {
        let record = self.record;
        let name = match self.cause {
            Cause::TenantCap | Cause::Upload | Cause::LongReply => record.tenant.clone(),
            Cause::Queue | Cause::Overloaded => {
                let most = record.ahead.as_ref().filter(|it| it.of_tenant > it.requests / 2);
                most.and_then(|ahead| ahead.tenant.clone())
            }
            Cause::Retry => record.failover.as_ref().map(|failover| failover.backend.clone()),
            _ => record.backend.clone(),
        };
        (self.cause, name)
    }

    /// `has_ended` is false for a request that still runs, and is late already.
    pub fn sentence(&self, has_ended: bool) -> String {
        let Self { record, .. } = *self;
        let (after, code) =
            (spoken(record.e2e), record.error_code.as_deref().unwrap_or("an error"));
        let main = match (self.cause, &record.backend) {
            (Cause::Error, Some(backend)) => {
                let attempt = record.attempts;
                format!("It failed with {code} after {after}, in attempt {attempt}, on {backend}")
            }
            (Cause::Error, None) => {
                format!("It failed with {code} after {after}, before any attempt")
            }
            (Cause::Overloaded, _) => {
                format!("It was turned away after {after}, as the fleet was full")
            }
            _ => format!("{}, because {}", self.symptom(has_ended), self.reason()),
        };
        let has_failed = matches!(self.cause, Cause::Error | Cause::Overloaded);
        let is_notable = |(phase, time): &(Phase, Duration)| {
            (has_failed || *phase != self.phase) && *time >= self.time.mul_f64(NOTABLE_SHARE)
        };
        let waits = phases(record).into_iter().filter(is_notable);
        let waits: Vec<_> = waits.filter_map(|(phase, time)| self.wait(phase, time)).collect();
        let spilled = record.spilled_from.as_ref().zip(record.model.as_ref());
        let spilled = spilled.map(|(from, to)| format!(" It had spilled from {from} to {to}."));
        let spilled = spilled.unwrap_or_default();
        match waits.is_empty() {
            true => format!("{main}.{spilled}"),
            false => format!("{main}; also, {}.{spilled}", waits.join(", and ")),
        }
    }

    fn symptom(&self, has_ended: bool) -> String {
        let record = self.record;
        let against = |what: &str, (time, target)| {
            format!("{what} {} against a target of {}", spoken(time), spoken(target))
        };
        let whole = if has_ended { "It took" } else { "It has run for" };
        if let Some(late) = late_start(record) {
            let what = match (record.ttft, record.streamed) {
                (Some(_), _) => "Its first token took",
                (None, true) if has_ended => "Its client left with no token after",
                (None, true) => "It has had no token for",
                _ if !record.endpoint.generates() => whole,
                _ if record.dispatched_after.is_some() => "It was sent to a backend only after",
                _ => "It had no backend for",
            };
            against(what, late)
        } else if let Some(slow) = slow_pace(record) {
            against("Each token took", slow)
        } else if let Some(target) = record.slo.e2e.filter(|target| record.e2e > *target) {
            against(whole, (record.e2e, target))
        } else {
            format!("{whole} {}, more than its targets allow for its length", spoken(record.e2e))
        }
    }

    fn reason(&self) -> String {
        let (record, time) = (self.record, spoken(self.time));
        let backend = record.backend.as_deref().unwrap_or("its backend");
        let beside = match record.concurrency {
            Some(1) => ", with no other request on it".into(),
            Some(requests) => format!(", with {requests} requests on it"),
            None => String::new(),
        };
        let output = record.output_tokens.map(|count| count.tokens).filter(|tokens| *tokens > 0);
        let tokens = output.map_or("its reply".into(), |tokens| counted(tokens, "token"));
        match self.cause {
            Cause::Retry if self.phase == Phase::Decode => {
                format!("its stream broke on {}, and a retry resumed it", self.failed_backend())
            }
            Cause::Upload => format!("its body took {time} to arrive and be read"),
            Cause::ModelLoad => format!("{backend} had to load the model first"),
            Cause::ColdCache => {
                let (prompt, cached) = prompt_and_cached(record);
                let source = if record.cached_tokens.is_some() { "" } else { "an estimated " };
                format!(
                    "the cache was cold: {backend} had {source}{cached} of its {prompt} prompt \
                     tokens cached, and took {time}{beside}"
                )
            }
            Cause::LongReply => format!("the reply was long: {tokens} took {time} on {backend}"),
            _ => self.wait(self.phase, self.time).unwrap_or_else(|| {
                let what = if self.phase == Phase::Prefill { "the prompt" } else { &tokens };
                format!("{backend} was slow: it spent {time} on {what}{beside}")
            }),
        }
    }

    /// `None` for a phase that is no wait at the gateway.
    fn wait(&self, phase: Phase, time: Duration) -> Option<String> {
        let (record, time) = (self.record, spoken(time));
        match phase {
            Phase::TenantCap => Some(format!(
                "it waited {time} for tenant {}'s own cap (max_concurrency)",
                record.tenant.as_deref()?
            )),
            Phase::Queue => {
                let ahead = record.ahead.as_ref().map(behind).unwrap_or_default();
                Some(format!("it waited {time} in the queue for a backend{ahead}"))
            }
            Phase::Retry => Some(format!(
                "it lost {time} on {}, which failed, before a retry",
                self.failed_backend()
            )),
            _ => None,
        }
    }

    fn failed_backend(&self) -> &str {
        self.record.failover.as_ref().map_or("a backend", |failover| &failover.backend)
    }
}

/// The wait for its first token and the target, if it was over that. A reply that does not stream
/// shows no first token, but that cannot have come before the dispatch.
fn late_start(record: &Record) -> Option<(Duration, Duration)> {
    let is_unseen = record.endpoint.generates() && !record.streamed;
    let wait = if is_unseen { sent_after(record) } else { record.ttft.unwrap_or(record.e2e) };
    Some((wait, record.ttft_target()?)).filter(|(wait, target)| wait > target)
}

fn slow_pace(record: &Record) -> Option<(Duration, Duration)> {
    record.tpot.zip(record.slo.tpot).filter(|(tpot, target)| tpot > target)
}

fn prompt_and_cached(record: &Record) -> (u32, u32) {
    let predicted = record.prediction.map(|prediction| prediction.cached_tokens);
    let prompt = record.prompt_tokens.map_or(0, |count| count.tokens);
    (prompt, record.cached_tokens.or(predicted).unwrap_or(0))
}

/// Most of a long prompt was not cached, and either it should have been, or the backend took about
/// as long as such a prompt usually takes there.
fn was_cold(record: &Record, took: Duration) -> bool {
    let (prompt, cached) = prompt_and_cached(record);
    let is_cold = prompt.saturating_sub(cached) >= LEAST_COLD_TOKENS.max(prompt / 2);
    is_cold
        && record.prediction.is_some_and(|predicted| {
            let expected = predicted.ttft.saturating_sub(sent_after(record));
            predicted.cached_tokens > prompt / 2 || took <= expected.saturating_mul(SLOW_FACTOR)
        })
}

/// It kept to the pace that it is allowed, and missed only the target for the whole reply.
fn was_only_long(record: &Record, took: Duration) -> bool {
    let allowed = record.slo.tpot.zip(record.output_tokens);
    slow_pace(record).is_none()
        && record.slo.e2e.is_some_and(|target| record.e2e > target)
        && allowed.is_some_and(|(tpot, count)| took <= tpot.saturating_mul(count.tokens))
}

fn behind(Ahead { requests, tenant, of_tenant }: &Ahead) -> String {
    let whose = match tenant {
        Some(tenant) if of_tenant == requests => format!(" of tenant {tenant}"),
        Some(tenant) => format!(", {of_tenant} of them of tenant {tenant}"),
        None => String::new(),
    };
    format!(", behind {}{whose}", counted(*requests, "request"))
}

fn counted(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// To about three digits.
pub fn spoken(time: Duration) -> String {
    let trimmed = |value: f64, digits| (value * 10f64.powi(digits)).round() / 10f64.powi(digits);
    match time.as_secs_f64() {
        seconds @ ..0.01 => format!("{} ms", trimmed(seconds * 1e3, 2)),
        seconds @ ..1.0 => format!("{} ms", trimmed(seconds * 1e3, 0)),
        seconds @ ..10.0 => format!("{} s", trimmed(seconds, 2)),
        seconds @ ..120.0 => format!("{} s", trimmed(seconds, 1)),
        seconds => format!("{} minutes", trimmed(seconds / 60.0, 1)),
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use tailwise_core::{Endpoint, EngineKind, Failover, Prediction, Slo, TokenCount};

    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// A stream of 101 tokens, with the default targets of 2 s and 100 ms.
    fn stream(sent: u64, ttft: u64, e2e: u64) -> Record {
        let exact = |tokens| Some(TokenCount { tokens, estimated: false });
        Record {
            tenant: Some("chat".into()),
            backend: Some("a".into()),
            outcome: Outcome::Ok,
            streamed: true,
            attempts: 1,
            concurrency: Some(3),
            dispatched_after: Some(ms(sent)),
            ttft: Some(ms(ttft)),
            tpot: Some(ms(e2e - ttft) / 100),
            e2e: ms(e2e),
            prompt_tokens: exact(9000),
            cached_tokens: Some(8000),
            output_tokens: exact(101),
            prediction: Some(Prediction {
                prompt_tokens: 9000,
                cached_tokens: 0,
                ttft: ms(sent + 1500),
            }),
            ..Record::new("r".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, Slo::default())
        }
    }

    #[track_caller]
    fn assert_says(mut record: Record, cause: Cause, words: &str) {
        record.verdict = record.slo.judge(&record);
        let miss = Miss::of(&record).unwrap();
        assert_eq!(miss.cause, cause, "{}", miss.sentence(true));
        assert!(miss.sentence(true).contains(words), "{}", miss.sentence(true));
    }

    #[test]
    fn a_late_start_is_blamed_on_the_longest_phase_before_it_however_long_the_reply() {
        let waited = Record { queued: ms(3000), ..stream(3000, 3100, 12_000) };
        let capped = Record { tenant_queued: ms(2000), ..waited.clone() };
        assert_says(
            capped,
            Cause::TenantCap,
            "2 s for tenant chat's own cap (max_concurrency); also, it waited 1 s",
        );
        let ahead = Some(Ahead { requests: 12, tenant: Some("batch".into()), of_tenant: 9 });
        assert_says(
            Record { ahead, ..waited },
            Cause::Queue,
            "Its first token took 3.1 s against a target of 2 s, because it waited 3 s in the queue \
             for a backend, behind 12 requests, 9 of them of tenant batch.",
        );
        let failover =
            Some(Failover { backend: "b".into(), engine: EngineKind::Vllm, time: ms(2900) });
        assert_says(Record { failover, ..stream(3000, 3100, 4000) }, Cause::Retry, "2.9 s on b");
        assert_says(stream(3000, 3100, 4000), Cause::Upload, "body took 3 s");
        for loaded in [stream(3000, 3100, 4000), stream(0, 3100, 4000)] {
            assert_says(Record { model_load: true, ..loaded }, Cause::ModelLoad, "a had to load");
        }
    }

    #[test]
    fn a_cold_cache_is_blamed_only_if_it_explains_the_time() {
        let cold = |ttft| Record { cached_tokens: Some(0), ..stream(0, ttft, ttft + 1000) };
        assert_says(cold(2500), Cause::ColdCache, "0 of its 9000 prompt tokens cached");
        assert_says(cold(9000), Cause::SlowBackend, "9 s on the prompt, with 3 requests");
        assert_says(stream(0, 2500, 3000), Cause::SlowBackend, "a was slow");
        let mut evicted = cold(9000);
        evicted.prediction.as_mut().unwrap().cached_tokens = 8000;
        assert_says(evicted, Cause::ColdCache, "cache was cold");
    }

    #[test]
    fn a_reply_that_began_in_time_is_slow_long_or_resumed() {
        assert_says(stream(0, 100, 20_100), Cause::SlowBackend, "Each token took 200 ms");
        let resumed = Record { resumes: 1, dispatched_after: None, ..stream(0, 100, 20_100) };
        assert_says(resumed, Cause::Retry, "resumed");
        let slo = Slo { e2e: Some(ms(3000)), ..Slo::default() };
        assert_says(
            Record { slo, ..stream(0, 100, 5100) },
            Cause::LongReply,
            "101 tokens took 5 s",
        );
        let whole = Record { streamed: false, ttft: None, tpot: None, ..stream(0, 0, 20_000) };
        assert_says(whole, Cause::SlowBackend, "It took 20 s, more than its targets allow");
    }
}
