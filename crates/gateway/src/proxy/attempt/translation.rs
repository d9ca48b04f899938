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
use tailwise_scheduler::{Failure, Lack};

use super::error::Tried;
use super::{Attempt, AttemptError};
use crate::proxy::answer::{Answer, Source};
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
                self.exchange_as_chat(self.translate().await?).await
            }
            (Translate::Auto, false) => self.exchange_as_learnt().await,
        }
    }

    async fn exchange_as_learnt(&self) -> Tried {
        let (lessons, record) = (&self.stall_check.proxy.translations, self.stall_check.record);
        let subject = Subject {
            server: self.backend.identity,
            model: self.placement.model.clone(),
            endpoint: self.call.endpoint,
            tenant: record.tenant.clone(),
        };
        if let Some(lesson) = lessons.get(&subject) {
            match self.translate().await {
                Ok(chat) if lesson.lacks_route || lesson.shapes.contains(&chat.shape) => {
                    return self.exchange_as_chat(chat).await;
                }
                _ => {}
            }
        }
        let native = self.exchange().await;
        let Some(refused) = refusal_in(&native) else { return native };
        let chat = match self.translate().await {
            Ok(chat) => chat,
            Err(error) if lacks_route(&native) => return Err(error),
            Err(_) => return native,
        };
        let shape = (refused == Refused::Request).then_some(chat.shape);
        let translated = self.exchange_as_chat(chat).await;
        match &translated {
            Ok(Answer::Whole(_) | Answer::Streamed(_)) => {
                if lessons.learn(subject, shape) {
                    let (backend, route) = (&*self.backend.name, self.call.endpoint.path());
                    let cause = if shape.is_some() { "refused a request" } else { "is missing" };
                    let tenant = record.tenant.as_deref();
                    tracing::info!(
                        backend,
                        route,
                        tenant,
                        cause,
                        "translating to chat completions"
                    );
                }
            }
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

    /// Another backend may take what this one cannot, so its errors are retried.
    async fn translate(&self) -> Result<AsChat, Box<AttemptError>> {
        let parser = &self.stall_check.proxy.parser;
        let declined = |code, cause: &str, detail: &str| {
            Err(self.errors().own(Failure::Declined, code, cause.into(), detail))
        };
        let untranslatable = |detail: &str| {
            let cause = "takes this request only as a chat completion, and it cannot be translated";
            declined(ErrorCode::InvalidRequest, cause, detail)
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
