#![allow(clippy::unwrap_used)]

use std::collections::HashMap;

use bytes::Bytes;
use tailwise_core::EngineKind;
use tailwise_engines::{
    Cache, Fetch, Load, Page, ProbeError, check_health, probe, probe_again, read_load,
};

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
            ("/api/tags", "tags.json"),
            ("/api/show", "show.json"),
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
    let facts = probe(&Recorded::of("ollama").failing("/api/show", 404), None).await.unwrap();
    assert_eq!((facts.engine, facts.version.as_deref()), (EngineKind::Ollama, Some("0.24.0")));
    let (loaded, other) = (facts.model("SmolLM2").unwrap(), facts.model("smollm2-st").unwrap());
    assert_eq!((loaded.context, loaded.unloaded, loaded.on_gpu), (Some(2048), false, Some(0.0)));
    assert_eq!((other.context, other.unloaded), (None, true));
    assert_eq!(other.quantization.as_deref(), Some("F16"));
}

#[tokio::test]
async fn two_modelfiles_on_one_file_are_both_described_and_asked_about_once() {
    let server = Recorded::of("ollama").edit("/api/show", "x.gguf", "blobs/sha256-d5d6");
    let facts = probe(&server, None).await.unwrap();
    let second = facts.model("smollm2-st").unwrap();
    assert_eq!((second.context, second.unloaded), (Some(2048), false));
    assert!(second.revision.as_ref().unwrap().starts_with("a8b389f0"));
    assert_eq!(second.weights.digest.as_deref(), Some("d5d6"));
    assert_eq!(second.sampling.as_ref().unwrap().0["stop"], r#""<|im_end|>" "<|im_start|>""#);

    let server = server.edit("/api/show", "assistant", "model");
    assert_eq!(probe_again(&server, None, Some(&facts)).await.unwrap(), facts);
    let server = server.edit("/api/tags", "a8b389f0", "00000000");
    let later = probe_again(&server, None, Some(&facts)).await.unwrap();
    assert_ne!(later.model("smollm2-st").unwrap().template, second.template);
}

#[tokio::test]
async fn ollamas_temperature_is_that_of_its_openai_routes_and_not_the_modelfiles() {
    let server = Recorded::of("ollama").edit(
        "/api/show",
        r#""parameters":""#,
        r#""parameters":"temperature 0.2\ntop_k 20\n"#,
    );
    let facts = probe(&server, None).await.unwrap();
    let stated = &facts.model("smollm2").unwrap().sampling.as_ref().unwrap().0;
    assert_eq!(["temperature", "top_p", "top_k"].map(|key| &stated[key]), ["1", "1", "20"]);
}

#[tokio::test]
async fn an_ollama_cloud_model_is_remote_under_any_name() {
    let listed = r#""model":"smollm2:latest","#;
    let remote = format!(r#"{listed}"remote_host":"https://ollama.com:443","#);
    let facts =
        probe(&Recorded::of("ollama").edit("/api/tags", listed, &remote), None).await.unwrap();
    assert_eq!(
        ["smollm2", "smollm2-st"].map(|id| facts.model(id).unwrap().is_remote),
        [true, false]
    );
}

#[tokio::test]
async fn one_gguf_file_has_like_weights_on_llamacpp_and_ollama() {
    let mut ids = Vec::new();
    for engine in ["llamacpp", "ollama"] {
        ids.push(probe(&Recorded::of(engine), None).await.unwrap().state_of("smollm2").weights);
    }
    assert!(ids[0].is_some() && ids[0] == ids[1]);
}

#[tokio::test]
async fn a_files_name_gives_its_quantization_unless_its_size_rules_that_out() {
    for (file, size, expected) in [
        ("m-q8_0.gguf", "143025408", Some("Q8_0")),
        ("m-q8_0.gguf", "89941248", Some("5.3-bit")),
        ("m-Q4_0.gguf", "89941248", Some("Q4_0")),
        ("m-Q4_0.gguf", "143025408", Some("Q8_0")),
        ("m-BF16-00001-of-00002.gguf", "269100288", Some("BF16")),
        ("m.gguf", "89941248", None),
    ] {
        let server = Recorded::of("llamacpp").edit("/props", "x.gguf", file);
        let facts = probe(&server.edit("/v1/models", "143025408", size), None).await.unwrap();
        assert_eq!(facts.models[0].quantization.as_deref(), expected, "{file}");
    }
}

#[tokio::test]
async fn vllm_in_development_mode_tells_its_slots_and_weights() {
    let body = r#"{"vllm_config": {
        "model_config": {"dtype": "torch.bfloat16", "quantization": "awq", "revision": "v2"},
        "scheduler_config": {"max_num_seqs": 16}
    }}"#;
    let mut server = Recorded::of("vllm");
    server.0.insert("/server_info?config_format=json", Page { status: 200, body: body.into() });
    let facts = probe(&server, None).await.unwrap();
    let model = &facts.models[0];
    assert_eq!((facts.slots, facts.kv_cache_type.as_deref()), (Some(16), Some("auto")));
    assert_eq!(
        [&model.weights.dtype, &model.quantization, &model.revision].map(Option::as_deref),
        ["bfloat16", "awq", "v2"].map(Some)
    );
    assert_eq!(probe_again(&Recorded::of("vllm"), None, Some(&facts)).await.unwrap(), facts);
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
