//! `[experiments.NAME]`

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tailwise_core::Metric;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Problem, suggest};
use crate::tenant::plain;
use crate::validate::{MAX_NAME_BYTES, is_name};
use crate::values::{count, spelt};
use crate::{Backend, Config};

const MAX_EXPERIMENTS: usize = 16;
const MAX_ARMS: usize = 8;
/// Lets three shares of 0.33 through.
const SHARE_SLACK: f64 = 0.0101;
const DEFAULT_COPIES: u32 = 8;
const DEFAULT_GUARDRAIL: f64 = 0.1;
const MAY_DIFFER: [&str; 3] = ["context", "quantization", "template"];

#[derive(Clone, Debug)]
pub struct Experiment {
    pub name: Arc<str>,
    /// The public name, as the catalog has it.
    pub model: String,
    /// The control first.
    pub arms: Vec<Arm>,
    /// `None` for every caller.
    pub tenants: Option<Vec<String>>,
    pub salt: String,
    pub metric: Metric,
    /// A smaller difference does not matter: in attainment or score, or else as a share.
    pub margin: f64,
    /// The facts in which the arms are meant to differ.
    pub may_differ: BTreeSet<String>,
    /// How much more of an arm's conversations than of the control's may be harmed.
    pub guardrail: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Arm {
    pub name: Arc<str>,
    pub backends: Vec<String>,
    pub share: f64,
    /// `Some` for a shadow: how many copies it may run at once.
    pub max_copies: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [experiments.NAME] table")]
pub(crate) struct Written {
    model: String,
    control: String,
    arms: BTreeMap<String, WrittenArm>,
    tenants: Option<Vec<String>>,
    salt: Option<String>,
    #[serde(default, deserialize_with = "spelt")]
    metric: Option<Metric>,
    #[serde(default, deserialize_with = "fraction")]
    margin: Option<f64>,
    #[serde(default)]
    may_differ: BTreeSet<String>,
    #[serde(default = "default_guardrail", deserialize_with = "guardrail")]
    guardrail: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "{ backends = [\"NAME\"], share = 0.5 }")]
struct WrittenArm {
    backends: Vec<String>,
    #[serde(default, deserialize_with = "fraction")]
    share: Option<f64>,
    #[serde(default, deserialize_with = "fraction")]
    shadow: Option<f64>,
    #[serde(default, deserialize_with = "count::<1, _, _>")]
    max_concurrency: Option<u32>,
}

impl Experiment {
    pub fn includes(&self, tenant: Option<&str>) -> bool {
        self.tenants.as_ref().is_none_or(|names| names.iter().any(|it| Some(&**it) == tenant))
    }

    /// The arm that has this backend, by its place in `arms`.
    pub fn arm_with(&self, backend: &Backend) -> Option<usize> {
        self.arms.iter().position(|arm| arm.backends.iter().any(|it| it == backend.entry()))
    }

    pub fn shares(&self) -> BTreeMap<String, f64> {
        self.arms.iter().map(|arm| (arm.name.to_string(), arm.share)).collect()
    }

    /// The same experiment with `share` for the arm `name`, and the rest for the control. An arm
    /// that has it all takes the control's place, so that no request falls back on a loser.
    pub fn with_share(&self, name: &str, share: f64) -> Self {
        let mut changed = self.clone();
        for (at, arm) in changed.arms.iter_mut().enumerate() {
            let rest = if at == 0 { 1.0 - share } else { 0.0 };
            (arm.share, arm.max_copies) = (if *arm.name == *name { share } else { rest }, None);
        }
        changed.arms.sort_by_key(|arm| arm.share < 1.0);
        changed
    }

    /// The same as [`Self::design`], but it stays the same as traffic is moved between the arms.
    pub fn layout(&self, config: &Config) -> String {
        let mut idle = self.clone();
        idle.arms.iter_mut().for_each(|arm| (arm.share, arm.max_copies) = (0.0, None));
        idle.arms.sort_by_key(|arm| arm.name.clone());
        idle.design(config)
    }

    /// A hash of all that decides who is sent where. It is stored, so releases must agree on it.
    pub fn design(&self, config: &Config) -> String {
        let model = config.models.iter().find(|it| it.name == self.model);
        let arm = |arm: &Arm| {
            let single = config.backends.iter().filter(|it| it.group.is_none());
            let sources = (single.map(|it| (&it.name, it.url.to_string())))
                .chain(config.groups.iter().map(|it| (&it.name, it.source.clone())));
            let mut backends: Vec<_> = sources
                .filter(|(name, _)| arm.backends.contains(name))
                .map(|(name, at)| (at, model.and_then(|it| Some(&it.member_named(name)?.model))))
                .collect();
            backends.sort();
            serde_json::json!([arm.name, arm.share, arm.max_copies.is_some(), backends])
        };
        let arms: Vec<_> = self.arms.iter().map(arm).collect();
        let mut tenants = self.tenants.clone();
        tenants.iter_mut().for_each(|names| names.sort());
        let all = serde_json::json!([self.model, self.salt, tenants, arms]);
        format!("{:016x}", xxh3_64(all.to_string().as_bytes()))
    }
}

pub(crate) fn validate(
    tables: BTreeMap<String, Written>,
    config: &Config,
) -> Result<Vec<Arc<Experiment>>, Problem> {
    if tables.len() > MAX_EXPERIMENTS {
        let fix = format!("keep to {MAX_EXPERIMENTS} experiments");
        return Err(Problem::new(&["experiments"], fix));
    }
    let mut experiments: Vec<Arc<Experiment>> = Vec::new();
    for (name, written) in tables {
        let at = |(key, fix): Fault| {
            let key: Vec<_> = key.iter().map(String::as_str).collect();
            Problem::new(&[&["experiments", &name], &key[..]].concat(), fix)
        };
        let experiment = experiment(&name, written, config).map_err(at)?;
        if let Some(other) = experiments.iter().find(|other| other.model == experiment.model) {
            let fix = format!("{:?} runs on this model too; run one at a time", other.name);
            return Err(at(fault(&["model"], fix)));
        }
        experiments.push(experiment.into());
    }
    Ok(experiments)
}

/// A key within the experiment's table, and its fix.
type Fault = (Vec<String>, String);

fn fault(key: &[&str], fix: impl Into<String>) -> Fault {
    (key.iter().map(|it| (*it).into()).collect(), fix.into())
}

fn experiment(name: &str, written: Written, config: &Config) -> Result<Experiment, Fault> {
    if !is_name(name) {
        return Err(fault(&[], format!("use 1 to {MAX_NAME_BYTES} printable characters")));
    }
    let model = config.models.iter().find(|it| plain(&it.name) == plain(&written.model));
    if model.is_none() && !(config.discover_models && is_name(&written.model)) {
        let known: Vec<_> = config.models.iter().map(|it| it.name.as_str()).collect();
        return Err(fault(
            &["model"],
            format!("no such model; {}", suggest(&written.model, &known)),
        ));
    }
    let offering: Vec<_> = match model.and_then(|it| it.members.as_ref()) {
        Some(members) => members.iter().map(|it| it.backend.as_str()).collect(),
        None => config.entries(),
    };
    let tenants: Vec<_> = config.tenants.iter().map(|it| &*it.name).collect();
    let unknown = written.tenants.iter().flatten().find(|it| !tenants.contains(&it.as_str()));
    if written.tenants.as_ref().is_some_and(|it| it.is_empty() || tenants.is_empty()) {
        return Err(fault(&["tenants"], "name some of [tenants], or remove this to include all"));
    } else if let Some(name) = unknown {
        return Err(fault(
            &["tenants"],
            format!("no tenant is {name:?}; {}", suggest(name, &tenants)),
        ));
    } else if written.margin == Some(0.0) {
        return Err(fault(&["margin"], "must be above zero"));
    } else if let Some(fact) =
        written.may_differ.iter().find(|fact| !MAY_DIFFER.contains(&fact.as_str()))
    {
        let fix = format!("{fact:?} is not one of: {}", MAY_DIFFER.join(", "));
        return Err(fault(&["may_differ"], fix));
    }
    let metric = written.metric.unwrap_or(Metric::SloAttainment);
    let arms = arms(written.arms, &written.control, &offering)?;
    if metric == Metric::Feedback && arms.iter().any(|arm| arm.max_copies.is_some()) {
        return Err(fault(&["metric"], "no client sees a shadow's replies; split by shares"));
    }
    Ok(Experiment {
        name: name.into(),
        model: model.map_or(plain(&written.model), |it| &it.name).into(),
        arms,
        tenants: written.tenants,
        salt: written.salt.unwrap_or_else(|| name.into()),
        metric,
        margin: written.margin.unwrap_or(if metric == Metric::SloAttainment { 0.01 } else { 0.05 }),
        may_differ: written.may_differ,
        guardrail: written.guardrail,
    })
}

fn arms(
    written: BTreeMap<String, WrittenArm>,
    control: &str,
    offering: &[&str],
) -> Result<Vec<Arm>, Fault> {
    let has_shadow = written.values().any(|arm| arm.shadow.is_some());
    if !(2..=MAX_ARMS).contains(&written.len()) {
        return Err(fault(&["arms"], format!("write from 2 to {MAX_ARMS} arms")));
    } else if !written.contains_key(control) {
        let known: Vec<_> = written.keys().map(String::as_str).collect();
        return Err(fault(&["control"], format!("no such arm; {}", suggest(control, &known))));
    } else if has_shadow && (written.len() > 2 || written[control].shadow.is_some()) {
        return Err(fault(&["arms"], "a shadow experiment has two: the control, and the shadow"));
    }
    let mut arms: Vec<Arm> = Vec::new();
    for (name, arm) in written {
        let at = |key: &str, fix: &str| Err(fault(&["arms", &name, key], fix));
        if !is_name(&name) || !name.is_ascii() {
            let fix = "the name goes into a header; use printable ASCII characters";
            return Err(fault(&["arms", &name], fix));
        } else if arm.backends.is_empty() {
            return at("backends", "name at least one backend");
        }
        for backend in &arm.backends {
            if let Some(other) = arms.iter().find(|other| other.backends.contains(backend)) {
                let fix = format!("{:?} has {backend:?} too; give each arm its own", other.name);
                return at("backends", &fix);
            } else if !offering.contains(&backend.as_str()) {
                let hint = suggest(backend, offering);
                return at("backends", &format!("the model has no backend {backend:?}; {hint}"));
            }
        }
        let share = match (arm.share, arm.shadow) {
            (_, None) if arm.max_concurrency.is_some() => {
                return at("max_concurrency", "only a shadow has this; set slots on the backend");
            }
            (Some(share), None) | (None, Some(share)) => share,
            (None, None) if has_shadow => 1.0,
            _ => return at("share", "write one of share and shadow"),
        };
        let max_copies = arm.shadow.map(|_| arm.max_concurrency.unwrap_or(DEFAULT_COPIES));
        arms.push(Arm { name: name.into(), backends: arm.backends, share, max_copies });
    }
    arms.sort_by_key(|arm| *arm.name != *control);
    let total: f64 = arms.iter().filter(|it| it.max_copies.is_none()).map(|it| it.share).sum();
    if (total - 1.0).abs() > SHARE_SLACK {
        return Err(fault(&["arms"], format!("the shares add up to {total:.3}; make that 1")));
    }
    if arms[0].share == 0.0 {
        let fix = "the control needs a share above zero; to give another arm all the traffic, run \
            tailwise admin promote";
        return Err(fault(&["arms", control, "share"], fix));
    }
    arms.iter_mut().filter(|it| it.max_copies.is_none()).for_each(|arm| arm.share /= total);
    Ok(arms)
}

pub(crate) fn fraction<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let number = f64::deserialize(input).ok().filter(|it| (0.0..=1.0).contains(it));
    let fix = || D::Error::custom("write a number from 0 to 1, such as 0.2, without quotes");
    number.map(Some).ok_or_else(fix)
}

fn default_guardrail() -> Option<f64> {
    Some(DEFAULT_GUARDRAIL)
}

fn guardrail<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Guardrail {
        Excess(f64),
        Word(String),
    }

    match Guardrail::deserialize(input) {
        Ok(Guardrail::Excess(share @ 0.0..1.0)) => Ok(Some(share)),
        Ok(Guardrail::Word(word)) if word == "off" => Ok(None),
        _ => Err(D::Error::custom("write a number from 0 to under 1, such as 0.1, or \"off\"")),
    }
}
