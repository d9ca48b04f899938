//! What happens to the engines during a run.

use tailwise_core::Outcome;
use tailwise_emulator::model::Engine;
use tailwise_scheduler::{BackendId, Ending, Failure};

use super::World;
use crate::Incident;

impl World<'_> {
    pub(super) fn suffer(&mut self, incident: Incident) {
        match incident {
            Incident::Slowdown { backend, factor } => {
                self.machines[backend]
                    .engine
                    .iter_mut()
                    .for_each(|engine| engine.set_slowdown(factor));
            }
            Incident::OutsideTraffic { backend, share } => {
                self.machines[backend].outside_share = share
            }
            Incident::Draining { backend, draining } => {
                self.scheduler.each(|it| it.set_draining(self.now, BackendId(backend), draining))
            }
            Incident::Restart { backend } => {
                let fresh = Engine::new(self.scenario.fleet[backend], self.rng.u64(..)).ok();
                self.machines[backend].engine = self.machines[backend].engine.take().or(fresh);
                self.scheduler.each(|it| it.probe_passed(self.now, BackendId(backend)));
            }
            Incident::Crash { backend } => {
                self.machines[backend].engine = None;
                for index in 0..self.live.len() {
                    let Some(live) =
                        self.live[index].as_mut().filter(|it| it.running_on == Some(backend))
                    else {
                        continue;
                    };
                    if live.streams && live.tokens > 0 {
                        self.end(index, Outcome::Error, Ending::Broken(Failure::Fault));
                    } else {
                        (live.running_on, live.first_token, live.tokens) = (None, None, 0);
                        self.machines[backend].load.now -= 1;
                        self.tenant_loads[self.fates[index].tenant].now -= 1;
                        self.scheduler.retry(self.now, live.ticket, Failure::Fault);
                    }
                }
            }
        }
    }
}
