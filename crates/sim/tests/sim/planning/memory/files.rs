use std::fs::{File, write};

use super::*;

fn weights(folder: &TempDir) -> (u64, WeightsSource) {
    let memory = plan_of(folder, hardware(1, 80, 8192)).unwrap();
    (memory.weights_bytes, memory.weights_source)
}

#[test]
fn real_sizes_win_over_the_config_unless_some_are_missing() {
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let index = |bytes: u64| json!({"metadata": {"total_size": bytes}, "weight_map": {"a": shards[0], "b": shards[1]}});
    let model = folder(&[(
        "config.json",
        &llama_8b(json!({"quantization_config": {"quant_method": "fp8"}})),
    )]);
    let put = |name: &str, content: String| write(model.path().join(name), content).unwrap();
    put(shards[0], "1".repeat(1000));
    assert_eq!(weights(&model).1, WeightsSource::Config);
    put(shards[1], "version https://git-lfs.github.com/spec/v1".into());
    assert_eq!(weights(&model).1, WeightsSource::Config);
    // Some FP8 checkpoints' indexes count two bytes a weight.
    put("model.safetensors.index.json", index(16 << 30).to_string());
    assert_eq!(weights(&model).1, WeightsSource::Config);
    put("model.safetensors.index.json", index(9 << 30).to_string());
    assert_eq!(weights(&model), (9 << 30, WeightsSource::Files));
    put(shards[1], "1".repeat(500));
    put("consolidated.safetensors", "1".repeat(1500));
    assert_eq!(weights(&model), (1500, WeightsSource::Files));
}

#[test]
fn real_sizes_settle_weights_that_the_config_does_not_and_32_bits_load_as_16() {
    let index = json!({"metadata": {"total_size": 32u64 << 30}});
    let sized = |fields| {
        weights(&folder(&[
            ("config.json", &llama_8b(fields)),
            ("model.safetensors.index.json", &index),
        ]))
        .0
    };
    assert_eq!(sized(json!({"zero_expert_num": 256})), 32 << 30);
    assert_eq!(sized(json!({"torch_dtype": "float32"})), 16 << 30);
}

#[test]
fn a_config_may_have_the_infinity_that_python_writes() {
    let model = folder(&[]);
    let text = llama_8b(json!({"time_step_limit": [0, 123_456]}))
        .to_string()
        .replace("123456", "Infinity");
    write(model.path().join("config.json"), text).unwrap();
    assert_eq!(weights(&model).0, 16_060_522_496);
}

/// Each tensor has 1,000 x 1,000 weights of one byte.
fn write_gguf(folder: &TempDir, name: &str, metadata: &Value, tensors: &[&str]) {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let number = |value: &Value| (value.as_u64().unwrap() as u32).to_le_bytes().to_vec();
    let metadata = metadata.as_object().unwrap();
    let mut bytes = b"GGUF\x03\0\0\0".to_vec();
    bytes.extend(
        [tensors.len(), metadata.len()].iter().flat_map(|count| (*count as u64).to_le_bytes()),
    );
    for (key, value) in metadata {
        bytes.extend(text(key));
        bytes.extend(match value {
            Value::String(value) => [vec![8, 0, 0, 0], text(value)].concat(),
            Value::Array(list) => {
                let head = [vec![9, 0, 0, 0, 4, 0, 0, 0], (list.len() as u64).to_le_bytes().into()];
                head.into_iter().chain(list.iter().map(number)).flatten().collect()
            }
            value => [vec![4, 0, 0, 0], number(value)].concat(),
        });
    }
    for (nth, tensor) in (0u64..).zip(tensors) {
        let shape = [1000u64; 2].map(u64::to_le_bytes).concat();
        bytes.extend(
            [
                text(tensor),
                vec![2, 0, 0, 0],
                shape,
                vec![24, 0, 0, 0],
                (nth * 1_000_000).to_le_bytes().into(),
            ]
            .concat(),
        );
    }
    let path = folder.path().join(name);
    write(&path, &bytes).unwrap();
    File::options()
        .append(true)
        .open(path)
        .unwrap()
        .set_len((bytes.len() + tensors.len() * 1_000_000) as u64)
        .unwrap();
}

/// Six layers, with two KV heads of 128.
fn gguf_metadata(architecture: &str, rest: Value) -> Value {
    let own = json!({"block_count": 6, "embedding_length": 1024, "attention.head_count": 8, "attention.head_count_kv": 2});
    let mut metadata = json!({"general.architecture": architecture});
    for (key, value) in with(own, rest).as_object().unwrap() {
        metadata[format!("{architecture}.{key}")] = value.clone();
    }
    metadata
}

#[test]
fn a_split_gguf_is_found_from_its_folder_or_any_part() {
    let (model, parts) = (folder(&[]), ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]);
    write_gguf(&model, parts[0], &gguf_metadata("llama", json!({})), &["token_embd.weight"]);
    assert!(
        plan_of(&model, hardware(1, 8, 1024))
            .unwrap_err()
            .contains("m-00002-of-00002.gguf is missing")
    );
    write_gguf(
        &model,
        parts[1],
        &json!({"split.count": 2}),
        &["blk.0.attn_q.weight", "output.weight"],
    );
    for path in [model.path().into(), model.path().join(parts[1])] {
        // llama.cpp gives each GPU whole layers, so three need not divide the heads.
        let memory = plan_of(path, hardware(3, 8, 1024)).unwrap();
        assert_eq!(
            (memory.parameters, memory.weights_bytes, memory.kv_bytes_per_request),
            (Some(3_000_000), 3_000_000, 6 << 20)
        );
    }
    for (length, cause) in [(5000, "ends before its last tensor"), (30, "ends within its header")] {
        File::options()
            .append(true)
            .open(model.path().join(parts[1]))
            .unwrap()
            .set_len(length)
            .unwrap();
        assert!(plan_of(&model, hardware(1, 8, 1024)).unwrap_err().contains(cause));
    }
}

#[test]
fn a_ggufs_cache_follows_its_metadata_and_tensors() {
    let kib = |architecture, fields, tensors: &[&str]| {
        let model = folder(&[]);
        write_gguf(&model, "sha256-1", &gguf_metadata(architecture, fields), tensors);
        plan_of(model.path().join("sha256-1"), hardware(1, 8, 1024))
            .map(|memory| memory.kv_bytes_per_request >> 10)
    };
    let window = json!({"attention.sliding_window": 100});
    assert_eq!(kib("gemma3", window.clone(), &[]), Ok(1024 + 5 * 100));
    assert!(kib("novel", window, &[]).unwrap_err().contains("no attention.sliding_window_pattern"));
    let latent = json!({
        "attention.head_count_kv": 1, "attention.kv_lora_rank": 512, "attention.key_length": 576,
        "attention.value_length": 512, "attention.key_length_mla": 192,
    });
    assert_eq!(kib("deepseek2", latent, &[]), Ok(6 * 1152));
    let hybrid = json!({
        "attention.head_count_kv": [0, 2, 0, 0, 0, 0], "ssm.inner_size": 2048, "ssm.state_size": 16, "ssm.conv_kernel": 4,
    });
    assert_eq!(kib("jamba", hybrid, &["blk.0.ssm_conv1d.weight"]), Ok(1024 + 8 * (16 + 3)));
    assert!(
        kib("lfm2", json!({"shortconv.l_cache": 3}), &[])
            .unwrap_err()
            .contains("shortconv.l_cache")
    );
}
