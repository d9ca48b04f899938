//! Millions of numbers, of which any rank can be found.
//!
//! They are kept in small runs, since one vector would need twice its size to grow or to merge.

const RUN: usize = 4096;

#[derive(Default)]
pub(crate) struct SortedRuns {
    /// Each is sorted.
    runs: Vec<Vec<u32>>,
    unsorted: Vec<u32>,
    len: usize,
}

impl SortedRuns {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, value: u32) {
        self.unsorted.push(value);
        self.len += 1;
        if self.unsorted.len() == RUN {
            self.close_run();
        }
    }

    pub fn absorb(&mut self, mut other: Self) {
        other.close_run();
        self.runs.append(&mut other.runs);
        self.len += other.len;
    }

    pub fn drain(&mut self) -> impl Iterator<Item = u32> + use<> {
        let Self { runs, unsorted, .. } = std::mem::take(self);
        runs.into_iter().flatten().chain(unsorted)
    }

    /// Counted from 0. It is the largest value that has at most `rank` below it, found bit by bit.
    pub fn nth_smallest(&mut self, rank: usize) -> u32 {
        self.close_run();
        let below = |value: u32| -> usize {
            self.runs.iter().map(|run| run.partition_point(|other| *other < value)).sum()
        };
        let with = |found, bit: u32| Some(found | 1 << bit).filter(|value| below(*value) <= rank);
        (0..u32::BITS).rev().fold(0, |found, bit| with(found, bit).unwrap_or(found))
    }

    fn close_run(&mut self) {
        if !self.unsorted.is_empty() {
            self.unsorted.sort_unstable();
            self.runs.push(std::mem::take(&mut self.unsorted));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_is_that_of_a_sorted_list() {
        let mut rng = fastrand::Rng::with_seed(4);
        let (mut total, mut sorted) = (SortedRuns::default(), vec![0, u32::MAX]);
        sorted.iter().for_each(|value| total.push(*value));
        for count in [1, RUN, 2 * RUN + 7] {
            let mut sorted_runs = SortedRuns::default();
            for value in (0..count).map(|_| rng.u32(..) >> rng.u32(..32)) {
                sorted_runs.push(value);
                sorted.push(value);
            }
            total.absorb(sorted_runs);
        }
        sorted.sort_unstable();
        let ranked: Vec<_> = (0..total.len()).map(|rank| total.nth_smallest(rank)).collect();
        assert_eq!(ranked, sorted);
    }
}
