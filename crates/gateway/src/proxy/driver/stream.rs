//! The driver while it passes on a reply that has begun.

use std::io;
use std::ops::ControlFlow;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tailwise_core::Outcome;
use tailwise_scheduler::Failure;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::Driver;
use super::resume::Broken;
use crate::proxy::answer::{Breakage, Relayed, Source};
use crate::proxy::body::ReplyBody;
use crate::proxy::refusal;
use crate::proxy::stall::CHECK_PERIOD;

impl Driver {
    pub(super) fn into_stream(mut self: Box<Self>, source: Source) -> ReplyBody {
        let is_events = matches!(source, Source::Events(_));
        if let Source::Events(relay) = &source {
            self.remember_response(relay.response_id());
            self.lease.first_token();
        }
        let mut checks = interval_at(Instant::now() + CHECK_PERIOD, CHECK_PERIOD);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        (self.source, self.checks) = (Some(source), Some(checks));
        self.note_progress();
        self.show_tokens();
        ReplyBody::Streamed { driver: self, is_events }
    }

    /// SDKs hang up as soon as they see `[DONE]`, so the request is a success from that moment.
    fn note_progress(&mut self) {
        self.charge_so_far();
        let Some(source) = &self.source else { return };
        let mut may_resume = false;
        if let Source::Events(relay) = source {
            self.progress.set(relay.observer.chunks);
            may_resume = relay.observer.transcript.is_some();
        }
        // A stream may run for minutes, and its body is needed only to resume it.
        if !may_resume && !self.call.body.is_empty() {
            self.call.release_body();
        }
        if source.is_complete() && self.recording.record.outcome != Outcome::Ok {
            self.end(Outcome::Ok);
            if self
                .caller
                .tenant
                .as_ref()
                .is_some_and(|tenant| tenant.spec.max_concurrency.is_some())
            {
                self.lease.closing();
            }
        }
    }

    /// The reply's next bytes, or a break after which it is to be [resumed](Self::resume). Any other
    /// break ends in an error event, or else in an error that closes the client's connection.
    pub(in crate::proxy) fn poll_bytes(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<ControlFlow<Box<Broken>, Option<io::Result<Bytes>>>> {
        let Some(source) = &mut self.source else {
            return Poll::Ready(ControlFlow::Continue(None));
        };
        let events = source.events();
        let relayed = source.poll(cx, &self.proxy.fleet.router);
        // hyper polls again after each chunk, and mostly finds nothing new.
        if relayed.is_ready() || source.events() != events {
            self.note_progress();
        }
        let breakage = match relayed {
            Poll::Ready(Relayed::Bytes(bytes)) => {
                return Poll::Ready(ControlFlow::Continue(Some(Ok(bytes))));
            }
            Poll::Ready(Relayed::End) => return Poll::Ready(ControlFlow::Continue(None)),
            Poll::Ready(Relayed::Broke(breakage)) => breakage,
            Poll::Pending => ready!(self.poll_checks(cx)),
        };
        Poll::Ready(match self.take_broken(breakage) {
            Ok(broken) => ControlFlow::Break(broken),
            Err((breakage, why)) => {
                self.broke = Some(breakage.failure);
                self.fail_stream(&breakage, why);
                let last = breakage.event.ok_or(io::ErrorKind::ConnectionAborted.into());
                ControlFlow::Continue(Some(last))
            }
        })
    }

    /// Ready if the reply must be broken off, though its backend has not ended it.
    fn poll_checks(&mut self, cx: &mut Context<'_>) -> Poll<Breakage> {
        while let Some((checks, source)) = self.checks.as_mut().zip(self.source.as_mut())
            && !source.is_complete()
        {
            ready!(checks.poll_tick(cx));
            if self.proxy.telemetry.in_flight.is_cutting_off() {
                let error = refusal::shutting_down();
                let breakage = source.break_off(Failure::Declined, error.code, &error.message);
                let event = match source {
                    Source::Events(relay) => Some(relay.error_event(&error)),
                    Source::Opaque(_) => None,
                };
                return Poll::Ready(Breakage { event, may_resume: false, ..breakage });
            } else if let Some(breakage) = self.leave_if_due() {
                return Poll::Ready(breakage);
            }
            self.show_tokens();
        }
        Poll::Pending
    }

    pub(super) fn fail_stream(&mut self, breakage: &Breakage, not_resumed: &str) {
        let record = &self.recording.record;
        let (request, backend) = (&*record.id, record.backend.clone().unwrap_or_default());
        self.proxy.telemetry.metrics().stream_broke(&backend, "failed");
        tracing::warn!(
            request,
            backend = &*backend,
            cause = breakage.cause,
            not_resumed,
            "stream failed"
        );
        self.fail(breakage.code);
    }
}
