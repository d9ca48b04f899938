//! How a GPU's memory splits into weights, KV cache and headroom, from a model's `config.json`.

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use serde_json::Value;
use tailwise_analysis::Finding;
use tailwise_analysis::present::{Page, Sheet, percent};

/// Decoders whose every layer keeps a key and a value for each token, and has a gated MLP.
const KNOWN: [&str; 10] = [
    "gemma",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
];
const GIB: f64 = (1u64 << 30) as f64;

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub gpu_bytes: u64,
    /// That share the model, by tensor parallelism.
    pub gpus: u32,
    pub utilization: f64,
    /// For activations and the runtime, on each GPU.
    pub overhead_bytes: u64,
    /// `None` for 16, if the model is not quantized.
    pub weight_bits: Option<f64>,
    pub kv_bits: f64,
    /// Tokens of one request; `None` for the model's most.
    pub context: Option<u32>,
}

/// Sizes are over all the GPUs.
#[derive(Debug, Serialize)]
pub struct Memory {
    pub parameters: u64,
    pub kv_bytes_per_token: u64,
    total_bytes: u64,
    pub weights_bytes: u64,
    overhead_bytes: u64,
    kv_cache_bytes: u64,
    /// What the utilisation leaves alone.
    headroom_bytes: u64,
    pub kv_tokens: u64,
    context: u64,
    pub requests: u64,
    notes: Vec<String>,
}

impl Memory {
    pub fn of(config_json: &str, hardware: Hardware) -> anyhow::Result<Self> {
        let Hardware { gpus, utilization, kv_bits, .. } = hardware;
        let weight_bits = hardware.weight_bits.unwrap_or(16.0);
        ensure!(
            utilization > 0.0 && utilization <= 1.0,
            "--utilization must be above 0 and at most 1"
        );
        ensure!(
            [weight_bits, kv_bits].iter().all(|it| (1.0..=32.0).contains(it)),
            "--weight-bits and --kv-bits must be from 1 to 32"
        );
        let config: Value = serde_json::from_str(config_json.trim_start_matches('\u{feff}'))
            .context("it is not JSON")?;
        ensure!(
            hardware.weight_bits.is_some() || config["quantization_config"].is_null(),
            "it is quantized, so give --weight-bits; 4-bit AWQ or GPTQ takes about 4.25"
        );
        let optional = |key: &str| match &config[key] {
            Value::Null => Ok(None),
            value => value
                .as_u64()
                .filter(|it| *it > 0)
                .map(|it| Some(it as f64))
                .with_context(|| format!("{key} is not a whole number above zero")),
        };
        let number = |key: &str| optional(key)?.with_context(|| format!("it has no {key}"));
        let context =
            hardware.context.map_or_else(|| number("max_position_embeddings"), |it| Ok(it.into()));
        check_architecture(&config, context.as_ref().ok().copied())?;

        let (context, layers, hidden, heads) = (
            context?,
            number("num_hidden_layers")?,
            number("hidden_size")?,
            number("num_attention_heads")?,
        );
        ensure!(heads % f64::from(gpus) == 0.0, "--gpus must divide its {heads} attention heads");
        let kv_heads = optional("num_key_value_heads")?.unwrap_or(heads);
        let head_size = optional("head_dim")?.unwrap_or(hidden / heads);
        let experts = optional("num_local_experts")?.or(optional("num_experts")?);
        let width =
            optional("moe_intermediate_size")?.map_or_else(|| number("intermediate_size"), Ok)?;
        let attention = 2.0 * hidden * head_size * (heads + kv_heads);
        let mlp = 3.0 * hidden * width * experts.unwrap_or(1.0) + hidden * experts.unwrap_or(0.0);
        let in_layers = layers * (attention + mlp + 2.0 * hidden) + hidden;
        let is_tied =
            config["tie_word_embeddings"].as_bool().unwrap_or(config["model_type"] == "gemma");
        let embeddings = number("vocab_size")? * hidden * if is_tied { 1.0 } else { 2.0 };
        // Quantizers mostly leave the embeddings alone.
        let weights = (in_layers * weight_bits + embeddings * weight_bits.max(16.0)) / 8.0;

        // With more GPUs than KV heads, each still holds a whole head.
        let per_token = 2.0 * layers * kv_heads.max(gpus.into()) * head_size * kv_bits / 8.0;
        let [total, overhead] =
            [hardware.gpu_bytes, hardware.overhead_bytes].map(|it| it as f64 * f64::from(gpus));
        let kv_cache = (total * utilization - weights - overhead).max(0.0);
        let trained = config["max_position_embeddings"].as_f64().filter(|most| *most < context);
        let notes = [
            trained.map(|most| format!("The model's own context ends at {most} tokens.")),
            hardware.gpu_bytes.is_multiple_of(1_000_000_000).then(|| {
                "--gpu is in decimal GB. A card that is sold as 40GB has about 40GiB.".into()
            }),
        ];
        Ok(Self {
            notes: notes.into_iter().flatten().collect(),
            parameters: (in_layers + embeddings) as u64,
            kv_bytes_per_token: per_token as u64,
            total_bytes: total as u64,
            weights_bytes: weights as u64,
            overhead_bytes: overhead as u64,
            kv_cache_bytes: kv_cache as u64,
            headroom_bytes: (total * (1.0 - utilization)) as u64,
            kv_tokens: (kv_cache / per_token) as u64,
            context: context as u64,
            requests: (kv_cache / per_token / context) as u64,
        })
    }

    pub fn to_page(&self) -> Page {
        let gib = |bytes: u64| format!("{:.1}", bytes as f64 / GIB);
        let parts = [
            ("weights", self.weights_bytes),
            ("KV cache", self.kv_cache_bytes),
            ("activations and runtime", self.overhead_bytes),
            ("headroom", self.headroom_bytes),
            ("GPU memory", self.total_bytes),
        ];
        let rows = parts.map(|(name, bytes)| {
            vec![name.into(), gib(bytes), percent(bytes as f64 / self.total_bytes as f64)]
        });
        let Self { requests, context, kv_tokens, .. } = *self;
        let finding = Finding {
            kind: if requests > 0 { "slo_held" } else { "slo_failed" },
            text: match kv_tokens {
                0 => "The model does not fit.".into(),
                _ if requests == 1 => format!("One request of {context} tokens fits at once."),
                _ => format!("{requests} requests of {context} tokens fit at once."),
            },
            evidence: format!(
                "It has {:.2} billion parameters, and a token takes {} KiB of KV cache, \
                 so {kv_tokens} tokens fit.",
                self.parameters as f64 / 1e9,
                self.kv_bytes_per_token as f64 / 1024.0
            ),
        };
        let headings = ["", "GiB", "share"].map(Into::into).into();
        let sheet = Sheet { title: "Memory".into(), headings, name_columns: 1, rows: rows.into() };
        Page {
            title: "Tailwise memory plan".into(),
            findings: vec![finding],
            sheets: vec![sheet],
            notes: self.notes.clone(),
            ..Page::default()
        }
    }
}

fn check_architecture(config: &Value, context: Option<f64>) -> anyhow::Result<()> {
    let kind = config["model_type"]
        .as_str()
        .context("it has no model_type, so it is no model's config.json")?;
    let window =
        config["sliding_window"].as_f64().filter(|_| config["use_sliding_window"] != false);
    let why = if !config["kv_lora_rank"].is_null() {
        "it has latent attention".into()
    } else if !KNOWN.contains(&kind) {
        format!("it is not one of: {}", KNOWN.join(", "))
    } else if let Some((window, _)) =
        window.zip(context).filter(|(window, context)| window < context)
    {
        format!(
            "past its sliding window of {window} tokens that depends on the engine; \
             give a --context within it"
        )
    } else {
        return Ok(());
    };
    bail!("cannot compute the KV cache of {kind:?}: {why}")
}
