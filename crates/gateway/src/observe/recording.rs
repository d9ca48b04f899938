//! The record of one request while it runs.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Failover, Moment, Outcome, Record, Role};
use tailwise_protocol::ErrorCode;
use tailwise_router::Clock;
use tailwise_scheduler::{TenantId, Ticket};

use super::{Routing, Telemetry, Trace, log};

/// Dropping it, on any path, publishes the record. Until [`Self::end`] or [`Self::fail`] says
/// otherwise, that is of a request whose client left.
pub(crate) struct Recording {
    pub record: Record,
    pub trace: Option<Trace>,
    /// Whether the log gets a line for it.
    pub is_logged: bool,
    /// Whose usage it counts in.
    pub tenant: TenantId,
    pub arrived: Moment,
    telemetry: Arc<Telemetry>,
    clock: Clock,
    ended: Option<Moment>,
    /// Set once it is listed among the running requests, which a shadow's copy never is.
    listed: Option<Ticket>,
    /// Its output tokens that are in its backend's rate already.
    counted_output: u32,
    is_wanted: bool,
}

impl Recording {
    pub fn begin(telemetry: Arc<Telemetry>, clock: Clock, record: Record) -> Box<Self> {
        telemetry.in_flight.enter();
        Box::new(Self {
            record,
            trace: None,
            is_logged: false,
            tenant: TenantId::NONE,
            arrived: clock.now(),
            telemetry,
            clock,
            ended: None,
            listed: None,
            counted_output: 0,
            is_wanted: true,
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.now().since(self.arrived)
    }

    /// It asks the router for a backend. A reply that does not stream is late for certain only once
    /// `most_output` tokens would have been due.
    pub fn waits(&mut self, ticket: Ticket, failover: Option<Failover>, most_output: Option<u32>) {
        if !self.record.has_role(Role::Shadow) {
            self.listed = Some(ticket);
            let deadline_tokens = most_output.filter(|_| !self.record.streamed);
            let record =
                Record { failover, deadline_tokens, dispatched_after: None, ..self.copy() };
            self.telemetry.running.waits(ticket, record, self.arrived, self.clock.now());
        }
    }

    pub fn explain(&mut self, routing: Routing) {
        if let Some(ticket) = self.listed {
            let record = self.copy();
            self.telemetry.running.routed(ticket, record, routing);
        }
    }

    pub fn streams(&mut self, first_token: Moment, tokens: u32) {
        if let Some(ticket) = self.listed {
            self.telemetry.running.streams(ticket, first_token, tokens, self.clock.now());
            self.count_output(tokens);
        }
    }

    fn count_output(&mut self, in_all: u32) {
        let new = in_all.saturating_sub(self.counted_output);
        if new > 0 && self.record.backend.is_some() {
            self.telemetry.slo.add_output(self.clock.now(), &self.record, new);
            self.counted_output = in_all;
        }
    }

    /// Without the parts that are large, and that explain nothing.
    fn copy(&mut self) -> Record {
        let record = &mut self.record;
        let large = (std::mem::take(&mut record.prefix_hashes), std::mem::take(&mut record.gaps));
        let copy = record.clone();
        (record.prefix_hashes, record.gaps) = large;
        copy
    }

    pub fn end(&mut self, outcome: Outcome) {
        let now = *self.ended.insert(self.clock.now());
        (self.record.outcome, self.record.e2e) = (outcome, now.since(self.arrived));
    }

    pub fn fail(&mut self, code: ErrorCode) {
        self.record.error_code = Some(code.as_str().into());
        self.end(match code {
            ErrorCode::Overloaded
            | ErrorCode::ConcurrencyLimitExceeded
            | ErrorCode::InsufficientQuota
            | ErrorCode::RateLimitExceeded => Outcome::Rejected,
            _ if code.status().is_client_error() => Outcome::ClientError,
            _ => Outcome::Error,
        });
    }

    /// Gives it an outcome and an end, if it has none yet.
    pub fn close(&mut self) {
        let is_unsent =
            self.record.outcome == Outcome::Ok && self.telemetry.in_flight.is_dropping_replies();
        match self.ended {
            Some(_) if is_unsent => self.fail(ErrorCode::NoBackend),
            Some(_) => {}
            None if self.telemetry.in_flight.is_cutting_off() => self.fail(ErrorCode::NoBackend),
            None => self.end(Outcome::Cancelled),
        }
    }

    pub fn judge(&mut self) {
        self.record.verdict = self.record.slo.judge(&self.record);
    }

    /// Nothing will be published.
    pub fn discard(&mut self) {
        self.is_wanted = false;
    }

    /// It joins the recent requests before it leaves the running ones, so a search always finds it.
    fn list_as_ended(&mut self) {
        let routing;
        (self.record.ahead, routing) =
            self.listed.map(|ticket| self.telemetry.running.take_notes(ticket)).unwrap_or_default();
        self.count_output(self.record.output_tokens.map_or(0, |count| count.tokens));
        let record = self.copy();
        self.telemetry.slo.add(self.clock.now(), &record);
        self.telemetry.recent.add(record, routing);
    }

    fn publish(&mut self) {
        if !self.record.has_role(Role::Shadow) {
            self.list_as_ended();
        }
        let Record { id, arrived_at, endpoint, slo, .. } = &self.record;
        let blank = Record::new(id.clone(), *arrived_at, *endpoint, *slo);
        let (record, telemetry) = (std::mem::replace(&mut self.record, blank), &self.telemetry);
        if !record.has_role(Role::Shadow) {
            if self.tenant != TenantId::NONE {
                telemetry.usage.add(self.tenant, &record);
            }
            if let Some(trace) = self.trace.filter(|trace| trace.is_sampled) {
                telemetry.traces.add(trace, &record);
            }
            if self.is_logged {
                log::request_ended(&record);
            }
        }
        telemetry.recorder.add(record);
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.is_wanted {
            self.close();
            self.judge();
            self.publish();
        }
        if let Some(ticket) = self.listed {
            self.telemetry.running.remove(ticket);
        }
        self.telemetry.in_flight.leave();
    }
}
