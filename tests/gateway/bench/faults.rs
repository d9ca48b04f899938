//! The shared diagnosis, from what `bench` measured.

use super::*;

/// Two runs of eight streams of 100 tokens, each as its start and the time of its first token.
fn streams(clients: u32, tpot_ms: f64, times: impl Fn(f64) -> (f64, f64)) -> Value {
    let mut file = released_with(&[1.0, 1.0]);
    let request = |nth: u32| {
        let (mut request, (start, first_token)) =
            (file["runs"][0]["requests"][0].clone(), times(nth.into()));
        let ttft = first_token - start;
        let times = [
            ("start_ms", start),
            ("ttft_ms", ttft),
            ("tpot_ms", tpot_ms),
            ("e2e_ms", ttft + 99.0 * tpot_ms),
        ];
        times.into_iter().for_each(|(field, ms)| request[field] = ms.into());
        (request["output_tokens"], request["cached_tokens"]) = (100.into(), 0.into());
        request
    };
    let requests: Value = (0..8).map(request).collect();
    for run in file["runs"].as_array_mut().unwrap() {
        (run["concurrency"], run["requests"]) = (clients.into(), requests.clone());
    }
    file
}

fn alone(tpot_ms: f64) -> Value {
    streams(1, tpot_ms, |nth| (nth * 100.0 * tpot_ms, (nth * 100.0 + 0.5) * tpot_ms))
}

fn found(file: &Value) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("r.json", &file.to_string());
    findings(&sandbox, "r.json")
}

#[test]
fn one_slot_is_told_from_replies_that_never_overlap() {
    let in_turn = streams(8, 10.0, |nth| (0.0, 10.0 + nth * 1000.0));
    assert_has(&found(&in_turn), "OLLAMA_NUM_PARALLEL");
    let two_slots = streams(8, 10.0, |nth| (0.0, 10.0 + (nth / 2.0).floor() * 1000.0));
    assert!(!found(&two_slots).contains("one_at_a_time"));
}

#[test]
fn half_the_speed_on_the_same_weights_is_a_fault_whatever_the_models_names() {
    let [a, b] = [(15.0, "one"), (30.0, "two")].map(|(tpot_ms, model)| {
        let mut file = alone(tpot_ms);
        (file["targets"][0]["weights_id"], file["targets"][0]["model"]) =
            ("ab".into(), model.into());
        file
    });
    assert_has(&compared(&a, &b), "b.json: desk is much slower than a.json: desk");
    let mut once = b.clone();
    once["runs"].as_array_mut().unwrap().truncate(1);
    assert!(!compared(&a, &once).contains("slower_than_twin"));
}

#[test]
fn a_shared_prefix_that_never_hits_is_a_cache_that_is_off() {
    for (shared_prefix, is_found) in [(0.9, true), (0.0, false)] {
        let mut file = alone(10.0);
        file["targets"][0]["engine"] = "llamacpp".into();
        file["spec"]["workload"]["generated"]["shared_prefix"] = shared_prefix.into();
        assert_eq!(found(&file).contains("--no-cache-prompt"), is_found);
    }
}

#[test]
fn a_spill_that_the_engine_states_is_recorded() {
    let (mock, sandbox) = (Mock::new("a", Face::Ollama), Sandbox::new());
    let mut running: Value = serde_json::from_str(&capture("ollama/ps.json")).unwrap();
    (running["models"][0]["size"], running["models"][0]["size_vram"]) = (100.into(), 60.into());
    let model = running["models"][0]["name"].as_str().unwrap().to_owned();
    mock.page("/api/ps", 200, running);
    let flags = format!("--model {model} {QUICK} --concurrency 1 --requests 1 --out r.json");
    sandbox.run(&format!("bench --url {} {flags}", mock.url()), 0);
    assert_has(&findings(&sandbox, "r.json"), "spilled_to_ram");
}

#[test]
fn the_engines_own_metrics_give_the_preemptions_and_the_peak_of_each_run() {
    let (mocks, sandbox) = ([Mock::new("a", Face::Vllm)], Sandbox::new());
    let (mock, gate) = (&mocks[0], Gate::on(&mocks));
    let show = |running: u32, usage: f64, preemptions: u32| {
        let page = format!(
            "vllm:num_requests_running {running}\nvllm:num_requests_waiting 0\n\
             vllm:kv_cache_usage_perc {usage}\nvllm:num_preemptions_total {preemptions}\n"
        );
        mock.page("/metrics", 200, page);
    };
    show(0, 0.0, 100);
    let flags = "--concurrency 1 --requests 1 --repeats 1 --warm-up 0 --out r.json";
    let mut bench = sandbox.spawn(&format!("bench --url {} {flags}", mock.url()));
    let call = gate.next();
    show(1, 0.97, 120);
    let hits = mock.hits("/metrics");
    wait_until("it has read them and asks again", || mock.hits("/metrics") >= hits + 2);
    show(0, 0.0, 143);
    call.ok();
    assert_eq!(bench.exit_code(), Some(0));
    let summary = sandbox.json("bench compare r.json");
    let figures = &summary["targets"][0]["points"][0]["figures"];
    assert_eq!(json!([figures["preemptions"], figures["kv_usage_peak"]]), json!([43, 0.97]));
    assert_has(&summary["findings"].to_string(), "--gpu-memory-utilization");
}
