//! The call for a Messages or Responses request as a chat completion.

use std::time::SystemTime;

use tailwise_core::{Endpoint, Parameters};
use tailwise_protocol::{Encoder, ReplyOptions, Translation, Untranslatable};

use super::{Call, Parser};
use crate::snapshot::Backend;
use crate::tenants::Caller;

/// A body up to this size is translated in under a millisecond, and so on the I/O thread.
const INLINE_BYTES: usize = 64 << 10;
/// OpenAI's reasoning models refuse `max_tokens`, and other providers ignore or refuse this.
const NEWER_LIMIT: &str = "max_completion_tokens";
const HOSTS_OF_NEWER_LIMIT: [&str; 2] = ["api.openai.com", ".azure.com"];

pub(crate) struct AsChat {
    pub call: Call,
    pub encoder: Encoder,
    pub has_prefill: bool,
    pub shape: u64,
}

pub(crate) enum NotTranslated {
    Request(Untranslatable),
    /// The gateway has no memory for a second body.
    NoRoom,
}

impl Parser {
    /// `backend` is the one that it is for, if that is known.
    pub async fn translate(
        &self,
        caller: &Caller,
        call: &Call,
        backend: Option<&Backend>,
    ) -> Result<AsChat, NotTranslated> {
        let host = backend.map(|backend| &*backend.spec.url.host);
        if call.body.len() <= INLINE_BYTES {
            return call.as_chat(caller, host);
        }
        let (owner, call, host) = (caller.clone(), call.clone(), host.map(str::to_owned));
        let work = move || call.as_chat(&owner, host.as_deref());
        self.on_thread(caller, work).await.unwrap_or(Err(NotTranslated::NoRoom))
    }
}

impl Call {
    /// It keeps its prompt's count and hashes, by which it has been placed.
    pub(super) fn as_chat(
        &self,
        caller: &Caller,
        host: Option<&str>,
    ) -> Result<AsChat, NotTranslated> {
        // The engine's own date would show when a reply that hides a cache hit really began.
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
        let reply = ReplyOptions {
            nonce: fastrand::u128(..),
            model: self.model_in_reply().to_owned(),
            created_at: now.unwrap_or_default().as_secs(),
            max_bytes: caller.snapshot.config.limits.max_reply as usize,
        };
        let parameters = &self.route.parameters;
        let translated =
            self.rewrite.translated(&self.body, parameters, limit_name(parameters, host), reply);
        let Translation { body, rewrite, has_prefill, is_resumable, shape, encoder } =
            translated.map_err(NotTranslated::Request)?;
        let mut charge = self.charge.another();
        if !charge.grow_to(body.len()) {
            return Err(NotTranslated::NoRoom);
        }
        let call = Call {
            endpoint: Endpoint::Chat,
            body,
            rewrite,
            wants_usage: true,
            is_resumable: self.is_resumable && is_resumable,
            charge: charge.into(),
            ..self.clone()
        };
        Ok(AsChat { call, encoder, has_prefill, shape })
    }
}

/// An operator picks the newer name by giving it a default or a cap.
fn limit_name(parameters: &Parameters, host: Option<&str>) -> &'static str {
    let is_newer = parameters.default_of(&[NEWER_LIMIT]).is_some()
        || parameters.cap_of(&[NEWER_LIMIT]).is_some()
        || host.is_some_and(|host| HOSTS_OF_NEWER_LIMIT.iter().any(|end| host.ends_with(end)));
    if is_newer { NEWER_LIMIT } else { "max_tokens" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_openai_and_azure_get_the_newer_name_of_the_output_limit() {
        let name = |host| limit_name(Parameters::NONE, Some(host));
        assert_eq!(["api.openai.com", "team.openai.azure.com"].map(name), [NEWER_LIMIT; 2]);
        assert_eq!(["api.deepseek.com", "localhost"].map(name), ["max_tokens"; 2]);
    }
}
