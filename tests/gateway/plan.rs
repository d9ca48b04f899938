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
    assert_eq!(plan("--gpu 40GB"), bf16);
    assert_eq!(bf16["notes"], json!([]));
}

#[test]
fn a_model_that_cannot_be_sized_is_refused_until_flags_say_its_sizes() {
    let (sandbox, mut config) = (Sandbox::new(), llama_3_1_8b());
    config["cross_attention_layers"] = json!([3, 8]);
    sandbox.write("config.json", &config.to_string());
    let plan = "plan memory config.json --gpu 80GB";
    assert_has(&sandbox.run(plan, 1), "cross_attention_layers; give --cache-per-request SIZE");
    let told = sandbox.json(&format!("{plan} --weights 20GiB --cache-per-request 2GiB"));
    assert_eq!(json!([told["requests"], told["weights_source"]]), json!([25, "flag"]));
    assert_has(&sandbox.run("plan memory ./missing --gpu 80GB", 1), "no such file or folder");
}

#[test]
fn a_hub_id_is_sized_by_its_config_and_index() {
    let [hub] = Mock::fleet(["hub"]);
    hub.page("/org/m/resolve/main/config.json", 200, llama_3_1_8b());
    let index = json!({"metadata": {"total_size": 16u64 << 30}});
    hub.page("/org/m/resolve/main/model.safetensors.index.json", 200, index);
    hub.page("/org/gated/resolve/main/config.json", 401, "");
    let sandbox = Sandbox::new().env("HF_ENDPOINT", hub.url()).env("HF_HUB_OFFLINE", 0);
    let plan = sandbox.json("plan memory org/m --gpu 80GB --context 8192");
    assert_eq!(json!([plan["requests"], plan["weights_source"]]), json!([54, "files"]));
    assert_has(&sandbox.run("plan memory org/gated --gpu 80GB", 1), "set HF_TOKEN");
    assert_has(&sandbox.run("plan memory org/none --gpu 80GB", 1), "the Hub has no config.json");
}

#[test]
fn a_journal_and_a_bench_result_are_enough_to_size_and_to_forecast() {
    let fleet = Emulated::start(&[("vllm-4090", 10.0), ("llamacpp-4090", 10.0)]);
    let config =
        format!("backends.big.url = 'http://{}'\nslo.ttft = '1m'", fleet.engines[0].address());
    let gateway = Setup { flags: "", ..Setup::new(&[], &config) }.start();
    let sandbox = &gateway.sandbox;
    assert_has(&sandbox.run("plan what-if", 1), "needs 50 recorded requests");
    let flags = "--concurrency 1,4 --requests 30 --repeats 1 --warm-up 0 --input 200..900";
    // A loaded gateway would get a shorter reply in one read, and record a TPOT of zero.
    sandbox.run(&format!("bench --url http://{} {flags} --output 64", gateway.api), 0);
    sandbox.run(
        &format!(
            "bench --url new=http://{} {flags} --output 12 --out new.json",
            fleet.engines[1].address()
        ),
        0,
    );
    gateway.records(60);

    let sizing = sandbox.run("plan size --users 20 --per-user 0.5", 0);
    assert_has(&sizing, "20 users at 0.5 tok/s need 10 tok/s.");
    assert_has(&sizing, "`tailwise bench --url big=URL");
    assert_has(&sandbox.run("plan size --people 50", 1), "give --think-time");
    let people = sandbox.json("plan size --people 50 --busy-share 0.2 --think-time 30s");
    assert_eq!(json!([people["users"], people["think_time_s"]]), json!([10, 30.0]));
    assert_eq!(
        sandbox.json("plan size --busy-hour 2 --think-time 1s")["busy_hour"]["requests"],
        60
    );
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
    assert_has(&sandbox.run("plan what-if --context other=9", 1), "--context names");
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

#[test]
fn a_backend_that_is_renamed_in_the_config_counts_once() {
    let ([mock], mut sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    for (nth, name) in ["old", "new"].into_iter().enumerate() {
        let config = format!("backends.{name}.url = '{}'", mock.url());
        let mut gateway = Setup { sandbox, ..Setup::new(&[], &config) }.start();
        assert_eq!(gateway.call(&stream("Hi")).status, 200);
        gateway.records(nth + 1);
        gateway.process.terminate();
        sandbox = gateway.sandbox;
    }
    let sizing = sandbox.json("plan size --users 1 --per-user 1");
    assert_eq!(sizing["backends"].as_array().unwrap().len(), 1);
    assert_eq!(sizing["notes"], json!(["old and new are one server, which counts once."]));
}

#[test]
fn a_level_that_a_bench_result_shows_to_fail_is_not_held() {
    let mut result: Value = serde_json::from_str(include_str!("bench_version_1.json")).unwrap();
    let blank = result["runs"][0].clone();
    // Clients that run in step, and take a moment to send again. From 16 on, replies start late.
    let run = |clients: u64| {
        let ttft_ms = if clients < 16 { 50 } else { 2500 };
        let request = |nth: u64| {
            let mut sample = blank["requests"][0].clone();
            sample["start_ms"] = (nth / clients * (ttft_ms + 1400)).into();
            (sample["ttft_ms"], sample["e2e_ms"]) = (ttft_ms.into(), (ttft_ms + 1000).into());
            (sample["tpot_ms"], sample["output_tokens"]) = (10.into(), 101.into());
            sample
        };
        let mut run = blank.clone();
        run["concurrency"] = clients.into();
        run["requests"] = (0..clients * 16).map(request).collect();
        run
    };
    result["runs"] = [1, 2, 4, 8, 16].into_iter().map(run).collect();
    let sandbox = Sandbox::new();
    sandbox.write("sweep.json", &result.to_string());
    let holds = |users: u32| {
        let size = format!("plan size --users {users} --per-user 5 --bench sweep.json");
        sandbox.json(&size)["holds"].clone()
    };
    assert_eq!(json!([holds(8), holds(12), holds(16)]), json!([true, null, false]));
}
