//! An endpoint under test, and what it says of itself.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{anyhow, bail};
use tailwise_config::Backend;
use tailwise_core::EngineKind;
use tailwise_diagnosis::Sampling;
use tailwise_engines::client::{Client, Prober};
use tailwise_engines::{Facts, probe_awake};

use crate::contract::Contract;
use crate::{Additions, Spec, TargetSpec};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// These only cut unlikely tokens, so they change nothing at temperature 0.
const TRUNCATIONS: [&str; 3] = ["top_k", "top_p", "min_p"];

pub(crate) struct Target {
    pub name: String,
    pub model: String,
    pub upstream: Client,
    pub engine: EngineKind,
}

impl Target {
    /// A server that does not list its models will do, if the model is named.
    pub async fn find(spec: &TargetSpec, api_key_env: Option<&str>) -> anyhow::Result<Self> {
        let url = spec.url.parse().map_err(|why| anyhow!("--url: {why}"))?;
        let backend = Backend::for_client(url, api_key_env).map_err(anyhow::Error::msg)?;
        let upstream = Client::new(&backend, CONNECT_TIMEOUT);
        let facts = facts(&upstream).await;
        let model = match (&spec.model, facts.as_ref().map(|facts| &facts.models[..])) {
            (Some(model), _) => model.clone(),
            (None, Ok([only])) => only.id.clone(),
            (None, Ok(models)) => {
                let names: Vec<_> = models.iter().take(10).map(|model| model.id.as_str()).collect();
                bail!(
                    "{} lists {} models; pick one with --model: {names:?}",
                    spec.name,
                    models.len()
                )
            }
            (None, Err(error)) => {
                let error = error.to_string().replace("the backend's api_key", "--api-key-env");
                bail!("{}: {error}", spec.name)
            }
        };
        let engine = facts.map_or(EngineKind::Generic, |facts| facts.engine);
        Ok(Self { name: spec.name.clone(), model, upstream, engine })
    }

    /// Ask after a request, as Ollama tells little of a model that is not loaded.
    pub async fn contract(
        &self,
        spec: &TargetSpec,
        whole: &Spec,
        additions: &Additions,
    ) -> Contract {
        let facts = facts(&self.upstream).await.unwrap_or(Facts::unknown(self.engine));
        let model = facts.model(&self.model).cloned().unwrap_or_default();
        let (mut labels, hex) = (spec.labels.clone(), |hash: u64| format!("{hash:016x}"));
        Contract {
            name: self.name.clone(),
            url: spec.url.clone(),
            model: self.model.clone(),
            weights_id: model.weights_id().map(hex),
            revision: labels.remove("revision").or(model.revision),
            tokenizer: whole.tokenizer.clone(),
            quantization: labels.remove("quantization").or(model.quantization),
            dtype: model.weights.dtype,
            weights_bytes: model.weights.bytes,
            weights_digest: model.weights.digest,
            template: model.template.map(hex),
            sampling: model.sampling.map(|defaults| still_in_force(defaults, whole, additions)),
            engine: (facts.engine != EngineKind::Generic).then(|| facts.engine.to_string()),
            prefix_cache: facts.prefix_cache(),
            engine_version: facts.version,
            context: model.context,
            slots: facts.slots,
            kv_tokens: facts.kv_tokens,
            kv_cache_type: facts.kv_cache_type,
            on_gpu: model.on_gpu,
            labels,
        }
    }
}

/// The defaults that the requests neither set nor make irrelevant.
fn still_in_force(
    Sampling(mut defaults): Sampling,
    spec: &Spec,
    additions: &Additions,
) -> BTreeMap<String, String> {
    let is_moot = |name: &str| match name {
        "temperature" => spec.temperature.is_some(),
        _ => additions.sets(name) || spec.temperature == Some(0.0) && TRUNCATIONS.contains(&name),
    };
    defaults.retain(|name, _| !is_moot(name));
    defaults
}

async fn facts(upstream: &Client) -> anyhow::Result<Facts> {
    probe_awake(&Prober { client: upstream, timeout: CONNECT_TIMEOUT }, None)
        .await
        .map_err(anyhow::Error::from)
}
