//! Diagnoses the backends of a config: once for `check`, and over and over while serving.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use tailwise_config::{Backend, Config};
use tailwise_core::EngineState;
use tailwise_diagnosis::{Defaults, Finding, Subject, diagnose, unlike_defaults};
use tailwise_engines::Facts;
use tailwise_scheduler::Health;

use super::{Fleet, served_models, sleep};
use crate::observe::Telemetry;

/// Requests older than this are no evidence.
const EVIDENCE_AGE: Duration = Duration::from_hours(1);
/// Evidence comes and goes with the traffic, so a finding is logged anew only after this long
/// without it.
const LOG_AGAIN_AFTER: Duration = Duration::from_hours(1);

/// The findings of each of `backends`, in order. `observe` adds what was seen of a model on the
/// backend with the given index.
pub(crate) fn findings(
    config: &Config,
    backends: &[(&Backend, &Facts)],
    mut observe: impl FnMut(usize, &mut Subject),
) -> Vec<Vec<Finding>> {
    let (mut owners, mut subjects) = (Vec::new(), Vec::new());
    let mut pools: BTreeMap<String, (Vec<usize>, Vec<Defaults>)> = BTreeMap::new();
    for (index, (backend, facts)) in backends.iter().enumerate() {
        let name: Arc<str> = backend.name.as_str().into();
        for served in served_models::of(config, backend, facts) {
            let (state, listed) =
                (facts.state_of(&served.deployment.model), facts.model(&served.deployment.model));
            let mut subject = Subject {
                backend: name.clone(),
                model: served.public_name.as_str().into(),
                engine: facts.engine,
                labels: Some(backend.labels.clone().into()),
                state: EngineState { slots: backend.slots.or(state.slots), ..state },
                preemptions: None,
                requests: Vec::new(),
            };
            observe(index, &mut subject);
            owners.push(index);
            subjects.push(subject);

            let sampling = listed.and_then(|model| model.sampling.clone());
            let model = config.models.iter().find(|model| model.name == served.public_name);
            let added = model.map_or(&[][..], |model| &model.parameters.defaults);
            let defaults = Defaults {
                backend: name.clone(),
                engine: facts.engine,
                template: listed.and_then(|model| model.template),
                sampling: sampling.map(|stated| stated.under(facts.engine, added)),
            };
            let (members, pool) = pools.entry(served.public_name).or_default();
            members.push(index);
            pool.push(defaults);
        }
    }
    let of_pools = pools.into_iter().flat_map(|(model, (members, pool))| {
        members.into_iter().zip(unlike_defaults(&model, &pool))
    });
    let of_servers = backends.iter().map(|(backend, facts)| sleep::finding(backend, facts));
    let mut all: Vec<Vec<Finding>> = of_servers.map(Vec::from_iter).collect();
    for (index, found) in owners.into_iter().zip(diagnose(&subjects)).chain(of_pools) {
        for finding in found {
            // A fault of the server shows in each of its models.
            if all[index].iter().all(|earlier| earlier.text != finding.text) {
                all[index].push(finding);
            }
        }
    }
    all
}

/// Keeps each server's `findings` up to date, and logs the new ones.
#[derive(Default)]
pub(crate) struct Diagnoser {
    /// The server that each name stood for in the last round.
    identities: HashMap<Arc<str>, u64>,
    /// When each server last had a finding of each kind.
    last_found: HashMap<(u64, &'static str), Instant>,
}

impl Diagnoser {
    /// It takes milliseconds on a large fleet, so it belongs on a blocking thread.
    pub fn run(&mut self, fleet: &Fleet, telemetry: &Telemetry) {
        let snapshot = fleet.snapshot();
        let mut up = Vec::new();
        for backend in snapshot.backends() {
            let facts = backend.server.facts.read().clone();
            match facts.filter(|_| fleet.router.status().health(backend.id) != Health::Down) {
                Some(facts) => up.push((backend, facts)),
                None => backend.server.findings.lock().clear(),
            }
        }
        // A server that was down, or is another one, may have been started with other settings.
        let identities = up.iter().map(|(backend, _)| (backend.name.clone(), backend.identity));
        let before = std::mem::replace(&mut self.identities, identities.collect());
        let is_same = |name: &str| {
            let now = self.identities.get(name);
            now.is_some() && before.get(name).is_none_or(|then| Some(then) == now)
        };
        let recent = &telemetry.recorder.recent;
        recent.lock().retain(SystemTime::now() - EVIDENCE_AGE, is_same);

        let described: Vec<_> = up.iter().map(|(backend, facts)| (&backend.spec, facts)).collect();
        let all = findings(&snapshot.config, &described, |index, subject| {
            let Some(seen) = recent.lock().subject(&subject.backend, &subject.model) else {
                return;
            };
            (subject.requests, subject.preemptions) = (seen.requests, seen.preemptions);
            let unrecorded = up[index].0.server.preemptions.load(Ordering::Relaxed);
            subject.preemptions.iter_mut().for_each(|it| it.count += u64::from(unrecorded));
        });
        self.last_found.retain(|_, at| at.elapsed() < LOG_AGAIN_AFTER);
        for ((backend, _), found) in up.iter().zip(all) {
            for Finding { kind, text, evidence } in &found {
                if self.last_found.insert((backend.identity, kind), Instant::now()).is_none() {
                    tracing::warn!(backend = &*backend.name, kind, evidence, "{text}");
                }
            }
            *backend.server.findings.lock() = found;
        }
    }
}
