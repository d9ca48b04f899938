//! Which servers are compared: those on the command line, or each pool of a config.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::future::join_all;
use serde_json::{Map, Value};
use tailwise_config::{Backend, Config};
use tailwise_core::{EngineKind, Parameters};
use tailwise_engines::client::{Client, Prober};
use tailwise_engines::{Facts, ModelFacts, ProbeError, probe_awake};

/// For a connection, and for each of an engine's pages.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many of a server's models an error names.
const MOST_NAMES: usize = 10;

/// Servers that should be one model.
#[derive(Default)]
pub struct Pool {
    /// The public name. Servers from the command line have none.
    pub(crate) name: Option<String>,
    /// The first is the reference. None, or at least two.
    pub(crate) members: Vec<Member>,
    /// Backends that are sent nothing, each with the reason.
    pub(crate) skipped: Vec<(String, &'static str)>,
    /// What the gateway adds to a request that lacks it.
    pub(crate) defaults: Map<String, Value>,
}

pub(crate) struct Member {
    pub backend: Backend,
    /// What the backend calls the model.
    pub model: String,
    pub facts: Result<Facts, ProbeError>,
}

/// A server from the command line.
pub struct Target {
    pub backend: Backend,
    /// `None` for the only one that it lists.
    pub model: Option<String>,
}

impl Member {
    pub fn engine(&self) -> EngineKind {
        self.facts.as_ref().map_or(EngineKind::Generic, |facts| facts.engine)
    }

    fn is_paid(&self) -> bool {
        let is_paid = |facts: &Facts| {
            facts.engine == EngineKind::Hosted
                || (self.backend.engine.is_none() && facts.looks_hosted)
                || facts.model(&self.model).is_some_and(|model| model.is_remote)
        };
        self.backend.engine == Some(EngineKind::Hosted) || self.facts.as_ref().is_ok_and(is_paid)
    }
}

impl Pool {
    pub async fn of_targets(targets: Vec<Target>, may_pay: bool) -> anyhow::Result<Self> {
        let probed = join_all(targets.iter().map(|target| facts_of(&target.backend))).await;
        let mut members = Vec::new();
        for (Target { backend, model }, facts) in targets.into_iter().zip(probed) {
            let name = &backend.name;
            let model = match (model, facts.as_ref().map(|facts| &facts.models[..])) {
                (Some(model), _) => model,
                (None, Ok([only])) => only.id.clone(),
                (None, Ok(models)) => {
                    let ids: Vec<_> = models.iter().take(MOST_NAMES).map(|it| &it.id).collect();
                    bail!("{name} lists {} models; pick one with --model: {ids:?}", models.len())
                }
                // It is reported as not compared, beside the others.
                (None, Err(_)) => String::new(),
            };
            let member = Member { backend, model, facts };
            ensure!(
                may_pay || !member.is_paid(),
                "{} is a hosted API, where each request costs money; add --hosted to send them",
                member.backend.name
            );
            members.push(member);
        }
        Ok(Self { members, ..Self::default() })
    }

    /// Every pool, with its backends in the config's order and `reference` before them. `served`
    /// gives the public name and the backend's own name of each model that a backend serves.
    ///
    /// Also returns why each backend that is down, and that no model names, is in no pool.
    pub async fn of_config(
        config: &Config,
        served: impl Fn(&Backend, &Facts) -> Vec<(String, String)>,
        reference: Option<&str>,
        may_pay: bool,
    ) -> (Vec<Self>, Vec<String>) {
        let mut backends: Vec<_> = config.backends.iter().collect();
        backends.sort_by_key(|backend| {
            reference.is_none_or(|name| name != backend.entry() && name != backend.name)
        });
        let probed = join_all(backends.iter().map(|backend| facts_of(backend))).await;
        let (mut pools, mut unplaced) = (BTreeMap::<String, Self>::new(), Vec::new());
        for (backend, facts) in backends.into_iter().zip(probed) {
            let mut models: BTreeMap<_, _> =
                facts.iter().flat_map(|facts| served(backend, facts)).collect();
            // A member that is down, or lacks its model, must not drop out unseen.
            for model in &config.models {
                if let Some(member) = model.member(backend) {
                    models.entry(model.name.clone()).or_insert_with(|| member.model.clone());
                }
            }
            if let (Err(error), true) = (&facts, models.is_empty()) {
                unplaced.push(format!("{}: {error}", backend.name));
            }
            for (name, model) in models {
                let pool = pools.entry(name).or_default();
                let member = Member { backend: backend.clone(), model, facts: facts.clone() };
                if member.is_paid() && !may_pay {
                    let reason = "it is a hosted API, where requests cost money; add --hosted";
                    pool.skipped.push((backend.name.clone(), reason));
                } else {
                    pool.members.push(member);
                }
            }
        }
        let pools = pools.into_iter().map(|(name, pool)| pool.named(name, config));
        (pools.collect(), unplaced)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.as_deref().map(ModelFacts::plain) == Some(ModelFacts::plain(name))
    }

    fn named(mut self, name: String, config: &Config) -> Self {
        if let [only] = &self.members[..] {
            self.skipped.push((only.backend.name.clone(), "there is no other to compare it with"));
            self.members.clear();
        }
        let model = config.models.iter().find(|model| model.name == name);
        let defaults = model.into_iter().flat_map(|model| &model.parameters.defaults);
        self.defaults = defaults
            .filter(|(key, _)| !Parameters::OUTPUT_LIMITS.contains(&key.as_str()))
            .filter_map(|(key, json)| Some((key.clone(), serde_json::from_str(json).ok()?)))
            .collect();
        Self { name: Some(name), ..self }
    }
}

pub(crate) fn client_of(backend: &Backend) -> Client {
    Client::new(backend, PROBE_TIMEOUT)
}

pub(crate) async fn facts_of(backend: &Backend) -> Result<Facts, ProbeError> {
    probe_awake(&Prober { client: &client_of(backend), timeout: PROBE_TIMEOUT }, backend.engine)
        .await
}
