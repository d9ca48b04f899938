use bytes::Bytes;
use serde_json::{Map, Value, json};
use tailwise_core::Endpoint;

use super::Transcript;
use crate::sse;

/// What names a reply in each of its events.
const IDENTITY: [&str; 3] = ["id", "created", "object"];

/// Makes the events of a continuation read as the rest of the stream that broke.
#[derive(Clone, Debug)]
pub struct Seam {
    identity: Map<String, Value>,
    /// The output that the client has had. The next engine counts it as prompt.
    pub tokens: u32,
}

impl Seam {
    /// The event that closes a stream.
    pub const DONE: Bytes = Bytes::from_static(b"data: [DONE]\n\n");

    /// The event that closes a Messages stream, which has had its stop reason.
    pub const MESSAGE_STOP: Bytes =
        Bytes::from_static(b"event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n");

    /// `earlier` is the seam that the transcript's own stream began at, if it was a continuation.
    pub fn after(earlier: Option<&Self>, transcript: &Transcript, tokens: u32) -> Self {
        if let Some(earlier) = earlier {
            return Self { tokens: earlier.tokens.saturating_add(tokens), ..earlier.clone() };
        }
        let mut identity: Map<_, _> =
            serde_json::from_slice(&transcript.first_event).unwrap_or_default();
        identity.retain(|key, _| IDENTITY.contains(&key.as_str()));
        Self { identity, tokens }
    }

    /// The last events of a reply that broke off with no token left of its output limit.
    pub fn end_at_limit(&self, endpoint: Endpoint, model: &str) -> Bytes {
        let choice = match endpoint {
            Endpoint::Chat => json!({"index": 0, "delta": {}, "finish_reason": "length"}),
            _ => json!({"index": 0, "text": "", "finish_reason": "length"}),
        };
        let mut event = Value::from(self.identity.clone());
        (event["model"], event["choices"]) = (model.into(), json!([choice]));
        [format!("data: {event}\n\n").into(), Self::DONE].concat().into()
    }

    /// For whole events.
    pub(crate) fn join(&self, events: &[u8]) -> Bytes {
        let mut out = Vec::with_capacity(events.len());
        for event in sse::events(events).map(|span| &events[span]) {
            match sse::data(event).and_then(|data| serde_json::from_slice(&data).ok()) {
                Some(mut object) => {
                    self.rewrite(&mut object);
                    out.extend(format!("data: {}\n\n", Value::Object(object)).bytes());
                }
                None => out.extend_from_slice(event),
            }
        }
        out.into()
    }

    fn rewrite(&self, event: &mut Map<String, Value>) {
        event.extend(self.identity.clone());
        // Clients join the strings of all deltas, so a second role would be added to the first.
        let choice = event.get_mut("choices").and_then(|choices| choices.get_mut(0));
        if let Some(Value::Object(delta)) = choice.and_then(|choice| choice.get_mut("delta")) {
            delta.shift_remove("role");
        }
        if let Some(usage) = event.get_mut("usage") {
            self.move_prefill_to_output(usage);
        }
    }

    fn move_prefill_to_output(&self, usage: &mut Value) -> Option<()> {
        let [read, written] = ["prompt_tokens", "completion_tokens"].map(|key| usage[key].as_u64());
        let (read, written) = read.zip(written)?;
        let prompt = read.saturating_sub(self.tokens.into());
        usage["prompt_tokens"] = prompt.into();
        usage["completion_tokens"] = written.saturating_add(read - prompt).into();
        let cached = usage.pointer_mut("/prompt_tokens_details/cached_tokens")?;
        *cached = cached.as_u64()?.min(prompt).into();
        Some(())
    }
}
