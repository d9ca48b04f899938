//! Requests that leave the fleet to others: those that spill, and batch work that is preempted.

use tailwise_core::Outcome;
use tailwise_scheduler::Ending;

use super::World;
use super::gateways::Ticket;

impl World<'_> {
    /// The other model has room for everything, and keeps the TPOT target.
    pub(super) fn spill(&mut self, index: usize) {
        self.end(index, Outcome::Ok, Ending::Unused);
        let (fate, ttft) = (&mut self.fates[index], self.scenario.spill_ttft.unwrap_or_default());
        (fate.spilled, fate.held) = (true, fate.e2e);
        fate.e2e += ttft;
        fate.ttft = Some(fate.e2e);
        fate.verdict = fate.to_record(false).verdict;
    }

    pub(super) fn preempt(&mut self, ticket: Ticket) {
        let Some(&index) = self.by_ticket.get(&ticket) else { return };
        let Some(live) = &mut self.live[index] else { return };
        let Some(backend) = live.running_on.take() else { return };
        (live.first_token, live.tokens) = (None, 0);
        let (machine, fate) = (&mut self.machines[backend], &mut self.fates[index]);
        machine.engine.as_mut().map(|engine| engine.cancel(index as u64));
        machine.load.now -= 1;
        self.tenant_loads[fate.tenant].now -= 1;
        fate.preemptions += 1;
        self.scheduler.requeue(self.now, ticket);
    }
}
