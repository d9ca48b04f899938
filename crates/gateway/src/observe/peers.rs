//! Watches for a backend that answers unlike the others of its model.

use std::collections::BTreeMap;
use std::sync::Arc;

use metrics::gauge;
use parking_lot::Mutex;
use tailwise_core::signs::{Reading, outliers};
use tailwise_core::{Record, Sign};

use super::{Readings, Recent};
use crate::snapshot::Snapshot;

/// Of one model. A scrape drops those that have gone.
const MAX_BACKENDS: usize = 1024;

#[derive(Default)]
pub(crate) struct Peers(Mutex<State>);

#[derive(Default)]
struct State {
    /// A conversation stays with its backend, so only its first request there counts. With later
    /// ones, a client could pick the backend that gets its bad prompts.
    seen: Recent<()>,
    /// By model, then by backend.
    pools: BTreeMap<Arc<str>, BTreeMap<Arc<str>, Readings>>,
}

impl Peers {
    pub(super) fn observe(&self, record: &Record) {
        let Record { model: Some(model), backend: Some(backend), server, conversation, .. } =
            record
        else {
            return;
        };
        let State { seen, pools } = &mut *self.0.lock();
        let is_first = conversation.zip(*server).is_none_or(|(own, at)| seen.insert(own ^ at, ()));
        if let Some(reading) = is_first.then(|| Reading::in_pool(record)).flatten() {
            let pool = pools.entry(model.clone()).or_default();
            if pool.len() < MAX_BACKENDS || pool.contains_key(backend) {
                pool.entry(backend.clone()).or_default().push(reading);
            }
        }
    }

    /// Sets the gauges of a scrape.
    pub fn report(&self, snapshot: &Snapshot) {
        let mut copies = Vec::new();
        for (model, pool) in &mut self.0.lock().pools {
            pool.retain(|backend, _| snapshot.backend_named(backend).is_some());
            let members =
                pool.iter().map(|(name, it)| (name.clone(), it.iter().copied().collect()));
            copies.extend((pool.len() > 1).then(|| (model.clone(), members.unzip())));
        }
        for (model, (backends, readings)) in copies {
            report_pool(&model, backends, readings);
        }
    }
}

fn report_pool(model: &Arc<str>, backends: Vec<Arc<str>>, readings: Vec<Vec<Reading>>) {
    let outliers = outliers(&readings);
    for (member, backend) in backends.into_iter().enumerate() {
        for sign in Sign::FAULTS.into_iter().chain([Sign::PromptCount]) {
            let differs = outliers.iter().any(|it| it.member == member && it.contrast.sign == sign);
            let labels = [
                ("model", model.clone()),
                ("backend", backend.clone()),
                ("sign", sign.as_str().into()),
            ];
            gauge!("tailwise_backend_unlike_peers", &labels).set(f64::from(differs));
        }
    }
}
