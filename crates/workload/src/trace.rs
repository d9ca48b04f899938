//! Requests as lengths, arrival times and prefix structure, with no text.

mod format;
mod generate;
mod read;
mod recorded;
mod rows;

use std::time::Duration;

pub use format::TimeUnit;
pub use generate::Pattern;
pub use read::{Excerpt, Reading, TraceError};
pub use recorded::Recording;

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub block_tokens: u32,
    /// In order of arrival.
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub at: Duration,
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// One for each block of the input, the last perhaps partial. Equal ids mean an equal prefix.
    pub block_ids: Vec<u64>,
}

impl Trace {
    /// The first `count` calls whose input and output fit `context`. Dropping calls at random
    /// would destroy the reuse of prefixes.
    pub fn first_fitting(mut self, count: usize, context: u32) -> Self {
        self.calls.retain(|call| call.input_tokens.saturating_add(call.output_tokens) <= context);
        self.calls.truncate(count);
        self
    }

    /// Spreads calls that share a coarse timestamp over the gap to the next timestamp.
    pub fn scattered(mut self, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut batches: Vec<_> = self.calls.chunk_by_mut(|a, b| a.at == b.at).collect();
        let mut gap = Duration::ZERO;
        for index in 0..batches.len() {
            let start = batches[index][0].at;
            gap = batches.get(index + 1).map_or(gap, |next| next[0].at - start);
            if batches[index].len() > 1 {
                let mut offsets: Vec<_> =
                    batches[index].iter().map(|_| gap.mul_f64(rng.f64())).collect();
                offsets.sort_unstable();
                batches[index].iter_mut().zip(offsets).for_each(|(call, offset)| call.at += offset);
            }
        }
        self
    }

    /// Calls a second, as [`Self::at_rate`] counts them; one if they all come at once.
    pub fn rate(&self) -> f64 {
        match &self.calls[..] {
            [first, .., last] if last.at > first.at => {
                self.calls.len() as f64 / (last.at - first.at).as_secs_f64()
            }
            _ => 1.0,
        }
    }

    /// Starts at zero, with time scaled to a mean of `rate` calls a second. Bursts keep their shape.
    pub fn at_rate(&self, rate: f64) -> Self {
        let mut scaled = self.clone();
        if let [first, .., last] = &self.calls[..] {
            let span = (last.at - first.at).as_secs_f64().max(f64::MIN_POSITIVE);
            let wanted = self.calls.len() as f64 / rate;
            for call in &mut scaled.calls {
                let seconds = (call.at - first.at).as_secs_f64() / span * wanted;
                call.at = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
            }
        }
        scaled
    }
}
