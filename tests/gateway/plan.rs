use crate::support::*;

fn llama_3_1_8b() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "vocab_size": 128_256,
        "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14_336,
        "max_position_embeddings": 131_072, "tie_word_embeddings": false,
    })
}

#[test]
fn memory_is_split_by_kv_heads_and_the_real_count_of_parameters() {
    let sandbox = Sandbox::new();
    sandbox.write("model/config.json", &format!("\u{feff}{}\r\n", llama_3_1_8b()));
    let plan = |flags: &str| sandbox.json(&format!("plan memory model --context 8192 {flags}"));
    let bf16 = plan("--gpu 40GiB");
    assert_eq!(
        json!([bf16["parameters"], bf16["kv_bytes_per_token"]]),
        json!([8_030_261_248u64, 128 << 10])
    );
    // 36 GiB, less 15 of weights and 2 of overhead, at 1 GiB a request.
    assert_eq!(bf16["requests"], 19);
    assert_eq!(plan("--gpu 40GiB --kv-bits 8")["requests"], 38);
    assert_eq!(plan("--gpu 40GiB --gpus 16")["kv_bytes_per_token"], 256 << 10);
    assert_eq!(plan("--gpu 12GiB --weight-bits 4")["requests"], 3);
    assert_has(&sandbox.run("plan memory model --gpu 40GiB --gpus 3", 1), "must divide");
    assert_has(&sandbox.run("plan memory model --gpu 40GiB --overhead 2", 1), "needs a unit");
    assert_has(&sandbox.run("plan memory model --gpu 12GiB", 0), "The model does not fit.");
    let doubtful = sandbox.run("plan memory model --gpu 80GB --context 200000", 0);
    assert_has(&doubtful, "context ends at 131072");
    assert_has(&doubtful, "decimal GB");
    assert_eq!(bf16["notes"], json!([]));
}

#[test]
fn an_architecture_whose_cache_is_not_known_is_refused() {
    let sandbox = Sandbox::new();
    for (key, value, cause) in [
        ("model_type", json!("jamba"), "cannot compute the KV cache of \"jamba\""),
        ("quantization_config", json!({"bits": 4}), "give --weight-bits"),
        ("kv_lora_rank", json!(512), "latent attention"),
        ("sliding_window", json!(4096), "sliding window of 4096"),
        ("num_hidden_layers", json!(null), "it has no num_hidden_layers"),
        ("num_key_value_heads", json!("8"), "num_key_value_heads is not a whole number"),
    ] {
        let mut config = llama_3_1_8b();
        config[key] = value;
        sandbox.write("config.json", &config.to_string());
        assert_has(&sandbox.run("plan memory config.json --gpu 80GiB", 1), cause);
    }
}

#[test]
fn a_journal_and_a_bench_result_are_enough_to_size_and_to_forecast() {
    let fleet = Emulated::start(&[("vllm-4090", 10.0), ("llamacpp-4090", 10.0)]);
    let config =
        format!("backends.big.url = 'http://{}'\nslo.ttft = '1m'", fleet.engines[0].address());
    let gateway = Setup { flags: "", ..Setup::new(&[], &config) }.start();
    let sandbox = &gateway.sandbox;
    assert_has(&sandbox.run("plan what-if", 1), "needs 50 recorded requests");
    let flags =
        "--concurrency 1,4 --requests 30 --repeats 1 --warm-up 0 --input 200..900 --output 12";
    sandbox.run(&format!("bench --url http://{} {flags}", gateway.api), 0);
    sandbox.run(
        &format!("bench --url new=http://{} {flags} --out new.json", fleet.engines[1].address()),
        0,
    );
    gateway.records(60);

    let sizing = sandbox.run("plan size --users 20 --per-user 0.5", 0);
    assert_has(&sizing, "20 users at 0.5 tok/s need 10 tok/s.");
    assert_eq!(
        sandbox.json("plan size --users 20 --per-user 0.5 --bench new.json")["backends"][0]["name"],
        "new"
    );
    let twice = "plan size --users 1 --per-user 1 --bench new.json new.json";
    assert_has(&sandbox.run(twice, 1), "as an earlier result does");
    assert_has(&sandbox.run("plan what-if --slo ttft=off,tpot=off", 1), "no latency target");
    let forecast = sandbox.json("plan what-if --scale 2 --bench new.json --add new=3 --remove big");
    let backend = &forecast["backends"][0];
    assert_eq!(json!([backend["name"], backend["count"], backend["slots"]]), json!(["new", 3, 8]));
    let [rate, recorded] = ["rate", "recorded_rate"].map(|it| forecast[it].as_f64().unwrap());
    assert!((rate / recorded - 2.0).abs() < 1e-9, "{forecast}");
    assert!(forecast["errors"]["tpot_p50"].is_number());
    assert_has(&sandbox.run("plan what-if --add other", 1), "\"other\" is not one of: [\"big\"]");
}

#[test]
fn backends_of_different_models_are_not_added_up() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "models.x.backends.a = 'x'\nmodels.y.backends.b = 'y'");
    for model in ["x", "y"] {
        assert_eq!(gateway.call(&stream("Hi").with("model", model)).status, 200);
    }
    gateway.records(2);
    let size = "plan size --users 1 --per-user 1";
    assert_has(&gateway.sandbox.run(size, 1), "pick one with --model");
    assert_eq!(gateway.sandbox.json(&format!("{size} --model y"))["backends"][0]["name"], "b");
}
