//! Other gateways: their requests in this one's ledger, and the limits that all of them share.

use tailwise_core::Moment;

use super::Scheduler;
use crate::decision::Denial;
use crate::id::{BackendId, TenantId, Ticket};
use crate::job::Job;
use crate::policy::slo;
use crate::request::{Ending, Request};

impl Scheduler {
    /// Gateways that give a backend the same identity send an uncached prefix to the same backend.
    pub fn set_identity(&mut self, id: BackendId, identity: u64) {
        self.fleet.backend_mut(id).identity = Some(identity);
    }

    /// Enters a request that another gateway has just sent to `backend`. It gets no decision, and
    /// then has the usual events. `charge` is the tokens that it has reserved, on its first attempt.
    pub fn adopt(
        &mut self,
        now: Moment,
        request: Request,
        backend: BackendId,
        charge: Option<f64>,
    ) -> Option<Ticket> {
        let request = self.under_known_tenant(request);
        let selection = slo::estimate_on(self.view(now, request.pool), &request, backend)?;
        let ticket = self.open_adopted(now, request, charge);
        self.note_arrival(now, ticket);
        self.open_turn(now, ticket);
        self.occupy(now, ticket, selection);
        Some(ticket)
    }

    /// A tenant that was made at run time may not have reached this gateway yet.
    pub(super) fn under_known_tenant(&self, request: Request) -> Request {
        let is_known = self.tenants.contains(request.tenant);
        if is_known { request } else { Request { tenant: TenantId::NONE, ..request } }
    }

    pub(super) fn open_adopted(
        &mut self,
        now: Moment,
        request: Request,
        charge: Option<f64>,
    ) -> Ticket {
        self.queues[request.pool].enrol(request.queues_as(), self.tenants.share_for(&request));
        let ticket = self.issue_ticket();
        let job = self.jobs.entry(ticket).or_insert(Job::new(ticket, request));
        job.is_adopted = true;
        self.tenants.adopt(now, &mut job.claim, charge);
        ticket
    }

    /// Takes back a placement that was not sent, as a shared limit forbids it. A new decision follows.
    pub fn deny(&mut self, now: Moment, ticket: Ticket, denial: Denial) {
        let queued_until = self.jobs.get(&ticket).and_then(|job| job.queued_until);
        let Some(backend) = self.release(now, ticket, Ending::Unused) else { return };
        let Some(job) = self.jobs.get_mut(&ticket) else { return };
        match denial {
            Denial::TenantFull { allowance } => {
                let timeout = job.request.queue_timeout(&self.settings);
                self.tenants.revoke(now, &mut job.claim, allowance, timeout);
            }
            Denial::BackendFull { allowance } => {
                self.fleet.backend_mut(backend).allowance = Some(allowance);
                job.queued_until = queued_until;
                self.route(now, ticket);
            }
            Denial::Refused(refusal) => {
                self.tenants.refund_request(now, job.request.tenant);
                self.refuse(ticket, refusal);
            }
        }
        self.serve_backend(now, backend);
    }

    /// Renews the allowance of a [`Denial::TenantFull`]. Returns whether the tenant still needs one.
    pub fn allow_tenant(&mut self, now: Moment, id: TenantId, allowance: u32) -> bool {
        let is_needed = self.tenants.set_allowance(id, allowance);
        self.admit_waiting(now, id);
        is_needed
    }

    /// Renews the allowance of a [`Denial::BackendFull`]. Returns whether the backend still needs
    /// one: requests wait for it, and the last allowance was used up.
    pub fn allow_backend(&mut self, now: Moment, id: BackendId, allowance: u32) -> bool {
        let backend = self.fleet.backend_mut(id);
        let is_needed = self.queues.has_waiters_for(backend) && backend.allowance_left() < 1.0;
        backend.allowance = is_needed.then_some(allowance);
        self.serve_backend(now, id);
        is_needed
    }
}
