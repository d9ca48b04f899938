//! Figures by concurrency. It walks back through time, so it holds only the requests in flight.
//!
//! A request's output counts at whichever levels it was produced under, evenly from its first token
//! to its end. The request itself, with its latencies, belongs to its own mean level.

use std::collections::BinaryHeap;
use std::time::{Duration, UNIX_EPOCH};

use tailwise_core::Record;
use tailwise_store::journal::Part;

use crate::selection::end;
use crate::tally::Tally;
use crate::{Key, Row};

const CLOCK_STEP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Levels {
    Each,
    /// 1, 2, 3, 4, 5-6, 7-8, 9-12, 13-16 and so on, with bounded memory for each.
    Banded,
}

pub(crate) struct Sweep {
    levels: Levels,
    /// In microseconds since 1970.
    now: i64,
    /// The times still to be passed, and which request begins there or has its first token.
    events: BinaryHeap<(i64, bool, usize)>,
    running: Vec<Option<Running>>,
    vacant: Vec<usize>,
    level: u32,
    /// Tokens a microsecond.
    rate: f64,
    request_micros: f64,
    cells: Vec<Cell>,
}

struct Running {
    record: Box<Record>,
    rate: f64,
    /// The time and `request_micros` when it ended.
    at_end: (i64, f64),
}

#[derive(Default)]
pub(crate) struct Cell {
    pub tally: Tally,
    micros: f64,
    request_micros: f64,
    tokens: f64,
}

impl Sweep {
    pub fn new(levels: Levels) -> Self {
        Self {
            levels,
            now: i64::MAX,
            events: BinaryHeap::new(),
            running: Vec::new(),
            vacant: Vec::new(),
            level: 0,
            rate: 0.0,
            request_micros: 0.0,
            cells: Vec::new(),
        }
    }

    /// Records must come from the last to end to the first. One that comes a little late is moved
    /// back in time; a longer step is a clock that was set back, and starts afresh. Failed attempts
    /// and requests that never reached a backend go to level zero. `placed` is told of each earlier
    /// record whose level is now known.
    pub fn add(&mut self, part: Part, mut placed: impl FnMut(&Record, u32)) {
        let record = match part {
            Part::Last(record) => record,
            Part::Failed(record) => return self.cell(0).tally.sums.add_failed_attempt(&record),
        };
        let Some(dispatched) = record.dispatched_after else {
            return self.cell(0).tally.add(&record);
        };
        let micros = |time: Duration| time.as_micros().min(1 << 60) as i64;
        let ended = micros(end(&record).duration_since(UNIX_EPOCH).unwrap_or_default());
        if ended > self.now.saturating_add(micros(CLOCK_STEP)) {
            self.pass_to(i64::MIN, &mut placed);
            self.now = i64::MAX;
        }
        self.pass_to(ended, placed);
        let span = micros(record.e2e.saturating_sub(dispatched)).max(1);
        let first_token = record.ttft.filter(|_| record.tpot.is_some());
        let flowing =
            first_token.map_or(span, |ttft| micros(record.e2e.saturating_sub(ttft)).clamp(1, span));
        let rate = f64::from(record.output_tokens.map_or(0, |count| count.tokens)) / flowing as f64;
        let running = Some(Running { record, rate, at_end: (self.now, self.request_micros) });
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.running.push(None);
            self.running.len() - 1
        });
        self.running[slot] = running;
        self.events.extend([(self.now - flowing, true, slot), (self.now - span, false, slot)]);
        self.level += 1;
        self.rate += rate;
    }

    /// By level, or by band. Those with no requests of their own are left out.
    pub fn finish(mut self, placed: impl FnMut(&Record, u32)) -> Vec<(u32, Cell)> {
        self.pass_to(i64::MIN, placed);
        (0..).zip(self.cells).filter(|(_, cell)| !cell.tally.is_empty()).collect()
    }

    fn pass_to(&mut self, time: i64, mut placed: impl FnMut(&Record, u32)) {
        while let Some(&(at, is_first_token, slot)) =
            self.events.peek().filter(|event| event.0 >= time)
        {
            self.events.pop();
            self.advance(at);
            if is_first_token {
                self.rate -= self.running[slot].as_ref().map_or(0.0, |request| request.rate);
            } else if let Some(Running { record, at_end, .. }) = self.running[slot].take() {
                let mean = (self.request_micros - at_end.1) / (at_end.0 - at) as f64;
                let level = (mean.round() as u32).max(1);
                self.cell(level).tally.add(&record);
                placed(&record, level);
                self.vacant.push(slot);
                self.level -= 1;
            }
        }
        self.advance(time.min(self.now));
    }

    fn advance(&mut self, to: i64) {
        let from = std::mem::replace(&mut self.now, to);
        if self.level == 0 {
            // Reset while nothing runs, so that rounding errors do not build up over a long
            // journal.
            (self.rate, self.request_micros) = (0.0, 0.0);
        } else if from > to {
            let (micros, level, rate) = ((from - to) as f64, self.level, self.rate.max(0.0));
            self.request_micros += micros * f64::from(level);
            let cell = self.cell(level);
            cell.micros += micros;
            cell.request_micros += micros * f64::from(level);
            cell.tokens += micros * rate;
        }
    }

    fn cell(&mut self, level: u32) -> &mut Cell {
        let is_banded = self.levels == Levels::Banded;
        let index = if is_banded { band(level) } else { level } as usize;
        if index >= self.cells.len() {
            let tally = || if is_banded { Tally::bounded() } else { Tally::default() };
            self.cells.resize_with(index + 1, || Cell { tally: tally(), ..Cell::default() });
        }
        &mut self.cells[index]
    }
}

/// Two bands for each doubling.
pub(crate) fn band(level: u32) -> u32 {
    let Some(below) = level.checked_sub(1).filter(|below| *below >= 4) else { return level };
    let doublings = below.ilog2();
    2 * doublings + 1 + (below >> (doublings - 1) & 1)
}

impl Cell {
    /// Its window is the time spent at the level.
    pub fn row(&mut self, keys: Vec<(Key, Option<String>)>) -> Row {
        let per = |amount: f64, micros: f64| (micros > 0.0).then(|| amount / micros);
        Row {
            output_tokens_per_s: per(self.tokens * 1e6, self.micros),
            per_user_tokens_per_s: per(self.tokens * 1e6, self.request_micros),
            mean_concurrency: per(self.request_micros, self.micros),
            ..self.tally.row(keys)
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn bands_end_at_powers_of_two_and_half_way_between() {
        let ends: Vec<_> =
            (1..70).filter(|level| super::band(level + 1) != super::band(*level)).collect();
        assert_eq!(ends, [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]);
        assert_eq!([4, 5, 7, 9].map(super::band), [4, 5, 6, 7]);
    }
}
