//! What was measured of a reply, and what of that goes into its record and to the scheduler.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{FinishReason, Gaps, Moment, Outcome, Quality, Record, TokenCount};
use tailwise_protocol::{Output, StreamObserver, Usage, WholeReply};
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
        output: Arc<Output>,
    },
    Stream {
        observer: Box<StreamObserver>,
        /// A client that was slow to read has stretched the stream's times.
        has_slow_client: bool,
    },
}

/// When a stream's first and last tokens came.
pub(super) type Span = (Moment, Moment);

impl Measurements {
    pub fn of_whole(whole: &WholeReply) -> Self {
        let WholeReply { usage, rough_output_tokens, longest_share, .. } = *whole;
        Self::Whole { usage, rough_output_tokens, longest_share, output: whole.output.clone() }
    }

    pub fn span(&self) -> Option<Span> {
        let Self::Stream { observer, .. } = self else { return None };
        Some((observer.first_token?, observer.last_token))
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
        match &self {
            Self::None => {}
            Self::Whole { output, .. } => judge(output, record.finish_reason, call, record),
            Self::Stream { observer, .. } => {
                judge(&observer.output, observer.finish_reason, call, record);
            }
        }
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
                let estimate = TokenCount { tokens: observer.least_tokens(), estimated: true };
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

/// Notes the signs of a wrong answer, if one backend wrote all of it.
fn judge(output: &Output, finish: Option<FinishReason>, call: &Call, record: &mut Record) {
    if record.outcome != Outcome::Ok || call.seam.is_some() || !call.endpoint.generates() {
        return;
    }
    let prompt = &call.prompt;
    let is_all_text = !prompt.has_media() && !prompt.has_unseen_parts && prompt.token_ids == 0;
    record.quality = Quality {
        prompt_bytes: (is_all_text && call.replies() == 1).then_some(prompt.bytes),
        ..call.expected.judge(output, finish, call.max_output())
    };
    if let Some(pair) = call.pair.get()
        && let Some(opening) = output.opening()
    {
        pair.note(record, opening);
    }
}

/// What the client had of a stream before it broke.
pub(super) struct Delivered {
    pub tokens: u32,
    prompt_tokens: Option<TokenCount>,
    ttft: Option<Duration>,
    tpot: Option<Duration>,
    gaps: Gaps,
    span: Option<Span>,
}

impl Delivered {
    /// From the record of a stream that has just broken. `span` is of its last backend's part.
    pub fn take(record: &mut Record, earlier: Option<Box<Self>>, span: Option<Span>) -> Box<Self> {
        let earlier = earlier.and_then(|earlier| earlier.span);
        let whole = earlier.zip(span).map(|((first, _), (_, last))| (first, last));
        Box::new(Self {
            tokens: record.output_tokens.map_or(0, |count| count.tokens),
            prompt_tokens: record.prompt_tokens,
            ttft: record.ttft,
            tpot: record.tpot,
            gaps: std::mem::take(&mut record.gaps),
            span: whole.or(earlier).or(span),
        })
    }

    /// Makes the record of the reply's last part, which had this `span`, that of the whole reply.
    pub fn add_to(&self, record: &mut Record, span: Option<Span>) {
        // The engine read the delivered text as prompt. Where that ends is the gateway's own count.
        let estimate = |tokens| TokenCount { tokens, estimated: true };
        let read =
            record.prompt_tokens.filter(|count| !count.estimated && record.output_tokens.is_some());
        let prompt = read.map(|count| estimate(count.tokens.saturating_sub(self.tokens)));
        record.prompt_tokens = prompt.or(self.prompt_tokens);
        record.cached_tokens =
            record.cached_tokens.zip(prompt).map(|(cached, prompt)| cached.min(prompt.tokens));
        let tokens =
            record.output_tokens.map_or(0, |count| count.tokens).saturating_add(self.tokens);
        record.output_tokens = Some(estimate(tokens));
        record.deadline_tokens =
            record.deadline_tokens.map(|more| more.saturating_add(self.tokens));
        (record.ttft, record.tpot) = (self.ttft, self.tpot);
        record.gaps.add(&self.gaps);
        if let Some(((first, before_break), (after_break, last))) = self.span.zip(span) {
            record.gaps.record(after_break.since(before_break));
            record.tpot = last.since(first).checked_div(tokens.saturating_sub(1));
        }
    }
}
