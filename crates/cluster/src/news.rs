//! What replicas tell each other, off the request's path. None of it is text from a request.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The most news that may wait to be published, as while Redis is away. More is dropped, and the
/// next [`News::Running`] makes up for it.
const MAX_OUTBOX_BYTES: usize = 4 << 20;

/// A number that comes first in a kind names a run, among those of its sender.
///
/// New kinds go at the end. A release that does not know one skips the rest of that message, so
/// [`Unsent`] puts no older kind behind it.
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
    /// A request waits for a backend, until it is `Started` or `Ended` under the same number. It is
    /// not listed as running. Releases before 0.4.0 do not know this kind.
    Waiting(u64, Waiting),
    /// The run that is about to be `Started` asked to be batch work. Releases before 0.4.0 do not
    /// know this kind.
    Batch(u64),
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

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Waiting {
    /// Its backend is the likeliest one, and tells apart the pools of a model.
    pub start: Start,
    /// The time until its first token is late, and its last.
    pub ttft_left: Option<Duration>,
    pub e2e_left: Option<Duration>,
    /// It would rather be refused than served late.
    pub rejects: bool,
    /// The backends that it may not use, and the only ones that it may.
    pub excluded: Option<Vec<u64>>,
    pub only: Option<Vec<u64>>,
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
pub(crate) struct Unsent {
    messages: Vec<Vec<u8>>,
    bytes: usize,
    /// The last message ends in a kind that some releases do not know.
    ends_in_new_kind: bool,
}

impl Unsent {
    pub fn push(&mut self, news: &News) {
        if self.bytes >= MAX_OUTBOX_BYTES {
            return;
        }
        let is_new_kind = matches!(news, News::Waiting(..) | News::Batch(_));
        let may_follow = is_new_kind || !self.ends_in_new_kind;
        let message = self.messages.pop_if(|_| may_follow).unwrap_or_default();
        self.bytes -= message.len();
        let message = postcard::to_extend(news, message).unwrap_or_default();
        self.bytes += message.len();
        self.messages.push(message);
        self.ends_in_new_kind = is_new_kind;
    }

    pub fn take_messages(&mut self, sender: u64) -> Vec<Vec<u8>> {
        let messages = std::mem::take(self).messages.into_iter();
        messages.map(|news| [&sender.to_le_bytes(), &news[..]].concat()).collect()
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
        assert_eq!(unsent.take_messages(SENDER), [RELEASED]);
    }

    #[test]
    fn released_news_is_read_by_all_but_its_sender() {
        assert_is_every_kind(RELEASED);
        assert!(read(RELEASED, SENDER).is_none());
    }

    fn waiting(number: u64) -> News {
        let Some(News::Started(_, start)) = every_kind().into_iter().nth(1) else { unreachable!() };
        let (ttft_left, e2e_left) = (Some(Duration::from_secs(3)), Some(Duration::from_secs(40)));
        let (excluded, only) = (Some(vec![5, 6]), Some(vec![7]));
        News::Waiting(number, Waiting { start, ttft_left, e2e_left, rejects: true, excluded, only })
    }

    #[test]
    fn waiting_is_written_as_a_start_and_then_its_own_fields() {
        let started = postcard::to_stdvec(&every_kind()[1]).unwrap();
        let own_fields = [1, 3, 0, 1, 40, 0, 1, 1, 2, 5, 6, 1, 1, 7];
        let expected = [&[5], &started[1..], &own_fields].concat();
        assert_eq!(postcard::to_stdvec(&waiting(2)).unwrap(), expected);
    }

    #[test]
    fn a_release_that_does_not_know_the_new_kinds_loses_no_other_news() {
        let told: Vec<_> =
            every_kind().into_iter().flat_map(|news| [waiting(8), News::Batch(9), news]).collect();
        let mut unsent = Unsent::default();
        told.iter().for_each(|news| unsent.push(news));
        let messages = unsent.take_messages(SENDER);
        assert_eq!(messages.len(), every_kind().len() + 1);
        let each = || messages.iter().map(|message| read(message, 0).unwrap().1.into_iter());
        let is_known = |news: &News| !matches!(news, News::Waiting(..) | News::Batch(_));
        let by_older: Vec<_> = each().flat_map(|news| news.take_while(is_known)).collect();
        assert_eq!(format!("{by_older:?}"), format!("{:?}", every_kind()));
        assert_eq!(format!("{:?}", each().flatten().collect::<Vec<_>>()), format!("{told:?}"));
    }

    #[test]
    fn a_kind_from_a_later_release_loses_none_of_the_news_before_it() {
        assert_is_every_kind(&[RELEASED, &[99, 1, 2]].concat());
    }
}
