//! One line of the input: `{custom_id, method, url, body}`.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;
use tailwise_core::Endpoint;

/// The fields of a body that make its prompt, in the order that an engine reads them.
const PROMPT_FIELDS: [&str; 9] = [
    "model",
    "cache_salt",
    "tools",
    "system",
    "instructions",
    "messages",
    "prompt",
    "input",
    "query",
];
/// vLLM refuses `stream_options` without `stream`.
const STREAM_FIELDS: [&str; 2] = ["stream", "stream_options"];
/// These take a file or answer with one.
const NOT_JSON: [Endpoint; 3] =
    [Endpoint::Speech, Endpoint::Transcriptions, Endpoint::Translations];

type Object<'a> = BTreeMap<String, &'a RawValue>;

/// Why a line has no good answer.
pub(crate) struct Problem {
    pub code: String,
    pub message: String,
}

impl Problem {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}

pub(crate) struct Request<'a>(Object<'a>);

impl<'a> Request<'a> {
    pub fn parse(line: &'a [u8]) -> Result<Self, Problem> {
        let invalid = |message: &str| Problem::new("invalid_json_line", message);
        let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| invalid("it is not UTF-8 text; save the file as UTF-8"))?;
        if !text.starts_with('{') {
            return Err(invalid("it is not a JSON object; write one whole request on each line"));
        }
        serde_json::from_str(text).map(Self).map_err(|error| {
            invalid(&format!("it is not JSON: {error}").replace(" line 1 column", " column"))
        })
    }

    fn field(&self, name: &str) -> Value {
        self.0.get(name).and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
    }

    /// As JSON. A number stays as it was written, so that it still matches the user's own table.
    pub fn custom_id(&self) -> Result<String, Problem> {
        match (self.field("custom_id"), self.0.get("custom_id")) {
            (Value::String(text), _) if !text.is_empty() => Ok(Value::String(text).to_string()),
            (Value::Number(_), Some(number)) => Ok(number.get().into()),
            _ => Err(Problem::new("missing_custom_id", "give it a \"custom_id\" of its own")),
        }
    }

    pub fn endpoint(&self) -> Result<Endpoint, Problem> {
        let method = self.field("method");
        if !method.is_null() && !method.as_str().is_some_and(|it| it.eq_ignore_ascii_case("POST")) {
            return Err(Problem::new("invalid_method", "write \"method\": \"POST\""));
        }
        let is_json = |endpoint: &Endpoint| !NOT_JSON.contains(endpoint);
        self.field("url").as_str().and_then(Endpoint::at).filter(is_json).ok_or_else(|| {
            let paths = Endpoint::ALL.iter().copied().filter(is_json).map(Endpoint::path);
            let paths = paths.collect::<Vec<_>>().join(", ");
            Problem::new("invalid_url", format!("write \"url\" as one of: {paths}"))
        })
    }

    /// What is sent. The prompt comes first, so two bodies start alike as far as their prompts do.
    /// Each value stays byte for byte.
    pub fn body(&self) -> Result<String, Problem> {
        let body = self.0.get("body").and_then(|raw| serde_json::from_str(raw.get()).ok());
        let mut body: Object =
            body.ok_or_else(|| Problem::new("invalid_body", "write \"body\" as a JSON object"))?;
        body.retain(|name, _| !STREAM_FIELDS.contains(&name.as_str()));
        let prompt = PROMPT_FIELDS.map(|name| body.remove_entry(name)).into_iter().flatten();
        let fields = prompt.chain(body).map(|(name, raw)| format!("{}:{raw}", Value::String(name)));
        Ok(format!("{{{}}}", fields.collect::<Vec<_>>().join(",")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_keeps_its_values_and_starts_with_its_prompt() {
        let line =
            br#"{"body": {"seed": 123456789012345678901234567890, "a\"": {"z": 1.0, "stream": 2},
            "stream": true, "input": "caf\u00e9", "stream_options": {}, "model": "m"}}"#;
        assert_eq!(
            Request::parse(line).and_then(|request| request.body()).ok().unwrap(),
            r#"{"model":"m","input":"caf\u00e9","a\"":{"z": 1.0, "stream": 2},"seed":123456789012345678901234567890}"#
        );
    }
}
