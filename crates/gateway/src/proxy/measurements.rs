//! What was measured of a reply, and what of that goes into its record and to the scheduler.

use tailwise_core::{Moment, Outcome, Record, TokenCount};
use tailwise_protocol::{StreamObserver, Usage, WholeReply};
use tailwise_scheduler::Served;

use crate::request::Call;

#[derive(Default)]
pub(super) enum Measurements {
    /// No reply came, or none that the gateway understands.
    #[default]
    None,
    Whole {
        usage: Usage,
        /// Too rough to record, but without it the whole reply would be learnt as prefill.
        rough_output_tokens: Option<u32>,
        longest_share: Option<f64>,
    },
    Stream {
        observer: Box<StreamObserver>,
        /// A client that was slow to read has stretched the stream's times.
        has_slow_client: bool,
    },
}

impl Measurements {
    pub fn of_whole(whole: &WholeReply) -> Self {
        let WholeReply { usage, rough_output_tokens, longest_share, .. } = *whole;
        Self::Whole { usage, rough_output_tokens, longest_share }
    }

    /// Returns what the scheduler may learn from. The record must have its outcome.
    pub fn write_to(self, record: &mut Record, call: &Call, arrived: Moment) -> Served {
        let reported = match &self {
            Self::None => Usage::default(),
            Self::Whole { usage, .. } => *usage,
            Self::Stream { observer, .. } => observer.usage,
        };
        let usage = call.plausible(reported, record.engine_state.context);
        let exact = |tokens| TokenCount { tokens, estimated: false };
        record.prompt_tokens = usage.prompt.map(exact).or(record.prompt_tokens);
        record.cached_tokens = usage.cached;
        record.output_tokens = usage.output.map(exact);
        let mut served = Served {
            prompt_tokens: usage.prompt,
            cached_tokens: usage.cached,
            output_tokens: usage.output,
            decode_time: None,
        };
        match self {
            Self::None if record.outcome == Outcome::Cancelled && !call.stream => {
                // No reply is longer than its output limit, or than the context.
                let context = record.engine_state.context.filter(|_| call.endpoint.generates());
                record.deadline_tokens = call.max_output().into_iter().chain(context).min();
            }
            Self::None => {}
            Self::Whole { rough_output_tokens, longest_share, .. } => {
                served.output_tokens = usage.output.or(rough_output_tokens);
                // Choices are decoded side by side, so the reply is due when the longest is.
                let longest = served.output_tokens.map(|all| match longest_share {
                    Some(share) => ((f64::from(all) * share).round() as u32)
                        .min(call.max_output().unwrap_or(all)),
                    None => all / call.replies(),
                });
                record.deadline_tokens =
                    longest.filter(|_| call.endpoint.generates() && longest != usage.output);
            }
            Self::Stream { observer, has_slow_client } => {
                let estimate = TokenCount { tokens: observer.token_chunks(), estimated: true };
                let tokens = record.output_tokens.get_or_insert(estimate).tokens;
                // A client that stopped reading and then left has not been let down by the backend.
                let is_judged = !has_slow_client || record.outcome == Outcome::Ok;
                // Choices that each came in one chunk give no time for a token.
                let has_steps = observer.tokens_of_longest_choice(observer.token_chunks()) > 1;
                let decode_time = observer.decode_time().filter(|_| is_judged && has_steps);
                let longest = observer.tokens_of_longest_choice(tokens);
                record.tpot =
                    decode_time.and_then(|time| time.checked_div(longest.saturating_sub(1)));
                // It was waiting for one more token, so a stream that had stalled is late too.
                record.deadline_tokens = (record.outcome == Outcome::Cancelled && is_judged)
                    .then(|| longest.saturating_add(1));
                record.ttft = observer.first_token.map(|at| at.since(arrived));
                (record.finish_reason, record.gaps) = (observer.finish_reason, observer.gaps);
                served.output_tokens = Some(tokens);
                // The scheduler divides this time by the tokens of all choices.
                served.decode_time =
                    decode_time.filter(|_| call.replies() == 1 && !has_slow_client);
            }
        }
        served
    }
}
