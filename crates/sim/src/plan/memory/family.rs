//! What some models' code assumes, and their configs therefore leave out.
//!
//! A `model_type` needs no entry here unless it departs from Llama without saying so.

use serde_json::{Value, json};

/// Fields for those that the config lacks. `gated_mlp` is no field of any real config.
pub fn defaults(model_type: &str) -> Value {
    let tied = |mut fields: Value| {
        fields["tie_word_embeddings"] = true.into();
        fields
    };
    match model_type.trim_end_matches("_text") {
        "gemma" | "gemma4" | "gemma4_unified" => tied(json!({"gated_mlp": true, "head_dim": 256})),
        "gemma2" | "vaultgemma" => {
            tied(json!({"gated_mlp": true, "head_dim": 256, "sliding_window_pattern": 2}))
        }
        "gemma3" | "gemma3n" => tied(json!({
            "gated_mlp": true, "head_dim": 256, "sliding_window_pattern": 6, "vocab_size": 262_208,
            "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072,
        })),
        "cohere2" => tied(json!({"sliding_window_pattern": 4})),
        "cohere" | "starcoder2" | "smollm3" | "ernie4_5" | "mamba" => tied(json!({})),
        "llama4" => json!({"n_shared_experts": 1, "attention_chunk_size": 8192}),
        "qwen3_next" | "qwen3_5" | "qwen3_5_moe" | "afmoe" => json!({"attn_output_gate": true}),
        "hy_v4" | "minicpm5_moe" => json!({"attn_output_gate": true, "mla_use_output_gate": true}),
        "bitnet" => json!({"gated_mlp": true}),
        _ => json!({}),
    }
}
