//! Text as tokens: one for each whitespace-separated word, and three for each chat message.

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::model::BLOCK_TOKENS;

/// A word's hash, or a token id as the client sent it.
pub(crate) type Token = u64;

const MESSAGE_START: Token = u64::MAX;
const MESSAGE_END: Token = u64::MAX - 1;
const MEDIA_TOKENS: usize = 256;

/// A chat message inside its template.
pub(crate) struct Passage {
    pub tokens: Vec<Token>,
    pub is_system: bool,
}

pub(crate) fn word(text: &str) -> Token {
    xxh3_64(text.as_bytes())
}

pub(crate) fn words(text: &str) -> impl Iterator<Item = Token> {
    text.split_whitespace().map(word)
}

pub(crate) fn message(role: &str, content: impl IntoIterator<Item = Token>) -> Passage {
    let tokens = [MESSAGE_START, word(role)].into_iter().chain(content).chain([MESSAGE_END]);
    Passage { tokens: tokens.collect(), is_system: role == "system" }
}

/// Ends a chat prompt. It begins as the reply will in the next turn's history, so that the reply
/// is found in the cache.
pub(crate) fn reply_opening() -> [Token; 2] {
    [MESSAGE_START, word("assistant")]
}

/// An image or other part that is not text.
pub(crate) fn media(part: &Value) -> impl Iterator<Item = Token> + use<> {
    std::iter::repeat_n(word(&part.to_string()), MEDIA_TOKENS)
}

pub(crate) fn digest(seed: u64, tokens: &[Token]) -> u64 {
    tokens.iter().fold(seed, |hash, token| xxh3_64_with_seed(&token.to_le_bytes(), hash))
}

pub(crate) fn block_hashes(salt: u64, tokens: &[Token]) -> Vec<u64> {
    let chain = |hash: &mut u64, block| {
        *hash = digest(*hash, block);
        Some(*hash)
    };
    tokens.chunks_exact(BLOCK_TOKENS as usize).scan(salt, chain).collect()
}
