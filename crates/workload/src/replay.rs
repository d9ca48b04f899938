//! Sends a trace over HTTP in an open loop: no request waits for another.

mod lateness;
mod request;
mod tokens;

use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::time::Duration;

use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

pub use lateness::{Lag, Lateness};
pub use request::Api;
use tokens::TokenCounter;

use crate::Trace;
use crate::client::{self, Failure};

const TIMER_PROBE_PERIOD: Duration = Duration::from_millis(50);
/// Caps send times, since `Trace::at_rate` can give a duration that would overflow an `Instant`.
const LATEST_SEND: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Debug)]
pub struct Replay {
    pub target: SocketAddr,
    pub model: String,
    pub api: Api,
    /// For one whole reply.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// From the scheduled send, so that a late sender hides no delay.
    pub ttft: Duration,
    /// The mean gap between tokens; zero for a reply of one.
    pub tpot: Duration,
}

impl Replay {
    /// Gives `observe` each call's index and result as it ends. A break cancels the rest.
    pub async fn run(
        &self,
        trace: &Trace,
        mut observe: impl FnMut(usize, Result<Timing, Failure>) -> ControlFlow<()>,
    ) -> Lateness {
        let start = Instant::now();
        let mut unsent = trace.calls.iter().enumerate().peekable();
        let mut in_flight = JoinSet::new();
        let mut probe = interval(TIMER_PROBE_PERIOD);
        // Missed ticks all fire after a stall, so a longer stall gives more late samples.
        probe.set_missed_tick_behavior(MissedTickBehavior::Burst);
        let (mut sends, mut timers) = (Vec::new(), Vec::new());
        while unsent.peek().is_some() || !in_flight.is_empty() {
            let next = unsent.peek().map(|(_, call)| start + call.at.min(LATEST_SEND));
            let due = next.unwrap_or(start);
            tokio::select! {
                () = sleep_until(due), if next.is_some() => {
                    let Some((index, call)) = unsent.next() else { continue };
                    let body = request::body(self.api, &self.model, trace.block_tokens, call);
                    let exchange = self.exchange(body, due, call.output_tokens);
                    in_flight.spawn(async move { (index, exchange.await) });
                    sends.push(due.elapsed());
                }
                Some(ended) = in_flight.join_next() => {
                    let (index, result) =
                        ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                    if observe(index, result).is_break() {
                        break;
                    }
                }
                tick = probe.tick() => timers.push(tick.elapsed()),
            }
        }
        Lateness { sends: Lag::of(sends), timers: Lag::of(timers) }
    }

    fn exchange(
        &self,
        body: String,
        due: Instant,
        output_tokens: u32,
    ) -> impl Future<Output = Result<Timing, Failure>> + use<> {
        let read = move |reply| time_stream(reply, due, output_tokens);
        client::post(self.target, Request::post(self.api.path()), body, self.timeout, read)
    }
}

async fn time_stream(mut reply: Incoming, due: Instant, wanted: u32) -> Result<Timing, Failure> {
    let mut counter = TokenCounter::default();
    let (mut first, mut last) = (None, due);
    while let Some(frame) = reply.frame().await {
        let Ok(bytes) = frame.map_err(client::transport)?.into_data() else { continue };
        if counter.feed(bytes)? > 0 {
            last = Instant::now();
            first.get_or_insert(last);
        }
    }
    counter.finish(wanted)?;
    let first = first.unwrap_or(last);
    Ok(Timing { ttft: first - due, tpot: (last - first) / wanted.saturating_sub(1).max(1) })
}
