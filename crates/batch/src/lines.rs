//! The lines of a text file, however it was saved.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(crate) struct Lines<R> {
    text: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    max_bytes: usize,
    line: Vec<u8>,
    number: u64,
    follows_return: bool,
}

pub(crate) struct Line<'a> {
    /// From 1, as an editor counts.
    pub number: u64,
    /// Without the white space around it. `None` if it is too long.
    pub text: Option<&'a [u8]>,
}

impl<R: Read> Lines<R> {
    pub fn new(file: R, max_bytes: usize) -> Self {
        // Bytes that are not UTF-8 pass through, so that their line is refused and not altered.
        let text = BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file));
        Self { text, max_bytes, line: Vec::new(), number: 0, follows_return: false }
    }

    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        self.line.clear();
        loop {
            let buffer = self.text.fill_buf()?;
            let Some(&first) = buffer.first() else {
                if self.line.is_empty() {
                    return Ok(None);
                }
                break;
            };
            if std::mem::take(&mut self.follows_return) && first == b'\n' {
                self.text.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            if self.line.len() <= self.max_bytes {
                self.line.extend_from_slice(&buffer[..length]);
            }
            self.follows_return = buffer.get(length) == Some(&b'\r');
            self.text.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                break;
            }
        }
        self.number += 1;
        // Files that were concatenated have a byte order mark where each began.
        let text = self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line).trim_ascii();
        let text = (self.line.len() <= self.max_bytes).then_some(text);
        Ok(Some(Line { number: self.number, text }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_keep_their_numbers_at_any_length_and_with_any_ending() {
        const MAX_BYTES: usize = 9000;
        let mut random = fastrand::Rng::with_seed(1);
        for ending in ["\n", "\r\n", "\r"] {
            // The first ending straddles two reads.
            let lengths = [8191, 0, MAX_BYTES, MAX_BYTES + 1, 30_000, 1];
            let lengths = lengths.into_iter().chain((0..40).map(|_| random.usize(1..12_000)));
            let written: Vec<_> = lengths.map(|length| "x".repeat(length)).collect();
            let file = written.join(ending);
            let mut lines = Lines::new(file.as_bytes(), MAX_BYTES);
            for (text, number) in written.iter().zip(1..) {
                let line = lines.next().unwrap().unwrap();
                assert_eq!(line.number, number);
                assert_eq!(line.text, (text.len() <= MAX_BYTES).then_some(text.as_bytes()));
            }
            assert!(lines.next().unwrap().is_none());
        }
    }
}
