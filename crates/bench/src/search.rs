//! The search for the highest rate that holds the SLO and lasts.
//!
//! Short runs double or halve the rate, and then bisect. The highest that passes has often been
//! lucky, so a long run with other arrivals must confirm it, or else a lower one.

use indicatif::HumanDuration;
use serde::{Deserialize, Serialize};
use tailwise_core::Slo;
use tailwise_workload::Trace;

use crate::queue;
use crate::results::{Run, Sample};
use crate::runner::{Benchmark, Runner};
use crate::spec::duration;

/// The default number of requests in a short run.
const REQUESTS: u32 = 500;
/// A search starts at the rate that would keep this many requests in flight.
const FIRST_CONCURRENCY: f64 = 8.0;
/// With fewer requests than this, a run hardly shows whether its queue grows.
const FEW_REQUESTS: usize = 100;
const PRECISION: f64 = 1.05;
const MAX_PROBES: u32 = 16;
/// How many times it halves the first rate before it gives up.
const MAX_HALVINGS: u32 = 5;

/// A long run has this many times the requests of a short one.
const LONG_RUN_FACTOR: usize = 4;
/// A long run also lasts this many times as long as one reply, so that the engine is full for most
/// of it.
const REPLY_LENGTHS: f64 = 10.0;
/// Past this many requests, a run is long enough as it is.
const LONG_ENOUGH: usize = 50_000;
/// A long run may have this share of the misses that the SLO allows.
const SHARE_OF_MISSES: f64 = 0.5;
/// The reported rate is the long run's divided by this. Near capacity, misses come in rare bursts,
/// and one run may happen to have none.
const MARGIN: f64 = 1.08;
/// Each failed long run lowers the rate by a larger step, down to a tenth after this many.
const MAX_LONG_RUNS: i32 = 10;

/// The search of one repeat.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Search {
    pub target: String,
    pub held: Option<f64>,
    /// The lowest rate that failed.
    pub failed: Option<f64>,
    /// The rate of the long run that confirmed `held`.
    pub lasted: Option<f64>,
    probes: u32,
}

impl Search {
    fn next_rate(&self, first: f64) -> Option<f64> {
        Some(rounded(match (self.held, self.failed) {
            _ if self.probes >= MAX_PROBES => return None,
            (None, None) => first,
            (Some(held), None) => held * 2.0,
            (None, Some(failed)) if self.probes <= MAX_HALVINGS => failed / 2.0,
            (Some(held), Some(failed)) if failed / held > PRECISION => (held * failed).sqrt(),
            _ => return None,
        }))
    }

    fn note(&mut self, rate: f64, held: bool) {
        *(if held { &mut self.held } else { &mut self.failed }) = Some(rate);
        self.probes += 1;
    }
}

/// Three digits, so that it reads well and repeats meet at the same rates.
fn rounded(rate: f64) -> f64 {
    let scale = 10f64.powf(2.0 - rate.log10().floor());
    (rate * scale).round() / scale
}

impl<R: Runner> Benchmark<'_, R> {
    pub async fn search(&mut self) -> anyhow::Result<()> {
        for repeat in 0..self.spec.repeats {
            for target in 0..self.spec.targets.len() {
                let blank = self.blank_run(target, repeat);
                let search = self.search_once(&blank, self.seconds_each[target]).await?;
                self.results.searches.push(search);
            }
        }
        Ok(())
    }

    async fn search_once(&mut self, blank: &Run, seconds_each: f64) -> anyhow::Result<Search> {
        let short = self.calls(self.prompts.count(self.spec, REQUESTS), blank.repeat);
        let allowed_wait = Slo::from(self.spec.slo).allowed_wait().as_secs_f64();
        let mut search = Search { target: blank.target.clone(), ..Search::default() };
        let mut reply_seconds = seconds_each;
        while let Some(rate) = search.next_rate(FIRST_CONCURRENCY / seconds_each) {
            let held = self.try_rate(blank, &short, rate, 1.0).await?;
            search.note(rate, held.is_some());
            reply_seconds = held.unwrap_or(reply_seconds);
            // If all arrivals fit within the wait that the SLO allows, the run tests a burst and
            // says nothing of a lasting rate.
            let count = short.calls.len();
            if search.failed.is_none() && count < FEW_REQUESTS && count as f64 / rate < allowed_wait
            {
                break;
            }
        }
        let (Some(mut rate), Some(_)) = (search.held, search.failed) else { return Ok(search) };

        let filling = (REPLY_LENGTHS * reply_seconds * rate) as usize;
        let wanted =
            (LONG_RUN_FACTOR * short.calls.len()).max(filling).max(self.spec.slo.least_requests());
        let count = wanted.min(LONG_ENOUGH).max(short.calls.len());
        let long = self.calls(count, self.spec.repeats + blank.repeat);
        for nth in 1..=MAX_LONG_RUNS {
            if self.try_rate(blank, &long, rate, SHARE_OF_MISSES).await?.is_some() {
                let held = Some(rounded(rate / MARGIN));
                return Ok(Search { held, lasted: Some(rate), ..search });
            }
            search.note(rate, false);
            rate = rounded(rate / PRECISION.powi(nth));
        }
        Ok(Search { held: None, ..search })
    }

    /// If the SLO holds and the queue does not grow, the seconds that a typical reply took. The run
    /// ends as soon as it has too many misses.
    async fn try_rate(
        &mut self,
        blank: &Run,
        trace: &Trace,
        rate: f64,
        share_of_misses: f64,
    ) -> anyhow::Result<Option<f64>> {
        let (slo, count) = (self.spec.slo, trace.calls.len() as f64);
        let allowed = count * (1.0 - slo.percentile / 100.0) * share_of_misses;
        let mut misses_left = (allowed + 1e-9) as i64;
        let goes_on = |sample: &Sample| {
            misses_left -= i64::from(sample.misses(slo.into()));
            misses_left >= 0
        };
        let left =
            format!("about {} left in this run", HumanDuration(duration(count / rate * 1e3)));
        let run = Run { rate: Some(rate), ..blank.clone() };
        let run = self.record(run, trace.at_rate(rate), &left, goes_on).await?;
        let holds = run.complete && !queue::grows(&run.requests);
        Ok(holds.then(|| queue::median(run.requests.iter().map(|sample| sample.e2e_ms / 1e3))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_closes_in_from_either_side_and_gives_up_on_a_hopeless_target() {
        for (capacity, is_found) in [(0.7, true), (9.0, true), (900.0, true), (0.0, false)] {
            let mut search = Search::default();
            while let Some(rate) = search.next_rate(8.0) {
                search.note(rate, rate <= capacity);
            }
            assert_eq!(search.held.is_some_and(|held| capacity / held <= PRECISION), is_found);
        }
    }
}
