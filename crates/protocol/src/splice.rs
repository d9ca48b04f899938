use std::ops::Range;

use bytes::Bytes;

/// Replacements for ranges of a buffer that do not overlap. Every other byte is kept.
#[derive(Debug, Default)]
pub(crate) struct Splices<'a>(Vec<(Range<usize>, &'a str)>);

impl<'a> Splices<'a> {
    pub fn replace(&mut self, range: Range<usize>, text: &'a str) {
        self.0.push((range, text));
    }

    /// Copies only if something changes.
    pub fn apply(mut self, original: Bytes) -> Bytes {
        if self.0.is_empty() {
            return original;
        }
        self.0.sort_by_key(|(range, _)| range.start);
        let added: usize = self.0.iter().map(|(_, text)| text.len()).sum();
        let mut out = Vec::with_capacity(original.len() + added);
        let mut kept_from = 0;
        for (range, text) in self.0 {
            out.extend_from_slice(&original[kept_from..range.start]);
            out.extend_from_slice(text.as_bytes());
            kept_from = range.end;
        }
        out.extend_from_slice(&original[kept_from..]);
        out.into()
    }
}
