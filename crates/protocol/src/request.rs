use std::borrow::Cow;

use tailwise_core::{Endpoint, Parameters};

use crate::json::Json;
use crate::members::Member;
use crate::outline::{KnownRuns, List, Outline};
use crate::{ApiError, ErrorCode, Rewrite};

/// Over ten times as many top-level fields as any API has.
const MAX_FIELDS: usize = 1024;

/// What routing needs to know of a request's body.
#[derive(Debug)]
pub struct RequestView<'a> {
    /// The API that its prompt is in, which is Messages for a token count too.
    pub endpoint: Endpoint,
    pub model: String,
    pub stream: bool,
    /// The client asked for the usage chunk.
    pub wants_usage: bool,
    /// The most output tokens that the client asked for.
    pub max_output: Option<u32>,
    /// `n`: replies for each prompt.
    pub choices: u32,
    /// The id of the earlier response that this request continues.
    pub continues: Option<String>,
    /// The field by which it picks an adapter apart from its model.
    pub adapter_field: Option<&'static str>,
    /// The client would rather have a long prompt cut than refused.
    pub allows_truncation: bool,
    pub rewrite: Rewrite,
    depth: usize,
    /// The list of a conversation. It is empty if `input` is anything else.
    pub(crate) messages: List<'a>,
    pub(crate) fields: Fields<'a>,
    /// A system prompt that is no message, or a rerank's query.
    pub(crate) preface: Option<Json<'a>>,
    pub(crate) input: Json<'a>,
    /// In canonical form.
    pub(crate) cache_salt: Option<String>,
}

/// Top-level keys that the gateway and the engine must agree on.
const KEYS: [&str; 23] = [
    "model",
    "messages",
    "stream",
    "stream_options",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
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

/// A body's top-level members, by their names in lower case.
#[derive(Debug, Default)]
pub(crate) struct Fields<'a>(Vec<(Cow<'static, str>, Json<'a>, Json<'a>)>);

impl<'a> RequestView<'a> {
    pub fn scan(endpoint: Endpoint, body: &'a [u8]) -> Result<Self, ApiError> {
        Self::scan_past(None, endpoint, body)
    }

    /// Steps over the runs that are `known`, and adds the new ones. The result is the same.
    pub fn scan_past(
        known: Option<&dyn KnownRuns>,
        endpoint: Endpoint,
        body: &'a [u8],
    ) -> Result<Self, ApiError> {
        let Outline { members, depth, messages } = parse(known, endpoint, body)?;
        let fields = Fields::of(members)?;
        let model = fields.get("model").and_then(Json::text);
        let model = model.ok_or_else(|| invalid("\"model\" is required, as a string"))?;
        let rewrite = Rewrite::of(endpoint, fields.places_in(body));
        let mut view =
            Self { depth, messages, fields, ..Self::opaque(model.into_owned(), rewrite) };
        view.adapter_field = ADAPTER_KEYS.into_iter().find(|key| view.stated(key).is_some());
        view.cache_salt =
            view.fields.get("cache_salt").filter(|salt| !salt.is_null()).map(Json::canonical);
        if endpoint == Endpoint::CountTokens {
            view.endpoint = Endpoint::Messages;
        }
        if !view.endpoint.is_opaque() {
            view.read_prompt()?;
        }
        if endpoint.generates() {
            view.read_output()?;
        }
        Ok(view)
    }

    /// A request of which only the model is known.
    pub(crate) fn opaque(model: String, rewrite: Rewrite) -> Self {
        Self {
            endpoint: rewrite.endpoint,
            model,
            stream: false,
            wants_usage: false,
            max_output: None,
            choices: 1,
            continues: None,
            adapter_field: None,
            allows_truncation: false,
            rewrite,
            depth: 0,
            messages: List::default(),
            fields: Fields::default(),
            preface: None,
            input: Json::NULL,
            cache_salt: None,
        }
    }

    pub fn is_deeper_than(&self, limit: u32) -> bool {
        self.depth > limit as usize
    }

    pub fn has_more_messages_than(&self, limit: u32) -> bool {
        self.messages.elements > limit as usize
    }

    /// A top-level string that is not empty.
    pub fn text(&self, name: &str) -> Option<Cow<'a, str>> {
        self.fields.all(name).filter_map(Json::text).filter(|text| !text.is_empty()).last()
    }

    /// The JSON of each tool that it offers.
    pub fn tools(&self) -> impl Iterator<Item = &'a str> {
        self.stated("tools").into_iter().flat_map(Json::elements).map(Json::raw)
    }

    pub fn cache_salt(&self) -> Option<&str> {
        self.cache_salt.as_deref()
    }

    /// Replaces the client's, in the prompt's hashes and for the engines that take one.
    pub fn set_cache_salt(&mut self, salt: String) {
        self.rewrite.salt = (!self.rewrite.endpoint.is_opaque()).then(|| salt.clone());
        self.cache_salt = Some(salt);
    }

    /// Updates the view with the changes that a model's parameters will make to the body.
    pub fn assume(&mut self, parameters: &Parameters) {
        self.choices = self.choices.min(parameters.cap_of(&["n"]).unwrap_or(u32::MAX)).max(1);
        self.allows_truncation |= parameters.default_of(&["truncate_prompt_tokens"]).is_some()
            || parameters.default_of(&["truncation"]) == Some("\"auto\"");
    }

    /// Whether a later request may name its response as `previous_response_id`.
    pub fn wants_storing(&self, parameters: &Parameters) -> bool {
        let store = || self.fields.get("store").filter(|it| !it.is_null()).map(Json::raw);
        self.endpoint == Endpoint::Responses
            && store().or(parameters.default_of(&["store"])) != Some("false")
    }

    /// A top-level value that is not null, false or empty.
    pub(crate) fn stated(&self, name: &str) -> Option<Json<'a>> {
        self.fields.get(name).filter(|json| !json.is_blank())
    }

    fn read_prompt(&mut self) -> Result<(), ApiError> {
        let (key, preface, otherwise) = match self.endpoint {
            // vLLM takes embeddings in place of a prompt.
            Endpoint::Completions => {
                ("prompt", None, self.stated("prompt_embeds").and(Some(Json::NULL)))
            }
            // vLLM also embeds a conversation, and llama.cpp has a name of its own.
            Endpoint::Embeddings => {
                ("input", None, self.stated("messages").or(self.stated("content")))
            }
            Endpoint::Rerank => ("documents", self.stated("query"), Some(Json::NULL)),
            Endpoint::Responses => ("input", self.stated("instructions"), Some(Json::NULL)),
            Endpoint::Messages => ("messages", self.stated("system"), None),
            _ => ("messages", None, None),
        };
        let input = self.fields.get(key).or(otherwise);
        self.input = input.ok_or_else(|| invalid(format!("\"{key}\" is required")))?;
        // LMDeploy takes a bare prompt there.
        if key == "messages" && !self.input.is_array() && !self.input.is_string() {
            return Err(invalid("\"messages\" must be an array"));
        }
        self.preface = preface;
        self.allows_truncation = self.stated("truncate_prompt_tokens").is_some()
            || self.stated("truncation").is_some_and(|value| value.is("auto"))
            || (self.stated("truncate").is_some() && !self.endpoint.generates());
        Ok(())
    }

    fn read_output(&mut self) -> Result<(), ApiError> {
        let count = |key| self.fields.get(key).and_then(Json::count);
        self.stream = flag("stream", self.fields.get("stream"))?;
        self.max_output = match self.endpoint {
            Endpoint::Responses => count("max_output_tokens"),
            Endpoint::Messages => count("max_tokens"),
            _ => count("n_predict").or(count("max_completion_tokens")).or(count("max_tokens")),
        };
        self.rewrite.max_output = self.max_output;
        if self.endpoint == Endpoint::Responses {
            // A background response would keep running after the gateway had freed its slot.
            if flag("background", self.fields.get("background"))? {
                return Err(invalid("background responses are not served; use \"stream\""));
            }
            let spelt = |id: Json<'_>| id.text().unwrap_or(id.raw().into()).into_owned();
            self.continues = self.stated("previous_response_id").map(spelt);
        }
        if !matches!(self.endpoint, Endpoint::Chat | Endpoint::Completions) {
            return Ok(());
        }
        self.choices = count("n").unwrap_or(1).max(1);
        if self.stream {
            let options = with_usage(self.fields.get("stream_options").unwrap_or(Json::NULL))?;
            self.wants_usage = options.is_none();
            self.rewrite.common.extend(options.map(|json| ("stream_options", Some(json))));
        }
        Ok(())
    }
}

impl<'a> Fields<'a> {
    /// Parsers differ on a key that comes twice, and Go's takes a key in any case.
    fn of(members: Vec<(Json<'a>, Json<'a>)>) -> Result<Self, ApiError> {
        let mut fields = Self(Vec::with_capacity(members.len()));
        for (key, value) in members {
            let name = key.text().unwrap_or_default();
            let folded = fold_case(&name);
            let name = match KEYS.into_iter().find(|known| *known == folded) {
                Some(known) if known != name => {
                    return Err(invalid(format!("{name:?} must be written \"{known}\"")));
                }
                Some(known) if fields.get(known).is_some() => {
                    return Err(invalid(format!("\"{known}\" appears more than once")));
                }
                Some(known) => known.into(),
                None if fields.0.len() >= MAX_FIELDS => {
                    return Err(invalid(format!("the body has over {MAX_FIELDS} fields")));
                }
                None => folded.into_owned().into(),
            };
            fields.0.push((name, key, value));
        }
        Ok(fields)
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = Json<'a>> {
        self.0.iter().filter(move |(own, ..)| own == name).map(|(.., value)| *value)
    }

    pub fn each(&self) -> impl Iterator<Item = (&str, Json<'a>)> {
        self.0.iter().map(|(name, _, value)| (&**name, *value))
    }

    pub fn get(&self, name: &str) -> Option<Json<'a>> {
        self.all(name).last()
    }

    fn places_in(&self, body: &[u8]) -> Vec<Member> {
        let place = |(name, key, value): &(Cow<'static, str>, Json<'_>, Json<'_>)| Member {
            name: name.clone(),
            is_exact: key.is(name),
            start: key.span_in(body).start,
            value: value.span_in(body),
        };
        self.0.iter().map(place).collect()
    }
}

fn parse<'a>(
    known: Option<&dyn KnownRuns>,
    endpoint: Endpoint,
    body: &'a [u8],
) -> Result<Outline<'a>, ApiError> {
    /// [`Fields::of`] refuses a body by the time that it has seen this many.
    const MAX_MEMBERS: usize = MAX_FIELDS + KEYS.len() + 1;

    let text =
        str::from_utf8(body).map_err(|error| invalid(format!("the body is not UTF-8: {error}")))?;
    let messages = match endpoint {
        Endpoint::Responses => Some("input"),
        _ if endpoint.converses() || endpoint == Endpoint::CountTokens => Some("messages"),
        _ => None,
    };
    Outline::of(text, messages, MAX_MEMBERS, known).ok_or_else(|| match Json::parse(text) {
        Err(error) => invalid(format!("the body is not valid JSON: {error}")),
        Ok(_) => invalid("the body must be a JSON object"),
    })
}

fn fold_case(name: &str) -> Cow<'_, str> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase());
    if is_plain || name.len() > 64 {
        name.into()
    } else {
        name.to_uppercase().to_lowercase().into()
    }
}

/// The `stream_options` that make a stream report usage; `None` if these already do.
fn with_usage(options: Json<'_>) -> Result<Option<String>, ApiError> {
    if !options.is_null() && !options.is_object() {
        return Err(invalid("\"stream_options\" must be an object"));
    }
    let stated = options.members().filter(|(key, _)| key.is("include_usage")).last();
    let (include_usage, mut json) = (stated.map(|(_, value)| value), options.raw().to_owned());
    match include_usage {
        _ if flag("stream_options.include_usage", include_usage)? => return Ok(None),
        Some(off) => json.replace_range(off.span_in(options.raw().as_bytes()), "true"),
        None if options.is_blank() => json = "{\"include_usage\":true}".into(),
        None => json.insert_str(1, "\"include_usage\":true,"),
    }
    Ok(Some(json))
}

/// With the other spellings that Python's engines take.
fn flag(name: &str, value: Option<Json<'_>>) -> Result<bool, ApiError> {
    match value.map(|json| json.text().unwrap_or(json.raw().into())).as_deref() {
        Some("true" | "True" | "1") => Ok(true),
        None | Some("false" | "False" | "0" | "null") => Ok(false),
        Some(_) => Err(invalid(format!("\"{name}\" must be true or false"))),
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> ApiError {
    ErrorCode::InvalidRequest.because(message)
}
