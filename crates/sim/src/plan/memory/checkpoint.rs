//! A model in Hugging Face's format: its `config.json`, and what lies beside it.

use anyhow::{anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::attention::Attention;
use super::cache::Parallelism;
use super::config::Config;
use super::feed_forward::FeedForward;
use super::files::{CONFIG, Files};
use super::layout::{Kind, Layout};
use super::matrix::{Matrix, Module, Parts};
use super::quantization::Quantization;
use super::safetensors::{self, Amount, ENCODERS, Sizes, Tensors};
use super::{Encoder, Model, Weights, WeightsSource, family, recurrent, unread};

/// Where a multimodal model's config keeps that of its language model.
const NESTS: [&str; 4] = ["thinker_config", "text_config", "llm_config", "language_config"];
/// What holds for the language model too, if only an outer config says it.
const INHERITED: [&str; 5] =
    ["tie_word_embeddings", "quantization_config", "compression_config", "torch_dtype", "dtype"];
/// An index that gives a quantized model this many bits a parameter has counted it unquantized.
const UNQUANTIZED_BITS: f64 = 15.0;
/// Files with less than this share of what the config describes are not all of the model.
const LEAST_SHARE: f64 = 0.95;
/// The same for a quantized model, whose scales and skipped modules a config tells only roughly.
const LEAST_QUANTIZED_SHARE: f64 = 0.85;
/// No quantizer stores a parameter in less.
const FEWEST_BITS: f64 = 1.0;
/// A config tells the parameters to within this share, so a larger difference is a shard.
const COUNT_ERROR: f64 = 0.01;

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

    // Some families tie the output embedding without saying so, and then do not store it.
    let doubtful = match (quantization.is_none(), config.has("tie_word_embeddings")) {
        (true, true) => None,
        (true, false) => count(|matrix| matrix.module == Module::Head),
        (false, _) => embeddings,
    };
    let described = matrices.and_then(|matrices| quantization.bytes(&matrices));
    let has_encoder = has_encoder(&whole);
    let expected = Expected {
        config: &config,
        is_quantized: !quantization.is_none(),
        parameters,
        bytes: described.as_ref().ok().copied(),
        doubtful: doubtful.unwrap_or(0.0),
        has_encoder,
    };

    let sizes = if entry == CONFIG { safetensors::sizes(files)? } else { Sizes::default() };
    let real = expected.as_loaded(&sizes);
    let encoder = match (&real, expected.bytes) {
        _ if !has_encoder => Encoder::None,
        (Ok(Some(all)), Some(language_model)) => Encoder::Of((all - language_model).max(0.0)),
        _ => Encoder::Unknown,
    };
    let weights = match (real, &sizes.fault) {
        (Ok(Some(bytes)), _) => Ok(Weights { bytes, source: WeightsSource::Files }),
        (Ok(None), Some(fault)) if has_encoder || described.is_err() => Err(anyhow!("{fault}")),
        (Ok(None), _) => described.map(|bytes| Weights { bytes, source: WeightsSource::Config }),
        (Err(why), Some(fault)) => Err(anyhow!("{fault}, and {why}")),
        (Err(why), None) => Err(why),
    };
    let mut notes = Vec::new();
    notes.extend(sizes.fault.map(|fault| format!("{fault}. The plan is for the whole model.")));
    if quantization.has_8_bit_cache() {
        notes.push(
            "The checkpoint has scales for an 8-bit KV cache, which --kv-bits 8 plans for.".into(),
        );
    }
    let attention_heads = config.optional("num_attention_heads").unwrap_or_default();
    Ok(Model {
        parameters,
        embeddings: embeddings.unwrap_or(0.0),
        weights,
        encoder,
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

fn has_encoder(whole: &Value) -> bool {
    let configs = [whole, &whole["thinker_config"]];
    let mut fields = configs.into_iter().filter_map(Value::as_object).flatten();
    fields.any(|(name, value)| value.is_object() && ENCODERS.iter().any(|it| name.contains(it)))
}

/// What the config says of the language model's weights, against which its files are checked.
struct Expected<'a> {
    config: &'a Config,
    is_quantized: bool,
    parameters: Option<f64>,
    bytes: Option<f64>,
    /// Parameters of embeddings that the files may rightly lack, or have at fewer bits.
    doubtful: f64,
    has_encoder: bool,
}

impl Expected<'_> {
    /// What the files take on a GPU. `None` if they do not tell.
    fn as_loaded(&self, sizes: &Sizes) -> anyhow::Result<Option<f64>> {
        let bits = |bytes: f64| self.parameters.map(|parameters| bytes * 8.0 / parameters);
        let is_stale = |bytes: &f64| {
            self.is_quantized && bits(*bytes).is_some_and(|it| it >= UNQUANTIZED_BITS)
        };
        // A length may be that of a part of the file, so it counts only if it adds to the config's.
        let of_files = sizes.of_files.filter(|bytes| self.bytes.is_some_and(|it| *bytes >= it));
        let (source, bytes) = match (&sizes.in_headers, sizes.in_index.filter(|it| !is_stale(it))) {
            (Some(tensors), _) => ("its safetensors files have", self.loaded(tensors.all)),
            (None, Some(bytes)) => ("its index lists", bytes),
            (None, None) => match of_files {
                Some(bytes) => ("its safetensors files have", bytes),
                None => return Ok(None),
            },
        };
        // Engines load 32-bit weights at 16 bits. Without headers, only the config tells of them.
        let says_32 = self.config.text("torch_dtype|dtype") == Some("float32");
        let is_32 = !self.is_quantized && says_32 && bits(bytes).is_none_or(|bits| bits > 24.0);
        let bytes = if is_32 && sizes.in_headers.is_none() { bytes / 2.0 } else { bytes };
        if let Some(parameters) = self.parameters {
            // Files may be quantized without the config saying so, and still have every parameter.
            let least_values = LEAST_SHARE * (parameters - self.doubtful);
            let has_all = sizes.in_headers.as_ref().is_some_and(|it| it.all.values >= least_values);
            if !has_all && bytes < self.least_bytes(parameters) {
                bail!(
                    "{source} {:.2} GB, which is {:.1} bits for each of the config's {:.2} billion \
                     parameters, so shards are missing or the config is another model's",
                    bytes / 1e9,
                    bytes * 8.0 / parameters,
                    parameters / 1e9
                );
            }
        }
        let uncounted = sizes.in_headers.as_ref().filter(|_| sizes.is_uncounted);
        if let Some(part) = uncounted.and_then(|tensors| self.missing_from(tensors)) {
            bail!(
                "its safetensors files lack {part}, so shards are missing or the config is \
                 another model's"
            );
        }
        Ok(Some(bytes))
    }

    /// A quantizer's 32-bit scales stay as they are.
    fn loaded(&self, amount: Amount) -> f64 {
        if self.is_quantized { amount.bytes } else { amount.narrowed_bytes }
    }

    /// A part of the model that the config describes and the tensors lack.
    fn missing_from(&self, tensors: &Tensors) -> Option<String> {
        let Tensors { all, language_model, layers, has_head } = tensors;
        let count = Layout::of(self.config).map_or(0, |layout| layout.layers.len());
        if let Some(layer) = (0..count).find(|it| !layers.is_empty() && !layers.contains(it)) {
            return Some(format!("layer {layer}"));
        }
        let (parameters, bytes) = (self.parameters?, self.loaded(*language_model));
        let stored = parameters - if *has_head { 0.0 } else { self.doubtful };
        let is_whole = language_model.values >= (1.0 - COUNT_ERROR) * stored
            || self.is_quantized && bytes >= self.least_bytes(parameters);
        if !is_whole {
            return Some("some of the language model's parameters".into());
        }
        // An encoder under a name that is not known still shows in the size.
        let shows_encoder = all.values > language_model.values
            || self.bytes.is_none_or(|described| bytes > (1.0 + COUNT_ERROR) * described);
        (self.has_encoder && !shows_encoder).then(|| "the encoder".into())
    }

    fn least_bytes(&self, parameters: f64) -> f64 {
        let share = if self.is_quantized { LEAST_QUANTIZED_SHARE } else { LEAST_SHARE };
        let described = self.bytes.map_or(0.0, |bytes| share * (bytes - 2.0 * self.doubtful));
        described.max(parameters * FEWEST_BITS / 8.0)
    }
}
