//! Agents in a closed loop: each sends its next turn a pause after the last was answered.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::Request;
use serde_json::json;
use tailwise_core::Moment;
use tailwise_protocol::StreamObserver;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Lateness, Replay, Timing, request};
use crate::client::{self, Failure};
use crate::{Call, Conversations, Lag, Schedule};

#[derive(Clone, Debug)]
pub struct Agents {
    pub replay: Replay,
    /// An agent that ends one takes the next that nobody has had.
    pub conversations: Arc<Conversations>,
    pub count: usize,
    /// Between turns, while a tool runs, and before a failed turn is sent again.
    pub pause: Duration,
    pub duration: Duration,
}

#[derive(Debug)]
pub struct Turn {
    /// From the start of the run to the end of the reply, or of the run.
    pub ended: Duration,
    /// From the first attempt to the last one's first token, or to the end of the run if none came.
    /// So neither a refusal nor a wait that outlasts the run hides a delay.
    pub ttft: Duration,
    /// `None` if the run ended before the reply did.
    pub tpot: Option<Duration>,
    /// Of the first attempt.
    pub failure: Option<Failure>,
}

impl Agents {
    /// Returns every turn that was sent, answered or not.
    pub async fn run(&self) -> (Vec<Turn>, Lateness) {
        let (agents, unused, start) = (Arc::new(self.clone()), Arc::default(), Instant::now());
        let work = move |_, due: Option<Instant>, report| {
            Arc::clone(&agents).work(start, due.unwrap_or(start), Arc::clone(&unused), report)
        };
        let (mut turns, mut sends) = (Vec::new(), Vec::new());
        let observe = |(late, turn)| {
            sends.push(late);
            turns.push(turn);
            ControlFlow::Continue(())
        };
        // They start over one pause, since building all the first prompts at once would be late.
        let share = |nth| self.pause.mul_f64(nth as f64 / self.count as f64);
        let offsets = (0..self.count).map(share).collect();
        let (_, timers) = Schedule::Open { start, offsets }.run(work, observe).await;
        (turns, Lateness { sends: Lag::of(sends), timers })
    }

    /// One agent. It reports each turn, and how late it was sent.
    async fn work(
        self: Arc<Self>,
        start: Instant,
        mut due: Instant,
        unused: Arc<AtomicUsize>,
        report: UnboundedSender<(Duration, Turn)>,
    ) {
        while let session = unused.fetch_add(1, Ordering::Relaxed)
            && let calls = self.conversations.turns(session)
            && !calls.is_empty()
        {
            for call in calls {
                if due >= start + self.duration {
                    return;
                }
                sleep_until(due).await;
                _ = report.send((due.elapsed(), self.turn(session, &call, start, due).await));
                due = Instant::now() + self.pause;
            }
        }
    }

    /// Sends it until it is answered, or the run is over.
    async fn turn(&self, session: usize, call: &Call, start: Instant, due: Instant) -> Turn {
        let (end, mut failure) = (start + self.duration, None);
        let (ttft, tpot) = loop {
            let mut stream = client::stream_observer(&self.replay.model);
            match timeout_at(end, self.attempt(session, call, due, &mut stream)).await {
                Ok(Ok(timing)) => break (timing.ttft, Some(timing.tpot)),
                Ok(Err(error)) => failure = failure.or(Some(error)),
                Err(_) => {
                    let ttft = stream.first_token.map(|at| at.since(Moment::ORIGIN));
                    break (ttft.unwrap_or(end - due), None);
                }
            }
            sleep_until(end.min(Instant::now() + self.pause)).await;
        };
        Turn { ended: start.elapsed(), ttft, tpot, failure }
    }

    async fn attempt(
        &self,
        session: usize,
        call: &Call,
        due: Instant,
        stream: &mut StreamObserver,
    ) -> Result<Timing, Failure> {
        let Replay { target, ref model, api, timeout } = self.replay;
        let head = Request::post(api.path()).header("x-session-id", format!("session-{session}"));
        let mut body = request::body(api, model, self.conversations.block_tokens, call);
        // A real engine may put several tokens in an event, so only its usage gives the length.
        body["stream_options"] = json!({"include_usage": true});
        client::post(target, head, body.to_string(), timeout, stream, due, false).await?;
        Timing::of(stream, stream.usage.output.unwrap_or(stream.chunks), call.output_tokens)
    }
}
