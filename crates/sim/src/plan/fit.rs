//! An emulated engine that would have produced a backend's records.
//!
//! Each stretch of a request is one equation: its length is its decode steps, at the batch and
//! context that ran meanwhile, plus the prefill that was done meanwhile.

mod pace;

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use tailwise_core::{EngineKind, Outcome, Record};
use tailwise_emulator::Profile;

const LEAST_EQUATIONS: usize = 12;
/// As in the emulator, a prompt token this deep costs twice the first.
const DOUBLING_DEPTH: f64 = 32_000.0;
/// Steps, streams in a step, thousands of tokens of context in a step, prefill, and requests.
const TERMS: usize = 5;
/// If so many requests came while a backend ran its most, and it never ran more, that is its limit.
const LEAST_TURNED_AWAY: usize = 20;
/// Decoding goes on during a prefill, so at most this share of a period is left out as prefill.
const MOST_STALLED: f64 = 0.9;
/// Within the emulator's limits, with room for a reply.
const CONTEXTS: RangeInclusive<u32> = 2..=15 << 20;

#[derive(Clone, Debug)]
pub struct Fitted {
    pub name: String,
    pub profile: Profile,
    /// What every request takes besides, as on the way to a distant server.
    pub delay: Duration,
    /// The most requests that it was seen to decode at once.
    pub peak_concurrency: u32,
    /// Its slots were recorded, or requests were seen to wait for one. Otherwise they are presumed.
    pub knows_slots: bool,
    /// The median share by which the profile misses the time of a stretch.
    pub error: f64,
    /// At some concurrency it is faster than the backend was, by too much to correct.
    pub is_too_fast: bool,
}

impl Fitted {
    pub(super) fn with_context(&self, tokens: u32) -> Profile {
        let context = tokens.clamp(*CONTEXTS.start(), *CONTEXTS.end());
        Profile { context, kv_tokens: self.profile.kv_tokens.max(context), ..self.profile }
    }

    fn slow_down(&mut self, factor: f64) {
        let profile = &mut self.profile;
        profile.base_ms *= factor;
        profile.per_sequence_ms *= factor;
        profile.per_1k_context_ms *= factor;
        profile.prefill_tokens_per_s = (profile.prefill_tokens_per_s / factor).max(1.0);
    }
}

/// By the engine's count, or else by the scheduler's expectation.
pub(super) fn uncached_tokens(record: &Record) -> Option<u32> {
    let cached = record.cached_tokens.or(record.prediction.map(|expected| expected.cached_tokens));
    Some(record.prompt_tokens?.tokens.saturating_sub(cached.unwrap_or(0)))
}

/// Times are milliseconds from the first record.
struct Span {
    arrived: f64,
    sent: f64,
    first_token: Option<f64>,
    end: f64,
    prompt: u32,
    output: u32,
    prefill: f64,
    uncached: f64,
    context: f64,
    steps: f64,
}

/// What the backend had done by some time, and its batch from then on.
#[derive(Clone, Copy, Default)]
struct Totals {
    at: f64,
    streams: f64,
    context: f64,
    /// The share of the time from then on that counts as decoding, by which the next three grow.
    decoding: f64,
    decode_time: f64,
    stream_time: f64,
    context_time: f64,
    prefill: f64,
}

type Equation = ([f64; TERMS], f64);

/// `None` if the records, which must all be one backend's, are too few to tell its speed.
pub fn fit(name: &str, records: &[&Record]) -> Option<Fitted> {
    let origin = records.iter().map(|record| record.arrived_at).min()?;
    let mut spans: Vec<_> = records.iter().filter_map(|record| span(record, origin)).collect();
    spans.sort_by(|a, b| a.sent.total_cmp(&b.sent));
    let last = records.iter().max_by_key(|record| record.arrived_at)?;
    let engine = last.engine.unwrap_or(EngineKind::Generic);
    let usual = Profile::ALL.into_iter().find(|it| it.engine == engine).unwrap_or(Profile::ALL[1]);

    let solve_with = |timeline: &[Totals]| {
        let equations = equations(&spans, timeline, usual.step_tokens.into());
        (equations.len() >= LEAST_EQUATIONS).then(|| solve(&equations))
    };
    // A batch is a mean over steps, and a long prefill is one step. A first fit tells how long.
    let ([.., rough_prefill_ms, _], _) = solve_with(&timeline(&spans, 0.0))?;
    let timeline = timeline(&spans, rough_prefill_ms);
    let (weights, error) = solve_with(&timeline)?;
    let [base_ms, per_sequence_ms, per_1k_context_ms, prefill_ms, delay_ms] = weights;
    // Streams that only touch, as one slot passes on, are not two at once.
    let lasting = timeline.array_windows().filter(|[from, to]| to.at - from.at > 2.0 * base_ms);
    let peak_concurrency =
        lasting.map(|[from, _]| from.streams.round() as u32).max().unwrap_or(0).max(1);
    let found_it_full = |span: &&Span| {
        let before = &timeline[..timeline.partition_point(|totals| totals.at < span.arrived)];
        before.last().is_some_and(|totals| totals.streams.round() as u32 >= peak_concurrency)
    };
    let is_limited = spans.iter().filter(found_it_full).count() >= LEAST_TURNED_AWAY;
    let slots = last.engine_state.slots.unwrap_or(match engine {
        EngineKind::Ollama | EngineKind::LlamaCpp => peak_concurrency,
        _ if is_limited => peak_concurrency,
        _ => usual.slots.max(peak_concurrency),
    });
    let usual_kv =
        if engine == EngineKind::Ollama { usual.kv_tokens.saturating_mul(slots) } else { 262_144 };
    let profile = Profile {
        name: "fitted",
        engine,
        base_ms: base_ms.max(1e-3),
        per_sequence_ms,
        per_1k_context_ms,
        prefill_tokens_per_s: (1e3 / prefill_ms).clamp(1.0, 1e9),
        slots,
        kv_tokens: last.engine_state.kv_tokens.unwrap_or(usual_kv),
        ..usual
    };
    let delay = Duration::try_from_secs_f64(delay_ms / 1e3).unwrap_or_default();
    let knows_slots = is_limited || last.engine_state.slots.is_some();
    let name = name.into();
    let mut fitted =
        Fitted { name, profile, delay, peak_concurrency, knows_slots, error, is_too_fast: false };
    match pace::slowdown(&fitted, &spans) {
        Some(factor) => fitted.slow_down(factor),
        None => fitted.is_too_fast = true,
    }
    Some(fitted)
}

fn span(record: &Record, origin: SystemTime) -> Option<Span> {
    let arrived = record.arrived_at.duration_since(origin).ok()?;
    let at = |after: Duration| (arrived + after).as_secs_f64() * 1e3;
    let (prompt, output) =
        (f64::from(record.prompt_tokens?.tokens), f64::from(record.output_tokens?.tokens));
    let uncached = f64::from(uncached_tokens(record)?.max(1));
    (record.outcome == Outcome::Ok || record.ttft.is_some()).then_some(Span {
        arrived: at(Duration::ZERO),
        sent: at(record.dispatched_after?),
        first_token: record.ttft.map(at),
        end: at(record.e2e),
        prompt: prompt as u32,
        output: output as u32,
        prefill: uncached * (1.0 + (prompt - uncached / 2.0) / DOUBLING_DEPTH),
        uncached,
        context: (prompt + output / 2.0) / 1e3,
        // One that broke off took part in the batch, and tells nothing itself.
        steps: if record.outcome == Outcome::Ok { output - 1.0 } else { 0.0 },
    })
}

fn timeline(spans: &[Span], prefill_ms: f64) -> Vec<Totals> {
    let events = spans.iter().flat_map(|it| {
        let begins = it.first_token.unwrap_or(it.sent);
        let stall = if it.first_token.is_some() { it.prefill * prefill_ms } else { 0.0 };
        [
            (begins, 1.0, it.context, it.prefill, stall),
            (it.end.max(begins), -1.0, -it.context, 0.0, 0.0),
        ]
    });
    let mut events: Vec<_> = events.collect();
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    // A prefill took the time just before its first token.
    let (mut shares, mut stall) = (vec![1.0; events.len()], 0.0);
    for (share, [from, to]) in shares.iter_mut().zip(events.array_windows()).rev() {
        let period = (to.0 - from.0).max(f64::EPSILON);
        *share -= ((stall + to.4) / period).min(MOST_STALLED);
        stall = (stall + to.4 - period).max(0.0);
    }
    let step = |totals: &mut Totals, ((at, streams, context, prefill, _), decoding)| {
        let then = totals.carried_to(at);
        let (streams, context) = (then.streams + streams, then.context + context);
        *totals = Totals { streams, context, decoding, prefill: then.prefill + prefill, ..then };
        Some(*totals)
    };
    events.into_iter().zip(shares).scan(Totals::default(), step).collect()
}

impl Totals {
    fn carried_to(self, at: f64) -> Self {
        let time = self.decoding * (at - self.at);
        Self {
            at,
            decode_time: self.decode_time + time,
            stream_time: self.stream_time + self.streams * time,
            context_time: self.context_time + self.context * time,
            ..self
        }
    }
}

fn equations(spans: &[Span], timeline: &[Totals], step_tokens: f64) -> Vec<Equation> {
    let totals_at = |at: f64| {
        let before = &timeline[..timeline.partition_point(|it| it.at <= at)];
        before.last().copied().unwrap_or_default().carried_to(at)
    };
    let (mut equations, mut prefilling_until) = (Vec::new(), f64::MIN);
    for (nth, span) in spans.iter().enumerate() {
        let begins = span.first_token.unwrap_or(span.sent);
        let (from, to, time) = (totals_at(begins), totals_at(span.end), span.end - begins);
        let own = if span.first_token.is_none() { [span.prefill, 1.0] } else { [0.0; 2] };
        if span.steps >= 4.0 && to.decode_time > from.decode_time {
            let (streams, context) =
                (to.stream_time - from.stream_time, to.context_time - from.context_time);
            let (steps, decode_time) = (span.steps, to.decode_time - from.decode_time);
            // The tokens of one step are read a moment apart, in any order. A prompt whose first
            // token came just after this one's was prefilled with it, not during its decode.
            let slack = if span.first_token.is_some() { time / steps / 2.0 } else { 0.0 };
            let prefill =
                totals_at(span.end + slack).prefill - totals_at(begins + slack).prefill + own[0];
            equations.push((
                [
                    steps,
                    steps * streams / decode_time,
                    steps * context / decode_time,
                    prefill,
                    own[1],
                ],
                time,
            ));
        }
        let Some(first_token) = span.first_token else { continue };
        // Another's prefill, or a wait for a slot, would be in its time too.
        let next_sent = spans.get(nth + 1).map_or(f64::MAX, |next| next.sent);
        let (batch, batch_after) = (totals_at(span.sent), totals_at(first_token));
        let is_alone = prefilling_until <= span.sent
            && next_sent >= first_token
            && batch_after.streams > batch.streams + 0.5;
        if is_alone && first_token > span.sent {
            let steps = (span.uncached / step_tokens).ceil() + batch.streams.min(1.0) / 2.0;
            let terms = [steps, steps * batch.streams, steps * batch.context, span.prefill, 1.0];
            equations.push((terms, first_token - span.sent));
        }
        prefilling_until = prefilling_until.max(first_token);
    }
    equations
}

/// Least relative squares with no negative weight, refitted without the worst outliers.
fn solve(equations: &[Equation]) -> ([f64; TERMS], f64) {
    let (mut weights, mut typical) = ([0.0; TERMS], f64::INFINITY);
    let miss =
        |weights: &[f64; TERMS], (terms, time): &Equation| (dot(weights, terms) / time - 1.0).abs();
    for _ in 0..3 {
        let (mut products, mut targets) = ([[0.0; TERMS]; TERMS], [0.0; TERMS]);
        for (terms, time) in
            equations.iter().filter(|it| miss(&weights, it) <= 5.0 * typical + 0.05)
        {
            for (row, term) in terms.iter().enumerate() {
                targets[row] += term / time;
                products[row]
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(sum, it)| *sum += term * it / (time * time));
            }
        }
        for row in (0..TERMS).filter(|row| products[*row][*row] > 0.0).cycle().take(50_000) {
            let short = targets[row] - dot(&products[row], &weights);
            weights[row] = (weights[row] + short / products[row][row]).max(0.0);
        }
        let mut misses: Vec<_> = equations.iter().map(|it| miss(&weights, it)).collect();
        typical = *misses.select_nth_unstable_by(equations.len() / 2, f64::total_cmp).1;
    }
    (weights, typical)
}

fn dot(a: &[f64; TERMS], b: &[f64; TERMS]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
