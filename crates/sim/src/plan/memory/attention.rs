//! The matrices and the cache of an attention block.

use anyhow::{bail, ensure};

use super::cache::{Cache, Entries};
use super::config::Config;
use super::matrix::{Module, Parts};

/// DeepSeek's indexer keeps its keys in FP8, with a 32-bit scale for each 128.
const INDEX_BITS: f64 = 8.25;
/// The layers that compress by this ratio have an indexer, and blocks that overlap by half.
const INDEXED_RATIO: f64 = 4.0;

pub struct Attention<'a> {
    pub config: &'a Config,
    pub hidden: f64,
    /// The tokens that it looks back over, if not all.
    pub window: Option<f64>,
    /// It uses an earlier layer's keys and values.
    pub shares_cache: bool,
}

impl Attention<'_> {
    pub fn add_to(&self, parts: &mut Parts) -> anyhow::Result<()> {
        let heads = self.config.number("num_attention_heads")?;
        if let Some(rank) = self.config.optional("kv_lora_rank")? {
            self.add_latent(parts, heads, rank)
        } else if let Some(ratio) = self.config.of_layer("compress_ratios", parts.layer)? {
            self.add_compressed(parts, heads, ratio)
        } else {
            self.add_grouped(parts, heads)
        }
    }

    /// Multi-head, grouped-query or multi-query attention.
    fn add_grouped(&self, parts: &mut Parts, heads: f64) -> anyhow::Result<()> {
        let Self { config, hidden, window, .. } = *self;
        // Local and global layers may each have sizes of their own.
        let own = |local: &str, global: &str| {
            let (local, global) = (config.optional(local)?, config.optional(global)?);
            anyhow::Ok(if window.is_some() { local } else { global })
        };
        let heads = own("swa_num_attention_heads", "")?.unwrap_or(heads);
        let overrides = layer_overrides(config, parts.layer);
        let mut kv_heads = overrides
            .optional("num_key_value_heads")?
            .or(own("swa_num_key_value_heads", "num_global_key_value_heads")?)
            .or(config.optional("num_key_value_heads|num_attention_groups")?)
            .unwrap_or(heads);
        let key = overrides
            .optional("head_dim")?
            .or(own("swa_head_dim", "global_head_dim")?)
            .or(config.optional("head_dim|attention_head_dim")?)
            .unwrap_or(hidden / heads);
        let value = own("swa_v_head_dim", "")?.or(config.optional("v_head_dim")?).unwrap_or(key);
        if let Some((name, _)) = overrides.unread().next() {
            bail!("the planner does not know {name} in per_layer_config");
        }
        if let Some(block) = searched_block(config, parts.layer, "attention")? {
            if block.is_on("no_op")? {
                return Ok(());
            }
            kv_heads = heads / block.number("n_heads_in_group")?;
        }
        let gates = f64::from(config.is_on("attn_output_gate|attention_output_gate")?);
        let queries = hidden * heads * (key + gates * value);
        parts.add(
            Module::Attention,
            &[("q_proj|qkv_proj", queries), ("o_proj", heads * value * hidden)],
        );
        // Values that are made from the keys are still cached apart from them.
        let has_values = !config.is_on("attention_k_eq_v")? || window.is_some();
        if !self.shares_cache {
            let values = f64::from(has_values) * hidden * kv_heads * value;
            let keys = hidden * kv_heads * key;
            parts.add(Module::Attention, &[("k_proj|qkv_proj", keys), ("v_proj|qkv_proj", values)]);
            parts.caches.push(Cache::of_tokens(kv_heads, key + value, window));
        }
        self.add_block_index(parts)
    }

    /// MiniMax's sparse attention picks blocks of tokens by one more key.
    fn add_block_index(&self, parts: &mut Parts) -> anyhow::Result<()> {
        let Some(sparse) = self.config.table("sparse_attention_config") else { return Ok(()) };
        if sparse.of_layer("sparse_attention_freq", parts.layer)? != Some(0.0) {
            let size = sparse.number("sparse_index_dim")?;
            let keys = self.hidden * size;
            let queries = keys * sparse.number("sparse_num_index_heads")?;
            parts.add(Module::Attention, &[("index_q_proj", queries), ("index_k_proj", keys)]);
            parts.caches.push(Cache::of_tokens(1.0, size, None));
        }
        Ok(())
    }

    /// All heads share one compressed entry, so every GPU keeps all of it.
    fn add_latent(&self, parts: &mut Parts, heads: f64, rank: f64) -> anyhow::Result<()> {
        let Self { config, hidden, .. } = *self;
        let (plain, value) = (config.number("qk_nope_head_dim")?, config.number("v_head_dim")?);
        let rotary = config.number("qk_rope_head_dim")?;
        let (queries, query_rank) = (heads * (plain + rotary), config.optional("q_lora_rank")?);
        match query_rank {
            Some(rank) => parts.add(
                Module::Attention,
                &[("q_a_proj", hidden * rank), ("q_b_proj", rank * queries)],
            ),
            None => parts.add(Module::Attention, &[("q_proj", hidden * queries)]),
        }
        let output = heads * value * hidden;
        parts.add(
            Module::Attention,
            &[
                ("kv_a_proj_with_mqa", hidden * (rank + rotary)),
                ("kv_b_proj", rank * heads * (plain + value)),
                ("g_proj", f64::from(config.is_on("mla_use_output_gate")?) * output),
                ("o_proj", output),
            ],
        );
        parts.caches.push(Cache::of_tokens(1.0, rank + rotary, self.window));
        let shares_index =
            config.entry("indexer_types", parts.layer)?.is_some_and(|kind| kind == "shared");
        if config.has("index_head_dim") && !shares_index {
            self.add_indexer(parts, query_rank.unwrap_or(hidden), 1.0)?;
        }
        Ok(())
    }

    /// DeepSeek V4: a window of recent tokens, and one entry for every `ratio` of all tokens.
    /// An entry serves as both key and value.
    fn add_compressed(&self, parts: &mut Parts, heads: f64, ratio: f64) -> anyhow::Result<()> {
        let Self { config, hidden, .. } = *self;
        let (size, query_rank) = (config.number("head_dim")?, config.number("q_lora_rank")?);
        let (output_rank, groups) = (config.number("o_lora_rank")?, config.number("o_groups")?);
        parts.add(
            Module::Attention,
            &[
                ("wq_a", hidden * query_rank),
                ("wq_b", query_rank * heads * size),
                ("wkv", hidden * size),
                ("wo_a", heads * size * output_rank),
                ("wo_b", groups * output_rank * hidden),
            ],
        );
        parts.caches.push(Cache::of_tokens(1.0, size, Some(config.number("sliding_window")?)));
        if ratio > 0.0 {
            let overlap = if ratio == INDEXED_RATIO { 2.0 } else { 1.0 };
            parts.add_small(2.0 * hidden * overlap * size);
            parts.caches.extend([
                Cache { entries: Entries::Every(ratio), ..Cache::of_tokens(1.0, size, None) },
                // The values and scores of the tokens that are not yet compressed.
                Cache::state(1.0, 2.0 * (overlap * ratio) * (overlap * size), 32.0),
            ]);
        }
        if ratio == INDEXED_RATIO {
            self.add_indexer(parts, query_rank, ratio)?;
        }
        Ok(())
    }

    /// DeepSeek's sparse attention picks tokens by a small key, of which it keeps one in `stride`.
    fn add_indexer(&self, parts: &mut Parts, query_rank: f64, stride: f64) -> anyhow::Result<()> {
        let (size, heads) =
            (self.config.number("index_head_dim")?, self.config.number("index_n_heads")?);
        let matrices =
            [("indexer.wq_b", query_rank * heads * size), ("indexer.wk", self.hidden * size)];
        parts.add(Module::Attention, &matrices);
        parts.add_small(self.hidden * heads);
        let entries = Entries::Every(stride);
        parts.caches.push(Cache { heads: 1.0, values: size, bits: Some(INDEX_BITS), entries });
        Ok(())
    }
}

/// The fields in which a layer differs from the rest.
fn layer_overrides(config: &Config, layer: usize) -> Config {
    let mut layers = config
        .get("per_layer_config")
        .and_then(|(_, table)| table.as_object())
        .into_iter()
        .flatten();
    let own = layers.find(|(number, _)| number.parse() == Ok(layer));
    Config::new(own.and_then(|(_, fields)| fields.as_object().cloned()).unwrap_or_default())
}

/// The settings of one layer's `attention` or `ffn`, in a model made by architecture search.
pub fn searched_block(
    config: &Config,
    layer: usize,
    block: &str,
) -> anyhow::Result<Option<Config>> {
    let Some(blocks) = config.entry("block_configs", layer)? else { return Ok(None) };
    let fields = blocks[block].as_object().cloned().unwrap_or_default();
    for (name, value) in &fields {
        let is_known = ["no_op", "n_heads_in_group", "ffn_mult"].contains(&name.as_str());
        ensure!(is_known || value.is_null() || value == false, "block_configs has {name}");
    }
    Ok(Some(Config::new(fields)))
}
