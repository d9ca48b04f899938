//! A model in Hugging Face's format: its `config.json`, and what lies beside it.

use anyhow::{anyhow, ensure};
use serde_json::{Map, Value};

use super::attention::Attention;
use super::cache::Parallelism;
use super::config::Config;
use super::feed_forward::FeedForward;
use super::files::{CONFIG, Files};
use super::layout::{Kind, Layout};
use super::matrix::{Matrix, Module, Parts};
use super::quantization::Quantization;
use super::safetensors::{self, Size};
use super::{Model, Weights, WeightsSource, family, recurrent, unread};

/// Where a multimodal model's config keeps that of its language model.
const NESTS: [&str; 4] = ["thinker_config", "text_config", "llm_config", "language_config"];
/// What holds for the language model too, if only an outer config says it.
const INHERITED: [&str; 5] =
    ["tie_word_embeddings", "quantization_config", "compression_config", "torch_dtype", "dtype"];
/// An index that gives a quantized model this many bits a parameter has counted it unquantized.
const UNQUANTIZED_BITS: f64 = 15.0;

pub fn read(files: &Files, entry: &str) -> anyhow::Result<Model> {
    let whole = files.require(entry)?.json(entry)?;
    let config = Config::new(language_model(&whole)?);
    // `NAME_config.json` goes with `NAME_hf_quant_config.json`.
    let model_opt =
        entry.strip_suffix(CONFIG).map(|stem| files.json(&format!("{stem}hf_quant_config.json")));
    let quantization = Quantization::new(&config, model_opt.transpose()?.flatten());
    let longest_context = config.optional("max_position_embeddings|model_max_length")?;

    let mixers = Layout::of(&config).and_then(|layout| Ok((mixers(&config, &layout)?, layout)));
    let (cache, matrices) = match mixers {
        Ok((mut parts, layout)) => {
            let rest = add_the_rest(&config, &layout, &mut parts)
                .and_then(|()| unread::check_for_weights(&config));
            (unread::check_for_cache(&config).map(|()| parts.caches), rest.map(|()| parts.matrices))
        }
        Err(why) => (Err(anyhow!("{why:#}")), Err(why)),
    };
    let count = |wanted: fn(&Matrix) -> bool| {
        let matrices = matrices.as_ref().ok()?.iter().filter(|matrix| wanted(matrix));
        Some(matrices.map(|matrix| matrix.parameters).sum::<f64>())
    };
    let parameters = count(|_| true);
    let embeddings = count(|matrix| matches!(matrix.module, Module::Embedding | Module::Head));

    let size = if entry == CONFIG { safetensors::size(files)? } else { None };
    let real = size.and_then(|size| as_loaded(size, &config, &quantization, parameters));
    let mut notes = Vec::new();
    if real.is_none()
        && ["vision_config", "audio_config"].iter().any(|tower| whole[tower].is_object())
    {
        notes.push("This counts the language model alone. Give the model's folder or Hub id to count its vision or audio encoder too.".into());
    }
    if quantization.has_8_bit_cache() {
        notes.push(
            "The checkpoint has scales for an 8-bit KV cache, which --kv-bits 8 plans for.".into(),
        );
    }
    let weights = match real {
        Some(bytes) => Ok(Weights { bytes, source: WeightsSource::Files }),
        None => matrices
            .and_then(|matrices| quantization.bytes(&matrices))
            .map(|bytes| Weights { bytes, source: WeightsSource::Config }),
    };
    let attention_heads = config.optional("num_attention_heads").unwrap_or_default();
    Ok(Model {
        parameters,
        embeddings: embeddings.unwrap_or(0.0),
        weights,
        cache,
        parallelism: Parallelism::Tensor { attention_heads },
        longest_context,
        notes,
    })
}

fn language_model(whole: &Value) -> anyhow::Result<Map<String, Value>> {
    let mut fields = whole.as_object().cloned().unwrap_or_default();
    ensure!(
        fields.contains_key("model_type"),
        "it has no model_type, so it is no model's config.json"
    );
    for nest in NESTS {
        let Some(Value::Object(mut inner)) = fields.get(nest).cloned() else { continue };
        for name in INHERITED.into_iter().chain(["model_type"]) {
            inner.entry(name).or_insert(fields.remove(name).unwrap_or_default());
        }
        fields = inner;
    }
    fields.retain(|_, value| !value.is_null());
    let model_type = fields.get("model_type").and_then(Value::as_str).unwrap_or_default();
    for (name, value) in family::defaults(model_type).as_object().into_iter().flatten() {
        fields.entry(name).or_insert(value.clone());
    }
    Ok(fields)
}

/// The attention and recurrent blocks, which are those that keep a cache.
fn mixers(config: &Config, layout: &Layout) -> anyhow::Result<Parts> {
    let (mut parts, hidden) = (Parts::default(), config.number("hidden_size")?);
    ensure!(!config.has("type_vocab_size"), "type_vocab_size marks an encoder, which keeps none");
    for (layer, kind) in layout.layers.iter().enumerate() {
        parts.layer = layer;
        let shares_cache = shares_cache(config, layout, layer)?;
        let window = if let Kind::Local(window) = kind { Some(*window) } else { None };
        if matches!(kind, Kind::Full | Kind::Local(_) | Kind::Parallel) {
            Attention { config, hidden, window, shares_cache }.add_to(&mut parts)?;
        }
        if matches!(kind, Kind::Recurrent | Kind::Parallel) {
            recurrent::add(config, hidden, &mut parts)?;
        }
    }
    Ok(parts)
}

fn shares_cache(config: &Config, layout: &Layout, layer: usize) -> anyhow::Result<bool> {
    let sharing = config.optional("num_kv_shared_layers")?.unwrap_or(0.0);
    Ok(layer + sharing as usize >= layout.layers.len())
}

/// MLPs, experts, norms and embeddings.
fn add_the_rest(config: &Config, layout: &Layout, parts: &mut Parts) -> anyhow::Result<()> {
    let hidden = config.number("hidden_size")?;
    let per_layer_input = config.optional("hidden_size_per_layer_input")?;
    for (layer, kind) in layout.layers.iter().enumerate() {
        parts.layer = layer;
        let block =
            FeedForward { config, hidden, shares_cache: shares_cache(config, layout, layer)? };
        match kind {
            Kind::OnlyMlp => block.add_mlp(parts)?,
            Kind::OnlyExperts => block.add_experts(parts, Module::Experts)?,
            _ if layout.has_feed_forward => block.add_to(parts)?,
            _ => {}
        }
        parts.add_small(if layout.has_feed_forward { 2.0 * hidden } else { hidden });
        if let Some(size) = per_layer_input {
            let table = config.number("vocab_size_per_layer_input")? * size;
            parts.add(Module::Embedding, &[("", table)]);
            parts.add_small(3.0 * hidden * size);
        }
    }
    let table = config.number("vocab_size")? * hidden;
    parts.add(Module::Embedding, &[("", table)]);
    if !config.is_on("tie_word_embeddings")? {
        parts.add(Module::Head, &[("", table)]);
    }
    parts.add_small(hidden);
    Ok(())
}

/// What the files take on a GPU. `None` if their index cannot be right.
fn as_loaded(
    size: Size,
    config: &Config,
    quantization: &Quantization,
    parameters: Option<f64>,
) -> Option<f64> {
    let (Size::OfFiles(bytes) | Size::InIndex(bytes)) = size;
    let bits = parameters.map(|parameters| bytes * 8.0 / parameters);
    if quantization.is_none() {
        // Engines load 32-bit weights at 16 bits.
        let says_32 = config.text("torch_dtype|dtype") == Some("float32");
        let is_32 = says_32 && bits.is_none_or(|bits| bits > 24.0);
        return Some(if is_32 { bytes / 2.0 } else { bytes });
    }
    let is_stale =
        matches!(size, Size::InIndex(_)) && bits.is_some_and(|bits| bits >= UNQUANTIZED_BITS);
    (!is_stale).then_some(bytes)
}
