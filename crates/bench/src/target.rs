//! An endpoint under test, and what it says of itself.

use std::time::Duration;

use anyhow::{anyhow, bail};
use tailwise_config::Backend;
use tailwise_core::EngineKind;
use tailwise_engines::client::{Client, Prober};
use tailwise_engines::{Facts, ModelFacts, probe};

use crate::TargetSpec;
use crate::results::Contract;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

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
    pub async fn contract(&self, spec: &TargetSpec, tokenizer: Option<&str>) -> Contract {
        let facts = facts(&self.upstream).await.unwrap_or(Facts::unknown(self.engine));
        let ModelFacts { context, quantization, revision, .. } =
            facts.model(&self.model).cloned().unwrap_or_default();
        let mut labels = spec.labels.clone();
        Contract {
            name: self.name.clone(),
            url: spec.url.clone(),
            model: self.model.clone(),
            revision: labels.remove("revision").or(revision),
            tokenizer: tokenizer.map(Into::into),
            quantization: labels.remove("quantization").or(quantization),
            engine: (facts.engine != EngineKind::Generic).then(|| facts.engine.to_string()),
            engine_version: facts.version,
            context,
            slots: facts.slots,
            kv_tokens: facts.kv_tokens,
            labels,
        }
    }
}

async fn facts(upstream: &Client) -> anyhow::Result<Facts> {
    probe(&Prober { client: upstream, timeout: CONNECT_TIMEOUT }, None)
        .await
        .map_err(anyhow::Error::from)
}
