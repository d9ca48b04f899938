//! What a request asks of its reply, and whether the reply is that.

use bytes::Bytes;
use tailwise_core::{FinishReason, Quality};

use super::output::ToolCall;
use super::{Output, fits_schema};
use crate::RequestView;
use crate::json::Json;

/// Beyond this, a request's tools or format are not kept, and JSON only has to parse.
const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// A reply may spend a lower output limit on tokens that have no text.
const LEAST_LIMIT_TOKENS: u32 = 16;
/// Each of these fields can end a reply before its first word, or keep it from ending.
const STEERING: [&str; 10] = [
    "stop",
    "stop_sequences",
    "stop_token_ids",
    "logit_bias",
    "allowed_token_ids",
    "ignore_eos",
    "min_tokens",
    "grammar",
    "guided_regex",
    "continue_final_message",
];

/// It outlives the request's body.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    wants_json: bool,
    /// The request itself may be why its reply is empty, or loops.
    is_steered: bool,
    /// Its `tools`, then the schema of its format.
    schemas: Bytes,
    tools_end: usize,
}

impl RequestView<'_> {
    /// A prefill may be a complete message. `hold` takes the copy of its schemas, and may
    /// return nothing for lack of room.
    pub fn expected(
        &self,
        has_prefill: bool,
        hold: impl FnOnce(Bytes) -> Option<Bytes>,
    ) -> Expected {
        let within = |outer| self.stated(outer)?.get("format");
        let format = self.stated("response_format").or(self.stated("output_format"));
        let format = format.or_else(|| within("text")).or_else(|| within("output_config"));
        let kind = format.and_then(|format| format.get("type"));
        let schema = format.and_then(|it| it.get("json_schema").unwrap_or(it).get("schema"));
        let tools = self.stated("tools").or(self.stated("functions"));
        let [tools, schema] = [tools, schema].map(|json| json.map_or("", Json::raw));
        let is_kept = (1..=MAX_SCHEMA_BYTES).contains(&(tools.len() + schema.len()));
        let schemas = is_kept.then(|| hold([tools, schema].concat().into())).flatten();
        Expected {
            wants_json: kind.is_some_and(|kind| kind.is("json_object") || kind.is("json_schema")),
            is_steered: has_prefill
                || self.fields.each().any(|(key, it)| STEERING.contains(&key) && !it.is_blank()),
            tools_end: schemas.as_ref().map_or(0, |_| tools.len()),
            schemas: schemas.unwrap_or_default(),
        }
    }
}

impl Expected {
    /// For a reply that is complete. A sign that the request can explain is not looked for.
    pub fn judge(
        &self,
        output: &Output,
        finish: Option<FinishReason>,
        max_output: Option<u32>,
    ) -> Quality {
        let (is_cut, is_filtered) =
            (finish == Some(FinishReason::Length), finish == Some(FinishReason::ContentFilter));
        let least_limit = if is_cut && output.is_empty() { LEAST_LIMIT_TOKENS } else { 2 };
        let has_room = max_output.is_none_or(|limit| limit >= least_limit);
        let last_text = match output.calls.last() {
            Some(call) => &call.arguments,
            None if output.answer.held_bytes() == 0 => &output.reasoning,
            None => &output.answer,
        };
        Quality {
            empty: (has_room && !self.is_steered && !is_filtered).then(|| output.is_empty()),
            malformed: (!is_cut && !is_filtered && !output.has_choices)
                .then(|| self.is_malformed(output))
                .flatten(),
            // One that ends by itself has repeated what it was asked to.
            looped: (!self.is_steered && !output.has_choices).then(|| is_cut && last_text.loops()),
            ..Quality::default()
        }
    }

    fn is_malformed(&self, output: &Output) -> Option<bool> {
        let (tools, format) =
            str::from_utf8(&self.schemas).ok()?.split_at_checked(self.tools_end)?;
        if !output.calls.is_empty() {
            let tools = Json::parse(tools).unwrap_or(Json::NULL);
            let calls = output.calls.iter().filter(|_| !output.is_full);
            return calls.filter_map(|call| is_bad_call(call, tools)).reduce(|a, b| a || b);
        } else if !self.wants_json || self.is_steered || output.answer.is_blank() {
            return None;
        }
        match output.answer.whole() {
            Some(json) => Some(fits_schema(&json, format) == Some(false)),
            None => (!output.answer.starts_as_json()).then_some(true),
        }
    }
}

fn is_bad_call(call: &ToolCall, tools: Json<'_>) -> Option<bool> {
    let mut functions = tools.elements().map(|tool| tool.get("function").unwrap_or(tool));
    let function = functions.find(|it| it.get("name").is_some_and(|name| name.is(&call.name)));
    let schema = function.and_then(|it| it.get("parameters").or(it.get("input_schema")));
    // Engines write no arguments for a tool that takes none.
    let arguments = if call.arguments.is_blank() { "{}".into() } else { call.arguments.whole()? };
    Some(fits_schema(&arguments, schema.map_or("", Json::raw)) == Some(false))
}
