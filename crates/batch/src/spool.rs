//! A file with no name that holds the lines that are left, so that memory holds only their places.
//!
//! The input itself would not do: it may be UTF-16 or a pipe, or be edited during the run.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

pub(crate) struct Spool {
    file: File,
    length: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    start: u64,
    pub length: usize,
}

impl Span {
    /// Up to `most` bytes from `offset` on.
    pub fn part(self, offset: usize, most: usize) -> Self {
        let length = self.length.saturating_sub(offset).min(most);
        Self { start: self.start + offset as u64, length }
    }
}

impl Spool {
    pub fn new(file: File) -> Self {
        Self { file, length: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) -> io::Result<Span> {
        self.file.write_all(bytes).map_err(|error| {
            io::Error::other(format!("cannot write a scratch copy beside the output: {error}"))
        })?;
        let span = Span { start: self.length, length: bytes.len() };
        self.length += bytes.len() as u64;
        Ok(span)
    }

    pub fn read(&self, span: Span) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; span.length];
        self.file.read_exact_at(&mut bytes, span.start).map(|()| bytes)
    }
}
