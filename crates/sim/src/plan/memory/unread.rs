//! Fields that no part of the planner has read. One that seems to shape the model stops the plan,
//! since leaving it out could give a wrong size.

use anyhow::bail;
use serde_json::Value;

use super::config::Config;

/// A field with one of these words in its name may shape the weights, and not the cache.
const OF_WEIGHTS: &str = "expert experts moe mlp ffn ff intermediate vocab embed embedding \
    embeddings engram ngram dense altup laurel";
/// With one of these, it may shape both.
const OF_LAYERS: &str = "layer layers block blocks head heads kv key query attn attention window \
    sliding swa chunk mamba ssm conv linear recurrent state lora rank latent cache index indexer \
    sparse compress hybrid pattern dim size width channels loop loops encoder shared";
/// Unless it also has one of these. They are about positions, scaling, routing, training, kernels,
/// draft layers or other modalities.
const HARMLESS: &str = "rope rotary position positions bias biases norm layernorm eps epsilon \
    scale scalar scaling multiplier multipliers softcapping temperature act activation dtype sink \
    sinks clip dropout pdrop clamp rms reordered deepstack init initializer fp32 loss jitter \
    router routing topk top tok token group renormalize overlap implementation backend mtp nextn \
    vision visual image video audio mm";
/// Fields that other fields make redundant in some models, or that change no size.
const REDUNDANT: &str = "use_cache ep_size dim_model_base mlp_expansion_factor \
    intermediate_size_mlp dense_intermediate_size moe_k linear_allow_neg_eigval head_dim \
    qk_head_dim num_key_value_heads intermediate_size shared_intermediate_size sliding_window \
    sliding_window_size use_sliding_window max_window_layers sliding_window_pattern \
    _sliding_window_pattern attention_chunk_size full_attention_interval attn_layer_period \
    attn_layer_offset expert_layer_period expert_layer_offset mlp_only_layers chunk_size \
    mamba_chunk_size mamba_use_mlp use_mamba_kernels vocab_size_per_layer_input \
    use_bidirectional_attention num_hash_layers attn_res_block_size cache_implementation \
    time_step_rank";

pub fn check_for_cache(config: &Config) -> anyhow::Result<()> {
    check(config, |name| has_word(name, OF_LAYERS) && !has_word(name, OF_WEIGHTS))
}

pub fn check_for_weights(config: &Config) -> anyhow::Result<()> {
    check(config, |name| has_word(name, OF_LAYERS) || has_word(name, OF_WEIGHTS))
}

fn check(config: &Config, matters: impl Fn(&str) -> bool) -> anyhow::Result<()> {
    let is_harmless =
        |name| has_word(name, HARMLESS) || REDUNDANT.split(' ').any(|field| field == name);
    let unknown = config
        .unread()
        .filter(|(name, value)| is_set(value) && matters(name) && !is_harmless(*name));
    match unknown.map(|(name, _)| name).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        ref names => bail!("the planner does not know {}", names.join(", ")),
    }
}

fn has_word(name: &str, words: &str) -> bool {
    name.split(['_', '.']).any(|word| words.split(' ').any(|listed| listed == word))
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(entries) => !entries.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}
