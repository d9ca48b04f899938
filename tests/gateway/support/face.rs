//! What a mock says to probes: the pages captured from each real engine.

use serde_json::json;

/// A mock gives no count here, unless a test sets this page.
pub(super) const TOKENIZE: &str = "/tokenize";

#[derive(Clone, Copy, Debug)]
pub enum Face {
    Generic,
    Vllm,
    LlamaCpp,
    Ollama,
}

pub fn capture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/captures/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

impl Face {
    pub(super) fn pages(self) -> Vec<(&'static str, String)> {
        match self {
            Self::Generic => {
                vec![("/v1/models", json!({"data": [{"id": super::MODEL}]}).to_string())]
            }
            Self::Vllm => vec![
                ("/v1/models", capture("vllm/models.json")),
                ("/version", capture("vllm/version.json")),
                ("/metrics", capture("vllm/metrics.txt")),
                ("/health", String::new()),
                (TOKENIZE, String::new()),
            ],
            Self::LlamaCpp => vec![
                ("/v1/models", capture("llamacpp/models.json")),
                ("/props", capture("llamacpp/props.json")),
                ("/metrics", capture("llamacpp/metrics.txt")),
                ("/health", r#"{"status":"ok"}"#.into()),
                (TOKENIZE, String::new()),
            ],
            Self::Ollama => vec![
                ("/v1/models", capture("ollama/models.json")),
                ("/api/version", capture("ollama/version.json")),
                ("/api/ps", capture("ollama/ps.json")),
            ],
        }
    }
}
