//! The configs are written from the makers' descriptions, and the counts are those that
//! transformers gives for them.

mod architectures;
mod files;
mod quantization;

use serde_json::{Value, json};
use tailwise_sim::plan::{Hardware, Memory, Model, WeightsSource};
use tempfile::TempDir;

const GIB: f64 = (1u64 << 30) as f64;

fn hardware(gpus: u32, gib: u64, context: u32) -> Hardware {
    Hardware {
        gpu_bytes: gib << 30,
        gpus,
        utilization: 0.9,
        overhead_bytes: 2 << 30,
        weight_bits: None,
        weights_bytes: None,
        request_cache_bytes: None,
        kv_bits: 16.0,
        context: Some(context),
    }
}

/// A dense decoder, by its layers, hidden size, heads, KV heads, MLP width and vocabulary.
fn decoder(model_type: &str, sizes: [u32; 6], rest: Value) -> Value {
    let [layers, hidden, heads, kv_heads, width, vocabulary] = sizes;
    let config = json!({
        "model_type": model_type, "num_hidden_layers": layers, "hidden_size": hidden,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "intermediate_size": width, "vocab_size": vocabulary,
    });
    with(config, rest)
}

fn llama_8b(rest: Value) -> Value {
    decoder("llama", [32, 4096, 32, 8, 14_336, 128_256], rest)
}

fn with(mut config: Value, rest: Value) -> Value {
    config.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    config
}

fn folder(files: &[(&str, &Value)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    folder
}

fn plan_of(path: impl AsRef<std::path::Path>, hardware: Hardware) -> Result<Memory, String> {
    let model = Model::read(path.as_ref().to_str().unwrap());
    model.and_then(|model| Memory::of(&model, hardware)).map_err(|error| format!("{error:#}"))
}

fn plan(config: &Value, hardware: Hardware) -> Result<Memory, String> {
    plan_of(folder(&[("config.json", config)]), hardware)
}
