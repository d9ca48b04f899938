//! The measurement contract: what must be alike for two targets' figures to be compared.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use tailwise_core::{EngineKind, Labels};
use tailwise_diagnosis::Sampling;

/// What `--vary` can name, besides the key of a label.
const FACTORS: [&str; 11] = [
    "engine",
    "version",
    "weights",
    "quantization",
    "revision",
    "template",
    "sampling",
    "context",
    "slots",
    "cache",
    "hardware",
];
/// Engines count a file's metadata, or do not. The nearest quantizations differ by more.
const LIKE_WEIGHTS: f64 = 1.03;
/// Another kind of engine may also count a vision encoder, which is a smaller part than this.
const UNLIKE_WEIGHTS: f64 = 1.25;
/// An engine gives its KV cache what memory is left, which moves from one start to the next.
const LIKE_KV_CACHES: f64 = 1.25;

/// What a target said of itself when it was measured. `None` is unknown.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Contract {
    pub name: String,
    pub url: String,
    pub model: String,
    pub revision: Option<String>,
    pub tokenizer: Option<String>,
    pub quantization: Option<String>,
    pub dtype: Option<String>,
    pub weights_bytes: Option<u64>,
    /// The SHA-256 of their file.
    pub weights_digest: Option<String>,
    /// A hash of their size and format, by which the diagnosis knows twins.
    pub weights_id: Option<String>,
    /// A hash of the chat template.
    pub template: Option<String>,
    /// The engine's defaults, less those that the requests set or made irrelevant.
    pub sampling: Option<BTreeMap<String, String>>,
    pub engine: Option<String>,
    pub engine_version: Option<String>,
    pub context: Option<u32>,
    pub slots: Option<u32>,
    pub kv_tokens: Option<u32>,
    pub kv_cache_type: Option<String>,
    pub prefix_cache: Option<bool>,
    /// The share of the model that was in GPU memory.
    pub on_gpu: Option<f64>,
    pub labels: Labels,
}

/// One term of the contract.
pub(crate) struct Term {
    pub name: &'static str,
    /// Under a test of any of these it may differ. The first is its own.
    pub factors: &'static [&'static str],
    value: fn(&Contract) -> Option<String>,
    /// For two values that are not the same text; `None` if they cannot be compared.
    is_alike: fn(&Contract, &Contract) -> Option<bool>,
}

const UNLIKE: fn(&Contract, &Contract) -> Option<bool> = |_, _| Some(false);

pub(crate) const TERMS: [Term; 13] = [
    Term { name: "engine", factors: &["engine"], value: |it| it.engine.clone(), is_alike: UNLIKE },
    Term {
        name: "version",
        factors: &["version", "engine"],
        value: |it| it.engine_version.clone(),
        is_alike: UNLIKE,
    },
    Term {
        name: "revision",
        factors: &["weights", "revision", "quantization"],
        value: |it| it.revision.clone(),
        // Ollama's revision also covers its Modelfile, whose settings are other terms.
        is_alike: |a, b| Some(a.weights_digest.is_some() && a.weights_digest == b.weights_digest),
    },
    Term {
        name: "quantization",
        factors: &["quantization", "weights"],
        value: |it| it.quantization.clone(),
        is_alike: UNLIKE,
    },
    Term {
        name: "dtype",
        factors: &["quantization", "weights"],
        value: |it| it.dtype.clone(),
        is_alike: UNLIKE,
    },
    Term {
        name: "size of weights",
        factors: &["weights", "quantization"],
        value: |it| Some(format!("{:.0} MB", it.weights_bytes? as f64 / 1e6)),
        is_alike: |a, b| match ratio(a.weights_bytes? as f64, b.weights_bytes? as f64) {
            ..LIKE_WEIGHTS => Some(true),
            ratio => (a.engine == b.engine || ratio > UNLIKE_WEIGHTS).then_some(false),
        },
    },
    Term {
        name: "template",
        factors: &["template"],
        value: |it| it.template.clone(),
        // Engines write one template in different languages. The prompts' lengths still show it.
        is_alike: |a, b| (a.engine == b.engine).then_some(false),
    },
    Term {
        name: "default sampling",
        factors: &["sampling"],
        value: |it| it.sampling.as_ref().map(sampling_text),
        is_alike: |a, b| {
            let (of_a, of_b) = (Sampling(a.sampling.clone()?), Sampling(b.sampling.clone()?));
            let is_same_engine = a.engine == b.engine;
            let agree = of_a.differences(&of_b, is_same_engine).is_empty();
            // What only one of two engines states may or may not be the other's built-in default.
            (!agree || is_same_engine).then_some(agree)
        },
    },
    Term {
        name: "context",
        factors: &["context"],
        value: |it| Some(it.context?.to_string()),
        is_alike: UNLIKE,
    },
    Term {
        name: "slots",
        factors: &["slots"],
        value: |it| Some(it.slots?.to_string()),
        is_alike: UNLIKE,
    },
    Term {
        name: "prefix cache",
        factors: &["cache"],
        value: |it| Some(if it.prefix_cache? { "on" } else { "off" }.into()),
        is_alike: UNLIKE,
    },
    Term {
        name: "KV cache type",
        factors: &["cache"],
        value: |it| it.kv_cache_type.clone(),
        is_alike: UNLIKE,
    },
    Term {
        name: "KV cache",
        factors: &["cache", "context", "slots", "weights", "quantization", "hardware"],
        value: |it| Some(format!("{} tokens", it.kv_tokens?)),
        // How much of the same memory it turns into cache is part of what an engine is.
        is_alike: |a, b| {
            let ratio = ratio(a.kv_tokens?.into(), b.kv_tokens?.into());
            Some(a.engine != b.engine || ratio < LIKE_KV_CACHES)
        },
    },
];

impl Term {
    /// A label of its name stands in where the engine does not tell.
    pub fn of(&self, contract: &Contract) -> Option<String> {
        (self.value)(contract).or_else(|| contract.labels.get(self.name).cloned())
    }

    /// `None` if that is unknown.
    pub fn holds(&self, a: &Contract, b: &Contract) -> Option<bool> {
        let is_same = self.of(a)?.eq_ignore_ascii_case(&self.of(b)?);
        if is_same { Some(true) } else { (self.is_alike)(a, b) }
    }
}

impl Contract {
    pub fn engine_kind(&self) -> Option<EngineKind> {
        self.engine.as_deref().map_or(Ok(EngineKind::Generic), str::parse).ok()
    }

    /// The labels that stand for no term.
    pub fn hardware(&self) -> Labels {
        let mut labels = self.labels.clone();
        labels.retain(|key, _| TERMS.iter().all(|term| term.name != key));
        labels
    }
}

/// Fails on a name that is neither a factor nor the key of one of `labels`.
pub(crate) fn check_factors<'a>(
    names: &[String],
    labels: impl Iterator<Item = &'a Labels> + Clone,
) -> anyhow::Result<()> {
    for name in names {
        ensure!(
            FACTORS.contains(&name.as_str()) || labels.clone().any(|of| of.contains_key(name)),
            "--vary {name}: write the key of a --label, or one of {}",
            FACTORS.join(", ")
        );
    }
    Ok(())
}

/// Those that change anything.
fn sampling_text(defaults: &BTreeMap<String, String>) -> String {
    let has_effect = |(name, value): &(&String, &String)| match name.as_str() {
        "temperature" => true,
        "repeat_penalty" | "top_p" | "typical_p" => *value != "1",
        _ => *value != "0",
    };
    let otherwise = if defaults.is_empty() { "built in" } else { "neutral" };
    pairs(defaults.iter().filter(has_effect)).unwrap_or(otherwise.into())
}

pub(crate) fn pairs<'a>(all: impl IntoIterator<Item = (&'a String, &'a String)>) -> Option<String> {
    let pairs = all.into_iter().map(|(name, value)| format!("{name}={value}"));
    pairs.reduce(|all, pair| format!("{all}, {pair}"))
}

/// The larger over the smaller.
pub(crate) fn ratio(a: f64, b: f64) -> f64 {
    a.max(b) / a.min(b)
}
