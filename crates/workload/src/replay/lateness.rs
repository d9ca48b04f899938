//! Whether a replay had the CPU that it needed.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lateness {
    pub sends: Lag,
    /// Of the runtime's timers, which also pace any emulated engine on the same runtime.
    pub timers: Lag,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lag {
    pub p99: Duration,
    pub worst: Duration,
}

impl Lag {
    pub(super) fn of(mut samples: Vec<Duration>) -> Self {
        samples.sort_unstable();
        let p99 = samples.iter().rev().nth(samples.len() / 100);
        Self {
            p99: p99.copied().unwrap_or_default(),
            worst: samples.last().copied().unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_p99_leaves_out_the_worst_hundredth() {
        let lag = Lag::of((1..=200).rev().map(Duration::from_millis).collect());
        assert_eq!((lag.p99.as_millis(), lag.worst.as_millis()), (198, 200));
        assert_eq!(Lag::of(Vec::new()).worst, Duration::ZERO);
    }
}
