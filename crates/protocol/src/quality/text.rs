//! The little that is kept of one text.

use std::borrow::Cow;

use crate::json::Json;

/// Prose keeps this many bytes of each end: its start for a shadow, and its end to show a loop.
const END_BYTES: usize = 1024;
/// JSON is kept whole up to this size. A longer one is not checked.
pub(super) const MAX_JSON_BYTES: usize = 64 << 10;
/// Enough for a short reply, which then needs one allocation.
const FIRST_CAPACITY: usize = 256;
/// A loop has gone round this often, over this many bytes. A ruler or a table's row is shorter.
const LEAST_ROUNDS: usize = 4;
const LEAST_LOOP_BYTES: usize = 160;

/// It is kept as the engine escaped it, so that a chunk costs one short copy.
#[derive(Debug, Default)]
pub(super) struct Text {
    escaped: Vec<u8>,
    lacks_middle: bool,
}

impl Text {
    pub fn push(&mut self, escaped: &[u8]) {
        if self.escaped.capacity() == 0 {
            self.escaped.reserve(FIRST_CAPACITY);
        }
        for piece in escaped.chunks(END_BYTES) {
            let length = self.escaped.len() + piece.len();
            if length > 4 * END_BYTES && (length > MAX_JSON_BYTES || !self.may_be_json()) {
                self.escaped.drain(END_BYTES..self.escaped.len() - END_BYTES);
                self.escaped.shrink_to(4 * END_BYTES);
                self.lacks_middle = true;
            }
            self.escaped.extend_from_slice(piece);
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.escaped.len()
    }

    pub fn is_blank(&self) -> bool {
        self.trimmed().is_empty()
    }

    /// `None` if it was too long to keep.
    pub fn whole(&self) -> Option<String> {
        (!self.lacks_middle).then(|| unescaped(&self.escaped)).flatten()
    }

    pub fn start(&self) -> String {
        /// The longest that a character is written in, as two escapes.
        const CHARACTER_BYTES: usize = 12;
        let end = self.escaped.len().min(END_BYTES);
        let mut ends = (end.saturating_sub(CHARACTER_BYTES)..=end).rev();
        ends.find_map(|end| unescaped(&self.escaped[..end])).unwrap_or_default()
    }

    pub fn starts_as_json(&self) -> bool {
        matches!(self.trimmed().first(), Some(b'{' | b'['))
    }

    /// Whether it ends with one stretch over and over.
    pub fn loops(&self) -> bool {
        let end = &self.escaped[self.escaped.len().saturating_sub(END_BYTES)..];
        (1..=end.len() / LEAST_ROUNDS).any(|period| {
            let start = end.len().checked_sub((period * LEAST_ROUNDS).max(LEAST_LOOP_BYTES));
            start.is_some_and(|start| end[start + period..] == end[start..end.len() - period])
        })
    }

    fn may_be_json(&self) -> bool {
        !self.lacks_middle && self.starts_as_json()
    }

    fn trimmed(&self) -> &[u8] {
        let mut rest = &self.escaped[..];
        while let [b' ', more @ ..] | [b'\\', b'n' | b'r' | b't', more @ ..] = rest {
            rest = more;
        }
        rest
    }
}

fn unescaped(escaped: &[u8]) -> Option<String> {
    let quoted = format!("\"{}\"", str::from_utf8(escaped).ok()?);
    Json::parse(&quoted).ok()?.text().map(Cow::into_owned)
}
