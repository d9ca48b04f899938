//! How many requests a backend runs at once.
//!
//! A presumed count would confirm itself if it were a cap, so under a backlog one more request is
//! sent now and then, and the count rises when requests are seen to overlap. An engine that tells
//! no count is presumed to have one once requests are seen to queue behind it.

use std::time::Duration;

use tailwise_core::Moment;

use crate::Slots;

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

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
    /// Zero until something has been seen.
    pub learnt: u32,
    /// How many were running the last two times that a request had to wait in the engine.
    queued_behind: [u32; 2],
    /// The most streams that lately moved together, and until when that counts.
    proven: (u32, Moment),
    next_probe: Moment,
    pause: Duration,
}

impl Parallelism {
    pub fn slots(&self) -> Option<u32> {
        match self.declared {
            Slots::Unknown => (self.learnt > 0).then_some(self.learnt),
            Slots::Known(slots) => Some(slots),
            Slots::Presumed(slots) => Some(slots.max(self.learnt)),
        }
    }

    pub fn is_presumed(&self) -> bool {
        self.slots().is_some() && !matches!(self.declared, Slots::Known(_))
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
            let Self { declared, proven, .. } = *self;
            *self = Self { declared, proven, learnt: requests, ..Self::default() };
        }
    }

    pub fn saw_streaming(&mut self, now: Moment, streams: u32) {
        if streams >= self.proven.0 || now >= self.proven.1 {
            self.proven = (streams, now + LONGEST_PAUSE);
        }
        self.saw_at_once(streams);
    }

    /// A request started only when another ended, and `running` then ran. A full KV memory does
    /// that too, but not at the same count three times in a row.
    pub fn saw_queueing(&mut self, now: Moment, running: u32) {
        let before = self.queued_behind;
        self.queued_behind = [running, before[0]];
        let is_consistent = before == [running; 2] && running >= self.proven.0;
        if is_consistent && (self.slots().is_none() || running < self.learnt) {
            self.learnt = running;
            self.probed(now);
        }
    }

    pub fn forget(&mut self) {
        *self = Self { declared: self.declared, ..Self::default() };
    }
}
