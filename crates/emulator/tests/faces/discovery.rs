use http::Method;
use serde_json::json;

use crate::client::*;

#[tokio::test]
async fn vllm_gives_its_context_and_cache_size() {
    let engine = fast(VLLM).await;
    let model = &get(&engine, "/v1/models").await.json()["data"][0];
    assert_eq!((&model["owned_by"], &model["max_model_len"]), (&json!("vllm"), &json!(128)));
    assert_eq!(get(&engine, "/version").await.json()["version"], "0.35.0");
    let health = get(&engine, "/health").await;
    assert_eq!((health.status, health.text.as_str()), (200, ""));
    assert!(get(&engine, "/metrics").await.text.contains(r#"kv_cache_size_tokens="250000""#));
    assert_eq!(get(&engine, "/props").await.json(), json!({"detail": "Not Found"}));
}

#[tokio::test]
async fn llamacpp_gives_its_context_and_slots() {
    let engine = fast(LLAMACPP).await;
    let model = &get(&engine, "/v1/models").await.json()["data"][0];
    assert_eq!(model["owned_by"], "llamacpp");
    assert_eq!(model["meta"]["n_ctx"], 128);
    let props = get(&engine, "/props").await.json();
    assert_eq!(props["total_slots"], 1);
    assert_eq!(props["default_generation_settings"]["n_ctx"], 128);
    assert_eq!(get(&engine, "/health").await.json(), json!({"status": "ok"}));
    assert_eq!(get(&engine, "/version").await.json()["error"]["type"], "not_found_error");
}

#[tokio::test]
async fn ollama_tags_its_model_and_has_no_health_or_metrics() {
    let engine = fast(OLLAMA).await;
    assert_eq!(get(&engine, "/").await.text, "Ollama is running");
    assert_eq!(get(&engine, "/api/version").await.json()["version"], "0.24.0");
    assert_eq!(get(&engine, "/v1/models").await.json()["data"][0]["id"], "m:latest");
    assert_eq!(get(&engine, "/v1/models/m").await.json()["owned_by"], "library");
    assert_eq!(get(&engine, "/api/tags").await.json()["models"][0]["name"], "m:latest");
    assert_eq!(get(&engine, "/api/ps").await.json()["models"][0]["context_length"], 128);
    let shown = post(&engine, "/api/show", json!({"model": "m"})).await.json();
    assert_eq!(shown["model_info"]["qwen2.context_length"], 128);
    for path in ["/health", "/metrics"] {
        assert_eq!(get(&engine, path).await.text, "404 page not found");
    }
}

#[tokio::test]
async fn metrics_count_running_and_waiting_requests() {
    let vllm = [
        r#"vllm:num_requests_running{engine="0",model_name="m"} 1.0"#,
        r#"vllm:num_requests_waiting{engine="0",model_name="m"} 1.0"#,
        r#"vllm:kv_cache_usage_perc{engine="0",model_name="m"} 6.4e-5"#,
    ];
    let llamacpp = ["llamacpp:requests_processing 1", "llamacpp:requests_deferred 1"];
    for (profile, lines) in [(VLLM, &vllm[..]), (LLAMACPP, &llamacpp[..])] {
        let engine = frozen(profile).await;
        let mut open = Vec::new();
        for waiting in 0..2 {
            let mut connection = Connection::open(&engine).await;
            let reply =
                connection.send(Method::POST, CHAT, chat("hi", json!({})).to_string()).await;
            open.push((connection, reply));
            wait_until(&engine, |load| (load.running, load.waiting) == (1, waiting)).await;
        }
        let metrics = get(&engine, "/metrics").await.text;
        assert!(lines.iter().all(|line| metrics.lines().any(|seen| seen == *line)), "{metrics}");
    }
}
