//! Why a server is in the state that it is in, and since when. The scheduler knows only the state.

use std::time::SystemTime;

use parking_lot::Mutex;
use tailwise_engines::ProbeError;
use tailwise_scheduler::Failure;

#[derive(Default)]
pub(crate) struct Condition(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    probe_error: Option<ProbeError>,
    /// In the gateway's own words, which quote no prompt.
    attempt_error: Option<String>,
    state: Option<(u8, SystemTime)>,
}

impl Condition {
    pub fn probed(&self, result: &Result<(), ProbeError>) {
        self.0.lock().probe_error = result.clone().err();
    }

    /// Whether the last probe did.
    pub fn has_timed_out(&self) -> bool {
        matches!(self.0.lock().probe_error, Some(ProbeError::Timeout(_)))
    }

    pub fn attempt_failed(&self, failure: Failure, cause: &str) {
        if matches!(failure, Failure::Unreachable | Failure::Fault | Failure::Erred) {
            self.0.lock().attempt_error = Some(cause.into());
        }
    }

    /// `None` until it has been probed or sent a request.
    pub fn why_down(&self) -> Option<String> {
        let seen = self.0.lock();
        match &seen.probe_error {
            Some(error) => Some(error.to_string()),
            None => seen.attempt_error.as_ref().map(|cause| format!("for a request, it {cause}")),
        }
    }

    pub fn why_ejected(&self) -> Option<String> {
        let last = self.0.lock().attempt_error.clone();
        let last = last.map(|cause| format!("; for the last, it {cause}")).unwrap_or_default();
        Some(format!("its health checks pass, but requests fail{last}"))
    }

    /// When it was first seen in this state, of those in which it has been seen without a break.
    pub fn since(&self, state: u8) -> SystemTime {
        let seen = &mut self.0.lock().state;
        seen.take_if(|(before, _)| *before != state);
        seen.get_or_insert_with(|| (state, SystemTime::now())).1
    }
}
