//! What replicas tell each other, off the request's path. None of it is text from a request.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The most news that may wait to be published, as while Redis is away. More is dropped, and the
/// next [`News::Running`] makes up for it.
const MAX_OUTBOX_BYTES: usize = 4 << 20;

/// A number that comes first in a kind names a run, among those of its sender.
///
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
pub(crate) struct Unsent(Vec<u8>);

impl Unsent {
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

/// A message's sender and its news. `None` if `reader` sent it, as a replica hears its own too.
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

#[cfg(test)]
mod tests {
    use super::*;

    /// [`every_kind`] as release 0.1.0 wrote it. Replicas of two releases meet during an upgrade,
    /// and postcard knows fields only by their position, so these bytes must never change.
    const RELEASED: &[u8] = include_bytes!("news_version_1.bin");
    const SENDER: u64 = 0x0102_0304_0506_0708;

    /// No two fields of a kind have the same value, so that swapping them shows.
    fn every_kind() -> Vec<News> {
        let full = Start {
            model: "qwen3-8b".into(),
            endpoint: "chat".into(),
            backend: u64::MAX - 1,
            tenant: 300,
            prompt_tokens: 70_000,
            blocks: vec![(0xdead_beef_0bad_cafe, 0.25), (5, 1.0)],
            preamble_blocks: 4,
            inputs: 2,
            choices: 3,
            max_output: Some(512),
            streams: true,
            session: Some(77),
            tpot: Some(Duration::from_millis(1100)),
            charge: Some(70_512.5),
        };
        let bare = Start {
            blocks: Vec::new(),
            max_output: None,
            streams: false,
            session: None,
            tpot: None,
            charge: None,
            ..full.clone()
        };
        let served = End::Served {
            prompt_tokens: Some(69_990),
            cached_tokens: None,
            output_tokens: Some(200),
            decode_time: Some(Duration::from_micros(2_500_001)),
        };
        vec![
            News::Started(1, full),
            News::Started(2, bare),
            News::FirstToken(1000),
            News::Ended(1, served),
            News::Ended(2, End::Abandoned),
            News::Ended(3, End::Failed),
            News::Running(vec![(4, 0), (5, 130)]),
            News::Response { id: u128::MAX - 2, tenant: 6, backend: 7, conversation: Some(8) },
        ]
    }

    fn assert_is_every_kind(message: &[u8]) {
        let expected = Some((SENDER, every_kind()));
        assert_eq!(format!("{:?}", read(message, 0)), format!("{expected:?}"));
    }

    #[test]
    fn news_is_written_as_it_was_released() {
        let mut unsent = Unsent::default();
        for news in every_kind() {
            unsent.push(&news);
        }
        assert_eq!(unsent.take_message(SENDER).unwrap(), RELEASED);
    }

    #[test]
    fn released_news_is_read_by_all_but_its_sender() {
        assert_is_every_kind(RELEASED);
        assert!(read(RELEASED, SENDER).is_none());
    }

    #[test]
    fn a_kind_from_a_later_release_loses_none_of_the_news_before_it() {
        assert_is_every_kind(&[RELEASED, &[99, 1, 2]].concat());
    }
}
