//! Keeps Ollama from cutting a prompt in silence.
//!
//! An estimate can be wrong severalfold, so one that comes anywhere near the context is checked
//! with the engine first. The reply's usage is checked too, for versions that cannot be asked.

use tailwise_engines::{SAFE_UNKNOWN_CONTEXT, quirks, would_truncate};
use tailwise_prompt::Calibration;
use tailwise_protocol::{RequestView, Usage};
use tailwise_scheduler::Context;

use super::{Attempt, AttemptError};

/// Text in a language that the vocabulary lacks, or random letters, takes up to this many times
/// the tokens that English of the same shape would.
const MAX_ESTIMATE_ERROR: f64 = 3.0;
/// Ollama keeps room for this many in an embedding, whether or not the model has them.
const SPECIAL_TOKENS: u32 = 2;

pub(super) struct TruncationCheck<'a> {
    attempt: &'a Attempt<'a>,
    /// Where the backend would cut the prompt.
    context: u32,
}

impl<'a> TruncationCheck<'a> {
    /// `None` if the backend cuts no prompt, or the client has said that it may.
    pub fn of(attempt: &'a Attempt<'a>) -> Option<Self> {
        let Attempt { backend, call, placement, .. } = attempt;
        let facts = backend.server.facts.read();
        let facts = facts.as_ref().filter(|facts| quirks(facts.engine).truncates)?;
        let is_remote = facts.model(&placement.model).is_some_and(|model| model.is_remote);
        match placement.context {
            _ if is_remote || call.allows_truncation || call.endpoint.is_opaque() => None,
            Context::Known(context) | Context::Presumed(context) => Some(Self { attempt, context }),
            Context::Unknown => None,
        }
    }

    /// Ollama tells a context only while the model is loaded, and a client of its own API may have
    /// loaded it with a longer one than `/v1` gets.
    pub fn must_verify_context(&self) -> bool {
        let Attempt { backend, placement, .. } = self.attempt;
        let usual = quirks(backend.engine()).default_context.unwrap_or(u32::MAX);
        let safe = match placement.context.known() {
            Some(context) if context <= usual => return false,
            Some(_) => usual,
            None => SAFE_UNKNOWN_CONTEXT,
        };
        self.most_tokens() > safe && !backend.server.is_context_verified(&placement.model)
    }

    pub async fn before_sending(&self) -> Result<(), Box<AttemptError>> {
        if self.attempt.call.endpoint.generates() && self.ask_engine().await? == Some(true) {
            return Err(self.attempt.errors().prompt_cut());
        }
        Ok(())
    }

    /// Asking about an embedding is as much work as making it, so that is done only after a usage
    /// that could be of a cut input.
    pub async fn after_reply(&self, usage: Usage) -> Result<(), Box<AttemptError>> {
        let (Some(read), call) = (usage.prompt, self.attempt.call) else { return Ok(()) };
        let was_cut = if call.endpoint.generates() {
            self.count_of_cut_prompt() == Some(read)
        } else {
            read.saturating_add(SPECIAL_TOKENS) >= self.context
                && Box::pin(self.ask_engine()).await?.unwrap_or(call.prompt.inputs == 1)
        };
        if was_cut { Err(self.attempt.errors().prompt_cut()) } else { Ok(()) }
    }

    /// The usage that Ollama reports for a prompt that it has cut.
    pub fn count_of_cut_prompt(&self) -> Option<u32> {
        (self.attempt.call.prompt.inputs == 1).then_some(self.context)
    }

    fn most_tokens(&self) -> u32 {
        let (prompt, count) = (&self.attempt.call.prompt, self.attempt.placement.count);
        let rough = f64::from(Calibration::rough_count(prompt)) * f64::from(prompt.longest_input);
        let error = if prompt.is_estimate() { MAX_ESTIMATE_ERROR } else { 1.0 };
        ((rough.max(count.tokens.into()) * error) as u32).saturating_add(count.margin)
    }

    /// Whether it would cut the prompt. `None` if this version cannot say.
    async fn ask_engine(&self) -> Result<Option<bool>, Box<AttemptError>> {
        let Attempt { call, placement, .. } = self.attempt;
        let may_overflow = self.most_tokens() > self.context;
        let view = may_overflow.then(|| RequestView::scan(call.endpoint, &call.body).ok());
        let Some(view) = view.flatten() else { return Ok(Some(false)) };
        let answer =
            would_truncate(&self.attempt.slow_prober(), &placement.model, &view, self.context)
                .await;
        answer.map_err(|error| {
            self.attempt.errors().fault(format!("could not size the prompt: {error}"))
        })
    }
}
