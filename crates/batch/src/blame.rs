//! Tells whether an error is a line's own. A line that is blamed is never sent again, so a wrong
//! key or a broken fleet must not look like a file of bad lines.

use crate::input::Job;

/// A line gets its server error after this many, each of which the gateway has retried too.
const MAX_FAULTS: u8 = 3;
/// So many lines may be bad in a file of any size; in a large one, one in [`FEW_ONE_IN`].
const FEW_LINES: usize = 8;
const FEW_ONE_IN: usize = 10;

pub(crate) struct Blame {
    /// The most lines that can fail alike by their own fault.
    few: usize,
    has_worked: bool,
    /// Unanswered lines that have had a server error.
    faulted: usize,
    faults_in_a_row: usize,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Fault {
    OfLine,
    OfFleet,
    Unclear,
}

impl Blame {
    /// An earlier run may have had another key, so its successes vouch only for a few last lines.
    pub fn new(lines: usize, left: usize, succeeded_earlier: usize) -> Self {
        let few = FEW_LINES.max(lines / FEW_ONE_IN);
        let has_worked = succeeded_earlier > 0 && left <= few;
        Self { few, has_worked, faulted: 0, faults_in_a_row: 0 }
    }

    /// Whether the URL, the key and the fleet are known to serve this file.
    pub fn has_worked(&self) -> bool {
        self.has_worked
    }

    pub fn answered(&mut self, job: &Job, is_error: bool) {
        self.faulted -= usize::from(job.faults.is_some());
        if !is_error {
            (self.has_worked, self.faults_in_a_row) = (true, 0);
        }
    }

    /// Judges a server error. `faults` is the line's [`Job::faults`].
    pub fn fault(&mut self, faults: &mut Option<u8>) -> Fault {
        self.faulted += usize::from(faults.is_none());
        self.faults_in_a_row += 1;
        let faults = faults.get_or_insert(0);
        if self.has_worked && self.faulted <= self.few {
            *faults += 1;
            if *faults == MAX_FAULTS { Fault::OfLine } else { Fault::Unclear }
        } else if self.faults_in_a_row > FEW_LINES {
            Fault::OfFleet
        } else {
            Fault::Unclear
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the last line is told after each of `failing` lines has failed three times.
    fn verdict(mut blame: Blame, failing: usize) -> Fault {
        let mut lines = vec![None; failing];
        (0..failing * 3)
            .map(|turn| blame.fault(&mut lines[turn % failing]))
            .fold(Fault::Unclear, |_, last| last)
    }

    #[test]
    fn only_a_few_lines_of_a_file_that_works_are_blamed() {
        assert_eq!(verdict(Blame::new(1000, 100, 900), 100), Fault::OfLine);
        assert_eq!(verdict(Blame::new(1000, 100, 900), 101), Fault::OfFleet);
        assert_eq!(verdict(Blame::new(1000, 500, 500), 5), Fault::OfFleet);
        assert_eq!(verdict(Blame::new(5, 5, 0), 5), Fault::OfFleet);
        assert_eq!(verdict(Blame::new(5, 1, 4), 1), Fault::OfLine);
    }
}
