use std::borrow::Cow;

use crate::event::Event;
use crate::json::Json;

/// Enough for a short reply, which then needs one allocation.
const FIRST_CAPACITY: usize = 512;

/// The text that a stream has passed on. It is kept as the engine escaped it, so a chunk costs one
/// short copy, and nothing is decoded unless the stream breaks.
#[derive(Debug)]
pub struct Transcript {
    /// The inside of a JSON string.
    escaped: Vec<u8>,
    /// The data of the first event with text, which has the reply's id.
    pub(super) first_event: Box<[u8]>,
}

impl Transcript {
    pub(crate) fn new() -> Self {
        Self { escaped: Vec::with_capacity(FIRST_CAPACITY), first_event: Box::default() }
    }

    pub fn held_bytes(&self) -> usize {
        self.escaped.capacity() + self.first_event.len()
    }

    pub fn text(&self) -> String {
        let quoted = format!("\"{}\"", self.escaped());
        Json::parse(&quoted).ok().and_then(Json::text).unwrap_or_default().into_owned()
    }

    pub(super) fn escaped(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.escaped)
    }

    pub(crate) fn push(&mut self, escaped: &[u8]) {
        self.escaped.extend_from_slice(escaped);
    }

    /// False if the event has output that a prefill cannot stand for.
    pub(crate) fn add(&mut self, event: &Event<'_>, data: &[u8]) -> bool {
        if event.has_more_than_text || event.last_choice > 0 || event.further_outputs > 0 {
            return false;
        }
        let Some(text) = event.text else { return true };
        if self.first_event.is_empty() {
            self.first_event = data.into();
        }
        text.inside_string().map(|escaped| self.push(escaped.as_bytes())).is_some()
    }
}
