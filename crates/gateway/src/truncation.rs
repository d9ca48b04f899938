//! Keeps Ollama from cutting a prompt in silence.
//!
//! An estimate can be wrong severalfold, so one that comes anywhere near the context is checked
//! with the engine first. The reply's usage is checked too, for versions that cannot be asked.

use std::sync::Arc;

use tailwise_engines::{
    Facts, Overflow, ProbeError, SAFE_UNKNOWN_CONTEXT, load_model, quirks, would_truncate,
};
use tailwise_prompt::Calibration;
use tailwise_protocol::{RequestView, Usage};
use tailwise_scheduler::Context;

use crate::Gateway;
use crate::attempt::Attempt;
use crate::backend::{Backend, Prober};
use crate::setback::Setback;
use crate::survey::survey;

/// Text in a language that the vocabulary lacks, or random letters, takes up to this many times
/// the tokens that English of the same shape would.
const ESTIMATE_DOUBT: f64 = 3.0;

/// Ollama keeps room for these in an embedding, whether or not the model has them.
const SPECIAL_TOKENS: u32 = 2;

impl Attempt<'_> {
    /// The context at which this backend would cut the prompt, if it would and may not.
    fn cutting_context(&self) -> Option<u32> {
        let facts = self.backend.seen.facts.read();
        let facts = facts.as_ref().filter(|facts| quirks(facts.engine).truncates)?;
        let is_remote = facts.model(&self.placement.model).is_some_and(|model| model.is_remote);
        match self.placement.context {
            _ if is_remote || self.call.allows_truncation || self.call.endpoint.is_opaque() => None,
            Context::Known(tokens) | Context::Presumed(tokens) => Some(tokens),
            Context::Unknown => None,
        }
    }

    fn most_tokens(&self) -> u32 {
        let (prompt, count) = (&self.call.prompt, self.placement.count);
        let rough = f64::from(Calibration::rough_count(prompt)) * f64::from(prompt.longest_input);
        let doubt = if prompt.is_estimate() { ESTIMATE_DOUBT } else { 1.0 };
        ((rough.max(count.tokens.into()) * doubt) as u32).saturating_add(count.margin)
    }

    /// Ollama tells a context only while the model is loaded, and a client of its own API may have
    /// loaded it with a longer one than `/v1` gets.
    pub fn must_verify_context(&self) -> bool {
        let usual = quirks(self.backend.engine()).default_context.unwrap_or(u32::MAX);
        let safe = match self.placement.context.known() {
            Some(context) if context <= usual => return false,
            Some(_) => usual,
            None => SAFE_UNKNOWN_CONTEXT,
        };
        self.cutting_context().is_some()
            && self.most_tokens() > safe
            && !self.backend.seen.is_verified(&self.placement.model)
    }

    /// Before a request that generates is sent.
    pub async fn check_fit(&self) -> Result<(), Box<Setback>> {
        match self.call.endpoint.generates() && self.ask().await? == Some(true) {
            true => Err(self.truncated()),
            false => Ok(()),
        }
    }

    /// Asking about an embedding is as much work as making it, so that waits for a usage that
    /// could be of a cut input.
    pub async fn check_reply(&self, usage: Usage) -> Result<(), Box<Setback>> {
        let Some((context, read)) = self.cutting_context().zip(usage.prompt) else { return Ok(()) };
        let was_cut = match self.call.endpoint.generates() {
            true => self.cut_count() == Some(read),
            false if read.saturating_add(SPECIAL_TOKENS) < context => false,
            false => Box::pin(self.ask()).await?.unwrap_or(self.call.prompt.inputs == 1),
        };
        if was_cut { Err(self.truncated()) } else { Ok(()) }
    }

    /// The count of prompt tokens that shows a cut.
    pub fn cut_count(&self) -> Option<u32> {
        self.cutting_context().filter(|_| self.call.prompt.inputs == 1)
    }

    async fn ask(&self) -> Result<Option<bool>, Box<Setback>> {
        let context = self.cutting_context().filter(|it| self.most_tokens() > *it);
        let view =
            context.and_then(|_| RequestView::scan(self.call.endpoint, &self.call.body).ok());
        let Some((context, view)) = context.zip(view) else { return Ok(Some(false)) };
        let prober =
            Prober { upstream: &self.backend.upstream, timeout: self.limits.first_token_timeout };
        let answer = would_truncate(&prober, &self.placement.model, &view, context).await;
        answer.map_err(|error| self.fault(format!("could not size the prompt: {error}")))
    }

    pub fn truncated(&self) -> Box<Setback> {
        self.overflowed(Overflow::default())
    }
}

/// Has the model loaded as a request would load it, and reads its context then.
pub(crate) async fn verify_context(
    gateway: &Arc<Gateway>,
    attempt: &Attempt<'_>,
) -> Result<(), ProbeError> {
    let (backend, model) = (attempt.backend, &*attempt.placement.model);
    let patient =
        Prober { upstream: &backend.upstream, timeout: attempt.limits.first_token_timeout };
    load_model(&patient, model, !attempt.call.endpoint.generates()).await?;
    backend.seen.verified_contexts.lock().remove(model);
    survey(gateway, backend, false).await?;
    let context = backend.seen.context_of(model);
    backend.seen.verified_contexts.lock().insert(model.to_owned(), context);
    Ok(())
}

/// A context that differs from the verified one is another client's, or new. Either way it counts
/// as unknown until it has been verified again.
pub(crate) fn doubt_changed_contexts(backend: &Backend, facts: &mut Facts) {
    let mut verified = backend.seen.verified_contexts.lock();
    verified.retain(|name, _| facts.model(name).is_some());
    for (name, context) in verified.iter().filter(|(_, context)| context.is_some()) {
        let id = facts.model(name).filter(|it| it.context != *context).map(|it| it.id.clone());
        let changed = facts.models.iter_mut().filter(|model| Some(&model.id) == id.as_ref());
        changed.for_each(|model| model.context = None);
    }
}
