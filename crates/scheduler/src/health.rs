//! Whether a backend should get traffic, from probes and from the traffic itself.

use std::time::Duration;

use tailwise_core::Moment;

const FAULTS_TO_EJECT: u32 = 3;
/// Of its last 16 requests, for one that fails only now and then.
const RECENT_FAULTS_TO_EJECT: u32 = 6;
/// This many errors in a row are forgiven, if no other backend could show the requests to be sound.
const DOUBTS_FORGIVEN: u32 = 16;
const TIMEOUTS_TO_GO_DOWN: u32 = 2;
const FIRST_EJECTION: Duration = Duration::from_secs(2);
const LONGEST_EJECTION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// It answers probes and fails requests. It is used only if nothing else is up.
    Ejected,
    Down,
}

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    reachable: bool,
    probe_timeouts: u32,
    /// A bit for each of its last requests, the newest lowest, set if it failed.
    faults: u16,
    doubts: u32,
    ejection: Option<Ejection>,
}

#[derive(Debug)]
struct Ejection {
    until: Moment,
    length: Duration,
}

impl Breaker {
    pub fn health(&self) -> Health {
        match (self.reachable, &self.ejection) {
            (false, _) => Health::Down,
            (true, Some(_)) => Health::Ejected,
            (true, None) => Health::Up,
        }
    }

    /// An ejection has run its time, and one request may find out whether the fault has gone.
    pub fn allows_trial(&self, now: Moment) -> bool {
        self.ejection.as_ref().is_some_and(|ejection| now >= ejection.until)
    }

    pub fn dispatched(&mut self, now: Moment) {
        if let Some(ejection) = self.ejection.as_mut().filter(|ejection| now >= ejection.until) {
            ejection.length = (ejection.length * 2).min(LONGEST_EJECTION);
            ejection.until = now + ejection.length;
        }
    }

    pub fn served(&mut self) {
        (self.faults, self.doubts, self.ejection) = (self.faults << 1, 0, None);
    }

    pub fn doubted(&mut self, now: Moment) {
        self.doubts = self.doubts.saturating_add(1);
        if self.doubts > DOUBTS_FORGIVEN {
            self.faulted(now);
        }
    }

    pub fn faulted(&mut self, now: Moment) {
        self.faults = self.faults << 1 | 1;
        if self.faults.trailing_ones() >= FAULTS_TO_EJECT
            || self.faults.count_ones() >= RECENT_FAULTS_TO_EJECT
        {
            self.ejection
                .get_or_insert(Ejection { until: now + FIRST_EJECTION, length: FIRST_EJECTION });
        }
    }

    pub fn probe_passed(&mut self) {
        // After a restart, the old process's faults no longer count.
        if !self.reachable {
            *self = Self::default();
        }
        self.reachable = true;
        self.probe_timeouts = 0;
    }

    /// A burst delays probes, so a timeout counts only if nothing else came either.
    pub fn probe_timed_out(&mut self, traffic_flowed: bool) {
        self.probe_timeouts =
            if traffic_flowed { 0 } else { self.probe_timeouts.saturating_add(1) };
        self.reachable &= self.probe_timeouts < TIMEOUTS_TO_GO_DOWN;
    }

    pub fn went_down(&mut self) {
        self.reachable = false;
    }
}
