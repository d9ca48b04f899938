use std::ops::Range;

use bytes::Bytes;
use tailwise_core::Endpoint;

use crate::json::{self, Json};
use crate::splice::Splices;
use crate::{ApiError, ErrorCode};

/// What routing needs to know of a request's body.
#[derive(Debug)]
pub struct RequestView<'a> {
    pub endpoint: Endpoint,
    pub model: String,
    pub stream: bool,
    /// The client asked for the usage chunk.
    pub wants_usage: bool,
    /// The most output tokens that the client asked for.
    pub max_output: Option<u32>,
    /// `n`: replies for each prompt.
    pub choices: u32,
    pub rewrite: Rewrite,
    pub(crate) input: Json<'a>,
    pub(crate) tools: Option<Json<'a>>,
    pub(crate) suffix: Option<Json<'a>>,
    /// In canonical form.
    pub(crate) cache_salt: Option<String>,
}

/// Where the body may be changed for a backend. It outlives the view, for retries.
#[derive(Clone, Debug)]
pub struct Rewrite {
    model: Range<usize>,
    usage: Option<(Range<usize>, &'static str)>,
    max_tokens: Option<(Range<usize>, String)>,
    /// The client's `cache_salt`, or where one would go.
    salt_at: Range<usize>,
    salt: Option<String>,
}

/// What one backend needs changed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect<'a> {
    /// Its own name for the model.
    pub model: Option<&'a str>,
    /// It ignores `max_completion_tokens`.
    pub needs_max_tokens: bool,
    pub takes_cache_salt: bool,
}

/// Top-level keys that the gateway and the engine must agree on, so none may come twice.
const KEYS: [&str; 12] = [
    "model",
    "stream",
    "stream_options",
    "max_tokens",
    "max_completion_tokens",
    "n",
    "messages",
    "prompt",
    "input",
    "tools",
    "suffix",
    "cache_salt",
];

impl<'a> RequestView<'a> {
    pub fn scan(endpoint: Endpoint, body: &'a [u8]) -> Result<Self, ApiError> {
        let [
            model,
            stream,
            stream_options,
            max_tokens,
            max_completion_tokens,
            n,
            messages,
            prompt,
            input,
            tools,
            suffix,
            cache_salt,
        ] = routing_fields(body)?;
        let Some((model_json, model)) = model.and_then(|json| Some((json, json.text()?))) else {
            return Err(invalid("\"model\" is required, as a string"));
        };
        let (input_key, input) = match endpoint {
            Endpoint::Chat => ("messages", messages),
            Endpoint::Completions => ("prompt", prompt),
            // vLLM also embeds a conversation.
            Endpoint::Embeddings => ("input", input.or(messages)),
        };
        let input = input.ok_or_else(|| invalid(format!("\"{input_key}\" is required")))?;
        if endpoint == Endpoint::Chat && !input.is_array() {
            return Err(invalid("\"messages\" must be an array"));
        }
        let stream = flag("stream", stream)? && endpoint != Endpoint::Embeddings;

        // New members go right after the model's value, where a comma is always right.
        let model_span = model_json.span_in(body);
        let new_member = model_span.end..model_span.end;
        let usage = match stream {
            true => usage_splice(stream_options, body, new_member.clone())?,
            false => None,
        };
        let newer_limit = max_completion_tokens.and_then(Json::count);
        let max_output = newer_limit.or(max_tokens.and_then(Json::count));
        let max_tokens = newer_limit.map(|limit| match max_tokens {
            Some(older) => (older.span_in(body), limit.to_string()),
            None => (new_member.clone(), format!(",\"max_tokens\":{limit}")),
        });
        let salt_at = cache_salt.map_or(new_member, |json| json.span_in(body));
        Ok(Self {
            endpoint,
            model: model.into_owned(),
            stream,
            wants_usage: stream && usage.is_none(),
            max_output,
            choices: n.and_then(Json::count).unwrap_or(1).max(1),
            rewrite: Rewrite { model: model_span, usage, max_tokens, salt_at, salt: None },
            input,
            tools: tools.filter(|json| !json.is_blank()),
            suffix,
            cache_salt: cache_salt.filter(|json| !json.is_null()).map(|it| it.canonical()),
        })
    }

    pub fn cache_salt(&self) -> Option<&str> {
        self.cache_salt.as_deref()
    }

    /// Replaces the client's, in the prompt's hashes and for the engines that take one.
    pub fn set_cache_salt(&mut self, salt: String) {
        let key = if self.rewrite.salt_at.is_empty() { ",\"cache_salt\":" } else { "" };
        self.rewrite.salt = Some(format!("{key}{}", json::quote(&salt)));
        self.cache_salt = Some(salt);
    }
}

impl Rewrite {
    /// The body for a backend: the scanned one with usage asked for, in its dialect.
    pub fn apply(&self, body: &Bytes, dialect: Dialect<'_>) -> Bytes {
        let model = dialect.model.map(json::quote);
        let mut splices = Splices::default();
        if let Some(model) = &model {
            splices.replace(self.model.clone(), model);
        }
        if let Some((range, text)) = &self.usage {
            splices.replace(range.clone(), text);
        }
        if let Some((range, text)) = self.max_tokens.as_ref().filter(|_| dialect.needs_max_tokens) {
            splices.replace(range.clone(), text);
        }
        if let Some(text) = self.salt.as_ref().filter(|_| dialect.takes_cache_salt) {
            splices.replace(self.salt_at.clone(), text);
        }
        splices.apply(body.clone())
    }
}

fn routing_fields(body: &[u8]) -> Result<[Option<Json<'_>>; KEYS.len()], ApiError> {
    let text =
        str::from_utf8(body).map_err(|error| invalid(format!("the body is not UTF-8: {error}")))?;
    let mut fields = [None; KEYS.len()];
    let mut repeated = None;
    json::members(text, |key, value| {
        if let Some(at) = KEYS.iter().position(|known| *known == key)
            && fields[at].replace(value).is_some()
        {
            repeated = Some(KEYS[at]);
        }
    })
    .map_err(|error| match error.classify() {
        serde_json::error::Category::Data => invalid("the body must be a JSON object"),
        _ => invalid(format!("the body is not valid JSON: {error}")),
    })?;
    match repeated {
        Some(key) => Err(invalid(format!("\"{key}\" appears more than once"))),
        None => Ok(fields),
    }
}

/// The change that makes a stream report usage; `None` if it already does.
fn usage_splice(
    options: Option<Json<'_>>,
    body: &[u8],
    new_member: Range<usize>,
) -> Result<Option<(Range<usize>, &'static str)>, ApiError> {
    let Some(options) = options else {
        return Ok(Some((new_member, ",\"stream_options\":{\"include_usage\":true}")));
    };
    let span = options.span_in(body);
    if !options.is_null() && !options.is_object() {
        return Err(invalid("\"stream_options\" must be an object"));
    }
    let include_usage = options.get("include_usage");
    Ok(match include_usage {
        _ if flag("stream_options.include_usage", include_usage)? => None,
        Some(off) => Some((off.span_in(body), "true")),
        None if options.is_blank() => Some((span, "{\"include_usage\":true}")),
        None => Some((span.start + 1..span.start + 1, "\"include_usage\":true,")),
    })
}

fn flag(name: &str, value: Option<Json<'_>>) -> Result<bool, ApiError> {
    match value.map(Json::raw) {
        Some("true") => Ok(true),
        None | Some("false" | "null") => Ok(false),
        Some(_) => Err(invalid(format!("\"{name}\" must be true or false"))),
    }
}

fn invalid(message: impl Into<String>) -> ApiError {
    ErrorCode::InvalidRequest.because(message)
}
