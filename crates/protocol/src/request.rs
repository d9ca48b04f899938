use std::borrow::Cow;
use std::ops::Range;

use tailwise_core::Endpoint;

use crate::json::{self, Json};
use crate::{ApiError, ErrorCode, Rewrite};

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
    /// The response that it goes on from.
    pub continues: Option<String>,
    /// The field by which it picks an adapter apart from its model.
    pub adapter_field: Option<&'static str>,
    pub rewrite: Rewrite,
    whole: Json<'a>,
    /// A system prompt that is no message, or a rerank's query.
    pub(crate) preface: Option<Json<'a>>,
    pub(crate) input: Json<'a>,
    pub(crate) tools: Option<Json<'a>>,
    pub(crate) suffix: Option<Json<'a>>,
    /// In canonical form.
    pub(crate) cache_salt: Option<String>,
}

/// Top-level keys that the gateway and the engine must agree on.
const KEYS: [&str; 22] = [
    "model",
    "messages",
    "stream",
    "stream_options",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n",
    "prompt",
    "input",
    "tools",
    "suffix",
    "cache_salt",
    "system",
    "instructions",
    "previous_response_id",
    "background",
    "query",
    "documents",
    "lora_path",
    "lora",
    "lora_request",
];
/// SGLang's, llama.cpp's and TensorRT-LLM's.
const ADAPTER_KEYS: [&str; 3] = ["lora_path", "lora", "lora_request"];

/// The key and the value of each of [`KEYS`] that a body has.
struct Fields<'a>(Vec<(&'static str, Json<'a>, Json<'a>)>);

impl<'a> RequestView<'a> {
    pub fn scan(endpoint: Endpoint, body: &'a [u8]) -> Result<Self, ApiError> {
        let whole = parse(body)?;
        let fields = Fields::of(whole)?;
        let named = fields.get("model").and_then(|json| Some((json.span_in(body), json.text()?)));
        let (at, model) = named.ok_or_else(|| invalid("\"model\" is required, as a string"))?;
        let mut view = Self { whole, ..Self::opaque(endpoint, model.into_owned(), at) };
        view.adapter_field =
            ADAPTER_KEYS.into_iter().find(|key| fields.get(key).is_some_and(|it| !it.is_blank()));
        if let Some(salt) = fields.get("cache_salt") {
            view.rewrite.salt_at = salt.span_in(body);
            view.cache_salt = (!salt.is_null()).then(|| salt.canonical());
        }
        if !endpoint.is_opaque() {
            view.read_prompt(&fields)?;
        }
        if endpoint.generates() {
            view.read_output(&fields, body)?;
        }
        Ok(view)
    }

    /// One of which only the model is known.
    pub(crate) fn opaque(endpoint: Endpoint, model: String, at: Range<usize>) -> Self {
        Self {
            endpoint,
            model,
            stream: false,
            wants_usage: false,
            max_output: None,
            choices: 1,
            continues: None,
            adapter_field: None,
            rewrite: Rewrite { salt_at: at.end..at.end, model: at, ..Rewrite::default() },
            whole: Json::NULL,
            preface: None,
            input: Json::NULL,
            tools: None,
            suffix: None,
            cache_salt: None,
        }
    }

    pub fn is_deeper_than(&self, limit: u32) -> bool {
        self.whole.is_deeper_than(limit as usize)
    }

    pub fn has_more_messages_than(&self, limit: u32) -> bool {
        let could = self.endpoint.converses() && self.input.raw().len() / 2 > limit as usize;
        could && self.input.elements().nth(limit as usize).is_some()
    }

    pub fn cache_salt(&self) -> Option<&str> {
        self.cache_salt.as_deref()
    }

    /// Replaces the client's, in the prompt's hashes and for the engines that take one.
    pub fn set_cache_salt(&mut self, salt: String) {
        let key = if self.rewrite.salt_at.is_empty() { ",\"cache_salt\":" } else { "" };
        self.rewrite.salt =
            (!self.endpoint.is_opaque()).then(|| format!("{key}{}", json::quote(&salt)));
        self.cache_salt = Some(salt);
    }

    fn read_prompt(&mut self, fields: &Fields<'a>) -> Result<(), ApiError> {
        let (key, preface, otherwise) = match self.endpoint {
            Endpoint::Completions => ("prompt", None, None),
            // vLLM also embeds a conversation.
            Endpoint::Embeddings => ("input", None, fields.get("messages")),
            Endpoint::Rerank => ("documents", fields.get("query"), Some(Json::NULL)),
            Endpoint::Responses => ("input", fields.get("instructions"), Some(Json::NULL)),
            Endpoint::Messages => ("messages", fields.get("system"), None),
            _ => ("messages", None, None),
        };
        let input = fields.get(key).or(otherwise);
        self.input = input.ok_or_else(|| invalid(format!("\"{key}\" is required")))?;
        if key == "messages" && !self.input.is_array() {
            return Err(invalid("\"messages\" must be an array"));
        }
        self.preface = preface.filter(|json| !json.is_blank());
        self.tools = fields.get("tools").filter(|json| !json.is_blank());
        self.suffix = fields.get("suffix");
        Ok(())
    }

    fn read_output(&mut self, fields: &Fields<'a>, body: &[u8]) -> Result<(), ApiError> {
        let count = |key| fields.get(key).and_then(Json::count);
        self.stream = flag("stream", fields.get("stream"))?;
        self.max_output = count("max_tokens");
        if self.endpoint == Endpoint::Responses {
            // It would go on running after its slot had been given back.
            if flag("background", fields.get("background"))? {
                return Err(invalid("background responses are not served; use \"stream\""));
            }
            let previous = fields.get("previous_response_id").filter(|it| !it.is_blank());
            let spelt = |id: Json<'_>| id.text().unwrap_or(id.raw().into()).into_owned();
            (self.continues, self.max_output) = (previous.map(spelt), count("max_output_tokens"));
        }
        if !matches!(self.endpoint, Endpoint::Chat | Endpoint::Completions) {
            return Ok(());
        }
        self.choices = count("n").unwrap_or(1).max(1);
        // New members go right after the model's value, where a comma is always right.
        let new_member = self.rewrite.model.end..self.rewrite.model.end;
        if self.stream {
            self.rewrite.usage =
                usage_splice(fields.get("stream_options"), body, new_member.clone())?;
            self.wants_usage = self.rewrite.usage.is_none();
        }
        if let Some(limit) = count("max_completion_tokens") {
            self.max_output = Some(limit);
            self.rewrite.second_limit = fields.span_with_comma("max_tokens", body);
            self.rewrite.max_tokens = Some(match fields.get("max_tokens") {
                Some(older) => (older.span_in(body), limit.to_string()),
                None => (new_member, format!(",\"max_tokens\":{limit}")),
            });
        }
        Ok(())
    }
}

impl<'a> Fields<'a> {
    /// Parsers differ on a key that comes twice, and Go's takes a key in any case.
    fn of(object: Json<'a>) -> Result<Self, ApiError> {
        let mut fields = Self(Vec::with_capacity(8));
        for (key, value) in object.members() {
            let name = key.text().unwrap_or_default();
            let folded = fold_case(&name);
            let Some(known) = KEYS.into_iter().find(|known| *known == folded) else { continue };
            if known != name {
                return Err(invalid(format!("{name:?} must be written \"{known}\"")));
            } else if fields.get(known).is_some() {
                return Err(invalid(format!("\"{known}\" appears more than once")));
            }
            fields.0.push((known, key, value));
        }
        Ok(fields)
    }

    fn get(&self, name: &str) -> Option<Json<'a>> {
        self.0.iter().find(|(known, ..)| *known == name).map(|(.., value)| *value)
    }

    /// The object must have another member.
    fn span_with_comma(&self, name: &str, body: &[u8]) -> Option<Range<usize>> {
        let (_, key, value) = self.0.iter().find(|(known, ..)| *known == name)?;
        let (start, end) = (key.span_in(body).start, value.span_in(body).end);
        match body[..start].trim_ascii_end() {
            [before @ .., b','] => Some(before.len()..end),
            _ => Some(start..end + memchr::memchr(b',', &body[end..])? + 1),
        }
    }
}

fn parse(body: &[u8]) -> Result<Json<'_>, ApiError> {
    let text =
        str::from_utf8(body).map_err(|error| invalid(format!("the body is not UTF-8: {error}")))?;
    let json = Json::parse(text)
        .map_err(|error| invalid(format!("the body is not valid JSON: {error}")))?;
    json.is_object().then_some(json).ok_or_else(|| invalid("the body must be a JSON object"))
}

fn fold_case(name: &str) -> Cow<'_, str> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase());
    if is_plain || name.len() > 64 {
        name.into()
    } else {
        name.to_uppercase().to_lowercase().into()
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
    let stated = options.members().filter(|(key, _)| key.is("include_usage")).last();
    let include_usage = stated.map(|(_, value)| value);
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

pub(crate) fn invalid(message: impl Into<String>) -> ApiError {
    ErrorCode::InvalidRequest.because(message)
}
