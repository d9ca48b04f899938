//! Any server that speaks the OpenAI API.

use std::time::Duration;

use serde_json::Value;
use tailwise_core::EngineKind;

use crate::fetch::{answer, name, positive};
use crate::{Facts, Fetch, ModelFacts, OutputLimit, ProbeError, Quirks, Weights};

pub(crate) const QUIRKS: Quirks = Quirks {
    // `/health` is missing on some servers, and runs a generation on others.
    health_path: Some("/v1/models"),
    probe_period: Duration::from_secs(1),
    output_limit: OutputLimit::Room,
    buffers_tool_calls: false,
    works_unseen: false,
    takes_prefill: &[],
    repeats_prefill: false,
    truncates: false,
    default_context: None,
    default_slots: None,
    text_prompts_only: false,
    dies_of_empty_prompt: false,
    ignores_max_completion_tokens: false,
    takes_one_limit: false,
    lacks: &[],
    is_chat_only: false,
    forgets_responses: false,
    has_slots: false,
    load_period: Duration::from_secs(2),
    blame: |_, _| None,
    takes_cache_salt: &[],
    closes_after_stream: false,
    lists_every_model: false,
    swaps_models: false,
};

/// The entries of `/v1/models`.
#[derive(Default)]
pub(crate) struct Listing(Vec<Value>);

pub(crate) async fn listing(server: &impl Fetch) -> Result<Listing, ProbeError> {
    let page = answer(server, "/v1/models").await?;
    match (page.status, page.json()) {
        (200, Value::Object(mut list)) => match list.remove("data") {
            Some(Value::Array(entries)) => Ok(Listing(entries)),
            _ => Ok(Listing(Vec::new())),
        },
        (200, Value::Array(entries)) => Ok(Listing(entries)),
        (200, _) => Err(ProbeError::Unexpected("/v1/models".into())),
        (404 | 405 | 501, _) => Ok(Listing(Vec::new())),
        (status, _) => Err(ProbeError::Status("/v1/models".into(), status)),
    }
}

impl Listing {
    pub fn owner(&self) -> &str {
        self.0.first().and_then(|entry| entry["owned_by"].as_str()).unwrap_or_default()
    }

    pub fn entries(&self) -> &[Value] {
        &self.0
    }

    pub fn entry(&self, id: &str) -> &Value {
        self.0.iter().find(|entry| entry["id"] == id).unwrap_or(&Value::Null)
    }

    pub fn models(&self) -> Vec<ModelFacts> {
        let context = |entry: &Value| {
            let keys = ["/max_model_len", "/meta/n_ctx", "/context_length", "/context_window"];
            keys.iter().find_map(|key| positive(entry.pointer(key)?))
        };
        let model = |entry: &Value| {
            // An adapter has its parent's context and tokenizer.
            let parent = entry["parent"].as_str();
            let base = parent.and_then(|parent| self.0.iter().find(|other| other["id"] == parent));
            let base = base.unwrap_or(entry);
            let size = |key: &str| entry["meta"][key].as_u64().filter(|size| *size > 0);
            Some(ModelFacts {
                id: name(&entry["id"])?,
                origin: name(&base["root"]),
                context: context(entry).or(context(base)),
                unloaded: entry["status"]["value"]
                    .as_str()
                    .is_some_and(|status| status != "loaded"),
                weights: Weights {
                    bytes: size("size"),
                    parameters: size("n_params"),
                    ..Weights::default()
                },
                ..ModelFacts::default()
            })
        };
        self.0.iter().filter_map(model).collect()
    }
}

/// All that is known of a server that tells no more than its listing.
pub(crate) fn facts(listing: &Listing, engine: EngineKind) -> Facts {
    let providers = ["openai", "azure-openai", "anthropic", "google", "mistralai", "deepseek"];
    let looks_hosted = providers.contains(&listing.owner());
    Facts { models: listing.models(), looks_hosted, ..Facts::unknown(engine) }
}
