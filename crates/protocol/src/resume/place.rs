//! How far a backend's own Messages or Responses stream has come.

use crate::json::Json;

/// What the rest of such a stream must agree with. Only a reply of one text is followed.
#[derive(Debug, Default)]
pub(crate) struct Place {
    pub response_id: Option<String>,
    pub created_at: Option<u64>,
    pub item_id: String,
    pub next_sequence_number: u64,
    /// Its text has been opened, and nothing has begun to close it.
    pub is_in_text: bool,
    has_had_text: bool,
}

impl Place {
    /// Returns the text that the event adds, still escaped. `None` if it has any other output.
    pub fn advance<'a>(&mut self, event: Json<'a>) -> Option<&'a str> {
        let (mut kind, mut inner, mut number) = (Json::NULL, Json::NULL, None);
        event.each_member(|key, value| match key {
            "type" => kind = value,
            "sequence_number" => number = Some(value),
            "delta" | "content_block" | "part" | "item" | "response" => inner = value,
            _ => {}
        });
        if let Some(number) = number.and_then(Json::count) {
            self.next_sequence_number = u64::from(number) + 1;
        }
        let text = |key| inner.get(key).and_then(Json::inside_string);
        match kind.inside_string()? {
            "content_block_delta" if self.is_in_text => return text("text"),
            "response.output_text.delta" if self.is_in_text => return inner.inside_string(),
            "content_block_start" | "response.content_part.added" if !self.has_had_text => {
                (self.is_in_text, self.has_had_text) = (true, true);
                return text("text")
                    .filter(|_| matches!(text("type"), Some("text" | "output_text")));
            }
            "response.created" => {
                self.response_id = Some(inner.get("id")?.text()?.into());
                self.created_at = inner.get("created_at").and_then(Json::count).map(u64::from);
            }
            "response.output_item.added" if self.item_id.is_empty() => {
                text("type").filter(|kind| *kind == "message")?;
                self.item_id = inner.get("id")?.text()?.into();
            }
            "content_block_stop" | "message_delta" => self.is_in_text = false,
            kind if kind.ends_with(".done") => self.is_in_text = false,
            "message_start" | "response.in_progress" | "ping" | "keepalive" => {}
            _ => return None,
        }
        Some("")
    }

    pub fn held_bytes(&self) -> usize {
        self.item_id.len() + self.response_id.as_ref().map_or(0, String::len)
    }
}
