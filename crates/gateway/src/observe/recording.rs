//! The record of one request while it runs.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Moment, Outcome, Record, Role};
use tailwise_protocol::ErrorCode;
use tailwise_router::Clock;
use tailwise_scheduler::TenantId;

use super::explanations::Slot;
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
    explanation: Option<Slot>,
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
            explanation: None,
            is_wanted: true,
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.now().since(self.arrived)
    }

    pub fn explain(&mut self, routing: Routing) {
        if !self.record.has_role(Role::Shadow) {
            self.telemetry.explanations.routed(&mut self.explanation, &self.record, routing);
        }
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

    fn publish(&mut self) {
        let Record { id, arrived_at, endpoint, slo, .. } = &self.record;
        let blank = Record::new(id.clone(), *arrived_at, *endpoint, *slo);
        let (record, telemetry) = (std::mem::replace(&mut self.record, blank), &self.telemetry);
        if !record.has_role(Role::Shadow) {
            telemetry.explanations.ended(&mut self.explanation, &record);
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
        self.telemetry.in_flight.leave();
    }
}
