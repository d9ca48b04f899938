//! Server-sent events: cutting a byte stream into whole events, however it arrives.

use std::borrow::Cow;
use std::ops::Range;

use bytes::{Bytes, BytesMut};

/// Holds back the bytes of an event until its blank line has come.
#[derive(Debug, Default)]
pub struct Framer {
    partial: BytesMut,
}

impl Framer {
    /// The events that `chunk` completes. A chunk of whole events, the usual case, is not copied.
    pub fn push(&mut self, mut chunk: Bytes) -> Bytes {
        if self.partial.is_empty() {
            let whole = chunk.split_to(last_event_end(&chunk, 0));
            self.partial.extend_from_slice(&chunk);
            return whole;
        }
        let searched = self.partial.len();
        self.partial.extend_from_slice(&chunk);
        let end = last_event_end(&self.partial, searched);
        self.partial.split_to(end).freeze()
    }

    pub fn held_bytes(&self) -> usize {
        self.partial.len()
    }

    pub fn take_rest(&mut self) -> Bytes {
        self.partial.split().freeze()
    }
}

/// Whether the line feed at `at` ends a blank line that follows another line.
fn ends_event(bytes: &[u8], at: usize) -> bool {
    matches!(bytes[..at], [.., b'\n'] | [.., b'\n', b'\r'])
}

/// Zero if no event ends at or after `from`.
fn last_event_end(bytes: &[u8], from: usize) -> usize {
    let mut line_feeds = memchr::memrchr_iter(b'\n', &bytes[from..]).map(|at| from + at);
    line_feeds.find(|at| ends_event(bytes, *at)).map_or(0, |at| at + 1)
}

/// The span of each event with its blank line. Bytes left over count as a last event.
pub(crate) fn events(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let ends = memchr::memchr_iter(b'\n', bytes).filter(|at| ends_event(bytes, *at));
    let mut start = 0;
    ends.map(|at| at + 1)
        .chain([bytes.len()])
        .map(move |end| std::mem::replace(&mut start, end)..end)
        .filter(|span| !span.is_empty())
}

/// An event's data; `None` for a comment. Data on several lines is joined, and so not borrowed.
pub(crate) fn data(event: &[u8]) -> Option<Cow<'_, [u8]>> {
    data_lines(event).map(Cow::Borrowed).reduce(|mut joined, line| {
        joined.to_mut().push(b' ');
        joined.to_mut().extend_from_slice(&line);
        joined
    })
}

/// The data of each event in `bytes`, leaving out comments.
pub fn each_data(bytes: &[u8]) -> impl Iterator<Item = Cow<'_, [u8]>> {
    events(bytes).filter_map(|span| data(&bytes[span]))
}

/// The bytes of `event` that became `span` of its joined data, if they are on one line.
pub(crate) fn unjoined(event: &[u8], span: Range<usize>) -> Option<&[u8]> {
    let mut start = span.start;
    for line in data_lines(event) {
        if start <= line.len() {
            return line.get(start..start + span.len());
        }
        start -= line.len() + 1;
    }
    None
}

fn data_lines(event: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', event).chain([event.len()]);
    let lines = ends.map(move |end| &event[std::mem::replace(&mut start, end + 1)..end]);
    lines.filter_map(|line| line.strip_prefix(b"data:")).map(<[u8]>::trim_ascii)
}
