//! The requests of a run, and their text.

use std::time::Duration;

use anyhow::{Context, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use tailwise_analysis::present::figure;
use tailwise_prompt::Tokenizer;
use tailwise_workload::random::exponential;
use tailwise_workload::{Call, Excerpt, Reading, TimeUnit, Trace};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::real_prompts::RealPrompts;
use crate::spec::MAX_REQUESTS;
use crate::{Additions, Load, Spec, Workload};

const BLOCK_TOKENS: u32 = 16;
const LEAST_WORDS: usize = 16;
/// A real prompt opens with this many random words, so that two runs hardly ever open alike.
const OPENING_WORDS: usize = 4;
/// Each is one token, with its space, to nearly every tokenizer.
const WORDS: &str = "time year people way day man thing world life hand part child eye place work \
    week case point number group problem fact water room area money story month book job word \
    business issue side kind head house service friend power hour game line end member law car \
    city name team minute idea body back face level office door health person art war history \
    party result change morning reason research girl moment air force food night home state \
    good new first last long great little own other old right big high small large next early \
    young few public same able make know take see come think look want give use find tell ask";

pub(crate) struct Prompts {
    words: Vec<&'static str>,
    trace: Option<Trace>,
    /// Of the requests that are taken from the trace.
    pub trace_hash: Option<String>,
    pub trace_note: Option<String>,
    pub real: Option<RealPrompts>,
    pub additions: Additions,
}

impl Prompts {
    pub fn new(
        spec: &Spec,
        tokenizer: Option<&Tokenizer>,
        additions: Additions,
    ) -> anyhow::Result<Self> {
        let is_one_token = |word: &&str| {
            let count = |times| tokenizer?.count(&format!(" {word}").repeat(times));
            tokenizer.is_none() || count(2) == count(1).map(|once| once + 1)
        };
        let words: Vec<_> = WORDS.split_whitespace().filter(is_one_token).collect();
        ensure!(
            words.len() >= LEAST_WORDS,
            "the tokenizer splits common English words; leave out --tokenizer"
        );
        let plain =
            Self { words, trace: None, trace_hash: None, trace_note: None, real: None, additions };
        let (path, max_tokens, unit) = match &spec.workload {
            Workload::Generated { .. } => return Ok(plain),
            Workload::Prompts { path, .. } => {
                return Ok(Self { real: Some(RealPrompts::read(path)?), ..plain });
            }
            Workload::Trace { path, max_tokens, unit } => (path, max_tokens, unit),
        };
        let excerpt = Excerpt {
            requests: spec.requests.unwrap_or(MAX_REQUESTS) as usize,
            max_tokens: max_tokens.unwrap_or(u32::MAX),
            unit: *unit,
        };
        let mut reading = excerpt.read(path)?;
        let trace = &reading.trace;
        let start = trace.calls.first().context("no request of the trace fits --max-tokens")?.at;
        if let Load::Concurrency(levels) = &spec.load {
            let count = trace.calls.len();
            ensure!(
                levels.iter().all(|level| *level as usize <= count),
                "only {count} requests of the trace are used, so --concurrency may be no more"
            );
        }
        let trace_hash = Some(hash_of(trace));
        reading.trace = reading.trace.scattered(spec.seed);
        reading.trace.calls.iter_mut().for_each(|call| call.at = call.at.saturating_sub(start));
        let trace_note = Some(describe(&reading));
        Ok(Self { trace: Some(reading.trace), trace_hash, trace_note, ..plain })
    }

    /// How many requests a run has.
    pub fn count(&self, spec: &Spec, usual: u32) -> usize {
        let asked = spec.requests.unwrap_or(usual) as usize;
        self.trace.as_ref().map_or(asked, |trace| trace.calls.len())
    }

    /// Requests a second, before they are scaled to a rate.
    pub fn own_rate(&self) -> f64 {
        self.trace.as_ref().map_or(1.0, Trace::rate)
    }

    /// A conversation's turns follow each other, and each has only its new message. The same
    /// `seed` gives the same lengths and arrivals, at about one request a second.
    pub fn calls(&self, spec: &Spec, count: usize, seed: u64) -> Trace {
        let (mut rng, mut at) = (Rng::with_seed(seed), Duration::ZERO);
        if let (Workload::Prompts { output, .. }, Some(real)) = (&spec.workload, &self.real) {
            let positions = real.order(&mut rng).take(count);
            // A real prompt is one block, whose id is its position.
            let call = |position| {
                at += Duration::from_secs_f64(exponential(&mut rng, 1.0));
                let (input_tokens, block_ids) = (real.estimated_tokens(position), vec![position]);
                Call { at, input_tokens, output_tokens: output.draw(&mut rng), block_ids }
            };
            return Trace { block_tokens: u32::MAX, calls: positions.map(call).collect() };
        }
        let Workload::Generated { input, output, shared_prefix, turns } = spec.workload else {
            let none = Trace { block_tokens: 1, calls: Vec::new() };
            return self.trace.as_ref().map_or(none, |trace| looped(trace, count));
        };
        let count = (count as u32).next_multiple_of(turns);
        let call = |nth: u32| {
            let (input_tokens, is_first) = (input.draw(&mut rng), nth.is_multiple_of(turns));
            if is_first {
                at += Duration::from_secs_f64(exponential(&mut rng, turns.into()));
            }
            let blocks = input_tokens.div_ceil(BLOCK_TOKENS);
            let shared =
                if is_first { (f64::from(blocks) * shared_prefix).round() as u32 } else { 0 };
            let id = |block: u32| if block < shared { block.into() } else { rng.u64(..) };
            let block_ids = (0..blocks).map(id).collect();
            Call { at, input_tokens, output_tokens: output.draw(&mut rng), block_ids }
        };
        Trace { block_tokens: BLOCK_TOKENS, calls: (0..count).map(call).collect() }
    }

    /// What a call adds to its conversation. Equal block ids give equal text under one `salt`, and
    /// no two salts share any, unless real prompts are sent verbatim.
    pub fn messages(&self, spec: &Spec, call: &Call, block_tokens: u32, salt: u64) -> Vec<Value> {
        if let (Some(real), &[position]) = (&self.real, &call.block_ids[..]) {
            let words: Vec<_> = self.words(real.lap(position), salt).take(OPENING_WORDS).collect();
            let is_verbatim = matches!(spec.workload, Workload::Prompts { verbatim: true, .. });
            return real
                .messages(position, (!is_verbatim).then(|| format!("[{}] ", words.join(" "))));
        }
        let block = |id: &u64| self.words(*id, salt).take(block_tokens as usize);
        let words = call.block_ids.iter().flat_map(block).take(call.input_tokens as usize);
        let text: String = words.flat_map(|word| [" ", word]).collect();
        vec![json!({"role": "user", "content": text})]
    }

    /// Requests hold text of the user's own, which must not reach a result.
    pub fn are_private(&self) -> bool {
        self.real.is_some() || self.additions.have_text()
    }

    fn words(&self, id: u64, salt: u64) -> impl Iterator<Item = &'static str> {
        let mut rng = Rng::with_seed(xxh3_64_with_seed(&id.to_le_bytes(), salt));
        std::iter::repeat_with(move || self.words[rng.usize(..self.words.len())])
    }
}

/// The first `count` calls. Past its end the trace starts again, with prefixes that no cache has.
fn looped(trace: &Trace, count: usize) -> Trace {
    let (span, length) = (span(trace), trace.calls.len());
    let period = span.saturating_add(span / (length.max(2) - 1) as u32);
    let call = |nth: usize| {
        let (lap, mut call) = ((nth / length) as u32, trace.calls[nth % length].clone());
        let salt = if lap == 0 { 0 } else { Rng::with_seed(lap.into()).u64(..) };
        call.at = call.at.saturating_add(period.saturating_mul(lap));
        call.block_ids.iter_mut().for_each(|id| *id ^= salt);
        call
    };
    Trace { block_tokens: trace.block_tokens, calls: (0..count).map(call).collect() }
}

fn span(trace: &Trace) -> Duration {
    let ends = trace.calls.first().zip(trace.calls.last());
    ends.map_or(Duration::ZERO, |(first, last)| last.at - first.at)
}

fn describe(Reading { trace, format, unit, rows, empty, too_long }: &Reading) -> String {
    let (count, seconds) = (trace.calls.len(), span(trace).as_secs_f64());
    let pace = if seconds > 0.0 {
        let [seconds, rate] = [seconds, trace.rate()].map(|amount| figure(Some(amount)));
        format!("over {seconds} s, {rate} requests a second")
    } else {
        "all at once".into()
    };
    let times = unit
        .map(TimeUnit::name)
        .map_or("as dates".into(), |name| format!("in {name} (--trace-unit sets another unit)"));
    let mut note =
        format!("The trace is read as {format}, with times {times}: {count} requests {pace}.");
    for (left_out, reason) in [
        (*empty, "have no tokens"),
        (*too_long, "are over --max-tokens"),
        (rows - empty - too_long - count, "are past the limit on --requests"),
    ] {
        if left_out > 0 {
            note += &format!(" {left_out} of its {rows} rows {reason}, and are left out.");
        }
    }
    note
}

/// Version 1 numbered the blocks of the requests that are left out too, which shows in its hash.
pub(crate) fn version_1_hash(spec: &Spec) -> anyhow::Result<Option<String>> {
    let Workload::Trace { path, max_tokens, .. } = &spec.workload else { return Ok(None) };
    let most = spec.requests.map_or(usize::MAX, |count| count as usize);
    Ok(Some(hash_of(&Trace::read(path)?.first_fitting(most, max_tokens.unwrap_or(u32::MAX)))))
}

fn hash_of(trace: &Trace) -> String {
    let mut hash = Xxh3::new();
    for call in &trace.calls {
        let at = (call.at - trace.calls[0].at).as_micros() as u64;
        let numbers = [at, call.input_tokens.into(), call.output_tokens.into()];
        numbers.iter().chain(&call.block_ids).for_each(|number| hash.update(&number.to_le_bytes()));
    }
    format!("{:016x}", hash.digest())
}
