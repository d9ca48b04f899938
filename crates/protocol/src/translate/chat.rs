//! The chat request that either API's is turned into.

use std::collections::{BTreeMap, BTreeSet};

use super::reading::{Result, Untranslatable};
use super::writing::{array, object};
use crate::RequestView;
use crate::json::{self, Json};
use crate::resume::PREFILL_FLAGS;

/// Fields that mean the same on chat: the APIs' own, and then those that engines add to them.
const SAME_FIELDS: [&str; 16] = [
    "temperature",
    "top_p",
    "top_k",
    "user",
    "seed",
    "stop",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "ignore_eos",
    "chat_template_kwargs",
    "cache_salt",
    "priority",
    "request_id",
];
/// Far more than any model's context has room for. A tool may grow in translation.
const MAX_TOOLS: usize = 4096;
/// Between texts that become one, as engines join the parts of a message.
const SEPARATOR: &str = "\\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Default)]
pub(super) struct Chat {
    /// Values are JSON.
    fields: BTreeMap<&'static str, String>,
    tools: Vec<String>,
    tool_names: BTreeSet<String>,
    system: Content,
    messages: Vec<Message>,
    /// Those of the latest tool results.
    images: Content,
    has_assistant_spoken: bool,
    pub has_prefill: bool,
}

struct Message {
    role: Role,
    content: Content,
    reasoning: Content,
    calls: Vec<String>,
    call_id: Option<String>,
}

/// Every text in it is the inside of a JSON string.
#[derive(Default)]
pub(super) struct Content(Vec<Part>);

enum Part {
    Text(String),
    /// An `image_url` object.
    Image(String),
}

/// A tool, whose members are JSON but for its name.
pub(super) struct Function<'a> {
    pub name: &'a str,
    pub description: Option<&'a str>,
    pub parameters: Option<&'a str>,
    pub is_strict: bool,
}

impl Content {
    pub fn text(&mut self, escaped: &str) {
        match self.0.last_mut() {
            _ if escaped.is_empty() => {}
            Some(Part::Text(text)) => text.extend([SEPARATOR, escaped]),
            _ => self.0.push(Part::Text(escaped.to_owned())),
        }
    }

    pub fn image(&mut self, escaped_url: &str, detail: Option<Json<'_>>) {
        let url = format!("\"{escaped_url}\"");
        self.0.push(Part::Image(object([("url", Some(&*url)), ("detail", detail.map(Json::raw))])));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_images(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Image(_)))
    }

    fn extend(&mut self, more: Self) {
        for part in more.0 {
            match part {
                Part::Text(text) => self.text(&text),
                image => self.0.push(image),
            }
        }
    }

    /// A plain string where it can be, since some engines take nothing else.
    fn json(&self) -> String {
        let part = |part: &Part| match part {
            Part::Text(text) => format!(r#"{{"type":"text","text":"{text}"}}"#),
            Part::Image(image) => format!(r#"{{"type":"image_url","image_url":{image}}}"#),
        };
        match &self.0[..] {
            [] => "\"\"".into(),
            [Part::Text(text)] => format!("\"{text}\""),
            parts => array(&parts.iter().map(part).collect::<Vec<_>>()),
        }
    }
}

impl Chat {
    pub fn new(request: &RequestView<'_>, limit_name: &'static str) -> Self {
        let mut chat = Self::default();
        chat.set("model", json::quote(&request.model));
        if let Some(limit) = request.max_output {
            chat.set(limit_name, limit);
        }
        if request.stream {
            chat.set("stream", true);
            chat.set("stream_options", r#"{"include_usage":true}"#);
        }
        chat
    }

    pub fn set(&mut self, name: &'static str, json: impl ToString) {
        self.fields.insert(name, json.to_string());
    }

    /// For a field that the API's own reader has no use for.
    pub fn carry(&mut self, name: &str, value: Json<'_>) -> Result {
        match SAME_FIELDS.into_iter().find(|same| *same == name) {
            Some(name) => self.set(name, value.raw()),
            None if matches!(name, "model" | "stream") || value.is_blank() => {}
            None => return Err(Untranslatable::field(name)),
        }
        Ok(())
    }

    pub fn force_tool(&mut self, name: &str) {
        let function = format!(r#"{{"name":{}}}"#, json::quote(name));
        self.set("tool_choice", format!(r#"{{"type":"function","function":{function}}}"#));
    }

    /// `format` has the schema, and may have its name, its description and `strict`.
    pub fn require_schema(&mut self, format: Json<'_>, strict: Option<&str>) {
        let stated = |key| format.get(key).map(Json::raw);
        let schema = object([
            ("name", stated("name").or(Some("\"output\""))),
            ("description", stated("description")),
            ("schema", stated("schema")),
            ("strict", stated("strict").or(strict)),
        ]);
        self.set("response_format", format!(r#"{{"type":"json_schema","json_schema":{schema}}}"#));
    }

    pub fn offer(&mut self, function: &Function<'_>) -> Result {
        if self.tools.len() >= MAX_TOOLS {
            return Err(Untranslatable(format!("name is one of over {MAX_TOOLS}")));
        } else if !self.tool_names.insert(function.name.to_owned()) {
            return Err(Untranslatable("name is that of an earlier tool".into()));
        }
        let function = object([
            ("name", Some(&*json::quote(function.name))),
            ("description", function.description),
            ("parameters", function.parameters.or(Some(r#"{"type":"object","properties":{}}"#))),
            ("strict", function.is_strict.then_some("true")),
        ]);
        self.tools.push(format!(r#"{{"type":"function","function":{function}}}"#));
        Ok(())
    }

    /// Many templates take one system message, at the start. Once the assistant has spoken, adding
    /// to that would change the prefix that is cached, so the text stays in place as the user's.
    pub fn say(&mut self, role: Role, content: Content) {
        match role {
            _ if content.is_empty() && role != Role::User => {}
            Role::System if !self.has_assistant_spoken => self.system.extend(content),
            Role::System => self.turn(Role::User).content.extend(content),
            _ => self.turn(role).content.extend(content),
        }
    }

    pub fn reason(&mut self, reasoning: Content) {
        if !reasoning.is_empty() {
            self.turn(Role::Assistant).reasoning.extend(reasoning);
        }
    }

    /// The id and the arguments are the insides of strings.
    pub fn call(&mut self, id: &str, name: &str, arguments: &str) {
        let function = format!(r#"{{"name":{},"arguments":"{arguments}"}}"#, json::quote(name));
        let call = format!(r#"{{"id":"{id}","type":"function","function":{function}}}"#);
        self.turn(Role::Assistant).calls.push(call);
    }

    /// A tool's message takes only text, so images go into a user's message after the last result.
    pub fn result(&mut self, call_id: &str, result: Content) {
        let mut message = Message::of(Role::Tool);
        message.call_id = Some(format!("\"{call_id}\""));
        for part in result.0 {
            match part {
                Part::Text(text) => message.content.text(&text),
                image => {
                    message.content.text("[image in the next user message]");
                    self.images.0.push(image);
                }
            }
        }
        self.messages.push(message);
    }

    /// Has the reply go on from the last message, and returns its text, if that is the assistant's.
    pub fn continue_last_message(&mut self) -> Option<String> {
        let last = self.messages.last().filter(|it| it.role == Role::Assistant)?;
        let ([Part::Text(_)], []) = (&last.content.0[..], &last.calls[..]) else { return None };
        let text = Json::parse(&last.content.json()).ok()?.text()?.into_owned();
        PREFILL_FLAGS.into_iter().for_each(|(flag, value)| self.set(flag, value));
        self.has_prefill = true;
        Some(text)
    }

    /// Neighbours with one role are one message, as some templates insist that roles alternate.
    fn turn(&mut self, role: Role) -> &mut Message {
        self.show_images();
        self.has_assistant_spoken |= role == Role::Assistant;
        let last = self.messages.pop_if(|last| last.role == role);
        self.messages.push_mut(last.unwrap_or_else(|| Message::of(role)))
    }

    fn show_images(&mut self) {
        if !self.images.is_empty() {
            let content = std::mem::take(&mut self.images);
            self.messages.push(Message { content, ..Message::of(Role::User) });
        }
    }

    pub fn finish(mut self) -> String {
        self.show_images();
        if self.tools.is_empty() {
            // Engines refuse these without tools. A forced tool stays, for the engine to refuse.
            self.fields.remove("parallel_tool_calls");
            self.fields.retain(|name, value| {
                *name != "tool_choice" || !matches!(&**value, "\"auto\"" | "\"none\"")
            });
        } else {
            self.fields.insert("tools", array(&self.tools));
        }
        let system = Some(Message { content: self.system, ..Message::of(Role::System) });
        let messages = system.into_iter().filter(|it| !it.content.is_empty()).chain(self.messages);
        self.fields.insert("messages", array(&messages.map(Message::json).collect::<Vec<_>>()));
        object(self.fields.iter().map(|(name, value)| (*name, Some(&**value))))
    }
}

impl Message {
    fn of(role: Role) -> Self {
        let (content, reasoning) = Default::default();
        Self { role, content, reasoning, calls: Vec::new(), call_id: None }
    }

    fn json(self) -> String {
        let role = match self.role {
            Role::System => "\"system\"",
            Role::User => "\"user\"",
            Role::Assistant => "\"assistant\"",
            Role::Tool => "\"tool\"",
        };
        let reasoning = (!self.reasoning.is_empty()).then(|| self.reasoning.json());
        let calls = (!self.calls.is_empty()).then(|| array(&self.calls));
        object([
            ("role", Some(role)),
            ("tool_call_id", self.call_id.as_deref()),
            // vLLM and Ollama read the first name, and llama.cpp and SGLang the second.
            ("reasoning", reasoning.as_deref()),
            ("reasoning_content", reasoning.as_deref()),
            ("content", Some(&*self.content.json())),
            ("tool_calls", calls.as_deref()),
        ])
    }
}
