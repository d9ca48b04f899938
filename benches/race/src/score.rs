//! Judges a run's requests against the SLO.

use std::ops::ControlFlow;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailwise_workload::{Failure, Timing};

#[derive(Clone, Copy, Debug)]
pub struct Slo {
    pub ttft: Duration,
    pub tpot: Duration,
}

impl Slo {
    pub fn at_speed(speed: f64) -> Self {
        Self {
            ttft: Duration::from_secs(3).div_f64(speed),
            tpot: Duration::from_millis(100).div_f64(speed),
        }
    }
}

/// A miss counts under its first cause only.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    /// The requests after the warm-up, sent or not.
    pub scored: usize,
    pub met: usize,
    pub failed: usize,
    pub late_ttft: usize,
    pub late_tpot: usize,
    pub first_failure: Option<String>,
}

impl Score {
    /// Breaks once more than the share `give_up` has missed.
    pub fn add(
        &mut self,
        result: Result<Timing, Failure>,
        slo: Slo,
        give_up: f64,
    ) -> ControlFlow<()> {
        match result {
            Ok(timing) if timing.ttft > slo.ttft => self.late_ttft += 1,
            Ok(timing) if timing.tpot > slo.tpot => self.late_tpot += 1,
            Ok(_) => self.met += 1,
            Err(failure) => {
                self.failed += 1;
                self.first_failure.get_or_insert_with(|| failure.to_string());
            }
        }
        match self.missed() as f64 > give_up * self.scored as f64 {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    fn missed(&self) -> usize {
        self.failed + self.late_ttft + self.late_tpot
    }

    /// In percent.
    pub fn attainment(&self) -> f64 {
        100.0 - 100.0 * self.missed() as f64 / self.scored.max(1) as f64
    }

    /// Whether the run stopped early, so that its attainment is only an upper bound.
    pub fn is_bound(&self) -> bool {
        self.met + self.missed() < self.scored
    }

    pub fn passes(&self) -> bool {
        !self.is_bound() && self.missed() * 100 <= self.scored
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timing(ttft_ms: u64, tpot_ms: u64) -> Result<Timing, Failure> {
        Ok(Timing { ttft: Duration::from_millis(ttft_ms), tpot: Duration::from_millis(tpot_ms) })
    }

    #[test]
    fn misses_of_every_kind_add_up_until_the_run_gives_up() {
        let mut score = Score { scored: 20, ..Score::default() };
        let results =
            [timing(300, 10), timing(301, 1), timing(1, 11), Err(Failure::Broken("cut".into()))];
        let stops = results.map(|result| score.add(result, Slo::at_speed(10.0), 0.1).is_break());
        assert_eq!(stops, [false, false, false, true]);
        assert_eq!([score.met, score.late_ttft, score.late_tpot, score.failed], [1; 4]);
        assert_eq!(score.attainment(), 85.0);
        assert!(score.is_bound() && !score.passes());
    }
}
