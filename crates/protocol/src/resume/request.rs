//! Which requests can be continued, and the body that continues one.

use bytes::Bytes;
use tailwise_core::{Endpoint, Parameters};

use super::Transcript;
use crate::json::Json;
use crate::members::Edits;
use crate::{RequestView, Rewrite};

/// The two must come together: vLLM refuses the first alone.
pub(crate) const PREFILL_FLAGS: [(&str, bool); 2] =
    [("continue_final_message", true), ("add_generation_prompt", false)];
/// A template rewrites or drops the reasoning in a message, so it would not be continued as it is.
const REASONING_TAGS: [&str; 2] = ["<think>", "</think>"];

/// Whether a top-level member makes a second engine's output differ from the rest of the first's.
fn rules_out(endpoint: Endpoint, name: &str, value: Json<'_>) -> bool {
    let is_set = || !value.is_blank();
    match name {
        // A grammar starts again from its beginning.
        "response_format" => is_set() && !value.get("type").is_some_and(|kind| kind.is("text")),
        "tool_choice" | "function_call" => is_set() && !value.is("auto") && !value.is("none"),
        "grammar" | "json_schema" | "structured_outputs" | "structural_tag" | "regex" | "ebnf" => {
            is_set()
        }
        _ if name.starts_with("guided_") => is_set(),
        // There is one prefill, and several replies.
        "n" | "n_cmpl" | "best_of" => value.count().is_some_and(|count| count > 1),
        "use_beam_search" => is_set(),
        // The reply tells of the prompt, which is now longer. A completion's logprobs have offsets.
        "echo" | "prompt_logprobs" | "return_token_ids" | "return_prompt_text" => is_set(),
        "logprobs" => is_set() && endpoint == Endpoint::Completions,
        // The text would not be the end of what the model reads.
        "suffix" | "truncate_prompt_tokens" | "audio" => is_set(),
        _ => false,
    }
}

impl RequestView<'_> {
    /// Whether its reply could be continued from its text. Only top-level members are looked at,
    /// since every stream is asked; the rest waits until one breaks.
    pub fn is_resumable(&self, parameters: &Parameters) -> bool {
        let has_prefill = match self.endpoint {
            // They are continued as a chat, so it is their translation that decides.
            Endpoint::Messages | Endpoint::Responses => {
                return self.stream && self.continues.is_none();
            }
            Endpoint::Chat => self.input.is_array(),
            Endpoint::Completions => self.input.is_string(),
            _ => false,
        };
        let defaults = parameters.defaults.iter();
        let defaults = defaults.filter_map(|(name, json)| Some((&**name, Json::parse(json).ok()?)));
        let is_removed = |flag: &str| parameters.removed.iter().any(|name| name == flag);
        let is_ruled_out = |(name, value)| rules_out(self.endpoint, name, value);
        self.stream
            && has_prefill
            && !self.fields.each().chain(defaults).any(is_ruled_out)
            && !PREFILL_FLAGS.iter().any(|(flag, _)| is_removed(flag))
            && self.unseen_input().is_none()
    }
}

impl Rewrite {
    /// The client's `body`, in pieces, with a prompt that ends in the transcript. That has so many
    /// `tokens`. The error says why it cannot be continued.
    pub fn continued(
        &self,
        body: &Bytes,
        parameters: &Parameters,
        transcript: &Transcript,
        tokens: u32,
    ) -> Result<Vec<Bytes>, &'static str> {
        let (mut edits, escaped) = (Edits::of(body, &self.members), transcript.escaped());
        let stated = |name| {
            let default = || Json::parse(parameters.default_of(&[name])?).ok();
            edits.sent(name).last().filter(|value| !value.is_null()).or_else(default)
        };
        if stated("stop").is_some_and(|stop| may_span_the_cut(stop, &transcript.text())) {
            return Err("a stop string may have begun");
        }
        let least = stated("min_tokens").and_then(Json::count);
        if self.endpoint == Endpoint::Chat {
            if REASONING_TAGS.iter().any(|tag| transcript.text().contains(tag)) {
                return Err("its text has reasoning");
            }
            let flags = PREFILL_FLAGS.map(|(flag, _)| stated(flag).map(Json::raw));
            let messages = stated("messages").and_then(|all| with_prefill(all, flags, &escaped));
            edits.set("messages", messages.ok_or("engines differ on how its messages end")?);
            PREFILL_FLAGS.into_iter().for_each(|(flag, value)| edits.set(flag, value));
        } else {
            let prompt = stated("prompt").and_then(Json::inside_string);
            edits.set("prompt", format!("\"{}{escaped}\"", prompt.ok_or("it has no prompt")?));
        }
        if let Some(least) = least {
            edits.set("min_tokens", least.saturating_sub(tokens));
        }
        Ok(edits.finish())
    }
}

/// An engine looks for stop strings only in its own output. Most hold back text that may begin one.
fn may_span_the_cut(stop: Json<'_>, text: &str) -> bool {
    /// Bounds the search, which is quadratic. No stop string in use is longer.
    const MAX_STOP_BYTES: usize = 256;
    let has_begun = |stop: &str| {
        stop.len() > MAX_STOP_BYTES
            || (1..stop.len()).any(|end| text.as_bytes().ends_with(&stop.as_bytes()[..end]))
    };
    stop.elements().chain([stop]).filter_map(Json::text).any(|stop| has_begun(&stop))
}

/// `flags` has what the request says for each of [`PREFILL_FLAGS`].
fn with_prefill(messages: Json<'_>, flags: [Option<&str>; 2], escaped: &str) -> Option<String> {
    let (last, mut json) = (messages.elements().last()?, messages.raw().to_owned());
    let end_of = |part: Json<'_>| part.span_in(messages.raw().as_bytes()).end;
    match (last.get("role")?.is("assistant"), flags) {
        (true, [Some("true"), _]) => {
            let content = last.get("content").filter(|content| content.is_string())?;
            json.insert_str(end_of(content) - 1, escaped);
        }
        (false, [None | Some("false"), None | Some("true")]) => {
            let prefill = format!(",{{\"role\":\"assistant\",\"content\":\"{escaped}\"}}");
            json.insert_str(end_of(last), &prefill);
        }
        // Without the flag, llama.cpp continues the assistant's last message and vLLM answers it.
        _ => return None,
    }
    Some(json)
}
