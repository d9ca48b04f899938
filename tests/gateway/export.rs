use crate::support::*;

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn records_come_out_as_jsonl_and_csv_with_names_as_text() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let gateway = Gateway::over(&mocks, "tenants.'=1+1,\"x'.keys = ['k']\ntenants.u.keys = ['u']");
    gateway.call(&stream("a secret").key("k").header("x-request-id", "one"));
    gateway.call(&chat("a secret").key("u"));
    gateway.records(2);
    let jsonl = gateway.sandbox.run("export --format jsonl", 0);
    let first = &lines(&jsonl)[0];
    assert_eq!(
        json!([first["id"], first["tenant"], first["tpot_ms"]]),
        json!(["one", "=1+1,\"x", null])
    );
    let csv = gateway.sandbox.run("export --format csv", 0);
    let mut reader = csv::Reader::from_reader(csv.as_bytes());
    assert!(reader.headers().unwrap().iter().eq(first.as_object().unwrap().keys()));
    assert_eq!(&reader.records().next().unwrap().unwrap()[3], "'=1+1,\"x");
    assert!(!(jsonl + &csv).contains("secret"));

    for (flags, count) in [
        ("--tenant u", 1),
        ("--engine ollama", 0),
        ("--since 2020-01-31 --until 2999-01-01T00:00+01:00", 2),
        ("--until 1h", 0),
    ] {
        assert_eq!(
            lines(&gateway.sandbox.run(&format!("export --format jsonl {flags}"), 0)).len(),
            count
        );
        assert_eq!(gateway.report(flags)["total"]["requests"], count);
    }
}

#[test]
fn an_exported_trace_replays_with_the_same_lengths_and_cache_hits() {
    let fleet = Emulated::start(&[("vllm-4090", 100.0)]);
    let gateway = fleet.gateway("");
    for (topic, more) in [(1, 0), (2, 0), (1, 1500)] {
        gateway.call(&stream(&words(topic, 4000 + more)).with("max_tokens", 7)).served_by();
        pause(100);
    }
    gateway.call(&chat("Hi").with("model", "none"));
    let recorded = gateway.records(4);
    let trace = gateway.sandbox.run("export --format trace", 0);
    let calls = lines(&trace);
    let ids = |at: usize| calls[at]["hash_ids"].as_array().unwrap();
    assert_eq!((calls.len(), ids(0).len(), ids(2).len()), (3, 8, 11));
    assert!(ids(0)[..7] == ids(2)[..7] && ids(0)[0] != ids(1)[0]);
    assert!(calls[0]["timestamp"] == 0 && calls[2]["timestamp"].as_u64() >= Some(200));

    gateway.sandbox.write("trace.jsonl", &format!("\u{feff}{}\r\n", trace.replace('\n', "\r\n")));
    let flags = "--trace trace.jsonl --concurrency 1 --completions --repeats 1 --warm-up 0";
    gateway.sandbox.run(&format!("bench --url http://{} {flags}", gateway.api), 0);
    for (replayed, original) in gateway.records(7)[4..].iter().zip(&recorded) {
        let lengths = |it: &Value| json!([it["prompt_tokens"], it["output_tokens"]]);
        let hits = |it: &Value| it["cached_tokens"].as_u64().unwrap();
        assert_eq!(lengths(replayed), lengths(original));
        assert!(hits(replayed).abs_diff(hits(original)) <= 512);
    }
}

#[test]
fn an_engines_preemptions_and_kv_use_reach_the_report() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let gateway = Gateway::over(&mocks, "");
    let metrics = |preemptions: u32, usage: f64| {
        let page = format!(
            "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n\
             vllm:kv_cache_usage_perc {usage}\nvllm:num_preemptions_total {preemptions}\n"
        );
        mocks[0].page("/metrics", 200, page);
        wait_until("it is scraped", || gateway.metric("backend_kv_usage_ratio") == usage);
    };
    metrics(40, 0.5);
    metrics(43, 0.75);
    (0..2).for_each(|_| drop(gateway.call(&chat("Hi"))));
    gateway.records(2);
    let report = gateway.report("--by backend");
    assert_eq!(
        json!([report["groups"][0]["preemptions"], report["groups"][0]["kv_usage_peak"]]),
        json!([3, 0.75])
    );
    assert_has(&gateway.sandbox.run("report --format html", 0), "a runs out of KV memory.");
}

#[test]
fn a_folder_and_its_backup_are_refused_and_not_counted_twice() {
    let sandbox = Sandbox::written_by("version_3/data");
    std::fs::create_dir(sandbox.path("backup")).unwrap();
    std::fs::copy(sandbox.path(JOURNAL), sandbox.path("backup/journal.db")).unwrap();
    sandbox.sql("DELETE FROM requests WHERE seq = 6");
    for command in ["report", "export --format csv"] {
        let said = sandbox.run(&format!("{command} --data-dir tailwise-data backup"), 1);
        assert_has(&said, "hold the same requests");
    }
}
