//! Sends one run's conversations, in a closed loop or an open one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tailwise_workload::Trace;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep_until};

use crate::exchange::Caller;
use crate::results::{Run, Sample};
use crate::spec::{MAX_IN_FLIGHT, milliseconds};

const LAG_PROBE_PERIOD: Duration = Duration::from_millis(20);
const LATEST_SEND: Duration = Duration::from_secs(365 * 86_400);

/// Adds samples to `run` as they come, so a cancelled run keeps them. It stops early when `goes_on`
/// returns false.
pub(crate) async fn drive(
    caller: Caller,
    trace: Trace,
    run: &mut Run,
    mut goes_on: impl FnMut(&Sample) -> bool,
) {
    let (caller, trace) = (Arc::new(caller), Arc::new(trace));
    let (sender, mut samples) = mpsc::unbounded_channel();
    let mut senders = JoinSet::new();
    if let Some(concurrency) = run.concurrency {
        let next = Arc::new(AtomicUsize::new(0));
        for _ in 0..concurrency {
            let (caller, trace, next, sender) =
                (caller.clone(), trace.clone(), next.clone(), sender.clone());
            senders.spawn(async move {
                let conversations = trace.calls.chunks(caller.spec.turns());
                while let Some(turns) =
                    conversations.clone().nth(next.fetch_add(1, Ordering::Relaxed))
                {
                    caller.converse(turns, None, &sender).await;
                }
            });
        }
        drop(sender);
    } else {
        senders.spawn(open_loop(caller, trace, sender));
    }

    let (mut probe, mut lags) = (interval(LAG_PROBE_PERIOD), Vec::new());
    // Missed ticks all fire after a stall, so a longer stall gives more late samples.
    probe.set_missed_tick_behavior(MissedTickBehavior::Burst);
    loop {
        tokio::select! {
            tick = probe.tick() => lags.push(milliseconds(tick.elapsed()) as f32),
            sample = samples.recv() => {
                let Some(sample) = sample else { break run.complete = true };
                let goes_on = goes_on(&sample);
                run.requests.push(sample);
                if !goes_on {
                    break;
                }
            }
        }
    }
    let p99 = |mut lags: Vec<f32>| {
        lags.sort_unstable_by(|a, b| b.total_cmp(a));
        lags.get(lags.len() / 100).copied().unwrap_or(0.0)
    };
    let sends = run.requests.iter().map(|sample| sample.late_ms as f32).collect();
    run.generator_lag_ms = Some(p99(lags).max(p99(sends)));
}

async fn open_loop(caller: Arc<Caller>, trace: Arc<Trace>, samples: UnboundedSender<Sample>) {
    let (turns, mut in_flight) = (caller.spec.turns(), JoinSet::new());
    for first in (0..trace.calls.len()).step_by(turns) {
        let due = caller.start + trace.calls[first].at.min(LATEST_SEND);
        sleep_until(due).await;
        while in_flight.try_join_next().is_some() {}
        // Waiting here delays the next send, which is reported as the generator's lag.
        if in_flight.len() >= MAX_IN_FLIGHT as usize {
            in_flight.join_next().await;
        }
        let (caller, trace, samples) = (caller.clone(), trace.clone(), samples.clone());
        in_flight.spawn(async move {
            caller.converse(&trace.calls[first..][..turns], Some(due), &samples).await;
        });
    }
    in_flight.join_all().await;
}
