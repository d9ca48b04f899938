//! Pages written from each engine's source, where no capture exists.
#![allow(clippy::unwrap_used)]

use bytes::Bytes;
use tailwise_core::EngineKind;
use tailwise_engines::{Fetch, Page, ProbeError, check_health, probe, read_load};

struct Pages<'a>(&'a [(&'static str, &'a str)]);

impl Fetch for Pages<'_> {
    async fn fetch(&self, path: &str, _: Option<Bytes>) -> Result<Page, ProbeError> {
        let body = self.0.iter().find(|(own, _)| *own == path).map(|(_, body)| body.to_string());
        Ok(Page {
            status: if body.is_some() { 200 } else { 404 },
            body: body.unwrap_or_default().into(),
        })
    }
}

async fn load(engine: EngineKind, path: &'static str, page: &str) -> (u32, u32) {
    let load = read_load(&Pages(&[(path, page)]), engine).await.unwrap().unwrap();
    (load.running, load.waiting)
}

#[tokio::test]
async fn sglangs_load_is_read_under_every_name() {
    let ranks = r#"{"loads":[{"num_running_reqs":2,"num_waiting_reqs":1},{"num_running_reqs":3,"num_waiting_reqs":0}]}"#;
    let metrics = "sglang:num_running_reqs{priority=\"\"} 5\nsglang:num_running_reqs{priority=\"1\"} 2\n\
                   sglang:num_queue_reqs{pp_rank=\"0\"} 1\nsglang:num_queue_reqs{pp_rank=\"1\"} 1\n";
    for (path, page) in [
        ("/v1/loads?include=core", ranks),
        ("/get_load", r#"[{"num_reqs":6,"num_waiting_reqs":1}]"#),
        ("/metrics", metrics),
        ("/metrics", &metrics.replace("sglang:", "sglang_")),
    ] {
        assert_eq!(load(EngineKind::Sglang, path, page).await, (5, 1), "{page}");
    }
}

#[tokio::test]
async fn sglang_is_not_taken_for_ollama_and_its_adapters_are_named_after_their_base() {
    let models = r#"{"data":[{"id":"base","owned_by":"sglang","max_model_len":4096},{"id":"sql","parent":"base"}]}"#;
    let facts =
        probe(&Pages(&[("/v1/models", models), ("/api/version", r#"{"version":"1"}"#)]), None)
            .await
            .unwrap();
    let adapter = facts.model("sql").unwrap();
    assert_eq!(
        (facts.engine, adapter.selector.as_deref().unwrap(), adapter.context),
        (EngineKind::Sglang, "base:sql", Some(4096))
    );
}

#[tokio::test]
async fn lmdeploy_has_two_queues() {
    let page = "lmdeploy:num_requests_running 4\nlmdeploy:num_requests_waiting 2\nlmdeploy:num_api_requests_waiting 3\n";
    assert_eq!(load(EngineKind::LmDeploy, "/metrics", page).await, (4, 5));
}

#[tokio::test]
async fn an_engine_that_sleeps_behind_a_good_health_check_is_not_ready() {
    let lmdeploy = Pages(&[("/health", r#"{"status":"sleeping"}"#)]);
    assert_eq!(check_health(&lmdeploy, EngineKind::LmDeploy).await, Err(ProbeError::Asleep));
    for (awake, is_ready) in [(0, false), (1, true)] {
        let page = format!(
            "vllm:engine_sleep_state{{sleep_state=\"awake\"}} {awake}\n\
             vllm:engine_sleep_state{{sleep_state=\"discard_all\"}} {}\n",
            1 - awake
        );
        assert_eq!(
            probe(&Pages(&[("/metrics", &page)]), Some(EngineKind::Vllm)).await.is_ok(),
            is_ready
        );
    }
}

#[tokio::test]
async fn llamacpp_in_router_mode_tells_what_is_loaded_and_is_not_scraped() {
    let models = r#"{"data":[{"id":"a","owned_by":"llamacpp","status":{"value":"loaded"}},{"id":"b","status":{"value":"unloaded"}}]}"#;
    let server = Pages(&[("/v1/models", models), ("/props", r#"{"role":"router"}"#)]);
    let facts = probe(&server, None).await.unwrap();
    assert_eq!(facts.models.iter().map(|model| model.unloaded).collect::<Vec<_>>(), [false, true]);
    assert_eq!(read_load(&server, facts.engine).await, Ok(None));
}
