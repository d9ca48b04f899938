//! A reply's body without its counts of cache hits, and later than it came.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::SizeHint;
use tailwise_protocol::{hide_cache_hits, hide_cache_hits_in_events};
use tokio::time::{Instant, Sleep, sleep};

use super::Mask;
use crate::proxy::ReplyBody;
use crate::request::Charge;
use crate::tenants::Reading;

/// With this much held, the engine's stream is left unread.
const MAX_HELD_BYTES: usize = 1 << 20;
/// During a stall, a gap of more decode steps than this is taken for the real prefill.
const MAX_GAP_STEPS: u32 = 3;

/// Reads a reply as it comes, and passes its parts on with the gaps that they came with. A burst
/// after a held first token would give the hold away.
pub(crate) struct Masked {
    pub is_events: bool,
    /// It owns the request, so dropping it frees the slot.
    source: Option<ReplyBody>,
    has_ended: bool,
    /// The engine would have been busy with the request until its last part is passed on.
    keeps_slot: bool,
    mask: Mask,
    held: VecDeque<Part>,
    held_bytes: usize,
    charge: Charge,
    last_read_at: Option<Instant>,
    /// When the part before the held ones was due.
    last_due: Option<Instant>,
    alarm: Pin<Box<Sleep>>,
}

struct Part {
    bytes: Bytes,
    read_at: Instant,
    /// After the part before.
    gap: Duration,
    /// What its tenant is charged when it is due.
    reading: Option<Reading>,
}

impl Masked {
    pub(in crate::proxy) fn over(source: ReplyBody, mask: Option<Mask>) -> ReplyBody {
        let Some(mask) = mask else { return source };
        ReplyBody::Masked(Box::new(Self {
            is_events: source.is_events(),
            source: Some(source),
            has_ended: false,
            keeps_slot: !mask.stall.length.is_zero(),
            alarm: Box::pin(sleep(mask.delay)),
            charge: mask.charge.another(),
            mask,
            held: VecDeque::new(),
            held_bytes: 0,
            last_read_at: None,
            last_due: None,
        }))
    }

    /// Ready when there is something to pass on, or nothing more will come.
    pub(in crate::proxy) fn poll_due(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.read(cx);
        ready!(match self.next_due() {
            Some(due) if due > Instant::now() => {
                self.alarm.as_mut().reset(due);
                self.alarm.as_mut().poll(cx)
            }
            None if !self.has_ended => Poll::Pending,
            _ => Poll::Ready(()),
        });
        let reading = self.held.front_mut().and_then(|part| part.reading.take());
        if let Some((meter, reading)) = self.mask.meter.as_ref().zip(reading) {
            meter.release(reading);
        }
        Poll::Ready(())
    }

    pub(in crate::proxy) fn poll_bytes(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Bytes>>> {
        ready!(self.poll_due(cx));
        let Some((due, part)) = self.next_due().zip(self.held.pop_front()) else {
            return Poll::Ready(None);
        };
        let paused = (due - part.read_at).saturating_sub(self.mask.delay);
        self.mask.paused.store(paused.as_micros() as u64, Ordering::Relaxed);
        (self.last_due, self.held_bytes) = (Some(due), self.held_bytes - part.bytes.len());
        Poll::Ready(Some(Ok(part.bytes)))
    }

    pub(in crate::proxy) fn size_hint(&self) -> SizeHint {
        if !self.is_events && self.has_ended {
            SizeHint::with_exact(self.held_bytes as u64)
        } else {
            SizeHint::default()
        }
    }

    /// It is worked out at each poll, since a stall ends early if the engine refuses its request.
    fn next_due(&self) -> Option<Instant> {
        let part = self.held.front()?;
        let due = self
            .last_due
            .map_or(part.read_at + self.mask.delay, |last| (last + part.gap).max(part.read_at));
        // Prompts that were sent after this one do not hold up its first token.
        let is_first_token = self.is_events && self.last_due.is_none();
        let stall = self.mask.cache.stall_of(self.mask.tenant);
        let stall = stall.filter(|stall| stall.since <= due && !is_first_token);
        Some(stall.map_or(due, |stall| stall.until.clamp(due, due + stall.longest)))
    }

    fn read(&mut self, cx: &mut Context<'_>) {
        while !self.has_ended && self.has_room() {
            let Some(source) = &mut self.source else { return };
            let Poll::Ready(next) = source.poll_bytes(cx) else { return };
            match next {
                Some(Ok(bytes)) => self.hold(bytes),
                _ => self.has_ended = true,
            }
        }
        if self.has_ended && !self.keeps_slot {
            self.source = None;
        }
    }

    /// With nothing to delay, a slow client holds the engine back as it does without a mask.
    fn has_room(&mut self) -> bool {
        let is_delayed = self.keeps_slot || !self.mask.delay.is_zero();
        let is_under_limit = self.held_bytes < if is_delayed { MAX_HELD_BYTES } else { 1 };
        !self.is_events || (is_under_limit && self.charge.grow_reply_to(self.held_bytes))
    }

    fn hold(&mut self, bytes: Bytes) {
        let (mask, read_at) = (&self.mask, Instant::now());
        let last_read_at = self.last_read_at.replace(read_at).unwrap_or(read_at);
        let mut gap = read_at - last_read_at;
        if let Some(stall) =
            mask.cache.stall_of(mask.tenant).filter(|stall| stall.until > last_read_at)
        {
            // The engine's real prefill must not show after the stall, or be waited for twice.
            let stalled = stall.until.min(read_at) - stall.since.max(last_read_at);
            gap = gap.saturating_sub(stalled).max(gap.min(mask.step.saturating_mul(MAX_GAP_STEPS)));
            self.keeps_slot = true;
        }
        let late_seconds = mask.delay.as_secs_f64().round() as u64;
        let bytes = if self.is_events {
            hide_cache_hits_in_events(bytes, late_seconds)
        } else {
            hide_cache_hits(&bytes, late_seconds).map_or(bytes, Bytes::from)
        };
        self.held_bytes += bytes.len();
        let reading = mask.meter.as_ref().map(|meter| meter.hold());
        self.held.push_back(Part { bytes, read_at, gap, reading });
    }
}
