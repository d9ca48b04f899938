use std::time::Duration;

use crate::{Outcome, Record, Verdict};

/// Latency targets. `None` means that a target is off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slo {
    pub ttft: Option<Duration>,
    /// Added to `ttft` for each 1,000 prompt tokens.
    pub ttft_per_1k_tokens: Duration,
    pub tpot: Option<Duration>,
    pub e2e: Option<Duration>,
    /// The share of requests, in percent, that must meet the targets.
    pub percentile: f64,
}

impl Default for Slo {
    fn default() -> Self {
        Self {
            ttft: Some(Duration::from_secs(2)),
            ttft_per_1k_tokens: Duration::ZERO,
            tpot: Some(Duration::from_millis(100)),
            e2e: None,
            percentile: 99.0,
        }
    }
}

impl Slo {
    pub fn has_target(&self) -> bool {
        self.ttft.or(self.tpot).or(self.e2e).is_some()
    }

    /// How long a request may wait and still meet its targets. One second if no target sets it.
    pub fn allowed_wait(&self) -> Duration {
        self.ttft.or(self.e2e).unwrap_or(Duration::from_secs(1))
    }

    pub fn ttft_target(&self, prompt_tokens: u32) -> Option<Duration> {
        let allowance = self.ttft_per_1k_tokens.saturating_mul(prompt_tokens) / 1000;
        self.ttft.map(|ttft| ttft.saturating_add(allowance))
    }

    /// How long a reply of this length may take in all: the time to its first token, and the time
    /// for each further one. `None` if a target that it needs is off.
    pub fn deadline(&self, prompt_tokens: u32, output_tokens: u32) -> Option<Duration> {
        let decoding = match output_tokens {
            0 | 1 => Duration::ZERO,
            tokens => self.tpot?.saturating_mul(tokens - 1),
        };
        Some(self.ttft_target(prompt_tokens)?.saturating_add(decoding))
    }

    pub fn judge(&self, record: &Record) -> Verdict {
        match record.outcome {
            Outcome::ClientError => Verdict::Excluded,
            Outcome::Rejected if record.status == Some(429) => Verdict::Excluded,
            Outcome::Cancelled if self.applies_to(record) && self.is_late(record) => {
                Verdict::Missed
            }
            Outcome::Cancelled if self.may_be_late(record) => Verdict::Unjudged,
            Outcome::Cancelled => Verdict::Excluded,
            _ if !self.applies_to(record) => Verdict::Unjudged,
            Outcome::Ok if !self.is_late(record) => Verdict::Met,
            Outcome::Ok | Outcome::Error | Outcome::Rejected => Verdict::Missed,
        }
    }

    /// Depends only on the kind of request, not on its outcome. If failures were judged where
    /// successes cannot be, attainment would be zero.
    fn applies_to(&self, record: &Record) -> bool {
        self.e2e.is_some()
            || match (record.endpoint.generates(), record.streamed) {
                (true, true) => self.has_target(),
                (true, false) => self.ttft.is_some() && self.tpot.is_some(),
                (false, _) => self.ttft.is_some(),
            }
    }

    /// A reply that does not stream shows nothing until it is whole. Once a short one would have
    /// been due, a hung backend cannot be told from one that is writing a long reply.
    fn may_be_late(&self, record: &Record) -> bool {
        let has_deadline = record.endpoint.generates() && !record.streamed && self.tpot.is_some();
        let prompt_tokens = record.prompt_tokens.map_or(0, |count| count.tokens);
        has_deadline && self.ttft_target(prompt_tokens).is_some_and(|target| record.e2e > target)
    }

    /// Whether it had missed a target by the time that it ended, or that its client left.
    fn is_late(&self, record: &Record) -> bool {
        let over = |time: Option<Duration>, target: Option<Duration>| {
            time.zip(target).is_some_and(|(time, target)| time > target)
        };
        let prompt_tokens = record.prompt_tokens.map_or(0, |count| count.tokens);
        let (first_token, output_tokens) = match (record.streamed, record.outcome) {
            _ if !record.endpoint.generates() => (record.e2e, None),
            (true, _) => (record.ttft.unwrap_or(record.e2e), record.deadline_tokens),
            // Without streaming, the first token is not seen, but it cannot come before dispatch.
            (false, outcome) => {
                let written = record.output_tokens.filter(|_| outcome == Outcome::Ok);
                let tokens = record.deadline_tokens.or(written.map(|count| count.tokens));
                (record.dispatched_after.unwrap_or(record.e2e), tokens)
            }
        };
        let deadline = output_tokens.and_then(|tokens| self.deadline(prompt_tokens, tokens));
        over(Some(first_token), self.ttft_target(prompt_tokens))
            || over(record.tpot, self.tpot)
            || over(Some(record.e2e), self.e2e)
            || over(Some(record.e2e), deadline)
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::{Endpoint, TokenCount};

    fn judged(
        slo: Slo,
        outcome: Outcome,
        ttft: Option<u64>,
        tpot: Option<u64>,
        e2e: u64,
    ) -> Verdict {
        let ms = Duration::from_millis;
        slo.judge(&Record {
            outcome,
            streamed: true,
            ttft: ttft.map(ms),
            tpot: tpot.map(ms),
            e2e: ms(e2e),
            prompt_tokens: Some(TokenCount { tokens: 4000, estimated: false }),
            ..Record::new("r".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, slo)
        })
    }

    #[test]
    fn verdicts_follow_the_outcome_and_what_was_observed() {
        for (outcome, ttft, tpot, e2e, verdict) in [
            (Outcome::Ok, Some(2000), Some(100), 9000, Verdict::Met),
            (Outcome::Ok, Some(2001), Some(10), 9000, Verdict::Missed),
            (Outcome::Ok, Some(10), Some(101), 9000, Verdict::Missed),
            (Outcome::Ok, None, None, 9000, Verdict::Missed),
            (Outcome::Error, Some(10), None, 20, Verdict::Missed),
            (Outcome::Rejected, None, None, 1, Verdict::Missed),
            (Outcome::ClientError, None, None, 9000, Verdict::Excluded),
            (Outcome::Cancelled, None, None, 1999, Verdict::Excluded),
            (Outcome::Cancelled, None, None, 2001, Verdict::Missed),
            (Outcome::Cancelled, Some(10), None, 9000, Verdict::Excluded),
            (Outcome::Cancelled, Some(10), Some(100), 9000, Verdict::Excluded),
            (Outcome::Cancelled, Some(10), Some(500), 9000, Verdict::Missed),
        ] {
            let got = judged(Slo::default(), outcome, ttft, tpot, e2e);
            assert_eq!(got, verdict, "{outcome} {ttft:?} {tpot:?} {e2e}");
        }
    }

    #[test]
    fn long_prompts_get_their_allowance() {
        let slo = Slo { ttft_per_1k_tokens: Duration::from_millis(250), ..Slo::default() };
        assert_eq!(judged(slo, Outcome::Ok, Some(3000), None, 4000), Verdict::Met);
        assert_eq!(judged(slo, Outcome::Ok, Some(3001), None, 4000), Verdict::Missed);
    }

    /// A request for 11 tokens that does not stream, and was sent on after `waited` ms.
    fn whole(slo: Slo, outcome: Outcome, waited: u64, e2e: u64) -> Verdict {
        slo.judge(&Record {
            outcome,
            dispatched_after: Some(Duration::from_millis(waited)),
            e2e: Duration::from_millis(e2e),
            deadline_tokens: Some(11),
            ..Record::new("r".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, slo)
        })
    }

    #[test]
    fn a_whole_reply_has_the_time_that_its_stream_would_have_had() {
        for (outcome, waited, e2e, verdict) in [
            (Outcome::Ok, 0, 3000, Verdict::Met),
            (Outcome::Ok, 0, 3001, Verdict::Missed),
            (Outcome::Ok, 2001, 2100, Verdict::Missed),
            (Outcome::Cancelled, 0, 2000, Verdict::Excluded),
            (Outcome::Cancelled, 0, 2001, Verdict::Unjudged),
            (Outcome::Cancelled, 0, 3000, Verdict::Unjudged),
            (Outcome::Cancelled, 0, 3001, Verdict::Missed),
        ] {
            assert_eq!(whole(Slo::default(), outcome, waited, e2e), verdict, "{outcome} {e2e}");
        }
        let slo = Slo { e2e: Some(Duration::from_secs(5)), tpot: None, ..Slo::default() };
        assert_eq!(whole(slo, Outcome::Ok, 0, 5000), Verdict::Met);
        assert_eq!(whole(slo, Outcome::Ok, 0, 5001), Verdict::Missed);
        assert_eq!(whole(slo, Outcome::Cancelled, 0, 5000), Verdict::Excluded);
    }

    #[test]
    fn failures_are_judged_only_where_successes_are() {
        for set in 0..8 {
            let target = |bit: u8| (set >> bit & 1 == 1).then_some(Duration::from_secs(1));
            let slo = Slo { ttft: target(0), tpot: target(1), e2e: target(2), ..Slo::default() };
            for endpoint in [Endpoint::Chat, Endpoint::Embeddings] {
                for streamed in [false, true] {
                    let blank = Record::new("r".into(), SystemTime::UNIX_EPOCH, endpoint, slo);
                    let pair = [Outcome::Ok, Outcome::Error]
                        .map(|outcome| slo.judge(&Record { outcome, streamed, ..blank.clone() }));
                    let is_judged = pair == [Verdict::Met, Verdict::Missed];
                    assert!(is_judged || pair == [Verdict::Unjudged; 2], "{slo:?} {pair:?}");
                    assert!(slo.has_target() || !is_judged);
                }
            }
        }
    }
}
