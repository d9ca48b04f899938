//! Whose fault a server error was. Engines also give them to requests that they cannot parse.

use tailwise_core::Moment;

use super::Scheduler;
use crate::Ticket;

impl Scheduler {
    /// A request that was served in the end was sound, and one that several refused was not.
    pub(super) fn settle_blame(&mut self, now: Moment, ticket: Ticket, was_served: bool) {
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        let erred = std::mem::take(&mut flight.erred);
        for id in &erred {
            let backend = &mut self.backends[id.0];
            backend.unsettled_errors = backend.unsettled_errors.saturating_sub(1);
            if was_served {
                backend.breaker.faulted(now);
            } else if erred.len() == 1 {
                backend.breaker.doubted(now);
            }
        }
    }
}
