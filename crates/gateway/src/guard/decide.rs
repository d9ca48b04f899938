//! Waiting for the scheduler's decision, and for the other replicas' consent.

use tailwise_scheduler::{Decision, Refusal, Ticket};

use super::Guard;
use crate::cluster::Member;
use crate::dispatcher::Asked;
use crate::explain::Routing;

impl Guard {
    pub(super) async fn decide(&mut self, asked: (Ticket, Asked)) -> Decision {
        let decision = self.wait(asked).await;
        match self.member {
            Some(_) => Box::pin(self.confirm(decision)).await,
            None => decision,
        }
    }

    /// A placement stands once the limits that replicas share have room for it.
    async fn confirm(&mut self, mut decision: Decision) -> Decision {
        loop {
            let (Ok(placement), Some(member), Some(ticket)) =
                (&decision, &mut self.member, self.ticket)
            else {
                return decision;
            };
            let (fleet, dispatcher) = (self.gateway.live(), &self.gateway.dispatcher);
            // A cap may have been changed while it waited.
            let tenant =
                self.tenant.as_ref().map(|it| fleet.tenants.named(&it.spec.name).unwrap_or(it));
            let claimed =
                member.claim(tenant.map(|it| &**it), fleet.backend(placement.backend)).await;
            let Err(denied) = claimed else { return decision };
            let asked = dispatcher.ask(|scheduler, now| {
                scheduler.deny(now, ticket, Member::denial(denied));
                ticket
            });
            member.wait_after(denied);
            decision = self.wait(asked).await;
        }
    }

    async fn wait(&mut self, (ticket, asked): (Ticket, Asked)) -> Decision {
        self.ticket = Some(ticket);
        let decision = match asked {
            Asked::Decided(decision) => decision,
            Asked::Queued(decision) => {
                self.queued_since = Some(self.gateway.dispatcher.now());
                let decision = decision.await.unwrap_or(Err(Refusal::NoBackend));
                self.leave_queue();
                decision
            }
        };
        if let Err(Refusal::Shed { .. } | Refusal::QueueTimeout { .. }) = decision {
            self.explain_refusal(ticket);
        }
        decision
    }

    fn explain_refusal(&mut self, ticket: Ticket) {
        let routing = self.gateway.dispatcher.with(|scheduler, now| Routing {
            reason: None,
            considered: scheduler.considered_for(now, ticket),
            waited: now.since(self.arrived),
            names: self.gateway.live.load().names.clone(),
        });
        self.gateway.explanations.routed(&mut self.explanation, &self.record, routing);
    }

    pub(super) fn leave_queue(&mut self) {
        if let Some(since) = self.queued_since.take() {
            self.record.queued += self.gateway.dispatcher.now().since(since);
        }
    }
}
