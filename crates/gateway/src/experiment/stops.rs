//! Keeps the replicas agreed on which arms are stopped, through a note in Redis for each arm,
//! and on the rollouts, through one note for all.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailwise_cluster::Cluster;
use tailwise_store::state::Stop;
use xxhash_rust::xxh3::xxh3_64;

use super::Experiments;
use super::running::now;
use crate::fleet::CONTROL;

const PERIOD: Duration = Duration::from_millis(500);
const ROLLOUTS_NOTE: &str = "rollouts";

#[derive(Clone)]
pub(super) struct SharedStops {
    experiments: Arc<Experiments>,
    cluster: Arc<Cluster>,
    /// Whether each arm was stopped when this replica and Redis last agreed, by its note's name.
    agreed: HashMap<String, bool>,
}

#[derive(Deserialize, Serialize)]
struct Note {
    /// In seconds since 1970.
    at: u64,
    stop: Option<Stop>,
}

impl SharedStops {
    pub fn new(experiments: Arc<Experiments>, cluster: Arc<Cluster>) -> Self {
        Self { experiments, cluster, agreed: HashMap::new() }
    }

    pub async fn keep_synchronising(mut self) {
        loop {
            tokio::time::sleep(PERIOD).await;
            self.synchronise().await;
        }
    }

    pub async fn synchronise(&mut self) {
        self.synchronise_stops().await;
        self.synchronise_rollouts().await;
    }

    /// Two replicas may write the note at once. The one that lost finds that out the next time.
    async fn synchronise_rollouts(&self) {
        let Some(notes) = self.cluster.read_notes(&[ROLLOUTS_NOTE.into()]).await else { return };
        let note = notes.into_iter().flatten().next().unwrap_or_default();
        let shared = serde_json::from_str(&note).unwrap_or_default();
        let merged = self.experiments.merge_rollouts(&shared);
        if merged != shared {
            let text = serde_json::to_string(&merged).unwrap_or_default();
            self.cluster.write_note(ROLLOUTS_NOTE, &text).await;
        }
    }

    /// Whichever side has changed since they last agreed wins.
    async fn synchronise_stops(&mut self) {
        let (mut names, mut arms) = (Vec::new(), Vec::new());
        for (spec, log) in self.experiments.in_force() {
            for arm in &spec.arms[CONTROL + 1..] {
                let key = xxh3_64(format!("{}\n{}", spec.name, arm.name).as_bytes());
                names.push(format!("arm:{key:x}"));
                arms.push((
                    spec.name.clone(),
                    arm.name.clone(),
                    log.stopped.get(&*arm.name).cloned(),
                ));
            }
        }
        self.agreed.retain(|name, _| names.contains(name));
        if names.is_empty() {
            return;
        }
        let Some(notes) = self.cluster.read_notes(&names).await else { return };
        for ((name, (experiment, arm, own)), note) in names.into_iter().zip(arms).zip(notes) {
            let note = note.and_then(|text| serde_json::from_str::<Note>(&text).ok());
            let mut is_stopped = own.is_some();
            let is_own_newer = match (self.agreed.get(&name), &note) {
                (Some(agreed), Some(_)) => *agreed != is_stopped,
                (None, Some(note)) => own.as_ref().is_some_and(|stop| stop.at > note.at),
                (agreed, None) => is_stopped || agreed == Some(&true),
            };
            if is_own_newer {
                let text =
                    serde_json::to_string(&Note { at: now(), stop: own }).unwrap_or_default();
                if !self.cluster.write_note(&name, &text).await {
                    continue;
                }
            } else if let Some(Note { stop, .. }) =
                note.filter(|note| note.stop.is_some() != is_stopped)
            {
                is_stopped = stop.is_some();
                self.experiments.follow_replica(&experiment, &arm, stop);
            }
            self.agreed.insert(name, is_stopped);
        }
    }
}
