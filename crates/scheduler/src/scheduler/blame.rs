//! Whose fault a server error was. Engines also give them to requests that they cannot parse.

use tailwise_core::Moment;

use super::{Scheduler, State};
use crate::Ticket;

impl Scheduler {
    /// A request that was served in the end was sound, and one that several refused was not.
    pub(super) fn settle_blame(&mut self, now: Moment, ticket: Ticket, was_served: bool) {
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        let erred = std::mem::take(&mut flight.erred);
        let server = if let State::Running(id) = flight.state { Some(id) } else { None };
        for (nth, id) in erred.iter().enumerate() {
            let backend = &mut self.backends[id.0];
            backend.unsettled_errors = backend.unsettled_errors.saturating_sub(1);
            // One server may have been asked for both a model and its fallback.
            if erred[..nth].contains(id) || (was_served && server == Some(*id)) {
                continue;
            } else if was_served {
                backend.breaker.faulted(now);
            } else if erred.iter().all(|other| other == id) {
                backend.breaker.doubted(now);
            }
        }
    }
}
