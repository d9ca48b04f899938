//! `[tenants.NAME]`

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tailwise_core::{OnOverload, Priority};

use crate::error::{Problem, suggest};
use crate::files::Files;
use crate::validate::{MAX_NAME_BYTES, is_name};
use crate::values::{count, spelt};
use crate::{Config, Flags, KeyHash, Routing, SloPatch};

const MAX_TENANTS: usize = 100_000;
const DEFAULT_MAX_QUEUE: u32 = 256;
const WEIGHTS: (f64, f64) = (0.001, 1_000_000.0);

#[derive(Debug)]
pub struct Tenant {
    pub name: Arc<str>,
    pub keys: Vec<KeyHash>,
    /// The public names that it may use; `None` for all.
    pub models: Option<Vec<String>>,
    pub max_concurrency: Option<u32>,
    /// How many may wait for `max_concurrency` or, without one, for the fleet.
    pub max_queue: Option<u32>,
    pub requests_per_minute: Option<u32>,
    pub tokens_per_minute: Option<u32>,
    pub weight: f64,
    pub priority: Priority,
    /// Overrides the model's SLO. `--slo` has already been applied to it.
    pub slo: SloPatch,
    pub on_overload: Option<OnOverload>,
    pub private_cache: bool,
    /// Its requests may steer an engine, with fields and headers that others may not send.
    pub trusted: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tenants.NAME] table with keys")]
pub(crate) struct Written {
    #[serde(deserialize_with = "keys")]
    keys: Vec<String>,
    models: Option<Vec<String>>,
    #[serde(default, deserialize_with = "count::<1, _, _>")]
    max_concurrency: Option<u32>,
    #[serde(default, deserialize_with = "count::<0, _, _>")]
    max_queue: Option<u32>,
    #[serde(default, deserialize_with = "count::<1, _, _>")]
    requests_per_minute: Option<u32>,
    #[serde(default, deserialize_with = "count::<1, _, _>")]
    tokens_per_minute: Option<u32>,
    #[serde(default, deserialize_with = "weight")]
    weight: Option<f64>,
    #[serde(default, deserialize_with = "spelt")]
    priority: Option<Priority>,
    #[serde(default)]
    slo: SloPatch,
    #[serde(default, deserialize_with = "spelt")]
    on_overload: Option<OnOverload>,
    private_cache: Option<bool>,
    #[serde(default)]
    trusted: bool,
}

impl Tenant {
    /// `:latest` makes no difference.
    pub fn may_use(&self, model: &str) -> bool {
        self.models
            .as_ref()
            .is_none_or(|models| models.iter().any(|allowed| plain(allowed) == plain(model)))
    }
}

pub(crate) fn plain(model: &str) -> &str {
    model.strip_suffix(":latest").unwrap_or(model)
}

pub(crate) fn validate(
    tables: BTreeMap<String, Written>,
    config: &Config,
    files: &Files,
    flags: &Flags,
) -> Result<Vec<Arc<Tenant>>, Problem> {
    if tables.len() > MAX_TENANTS {
        return Err(Problem::new(&["tenants"], format!("keep to {MAX_TENANTS} tenants")));
    }
    let mut owners = HashMap::new();
    let mut tenants = Vec::new();
    for (name, written) in tables {
        let tenant = tenant(&name, written, files, flags)?;
        for key in &tenant.keys {
            if let Some(owner) =
                owners.insert(*key, tenant.name.clone()).filter(|owner| **owner != name)
            {
                let fix = format!("{owner:?} has one of these keys too; give each tenant its own");
                return Err(Problem::new(&["tenants", &name, "keys"], fix));
            }
        }
        check_models(&tenant, config)?;
        tenants.push(Arc::new(tenant));
    }
    Ok(tenants)
}

fn tenant(name: &str, written: Written, files: &Files, flags: &Flags) -> Result<Tenant, Problem> {
    if !is_name(name) {
        let fix = format!("use 1 to {MAX_NAME_BYTES} printable characters for a tenant's name");
        return Err(Problem::new(&["tenants", name], fix));
    }
    let keys: Result<_, _> = written.keys.iter().map(|key| KeyHash::resolve(key, files)).collect();
    Ok(Tenant {
        name: name.into(),
        keys: keys.map_err(|fix| Problem::new(&["tenants", name, "keys"], fix))?,
        models: written.models,
        max_concurrency: written.max_concurrency,
        max_queue: written.max_queue.or(written.max_concurrency.and(Some(DEFAULT_MAX_QUEUE))),
        requests_per_minute: written.requests_per_minute,
        tokens_per_minute: written.tokens_per_minute,
        weight: written.weight.unwrap_or(1.0),
        priority: written.priority.unwrap_or(Priority::Interactive),
        slo: flags.slo.or(written.slo),
        on_overload: written.on_overload,
        private_cache: written.private_cache.unwrap_or(true),
        trusted: written.trusted,
    })
}

fn check_models(tenant: &Tenant, config: &Config) -> Result<(), Problem> {
    let is_known = |name: &str| config.models.iter().any(|model| plain(&model.name) == plain(name));
    let unknown = tenant.models.iter().flatten().find(|name| !is_known(name));
    if let Some(name) = unknown.filter(|_| !config.discover_models) {
        let known: Vec<_> = config.models.iter().map(|model| model.name.as_str()).collect();
        let fix = format!("there is no model {name:?}; {}", suggest(name, &known));
        return Err(Problem::new(&["tenants", &tenant.name, "models"], fix));
    }
    let named = config
        .models
        .iter()
        .filter(|model| tenant.may_use(&model.name))
        .map(|model| &model.routing);
    let may_discover = config.discover_models && (tenant.models.is_none() || unknown.is_some());
    let can_reject =
        |routing: &Routing| Routing::can_reject(routing.policy, &tenant.slo.over(routing.slo));
    if tenant.on_overload == Some(OnOverload::Reject)
        && !named.chain(may_discover.then_some(&config.routing)).all(can_reject)
    {
        let fix = "\"reject\" needs the slo policy and a ttft or e2e target on each of the \
                   tenant's models; set those, or use \"defer\"";
        return Err(Problem::new(&["tenants", &tenant.name, "on_overload"], fix));
    }
    Ok(())
}

/// Serde's own error would quote the value.
fn keys<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Vec::deserialize(input)
        .map_err(|_| D::Error::custom("write a list, such as [\"env:NAME\"] or [\"sha256:HEX\"]"))
}

fn weight<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let (least, most) = WEIGHTS;
    let weight = f64::deserialize(input).ok().filter(|weight| (least..=most).contains(weight));
    let fix = || D::Error::custom(format!("write a number from {least} to {most}, without quotes"));
    weight.map(Some).ok_or_else(fix)
}
