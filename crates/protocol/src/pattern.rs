//! Most chunks of a stream differ from the last only in their text, and need no parsing.

use std::ops::Range;

/// A longer event is not worth its memory in every open stream.
const MAX_EVENT_BYTES: usize = 1024;

/// An event that did nothing but carry text, with that text cut out.
#[derive(Debug, Default)]
pub(crate) struct Pattern {
    frame: Vec<u8>,
    gap: usize,
    /// A name that must be replaced, by its place in `frame`.
    model: Option<Range<usize>>,
}

impl Pattern {
    /// `text` is the inside of a string.
    pub fn learn(&mut self, event: &[u8], text: Range<usize>, model: Option<Range<usize>>) {
        self.frame.clear();
        if event.len() <= MAX_EVENT_BYTES {
            self.frame.extend_from_slice(&event[..text.start]);
            self.frame.extend_from_slice(&event[text.end..]);
            let shift = |at: usize| if at > text.start { at - text.len() } else { at };
            (self.gap, self.model) =
                (text.start, model.map(|span| shift(span.start)..shift(span.end)));
        }
    }

    /// `Some` if `event` matches the pattern around some plain text. It holds that text, and the
    /// span of the model name if that must be replaced.
    pub fn fit<'a>(&self, event: &'a [u8]) -> Option<(&'a [u8], Option<Range<usize>>)> {
        let (before, after) = self.frame.split_at_checked(self.gap)?;
        let text = event.strip_prefix(before)?.strip_suffix(after)?;
        let is_plain = |byte: &u8| *byte >= b' ' && !matches!(byte, b'"' | b'\\');
        let fits = !(after.is_empty() || text.is_empty())
            && text.iter().all(is_plain)
            && (text.is_ascii() || str::from_utf8(text).is_ok());
        let shift = |at: usize| if at > self.gap { at + text.len() } else { at };
        fits.then(|| (text, self.model.as_ref().map(|span| shift(span.start)..shift(span.end))))
    }
}
