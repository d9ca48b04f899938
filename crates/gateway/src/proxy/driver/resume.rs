//! Finishes a stream that broke after its first token on another backend.
//!
//! The request keeps its lease, its record and its arm. Its call is replaced by one for the rest of
//! the reply, which then takes the usual path through the router and the attempts. All that depends
//! on the API is in `tailwise_protocol`'s `resume`. Messages and Responses have no prefill that
//! engines agree on, so they go on as a chat, through an encoder.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;
use tailwise_core::{Endpoint, FinishReason, Outcome};
use tailwise_engines::count_tokens;
use tailwise_protocol::{Encoder, ErrorCode, Seam, Transcript, is_translatable};
use tailwise_scheduler::{BackendId, Failure, Placement};

use super::Driver;
use crate::proxy::answer::{Answer, Breakage, Source};
use crate::proxy::attempt::{can_continue, is_of_server};
use crate::proxy::body::{ReplyBody, keep_alive_for};
use crate::proxy::measurements::Delivered;
use crate::proxy::private_cache::Masked;
use crate::proxy::relay::NO_PREFILL;
use crate::proxy::stall::FROZEN;
use crate::request::Call;

const NOT_TAKEN: &str = "no other backend took it";

/// A stream that has broken, and whose text is known.
pub(in crate::proxy) struct Broken {
    breakage: Breakage,
    transcript: Arc<Transcript>,
    /// The fewest tokens that its text can have.
    least_tokens: u32,
    /// Set if the client's API is not that of the call.
    encoder: Option<Box<Encoder>>,
}

/// Why a broken stream ends without another backend.
enum Stop {
    /// It has had its finish reason.
    Finished,
    /// It has no token left of its output limit.
    AtLimit,
    Failed(&'static str),
}

impl Driver {
    /// Breaks the reply off, if its backend has stalled or has had its time to drain, and another
    /// can finish it. A stream with nowhere to go waits, as its engine may only have paused.
    pub(super) fn leave_if_due(&mut self) -> Option<Breakage> {
        let Some(Source::Events(relay)) = &self.source else { return None };
        let (backend, check) = (&self.last_attempt.as_ref()?.backend, self.stall_check());
        let drain_timeout = self.caller.snapshot.config.limits.drain_timeout;
        let (failure, code, cause) = if check.is_frozen(backend) {
            (Failure::Fault, ErrorCode::BackendTimeout, FROZEN)
        } else if check.is_ejected_and_silent(backend, relay.observer.last_token) {
            (Failure::Fault, ErrorCode::BackendTimeout, "sends nothing, and is ejected")
        } else if backend.server.has_drained_for(drain_timeout) {
            (Failure::Declined, ErrorCode::BackendError, "was drained (limits.drain_timeout)")
        } else {
            return None;
        };
        if !self.can_resume_after(failure) {
            return None;
        }
        Some(self.source.as_mut()?.break_off(failure, code, cause))
    }

    /// If it cannot be resumed, gives the breakage back and says why.
    pub(super) fn take_broken(
        &mut self,
        breakage: Breakage,
    ) -> Result<Box<Broken>, (Breakage, &'static str)> {
        let transcript = match &mut self.source {
            _ if self.proxy.telemetry.in_flight.is_cutting_off() => {
                Err("the gateway is shutting down")
            }
            Some(Source::Events(_)) if !breakage.may_resume => {
                Err("the cause is not one that another backend would mend")
            }
            Some(Source::Events(relay)) => (relay.take_transcript())
                .map(|text| (text.into(), relay.observer.least_tokens(), relay.take_encoder())),
            _ => Err("it is not a stream of text"),
        };
        match transcript {
            Ok((transcript, least_tokens, encoder)) => {
                Ok(Box::new(Broken { breakage, transcript, least_tokens, encoder }))
            }
            Err(why) => Err((breakage, why)),
        }
    }

    /// The rest of the reply, or else the error event. The stream is kept alive meanwhile.
    pub(in crate::proxy) fn resume(mut self: Box<Self>, broken: Box<Broken>) -> ReplyBody {
        let keep_alive = self.caller.snapshot.config.limits.keep_alive;
        let (now, filler) =
            (self.proxy.fleet.router.clock().now(), keep_alive_for(self.client_api(), true));
        // Until it is resumed, it has the record of a stream that ended here.
        self.recording.record.outcome = Outcome::Error;
        let span = self.write_measurements().1;
        self.recording.record.outcome = Outcome::Cancelled;
        self.delivered =
            Some(Delivered::take(&mut self.recording.record, self.delivered.take(), span));
        (self.broke, self.mask) = (Some(broken.breakage.failure), None);
        let silence = span.map(|(_, last)| now.since(last)).unwrap_or_default();
        let first_filler = keep_alive.saturating_sub(silence);
        ReplyBody::awaited(Box::pin(self.finish_reply(broken)), first_filler, keep_alive, filler)
    }

    async fn finish_reply(mut self: Box<Self>, mut broken: Box<Broken>) -> ReplyBody {
        let broke_on = self.last_attempt.as_ref().map(|last| last.backend.clone());
        let mut source = match self.ask_for_the_rest(&mut broken).await {
            ControlFlow::Continue(source) => source,
            ControlFlow::Break(stop) => return self.end_without_backend(*broken, stop),
        };
        if let (Source::Events(relay), Some(encoder)) = (&mut source, broken.encoder) {
            relay.translate(self.client_api(), encoder);
            *self.is_translated.get_mut() = true;
        }
        let record = &mut self.recording.record;
        record.resumes += 1;
        (record.dispatched_after, record.prediction, record.concurrency) = (None, None, None);
        if let Some(backend) = broke_on {
            self.proxy.telemetry.metrics().stream_broke(&backend.name, "resumed");
            let (request, backend, to) = (&*record.id, &*backend.name, record.backend.as_deref());
            tracing::warn!(request, backend, cause = broken.breakage.cause, to, "stream resumed");
        }
        let mask = self.mask.clone();
        Masked::over(self.into_stream(source), mask)
    }

    async fn ask_for_the_rest(&mut self, broken: &mut Broken) -> ControlFlow<Stop, Source> {
        if self.recording.record.finish_reason.is_some() {
            return ControlFlow::Break(Stop::Finished);
        }
        self.retries.remember_body(&self.call);
        let first = match is_translatable(self.call.endpoint) {
            true => or_fail(self.as_chat(broken).await)?,
            false => self.call.clone(),
        };
        let Broken { breakage, transcript, least_tokens, .. } = &*broken;
        self.continue_from(&first, transcript, *least_tokens).await?;
        if let Some(last) = &self.last_attempt {
            self.retries.add_to_failover(&last.backend, last.began.elapsed());
            if is_of_server(breakage.failure, breakage.code) {
                self.retries.rule_out_other_ranks(&last.backend);
            }
        }
        let placement = or_fail(self.place_the_rest(breakage.failure).await.ok_or(NOT_TAKEN))?;
        let counted = self.count_on(&placement, transcript).await;
        if let Some(tokens) = counted.filter(|tokens| tokens != least_tokens) {
            self.continue_from(&first, transcript, tokens).await?;
        }
        drop(first);
        match self.try_backends(Some(placement.into())).await.0 {
            Answer::Streamed(response) => ControlFlow::Continue(response.into_body()),
            _ => ControlFlow::Break(Stop::Failed(NOT_TAKEN)),
        }
    }

    /// The call as a chat. If the backend wrote the client's API itself, an encoder takes over.
    async fn as_chat(&mut self, broken: &mut Broken) -> Result<Call, &'static str> {
        let chat = self.proxy.parser.translate(&self.caller, &self.call, None).await;
        let chat = chat.map_err(|_| "it could not be translated to a chat completion")?;
        if !chat.call.is_resumable {
            return Err(NO_PREFILL);
        } else if broken.encoder.is_none() {
            let encoder = chat.encoder.take_over(&broken.transcript, broken.least_tokens);
            broken.encoder =
                Some(encoder.ok_or("it did not break in the middle of its text")?.into());
        }
        Ok(chat.call)
    }

    /// Replaces the call by one for what follows `transcript`, the reply so far to `first`.
    async fn continue_from(
        &mut self,
        first: &Call,
        transcript: &Arc<Transcript>,
        tokens: u32,
    ) -> ControlFlow<Stop> {
        let rest = self.proxy.parser.continuation(&self.caller, first, transcript.clone(), tokens);
        self.call = or_fail(rest.await)?;
        if let Some((seam, delivered)) = self.call.seam.as_ref().zip(self.delivered.as_mut()) {
            delivered.tokens = seam.tokens;
        }
        match self.call.is_at_limit() {
            true => ControlFlow::Break(Stop::AtLimit),
            false => ControlFlow::Continue(()),
        }
    }

    async fn place_the_rest(&mut self, failure: Failure) -> Option<Placement> {
        self.fallback.stay_with_model_of(&self.call);
        let (call, excluded) = (&self.call, self.cannot_continue());
        self.lease.resume(failure, call.prompt.clone(), call.max_output(), &excluded);
        self.broke = None;
        let telemetry = self.proxy.telemetry.clone();
        tokio::select! {
            biased;
            decision = self.placement() => decision.ok(),
            () = telemetry.in_flight.until_cut_off() => None,
        }
    }

    /// The engine's own count of the text, unless the gateway's tokenizer has made one. A chunk may
    /// have many tokens: a character can take several, and an engine may speculate or fall behind.
    async fn count_on(&mut self, placement: &Placement, transcript: &Transcript) -> Option<u32> {
        if self.call.route.tokenizer.get().is_some() {
            return None;
        }
        let backend = self.proxy.fleet.snapshot().backend(placement.backend).clone();
        count_tokens(&backend.prober(), backend.engine(), &placement.model, &transcript.text())
            .await
    }

    fn end_without_backend(mut self: Box<Self>, broken: Broken, stop: Stop) -> ReplyBody {
        let Broken { breakage, encoder, .. } = broken;
        let ending = match self.last_events(stop, encoder) {
            Ok(ending) => ending,
            Err(why) => {
                self.fail_stream(&breakage, why);
                return ReplyBody::owned(breakage.event.unwrap_or_default(), self);
            }
        };
        let record = &self.recording.record;
        let (request, backend) = (&*record.id, record.backend.clone().unwrap_or_default());
        self.proxy.telemetry.metrics().stream_broke(&backend, "finished");
        tracing::warn!(
            request,
            backend = &*backend,
            cause = breakage.cause,
            "stream broke at its end"
        );
        self.end(Outcome::Ok);
        ReplyBody::owned(ending, self)
    }

    /// What ends the stream in good order, if all of its text had been sent.
    fn last_events(
        &mut self,
        stop: Stop,
        encoder: Option<Box<Encoder>>,
    ) -> Result<Bytes, &'static str> {
        let call = &self.call;
        let ending = match (stop, &call.seam) {
            (Stop::Failed(why), _) => return Err(why),
            (Stop::AtLimit, Some(seam)) => {
                self.recording.record.finish_reason = Some(FinishReason::Length);
                seam.end_at_limit(call.endpoint, call.model_in_reply())
            }
            _ if call.endpoint == Endpoint::Messages && encoder.is_none() => Seam::MESSAGE_STOP,
            _ => Seam::DONE,
        };
        match encoder {
            Some(mut encoder) => encoder.end_with(&ending),
            None => Ok(ending),
        }
    }

    fn can_resume_after(&self, failure: Failure) -> bool {
        // A stream that still flows is not broken off for a place in a queue.
        let needs_free_slot = failure != Failure::Fault;
        let (call, Some(Source::Events(relay))) = (&self.call, &self.source) else { return false };
        relay.observer.transcript.as_ref().is_some_and(|transcript| {
            self.stall_check().has_alternative(
                failure,
                needs_free_slot,
                &self.cannot_continue(),
                false,
            ) && call.can_continue(&self.caller, transcript)
        })
    }

    fn cannot_continue(&self) -> Vec<BackendId> {
        let snapshot = self.proxy.fleet.snapshot();
        let others = snapshot.backends().filter(|other| {
            !can_continue(other, self.client_api()) || self.skips_rank(&snapshot, other)
        });
        others.map(|other| other.id).collect()
    }

    fn client_api(&self) -> Endpoint {
        self.recording.record.endpoint
    }
}

fn or_fail<T>(result: Result<T, &'static str>) -> ControlFlow<Stop, T> {
    result.map_or_else(|why| ControlFlow::Break(Stop::Failed(why)), ControlFlow::Continue)
}
