//! A request that has been understood, and names a served model.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::HeaderMap;
use tailwise_core::{Endpoint, EngineKind, Record};
use tailwise_prompt::Prompt;
use tailwise_protocol::{Expected, Rewrite, Seam, Usage};
use tailwise_scheduler::BackendId;

use super::buffers::Charge;
use super::headers;
use crate::fleet::Route;
use crate::observe::Pair;
use crate::snapshot::Backend;
use crate::tenants::Caller;

/// What a template, or a provider's own tools, may add to a prompt.
const MAX_TEMPLATE_TOKENS: u32 = 32_768;
/// The longest context that is sold.
const MAX_PROMPT_TOKENS: u32 = 2 << 20;
/// Some engines leave reasoning out of the output limit, or ignore the limit, so a count of this
/// many is believed whatever was asked for.
const ALWAYS_PLAUSIBLE_OUTPUT_TOKENS: u32 = 32_768;
/// No model writes more in one reply.
const MAX_OUTPUT_TOKENS: u32 = 262_144;
/// A context that the operator set may be less than the engine's, so counts of up to this many
/// times the context are believed.
const CONTEXT_SLACK: u32 = 2;

#[derive(Clone)]
pub(crate) struct Call {
    pub route: Arc<Route>,
    pub endpoint: Endpoint,
    /// The name as the client wrote it.
    pub model: String,
    /// It has been moved to another model than the one that it names.
    pub fell_back: bool,
    pub body: Bytes,
    pub rewrite: Rewrite,
    /// Those of the client's that a backend may get.
    pub headers: HeaderMap,
    pub prompt: Arc<Prompt>,
    pub stream: bool,
    pub wants_usage: bool,
    /// Whether an event of a type that it does not know may come before its reply.
    pub takes_unknown_events: bool,
    pub allows_truncation: bool,
    pub choices: u32,
    /// A hash of the name that the client gave its conversation, and of its tenant.
    pub session: Option<u64>,
    pub(super) user: Option<Arc<str>>,
    /// Its `previous_response_id`.
    pub continues: Option<String>,
    /// It asks for its response to be stored, as a Responses request does by default.
    pub wants_storing: bool,
    /// The backends that it is confined to.
    pub only: Option<Arc<[BackendId]>>,
    /// If its stream breaks, another backend may be able to finish it.
    pub is_resumable: bool,
    /// Set if it asks for the rest of such a stream.
    pub seam: Option<Box<Seam>>,
    pub expected: Expected,
    /// Set once a shadow has been sent a copy.
    pub pair: OnceLock<Arc<Pair>>,
    /// The output limit as the client sent it.
    pub(super) asked_output: Option<u32>,
    pub(super) body_bytes: usize,
    /// The body's part of `limits.max_buffered`.
    pub charge: Arc<Charge>,
}

impl Call {
    /// A hash of the prompt, which assigns an arm to a request that is part of no conversation.
    pub fn fingerprint(&self) -> u64 {
        self.prompt.replay_hashes.last().copied().unwrap_or(0)
    }

    /// The output limit, once its model's default and cap have been applied, less what the client
    /// has already had.
    pub fn max_output(&self) -> Option<u32> {
        let limit = self.route.parameters.output_limit(self.asked_output);
        let delivered = self.seam.as_ref().map_or(0, |seam| seam.tokens);
        Some(limit.filter(|_| self.endpoint.generates())?.saturating_sub(delivered))
    }

    /// It asks for the rest of a reply that has no token left of its output limit.
    pub fn is_at_limit(&self) -> bool {
        self.seam.is_some() && self.max_output() == Some(0)
    }

    /// A stream with more events than this will not end.
    pub fn max_events(&self) -> u32 {
        /// Some engines send more than one event for a token.
        const EVENTS_PER_TOKEN: u32 = 2;
        let tokens = self.max_output().unwrap_or(MAX_OUTPUT_TOKENS);
        let tokens = tokens.max(ALWAYS_PLAUSIBLE_OUTPUT_TOKENS).saturating_mul(self.replies());
        tokens.saturating_mul(EVENTS_PER_TOKEN)
    }

    /// How many replies the engine writes side by side.
    pub fn replies(&self) -> u32 {
        self.choices.saturating_mul(self.prompt.inputs).max(1)
    }

    pub fn model_in_reply(&self) -> &str {
        if self.fell_back { &self.route.name } else { &self.model }
    }

    /// A provider gets only the clients' headers that its API needs, or that the config names.
    pub fn headers_for(&self, backend: &Backend) -> Cow<'_, HeaderMap> {
        match backend.engine() {
            EngineKind::Hosted => {
                Cow::Owned(headers::for_provider(&self.headers, &backend.spec.forward_headers))
            }
            _ => Cow::Borrowed(&self.headers),
        }
    }

    /// Leaves out the counts that no engine could rightly report for this request, so that one
    /// absurd figure spoils no total and no estimate.
    pub fn plausible(&self, usage: Usage, context: Option<u32>) -> Usage {
        let inputs = self.prompt.inputs;
        let is_all_text =
            !(self.prompt.has_media() || self.continues.is_some() || self.endpoint.is_opaque());
        // A token of text is at least a byte.
        let of_text =
            (self.body_bytes as u32).saturating_add(MAX_TEMPLATE_TOKENS.saturating_mul(inputs));
        let prompt = if is_all_text { of_text } else { MAX_PROMPT_TOKENS };
        let output = self.max_output().unwrap_or(u32::MAX);
        let output = output.clamp(ALWAYS_PLAUSIBLE_OUTPUT_TOKENS, MAX_OUTPUT_TOKENS);
        let context = context.filter(|_| !self.endpoint.is_opaque());
        let room = context.map_or(u32::MAX, |tokens| tokens.saturating_mul(CONTEXT_SLACK));
        let (prompt, output) = (prompt.min(room.saturating_mul(inputs)), output.min(room));
        usage.within(prompt.saturating_mul(self.choices), output.saturating_mul(self.replies()))
    }

    /// Notes what is asked. `continued` is the conversation of the response that it goes on from.
    pub fn describe(&self, caller: &Caller, continued: Option<u64>, record: &mut Record) {
        record.model = Some(self.route.name.clone());
        record.slo = caller.slo(self.route.routing.slo, self.endpoint);
        record.streamed = self.stream;
        record.user.clone_from(&self.user);
        let by_prompt = self.prompt.opening.map(|hash| hash ^ caller.id().0);
        record.conversation = self.session.or(continued).or(by_prompt);
        if self.endpoint != Endpoint::CountTokens {
            record.prefix_hashes.clone_from(&self.prompt.replay_hashes);
        }
    }

    /// For when it will not be sent again. A stream may run for minutes after that.
    pub fn release_body(&mut self) {
        (self.body, self.headers) = (Bytes::new(), HeaderMap::new());
        (self.charge, self.is_resumable) = (self.charge.another().into(), false);
    }
}
