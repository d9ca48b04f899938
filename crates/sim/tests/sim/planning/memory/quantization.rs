use super::*;

/// Llama 3.1 8B's, over all its layers.
const ATTENTION: f64 = 32.0 * 4096.0 * (2.0 * 4096.0 + 2.0 * 1024.0);
const MLP: f64 = 32.0 * 3.0 * 4096.0 * 14_336.0;
const EMBEDDING: f64 = 128_256.0 * 4096.0;

/// The bits of the attention, of the MLPs and of the output embedding.
#[track_caller]
fn assert_bits(memory: Result<Memory, String>, [attention, mlp, head]: [f64; 3]) {
    let expected = (ATTENTION * attention + MLP * mlp + EMBEDDING * (16.0 + head)) / 8.0;
    let bytes = memory.unwrap().weights_bytes as f64;
    assert!((bytes / expected - 1.0).abs() < 1e-3, "{bytes} for {expected}");
}

#[test]
fn each_method_has_its_bits_and_leaves_alone_what_it_says() {
    let groups = |weights: Value, ignore: Value| {
        let group = json!({"targets": ["Linear"], "weights": weights});
        json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ignore})
    };
    let all_but_first = |bits: f64| (16.0 + 31.0 * bits) / 32.0;
    for (quantization, bits) in [
        (json!({"quant_method": "fp8"}), [8.0, 8.0, 16.0]),
        (
            json!({"quant_method": "fp8", "modules_to_not_convert": ["self_attn", "gate"]}),
            [16.0, 8.0, 16.0],
        ),
        (
            json!({"quant_method": "fp8", "ignored_layers": ["model.layers.1"]}),
            [all_but_first(8.0), all_but_first(8.0), 16.0],
        ),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 128}), [4.156, 4.156, 16.0]),
        (json!({"quant_method": "gptq", "bits": 8, "group_size": -1, "lm_head": true}), [8.0; 3]),
        (
            json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"-:.*attn.*": {}}}),
            [16.0, 4.625, 16.0],
        ),
        (json!({"quant_method": "bitsandbytes", "load_in_4bit": true}), [4.5, 4.5, 16.0]),
        (
            json!({"quant_method": "bitsandbytes", "load_in_8bit": true, "llm_int8_skip_modules": ["mlp"]}),
            [8.0, 16.0, 16.0],
        ),
        (
            groups(
                json!({"num_bits": 4, "type": "int", "group_size": 32}),
                json!(["re:.*self_attn.*"]),
            ),
            [16.0, 4.5, 16.0],
        ),
        (
            groups(json!({"num_bits": 4, "type": "float", "group_size": 16}), json!(["lm_head"])),
            [4.5, 4.5, 16.0],
        ),
    ] {
        assert_bits(
            plan(&llama_8b(json!({"quantization_config": quantization})), hardware(1, 80, 8192)),
            bits,
        );
    }
}

#[test]
fn model_opt_may_say_it_only_beside_the_config() {
    let beside = |config: Value, quantization: Value, hardware| {
        let file = json!({"producer": {"name": "modelopt"}, "quantization": quantization});
        plan_of(folder(&[("config.json", &config), ("hf_quant_config.json", &file)]), hardware)
    };
    let small = |quantization| beside(llama_8b(json!({})), quantization, hardware(1, 80, 8192));
    assert_bits(
        small(json!({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn*"]})),
        [16.0, 4.5, 16.0],
    );
    let mut layers = json!({"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}});
    (0..32)
        .for_each(|nth| layers[format!("model.layers.{nth}.mlp")] = json!({"quant_algo": "FP8"}));
    assert_bits(
        small(json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})),
        [16.0, 8.0, 4.5],
    );
    let strange = json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"h.0.fc": {"quant_algo": "FP8"}}});
    assert!(small(strange).unwrap_err().contains("names none of its matrices"));

    let llama_70b = decoder("llama", [80, 8192, 64, 8, 28_672, 128_256], json!({}));
    let memory = beside(llama_70b, json!({"quant_algo": "FP8"}), hardware(2, 80, 8192)).unwrap();
    assert_eq!(
        (format!("{:.1}", memory.weights_bytes as f64 / GIB), memory.requests),
        ("67.7".into(), 28)
    );
}
