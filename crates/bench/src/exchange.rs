//! A run's conversations with a target.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::BodyExt;
use serde_json::json;
use tailwise_core::Endpoint;
use tailwise_protocol::{EngineError, StreamObserver};
use tailwise_workload::{
    Call, Lag, MAX_REPLY_BYTES, Schedule, Trace, read_stream, stream_observer,
};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, timeout};

use crate::Spec;
use crate::prompts::Prompts;
use crate::results::{Run, Sample};
use crate::spec::{duration, milliseconds};
use crate::target::Target;

const MAX_ERROR_CHARS: usize = 200;
/// How long after `[DONE]` the body gets to end, so that its connection can be reused.
const BODY_END_TIMEOUT: Duration = Duration::from_millis(20);

/// What the conversations of one run share.
pub(crate) struct Caller {
    pub spec: Arc<Spec>,
    pub target: Arc<Target>,
    pub prompts: Arc<Prompts>,
    pub block_tokens: u32,
    pub salt: u64,
    pub start: Instant,
}

impl Caller {
    /// Adds samples to `run` as they come, so a cancelled run keeps them. It stops early when
    /// `goes_on` returns false.
    pub async fn drive(
        self,
        trace: Trace,
        run: &mut Run,
        mut goes_on: impl FnMut(&Sample) -> bool,
    ) {
        let turns = self.spec.turns();
        let offsets: Vec<_> = trace.calls.iter().step_by(turns).map(|call| call.at).collect();
        let schedule = match run.concurrency {
            Some(clients) => Schedule::Closed { clients, count: offsets.len() },
            None => Schedule::Open { start: self.start, offsets },
        };
        let (caller, trace) = (Arc::new(self), Arc::new(trace));
        let send = move |index: usize, due, samples| {
            let (caller, trace) = (caller.clone(), trace.clone());
            async move {
                let calls = trace.calls.chunks(turns).nth(index).unwrap_or_default();
                caller.converse(calls, due, &samples).await;
            }
        };
        let observe = |sample| {
            let goes_on = goes_on(run.requests.push_mut(sample));
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let (end, timers) = schedule.run(send, observe).await;
        let sends = Lag::of(run.requests.iter().map(|sample| duration(sample.late_ms)).collect());
        run.complete = end.is_continue();
        run.generator_lag_ms = Some(milliseconds(timers.p99.max(sends.p99)) as f32);
    }

    /// The first turn is timed from `due`, if there is one. A failed turn ends the conversation.
    async fn converse(
        &self,
        turns: &[Call],
        mut due: Option<Instant>,
        samples: &UnboundedSender<Sample>,
    ) {
        let (mut messages, mut history_tokens) = (Vec::new(), 0);
        for (nth, call) in (1..).zip(turns) {
            messages.push(("user", self.prompts.text(call, self.block_tokens, self.salt)));
            let body = self.body(&messages, call.output_tokens);
            let due = due.take().unwrap_or_else(Instant::now);
            history_tokens += call.input_tokens;
            let mut sample = Sample {
                start_ms: milliseconds(due - self.start),
                late_ms: milliseconds(due.elapsed()),
                prompt_tokens: history_tokens,
                estimated: true,
                ..Sample::default()
            };
            let limit = duration(self.spec.timeout_s * 1e3);
            let mut observer = stream_observer(&self.target.model);
            let exchange = self.exchange(body, due, nth < turns.len(), &mut observer, &mut sample);
            let reply = timeout(limit, exchange).await;
            let reply = reply.unwrap_or_else(|_| Err(format!("no whole reply within {limit:?}")));
            if let Err(error) = &reply {
                sample.observe(&observer, due.elapsed());
                sample.error = Some(error.chars().take(MAX_ERROR_CHARS).collect());
            }
            history_tokens += sample.output_tokens;
            let (Ok(()), Ok(reply)) = (samples.send(sample), reply) else { return };
            messages.push(("assistant", reply));
        }
    }

    fn body(&self, messages: &[(&str, String)], max_tokens: u32) -> String {
        let mut body = json!({
            "model": self.target.model,
            "stream": true,
            "stream_options": {"include_usage": true},
            "max_tokens": max_tokens,
        });
        if self.spec.completions {
            body["prompt"] =
                messages.iter().map(|(_, text)| text.as_str()).collect::<String>().into();
        } else {
            body["messages"] = messages
                .iter()
                .map(|(role, text)| json!({"role": role, "content": text}))
                .collect();
        }
        if self.spec.ignore_eos {
            body["ignore_eos"] = true.into();
        }
        body.to_string()
    }

    /// Returns the reply's text, if it is wanted.
    async fn exchange(
        &self,
        body: String,
        due: Instant,
        wants_text: bool,
        observer: &mut StreamObserver,
        sample: &mut Sample,
    ) -> Result<String, String> {
        let endpoint = if self.spec.completions { Endpoint::Completions } else { Endpoint::Chat };
        let headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let sent = self
            .target
            .upstream
            .send(Method::POST, endpoint.path(), &headers, vec![body.into()])
            .await;
        let (head, mut reply) = sent.map_err(|error| error.to_string())?.into_parts();
        sample.status = Some(head.status.as_u16());
        if !head.status.is_success() {
            let body = reply.read_whole(MAX_REPLY_BYTES as u64).await.unwrap_or_default();
            return Err(format!(
                "status {}: {}",
                head.status.as_u16(),
                EngineError::read(&body).message
            ));
        }
        let read = read_stream(&mut reply.body, observer, due, wants_text).await;
        let text = read.map_err(|failure| failure.to_string())?;
        sample.observe(observer, due.elapsed());
        let can_be_reused = !tailwise_engines::quirks(self.target.engine).closes_after_stream;
        if can_be_reused && matches!(timeout(BODY_END_TIMEOUT, reply.body.frame()).await, Ok(None))
        {
            reply.release();
        }
        Ok(text)
    }
}
