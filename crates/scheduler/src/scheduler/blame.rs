//! What a backend's errors count for. Engines also answer 5xx to requests that they cannot parse,
//! so an error counts against a backend only once another has served the same request.

use std::time::Duration;

use tailwise_core::Moment;

use super::{Scheduler, State};
use crate::{BackendId, Ticket};

/// The longest `Retry-After` that is obeyed.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

impl Scheduler {
    /// Until then the backend gets only what no other can take.
    pub fn pause(&mut self, now: Moment, id: BackendId, time: Duration) {
        self.backends[id.0].paused_until = now + time.min(LONGEST_PAUSE);
    }

    /// A request that was served in the end was sound, and one that several refused was not.
    pub(super) fn settle_blame(&mut self, now: Moment, ticket: Ticket, was_served: bool) {
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        // An engine's error may quote the request, so its words alone are not remembered.
        for tried in flight.tried.iter_mut().filter(|_| was_served) {
            let Some((pool, lack)) = tried.only_in.zip(tried.lack.take()) else { continue };
            let replicas = self.pools[pool.0].replicas.iter_mut();
            replicas
                .filter(|it| it.backend == tried.backend)
                .for_each(|it| it.lacks.note(now, lack));
        }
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
