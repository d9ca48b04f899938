//! How many requests a backend runs at once.
//!
//! A guessed slot count would confirm itself if it were a hard cap. So under a backlog one extra
//! request is sent now and then, as a probe, and the count rises when requests are seen to overlap.
//! An engine that states no count is given one once requests are seen or said to queue inside it.

use std::time::Duration;

use tailwise_core::Moment;

/// What is known of a backend's slot count before any request is seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slots {
    #[default]
    Unknown,
    /// Configured or discovered: a hard cap.
    Known(u32),
    /// The engine's default, which is raised when it is seen to run more at once.
    Presumed(u32),
}

/// Whether a backend can take another request, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Room {
    Free,
    /// It is used only when no backend has a free slot.
    Uncertain,
    Full,
}

#[derive(Debug, Default)]
pub(crate) struct Parallelism {
    pub declared: Slots,
    /// The slot count that was observed; zero until there is one.
    pub learnt: u32,
    /// That count rests on the engine's report of a queue, and on nothing else.
    is_from_report: bool,
    /// How many requests were running the last two times that one had to wait in the engine.
    queued_behind: [u32; 2],
    peak: Peak,
    next_probe: Moment,
    probe_interval: Duration,
}

/// The most streams that were lately seen to advance together.
#[derive(Clone, Copy, Debug, Default)]
struct Peak {
    streams: u32,
    expires: Moment,
}

impl Parallelism {
    pub fn slots(&self) -> Option<u32> {
        match self.declared {
            Slots::Unknown => (self.learnt > 0).then_some(self.learnt),
            Slots::Known(slots) => Some(slots),
            Slots::Presumed(slots) => Some(slots.max(self.learnt)),
        }
    }

    /// Whether there is a slot count, and it is only a guess.
    pub fn is_presumed(&self) -> bool {
        self.slots().is_some() && !matches!(self.declared, Slots::Known(_))
    }

    /// Whether the count is a guess that timings alone may raise. They can mislead, so they do not
    /// overrule an engine's report.
    pub fn is_inferred(&self) -> bool {
        self.is_presumed() && !self.is_from_report
    }

    pub fn room(&self, now: Moment, in_flight: u32) -> Room {
        match self.slots() {
            Some(slots) if in_flight == slots && self.is_presumed() && now >= self.next_probe => {
                Room::Uncertain
            }
            Some(slots) if in_flight >= slots => Room::Full,
            _ => Room::Free,
        }
    }

    /// Backs off exponentially, since a probe that finds no slot makes its request wait.
    pub fn postpone_probe(&mut self, now: Moment) {
        const MIN_INTERVAL: Duration = Duration::from_secs(5);
        const MAX_INTERVAL: Duration = Duration::from_secs(60);
        self.probe_interval = (self.probe_interval * 2).clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.next_probe = now + self.probe_interval;
    }

    /// A request has begun beside `others`, without waiting for one of them to end. If it was a probe,
    /// it may have been too brief to be seen, so there is no reason to put the next one off.
    pub fn began_beside(&mut self, others: u32) {
        if self.slots().is_some_and(|slots| others >= slots) {
            (self.next_probe, self.probe_interval) = Default::default();
        }
    }

    /// This many requests are known to have run at once.
    pub fn saw_at_once(&mut self, requests: u32) {
        if self.slots().is_some_and(|slots| requests > slots) {
            let Self { declared, peak, .. } = *self;
            // An engine's slots do not change, so its queue had some other cause.
            let learnt = if self.is_from_report { 0 } else { requests };
            *self = Self { declared, peak, learnt, ..Self::default() };
        }
    }

    /// This many streams advanced between two samples.
    pub fn saw_streaming(&mut self, now: Moment, streams: u32) {
        /// A peak rules out a lower slot count for this long. After that the engine may have changed.
        const PEAK_LIFETIME: Duration = Duration::from_secs(60);
        if streams >= self.peak.streams || now >= self.peak.expires {
            self.peak = Peak { streams, expires: now + PEAK_LIFETIME };
        }
        self.saw_at_once(streams);
    }

    /// The engine says that it runs this many requests, and whether others wait for a slot.
    pub fn saw_report(&mut self, now: Moment, running: u32, is_full: bool) {
        self.saw_streaming(now, running);
        if is_full && running > 0 && running >= self.peak.streams && self.slots().is_none() {
            (self.learnt, self.is_from_report) = (running, true);
            self.postpone_probe(now);
        }
    }

    /// A request started only when another ended, and `running` requests then ran. Full KV memory
    /// has the same effect, but not at the same count three times in a row.
    pub fn saw_queueing(&mut self, now: Moment, running: u32) {
        let before = self.queued_behind;
        self.queued_behind = [running, before[0]];
        let is_consistent = before == [running; 2] && running >= self.peak.streams;
        if is_consistent && (self.slots().is_none() || running < self.learnt) {
            (self.learnt, self.is_from_report) = (running, false);
            self.postpone_probe(now);
        }
    }

    pub fn forget(&mut self) {
        *self = Self { declared: self.declared, ..Self::default() };
    }
}
