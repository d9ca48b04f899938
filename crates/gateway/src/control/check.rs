//! What `tailwise check` finds: each backend's facts, each model's pool, and what will hurt.

mod measure;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;
use tailwise_cluster::Cluster;
use tailwise_config::{Backend, Config, Experiment, Routing, Tenant};
use tailwise_core::{EngineKind, Policy};
use tailwise_diagnosis::{Finding, Preemptions};
use tailwise_engines::client::{Client, Prober};
use tailwise_engines::{Facts, Load, ModelFacts, ProbeError, quirks, read_load};
use tailwise_scheduler::Context;

use crate::fleet::served_models::{self, NamedModel};
use crate::fleet::{Tokenizers, diagnosis};
use measure::{Measured, measure};

#[derive(Debug, Default)]
pub struct Findings {
    /// In the config's order.
    pub backends: Vec<BackendFindings>,
    pub models: Vec<ModelFindings>,
    pub warnings: Vec<Warning>,
    /// Each means that something in the config cannot be used.
    pub errors: Vec<String>,
}

/// What will hurt, and the fix.
#[derive(Debug, Serialize)]
pub struct Warning {
    pub backend: Option<String>,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Debug)]
pub struct BackendFindings {
    /// With the config's `slots` and `kv_tokens` in place of the engine's.
    pub facts: Result<Facts, ProbeError>,
    pub load: Option<Load>,
    /// What a burst of requests showed, if anything.
    pub runs_side_by_side: Option<bool>,
    /// Why it was not timed, or not fully.
    pub not_timed: Option<String>,
}

#[derive(Debug)]
pub struct ModelFindings {
    pub name: String,
    pub policy: Policy,
    /// `None` means that counts are estimates.
    pub tokenizer: Option<String>,
    /// Each backend, its own name for the model, and the context if that is known.
    pub members: Vec<(String, String, Option<u32>)>,
}

/// With `measures`, it sends a few tiny chats to the models that are loaded.
pub async fn check(config: &Config, measures: bool) -> Findings {
    let mut findings = Findings::default();
    let mut pools: BTreeMap<String, Vec<(usize, NamedModel)>> =
        config.models.iter().map(|model| (model.name.clone(), Vec::new())).collect();
    let inspections = config.backends.iter().map(|backend| inspect(backend, config));
    let mut inspected = join_all(inspections).await;
    findings.diagnose(config, &mut inspected, measures).await;
    for (index, mut found) in inspected.into_iter().enumerate() {
        let backend = &config.backends[index];
        match &mut found.facts {
            Err(error) => findings.errors.push(format!("backend {}: {error}", backend.name)),
            Ok(facts) => {
                let served = served_models::of(config, backend, facts);
                findings.judge_backend(config, backend, facts, &served);
                for model in served {
                    pools.entry(model.public_name.clone()).or_default().push((index, model));
                }
                facts.slots = backend.slots.or(facts.slots);
                facts.kv_tokens = backend.kv_tokens.or(facts.kv_tokens);
            }
        }
        findings.backends.push(found);
    }
    if pools.is_empty() && findings.errors.is_empty() {
        findings
            .errors
            .push("no backend lists a model; load one, or map one under [models]".into());
    }
    let is_served =
        |name: &str| pools.keys().any(|key| ModelFacts::plain(key) == ModelFacts::plain(name));
    for tenant in &config.tenants {
        for name in tenant.models.iter().flatten().filter(|name| !is_served(name)) {
            findings.warn(
                "unserved_model",
                None,
                format!("tenant {}: no backend serves its model {name:?}", tenant.name),
            );
        }
    }
    for model in &config.models {
        for (key, name) in model.other_models().filter(|(_, name)| !is_served(name)) {
            findings.warn(
                "unserved_model",
                None,
                format!("model {}: no backend serves its {key} {name:?}", model.name),
            );
        }
    }
    for experiment in &config.experiments {
        findings.judge_experiment(
            config,
            experiment,
            pools.get(&experiment.model).map_or(&[], Vec::as_slice),
        );
    }
    if let Some(settings) = &config.cluster
        && let Err(cause) = Cluster::check(settings).await
    {
        findings.errors.push(format!("cluster.redis: {cause}"));
    }
    let tokenizers = Tokenizers::new(config);
    for (name, members) in pools {
        let configured = config.models.iter().find(|model| model.name == name);
        let routing = configured.map_or(&config.routing, |model| &model.routing);
        findings.judge_model(config, &tokenizers, name, routing, members).await;
    }
    findings
}

async fn inspect(backend: &Backend, config: &Config) -> BackendFindings {
    let client = Client::new(backend, config.limits.connect_timeout);
    let prober = Prober::new(&client);
    let facts = prober.facts_if_ready(backend.engine).await;
    let load = match &facts {
        Ok(facts) => read_load(&prober, facts.engine).await.ok().flatten(),
        Err(_) => None,
    };
    BackendFindings { facts, load, runs_side_by_side: None, not_timed: None }
}

impl Findings {
    fn warn(&mut self, kind: &'static str, backend: Option<&String>, text: String) {
        let finding = Finding { kind, text, evidence: String::new() };
        self.warnings.push(Warning { backend: backend.cloned(), finding });
    }

    /// Adds the findings that `serve`, `report` and `bench` give too.
    async fn diagnose(
        &mut self,
        config: &Config,
        inspected: &mut [BackendFindings],
        measures: bool,
    ) {
        let (mut described, mut notes) = (Vec::new(), Vec::new());
        for (backend, found) in config.backends.iter().zip(inspected) {
            if let Ok(facts) = &found.facts {
                described.push((backend, facts));
                notes.push((found.load, &mut found.runs_side_by_side, &mut found.not_timed));
            }
        }
        let mut measured = match measures {
            true => measure(config, &described).await,
            false => vec![Measured::default(); described.len()],
        };
        let all = diagnosis::findings(config, &described, |index, subject| {
            let ((load, runs_side_by_side, _), measured) =
                (&mut notes[index], &mut measured[index]);
            subject.preemptions = load.and_then(|load| {
                let (count, requests) =
                    (load.preemptions?.into(), load.finished.unwrap_or(0).into());
                Some(Preemptions { count, requests, kv_usage_peak: None })
            });
            if *subject.model == measured.model {
                subject.requests = std::mem::take(&mut measured.requests);
                **runs_side_by_side = subject.runs_side_by_side();
            }
        });
        for ((_, _, not_timed), measured) in notes.into_iter().zip(measured) {
            *not_timed = measured.limitation;
        }
        for ((backend, _), found) in described.iter().zip(all) {
            let warning = |finding| Warning { backend: Some(backend.name.clone()), finding };
            self.warnings.extend(found.into_iter().map(warning));
        }
    }

    fn judge_backend(
        &mut self,
        config: &Config,
        backend: &Backend,
        facts: &Facts,
        served: &[NamedModel],
    ) {
        let name = &backend.name;
        let mut warn =
            |kind, text: String| self.warn(kind, Some(name), format!("backend {name}: {text}"));
        let capacity = served_models::capacity(backend, facts);
        if let (Some(tokens), None) = (capacity.kv_limit, backend.kv_tokens) {
            warn(
                "shared_kv_pool",
                format!(
                    "its slots are taken to share {tokens} KV tokens, so long requests run one at a time; \
                 if it was started with -np, set kv_tokens to its -c"
                ),
            );
        }
        let is_exposed = |tenant: &&Arc<Tenant>| {
            tenant.private_cache && served.iter().any(|model| tenant.may_use(&model.public_name))
        };
        let takes_salt = !quirks(facts.engine).takes_cache_salt.is_empty();
        let exposed = config.tenants.iter().find(is_exposed);
        if let Some(tenant) = exposed.filter(|_| !takes_salt && config.tenants.len() > 1) {
            warn(
                "no_cache_salt",
                format!(
                    "it has no cache_salt, so its cache hits are hidden and not prevented; if other \
                 tenants may probe for the prompts of {}, keep it to vLLM or SGLang",
                    tenant.name
                ),
            );
        }
        let is_hosted = facts.engine == EngineKind::Hosted;
        let is_far_and_paid = backend.url.tls && backend.api_key.is_some();
        if backend.engine.is_none()
            && facts.engine == EngineKind::Generic
            && (facts.looks_hosted || is_far_and_paid)
        {
            warn("looks_hosted", "it looks like a hosted API, yet every model that it lists is served and it gets the clients' headers; set engine = \"hosted\", or \"generic\" if the server is your own".into());
        }
        if served.is_empty() && is_hosted {
            warn("no_traffic", "it is a hosted API, and gets no traffic until a [models] table maps one of its models".into());
        } else if served.is_empty() {
            warn("no_traffic", "it serves no model, so it will get no traffic".into());
        }
        for deployment in served.iter().map(|model| &model.deployment) {
            let model = &deployment.model;
            if !is_hosted && !matches!(deployment.context, Context::Known(_)) {
                let until = if deployment.unloaded { " until it is loaded" } else { "" };
                warn(
                    "unknown_context",
                    format!("the context of {model} is unknown{until}; set context"),
                );
            }
        }
        for model in &config.models {
            let member = model.member(backend);
            if let Some(member) =
                member.filter(|_| served.iter().all(|other| other.public_name != model.name))
            {
                let listed: Vec<_> = facts.models.iter().map(|listed| listed.id.as_str()).collect();
                self.errors.push(format!(
                    "model {}: backend {name} does not have {:?}; it lists: {}",
                    model.name,
                    member.model,
                    listed.join(", ")
                ));
            }
        }
    }

    fn judge_experiment(
        &mut self,
        config: &Config,
        experiment: &Experiment,
        members: &[(usize, NamedModel)],
    ) {
        let Experiment { name, model, arms, tenants, .. } = experiment;
        let serving: Vec<_> = members.iter().map(|(at, _)| &config.backends[*at]).collect();
        let is_absent = |entry: &&String| serving.iter().all(|backend| backend.entry() != *entry);
        for backend in arms.iter().flat_map(|arm| &arm.backends).filter(is_absent) {
            self.errors.push(format!("experiment {name}: {backend} is not serving {model}"));
        }
        let unassigned = serving.iter().filter(|backend| experiment.arm_with(backend).is_none());
        for backend in unassigned.filter(|_| tenants.is_none()).map(|backend| &backend.name) {
            self.warn("in_no_arm", Some(backend), format!(
                "experiment {name}: {backend} is in no arm, so it gets {model} only when an arm \
                 cannot serve; put it in one"
            ));
        }
    }

    async fn judge_model(
        &mut self,
        config: &Config,
        tokenizers: &Tokenizers,
        name: String,
        routing: &Routing,
        members: Vec<(usize, NamedModel)>,
    ) {
        if members.is_empty() {
            self.errors.push(format!("model {name}: no backend that is up serves it"));
        }
        let local = || members.iter().find_map(|(_, model)| tokenizers.find_local(model));
        let mut tokenizer = routing.tokenizer.clone().or_else(local);
        match &tokenizer {
            None => self.warn(
                "no_tokenizer",
                None,
                format!(
                    "model {name}: no tokenizer, so token counts are estimates and routing is less \
                 exact; set tokenizer"
                ),
            ),
            Some(source) => {
                if let Err(error) = tokenizers.load(source).await {
                    let text = format!("model {name}: {error}");
                    match routing.tokenizer {
                        Some(_) => self.errors.push(text),
                        None => self.warn("no_tokenizer", None, text),
                    }
                    tokenizer = None;
                }
            }
        }
        let member = |(index, NamedModel { deployment, .. }): (usize, NamedModel)| {
            (
                config.backends[index].name.clone(),
                deployment.model.to_string(),
                deployment.context.known(),
            )
        };
        self.models.push(ModelFindings {
            name,
            policy: routing.policy,
            tokenizer: tokenizer.map(|source| source.to_string()),
            members: members.into_iter().map(member).collect(),
        });
    }
}
