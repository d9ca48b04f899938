//! How a GPU's memory splits into weights, KV cache and headroom.

mod attention;
mod cache;
mod checkpoint;
mod config;
mod family;
mod feed_forward;
mod files;
mod gguf;
mod layout;
mod matrix;
mod page;
mod quantization;
mod recurrent;
mod safetensors;
mod unread;

use anyhow::{Context, anyhow, ensure};
use serde::Serialize;

use cache::{Cache, Parallelism};
use files::Files;

/// What tells the size of all the weights, where a config alone does not.
const WHOLE_MODEL: &str =
    "the model's Hub id, or put all of its safetensors files beside its config.json";

/// A model, as far as its files tell. An error is the reason why they do not tell that part.
pub struct Model {
    parameters: Option<f64>,
    /// Those of the parameters that quantizers leave at 16 bits.
    embeddings: f64,
    weights: anyhow::Result<Weights>,
    encoder: Encoder,
    cache: anyhow::Result<Vec<Cache>>,
    parallelism: Parallelism,
    longest_context: Option<f64>,
    notes: Vec<String>,
}

/// For images or audio. It is not among the parameters.
#[derive(Clone, Copy, PartialEq)]
enum Encoder {
    None,
    /// The bytes that the files have beyond the language model.
    Of(f64),
    Unknown,
}

#[derive(Clone, Copy)]
struct Weights {
    bytes: f64,
    source: WeightsSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightsSource {
    Config,
    Files,
    Flag,
}

impl Model {
    /// Takes a `config.json`, a GGUF file, a folder with either, a Hub id, or `ID/FILE.gguf`.
    pub fn read(name: &str) -> anyhow::Result<Self> {
        let (files, entry) = Files::locate(name)?;
        match gguf::is_gguf(&files, &entry)? {
            true => gguf::read(&files, &entry),
            false => checkpoint::read(&files, &entry),
        }
    }

    fn weights(&self, hardware: &Hardware) -> anyhow::Result<Weights> {
        let given = |bytes: f64| Ok(Weights { bytes, source: WeightsSource::Flag });
        match (hardware.weights_bytes, hardware.weight_bits.zip(self.parameters), &self.weights) {
            (Some(bytes), ..) => given(bytes as f64),
            (_, Some((bits, all)), _) => {
                let bits = (all - self.embeddings) * bits + self.embeddings * bits.max(16.0);
                // Quantizers leave an encoder as it is.
                let encoder = if let Encoder::Of(bytes) = self.encoder { bytes } else { 0.0 };
                given(bits / 8.0 + encoder)
            }
            (.., Ok(weights)) if hardware.weight_bits.is_none() => Ok(*weights),
            (.., Ok(_)) => Err(anyhow!(
                "cannot count the parameters for --weight-bits; leave it out, or give --weights SIZE"
            )),
            (.., Err(why)) if self.parameters.is_some() => Err(anyhow!(
                "cannot size the weights: {why:#}; give --weight-bits or --weights SIZE"
            )),
            (.., Err(why)) => Err(anyhow!(
                "cannot size the weights: {why:#}; give --weights SIZE, or {WHOLE_MODEL}"
            )),
        }
    }

    /// Bytes for a request, and how many of them each further token adds, if that is known.
    fn cache(&self, hardware: &Hardware, context: f64) -> anyhow::Result<(f64, Option<f64>)> {
        if let Some(bytes) = hardware.request_cache_bytes {
            return Ok((bytes as f64, None));
        }
        let caches = self.cache.as_ref().map_err(|why| {
            anyhow!("cannot size the cache: {why:#}; give --cache-per-request SIZE")
        })?;
        let copies = self.parallelism.gpus_for_each_layer(hardware.gpus)?;
        let bytes = |tokens: f64| -> f64 {
            caches.iter().map(|cache| cache.bytes(tokens, hardware.kv_bits, copies)).sum()
        };
        Ok((bytes(context), Some(bytes(context) - bytes(context - 1.0))))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub gpu_bytes: u64,
    /// That share the model.
    pub gpus: u32,
    pub utilization: f64,
    /// For activations and the runtime, on each GPU.
    pub overhead_bytes: u64,
    /// These three overrule what the model's files say.
    pub weight_bits: Option<f64>,
    pub weights_bytes: Option<u64>,
    pub request_cache_bytes: Option<u64>,
    pub kv_bits: f64,
    /// Tokens of one request; `None` for the model's most.
    pub context: Option<u32>,
}

/// Sizes are over all the GPUs.
#[derive(Debug, Serialize)]
pub struct Memory {
    pub parameters: Option<u64>,
    /// In the layers whose cache still grows at this context.
    pub kv_bytes_per_token: Option<u64>,
    /// With windows and recurrent states.
    pub kv_bytes_per_request: u64,
    total_bytes: u64,
    pub weights_bytes: u64,
    pub weights_source: WeightsSource,
    overhead_bytes: u64,
    kv_cache_bytes: u64,
    /// What the utilisation leaves alone.
    headroom_bytes: u64,
    /// In requests of this context.
    pub kv_tokens: u64,
    context: u64,
    pub requests: u64,
    pub notes: Vec<String>,
}

impl Memory {
    pub fn of(model: &Model, hardware: Hardware) -> anyhow::Result<Self> {
        let Hardware { gpus, utilization, kv_bits, weight_bits, .. } = hardware;
        ensure!(
            utilization > 0.0 && utilization <= 1.0,
            "--utilization must be above 0 and at most 1"
        );
        ensure!(
            weight_bits.iter().chain([&kv_bits]).all(|bits| (1.0..=32.0).contains(bits)),
            "--weight-bits and --kv-bits must be from 1 to 32"
        );
        let context = hardware.context.map(f64::from).or(model.longest_context);
        let context = context.context("it does not state its longest context; give --context N")?;
        let cache = model.cache(&hardware, context);
        let (weights, (per_request, per_token)) = match (model.weights(&hardware), cache) {
            (Err(of_weights), Err(of_cache)) => return Err(anyhow!("{of_weights}\n{of_cache}")),
            (weights, cache) => (weights?, cache?),
        };
        ensure!(
            per_request > 0.0,
            "none of its layers keeps a cache; give --cache-per-request SIZE"
        );

        let [total, overhead] = [hardware.gpu_bytes, hardware.overhead_bytes]
            .map(|bytes| bytes as f64 * f64::from(gpus));
        let kv_cache = (total * utilization - weights.bytes - overhead).max(0.0);
        let mut notes = model.notes.clone();
        if model.encoder == Encoder::Unknown && hardware.weights_bytes.is_none() {
            let lack = "This counts the language model alone, without its vision or audio encoder.";
            match weights.source {
                WeightsSource::Files => {}
                // The files have the encoder, but do not tell it from the language model.
                _ if model.weights.as_ref().is_ok_and(|it| it.source == WeightsSource::Files) => {
                    notes.push(format!("{lack} To count that, leave out --weight-bits."));
                }
                _ => notes
                    .push(format!("{lack} To count that, give --weights SIZE, or {WHOLE_MODEL}.")),
            }
        }
        if let Some(longest) = model.longest_context.filter(|longest| *longest < context) {
            notes.push(format!("The model's own context ends at {longest} tokens."));
        }
        Ok(Self {
            notes,
            parameters: model.parameters.map(|count| count as u64),
            kv_bytes_per_token: per_token.map(|bytes| bytes.round() as u64),
            kv_bytes_per_request: per_request as u64,
            total_bytes: total as u64,
            weights_bytes: weights.bytes as u64,
            weights_source: weights.source,
            overhead_bytes: overhead as u64,
            kv_cache_bytes: kv_cache as u64,
            headroom_bytes: (total * (1.0 - utilization)) as u64,
            kv_tokens: (kv_cache / per_request * context) as u64,
            context: context as u64,
            requests: (kv_cache / per_request) as u64,
        })
    }
}
