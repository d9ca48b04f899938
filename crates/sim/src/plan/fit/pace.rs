//! Whether a fitted engine is as slow as the real one. A fit is right for the typical stretch of a
//! request, and a queue turns a small error in the total into a large one in the capacity.

use std::collections::BTreeMap;
use std::time::Duration;

use tailwise_core::Moment;
use tailwise_emulator::model::{BLOCK_TOKENS, Engine, EventKind, Request};

use super::{Fitted, Span};

/// So many requests in a row are replayed, which bounds the time that a fit takes.
const MAX_REQUESTS: usize = 4000;
/// With fewer requests, a level of concurrency is slow or fast by chance.
const LEAST_REQUESTS: usize = 20;
/// A replayed request that takes this share of its real time is as slow, within the clock's noise.
const AS_SLOW: f64 = 0.99;
/// An engine that must be slowed by more at one level would be too slow at the others.
const MAX_SLOWDOWN_PERCENT: u8 = 15;

/// The least factor on its steps with which the engine is at no level of concurrency faster than
/// the spans, which must be in order of sending. `None` if that is too large.
pub(super) fn slowdown(fitted: &Fitted, spans: &[Span]) -> Option<f64> {
    let mut ends: Vec<_> = spans.iter().map(|span| span.end).collect();
    ends.sort_by(f64::total_cmp);
    let in_flight = |(nth, span): (usize, &Span)| {
        (nth + 1).saturating_sub(ends.partition_point(|end| *end <= span.sent)).max(1)
    };
    let loads: Vec<_> = spans.iter().enumerate().map(in_flight).collect();
    let (spans, loads) = (spans.chunks(MAX_REQUESTS).zip(loads.chunks(MAX_REQUESTS)))
        .max_by_key(|(_, loads)| loads.iter().sum::<usize>())?;
    let factors: Vec<_> =
        (0..=MAX_SLOWDOWN_PERCENT).map(|percent| 1.0 + f64::from(percent) / 100.0).collect();
    let is_too_fast = |factor: &f64| {
        let mut levels = BTreeMap::<_, Vec<_>>::new();
        for (nth, end) in replay(fitted, *factor, spans) {
            let Span { sent, end: real_end, .. } = spans[nth];
            let level = levels.entry(loads[nth].next_power_of_two()).or_default();
            level.push(end - sent < AS_SLOW * (real_end - sent));
        }
        levels.values().any(|level| {
            level.len() >= LEAST_REQUESTS
                && 2 * level.iter().filter(|is_faster| **is_faster).count() > level.len()
        })
    };
    factors.get(factors.partition_point(is_too_fast)).copied()
}

/// Each span's index, and when it would have ended.
fn replay(fitted: &Fitted, slowdown: f64, spans: &[Span]) -> Vec<(usize, f64)> {
    let longest = spans.iter().map(|span| span.prompt.saturating_add(span.output)).max();
    let Ok(mut engine) = Engine::new(fitted.with_context(longest.unwrap_or(0)), 0) else {
        return Vec::new();
    };
    engine.set_slowdown(slowdown);
    let (mut ends, mut events) = (Vec::new(), Vec::new());
    let mut run_until = |engine: &mut Engine, until: Option<Moment>| {
        while let Some(at) = engine.next_deadline().filter(|at| until.is_none_or(|it| *at <= it)) {
            engine.advance(at, &mut events);
            let finished = events.drain(..).filter(|event| event.kind == EventKind::Finished);
            let ms = at.since(Moment::ORIGIN).as_secs_f64() * 1e3;
            ends.extend(finished.map(|event| (event.id as usize, ms)));
        }
    };
    for (id, span) in (0..).zip(spans) {
        let sent = Duration::try_from_secs_f64(span.sent / 1e3).unwrap_or_default();
        let at = Moment::ORIGIN + sent + fitted.delay;
        run_until(&mut engine, Some(at));
        // All share one prefix, so that each finds as much cached as it did.
        let cached = span.prompt.saturating_sub(span.uncached as u32);
        let block_hashes = (0..u64::from(cached / BLOCK_TOKENS)).collect();
        let request =
            Request { id, prompt_tokens: span.prompt, output_tokens: span.output, block_hashes };
        // One that is refused has no time to compare.
        let _ = engine.submit(at, request);
    }
    run_until(&mut engine, None);
    ends
}
