//! The matrices of an MLP, or of a mixture of experts.

use anyhow::Context;
use serde_json::Value;

use super::attention::searched_block;
use super::config::Config;
use super::matrix::{Module, Parts};

const EXPERTS: &str = "n_routed_experts|num_local_experts|num_experts|moe_num_experts";
const SHARED_WIDTH: &str = "shared_expert_intermediate_size|moe_shared_expert_intermediate_size|\
                            shared_intermediate_size|share_expert_dim";
/// Architecture search rounds an MLP's width up to a multiple of this.
const SEARCHED_WIDTH_STEP: f64 = 256.0;

pub struct FeedForward<'a> {
    pub config: &'a Config,
    pub hidden: f64,
    /// Its layer uses an earlier layer's keys and values.
    pub shares_cache: bool,
}

impl FeedForward<'_> {
    /// Whichever the config gives this layer.
    pub fn add_to(&self, parts: &mut Parts) -> anyhow::Result<()> {
        if self.config.is_on("enable_moe_block")? {
            self.add_mlp(parts)?;
            self.add_experts(parts, Module::ExpertsBesideMlp)
        } else if self.has_experts(parts.layer)? {
            self.add_experts(parts, Module::Experts)
        } else {
            self.add_mlp(parts)
        }
    }

    fn has_experts(&self, layer: usize) -> anyhow::Result<bool> {
        let config = self.config;
        if config.optional(EXPERTS)?.is_none_or(|experts| experts == 1.0) {
            return Ok(false);
        }
        let position = layer as f64;
        let first =
            config.optional("first_k_dense_replace|num_dense_layers|moe_layer_start_index")?;
        let step =
            config.optional("decoder_sparse_step|interleave_moe_layer_step|moe_layer_interval")?;
        let offset = config.optional("expert_layer_offset")?.unwrap_or(0.0);
        let frequency = config.of_layer("moe_layer_freq", layer)?;
        let conditions = [
            first.map(|first| position >= first),
            config
                .get("moe_layer_end_index")
                .and_then(|(_, last)| last.as_u64())
                .map(|last| layer as u64 <= last),
            step.map(|step| (position + 1.0) % step == 0.0),
            config.optional("expert_layer_period")?.map(|period| position % period == offset),
            frequency.map(|every| every > 0.0 && position % every == 0.0),
            config.lists("mlp_only_layers", layer)?.map(|is_listed| !is_listed),
            config.lists("moe_layers", layer)?,
            config.entry("mlp_layer_types", layer)?.map(|kind| kind != "dense"),
        ];
        Ok(!conditions.contains(&Some(false)))
    }

    pub fn add_mlp(&self, parts: &mut Parts) -> anyhow::Result<()> {
        let Self { config, hidden, shares_cache } = *self;
        let width = match searched_block(config, parts.layer, "ffn")? {
            Some(block) if block.is_on("no_op")? => 0.0,
            Some(block) => {
                let factor = block.get("ffn_mult").and_then(|(_, factor)| factor.as_f64());
                let width =
                    (factor.context("block_configs has no ffn_mult")? * hidden * 2.0 / 3.0).floor();
                (width / SEARCHED_WIDTH_STEP).ceil() * SEARCHED_WIDTH_STEP
            }
            // Granite's dense hybrids have only the shared MLP.
            None if !config.has("moe_intermediate_size")
                && config.optional(EXPERTS)?.is_none()
                && config.optional(SHARED_WIDTH)?.is_some() =>
            {
                config.number(SHARED_WIDTH)?
            }
            None => config
                .of_layer(
                    "intermediate_size_mlp|dense_intermediate_size|intermediate_size",
                    parts.layer,
                )?
                .context("it has no intermediate_size")?,
        };
        let is_doubled = config.is_on("use_double_wide_mlp")? && shares_cache;
        self.add_projections(
            parts,
            Module::Mlp,
            hidden * width * if is_doubled { 2.0 } else { 1.0 },
        )
    }

    pub fn add_experts(&self, parts: &mut Parts, module: Module) -> anyhow::Result<()> {
        let Self { config, hidden, .. } = *self;
        let experts = config.number(EXPERTS)?;
        let width = config
            .of_layer(
                "moe_intermediate_size|expert_intermediate_size|intermediate_size",
                parts.layer,
            )?
            .context("it has no moe_intermediate_size")?;
        let latent = config.optional("moe_latent_size|routed_expert_hidden_size")?;
        if let Some(latent) = latent {
            let projections =
                ["fc1_latent_proj", "fc2_latent_proj"].map(|name| (name, hidden * latent));
            parts.add(Module::Mlp, &projections);
        }
        parts.add_small(hidden * experts);
        self.add_projections(parts, module, experts * latent.unwrap_or(hidden) * width)?;
        let shared = config.of_layer(
            "n_shared_experts|num_shared_experts|moe_num_shared_experts|num_shared_expert",
            parts.layer,
        )?;
        let shared_width = config.optional(SHARED_WIDTH)?.unwrap_or(shared.unwrap_or(0.0) * width);
        self.add_projections(parts, Module::SharedExperts, hidden * shared_width)
    }

    /// Up and down, and a gate if the activation takes one. Each has `size` parameters.
    fn add_projections(&self, parts: &mut Parts, module: Module, size: f64) -> anyhow::Result<()> {
        let activation =
            self.config.get("mlp_hidden_act|hidden_act|hidden_activation|activation_function");
        let is_plain = |(_, name): (&str, &Value)| {
            name.as_str().is_some_and(|name| {
                ["relu", "gelu", "xielu"].iter().any(|plain| name.starts_with(plain))
            })
        };
        if self.config.flag("gated_mlp")?.unwrap_or(!activation.is_some_and(is_plain)) {
            parts.add(module, &[("gate_proj|gate_up_proj|w1", size)]);
        }
        parts.add(module, &[("up_proj|gate_up_proj|w3", size), ("down_proj|w2", size)]);
        Ok(())
    }
}
