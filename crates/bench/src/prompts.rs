//! The requests of a run, and their text.

use std::time::Duration;

use anyhow::{Context, ensure};
use fastrand::Rng;
use tailwise_prompt::Tokenizer;
use tailwise_workload::{Call, Trace};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::{Load, Spec, Workload};

const BLOCK_TOKENS: u32 = 16;
const LEAST_WORDS: usize = 16;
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
}

impl Prompts {
    pub fn new(spec: &Spec, tokenizer: Option<&Tokenizer>) -> anyhow::Result<Self> {
        let is_one_token = |word: &&str| {
            let count = |times| tokenizer?.count(&format!(" {word}").repeat(times));
            tokenizer.is_none() || count(2) == count(1).map(|once| once + 1)
        };
        let words: Vec<_> = WORDS.split_whitespace().filter(is_one_token).collect();
        ensure!(
            words.len() >= LEAST_WORDS,
            "the tokenizer splits common English words; leave out --tokenizer"
        );
        let Workload::Trace { path, max_tokens } = &spec.workload else {
            return Ok(Self { words, trace: None, trace_hash: None });
        };
        let most = spec.requests.map_or(usize::MAX, |count| count as usize);
        let trace = Trace::read(path)?.first_fitting(most, max_tokens.unwrap_or(u32::MAX));
        let start = trace.calls.first().context("no request of the trace fits --max-tokens")?.at;
        if let Load::Concurrency(levels) = &spec.load {
            let count = trace.calls.len();
            ensure!(
                levels.iter().all(|level| *level as usize <= count),
                "only {count} requests of the trace are used, so --concurrency may be no more"
            );
        }
        let trace_hash = Some(hash_of(&trace, start));
        let mut trace = trace.scattered(spec.seed);
        trace.calls.iter_mut().for_each(|call| call.at = call.at.saturating_sub(start));
        Ok(Self { words, trace: Some(trace), trace_hash })
    }

    /// A conversation's turns follow each other, and each has only its new message. The same
    /// `seed` gives the same lengths and arrivals, at about one request a second.
    pub fn calls(&self, spec: &Spec, usual_count: u32, seed: u64) -> Trace {
        let Workload::Generated { input, output, shared_prefix, turns } = spec.workload else {
            return self.trace.clone().unwrap_or(Trace { block_tokens: 1, calls: Vec::new() });
        };
        let (mut rng, mut at) = (Rng::with_seed(seed), Duration::ZERO);
        let count = spec.requests.unwrap_or(usual_count).next_multiple_of(turns);
        let call = |nth: u32| {
            let (input_tokens, is_first) = (input.draw(&mut rng), nth.is_multiple_of(turns));
            if is_first {
                at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() * f64::from(turns));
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

    /// Equal block ids give equal text under one `salt`, and no two salts share any.
    pub fn text(&self, call: &Call, block_tokens: u32, salt: u64) -> String {
        let block = |id: &u64| {
            let mut rng = Rng::with_seed(xxh3_64_with_seed(&id.to_le_bytes(), salt));
            (0..block_tokens).map(move |_| self.words[rng.usize(..self.words.len())])
        };
        let words = call.block_ids.iter().flat_map(block).take(call.input_tokens as usize);
        words.flat_map(|word| [" ", word]).collect()
    }
}

fn hash_of(trace: &Trace, start: Duration) -> String {
    let mut hash = Xxh3::new();
    for call in &trace.calls {
        let at = (call.at - start).as_micros() as u64;
        let numbers = [at, call.input_tokens.into(), call.output_tokens.into()];
        numbers.iter().chain(&call.block_ids).for_each(|it| hash.update(&it.to_le_bytes()));
    }
    format!("{:016x}", hash.digest())
}
