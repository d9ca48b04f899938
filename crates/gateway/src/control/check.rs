//! What `tailwise check` finds: each backend's facts, each model's pool, and what will hurt.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use tailwise_cluster::Cluster;
use tailwise_config::{Backend, Config, Experiment, Routing, Tenant};
use tailwise_core::{EngineKind, Policy};
use tailwise_engines::client::{Client, Prober};
use tailwise_engines::{Cache, Facts, Load, ModelFacts, ProbeError, quirks, read_load};
use tailwise_scheduler::{Context, Slots};

use crate::fleet::Tokenizers;
use crate::fleet::served_models::{self, NamedModel};

#[derive(Debug, Default)]
pub struct Findings {
    /// In the config's order.
    pub backends: Vec<BackendFindings>,
    pub models: Vec<ModelFindings>,
    /// Each says what will hurt, and the fix.
    pub warnings: Vec<String>,
    /// Each means that something in the config cannot be used.
    pub errors: Vec<String>,
}

#[derive(Debug)]
pub struct BackendFindings {
    /// With the config's `slots` and `kv_tokens` in place of the engine's.
    pub facts: Result<Facts, ProbeError>,
    pub load: Option<Load>,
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

pub async fn check(config: &Config) -> Findings {
    let mut findings = Findings::default();
    let mut pools: BTreeMap<String, Vec<(usize, NamedModel)>> =
        config.models.iter().map(|model| (model.name.clone(), Vec::new())).collect();
    let inspections = config.backends.iter().map(|backend| inspect(backend, config));
    for (index, mut found) in join_all(inspections).await.into_iter().enumerate() {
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
        |name: &&String| pools.keys().any(|key| ModelFacts::plain(key) == ModelFacts::plain(name));
    for tenant in &config.tenants {
        for name in tenant.models.iter().flatten().filter(|name| !is_served(name)) {
            findings
                .warnings
                .push(format!("tenant {}: no backend serves its model {name:?}", tenant.name));
        }
    }
    for model in &config.models {
        if let Some(name) = model.fallback.as_ref().filter(|name| !is_served(name)) {
            findings
                .warnings
                .push(format!("model {}: no backend serves its fallback {name:?}", model.name));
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
    BackendFindings { facts, load }
}

impl Findings {
    fn judge_backend(
        &mut self,
        config: &Config,
        backend: &Backend,
        facts: &Facts,
        served: &[NamedModel],
    ) {
        let name = &backend.name;
        let mut warn = |text: String| self.warnings.push(format!("backend {name}: {text}"));
        let capacity = served_models::capacity(backend, facts);
        if facts.engine == EngineKind::Ollama
            && matches!(capacity.slots, Slots::Presumed(1) | Slots::Known(1))
        {
            warn("Ollama serves one request at a time (one slot) unless OLLAMA_NUM_PARALLEL is set; raise it, and set slots to match".into());
        }
        if let (Some(tokens), None) = (capacity.kv_limit, backend.kv_tokens) {
            warn(format!(
                "its slots are taken to share {tokens} KV tokens, so long requests run one at a time; \
                 if it was started with -np, set kv_tokens to its -c"
            ));
        }
        if facts.cache == Cache::Off {
            warn("its prefix cache is off, so every turn is computed anew; turn it on, as with vLLM's --enable-prefix-caching".into());
        }
        let is_exposed = |tenant: &&Arc<Tenant>| {
            tenant.private_cache && served.iter().any(|model| tenant.may_use(&model.public_name))
        };
        let takes_salt = !quirks(facts.engine).takes_cache_salt.is_empty();
        let exposed = config.tenants.iter().find(is_exposed);
        if let Some(tenant) = exposed.filter(|_| !takes_salt && config.tenants.len() > 1) {
            warn(format!(
                "it has no cache_salt, so its cache hits are hidden and not prevented; if other \
                 tenants may probe for the prompts of {}, keep it to vLLM or SGLang",
                tenant.name
            ));
        }
        let is_hosted = facts.engine == EngineKind::Hosted;
        let is_far_and_paid = backend.url.tls && backend.api_key.is_some();
        if backend.engine.is_none()
            && facts.engine == EngineKind::Generic
            && (facts.looks_hosted || is_far_and_paid)
        {
            warn("it looks like a hosted API, yet every model that it lists is served and it gets the clients' headers; set engine = \"hosted\", or \"generic\" if the server is your own".into());
        }
        if served.is_empty() && is_hosted {
            warn("it is a hosted API, and gets no traffic until a [models] table maps one of its models".into());
        } else if served.is_empty() {
            warn("it serves no model, so it will get no traffic".into());
        }
        for deployment in served.iter().map(|model| &model.deployment) {
            let model = &deployment.model;
            match facts.model(model).and_then(|listed| listed.on_gpu) {
                Some(0.0) => warn(format!("{model} is wholly in RAM, not on a GPU")),
                Some(share) if share < 1.0 => warn(format!(
                    "{model} has spilled to RAM ({:.0}% is on the GPU), which is several times slower; \
                     lower its context or OLLAMA_NUM_PARALLEL",
                    (share * 100.0).floor()
                )),
                _ => {}
            }
            if !is_hosted && !matches!(deployment.context, Context::Known(_)) {
                let until = if deployment.unloaded { " until it is loaded" } else { "" };
                warn(format!("the context of {model} is unknown{until}; set context"));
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
            self.warnings.push(format!(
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
            None => self.warnings.push(format!(
                "model {name}: no tokenizer, so token counts are estimates and routing is less \
                 exact; set tokenizer"
            )),
            Some(source) => {
                if let Err(error) = tokenizers.load(source).await {
                    let list = if routing.tokenizer.is_some() {
                        &mut self.errors
                    } else {
                        &mut self.warnings
                    };
                    list.push(format!("model {name}: {error}"));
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
