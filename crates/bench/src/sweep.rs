//! Runs at the loads that were asked for: their order, where they stop and how long they will take.

use indicatif::HumanDuration;

use crate::Load;
use crate::results::Run;
use crate::runner::{Benchmark, Runner};
use crate::spec::duration;

/// By default a run has this many requests for each client.
const REQUESTS_A_CLIENT: u32 = 8;
const LEAST_REQUESTS: u32 = 16;
const OPEN_LOOP_REQUESTS: u32 = 200;
/// Throughput within this share of the best is the plateau.
pub(crate) const PLATEAU: f64 = 0.9;
/// A sweep stops after this many levels with no gain, since one alone may be noise.
const FLAT_LEVELS: usize = 2;

/// One load on one target.
#[derive(Clone)]
struct Step {
    concurrency: Option<u32>,
    rate: Option<f64>,
    requests: usize,
    repeats_left: u32,
    /// How long its last run took.
    seconds: Option<f64>,
    tokens_per_s: f64,
}

impl<R: Runner> Benchmark<'_, R> {
    /// Targets take turns at each load, and the order flips each time. A machine that drifts then
    /// does so for all alike, and going first is no advantage.
    pub async fn sweep(&mut self) -> anyhow::Result<()> {
        let loads = self.steps();
        let mut steps = vec![loads.clone(); self.spec.targets.len()];
        for repeat in 0..self.spec.repeats {
            for load in 0..loads.len() {
                let mut order: Vec<_> = (0..steps.len()).collect();
                if (repeat as usize + load) % 2 == 1 {
                    order.reverse();
                }
                for target in order {
                    let left = self.time_left(&steps);
                    let own = &mut steps[target];
                    let Some(step) = own.get_mut(load) else { continue };
                    self.take(step, self.blank_run(target, repeat), &left).await?;
                    if self.spec.stops_at_plateau && repeat == 0 && is_flat(&own[..=load]) {
                        own.truncate(load + 1);
                    }
                }
            }
        }
        Ok(())
    }

    fn steps(&self) -> Vec<Step> {
        let step = |concurrency, rate, usual_requests| Step {
            concurrency,
            rate,
            requests: self.prompts.count(self.spec, usual_requests),
            repeats_left: self.spec.repeats,
            seconds: None,
            tokens_per_s: 0.0,
        };
        let closed =
            |level: &u32| step(Some(*level), None, (level * REQUESTS_A_CLIENT).max(LEAST_REQUESTS));
        let open = |rate: f64| step(None, Some(rate), OPEN_LOOP_REQUESTS);
        match &self.spec.load {
            Load::Concurrency(levels) => levels.iter().map(closed).collect(),
            Load::Rate(rates) => rates.iter().copied().map(open).collect(),
            Load::Speed(factors) => {
                factors.iter().map(|factor| open(factor * self.prompts.own_rate())).collect()
            }
            Load::Search => Vec::new(),
        }
    }

    async fn take(&mut self, step: &mut Step, blank: Run, left: &str) -> anyhow::Result<()> {
        let mut trace = self.calls(step.requests, blank.repeat);
        if let Some(rate) = step.rate {
            trace = trace.at_rate(rate);
        }
        let run = Run { concurrency: step.concurrency, rate: step.rate, ..blank };
        let samples = &self.record(run, trace, left, |_| true).await?.requests;
        let ends = samples.iter().map(|sample| (sample.start_ms + sample.e2e_ms) / 1e3);
        let seconds = ends.fold(1e-6, f64::max);
        let tokens: f64 = samples.iter().map(|sample| f64::from(sample.output_tokens)).sum();
        (step.seconds, step.tokens_per_s) = (Some(seconds), tokens / seconds);
        step.repeats_left -= 1;
        Ok(())
    }

    /// A level that is not yet measured is taken to finish requests no faster than the one before.
    fn time_left(&self, steps: &[Vec<Step>]) -> String {
        let (mut total, mut is_measured) = (0.0, true);
        for (steps, &(mut seconds_each)) in steps.iter().zip(&self.seconds_each) {
            for step in steps {
                let requests = step.requests as f64;
                let guess = step.rate.map_or(requests * seconds_each, |rate| requests / rate);
                let seconds = step.seconds.unwrap_or(guess);
                total += seconds * f64::from(step.repeats_left);
                is_measured &= step.seconds.or(step.rate).is_some();
                seconds_each = seconds / requests;
            }
        }
        let hedge = if is_measured { "about" } else { "up to" };
        format!("{hedge} {} left", HumanDuration(duration(total * 1e3)))
    }
}

/// The last levels added nothing to those before them.
fn is_flat(steps: &[Step]) -> bool {
    let best = |steps: &[Step]| steps.iter().map(|step| step.tokens_per_s).reduce(f64::max);
    let (earlier, last) = steps.split_at(steps.len().saturating_sub(FLAT_LEVELS));
    best(earlier).zip(best(last)).is_some_and(|(earlier, last)| earlier >= PLATEAU * last)
}
