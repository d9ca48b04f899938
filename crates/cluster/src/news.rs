//! What replicas tell each other, off the request's path. None of it is text from a request.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What may wait for the next call. More is dropped, and the next `Running` corrects for it.
const MAX_OUTBOX_BYTES: usize = 4 << 20;

/// New kinds go at the end: a release that does not know one skips the rest of that message.
#[derive(Debug, Deserialize, Serialize)]
pub enum News {
    Started(u64, Start),
    FirstToken(u64),
    Ended(u64, End),
    /// Every run that the sender has, with its chunks so far.
    Running(Vec<(u64, u32)>),
    /// Where a response is kept, by a hash of its id.
    Response {
        id: u128,
        tenant: u64,
        backend: u64,
        conversation: Option<u64>,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Start {
    pub model: String,
    pub endpoint: String,
    pub backend: u64,
    pub tenant: u64,
    pub prompt_tokens: u32,
    /// Each block's hash and end.
    pub blocks: Vec<(u64, f32)>,
    pub preamble_blocks: usize,
    pub inputs: u32,
    pub choices: u32,
    pub max_output: Option<u32>,
    pub streams: bool,
    pub session: Option<u64>,
    pub tpot: Option<Duration>,
    /// The tokens that it has reserved, on its first attempt.
    pub charge: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum End {
    Served {
        prompt_tokens: Option<u32>,
        cached_tokens: Option<u32>,
        output_tokens: Option<u32>,
        decode_time: Option<Duration>,
    },
    Abandoned,
    Failed,
}

#[derive(Default)]
pub(crate) struct Outbox(Vec<u8>);

impl Outbox {
    pub fn push(&mut self, news: &News) {
        if self.0.len() < MAX_OUTBOX_BYTES {
            self.0 = postcard::to_extend(news, std::mem::take(&mut self.0)).unwrap_or_default();
        }
    }

    pub fn take_message(&mut self, sender: u64) -> Option<Vec<u8>> {
        let news = std::mem::take(&mut self.0);
        (!news.is_empty()).then(|| [&sender.to_le_bytes(), &news[..]].concat())
    }
}

/// The sender and its news, unless that is `reader` itself.
pub(crate) fn read(message: &[u8], reader: u64) -> Option<(u64, Vec<News>)> {
    let (sender, mut rest) = message.split_first_chunk()?;
    let sender = Some(u64::from_le_bytes(*sender)).filter(|sender| *sender != reader)?;
    let next = || {
        let news;
        (news, rest) = postcard::take_from_bytes(rest).ok()?;
        Some(news)
    };
    Some((sender, std::iter::from_fn(next).collect()))
}
