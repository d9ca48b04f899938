//! Keeps a tenant from seeing that another's prompt was cached, on an engine that takes no salt.
//!
//! The reply loses its counts of cache hits, and comes no sooner than it would with only the
//! tenant's own prefixes cached. That needs no knowledge of what other tenants have sent, so it
//! holds across restarts and replicas.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::SizeHint;
use lru::LruCache;
use parking_lot::Mutex;
use tailwise_engines::quirks;
use tailwise_prompt::Prompt;
use tailwise_protocol::{hide_cache_hits, hide_cache_hits_in_events};
use tokio::time::{Instant, Sleep, sleep};

use crate::attempt::Attempt;
use crate::body::ReplyBody;
use crate::respond::Answer;

/// With this much held, the engine's stream is left unread.
const MAX_HELD_BYTES: usize = 1 << 20;

/// For each backend: as many as the scheduler remembers by default.
const MAX_BLOCKS: usize = 65_536;
/// A smaller share of a prompt makes little difference to its time.
const TELLING_SHARE: f32 = 0.1;

/// The salt under which each block of a prompt was sent to a backend; `None` for several.
pub(crate) struct Senders(Mutex<LruCache<u64, Option<u64>>>);

impl Default for Senders {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

impl Senders {
    /// Returns the share of the prompt that has also been sent under another salt.
    fn note(&self, prompt: &Prompt) -> f32 {
        let (mut senders, mut shared) = (self.0.lock(), 0.0);
        for block in &prompt.blocks {
            let sender = senders.get_or_insert_mut(block.hash ^ prompt.salt, || Some(prompt.salt));
            if *sender != Some(prompt.salt) {
                (*sender, shared) = (None, block.end);
            }
            if senders.len() > MAX_BLOCKS {
                senders.pop_lru();
            }
        }
        shared
    }
}

impl Attempt<'_> {
    /// Its prompt goes into a cache that all tenants share.
    pub fn shares_cache(&self) -> bool {
        let endpoint = self.call.endpoint;
        endpoint.generates() && !quirks(self.backend.engine()).takes_cache_salt.contains(&endpoint)
    }

    /// Such a hit would be learnt as a quick prefill, and shorten the delay that is to hide it.
    pub fn may_hit_anothers_prefix(&self) -> bool {
        let prediction = self.placement.prediction;
        let own = prediction.cached_tokens as f32 / prediction.prompt_tokens.max(1) as f32;
        self.backend.seen.senders.note(&self.call.prompt) > own + TELLING_SHARE
    }

    /// How much later the reply must be passed on. `None` for an error.
    pub fn cache_delay(&self, answer: &Answer, took: Duration) -> Option<Duration> {
        let placement = self.placement;
        let due = match answer {
            Answer::Stream(_) => placement.idle_prefill,
            Answer::Whole(response) => {
                let whole = response.body();
                if whole.usage.cached.is_some_and(|it| it <= placement.prediction.cached_tokens) {
                    return Some(Duration::ZERO);
                }
                let (most_prompt, most_output) = self.call.most_usage(placement.context.known());
                let output = whole.usage.within(most_prompt, most_output).output;
                let tokens = output.or(whole.rough_output_tokens).unwrap_or(0);
                let steps =
                    (tokens / self.call.choices / self.call.prompt.inputs).saturating_sub(1);
                placement.idle_prefill.saturating_add(placement.idle_step.saturating_mul(steps))
            }
            _ => return None,
        };
        Some(due.min(self.limits.first_token_timeout).saturating_sub(took))
    }
}

/// Reads a reply as it comes, so that its slot is freed on time, and passes each part on equally
/// late. A burst after a held first token would give the hold away.
pub(crate) struct Masked {
    /// `None` once it has ended.
    source: Option<ReplyBody>,
    is_whole: bool,
    delay: Duration,
    held: VecDeque<(Instant, Bytes)>,
    held_bytes: usize,
    alarm: Pin<Box<Sleep>>,
}

impl Masked {
    pub fn over(source: ReplyBody, delay: Option<Duration>) -> ReplyBody {
        let Some(delay) = delay else { return source };
        ReplyBody::Masked(Box::new(Self {
            is_whole: matches!(source, ReplyBody::Whole { .. }),
            source: Some(source),
            delay,
            held: VecDeque::new(),
            held_bytes: 0,
            alarm: Box::pin(sleep(delay)),
        }))
    }

    /// Ready when there is something to pass on, or nothing more will come.
    pub fn poll_due(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.read(cx);
        match self.held.front() {
            Some((due, _)) if *due > Instant::now() => {
                self.alarm.as_mut().reset(*due);
                self.alarm.as_mut().poll(cx)
            }
            None if self.source.is_some() => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    pub fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        ready!(self.poll_due(cx));
        let bytes = self.held.pop_front().map(|(_, bytes)| bytes);
        self.held_bytes -= bytes.as_ref().map_or(0, Bytes::len);
        Poll::Ready(bytes.map(Ok))
    }

    pub fn size_hint(&self) -> SizeHint {
        match self.is_whole && self.source.is_none() {
            true => SizeHint::with_exact(self.held_bytes as u64),
            false => SizeHint::default(),
        }
    }

    fn read(&mut self, cx: &mut Context<'_>) {
        let late_seconds = self.delay.as_secs_f64().round() as u64;
        // With no delay, a slow client holds the engine back as it does without a mask.
        let most = if self.delay.is_zero() { 1 } else { MAX_HELD_BYTES };
        while let Some(source) =
            self.source.as_mut().filter(|_| self.held_bytes < most || self.is_whole)
        {
            let Poll::Ready(next) = source.poll_bytes(cx) else { return };
            let Some(Ok(bytes)) = next else { return self.source = None };
            let bytes = match self.is_whole {
                true => hide_cache_hits(&bytes, late_seconds).map_or(bytes, Bytes::from),
                false => hide_cache_hits_in_events(bytes, late_seconds),
            };
            self.held_bytes += bytes.len();
            self.held.push_back((Instant::now() + self.delay, bytes));
        }
    }
}
