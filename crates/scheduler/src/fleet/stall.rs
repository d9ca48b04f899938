//! Whether a backend that says nothing has stopped, or is only busy.

use std::time::Duration;

use tailwise_core::Moment;

use super::ledger::Run;
use super::{Fleet, Health};
use crate::id::{BackendId, Ticket};
use crate::request::Request;

impl Fleet {
    /// Whether it is down, and has sent nothing to anyone for as long as it takes to be found so.
    pub fn has_gone_silent(&self, now: Moment, id: BackendId) -> bool {
        /// Two probes' timeouts.
        const SILENCE: Duration = Duration::from_secs(4);

        let (backend, since) =
            (self.backend(id), Moment::ORIGIN + now.since(Moment::ORIGIN + SILENCE));
        backend.health() == Health::Down && backend.is_silent_since(since)
    }

    /// Whether a request has had no output long after the latest that it could be due, while its
    /// backend sent none to anyone. It is not if a model's load, a full engine or a tool call
    /// could explain that.
    pub fn is_overdue(
        &mut self,
        now: Moment,
        ticket: Ticket,
        id: BackendId,
        request: &Request,
    ) -> bool {
        /// It has waited this many times the estimate, which already assumes no cache hit.
        const OVERDUE_FACTOR: f64 = 10.0;
        /// It has also waited this many TTFT targets, and this many seconds, which outlasts a pause
        /// for garbage collection or for compiling a kernel.
        const MIN_TARGETS: f64 = 5.0;
        const MIN_SECONDS: f64 = 5.0;
        /// In tokens a second, for a backend that has not been measured. With the factor above, it
        /// allows for a large model on a CPU.
        const SLOW_PREFILL: f64 = 100.0;
        const SLOW_DECODE: f64 = 5.0;

        let Some(run) = self.backends[id.0].ledger.run_mut(ticket) else { return false };
        // It is not if it had to wait for a slot or for its model to load, or if its cost is unknown.
        let (started, is_predictable) = (run.timing.started, run.timing.is_representative);
        let pool = &self.pools[run.pool.0];
        let (deployment, context) = (&pool.deployments[run.deployment], run.timing.prompt_tokens);
        let (backend, waited) = (&self.backends[id.0], now.seconds_after(started));
        let may_be_busy = !is_predictable
            || (deployment.model.buffers_tool_calls && request.prompt.has_tools())
            || !backend.is_silent_since(started);
        if may_be_busy || waited < MIN_SECONDS.max(MIN_TARGETS * pool.time_scale()) {
            return false;
        }
        let unseen_tokens = match request.max_output {
            _ if request.streams || !request.endpoint.generates() => 0.0,
            Some(limit) => f64::from(limit) * request.replies(),
            None => return false,
        };
        let ahead = backend.ledger.runs().filter(|run| run.timing.started <= started);
        let speed = Some(deployment.speed()).filter(|speed| speed.is_measured());
        let prefill = |run: &Run| {
            let tokens = run.timing.prompt_tokens;
            speed.map_or(f64::from(tokens) / SLOW_PREFILL, |speed| speed.idle_ttft(0, tokens))
        };
        let prefills: f64 = ahead.filter(|run| run.timing.first_token.is_none()).map(prefill).sum();
        let decode = speed
            .map_or(unseen_tokens / SLOW_DECODE, |speed| speed.idle_decode(unseen_tokens, context));
        waited > OVERDUE_FACTOR * (prefills + decode)
    }
}
