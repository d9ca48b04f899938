//! Keeps Ollama from cutting a prompt in silence.
//!
//! An estimate can be wrong severalfold, so one that comes anywhere near the context is checked
//! with the engine first. The reply's usage is checked too, for versions that cannot be asked.

use std::sync::Arc;

use tailwise_engines::{
    Facts, Overflow, ProbeError, SAFE_UNKNOWN_CONTEXT, load_model, quirks, would_truncate,
};
use tailwise_prompt::Calibration;
use tailwise_protocol::RequestView;
use tailwise_scheduler::Context;

use crate::Gateway;
use crate::attempt::Attempt;
use crate::backend::{Backend, Prober};
use crate::setback::Setback;
use crate::survey::survey;

/// Text in a language that the vocabulary lacks, or random letters, takes up to this many times
/// the tokens that English of the same shape would.
const ESTIMATE_DOUBT: f64 = 3.0;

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

    pub async fn check_fit(&self) -> Result<(), Box<Setback>> {
        let Some(context) = self.cutting_context().filter(|it| self.most_tokens() > *it) else {
            return Ok(());
        };
        let call = self.call;
        // Asking about an embedding is as much work as making it, and for one the usage tells.
        if !call.endpoint.generates() && call.prompt.inputs == 1 {
            return Ok(());
        }
        let Ok(view) = RequestView::scan(call.endpoint, &call.body) else { return Ok(()) };
        let prober =
            Prober { upstream: &self.backend.upstream, timeout: self.limits.first_token_timeout };
        match would_truncate(&prober, &self.placement.model, &view, context).await {
            Ok(false) => Ok(()),
            Ok(true) => Err(self.truncated()),
            Err(error) => Err(self.fault(format!("could not size the prompt: {error}"))),
        }
    }

    /// The count of prompt tokens that shows a cut. An embedding is cut two short of the context.
    pub fn cut_count(&self) -> Option<u32> {
        let context = self.cutting_context().filter(|_| self.call.prompt.inputs == 1)?;
        Some(if self.call.endpoint.generates() { context } else { context.saturating_sub(2) })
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
