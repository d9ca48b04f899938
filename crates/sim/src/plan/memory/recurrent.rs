//! The matrices and the state of a Mamba or linear-attention block.

use anyhow::bail;

use super::cache::Cache;
use super::config::Config;
use super::layout::MAMBA_STATE;
use super::matrix::{Module, Parts};

pub fn add(config: &Config, hidden: f64, parts: &mut Parts) -> anyhow::Result<()> {
    let state = if config.has("linear_num_value_heads") {
        gated_delta_net(config, hidden, parts)?
    } else if let Some(linear) = config.table("linear_attn_config") {
        kimi_delta(&linear, hidden, parts)?
    } else if config.has(MAMBA_STATE) {
        mamba(config, hidden, parts)?
    } else {
        bail!(
            "layer {} is linear, and it has none of linear_num_value_heads, linear_attn_config \
             and mamba_d_state",
            parts.layer
        )
    };
    // Most engines keep the state at 32 bits whatever the KV cache has, as errors in it add up.
    let dtype = config.text("mamba_ssm_dtype|mamba_ssm_cache_dtype");
    let bits = if dtype.is_some_and(|dtype| dtype.ends_with("16")) { 16.0 } else { 32.0 };
    parts.add_small(state.channels * state.kernel);
    parts.caches.extend([
        Cache::state(state.heads, state.values, bits),
        Cache::state(state.channels, state.kernel - 1.0, 16.0),
    ]);
    Ok(())
}

struct State {
    heads: f64,
    /// Of each head.
    values: f64,
    /// Of the short convolution before the recurrence, which keeps its last inputs.
    channels: f64,
    kernel: f64,
}

fn gated_delta_net(config: &Config, hidden: f64, parts: &mut Parts) -> anyhow::Result<State> {
    let (heads, key) =
        (config.number("linear_num_value_heads")?, config.number("linear_key_head_dim")?);
    let value = config.number("linear_value_head_dim")?;
    let channels = 2.0 * config.number("linear_num_key_heads")? * key + heads * value;
    parts.add(
        Module::Recurrent,
        &[
            ("in_proj_qkv|in_proj_qkvz", hidden * channels),
            ("in_proj_z|in_proj_qkvz", hidden * heads * value),
            ("out_proj", heads * value * hidden),
        ],
    );
    parts.add_small(2.0 * hidden * heads);
    Ok(State {
        heads,
        values: key * value,
        channels,
        kernel: config.number("linear_conv_kernel_dim")?,
    })
}

fn kimi_delta(linear: &Config, hidden: f64, parts: &mut Parts) -> anyhow::Result<State> {
    let (heads, size) = (linear.number("num_heads")?, linear.number("head_dim")?);
    let (full, low_rank) = (hidden * heads * size, (hidden + heads * size) * size);
    let gate = if linear.is_on("use_full_rank_gate")? { full } else { low_rank };
    parts
        .add(Module::Attention, &["q_proj", "k_proj", "v_proj", "o_proj"].map(|name| (name, full)));
    parts.add(Module::Attention, &[("g_proj|g_b_proj", gate), ("f_b_proj", low_rank)]);
    parts.add_small(hidden * heads);
    let kernel = linear.number("short_conv_kernel_size")?;
    Ok(State { heads, values: size * size, channels: 3.0 * heads * size, kernel })
}

fn mamba(config: &Config, hidden: f64, parts: &mut Parts) -> anyhow::Result<State> {
    let (size, kernel) = (config.number(MAMBA_STATE)?, config.number("mamba_d_conv|conv_kernel")?);
    let expanded = config.number("mamba_expand|expand").map(|factor| factor * hidden);
    let Some(heads) = config.optional("mamba_n_heads|mamba_num_heads|num_heads")? else {
        // Mamba 1 has no heads.
        let (inner, rank) = (expanded?, config.number("mamba_dt_rank|time_step_rank")?);
        parts.add(
            Module::Recurrent,
            &[
                ("in_proj", 2.0 * hidden * inner),
                ("x_proj", inner * (rank + 2.0 * size)),
                ("dt_proj", rank * inner),
                ("out_proj", inner * hidden),
            ],
        );
        parts.add_small(inner * size);
        return Ok(State { heads: inner, values: size, channels: inner, kernel });
    };
    let head_size = config.get("mamba_d_head|mamba_head_dim").and_then(|(_, size)| size.as_f64());
    let stated = config.optional("mamba_d_ssm")?.or(head_size.map(|size| heads * size));
    let inner = stated.map_or(expanded, Ok)?;
    let channels = inner + 2.0 * config.number("mamba_n_groups|n_groups")? * size;
    let inputs = hidden * (inner + channels + heads);
    parts.add(Module::Recurrent, &[("in_proj", inputs), ("out_proj", inner * hidden)]);
    Ok(State { heads, values: inner / heads * size, channels, kernel })
}
