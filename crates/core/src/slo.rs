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

    /// How long a request may wait and still meet its targets; a second if none says.
    pub fn patience(&self) -> Duration {
        self.ttft.or(self.e2e).unwrap_or(Duration::from_secs(1))
    }

    pub fn ttft_target(&self, prompt_tokens: u32) -> Option<Duration> {
        let allowance = self.ttft_per_1k_tokens.saturating_mul(prompt_tokens) / 1000;
        self.ttft.map(|ttft| ttft.saturating_add(allowance))
    }

    pub fn judge(&self, record: &Record) -> Verdict {
        let ttft_target = self.ttft_target(record.prompt_tokens.map_or(0, |count| count.tokens));
        let late = |seen: Option<Duration>, target: Option<Duration>| Some(seen? > target?);
        match record.outcome {
            Outcome::ClientError => Verdict::Excluded,
            Outcome::Rejected if record.status == Some(429) => Verdict::Excluded,
            Outcome::Error | Outcome::Rejected => Verdict::Missed,
            Outcome::Ok => [
                late(record.ttft, ttft_target),
                late(record.tpot, self.tpot),
                late(Some(record.e2e), self.e2e),
            ]
            .into_iter()
            .flatten()
            .reduce(|a, b| a || b)
            .map_or(Verdict::Unjudged, |late| if late { Verdict::Missed } else { Verdict::Met }),
            Outcome::Cancelled => {
                // A running request that does not stream may have had its first token unseen.
                let without_token = if record.streamed || record.dispatched_after.is_none() {
                    Some(record.ttft.unwrap_or(record.e2e))
                } else {
                    record.dispatched_after
                };
                let overdue = [late(without_token, ttft_target), late(Some(record.e2e), self.e2e)];
                if overdue.contains(&Some(true)) { Verdict::Missed } else { Verdict::Excluded }
            }
        }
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
            (Outcome::Ok, None, None, 9000, Verdict::Unjudged),
            (Outcome::Error, Some(10), None, 20, Verdict::Missed),
            (Outcome::Rejected, None, None, 1, Verdict::Missed),
            (Outcome::ClientError, None, None, 9000, Verdict::Excluded),
            (Outcome::Cancelled, None, None, 1999, Verdict::Excluded),
            (Outcome::Cancelled, None, None, 2001, Verdict::Missed),
            (Outcome::Cancelled, Some(10), None, 9000, Verdict::Excluded),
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

    #[test]
    fn an_end_to_end_target_judges_replies_that_do_not_stream() {
        let slo = Slo { e2e: Some(Duration::from_secs(5)), ..Slo::default() };
        assert_eq!(judged(slo, Outcome::Ok, None, None, 5000), Verdict::Met);
        assert_eq!(judged(slo, Outcome::Ok, None, None, 5001), Verdict::Missed);
    }
}
