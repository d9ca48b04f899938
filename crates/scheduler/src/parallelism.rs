//! How many requests a backend runs at once.
//!
//! A presumed count would confirm itself if it were a cap, so under a backlog one more request is
//! sent now and then, and the count rises when requests are seen to overlap.

use std::time::Duration;

use tailwise_core::Moment;

use crate::Slots;

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Room {
    Free,
    /// Taken only when no backend has a free slot.
    Doubtful,
    Full,
}

#[derive(Debug, Default)]
pub(crate) struct Parallelism {
    pub declared: Slots,
    proven: u32,
    next_probe: Moment,
    pause: Duration,
}

impl Parallelism {
    pub fn slots(&self) -> Option<u32> {
        match self.declared {
            Slots::Unknown => None,
            Slots::Known(slots) => Some(slots),
            Slots::Presumed(slots) => Some(slots.max(self.proven)),
        }
    }

    pub fn is_presumed(&self) -> bool {
        matches!(self.declared, Slots::Presumed(_))
    }

    pub fn room(&self, now: Moment, in_flight: u32) -> Room {
        match self.slots() {
            Some(slots) if in_flight == slots && self.is_presumed() && now >= self.next_probe => {
                Room::Doubtful
            }
            Some(slots) if in_flight >= slots => Room::Full,
            _ => Room::Free,
        }
    }

    pub fn probed(&mut self, now: Moment) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.next_probe = now + self.pause;
    }

    pub fn saw_at_once(&mut self, requests: u32) {
        if self.slots().is_some_and(|slots| requests > slots) {
            *self = Self { declared: self.declared, proven: requests, ..Self::default() };
        }
    }

    pub fn forget(&mut self) {
        *self = Self { declared: self.declared, ..Self::default() };
    }
}
