//! Starts a run's requests, in an open loop or a closed one.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

pub const MAX_IN_FLIGHT: u32 = 8192;
const LAG_PROBE_PERIOD: Duration = Duration::from_millis(20);
/// Caps send times, since `Trace::at_rate` can give a duration that would overflow an `Instant`.
const LATEST_SEND: Duration = Duration::from_secs(365 * 86_400);

pub enum Schedule {
    /// Each send is due at its offset from `start`, and waits for no reply.
    Open { start: Instant, offsets: Vec<Duration> },
    /// Each client begins another of the `count` sends when its last has ended.
    Closed { clients: u32, count: usize },
}

impl Schedule {
    /// `send` gets an index, the due time in an open loop, and a channel to `observe`. A break
    /// cancels the rest. Also returns how late timers fired, which shows a lack of CPU.
    pub async fn run<S: Send + 'static, F: Future<Output = ()> + Send + 'static>(
        self,
        send: impl Fn(usize, Option<Instant>, UnboundedSender<S>) -> F + Clone + Send + 'static,
        mut observe: impl FnMut(S) -> ControlFlow<()>,
    ) -> (ControlFlow<()>, Lag) {
        let (sender, mut samples) = mpsc::unbounded_channel();
        let _tasks = self.spawn(move |index, due| send(index, due, sender.clone()));
        let (mut probe, mut lags) = (interval(LAG_PROBE_PERIOD), Vec::new());
        // Missed ticks all fire after a stall, so a longer stall gives more late samples.
        probe.set_missed_tick_behavior(MissedTickBehavior::Burst);
        loop {
            tokio::select! {
                tick = probe.tick() => lags.push(tick.elapsed()),
                sample = samples.recv() => match sample.map(&mut observe) {
                    Some(ControlFlow::Continue(())) => {}
                    end => return (end.unwrap_or(ControlFlow::Continue(())), Lag::of(lags)),
                },
            }
        }
    }

    fn spawn<F: Future<Output = ()> + Send + 'static>(
        self,
        send: impl Fn(usize, Option<Instant>) -> F + Clone + Send + 'static,
    ) -> JoinSet<()> {
        match self {
            Self::Open { start, offsets } => JoinSet::from_iter([async move {
                let mut in_flight = JoinSet::new();
                for (index, offset) in offsets.into_iter().enumerate() {
                    let due = start + offset.min(LATEST_SEND);
                    sleep_until(due).await;
                    while in_flight.try_join_next().is_some() {}
                    // Waiting here makes the next send late, which its sender reports.
                    if in_flight.len() >= MAX_IN_FLIGHT as usize {
                        in_flight.join_next().await;
                    }
                    in_flight.spawn(send(index, Some(due)));
                }
                in_flight.join_all().await;
            }]),
            Self::Closed { clients, count } => {
                let next = Arc::new(AtomicUsize::new(0));
                let client = |_| {
                    let (next, send) = (next.clone(), send.clone());
                    async move {
                        while let index = next.fetch_add(1, Ordering::Relaxed)
                            && index < count
                        {
                            send(index, None).await;
                        }
                    }
                };
                (0..clients).map(client).collect()
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lag {
    pub p99: Duration,
    pub worst: Duration,
}

impl Lag {
    pub fn of(mut samples: Vec<Duration>) -> Self {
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
