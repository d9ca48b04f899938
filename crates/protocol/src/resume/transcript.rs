use std::borrow::Cow;

use tailwise_core::Endpoint;

use super::place::Place;
use crate::event::Event;
use crate::is_translatable;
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
    /// Set if it is a stream of Messages or Responses.
    place: Option<Box<Place>>,
}

impl Transcript {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        let place = is_translatable(endpoint).then(Box::default);
        Self { escaped: Vec::with_capacity(FIRST_CAPACITY), first_event: Box::default(), place }
    }

    pub(crate) fn place(&self) -> Option<&Place> {
        self.place.as_deref()
    }

    pub fn held_bytes(&self) -> usize {
        self.escaped.capacity() + self.first_event.len() + self.place().map_or(0, Place::held_bytes)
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
        if let Some(place) = &mut self.place {
            let text = event.object.and_then(|json| place.advance(json));
            return text.map(|escaped| self.push(escaped.as_bytes())).is_some();
        } else if event.has_more_than_text || event.last_choice > 0 || event.further_outputs > 0 {
            return false;
        }
        let Some(text) = event.text else { return true };
        if self.first_event.is_empty() {
            self.first_event = data.into();
        }
        text.inside_string().map(|escaped| self.push(escaped.as_bytes())).is_some()
    }
}
