use std::time::Duration;

use serde::Serialize;
use tailwise_core::Gaps;
use utoipa::ToSchema;

use crate::sorted_runs::SortedRuns;

/// In milliseconds; all `None` if nothing was observed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ToSchema)]
pub struct Latency {
    pub mean: Option<f64>,
    pub p50: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
}

impl Latency {
    /// `micros_at` gives the value of each rank, counted from 0 in rising order.
    fn of(count: u64, total_micros: u128, mut micros_at: impl FnMut(u64) -> f64) -> Self {
        let Some(last) = count.checked_sub(1) else { return Self::default() };
        let mut percentile = |percent: u64| {
            // Linear interpolation, as in NumPy. The rank is in whole hundredths to avoid rounding
            // error.
            let (rank, hundredths) = (last * percent / 100, last * percent % 100);
            let (below, above) = (micros_at(rank), micros_at(last.min(rank + 1)));
            Some((below * 100.0 + (above - below) * hundredths as f64) / 100_000.0)
        };
        Self {
            mean: Some(total_micros as f64 / (count as f64 * 1000.0)),
            p50: percentile(50),
            p95: percentile(95),
            p99: percentile(99),
        }
    }
}

/// With bounded memory, samples move into a histogram once there are more than this.
const MOST_KEPT: usize = 4096;

/// Every value of one latency, for exact percentiles.
#[derive(Default)]
pub(crate) struct Samples {
    /// Microseconds. Four bytes reach 71 minutes, and halve a large report's memory.
    usual: SortedRuns,
    longer: Vec<Duration>,
    total_micros: u128,
    /// `Some` if memory is bounded. Percentiles are exact until samples are moved here.
    histogram: Option<PooledGaps>,
    /// From rollups. It stays sparse until the end, as a report may have thousands of groups.
    rolled_up: Gaps,
}

impl Samples {
    pub fn bounded() -> Self {
        Self { histogram: Some(PooledGaps::default()), ..Self::default() }
    }

    pub fn len(&self) -> u64 {
        (self.usual.len() + self.longer.len()) as u64
            + self.histogram.as_ref().map_or(0, PooledGaps::len)
            + self.rolled_up.buckets().iter().map(|(_, count)| u64::from(*count)).sum::<u64>()
    }

    pub fn add(&mut self, sample: Option<Duration>) {
        let Some(sample) = sample else { return };
        self.total_micros += sample.as_micros();
        match sample.as_micros().try_into() {
            Ok(micros) => self.usual.push(micros),
            Err(_) => self.longer.push(sample),
        }
        if self.usual.len() > MOST_KEPT {
            self.spill();
        }
    }

    pub fn add_histogram(&mut self, samples: &Gaps) {
        self.total_micros += samples.total().as_micros();
        self.rolled_up.add(samples);
    }

    fn spill(&mut self) {
        let Some(histogram) = &mut self.histogram else { return };
        let usual = self.usual.drain().map(|micros| Duration::from_micros(micros.into()));
        usual
            .chain(self.longer.drain(..))
            .for_each(|latency| histogram.count(Gaps::bucket_for(latency).into(), 1));
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.usual.absorb(other.usual);
        self.longer.append(&mut other.longer);
        self.total_micros += other.total_micros;
        self.rolled_up.add(&other.rolled_up);
        if let Some(more) = other.histogram {
            self.histogram.get_or_insert_default().absorb(more);
        }
    }

    pub fn summary(&mut self) -> Latency {
        if !self.rolled_up.buckets().is_empty() {
            self.histogram.get_or_insert_default().add(&std::mem::take(&mut self.rolled_up));
        }
        if self.histogram.as_ref().is_some_and(|histogram| histogram.len() > 0) {
            self.spill();
            let mean = Some(self.total_micros as f64 / (self.len() as f64 * 1000.0));
            return Latency {
                mean,
                ..self.histogram.as_ref().map(PooledGaps::summary).unwrap_or_default()
            };
        }
        let count = self.usual.len() + self.longer.len();
        Latency::of(count as u64, self.total_micros, |rank| {
            match (rank as usize).checked_sub(self.usual.len()) {
                None => f64::from(self.usual.nth_smallest(rank as usize)),
                Some(rank) => self.longer.select_nth_unstable(rank).1.as_micros() as f64,
            }
        })
    }
}

/// The gaps of many streams in one histogram.
#[derive(Default)]
pub(crate) struct PooledGaps {
    /// By bucket, up to the highest one seen.
    counts: Vec<u64>,
    total_micros: u128,
}

impl PooledGaps {
    pub fn len(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn add(&mut self, gaps: &Gaps) {
        let Some(&(highest, _)) = gaps.buckets().last() else { return };
        self.count(highest.into(), 0);
        for &(bucket, count) in gaps.buckets() {
            self.counts[usize::from(bucket)] += u64::from(count);
        }
        self.total_micros += gaps.total().as_micros();
    }

    pub fn absorb(&mut self, other: Self) {
        for (bucket, count) in other.counts.into_iter().enumerate().rev() {
            self.count(bucket, count);
        }
        self.total_micros += other.total_micros;
    }

    fn count(&mut self, bucket: usize, count: u64) {
        if bucket >= self.counts.len() {
            self.counts.resize(bucket + 1, 0);
        }
        self.counts[bucket] += count;
    }

    pub fn summary(&self) -> Latency {
        Latency::of(self.len(), self.total_micros, |rank| {
            let mut passed = 0;
            let buckets_below = self.counts.iter().take_while(|&count| {
                passed += count;
                passed <= rank
            });
            Gaps::value_of(buckets_below.count() as u16).as_micros() as f64
        })
    }
}
