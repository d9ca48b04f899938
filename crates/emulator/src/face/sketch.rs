//! The engines that are drawn from their source and not from captures. They share their replies,
//! and each has its own pages and errors.

use std::time::Duration;

use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};
use tailwise_core::Endpoint;

use super::{
    Face, HttpBehaviour, Identity, Page, chunk, completion, json_page, lenient_limit,
    literal_prompt, metric, page, refuse_overflow, usage, usage_chunk, usage_with_cache,
    usual_status,
};
use crate::api::Dialect;
use crate::call::Call;
use crate::fault::Fault;
use crate::job::{Job, Order};
use crate::model::Load;
use crate::pacer::Progress;
use crate::tokens::{self, Token};

pub(super) struct Sketch {
    pub early_headers: bool,
    /// The role is in every chunk, and has no opening chunk of its own.
    pub repeats_role: bool,
    pub dialect: Dialect,
    pub takes_salt: bool,
    pub describe: fn(&Identity, &str, Load) -> Option<Page>,
    /// Refuses what this engine alone would.
    pub check: fn(&Identity, &Call) -> Result<(), Fault>,
    /// Refuses, in its own words, what does not fit the context.
    pub check_size: fn(Size) -> Result<(), Fault>,
    pub embeddings: fn() -> Result<(), Fault>,
    pub refuse: fn(Fault) -> Page,
    pub refuse_in_stream: fn(&str, &Fault) -> Option<Value>,
}

/// A request's tokens. `limit` is 0 if it has none.
pub(super) struct Size<'a> {
    pub path: &'a str,
    pub prompt: usize,
    pub limit: usize,
    pub context: usize,
}

pub(super) const USUAL: Sketch = Sketch {
    early_headers: true,
    repeats_role: false,
    dialect: Dialect::USUAL,
    takes_salt: false,
    describe: |_, _, _| None,
    check: |_, _| Ok(()),
    check_size: |_| Ok(()),
    embeddings: || Err(Fault::UnknownPath),
    refuse: flat_error,
    refuse_in_stream: |_, _| None,
};

pub(super) struct Sketched(pub Identity, pub Sketch);

pub(super) fn flat_error(fault: Fault) -> Page {
    let (status, message) = (usual_status(&fault), fault.to_string());
    let kind = status.canonical_reason();
    json_page(
        status,
        &json!({"object": "error", "message": message, "type": kind, "param": null, "code": status.as_u16()}),
    )
}

pub(super) fn listing(engine: &Identity, owner: &str, context: Option<u32>) -> Value {
    let mut entry = json!({"id": engine.model, "object": "model", "created": engine.created, "owned_by": owner});
    if let Some(context) = context {
        entry["max_model_len"] = context.into();
    }
    json!({"object": "list", "data": [entry]})
}

pub(super) fn metrics_page(labels: &str, samples: &[(&str, f64)], more: &str) -> Page {
    let text: String = samples.iter().map(|(name, value)| metric(name, labels, value)).collect();
    page(StatusCode::OK, "text/plain; version=0.0.4", text + more)
}

pub(super) fn kv_usage(load: Load) -> f64 {
    load.used_blocks as f64 / load.capacity_blocks as f64
}

impl Sketched {
    fn usage(&self, job: &Job, done: &Progress) -> Value {
        if self.1.dialect.reports_cache {
            usage_with_cache(job, done)
        } else {
            usage(job.prompt_tokens, job.output_tokens)
        }
    }

    fn delta(&self, text: &str) -> Value {
        json!({"role": self.1.repeats_role.then_some("assistant"), "content": text})
    }
}

impl Face for Sketched {
    fn http_behaviour(&self) -> HttpBehaviour {
        HttpBehaviour {
            idle_close: Some(Duration::from_secs(5)),
            early_headers: self.1.early_headers,
            closes_after_stream: false,
            holds_tool_calls: false,
            stream_type: "text/event-stream",
        }
    }

    fn dialect(&self) -> Dialect {
        self.1.dialect
    }

    fn describe(&self, path: &str, load: Load) -> Option<Page> {
        (self.1.describe)(&self.0, path, load).or_else(|| (path == "/health").then(Page::default))
    }

    fn refuse(&self, fault: Fault) -> Page {
        (self.1.refuse)(fault)
    }

    fn refuse_in_stream(&self, path: &str, fault: &Fault) -> Option<Value> {
        (self.1.refuse_in_stream)(path, fault)
    }

    fn serves_embeddings(&self) -> Result<(), Fault> {
        (self.1.embeddings)()
    }

    fn resolve_model(&self, call: &Call) -> Result<String, Fault> {
        (self.1.check)(&self.0, call).map(|()| self.0.model.clone())
    }

    fn order(&self, endpoint: Endpoint, head: &Parts, call: &Call) -> Result<Order, Fault> {
        let model = self.resolve_model(call)?;
        let prompt = literal_prompt(endpoint, call)?;
        let max_tokens = lenient_limit(call.max_completion_tokens.or(call.max_tokens));
        (self.1.check_size)(Size {
            path: head.uri.path(),
            prompt: prompt.len(),
            limit: max_tokens.unwrap_or(0) as usize,
            context: self.0.profile.context as usize,
        })?;
        Ok(Order {
            reply_id: format!("{:032x}", fastrand::u128(..)),
            model,
            prompt: self.fit(prompt)?,
            max_tokens,
            cache_salt: call
                .cache_salt
                .as_deref()
                .filter(|_| self.1.takes_salt)
                .map_or(0, tokens::word),
            shifts_context: false,
        })
    }

    fn fit(&self, prompt: Vec<Token>) -> Result<Vec<Token>, Fault> {
        refuse_overflow(prompt, self.0.profile.context)
    }

    fn whole_reply(&self, job: &Job, done: &Progress) -> Value {
        completion(job, self.usage(job, done))
    }

    fn role_chunk(&self, job: &Job) -> Option<Value> {
        (!self.1.repeats_role)
            .then(|| chunk(job, json!({"role": "assistant", "content": ""}), None))
    }

    fn text_chunk(&self, job: &Job, text: &str) -> Value {
        chunk(job, self.delta(text), None)
    }

    fn closing_chunks(&self, job: &Job, last_text: &str, done: &Progress) -> Vec<Value> {
        let usage = job.include_usage.then(|| usage_chunk(job, self.usage(job, done)));
        [chunk(job, self.delta(last_text), Some(job.finish_reason))]
            .into_iter()
            .chain(usage)
            .collect()
    }
}
