//! Finishes a stream that broke after its first token on another backend.
//!
//! The request keeps its lease, its record and its arm. Its call is replaced by one for the rest of
//! the reply, which then takes the usual path through the router and the attempts. All that depends
//! on the API is in `tailwise_protocol`'s `resume`.

use bytes::Bytes;
use tailwise_core::{FinishReason, Outcome};
use tailwise_engines::quirks;
use tailwise_protocol::{ErrorCode, Seam, Transcript};
use tailwise_scheduler::{BackendId, Failure};

use super::Driver;
use crate::proxy::answer::{Answer, Breakage, Source};
use crate::proxy::body::{ReplyBody, keep_alive_for};
use crate::proxy::measurements::Delivered;
use crate::proxy::private_cache::Masked;
use crate::proxy::stall::FROZEN;

/// A stream that has broken, and whose text is known.
pub(in crate::proxy) struct Broken {
    breakage: Breakage,
    transcript: Transcript,
    chunks: u32,
}

impl Driver {
    /// Breaks the reply off, if its backend has frozen or has had its time to drain.
    pub(super) fn leave_if_due(&mut self) -> Option<Breakage> {
        let (backend, check) = (&self.last_attempt.as_ref()?.backend, self.stall_check());
        let drain_timeout = self.caller.snapshot.config.limits.drain_timeout;
        // Even if this stream cannot be resumed, its client can ask again.
        let (failure, code, cause) =
            if check.is_frozen(backend) && check.can_move(Failure::Declined) {
                (Failure::Fault, ErrorCode::BackendTimeout, FROZEN)
            } else if backend.server.has_drained_for(drain_timeout) && self.can_resume_now() {
                (Failure::Declined, ErrorCode::BackendError, "was drained (limits.drain_timeout)")
            } else {
                return None;
            };
        Some(self.source.as_mut()?.break_off(failure, code, cause))
    }

    /// Gives the breakage back if there is nothing to resume from.
    pub(super) fn take_broken(&mut self, breakage: Breakage) -> Result<Box<Broken>, Breakage> {
        let Some(Source::Events(relay)) = &mut self.source else { return Err(breakage) };
        match relay.observer.transcript.take().filter(|_| breakage.may_resume) {
            Some(transcript) => {
                Ok(Box::new(Broken { breakage, transcript, chunks: relay.observer.token_chunks() }))
            }
            None => Err(breakage),
        }
    }

    /// The rest of the reply, or else the error event. The stream is kept alive meanwhile.
    pub(in crate::proxy) fn resume(mut self: Box<Self>, broken: Box<Broken>) -> ReplyBody {
        let keep_alive = self.caller.snapshot.config.limits.keep_alive;
        let (now, filler) =
            (self.proxy.fleet.router.clock().now(), keep_alive_for(self.call.endpoint, true));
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

    async fn finish_reply(mut self: Box<Self>, broken: Box<Broken>) -> ReplyBody {
        let Broken { breakage, transcript, chunks } = *broken;
        if self.recording.record.finish_reason.is_some() {
            return self.end_without_backend(&breakage, Seam::DONE);
        }
        self.retries.remember_body(&self.call);
        match self.proxy.parser.continuation(&self.caller, &self.call, transcript, chunks).await {
            Ok(call) => self.call = call,
            Err(why) => return self.end_in_error(breakage, why),
        }
        if let Some((seam, delivered)) = self.call.seam.as_ref().zip(self.delivered.as_mut()) {
            delivered.tokens = seam.tokens;
            if self.call.max_output() == Some(0) {
                self.recording.record.finish_reason = Some(FinishReason::Length);
                let ending = seam.end_at_limit(self.call.endpoint, self.call.model_in_reply());
                return self.end_without_backend(&breakage, ending);
            }
        }

        let broke_on = self.last_attempt.clone();
        if let Some(last) = &broke_on {
            self.retries.add_to_failover(&last.backend, last.began.elapsed());
        }
        self.fallback.stay_with_model_of(&self.call);
        let (call, excluded) = (&self.call, self.cannot_continue());
        self.lease.resume(breakage.failure, call.prompt.clone(), call.max_output(), &excluded);
        self.broke = None;
        let source = match self.try_backends().await.0 {
            Answer::Streamed(response) => response.into_body(),
            _ => return self.end_in_error(breakage, "no other backend took it"),
        };
        let record = &mut self.recording.record;
        record.resumes += 1;
        (record.dispatched_after, record.prediction, record.concurrency) = (None, None, None);
        if let Some(backend) = broke_on.map(|last| last.backend) {
            self.proxy.telemetry.metrics().stream_broke(&backend.name, "resumed");
            let (request, backend, to) = (&*record.id, &*backend.name, record.backend.as_deref());
            tracing::warn!(request, backend, cause = breakage.cause, to, "stream resumed");
        }
        let mask = self.mask.clone();
        Masked::over(self.into_stream(source), mask)
    }

    /// All of its text had been sent.
    fn end_without_backend(mut self: Box<Self>, breakage: &Breakage, ending: Bytes) -> ReplyBody {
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

    fn end_in_error(mut self: Box<Self>, breakage: Breakage, why: &str) -> ReplyBody {
        self.fail_stream(&breakage, Some(why));
        ReplyBody::owned(breakage.event.unwrap_or_default(), self)
    }

    /// A stream that still flows is not broken off unless all is in place to resume it.
    fn can_resume_now(&self) -> bool {
        let (call, Some(Source::Events(relay))) = (&self.call, &self.source) else { return false };
        relay.observer.transcript.as_ref().is_some_and(|transcript| {
            self.stall_check().can_start_elsewhere(Failure::Declined, &self.cannot_continue())
                && call.rewrite.continued(&call.body, &call.route.parameters, transcript, 0).is_ok()
        })
    }

    fn cannot_continue(&self) -> Vec<BackendId> {
        let (snapshot, endpoint) = (self.proxy.fleet.snapshot(), &self.call.endpoint);
        let others = snapshot.backends();
        let others =
            others.filter(|other| !quirks(other.engine()).takes_prefill.contains(endpoint));
        others.map(|other| other.id).collect()
    }
}
