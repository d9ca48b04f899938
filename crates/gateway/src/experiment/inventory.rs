//! What the config and the probes say of an experiment's backends.

use std::collections::{BTreeMap, BTreeSet};

use tailwise_config::{Config, Experiment};
use tailwise_core::EngineKind;
use tailwise_engines::Cache;
use tailwise_router::Router;
use tailwise_scheduler::Health;
use tailwise_store::state::ArmFacts;

use crate::fleet::served_models;
use crate::snapshot::{Backend, Snapshot};

#[derive(Default)]
pub(super) struct Inventory {
    /// A change of any of these starts an epoch. One that is not known is left out.
    pub settings: BTreeMap<String, String>,
    /// For each arm, what its backends report.
    pub facts: Vec<ArmFacts>,
    /// For each arm, how many of its servers take requests. The ranks of one count once.
    pub in_service: Vec<u32>,
}

/// What a backend says of itself and of the experiment's model.
struct Reported {
    engine: EngineKind,
    version: Option<String>,
    model: Option<String>,
    origin: Option<String>,
    revision: Option<String>,
    weights_file: Option<String>,
    quantization: Option<String>,
    /// As it is offered to clients, which the config may set.
    context: Option<u32>,
    slots: Option<u32>,
    caches_prefixes: Option<bool>,
}

impl Inventory {
    pub fn of(router: &Router, snapshot: &Snapshot, spec: &Experiment) -> Self {
        let mut inventory = Self::default();
        for arm in &spec.arms {
            let mut facts = ArmFacts::default();
            let (mut undrained, mut up) = (BTreeSet::new(), BTreeSet::new());
            for entry in &arm.backends {
                let mut reports = Vec::new();
                for backend in snapshot.backends().filter(|backend| backend.spec.entry() == entry) {
                    let reported = Reported::of(backend, &snapshot.config, spec);
                    let status = router.status().backend(backend.id);
                    let is_up = status.health != Health::Down && reported.is_some();
                    let server = (!status.draining).then_some(&backend.configured().name);
                    undrained.extend(server);
                    up.extend(server.filter(|_| is_up));
                    reported.iter().for_each(|reported| reported.add_to(&mut facts, backend));
                    let configured = configured(backend, &snapshot.config, spec);
                    inventory.settings.insert(format!("{entry} config"), configured);
                    reports.push(reported);
                }
                inventory.add_settings(entry, &reports);
            }
            inventory.facts.push(facts);
            // An arm that is all down has failed its users, and that counts against it.
            inventory.in_service.push(if up.is_empty() { undrained } else { up }.len() as u32);
        }
        inventory
    }

    /// An entry may stand for many servers. A setting is known once each of them has told it.
    fn add_settings(&mut self, entry: &str, reports: &[Option<Reported>]) {
        for (name, read) in SETTINGS {
            let values: Option<BTreeSet<_>> =
                reports.iter().map(|reported| read(reported.as_ref()?)).collect();
            if let Some(values) = values.filter(|values| !values.is_empty()) {
                self.settings.insert(format!("{entry} {name}"), Vec::from_iter(values).join(", "));
            }
        }
    }
}

type Setting = (&'static str, fn(&Reported) -> Option<String>);

/// The size of the KV memory is not among them, as vLLM measures it anew at each start.
const SETTINGS: [Setting; 10] = [
    ("engine", |reported| match reported.engine {
        // These pass for a generic server whenever the page that tells them apart times out.
        EngineKind::Tgi | EngineKind::LocalAi => Some(EngineKind::Generic.to_string()),
        engine => Some(engine.to_string()),
    }),
    ("version", |reported| reported.version.clone()),
    ("model", |reported| reported.model.clone()),
    ("origin", |reported| reported.origin.clone()),
    ("weights file", |reported| reported.weights_file.clone()),
    ("revision", |reported| reported.revision.clone()),
    ("quantization", |reported| reported.quantization.clone()),
    ("context", |reported| Some(reported.context?.to_string())),
    ("slots", |reported| Some(reported.slots?.to_string())),
    ("prefix caching", |reported| Some(reported.caches_prefixes?.to_string())),
];

impl Reported {
    /// `None` until it has been seen to serve the model.
    fn of(backend: &Backend, config: &Config, spec: &Experiment) -> Option<Self> {
        let facts = backend.server_facts()?;
        let served = served_models::of(config, &backend.spec, &facts);
        let deployment =
            served.into_iter().find(|served| served.public_name == spec.model)?.deployment;
        let model = facts.model(&deployment.model);
        let is_loaded = model.is_none_or(|model| !model.unloaded);
        Some(Self {
            engine: facts.engine,
            model: model.map(|model| model.id.clone()),
            origin: model.and_then(|model| model.origin.clone()),
            weights_file: model.and_then(|model| model.file.clone()),
            revision: model.and_then(|model| model.revision.clone()),
            quantization: model.and_then(|model| model.quantization.clone()),
            context: deployment.context.known().filter(|_| is_loaded),
            // A server with several models counts the slots of those that it has loaded.
            slots: facts.slots.filter(|_| facts.models.len() == 1),
            // An engine tells of its cache on the same page as of its KV memory.
            caches_prefixes: facts.kv_tokens.map(|_| facts.cache != Cache::Off),
            version: facts.version,
        })
    }

    fn add_to(&self, facts: &mut ArmFacts, backend: &Backend) {
        let quantization = backend.spec.labels.get("quantization").or(self.quantization.as_ref());
        facts.engines.insert(self.engine.to_string());
        facts.versions.extend(self.version.clone());
        facts.revisions.extend(self.revision.clone());
        facts.quantizations.extend(quantization.map(|name| name.to_uppercase()));
        facts.contexts.extend(self.context);
        let url = &backend.spec.url;
        let address = url.address.or(url.host.parse().ok());
        facts.hosts.insert(match address {
            Some(address) if address.is_loopback() => "localhost".into(),
            Some(address) => address.to_string(),
            None => url.host.clone(),
        });
    }
}

fn configured(backend: &Backend, config: &Config, spec: &Experiment) -> String {
    let tailwise_config::Backend { slots, context, kv_tokens, labels, .. } = backend.configured();
    let model = config.models.iter().find(|model| model.name == spec.model);
    let context = model.and_then(|model| model.member(&backend.spec)?.context).or(*context);
    serde_json::json!([slots, context, kv_tokens, labels]).to_string()
}
