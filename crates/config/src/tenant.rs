//! `[tenants.NAME]`

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tailwise_core::{OnOverload, Priority};

use crate::error::{Problem, explain_json, suggest};
use crate::files::Files;
use crate::validate::{MAX_NAME_BYTES, is_name};
use crate::values::{count, spelt};
use crate::{Budget, Config, Flags, KeyHash, Routing, SloPatch};

pub const MAX_TENANTS: usize = 100_000;
const DEFAULT_MAX_QUEUE: u32 = 256;
const WEIGHTS: (f64, f64) = (0.001, 1_000_000.0);

#[derive(Debug)]
pub struct Tenant {
    pub name: Arc<str>,
    /// It was made at run time, and its keys are not in the config.
    pub is_added: bool,
    pub keys: Vec<KeyHash>,
    /// The public names that it may use; `None` for all.
    pub models: Option<Vec<String>>,
    pub max_concurrency: Option<u32>,
    /// How many may wait for `max_concurrency` or, without one, for the fleet.
    pub max_queue: Option<u32>,
    pub requests_per_minute: Option<u32>,
    pub tokens_per_minute: Option<u32>,
    pub budget: Option<Budget>,
    pub weight: f64,
    pub priority: Priority,
    /// It is a batch tenant that asks for no SLO, so its requests have no targets.
    pub is_untimed: bool,
    pub queue_timeout: Option<Duration>,
    /// Its requests may go to a model's `spill`, or fall back to a hosted API.
    pub spill: bool,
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
    budget: Option<Budget>,
    #[serde(default, deserialize_with = "weight")]
    weight: Option<f64>,
    #[serde(default, deserialize_with = "spelt")]
    priority: Option<Priority>,
    #[serde(default)]
    slo: SloPatch,
    #[serde(default, deserialize_with = "spelt")]
    on_overload: Option<OnOverload>,
    #[serde(default, deserialize_with = "crate::limits::some_timeout")]
    queue_timeout: Option<Duration>,
    spill: Option<bool>,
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

impl Config {
    /// Checks the settings of a tenant that is to be made at run time, as the file's are checked.
    pub fn check_added_tenant(
        &self,
        name: &str,
        settings: &Map<String, Value>,
    ) -> Result<(), String> {
        check_models(&self.read_tenant(name, settings)?, self).map_err(Problem::within_table)
    }

    /// Adds the tenants that were made at run time, and returns why any was left out. They were
    /// checked against the models of that time, and a new file is not refused for their sake.
    pub fn add_tenants(
        &mut self,
        mut added: BTreeMap<Arc<str>, Map<String, Value>>,
    ) -> Vec<(Arc<str>, String)> {
        let clash = "the config file defines it too, and wins; remove one of the two";
        let in_file = self.tenants.iter().filter_map(|tenant| added.remove_entry(&tenant.name));
        let mut left_out: Vec<_> = in_file.map(|(name, _)| (name, clash.to_owned())).collect();
        for (name, settings) in added {
            match self.read_tenant(&name, &settings) {
                Ok(tenant) => self.tenants.push(tenant.into()),
                Err(cause) => left_out.push((name, cause)),
            }
        }
        left_out
    }

    fn read_tenant(&self, name: &str, settings: &Map<String, Value>) -> Result<Tenant, String> {
        let mut table = settings.clone();
        // TOML has no null, and leaves the key out instead.
        table.retain(|_, value| !value.is_null());
        for inner in table.values_mut().filter_map(Value::as_object_mut) {
            inner.retain(|_, value| !value.is_null());
        }
        if table.insert("keys".into(), Value::Array(Vec::new())).is_some() {
            return Err("keys: leave it out, and make each key with `tailwise key create`".into());
        }
        let written =
            serde_path_to_error::deserialize(Value::Object(table)).map_err(explain_json)?;
        let tenant = tenant(name, written, &Files::in_folder(Path::new("")), self.slo_flag);
        Ok(Tenant { is_added: true, ..tenant.map_err(Problem::within_table)? })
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
        let tenant = tenant(&name, written, files, flags.slo)?;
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

fn tenant(
    name: &str,
    written: Written,
    files: &Files,
    slo_flag: SloPatch,
) -> Result<Tenant, Problem> {
    if !is_name(name) {
        let fix = format!("use 1 to {MAX_NAME_BYTES} printable characters for a tenant's name");
        return Err(Problem::new(&["tenants", name], fix));
    }
    if written.budget.is_some_and(|budget| budget.tokens.is_none() && budget.cost.is_none()) {
        return Err(Problem::new(&["tenants", name, "budget"], "add tokens, cost or both"));
    }
    let keys: Result<_, _> = written.keys.iter().map(|key| KeyHash::resolve(key, files)).collect();
    let is_untimed = written.priority == Some(Priority::Batch)
        && !written.slo.names_a_target()
        && written.on_overload != Some(OnOverload::Reject);
    let has_short_queue = written.max_concurrency.is_some() && !is_untimed;
    Ok(Tenant {
        name: name.into(),
        is_added: false,
        keys: keys.map_err(|fix| Problem::new(&["tenants", name, "keys"], fix))?,
        models: written.models,
        max_concurrency: written.max_concurrency,
        max_queue: written.max_queue.or(has_short_queue.then_some(DEFAULT_MAX_QUEUE)),
        requests_per_minute: written.requests_per_minute,
        tokens_per_minute: written.tokens_per_minute,
        budget: written.budget,
        weight: written.weight.unwrap_or(1.0),
        priority: written.priority.unwrap_or(Priority::Interactive),
        is_untimed,
        queue_timeout: written.queue_timeout,
        spill: written.spill.unwrap_or(true),
        slo: slo_flag.or(written.slo),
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
    check_prices(tenant, config)?;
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

/// A budget of cost cannot count a model with no price, so requests for one are refused. That is an
/// error here if the tenant names such a model, or would be left with none.
fn check_prices(tenant: &Tenant, config: &Config) -> Result<(), Problem> {
    if tenant.budget.is_none_or(|budget| budget.cost.is_none()) {
        return Ok(());
    }
    let priced = || config.models.iter().filter(|model| model.price.is_some());
    let lacks_price = |name: &&String| priced().all(|model| plain(&model.name) != plain(name));
    let lacking = match tenant.models.iter().flatten().find(lacks_price) {
        Some(name) => format!("the model {name:?} has no price"),
        None if priced().next().is_none() => "no model has a price".into(),
        None => return Ok(()),
    };
    let fix = format!("{lacking}, so cost cannot be counted; add price under [models.\"NAME\"]");
    Err(Problem::new(&["tenants", &tenant.name, "budget"], fix))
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
