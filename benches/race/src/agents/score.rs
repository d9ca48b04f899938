//! A run's turns as figures.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailwise_workload::Turn;

use crate::score::Slo;

/// A whole context takes 9 s to prefill on an idle engine.
pub const SLO: Slo = Slo { ttft: Duration::from_secs(15), tpot: Duration::from_millis(100) };

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub turns_per_s: f64,
    pub median_ttft_s: f64,
    /// A turn that the run's end cut short is judged only if it had already missed.
    pub inside_slo_share: f64,
    /// This and the failures are of the whole run, warm-up included.
    pub longest_ttft_s: f64,
    /// Turns that had to be sent again.
    pub failed: usize,
    pub first_failure: Option<String>,
}

impl Score {
    /// `counted` reaches from the end of the warm-up to the end of the run.
    pub fn of(turns: &[Turn], counted: Range<Duration>) -> Self {
        let warm = || turns.iter().filter(|turn| turn.ended >= counted.start);
        let ttft_s = |turn: &Turn| turn.ttft.as_secs_f64();
        let answered = warm().filter(|turn| turn.tpot.is_some()).count();
        let missed = warm().filter(|turn| has_missed(turn)).count();
        let met = warm().filter(|turn| turn.tpot.is_some() && !has_missed(turn)).count();
        let failures = || turns.iter().filter_map(|turn| turn.failure.as_ref());
        Self {
            turns_per_s: answered as f64 / (counted.end - counted.start).as_secs_f64(),
            median_ttft_s: median(warm().map(ttft_s)),
            inside_slo_share: met as f64 / (met + missed).max(1) as f64,
            longest_ttft_s: turns.iter().map(ttft_s).fold(0.0, f64::max),
            failed: failures().count(),
            first_failure: failures().next().map(ToString::to_string),
        }
    }
}

fn has_missed(turn: &Turn) -> bool {
    turn.failure.is_some() || turn.ttft > SLO.ttft || turn.tpot.is_some_and(|tpot| tpot > SLO.tpot)
}

/// Zero for no values.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut sorted: Vec<_> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return 0.0 };
    sorted[last / 2].midpoint(sorted[last.div_ceil(2)])
}

#[cfg(test)]
mod tests {
    use tailwise_workload::Failure;

    use super::*;

    fn turn(ended_s: u64, ttft_s: u64, tpot_ms: Option<u64>) -> Turn {
        let [ended, ttft] = [ended_s, ttft_s].map(Duration::from_secs);
        Turn { ended, ttft, tpot: tpot_ms.map(Duration::from_millis), failure: None }
    }

    fn score(turns: &[Turn]) -> Score {
        Score::of(turns, Duration::from_secs(100)..Duration::from_secs(400))
    }

    #[test]
    fn a_late_slow_or_resent_turn_is_throughput_but_misses_the_slo() {
        let resent = Turn { failure: Some(Failure::Broken("cut".into())), ..turn(200, 3, Some(9)) };
        let [met, late, slow] =
            [(15, 100), (16, 9), (1, 101)].map(|(ttft, tpot)| turn(200, ttft, Some(tpot)));
        let expected = Score {
            turns_per_s: 4.0 / 300.0,
            median_ttft_s: 9.0,
            inside_slo_share: 0.25,
            longest_ttft_s: 16.0,
            failed: 1,
            first_failure: Some("cut".into()),
        };
        assert_eq!(score(&[met, late, slow, resent]), expected);
    }

    #[test]
    fn a_turn_that_still_waits_is_judged_once_it_is_late() {
        let score = score(&[turn(200, 1, Some(9)), turn(400, 2, None), turn(400, 390, None)]);
        assert_eq!([score.turns_per_s, score.inside_slo_share], [1.0 / 300.0, 0.5]);
        assert_eq!([score.median_ttft_s, score.longest_ttft_s], [2.0, 390.0]);
    }

    #[test]
    fn the_warm_up_shows_only_in_the_longest_wait_and_the_failures() {
        let cold = Turn { failure: Some(Failure::Broken("cut".into())), ..turn(99, 80, Some(9)) };
        let score = score(&[cold, turn(100, 1, Some(9))]);
        assert_eq!([score.turns_per_s, score.inside_slo_share], [1.0 / 300.0, 1.0]);
        assert_eq!((score.median_ttft_s, score.longest_ttft_s, score.failed), (1.0, 80.0, 1));
    }
}
