//! Whether a backend should get traffic, judged from probes and from the traffic itself.

use std::time::Duration;

use tailwise_core::Moment;

/// An ejection starts short, as most faults pass, and doubles with each trial request. The bound
/// lets a backend that has recovered return within a minute.
const FIRST_EJECTION: Duration = Duration::from_secs(2);
const LONGEST_EJECTION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// It answers probes but fails requests. It is used only if nothing else is up.
    Ejected,
    Down,
}

/// A backend's circuit breaker.
#[derive(Debug, Default)]
pub(super) struct Breaker {
    is_reachable: bool,
    /// In a row.
    probe_timeouts: u32,
    /// A bit for each of the last 16 requests, the newest lowest, which is set if it failed.
    faults: u16,
    /// Server errors in a row for requests that no other backend tried.
    lone_errors: u32,
    ejection: Option<Ejection>,
}

#[derive(Debug)]
struct Ejection {
    until: Moment,
    length: Duration,
}

impl Breaker {
    pub fn health(&self) -> Health {
        match (self.is_reachable, &self.ejection) {
            (false, _) => Health::Down,
            (true, Some(_)) => Health::Ejected,
            (true, None) => Health::Up,
        }
    }

    /// Whether an ejection has run its time, so that one request may test whether the fault has gone.
    pub fn allows_trial(&self, now: Moment) -> bool {
        self.ejection.as_ref().is_some_and(|ejection| now >= ejection.until)
    }

    /// A trial renews the ejection in advance, so that no second request follows it.
    pub fn dispatched(&mut self, now: Moment) {
        if let Some(ejection) = self.ejection.as_mut().filter(|ejection| now >= ejection.until) {
            ejection.length = (ejection.length * 2).min(LONGEST_EJECTION);
            ejection.until = now + ejection.length;
        }
    }

    pub fn served(&mut self) {
        (self.faults, self.lone_errors, self.ejection) = (self.faults << 1, 0, None);
    }

    /// It gave a server error, and no other backend showed whether the request was valid.
    pub fn erred_alone(&mut self, now: Moment) {
        /// A client may send a run of bad requests. A longer run with no success is the backend's.
        const MAX_LONE_ERRORS: u32 = 16;
        self.lone_errors = self.lone_errors.saturating_add(1);
        if self.lone_errors > MAX_LONE_ERRORS {
            self.faulted(now);
        }
    }

    pub fn faulted(&mut self, now: Moment) {
        /// One or two faults in a row happen to a healthy backend.
        const CONSECUTIVE_FAULTS_TO_EJECT: u32 = 3;
        /// Of the last 16 requests. It catches a backend that fails often, but not every time.
        const RECENT_FAULTS_TO_EJECT: u32 = 6;
        self.faults = self.faults << 1 | 1;
        if self.faults.trailing_ones() >= CONSECUTIVE_FAULTS_TO_EJECT
            || self.faults.count_ones() >= RECENT_FAULTS_TO_EJECT
        {
            self.ejection
                .get_or_insert(Ejection { until: now + FIRST_EJECTION, length: FIRST_EJECTION });
        }
    }

    pub fn probe_passed(&mut self) {
        // After a restart, the old process's faults no longer count.
        if !self.is_reachable {
            *self = Self::default();
        }
        self.is_reachable = true;
        self.probe_timeouts = 0;
    }

    /// A burst of requests delays probes, so a timeout counts only if no output came either.
    pub fn probe_timed_out(&mut self, had_output: bool) {
        /// A single timeout may be a lost packet or a pause.
        const TIMEOUTS_TO_GO_DOWN: u32 = 2;
        self.probe_timeouts = if had_output { 0 } else { self.probe_timeouts.saturating_add(1) };
        self.is_reachable &= self.probe_timeouts < TIMEOUTS_TO_GO_DOWN;
    }

    pub fn went_down(&mut self) {
        self.is_reachable = false;
    }
}
