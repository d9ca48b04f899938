#![allow(clippy::unwrap_used)]

use std::collections::HashMap;

use bytes::Bytes;
use tailwise_core::EngineKind;
use tailwise_engines::{Cache, Fetch, Load, Page, ProbeError, check_health, probe, read_load};

/// Serves an engine's captured pages, and 404 elsewhere.
struct Recorded(HashMap<&'static str, Page>);

impl Recorded {
    fn of(engine: &str) -> Self {
        let folder = format!("{}/../../tests/captures/{engine}", env!("CARGO_MANIFEST_DIR"));
        let version = if engine == "ollama" { "/api/version" } else { "/version" };
        let files = [
            ("/v1/models", "models.json"),
            ("/props", "props.json"),
            ("/api/ps", "ps.json"),
            ("/metrics", "metrics.txt"),
            (version, "version.json"),
        ];
        let page = |(path, file)| {
            Some((
                path,
                Page { status: 200, body: std::fs::read(format!("{folder}/{file}")).ok()?.into() },
            ))
        };
        Self(files.into_iter().filter_map(page).collect())
    }

    fn edit(mut self, path: &str, from: &str, to: &str) -> Self {
        let page = self.0.get_mut(path).unwrap();
        let text = str::from_utf8(&page.body).unwrap();
        assert!(text.contains(from));
        page.body = text.replace(from, to).into();
        self
    }

    fn failing(mut self, path: &'static str, status: u16) -> Self {
        self.0.insert(path, Page { status, body: Bytes::new() });
        self
    }
}

impl Fetch for Recorded {
    async fn fetch(&self, path: &str, _: Option<Bytes>) -> Result<Page, ProbeError> {
        Ok(self.0.get(path).cloned().unwrap_or(Page { status: 404, body: Bytes::new() }))
    }
}

#[tokio::test]
async fn vllm_under_either_frontend() {
    for server in [Recorded::of("vllm"), Recorded::of("vllm-rust")] {
        let facts = probe(&server, None).await.unwrap();
        assert_eq!((facts.engine, facts.version.as_deref()), (EngineKind::Vllm, Some("0.35.0")));
        assert_eq!((facts.kv_tokens, facts.slots, facts.cache), (Some(8640), None, Cache::Recent));
        assert_eq!(facts.model("smollm2").unwrap().context, Some(2048));
        assert_eq!(facts.model("SmolLM2"), None);
        let load = read_load(&server, facts.engine).await.unwrap().unwrap();
        assert_eq!((load.running, load.waiting), (2, 2));
        assert!((load.kv_usage.unwrap() - 0.0149).abs() < 1e-4);
    }
}

#[tokio::test]
async fn the_kv_memory_of_data_parallel_ranks_adds_up() {
    let info = "\nvllm:cache_config_info{";
    let two_ranks = format!("{info}engine=\"1\",kv_cache_size_tokens=\"8640\"}} 1.0{info}");
    let server = Recorded::of("vllm").edit("/metrics", info, &two_ranks);
    assert_eq!(probe(&server, None).await.unwrap().kv_tokens, Some(2 * 8640));
}

#[tokio::test]
async fn an_old_vllm_with_its_cache_off() {
    let server = Recorded::of("vllm")
        .edit("/metrics", "kv_cache_size_tokens=\"8640\"", "kv_cache_size_tokens=\"None\"")
        .edit("/metrics", "num_gpu_blocks=\"135\"", "num_gpu_blocks=\"100\"")
        .edit("/metrics", "enable_prefix_caching=\"True\"", "enable_prefix_caching=\"False\"");
    let facts = probe(&server, None).await.unwrap();
    assert_eq!((facts.kv_tokens, facts.cache), (Some(6400), Cache::Off));
}

#[tokio::test]
async fn llamacpp_with_split_or_shared_slots() {
    let server = Recorded::of("llamacpp");
    let facts = probe(&server, None).await.unwrap();
    assert_eq!(
        (facts.engine, facts.version.as_deref()),
        (EngineKind::LlamaCpp, Some("b1-3c585b3"))
    );
    assert_eq!(
        (facts.slots, facts.kv_tokens, facts.kv_overflow_is_fatal),
        (Some(2), Some(4096), false)
    );
    assert_eq!(facts.model("any name").unwrap().context, Some(2048));
    let load = read_load(&server, facts.engine).await;
    assert_eq!(
        load,
        Ok(Some(Load {
            running: 2,
            waiting: 2,
            kv_usage: None,
            preemptions: None,
            finished: None
        }))
    );

    let server = server.edit("/props", "\"total_slots\":2", "\"total_slots\":4");
    let facts = probe(&server, None).await.unwrap();
    assert_eq!((facts.kv_tokens, facts.kv_overflow_is_fatal), (Some(2048), true));
}

#[tokio::test]
async fn a_sleeping_llamacpp_is_not_scraped() {
    let server =
        Recorded::of("llamacpp").edit("/props", "\"is_sleeping\":false", "\"is_sleeping\":true");
    assert_eq!(read_load(&server, EngineKind::LlamaCpp).await, Ok(None));
}

#[tokio::test]
async fn ollama_tells_the_context_of_loaded_models_only() {
    let facts = probe(&Recorded::of("ollama"), None).await.unwrap();
    assert_eq!((facts.engine, facts.version.as_deref()), (EngineKind::Ollama, Some("0.24.0")));
    let (loaded, other) = (facts.model("SmolLM2").unwrap(), facts.model("smollm2-st").unwrap());
    assert_eq!((loaded.context, loaded.unloaded, loaded.on_gpu), (Some(2048), false, Some(0.0)));
    assert_eq!((other.context, other.unloaded), (None, true));
}

#[tokio::test]
async fn any_other_server_is_generic() {
    let server = Recorded::of("ollama").failing("/api/version", 404);
    let facts = probe(&server, None).await.unwrap();
    assert_eq!((facts.engine, facts.models.len()), (EngineKind::Generic, 2));
    let unlisted = probe(&Recorded(HashMap::new()), None).await.unwrap();
    assert_eq!((unlisted.engine, unlisted.models.len()), (EngineKind::Generic, 0));
}

#[tokio::test]
async fn failures_name_their_cause() {
    let loading = Recorded::of("llamacpp").failing("/health", 503);
    assert_eq!(
        check_health(&loading, EngineKind::LlamaCpp).await,
        Err(ProbeError::Status("/health".into(), 503))
    );
    let locked = Recorded::of("llamacpp").failing("/props", 401);
    assert_eq!(probe(&locked, None).await, Err(ProbeError::Unauthorized("/props".into())));
    let renamed = Recorded::of("vllm").edit("/metrics", "num_requests_running", "running");
    assert_eq!(
        read_load(&renamed, EngineKind::Vllm).await,
        Err(ProbeError::Unexpected("/metrics".into()))
    );
}
