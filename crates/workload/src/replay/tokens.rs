//! Counts a stream's tokens without parsing its JSON, which would cost more than the router does.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use tailwise_protocol::sse;

use crate::client::{Failure, MAX_REPLY_BYTES};

static TEXT_KEYS: LazyLock<[Finder; 2]> =
    LazyLock::new(|| [r#""content":""#, r#""text":""#].map(Finder::new));

/// The emulator sends one token an event.
#[derive(Default)]
pub(super) struct TokenCounter {
    framer: sse::Framer,
    tokens: u32,
    is_done: bool,
}

impl TokenCounter {
    /// Returns how many tokens these bytes completed.
    pub fn feed(&mut self, bytes: Bytes) -> Result<u32, Failure> {
        let (events, before) = (self.framer.push(bytes), self.tokens);
        self.count(&events)?;
        if self.framer.held_bytes() > MAX_REPLY_BYTES {
            return Err(Failure::Broken("an event never ended".into()));
        }
        Ok(self.tokens - before)
    }

    fn count(&mut self, events: &[u8]) -> Result<(), Failure> {
        for data in sse::each_data(events) {
            if *data == *b"[DONE]" {
                self.is_done = true;
            } else if data.starts_with(br#"{"error""#) {
                return Err(Failure::Broken(String::from_utf8_lossy(&data).into()));
            } else if has_text(&data) {
                self.tokens += 1;
            }
        }
        Ok(())
    }

    /// A reply of another length means that a router changed the request, and the race is unfair.
    pub fn finish(mut self, wanted: u32) -> Result<(), Failure> {
        // Some servers leave out the last blank line.
        let rest = self.framer.take_rest();
        self.count(&rest)?;
        if !self.is_done {
            Err(Failure::Broken("it ended without [DONE]".into()))
        } else if self.tokens != wanted {
            Err(Failure::Broken(format!("it had {} tokens, not {wanted}", self.tokens)))
        } else {
            Ok(())
        }
    }
}

fn has_text(data: &[u8]) -> bool {
    let first_byte = |key: &Finder| data.get(key.find(data)? + key.needle().len());
    TEXT_KEYS.iter().find_map(first_byte).is_some_and(|&byte| byte != b'"')
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_TOKENS: &str = ": ping\n\ndata: {\"delta\":{\"content\":\"\"}}\n\n\
        data: {\"delta\":{\"content\":\"a\"}}\r\n\r\ndata: {\"text\":\" b\"}\n\n";

    fn count(stream: &str, piece: usize, wanted: u32) -> Result<(), Failure> {
        let mut counter = TokenCounter::default();
        for bytes in stream.as_bytes().chunks(piece) {
            counter.feed(Bytes::copy_from_slice(bytes))?;
        }
        counter.finish(wanted)
    }

    #[test]
    fn the_count_is_the_same_wherever_the_stream_is_cut() {
        for ending in ["\n\n", "\n"] {
            let stream = format!("{TWO_TOKENS}data: [DONE]{ending}");
            assert!((1..=stream.len()).all(|piece| count(&stream, piece, 2).is_ok()));
        }
    }

    #[test]
    fn a_reply_that_is_short_unfinished_or_an_error_fails() {
        for (ending, wanted, cause) in [
            ("data: [DONE]\n\n", 3, "2 tokens, not 3"),
            ("", 2, "without [DONE]"),
            ("data: {\"error\":\"lost\"}\n\ndata: [DONE]\n\n", 2, "lost"),
        ] {
            let failure = count(&format!("{TWO_TOKENS}{ending}"), 64, wanted).unwrap_err();
            assert!(failure.to_string().contains(cause), "{failure}");
        }
    }
}
