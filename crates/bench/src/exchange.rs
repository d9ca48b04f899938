//! A run's conversations with a target.

use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::BodyExt;
use serde_json::{Map, Value, json};
use tailwise_core::Endpoint;
use tailwise_protocol::{EngineError, StreamObserver};
use tailwise_workload::{
    Call, Lag, MAX_REPLY_BYTES, Prompt, Schedule, Trace, read_stream, stream_observer,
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
    /// The first error whose words were kept out of its sample.
    pub withheld_error: Arc<OnceLock<String>>,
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
            messages.extend(self.prompts.messages(&self.spec, call, self.block_tokens, self.salt));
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
                sample.error = Some(self.recordable(error, sample.status));
            }
            history_tokens += sample.output_tokens;
            let (Ok(()), Ok(reply)) = (samples.send(sample), reply) else { return };
            messages.push(json!({"role": "assistant", "content": reply}));
        }
    }

    /// A server's own words, which follow the first colon, may quote the request or its key.
    fn recordable(&self, error: &str, status: Option<u16>) -> String {
        let error: String = error.chars().take(MAX_ERROR_CHARS).collect();
        let may_quote =
            status.is_some_and(|it| self.prompts.are_private() || matches!(it, 401 | 403));
        let Some((ours, _)) = error.split_once(':').filter(|_| may_quote) else { return error };
        self.withheld_error.get_or_init(|| error.clone());
        ours.into()
    }

    fn body(&self, conversation: &[Value], max_tokens: u32) -> String {
        let additions = &self.prompts.additions;
        let system = additions.system.iter().map(|it| json!({"role": "system", "content": it.0}));
        // A prompt that has a system message keeps its own, as many templates take only one.
        let has_system = conversation.first().is_some_and(|first| first["role"] == "system");
        let messages = system.filter(|_| !has_system).chain(conversation.iter().cloned()).collect();
        let prompt = match &self.prompts.real {
            _ if !self.spec.completions => ("messages", Value::Array(messages)),
            Some(_) => ("prompt", Prompt { messages, expected: None }.text().into()),
            // Random words bring their own spaces, and anything between them would add tokens.
            None => {
                let texts = messages.iter().filter_map(|message| message["content"].as_str());
                ("prompt", texts.collect::<String>().into())
            }
        };
        let mut fields = vec![
            ("model", self.target.model.as_str().into()),
            ("stream", true.into()),
            ("stream_options", json!({"include_usage": true})),
            ("max_tokens", max_tokens.into()),
            prompt,
        ];
        if self.spec.ignore_eos {
            fields.push(("ignore_eos", true.into()));
        }
        if let Some(temperature) = self.spec.temperature {
            fields.extend([("temperature", temperature.into()), ("seed", self.spec.seed.into())]);
        }
        let mut body: Map<_, _> = fields.into_iter().map(|(name, it)| (name.into(), it)).collect();
        additions.extend(&mut body);
        Value::Object(body).to_string()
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
