//! What the stub is to answer. It ends the prompt, the one field that every router passes on.

use std::fmt;
use std::ops::Range;

use memchr::memmem;

/// Each output token.
pub const WORD: &str = " word";
const OPENING: &str = "[script ";

#[derive(Clone, Copy, clap::Args)]
pub struct Script {
    #[arg(long, default_value_t = 256)]
    pub prompt_tokens: usize,
    /// Events of a stream. A whole reply has the same text, and takes as long
    #[arg(long, default_value_t = 16)]
    pub chunks: usize,
    #[arg(long, default_value_t = 1)]
    pub chunk_tokens: usize,
    /// Between chunks
    #[arg(long, default_value_t = 0)]
    pub gap_ms: usize,
    /// Makes it a reply whose tokens are numbered, and which can be continued.
    #[arg(skip)]
    pub tenant: Option<usize>,
}

impl Script {
    /// Also returns the rest of the body, which has any text that the reply is to continue.
    pub fn find(body: &[u8]) -> Option<(Self, &[u8])> {
        let rest = &body[memmem::find(body, OPENING.as_bytes())? + OPENING.len()..];
        let text = str::from_utf8(&rest[..memchr::memchr(b']', rest)?]).ok()?;
        let mut numbers = text.split(' ');
        let mut next = || numbers.next()?.parse().ok();
        let script = Self {
            prompt_tokens: next()?,
            chunks: next()?,
            chunk_tokens: next()?,
            gap_ms: next()?,
            tenant: next(),
        };
        Some((script, rest))
    }

    pub fn output_tokens(self) -> usize {
        self.chunks * self.chunk_tokens
    }

    /// With numbers, a token that is lost or repeated shows even if the count is right.
    pub fn text(self, tokens: Range<usize>) -> String {
        match self.tenant {
            Some(_) => tokens.map(|nth| format!("{WORD}{nth}")).collect(),
            None => WORD.repeat(tokens.len()),
        }
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prompt_tokens, chunks, chunk_tokens, gap_ms, tenant } = self;
        let tenant = tenant.map(|tenant| format!(" {tenant}")).unwrap_or_default();
        write!(f, "{OPENING}{prompt_tokens} {chunks} {chunk_tokens} {gap_ms}{tenant}]")
    }
}
