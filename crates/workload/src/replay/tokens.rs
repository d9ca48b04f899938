//! Counts a stream's tokens without parsing its JSON, which would cost more than the router does.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::client::{Failure, MAX_REPLY_BYTES};

static TEXT_KEYS: LazyLock<[Finder; 2]> =
    LazyLock::new(|| [r#""content":""#, r#""text":""#].map(Finder::new));

/// The emulator sends one token an event.
#[derive(Default)]
pub(super) struct TokenCounter {
    unread: Vec<u8>,
    tokens: u32,
    is_done: bool,
}

impl TokenCounter {
    /// Returns how many tokens these bytes completed.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<u32, Failure> {
        self.unread.extend_from_slice(bytes);
        let (mut start, before) = (0, self.tokens);
        for end in memchr::memchr_iter(b'\n', &self.unread) {
            match self.unread[start..end].strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                Some(b"[DONE]") => self.is_done = true,
                Some(data) if data.starts_with(br#"{"error""#) => {
                    return Err(Failure::Broken(String::from_utf8_lossy(data).into()));
                }
                Some(data) if has_text(data) => self.tokens += 1,
                _ => {}
            }
            start = end + 1;
        }
        self.unread.drain(..start);
        if self.unread.len() > MAX_REPLY_BYTES {
            Err(Failure::Broken("a line never ended".into()))
        } else {
            Ok(self.tokens - before)
        }
    }

    /// A reply of another length means that a router changed the request, and the race is unfair.
    pub fn finish(self, wanted: u32) -> Result<(), Failure> {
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
        stream.as_bytes().chunks(piece).try_for_each(|bytes| counter.feed(bytes).map(drop))?;
        counter.finish(wanted)
    }

    #[test]
    fn the_count_is_the_same_wherever_the_stream_is_cut() {
        let stream = format!("{TWO_TOKENS}data: [DONE]\n\n");
        assert!((1..=stream.len()).all(|piece| count(&stream, piece, 2).is_ok()));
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
