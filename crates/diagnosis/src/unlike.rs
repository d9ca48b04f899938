//! Whether the backends of one model state the same chat template and sampling defaults.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use tailwise_core::EngineKind;

use crate::{Fault, Finding};

/// The sampling fields of a request that Ollama's OpenAI routes do not drop.
const OLLAMA_TAKES: [&str; 5] =
    ["temperature", "top_p", "presence_penalty", "frequency_penalty", "stop"];
/// These only cut unlikely tokens, so they change nothing at temperature 0.
const TRUNCATIONS: [&str; 3] = ["top_k", "top_p", "min_p"];

/// The sampling defaults that an engine states, by the names that a request would use, such as
/// `temperature`, `top_k` and `stop`. What it leaves to its built-in defaults is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sampling(pub BTreeMap<String, String>);

/// What a backend states of how it prompts and samples one model.
#[derive(Clone, Debug)]
pub struct Defaults {
    pub backend: Arc<str>,
    pub engine: EngineKind,
    /// A hash, which can be compared only on the same engine: each has its own template language.
    pub template: Option<u64>,
    pub sampling: Option<Sampling>,
}

impl Sampling {
    /// What is in force for a request with these fields, each a name and its value as JSON.
    #[must_use]
    pub fn under(mut self, engine: EngineKind, fields: &[(String, String)]) -> Self {
        let is_taken = |key: &str| engine != EngineKind::Ollama || OLLAMA_TAKES.contains(&key);
        for (key, json) in fields.iter().filter(|(key, _)| is_taken(key)) {
            let value = json.parse::<f32>().map_or_else(|_| json.clone(), |it| it.to_string());
            self.0.insert(key.clone(), value);
        }
        if fields.iter().any(|(key, json)| key == "temperature" && json.parse() == Ok(0.0)) {
            self.0.retain(|key, _| !TRUNCATIONS.contains(&key.as_str()));
        }
        self
    }

    /// Each setting that differs, as in `temperature is 2 against 0.8`. A setting that only one
    /// states is a difference only on the same engine, since built-in defaults are not known.
    pub fn differences(&self, other: &Self, is_same_engine: bool) -> Vec<String> {
        let keys: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        let differs = |key: &String| {
            let both = [self, other].map(|side| side.0.get(key).map(String::as_str));
            let [own, theirs] = both.map(|value| value.unwrap_or("not set"));
            (own != theirs && (is_same_engine || !both.contains(&None)))
                .then(|| format!("{key} is {own} against {theirs}"))
        };
        keys.into_iter().filter_map(differs).collect()
    }
}

/// The findings of each member of a model's pool, in order. A member is held against the peer that
/// most others agree with, or the first of those.
pub fn unlike_defaults(model: &str, pool: &[Defaults]) -> Vec<Vec<Finding>> {
    let templates = outliers(pool, |own, peer| {
        let (ours, theirs) =
            own.template.zip(peer.template).filter(|_| own.engine == peer.engine)?;
        Some((ours != theirs).then(|| format!("its hash is {ours:016x} against {theirs:016x}")))
    });
    let samplings = outliers(pool, |own, peer| {
        let (ours, theirs) = own.sampling.as_ref().zip(peer.sampling.as_ref())?;
        let (is_same_engine, mut keys) = (own.engine == peer.engine, ours.0.keys());
        let differences = ours.differences(theirs, is_same_engine);
        (is_same_engine || keys.any(|key| theirs.0.contains_key(key)))
            .then(|| (!differences.is_empty()).then(|| differences.join(", ")))
    });
    let word = |(own, (template, sampling)): (&Defaults, (Outlier, Outlier))| {
        let template = template.map(|(peer, how)| (Fault::TemplateUnlike(peer), how));
        let sampling = sampling.map(|(peer, how)| (Fault::SamplingUnlike(peer), how));
        let finding = |(fault, how): (Fault, String)| {
            fault.finding(&own.backend, own.engine, format!("For {model}, {how}."))
        };
        template.into_iter().chain(sampling).map(finding).collect()
    };
    pool.iter().zip(templates.into_iter().zip(samplings)).map(word).collect()
}

/// The peer that a member differs from, and how.
type Outlier = Option<(Arc<str>, String)>;

/// `compare` gives `None` if two cannot be compared, and `Some(None)` if they agree.
fn outliers(
    pool: &[Defaults],
    compare: impl Fn(&Defaults, &Defaults) -> Option<Option<String>>,
) -> Vec<Outlier> {
    // Large pools have few distinct members, so only the first of each kind is compared.
    let mut kinds: Vec<(&Defaults, usize)> = Vec::new();
    for member in pool {
        let is_alike = |first: &Defaults| {
            first.engine == member.engine && compare(member, first) == Some(None)
        };
        match kinds.iter_mut().find(|(first, _)| is_alike(first)) {
            Some((_, count)) => *count += 1,
            None if compare(member, member).is_some() => kinds.push((member, 1)),
            None => {}
        }
    }
    kinds.sort_by_key(|(_, count)| Reverse(*count));
    let judge = |member: &Defaults| {
        let is_not_own_kind = |(peer, _): &&(&Defaults, usize)| {
            peer.engine != member.engine || compare(member, peer) != Some(None)
        };
        let mut more_usual = kinds.iter().take_while(is_not_own_kind);
        more_usual.find_map(|(peer, _)| Some((peer.backend.clone(), compare(member, peer)??)))
    };
    pool.iter().map(judge).collect()
}
