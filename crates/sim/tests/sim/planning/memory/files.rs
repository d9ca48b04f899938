use std::fs::{File, write};

use super::*;

fn weights(folder: &TempDir) -> (u64, WeightsSource) {
    let memory = plan_of(folder, hardware(1, 80, 8192)).unwrap();
    (memory.weights_bytes, memory.weights_source)
}

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
/// Of Llama 3.1 8B at 16 bits.
const LLAMA_BYTES: u64 = 16_060_522_496;

/// A sparse file with one tensor of 16-bit values, which is named as the file is.
fn write_shard(folder: &TempDir, name: &str, bytes: u64) {
    write_tensor(folder, name, name, "BF16", bytes / 2);
}

fn write_tensor(folder: &TempDir, file: &str, name: &str, dtype: &str, values: u64) {
    let bytes = values * if dtype == "F32" { 4 } else { 2 };
    let tensor = json!({"dtype": dtype, "shape": [values], "data_offsets": [0, bytes]});
    let header = json!({"__metadata__": {"format": "pt"}, name: tensor}).to_string();
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    write(folder.path().join(file), &start).unwrap();
    set_length(folder, file, start.len() as u64 + bytes);
}

fn set_length(folder: &TempDir, name: &str, bytes: u64) {
    File::options().append(true).open(folder.path().join(name)).unwrap().set_len(bytes).unwrap();
}

fn index(bytes: u64) -> Value {
    let map = json!({SHARDS[0]: SHARDS[0], SHARDS[1]: SHARDS[1]});
    json!({"metadata": {"total_size": bytes}, "weight_map": map})
}

#[test]
fn real_sizes_win_over_the_config_unless_some_are_missing() {
    let model = folder(&[(
        "config.json",
        &llama_8b(json!({"quantization_config": {"quant_method": "fp8"}})),
    )]);
    let put = |name: &str, content: String| write(model.path().join(name), content).unwrap();
    write_shard(&model, SHARDS[0], 5 << 30);
    assert_eq!(weights(&model).1, WeightsSource::Config);
    put(SHARDS[1], "version https://git-lfs.github.com/spec/v1".into());
    assert_eq!(weights(&model).1, WeightsSource::Config);
    // Some FP8 checkpoints' indexes count two bytes a weight.
    put(INDEX, index(16 << 30).to_string());
    assert_eq!(weights(&model).1, WeightsSource::Config);
    put(INDEX, index(9 << 30).to_string());
    assert_eq!(weights(&model), (9 << 30, WeightsSource::Files));
    write_shard(&model, SHARDS[1], 3 << 30);
    assert_eq!(weights(&model), (8 << 30, WeightsSource::Files));
    std::fs::remove_file(model.path().join(INDEX)).unwrap();
    write_shard(&model, "consolidated.safetensors", 8 << 30);
    assert_eq!(weights(&model), (8 << 30, WeightsSource::Files));
}

#[test]
fn a_download_that_broke_off_is_sized_as_the_whole_model_and_named() {
    let (config, index) = (llama_8b(json!({})), index(LLAMA_BYTES));
    for files in [&[("config.json", &config), (INDEX, &index)][..], &[("config.json", &config)]] {
        let model = folder(files);
        SHARDS.iter().for_each(|shard| write_shard(&model, shard, LLAMA_BYTES / 2));
        assert!(plan_of(&model, hardware(1, 80, 8192)).unwrap().notes.is_empty());
        for (length, cause) in [(1 << 20, "is cut short"), (20, "is not safe"), (0, "is not safe")]
        {
            set_length(&model, SHARDS[1], length);
            let memory = plan_of(&model, hardware(1, 80, 8192)).unwrap();
            assert_eq!(memory.weights_bytes, LLAMA_BYTES);
            assert!(memory.notes[0].contains(&format!("{} {cause}", SHARDS[1])), "{memory:?}");
        }
    }
}

#[test]
fn with_no_index_every_shard_counts_and_too_few_are_refused() {
    for stem in ["model-0000", "model_", "weights-"] {
        let model = folder(&[("config.json", &llama_8b(json!({})))]);
        write_shard(&model, "adapter_model.safetensors", 1 << 20);
        for nth in 1..=4 {
            write_shard(&model, &format!("{stem}{nth}.safetensors"), LLAMA_BYTES / 4);
            if nth < 4 {
                let error = plan_of(&model, hardware(1, 80, 8192)).unwrap_err();
                assert!(error.contains(&format!("{}.0 bits for each", 4 * nth)), "{error}");
            }
        }
        assert_eq!(weights(&model), (LLAMA_BYTES, WeightsSource::Files));
    }
    let model = folder(&[("config.json", &llama_8b(json!({}))), (INDEX, &index(1 << 30))]);
    assert!(
        plan_of(&model, hardware(1, 80, 8192)).unwrap_err().contains("its index lists 1.07 GB")
    );
}

#[test]
fn with_no_index_no_tensor_covers_for_another_and_32_bits_load_as_16() {
    const TABLE: u64 = 128_256 * 4096;
    const ENCODER: u64 = 1 << 30;
    let layer = (LLAMA_BYTES / 2 - 2 * TABLE) / 32;
    let mut tensors: Vec<_> = (0..32).map(|nth| (format!("model.layers.{nth}.w"), layer)).collect();
    let rest = [("model.embed_tokens", TABLE), ("lm_head", TABLE), ("visual.blocks.7.w", ENCODER)];
    tensors.extend(rest.map(|(name, values)| (name.into(), values)));
    for (dtype, says) in [("BF16", "bfloat16"), ("F32", "bfloat16"), ("F32", "float32")] {
        let fields = json!({"vision_config": {}, "tie_word_embeddings": null, "torch_dtype": says});
        let without = |missing: &str| {
            let model = folder(&[("config.json", &llama_8b(fields.clone()))]);
            for (nth, (name, values)) in tensors.iter().enumerate().filter(|it| it.1.0 != missing) {
                write_tensor(&model, &format!("model-{nth}.safetensors"), name, dtype, *values);
            }
            plan_of(&model, hardware(1, 80, 8192)).map(|memory| memory.weights_bytes)
        };
        assert_eq!(without(""), Ok(LLAMA_BYTES + 2 * ENCODER));
        assert_eq!(without("lm_head"), Ok(LLAMA_BYTES + 2 * (ENCODER - TABLE)), "it may be tied");
        for (missing, part) in [
            ("model.layers.7.w", "lack layer 7"),
            ("model.embed_tokens", "lack some of the language model"),
            ("visual.blocks.7.w", "lack the encoder"),
        ] {
            assert!(without(missing).unwrap_err().contains(part), "{missing} at {dtype}");
        }
    }
}

#[test]
fn shards_that_nothing_else_can_size_are_refused_with_their_fault() {
    let unknown = llama_8b(json!({"zero_expert_num": 256}));
    let vision = llama_8b(json!({"vision_config": {"hidden_size": 1152}}));
    for config in [unknown, vision] {
        let model = folder(&[("config.json", &config)]);
        let error = || plan_of(&model, hardware(1, 80, 8192)).unwrap_err();
        write_shard(&model, SHARDS[0], LLAMA_BYTES / 2);
        assert!(error().contains(&format!("{} is missing", SHARDS[1])), "{}", error());
        std::fs::hard_link(model.path().join(SHARDS[0]), model.path().join(SHARDS[1])).unwrap();
        assert!(error().contains("both have"), "{}", error());
    }
}

#[test]
fn other_bits_keep_the_encoder_or_say_that_it_is_left_out() {
    let config = llama_8b(json!({"vision_config": {"hidden_size": 1152}}));
    let at = |model: &TempDir, weight_bits, weights_bytes| {
        plan_of(model, Hardware { weight_bits, weights_bytes, ..hardware(1, 80, 8192) }).unwrap()
    };
    let alone = folder(&[("config.json", &config)]);
    let whole = folder(&[("config.json", &config), (INDEX, &index(LLAMA_BYTES + (1 << 30)))]);
    for bits in [None, Some(16.0), Some(4.0)] {
        let (alone, whole) = (at(&alone, bits, None), at(&whole, bits, None));
        assert_eq!((whole.weights_bytes - alone.weights_bytes, whole.notes.len()), (1 << 30, 0));
        let note = &alone.notes[0];
        assert!(note.contains("language model alone") && note.contains("beside its config.json"));
    }
    assert!(at(&alone, None, Some(20 << 30)).notes.is_empty());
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
    for (length, cause) in [
        (1_500_000, "ends before its last tensor"),
        (5000, "ends before its last tensor"),
        (30, "ends within its header"),
    ] {
        set_length(&model, parts[1], length);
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
