//! Keeps a tenant from seeing that another's prompt was cached, on an engine that takes no salt.
//!
//! The reply loses its counts of cache hits, and comes no sooner than it would with only the
//! tenant's own prefixes cached. That needs no knowledge of what other tenants have sent, so it
//! holds across restarts and replicas.
//!
//! A prefill also holds a slot and stalls the engine's other replies, and a tenant could watch for
//! that. So where a prompt is known to begin like another tenant's, it keeps its slot until its
//! reply is passed on, and its tenant's other replies from that backend stall as they would have.

use std::collections::VecDeque;
use std::io;
use std::num::NonZeroUsize;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::SizeHint;
use lru::LruCache;
use parking_lot::Mutex;
use tailwise_core::EngineKind;
use tailwise_engines::quirks;
use tailwise_prompt::Prompt;
use tailwise_protocol::{hide_cache_hits, hide_cache_hits_in_events};
use tailwise_scheduler::TenantId;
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
/// A gap of more decode steps than this in a stream is taken for a prefill.
const LONGEST_GAP_STEPS: u32 = 3;
/// The tenants with a stall that a backend remembers. A stall lasts for one prefill.
const MAX_STALLS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// What has been sent to an engine that keeps one cache for all tenants.
pub(crate) struct SharedCache {
    /// The salts under which each block of a prompt was sent first and last.
    senders: Mutex<LruCache<u64, [u64; 2]>>,
    stalls: Mutex<LruCache<TenantId, Stall>>,
}

/// The time that the engine would have spent on a tenant's prefills, had it not had them cached.
#[derive(Clone, Copy)]
struct Stall {
    until: Instant,
    total: Duration,
}

impl Default for SharedCache {
    fn default() -> Self {
        Self { senders: LruCache::unbounded().into(), stalls: LruCache::sparse(MAX_STALLS).into() }
    }
}

impl SharedCache {
    /// Returns the shares of the prompt that were sent before under another salt, and under its own.
    fn note(&self, prompt: &Prompt) -> (f32, f32) {
        let (mut senders, mut others, mut own) = (self.senders.lock(), 0.0, 0.0);
        for block in &prompt.blocks {
            let unsalted = block.hash ^ prompt.salt;
            let Some(salts) = senders.get_mut(&unsalted) else {
                senders.put(unsalted, [prompt.salt; 2]);
                continue;
            };
            if *salts != [prompt.salt; 2] {
                others = block.end;
            }
            if salts.contains(&prompt.salt) {
                own = block.end;
            } else {
                salts[1] = prompt.salt;
            }
        }
        while senders.len() > MAX_BLOCKS {
            senders.pop_lru();
        }
        (others, own)
    }

    fn stall(&self, tenant: TenantId, prefill: Duration) {
        let (mut stalls, now) = (self.stalls.lock(), Instant::now());
        let stall =
            stalls.get_or_insert_mut(tenant, || Stall { until: now, total: Duration::ZERO });
        let more = (now + prefill).saturating_duration_since(stall.until.max(now));
        *stall = Stall { until: stall.until.max(now) + more, total: stall.total + more };
    }

    fn stall_of(&self, tenant: TenantId) -> Option<Stall> {
        self.stalls.lock().peek(&tenant).copied()
    }
}

/// How one attempt's reply is to hide cache hits.
#[derive(Clone)]
pub(crate) struct Mask {
    cache: Arc<SharedCache>,
    tenant: TenantId,
    sent_at: Instant,
    /// Its tenant's stalls up to then.
    stalled_before: Duration,
    step: Duration,
    /// Such a hit would be learnt as a quick prefill, and shorten the delay that is to hide it.
    pub may_hit_anothers_prefix: bool,
    pub keeps_slot: bool,
    /// How much later the client gets the reply.
    pub delay: Duration,
}

impl Mask {
    /// For an attempt that is about to be sent. `None` if a salt keeps its prompt apart.
    pub fn begin(attempt: &Attempt<'_>, tenant: TenantId) -> Option<Self> {
        let Attempt { backend, call, placement, limits, .. } = attempt;
        let engine = backend.engine();
        if !call.endpoint.generates() || quirks(engine).takes_cache_salt.contains(&call.endpoint) {
            return None;
        }
        let (cache, prediction) = (backend.seen.shared_cache.clone(), placement.prediction);
        let own_cached = prediction.cached_tokens as f32 / prediction.prompt_tokens.max(1) as f32;
        let (others, own_sent) = cache.note(&call.prompt);
        // A provider serves requests on many machines, so one does not stall another.
        let keeps_slot =
            others > own_cached.max(own_sent) + TELLING_SHARE && engine != EngineKind::Hosted;
        if keeps_slot {
            cache.stall(tenant, placement.idle_prefill.min(limits.first_token_timeout));
        }
        Some(Self {
            stalled_before: cache.stall_of(tenant).map_or(Duration::ZERO, |stall| stall.total),
            cache,
            tenant,
            sent_at: Instant::now(),
            step: placement.idle_step,
            may_hit_anothers_prefix: others > own_cached + TELLING_SHARE,
            keeps_slot,
            delay: Duration::ZERO,
        })
    }

    /// Sets the delay. `None` for an error, which has nothing to hide.
    pub fn fit(self, attempt: &Attempt<'_>, answer: &Answer) -> Option<Self> {
        let Attempt { call, placement, limits, .. } = attempt;
        let (took, mut due) = (self.sent_at.elapsed(), placement.idle_prefill);
        match answer {
            Answer::Stream(_) => {}
            Answer::Whole(response) => {
                let whole = response.body();
                let (most_prompt, most_output) = call.most_usage(placement.context.known());
                let output = whole.usage.within(most_prompt, most_output).output;
                let tokens = output.or(whole.rough_output_tokens).unwrap_or(0);
                let steps = (tokens / call.choices / call.prompt.inputs).saturating_sub(1);
                due = match whole.usage.cached {
                    Some(cached) if cached <= placement.prediction.cached_tokens => took,
                    _ => due.saturating_add(self.step.saturating_mul(steps)).max(took),
                };
                if let Some(stall) = self.cache.stall_of(self.tenant) {
                    due = due.saturating_add(stall.total.saturating_sub(self.stalled_before));
                }
            }
            _ => return None,
        }
        Some(Self { delay: due.min(limits.first_token_timeout).saturating_sub(took), ..self })
    }
}

/// Reads a reply as it comes, and passes each part on equally late. A burst after a held first
/// token would give the hold away.
pub(crate) struct Masked {
    source: Option<ReplyBody>,
    has_ended: bool,
    pub is_whole: bool,
    mask: Mask,
    /// When the last part was read, and when it is due.
    last: Option<(Instant, Instant)>,
    held: VecDeque<(Instant, Bytes)>,
    held_bytes: usize,
    alarm: Pin<Box<Sleep>>,
}

impl Masked {
    pub fn over(source: ReplyBody, mask: Option<Mask>) -> ReplyBody {
        let Some(mask) = mask else { return source };
        ReplyBody::Masked(Box::new(Self {
            is_whole: matches!(source, ReplyBody::Whole { .. }),
            source: Some(source),
            has_ended: false,
            alarm: Box::pin(sleep(mask.delay)),
            mask,
            last: None,
            held: VecDeque::new(),
            held_bytes: 0,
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
            None if !self.has_ended => Poll::Pending,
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
        match self.is_whole && self.has_ended {
            true => SizeHint::with_exact(self.held_bytes as u64),
            false => SizeHint::default(),
        }
    }

    fn read(&mut self, cx: &mut Context<'_>) {
        // With no delay, a slow client holds the engine back as it does without a mask.
        while !self.has_ended
            && (self.is_whole
                || self.held_bytes < if self.mask.delay.is_zero() { 1 } else { MAX_HELD_BYTES })
            && let Some(source) = &mut self.source
        {
            let Poll::Ready(next) = source.poll_bytes(cx) else { return };
            let Some(Ok(bytes)) = next else {
                self.has_ended = true;
                // Dropping the source frees the request's slot.
                return self.source = self.source.take().filter(|_| self.mask.keeps_slot);
            };
            let due = self.due_for_next_part();
            let late_seconds = self.mask.delay.as_secs_f64().round() as u64;
            let bytes = if self.is_whole {
                hide_cache_hits(&bytes, late_seconds).map_or(bytes, Bytes::from)
            } else {
                hide_cache_hits_in_events(bytes, late_seconds)
            };
            self.held_bytes += bytes.len();
            self.held.push_back((due, bytes));
        }
    }

    fn due_for_next_part(&mut self) -> Instant {
        let (mask, now) = (&mut self.mask, Instant::now());
        let mut due = now + mask.delay;
        if let Some(stall) = mask.cache.stall_of(mask.tenant).filter(|stall| stall.until > now) {
            // What the engine really took for the prefill must not show after the stall.
            if let Some((read_at, last_due)) = self.last {
                due = last_due + (now - read_at).min(mask.step.saturating_mul(LONGEST_GAP_STEPS));
            }
            due = due.max(stall.until);
            mask.delay = due - now;
        }
        self.last = Some((now, due));
        due
    }
}
