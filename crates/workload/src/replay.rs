//! Sends a trace over HTTP in an open loop: no request waits for another.

mod agents;
mod request;

use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use tailwise_core::Moment;
use tailwise_protocol::StreamObserver;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

pub use agents::{Agents, Turn};
pub use request::Api;

use crate::client::{self, Failure};
use crate::{Lag, Schedule, Trace};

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

/// Whether a replay had the CPU that it needed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lateness {
    pub sends: Lag,
    /// Of the runtime's timers, which also pace any emulated engine on the same runtime.
    pub timers: Lag,
}

impl Replay {
    /// Gives `observe` each call's index and result as it ends. A break cancels the rest.
    pub async fn run(
        &self,
        trace: &Trace,
        mut observe: impl FnMut(usize, Result<Timing, Failure>) -> ControlFlow<()>,
    ) -> Lateness {
        let (replay, trace) = (Arc::new(self.clone()), Arc::new(trace.clone()));
        let (offsets, start) = (trace.calls.iter().map(|call| call.at).collect(), Instant::now());
        let send = move |index: usize, due: Option<Instant>, results: UnboundedSender<_>| {
            let (replay, trace, due) = (replay.clone(), trace.clone(), due.unwrap_or(start));
            async move {
                let call = &trace.calls[index];
                let body =
                    request::body(replay.api, &replay.model, trace.block_tokens, call).to_string();
                let late = due.elapsed();
                _ = results.send((index, late, replay.time(body, due, call.output_tokens).await));
            }
        };
        let mut sends = Vec::new();
        let observe = |(index, late, result)| {
            sends.push(late);
            observe(index, result)
        };
        let (_, timers) = Schedule::Open { start, offsets }.run(send, observe).await;
        Lateness { sends: Lag::of(sends), timers }
    }

    async fn time(&self, body: String, due: Instant, wanted: u32) -> Result<Timing, Failure> {
        let mut stream = client::stream_observer(&self.model);
        let head = Request::post(self.api.path());
        client::post(self.target, head, body, self.timeout, &mut stream, due, false).await?;
        // The emulator sends one token an event.
        Timing::of(&stream, stream.chunks, wanted)
    }
}

impl Timing {
    /// A reply of another length means that a router changed the request, and the race is unfair.
    fn of(stream: &StreamObserver, tokens: u32, wanted: u32) -> Result<Self, Failure> {
        if tokens != wanted {
            return Err(Failure::Broken(format!("{tokens} tokens came, not {wanted}")));
        }
        Ok(Self {
            ttft: stream.first_token.unwrap_or(stream.last_event).since(Moment::ORIGIN),
            tpot: stream.decode_time().unwrap_or_default() / wanted.saturating_sub(1).max(1),
        })
    }
}
