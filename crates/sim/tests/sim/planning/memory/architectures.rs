use super::*;

/// Billions of parameters, GiB of weights, GiB of cache for a request, and requests that fit.
#[track_caller]
fn assert_sized(config: &Value, hardware: Hardware, expected: &str) {
    let memory = plan(config, hardware).unwrap();
    let [weights, cache] =
        [memory.weights_bytes, memory.kv_bytes_per_request].map(|bytes| bytes as f64 / GIB);
    let billions = memory.parameters.unwrap() as f64 / 1e9;
    assert_eq!(format!("{billions:.1} {weights:.1} {cache:.3} {}", memory.requests), expected);
}

/// Every `period`th layer is the second kind.
fn layer_types(layers: usize, period: usize, kinds: [&str; 2]) -> Vec<&str> {
    (1..=layers).map(|nth| kinds[usize::from(nth % period == 0)]).collect()
}

fn multimodal(text: Value) -> Value {
    json!({"model_type": "any_vl", "text_config": text, "vision_config": {"hidden_size": 1152}})
}

#[test]
fn a_nested_config_is_sized_by_its_language_model() {
    let qwen3_vl =
        multimodal(decoder("qwen3_vl_text", [36, 4096, 32, 8, 12_288, 151_936], json!({})));
    assert_sized(&qwen3_vl, hardware(1, 80, 8192), "8.2 15.3 1.125 48");
    assert!(
        plan(&qwen3_vl, hardware(1, 80, 8192)).unwrap().notes[0].contains("language model alone")
    );
    // Gemma 3 leaves most of its sizes to the defaults of its code.
    let gemma3 = json!({
        "model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560,
        "intermediate_size": 10_240, "sliding_window": 1024,
    });
    assert_sized(&multimodal(gemma3), hardware(1, 24, 32_768), "3.9 7.2 0.738 16");
}

#[test]
fn local_layers_keep_only_their_window_or_chunk() {
    let gpt_oss = decoder(
        "gpt_oss",
        [24, 2880, 64, 8, 2880, 201_088],
        json!({
            "head_dim": 64, "num_local_experts": 32, "sliding_window": 128,
            "layer_types": layer_types(24, 2, ["sliding_attention", "full_attention"]),
            "quantization_config": {"quant_method": "mxfp4"},
        }),
    );
    assert_sized(&gpt_oss, hardware(1, 80, 131_072), "20.9 12.8 3.003 19");
    let gemma4 = decoder(
        "gemma4_text",
        [30, 2816, 16, 8, 2112, 262_144],
        json!({
            "global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": true,
            "enable_moe_block": true, "num_experts": 128, "moe_intermediate_size": 704,
            "sliding_window": 1024,
            "layer_types": layer_types(30, 6, ["sliding_attention", "full_attention"]),
        }),
    );
    assert_sized(&gemma4, hardware(1, 141, 262_144), "25.2 47.0 5.195 14");
    let maverick = decoder(
        "llama4_text",
        [48, 5120, 40, 8, 8192, 202_048],
        json!({
            "num_local_experts": 128, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 16_384,
        }),
    );
    assert_sized(&maverick, hardware(8, 141, 32_768), "400.7 746.4 2.625 96");
    let window = |rest| plan(&llama_8b(rest), hardware(1, 80, 8192)).unwrap().kv_bytes_per_request;
    assert_eq!(window(json!({"sliding_window": 4096})), 512 << 20);
    assert_eq!(window(json!({"sliding_window": 4096, "use_sliding_window": false})), 1 << 30);
}

#[test]
fn experts_follow_dense_first_layers_and_every_gpu_has_all_of_a_latent_cache() {
    let experts = |count: u32, width: u32| json!({"n_routed_experts": count, "n_shared_experts": 1, "moe_intermediate_size": width, "first_k_dense_replace": 3});
    let glm = decoder("glm4_moe", [92, 5120, 96, 8, 12_288, 151_552], experts(160, 1536));
    assert_sized(
        &with(glm, json!({"head_dim": 128})),
        hardware(8, 141, 32_768),
        "352.8 657.1 11.500 29",
    );
    let deepseek =
        decoder("deepseek_v3", [61, 7168, 128, 128, 18_432, 129_280], experts(256, 2048));
    let deepseek = with(
        deepseek,
        json!({
            "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
            "v_head_dim": 128, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        }),
    );
    assert_sized(&deepseek, hardware(8, 141, 32_768), "671.0 626.9 17.156 21");
    // Its successor's indexer keeps 132 more bytes for each token and layer.
    let sparse = with(deepseek, json!({"index_head_dim": 128, "index_n_heads": 64}));
    assert_eq!(
        plan(&sparse, hardware(1, 141, 4096)).unwrap().kv_bytes_per_token,
        Some(61 * (1152 + 132))
    );
}

#[test]
fn linear_layers_keep_a_state_for_each_request() {
    let qwen = decoder(
        "qwen3_5_text",
        [64, 5120, 24, 4, 17_408, 248_320],
        json!({
            "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128,
            "linear_num_value_heads": 48, "linear_value_head_dim": 128,
        }),
    );
    assert_sized(&qwen, hardware(1, 141, 65_536), "26.9 50.1 4.143 18");
    assert_eq!(plan(&qwen, hardware(1, 141, 9)).unwrap().kv_bytes_per_token, Some(64 << 10));
}

#[test]
fn mamba_hybrids_are_sized_layer_by_layer() {
    let pattern = format!("M-M-M-M*-{}M-", "M-M-M-M-M*-".repeat(3) + "M-M-M-M-");
    let nemotron_h = decoder(
        "nemotron_h",
        [52, 4096, 32, 8, 21_504, 131_072],
        json!({
            "hybrid_override_pattern": pattern, "mlp_hidden_act": "relu2", "mamba_num_heads": 128,
            "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
        }),
    );
    let jamba = decoder(
        "jamba",
        [32, 4096, 32, 8, 14_336, 65_536],
        json!({
            "attn_layer_period": 8, "attn_layer_offset": 4, "expert_layer_period": 2, "expert_layer_offset": 1,
            "num_experts": 16, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_dt_rank": 256,
        }),
    );
    let granite = decoder(
        "granitemoehybrid",
        [40, 4096, 32, 8, 768, 100_352],
        json!({
            "layer_types": layer_types(40, 10, ["mamba", "attention"]), "tie_word_embeddings": true,
            "num_local_experts": 72, "shared_intermediate_size": 1536, "mamba_n_heads": 128,
            "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4,
        }),
    );
    let falcon_h1 = decoder(
        "falcon_h1",
        [44, 3072, 12, 2, 12_288, 130_048],
        json!({
            "head_dim": 128, "mamba_d_ssm": 3072, "mamba_n_heads": 24, "mamba_d_state": 256,
            "mamba_n_groups": 1, "mamba_d_conv": 4,
        }),
    );
    let hardware = hardware(1, 141, 8192);
    assert_sized(&nemotron_h, hardware, "8.1 15.1 0.220 498");
    assert_sized(&jamba, hardware, "51.6 96.1 0.140 206");
    assert_sized(&granite, hardware, "32.2 60.0 0.267 242");
    assert_sized(&falcon_h1, hardware, "7.6 14.1 0.474 233");
}

#[test]
fn what_cannot_be_sized_is_refused_by_its_field_until_a_flag_settles_it() {
    let (cache, weights) = ("--cache-per-request SIZE", "--weights SIZE");
    for (fields, cause, flag) in [
        (json!({"layer_types": vec!["retention"; 32]}), "layer_types has \"retention\"", cache),
        (json!({"layer_types": ["full_attention"]}), "layer_types has no entry for layer 1", cache),
        (json!({"attn_type_list": vec![0; 32]}), "layer 0 is linear", cache),
        (json!({"cross_attention_layers": [3, 8]}), "does not know cross_attention_layers", cache),
        (json!({"kv_lora_rank": 512}), "it has no qk_nope_head_dim", cache),
        (json!({"num_key_value_heads": "8"}), "num_key_value_heads is not a whole number", cache),
        (json!({"num_hidden_layers": 4_000_000_000u32}), "at most 1024", cache),
        (json!({"zero_expert_num": 256}), "does not know zero_expert_num", weights),
        (
            json!({"quantization_config": {"quant_method": "aqlm"}}),
            "quant_method \"aqlm\"",
            "--weight-bits",
        ),
    ] {
        let (config, plain) = (llama_8b(fields), hardware(1, 80, 8192));
        let error = plan(&config, plain).unwrap_err();
        assert!(error.contains(cause) && error.contains(flag), "{error}");
        let request_cache_bytes = (flag == cache).then_some(1 << 30);
        let told = Hardware { weights_bytes: Some(20 << 30), request_cache_bytes, ..plain };
        assert_eq!(plan(&config, told).unwrap().requests, 50);
    }
}
