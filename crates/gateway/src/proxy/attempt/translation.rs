//! Sends a Messages or Responses request as it is where the backend takes that, and else as a chat.
//!
//! The chat is an ordinary attempt with another call, so it gets all that a chat does on that
//! engine. Both tries are on one lease, and a refusal that the chat makes good counts against nobody.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::{Response, StatusCode};
use tailwise_config::Translate;
use tailwise_core::Endpoint;
use tailwise_engines::quirks;
use tailwise_protocol::{Encoder, EngineError, ErrorCode, is_translatable};
use tailwise_scheduler::{Alternatives, Failure, Health, Lack};

use super::error::Tried;
use super::{Attempt, AttemptError};
use crate::proxy::answer::{Answer, Source};
use crate::proxy::stall::StallCheck;
use crate::proxy::stored_response;
use crate::proxy::translations::Subject;
use crate::request::{AsChat, NotTranslated};
use crate::snapshot::Backend;

/// How a backend turned a request down on its own route.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Refused {
    Route,
    Request,
}

/// Whether it can finish another's stream, for a client of this API.
pub(in crate::proxy) fn can_continue(backend: &Backend, endpoint: Endpoint) -> bool {
    let takes_prefill = quirks(backend.engine()).takes_prefill;
    match is_translatable(endpoint) {
        true => {
            takes_prefill.contains(&Endpoint::Chat) && backend.spec.translate != Translate::Never
        }
        false => takes_prefill.contains(&endpoint),
    }
}

impl Attempt<'_> {
    pub(super) async fn exchange_in_either_api(&self) -> Tried {
        self.is_translated.store(false, Ordering::Relaxed);
        let is_chat_only = quirks(self.backend.engine()).is_chat_only;
        match (self.backend.spec.translate, is_chat_only) {
            (Translate::Never, false) => self.exchange().await,
            (Translate::Never, true) => {
                let failure = Failure::Lacks(Lack::Endpoint(self.call.endpoint));
                let cause = "lacks this route, and has translate = \"never\"".into();
                Err(self.errors().own(failure, ErrorCode::NotFound, cause, ""))
            }
            (Translate::Always, _) | (Translate::Auto, true) => {
                let chat = self.translate().await?;
                self.leave_to_one_that_stores()?;
                self.exchange_as_chat(chat).await
            }
            (Translate::Auto, false) => self.exchange_as_learnt().await,
        }
    }

    async fn exchange_as_learnt(&self) -> Tried {
        let StallCheck { proxy, record, .. } = self.stall_check;
        let lesson = proxy.translations.get(&Subject::of(self.backend, self.call, record));
        // A like request may have been refused for one of its values. That is too little reason to
        // leave this one's response unstored.
        if let Some(lesson) = lesson.filter(|it| it.lacks_route || !self.call.wants_storing)
            && let Ok(chat) = self.translate().await
            && (lesson.lacks_route || lesson.shapes.contains(&chat.shape))
        {
            self.leave_to_one_that_stores()?;
            return self.exchange_as_chat(chat).await;
        }
        let native = self.exchange().await;
        let Some(refused) = refusal_in(&native) else { return native };
        let chat = match self.translate().await {
            Ok(chat) => chat,
            Err(error) if lacks_route(&native) => return Err(error),
            Err(_) => return native,
        };
        if refused == Refused::Route {
            self.leave_to_one_that_stores().inspect_err(|_| self.learn(None))?;
        }
        let shape = (refused == Refused::Request).then_some(chat.shape);
        let translated = self.exchange_as_chat(chat).await;
        match &translated {
            Ok(Answer::Whole(_) | Answer::Streamed(_)) => self.learn(shape),
            _ if refused == Refused::Route => {}
            // The chat may have an error that another backend, or a shorter prompt, would mend.
            Err(error) if !matches!(error.failure, Failure::Erred | Failure::Declined) => {}
            // The request is wrong in both forms, and the client is told so in its own terms.
            _ => {
                self.is_translated.store(false, Ordering::Relaxed);
                return native;
            }
        }
        translated
    }

    /// `shape` is `None` if the whole route is missing.
    fn learn(&self, shape: Option<u64>) {
        let StallCheck { proxy, record, .. } = self.stall_check;
        if proxy.translations.learn(Subject::of(self.backend, self.call, record), shape) {
            let (backend, route) = (&*self.backend.name, self.call.endpoint.path());
            let cause = if shape.is_some() { "refused a request" } else { "is missing" };
            let tenant = record.tenant.as_deref();
            tracing::info!(backend, route, tenant, cause, "translating to chat completions");
        }
    }

    /// Declines a request whose response is to be stored, if another backend of its pool may do
    /// that. It comes here when the router was not told that this one lacks the route.
    fn leave_to_one_that_stores(&self) -> Result<(), Box<AttemptError>> {
        let StallCheck { proxy, lease, record, .. } = self.stall_check;
        if !self.call.wants_storing {
            return Ok(());
        }
        let (excluded, failure) =
            (&stored_response::cannot_store(proxy, self.call, record), Failure::Declined);
        let others = Alternatives { pools: &[], excluded, failure, needs_free_slot: false };
        if !lease.has_alternative(others) {
            return Ok(());
        }
        let cause = "would not store the response, and another backend may".into();
        Err(self.errors().own(failure, ErrorCode::NoBackend, cause, ""))
    }

    /// Whether a backend that might take the request as it is cannot be asked for now.
    fn is_native_backend_out(&self) -> bool {
        let StallCheck { proxy, record, .. } = self.stall_check;
        let snapshot = proxy.fleet.snapshot();
        let mut others = snapshot.backends().filter(|other| {
            other.id != self.backend.id
                && self.call.only.as_ref().is_none_or(|only| only.contains(&other.id))
                && self.call.route.is_served_by(other)
                && !proxy.translations.lacks_route(other, self.call, record)
        });
        others.any(|other| {
            let status = proxy.fleet.router.status().backend(other.id);
            status.draining || status.health == Health::Down
        })
    }

    /// Another backend may take what this one cannot, so its errors are retried.
    async fn translate(&self) -> Result<AsChat, Box<AttemptError>> {
        let parser = &self.stall_check.proxy.parser;
        let declined = |code, cause: &str, detail: &str| {
            Err(self.errors().own(Failure::Declined, code, cause.into(), detail))
        };
        let untranslatable = |detail: &str| {
            let cause = "takes this request only as a chat completion, and it cannot be translated";
            if !self.is_native_backend_out() {
                return declined(ErrorCode::InvalidRequest, cause, detail);
            }
            let detail = format!("{detail}; another backend may take it, and is not up");
            declined(ErrorCode::NoBackend, cause, &detail)
        };
        match parser.translate(self.caller, self.call, Some(self.backend)).await {
            Ok(chat) if chat.has_prefill && !can_continue(self.backend, Endpoint::Chat) => {
                untranslatable("messages ends in a prefill, which its engine would not continue")
            }
            Ok(chat) => Ok(chat),
            Err(NotTranslated::Request(field)) => untranslatable(&field.to_string()),
            Err(NotTranslated::NoRoom) => {
                let cause = "needs a translation that there is no room for (limits.max_buffered)";
                declined(ErrorCode::Overloaded, cause, "")
            }
        }
    }

    async fn exchange_as_chat(&self, chat: AsChat) -> Tried {
        self.is_translated.store(true, Ordering::Relaxed);
        let attempt = Attempt { call: &chat.call, ..*self };
        // Boxed, so that a request which passes through has no room set aside for it.
        match Box::pin(attempt.exchange()).await {
            Ok(answer) => self.encode(answer, chat.encoder),
            Err(mut error) => {
                if let Failure::Lacks(Lack::Endpoint(lacking)) = &mut error.failure {
                    *lacking = self.call.endpoint;
                }
                if let Answer::EngineRefused(response) = &mut error.answer {
                    self.reword(response);
                }
                Err(error)
            }
        }
    }

    fn encode(&self, mut answer: Answer, encoder: Encoder) -> Tried {
        match &mut answer {
            Answer::Refused(_) => {}
            Answer::EngineRefused(response) => self.reword(response),
            Answer::Streamed(response) => {
                if let Source::Events(relay) = response.body_mut() {
                    relay.translate(self.call.endpoint, encoder.into());
                }
            }
            Answer::Whole(response) => {
                let (whole, is_response) =
                    (response.body_mut(), self.call.endpoint == Endpoint::Responses);
                whole.response_id = is_response.then(|| encoder.id().to_owned());
                let body =
                    encoder.whole(&whole.body, quirks(self.backend.engine()).repeats_prefill);
                let body = body.map_err(|cause| self.errors().bad_output(cause.into(), ""))?;
                whole.body = self.call.charge.another().hold(body);
            }
        }
        Ok(answer)
    }

    /// Gives the engine's refusal of a chat the shape of the client's API.
    fn reword(&self, response: &mut Response<Bytes>) {
        let code = match response.status() {
            StatusCode::FORBIDDEN => ErrorCode::Forbidden,
            StatusCode::NOT_FOUND => ErrorCode::NotFound,
            StatusCode::PAYLOAD_TOO_LARGE => ErrorCode::RequestTooLarge,
            _ => ErrorCode::InvalidRequest,
        };
        let message = EngineError::read(response.body()).message;
        *response = code.because(message).to_response_on(self.call.endpoint);
    }
}

fn lacks_route(tried: &Tried) -> bool {
    tried.as_ref().is_err_and(|error| matches!(error.failure, Failure::Lacks(Lack::Endpoint(_))))
}

/// `None` unless the chat route might take what was refused.
fn refusal_in(tried: &Tried) -> Option<Refused> {
    let response = match tried {
        _ if lacks_route(tried) => return Some(Refused::Route),
        Ok(Answer::EngineRefused(response)) => response,
        Err(error) => match (&error.answer, error.failure) {
            (Answer::EngineRefused(response), Failure::Declined | Failure::Lacks(Lack::Media)) => {
                response
            }
            _ => return None,
        },
        Ok(_) => return None,
    };
    match response.status() {
        // Servers word this in too many ways to know them all.
        StatusCode::NOT_FOUND => Some(Refused::Route),
        // A provider's moderation, or a limit on the size, holds for every route.
        StatusCode::FORBIDDEN | StatusCode::PAYLOAD_TOO_LARGE => None,
        _ => Some(Refused::Request),
    }
}
