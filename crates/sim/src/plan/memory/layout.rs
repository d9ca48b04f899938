//! Which kind of block each layer has. Every family has its own way to say so.

use anyhow::{Context, bail};
use serde_json::Value;

use super::config::Config;

const TYPES: &str = "layer_types|layers_block_type";
const PATTERN: &str = "hybrid_override_pattern";
pub const MAMBA_STATE: &str = "mamba_d_state|ssm_state_size|state_size";
/// Llama 4 attends to the whole context in every fourth layer, unless its config lists others.
const UNCHUNKED_PERIOD: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Full,
    /// Sliding-window or chunked attention, over so many tokens.
    Local(f64),
    /// Mamba or linear attention.
    Recurrent,
    /// Mamba and attention side by side.
    Parallel,
    /// In models whose layers have one block each.
    OnlyMlp,
    OnlyExperts,
}

pub struct Layout {
    pub layers: Vec<Kind>,
    /// Whether each layer has an MLP or experts after its attention or recurrence.
    pub has_feed_forward: bool,
}

impl Layout {
    pub fn of(config: &Config) -> anyhow::Result<Self> {
        let layers = (0..count(config)?).map(|layer| kind(config, layer));
        let layers: Vec<_> = layers.collect::<anyhow::Result<_>>()?;
        let stands_alone = |kind: &Kind| matches!(kind, Kind::OnlyMlp | Kind::OnlyExperts);
        let has_feed_forward =
            config.has("num_attention_heads") && !layers.iter().any(stands_alone);
        Ok(Self { layers, has_feed_forward })
    }
}

fn count(config: &Config) -> anyhow::Result<usize> {
    match config.get(TYPES) {
        Some((_, Value::Array(types))) if !config.has("num_hidden_layers") => {
            Ok(types.len().min(super::config::MAX_LAYERS))
        }
        _ => config.layers("num_hidden_layers"),
    }
}

fn kind(config: &Config, layer: usize) -> anyhow::Result<Kind> {
    if let Some(name) = config.entry(TYPES, layer)? {
        return named(config, name);
    }
    if let Some(pattern) = config.text(PATTERN) {
        return match pattern.as_bytes().get(layer) {
            Some(b'*') => Ok(Kind::Full),
            Some(b'M') => Ok(Kind::Recurrent),
            Some(b'-') => Ok(Kind::OnlyMlp),
            Some(b'E') => Ok(Kind::OnlyExperts),
            _ => bail!("{PATTERN} has none of M, *, - and E for layer {layer}"),
        };
    }
    match has_attention(config, layer)? {
        Some(false) => Ok(Kind::Recurrent),
        None if config.has("mamba_d_ssm") => Ok(Kind::Parallel),
        _ => Ok(window(config, layer)?.map_or(Kind::Full, Kind::Local)),
    }
}

fn named(config: &Config, name: &Value) -> anyhow::Result<Kind> {
    Ok(match name.as_str().unwrap_or_default() {
        "full_attention" | "attention" | "deepseek_sparse_attention" | "indexed_attention" => {
            Kind::Full
        }
        "sliding_attention" => Kind::Local(config.number("sliding_window|sliding_window_size")?),
        "chunked_attention" => Kind::Local(config.number("attention_chunk_size")?),
        "linear_attention" | "mamba" => Kind::Recurrent,
        "hybrid" if config.has("mamba_d_ssm") => Kind::Parallel,
        "mlp" => Kind::OnlyMlp,
        "moe" => Kind::OnlyExperts,
        _ => bail!("layer_types has {name}, which is not a known kind of layer"),
    })
}

/// In a hybrid model. `None` if the config does not say.
fn has_attention(config: &Config, layer: usize) -> anyhow::Result<Option<bool>> {
    if let Some(interval) = config.optional("full_attention_interval")? {
        return Ok(Some((layer + 1).is_multiple_of(interval as usize)));
    }
    if let Some(period) = config.optional("attn_layer_period")? {
        let offset = config.optional("attn_layer_offset")?.unwrap_or(0.0);
        return Ok(Some(layer as f64 % period == offset));
    }
    if let Some(linear) = config.table("linear_attn_config") {
        let listed = linear.lists("full_attn_layers", layer + 1)?;
        return listed.map(Some).context("linear_attn_config has no full_attn_layers");
    }
    if let Some(code) = config.of_layer("attn_type_list", layer)? {
        return Ok(Some(code > 0.0));
    }
    if config.has(MAMBA_STATE) && !config.has("num_attention_heads") {
        return Ok(Some(false));
    }
    config.lists("attn_layer_indices", layer)
}

fn window(config: &Config, layer: usize) -> anyhow::Result<Option<f64>> {
    let sliding = config.optional("sliding_window|sliding_window_size")?;
    let Some(window) = sliding else {
        let chunk = config.optional("attention_chunk_size")?;
        let listed = config.get("no_rope_layers").and_then(|(_, list)| list.get(layer));
        let is_chunked =
            listed.map_or(!(layer + 1).is_multiple_of(UNCHUNKED_PERIOD), |code| code == 1);
        return Ok(chunk.filter(|_| is_chunked));
    };
    let pattern = config.get("sliding_window_pattern|_sliding_window_pattern");
    let slides = match (config.flag("use_sliding_window")?, pattern) {
        (Some(false), _) => false,
        (_, Some((_, Value::String(letters)))) => letters.chars().cycle().nth(layer) == Some('L'),
        (_, Some((name, _))) => !(layer + 1).is_multiple_of(config.number(name)? as usize),
        (Some(true), _) => layer as f64 >= config.optional("max_window_layers")?.unwrap_or(0.0),
        _ => config.of_layer("hybrid_layer_pattern", layer)? != Some(0.0),
    };
    Ok(slides.then_some(window))
}
