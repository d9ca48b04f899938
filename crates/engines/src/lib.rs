//! How to recognise each engine, and its facts, signals and quirks. One file an engine.
//!
//! The engines' files do their I/O through a [`Fetch`], which [`client`] implements over HTTP.

pub mod client;
mod errors;
mod facts;
mod fetch;
mod generic;
mod hosted;
mod llamacpp;
mod llamaswap;
mod lmdeploy;
mod lmstudio;
mod localai;
mod ollama;
mod prometheus;
mod ranks;
mod sampling;
mod sglang;
pub mod sleep;
mod tensorrt;
mod tgi;
mod tokenize;
mod trial;
mod vllm;
mod weights;

use tailwise_core::EngineKind;

pub use errors::{Blame, Overflow, blame};
pub use facts::{Cache, Facts, Load, ModelFacts, OutputLimit, Quirks};
pub use fetch::{Fetch, Page, ProbeError};
pub use llamacpp::is_shared_pool_overflow;
pub use ollama::{SAFE_UNKNOWN_CONTEXT, load_model, would_truncate};
pub use ranks::read_rank_loads;
pub use tailwise_diagnosis::Sampling;
pub use tokenize::count_tokens;
pub use trial::{Trial, Turn};
pub use weights::Weights;

/// Finds out what a backend is and what it serves. `configured` skips the recognition.
pub async fn probe(
    server: &impl Fetch,
    configured: Option<EngineKind>,
) -> Result<Facts, ProbeError> {
    read_facts(server, configured, None, ollama::MAX_DESCRIBED_AT_ONCE).await
}

/// A [`probe`] for a caller that wakes nothing, and whose requests a sleeping server would hang.
pub async fn probe_awake(
    server: &impl Fetch,
    configured: Option<EngineKind>,
) -> Result<Facts, ProbeError> {
    let facts = probe(server, configured).await?;
    if facts.is_asleep() { Err(ProbeError::Asleep) } else { Ok(facts) }
}

/// A [`probe`] that is cheap enough to repeat. What is slow to ask is taken from `older`, the last
/// facts of the same process, or is left for a later call.
pub async fn probe_again(
    server: &impl Fetch,
    configured: Option<EngineKind>,
    older: Option<&Facts>,
) -> Result<Facts, ProbeError> {
    let mut facts = read_facts(server, configured, older, ollama::MAX_DESCRIBED_IN_TURN).await?;
    if let Some(older) = older {
        facts.fill_from(older);
    }
    Ok(facts)
}

async fn read_facts(
    server: &impl Fetch,
    configured: Option<EngineKind>,
    older: Option<&Facts>,
    max_described: usize,
) -> Result<Facts, ProbeError> {
    let listing = match configured {
        Some(EngineKind::Hosted) => hosted::listing(server).await?,
        _ => generic::listing(server).await?,
    };
    let engine = match configured {
        Some(engine) => engine,
        None if vllm::recognise(&listing) => EngineKind::Vllm,
        None if llamacpp::recognise(&listing) => EngineKind::LlamaCpp,
        None if sglang::recognise(&listing) => EngineKind::Sglang,
        None if lmdeploy::recognise(&listing) => EngineKind::LmDeploy,
        None if tensorrt::recognise(&listing) => EngineKind::TensorRtLlm,
        None if llamaswap::recognise(&listing) => EngineKind::LlamaSwap,
        None if lmstudio::recognise(&listing) => EngineKind::LmStudio,
        None if hosted::recognise(&listing) => EngineKind::Hosted,
        None if localai::recognise(&listing, server).await => EngineKind::LocalAi,
        None if ollama::recognise(&listing, server).await? => EngineKind::Ollama,
        None if tgi::recognise(server).await => EngineKind::Tgi,
        None => EngineKind::Generic,
    };
    let older = older.filter(|older| older.engine == engine);
    match engine {
        EngineKind::Vllm => vllm::facts(&listing, server, older).await,
        EngineKind::Sglang => Ok(sglang::facts(&listing, server, older).await),
        EngineKind::Tgi => tgi::facts(&listing, server).await,
        EngineKind::TensorRtLlm => Ok(tensorrt::facts(&listing, server).await),
        EngineKind::LlamaCpp => llamacpp::facts(&listing, server).await,
        EngineKind::Ollama => ollama::facts(&listing, server, older, max_described).await,
        EngineKind::LmStudio => Ok(lmstudio::facts(&listing, server).await),
        EngineKind::Hosted => Ok(hosted::facts(&listing)),
        EngineKind::LlamaSwap => llamaswap::facts(&listing, server).await,
        EngineKind::LmDeploy | EngineKind::LocalAi | EngineKind::Generic => {
            Ok(generic::facts(&listing, engine))
        }
    }
}

/// The cheapest proof that the engine is ready. It neither wakes nor loads a model.
pub async fn check_health(server: &impl Fetch, engine: EngineKind) -> Result<(), ProbeError> {
    let Some(path) = quirks(engine).health_path else { return Ok(()) };
    let page = fetch::answer(server, path).await?;
    match engine {
        EngineKind::LmDeploy if lmdeploy::is_asleep(&page) => Err(ProbeError::Asleep),
        _ => Ok(()),
    }
}

/// The engine's own view of its load, if it has one and asking would not wake it.
pub async fn read_load(
    server: &impl Fetch,
    engine: EngineKind,
) -> Result<Option<Load>, ProbeError> {
    match engine {
        EngineKind::Vllm => vllm::load(server).await.map(Some),
        EngineKind::LlamaCpp => llamacpp::load(server).await,
        EngineKind::Sglang => sglang::load(server).await.map(Some),
        EngineKind::LmDeploy => lmdeploy::load(server).await.map(Some),
        EngineKind::Tgi => tgi::load(server).await.map(Some),
        EngineKind::TensorRtLlm => tensorrt::load(server).await.map(Some),
        _ => Ok(None),
    }
}

pub fn quirks(engine: EngineKind) -> &'static Quirks {
    match engine {
        EngineKind::Vllm => &vllm::QUIRKS,
        EngineKind::LlamaCpp => &llamacpp::QUIRKS,
        EngineKind::Ollama => &ollama::QUIRKS,
        EngineKind::Sglang => &sglang::QUIRKS,
        EngineKind::LmDeploy => &lmdeploy::QUIRKS,
        EngineKind::Tgi => &tgi::QUIRKS,
        EngineKind::TensorRtLlm => &tensorrt::QUIRKS,
        EngineKind::LlamaSwap => &llamaswap::QUIRKS,
        EngineKind::LocalAi => &localai::QUIRKS,
        EngineKind::LmStudio => &lmstudio::QUIRKS,
        EngineKind::Hosted => &hosted::QUIRKS,
        EngineKind::Generic => &generic::QUIRKS,
    }
}
