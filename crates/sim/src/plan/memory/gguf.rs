//! A model in llama.cpp's format, in one file or several.

mod header;

use std::io::BufRead;

use anyhow::{Context, bail};
use serde_json::{Map, Value};

use super::cache::{Cache, Parallelism};
use super::config::Config;
use super::files::{CONFIG, Files, parts_of};
use super::{Encoder, Model, Weights, WeightsSource, unread};
use header::{Header, MAGIC, Tensor};

/// llama.cpp keeps recurrent states at 32 bits.
const STATE_BITS: f64 = 32.0;
const LLAMA_4_CHUNK_TOKENS: f64 = 8192.0;
/// Keys that change no cache, or repeat what others say.
const REDUNDANT: &str = "attention.q_lora_rank|attention.key_length_mla|attention.value_length_mla|\
    attention.causal|ssm.time_step_rank|full_attention_interval";

/// By its content, as Ollama's files have no extension.
pub fn is_gguf(files: &Files, name: &str) -> anyhow::Result<bool> {
    if name == CONFIG || name.ends_with(".gguf") {
        return Ok(name != CONFIG);
    }
    Ok(files.require(name)?.content.fill_buf()?.starts_with(MAGIC))
}

pub fn read(files: &Files, name: &str) -> anyhow::Result<Model> {
    let (mut metadata, mut tensors, mut bytes) = (Map::new(), Vec::new(), 0.0);
    let parts = parts_of(name).unwrap_or(vec![name.into()]);
    for part in &parts {
        let header = Header::read(files.require(part)?)
            .with_context(|| format!("cannot read {part} as GGUF"))?;
        metadata.extend(header.metadata);
        tensors.extend(header.tensors);
        bytes += header.data_bytes as f64;
    }
    if let Some(count) = metadata
        .get("split.count")
        .and_then(Value::as_u64)
        .filter(|count| *count > parts.len() as u64)
    {
        bail!("it is one of {count} parts, which need names such as NAME-00001-of-{count:05}.gguf");
    }
    let architecture = metadata.get("general.architecture").and_then(Value::as_str);
    let architecture = architecture.context("it has no general.architecture")?;
    let own = |(key, value): (&String, &Value)| {
        Some((key.strip_prefix(architecture)?.strip_prefix('.')?.to_owned(), value.clone()))
    };
    let config = Config::new(metadata.iter().filter_map(own).collect());
    let is_embedding =
        |tensor: &&Tensor| ["token_embd.weight", "output.weight"].contains(&tensor.name.as_str());
    Ok(Model {
        parameters: Some(tensors.iter().map(|tensor| tensor.parameters).sum()),
        embeddings: tensors.iter().filter(is_embedding).map(|tensor| tensor.parameters).sum(),
        weights: Ok(Weights { bytes, source: WeightsSource::Files }),
        encoder: Encoder::None,
        longest_context: config.optional("context_length")?,
        cache: caches(architecture, &config, &tensors),
        parallelism: Parallelism::Layers,
        notes: Vec::new(),
    })
}

fn caches(architecture: &str, config: &Config, tensors: &[Tensor]) -> anyhow::Result<Vec<Cache>> {
    if config.flag("attention.causal")? == Some(false) {
        bail!("attention.causal marks an encoder, which keeps none");
    }
    // Draft layers come last, as do those that use an earlier layer's cache.
    let drafts = config.optional("nextn_predict_layers")?.unwrap_or(0.0);
    let sharing = config.optional("attention.shared_kv_layers")?.unwrap_or(0.0);
    let mut caches = Vec::new();
    for layer in 0..config.layers("block_count")?.saturating_sub((drafts + sharing) as usize) {
        let has = |name: &str| {
            let name = format!("blk.{layer}.{name}");
            tensors.iter().any(|tensor| tensor.name.starts_with(&name))
        };
        if has("ssm_") {
            caches.push(state(config)?);
        }
        // A hybrid's metadata does not always tell its recurrent layers from the others.
        if !has("ssm_") || has("attn_output") {
            caches.extend(attention(architecture, config, layer)?);
        }
    }
    config.get(REDUNDANT);
    unread::check_for_cache(config).map(|()| caches)
}

fn state(config: &Config) -> anyhow::Result<Cache> {
    let (inner, size) = (config.number("ssm.inner_size")?, config.number("ssm.state_size")?);
    let channels = inner + 2.0 * config.optional("ssm.group_count")?.unwrap_or(0.0) * size;
    let convolution = (config.number("ssm.conv_kernel")? - 1.0) * channels;
    Ok(Cache::state(1.0, inner * size + convolution, STATE_BITS))
}

fn attention(architecture: &str, config: &Config, layer: usize) -> anyhow::Result<Option<Cache>> {
    let heads = config
        .of_layer("attention.head_count", layer)?
        .context("it has no attention.head_count")?;
    let kv_heads = config.of_layer("attention.head_count_kv", layer)?.unwrap_or(heads);
    if kv_heads == 0.0 || heads == 0.0 {
        return Ok(None);
    }
    let window = window(architecture, config, layer)?;
    let size = |name: &str| {
        let local = config.optional(&format!("{name}_swa"))?.filter(|_| window.is_some());
        let stated = local.or(config.optional(name)?);
        stated.map_or_else(|| anyhow::Ok(config.number("embedding_length")? / heads), Ok)
    };
    let (key, value) = (size("attention.key_length")?, size("attention.value_length")?);
    // Files from before llama.cpp had latent attention lack the second key, and cache every head.
    let is_latent = config.optional("attention.kv_lora_rank")?.is_some()
        && config.has("attention.key_length_mla");
    Ok(Some(Cache::of_tokens(kv_heads, if is_latent { key } else { key + value }, window)))
}

fn window(architecture: &str, config: &Config, layer: usize) -> anyhow::Result<Option<f64>> {
    let window = match config.get("attention.sliding_window") {
        None if architecture == "llama4" => Some(LLAMA_4_CHUNK_TOKENS),
        _ => config.optional("attention.sliding_window")?,
    };
    // Every so many layers, one is global. llama.cpp knows some periods without being told.
    let period = match (config.get("attention.sliding_window_pattern"), architecture) {
        _ if window.is_none() => return Ok(None),
        (Some((name, Value::Array(_))), _) => {
            let slides = config.entry(name, layer)?.is_some_and(|code| code == true || code == 1);
            return Ok(window.filter(|_| slides));
        }
        (Some((name, _)), _) => config.number(name)? as usize,
        (_, "llama" | "phi3" | "qwen2") => 1,
        (_, "gemma2" | "gpt-oss" | "gptoss") => 2,
        (_, "cohere2" | "exaone4" | "llama4" | "olmo2") => 4,
        (_, "gemma3n") => 5,
        (_, "gemma3") => 6,
        _ => bail!("it has attention.sliding_window, and no attention.sliding_window_pattern"),
    };
    Ok(window.filter(|_| !(layer + 1).is_multiple_of(period)))
}
