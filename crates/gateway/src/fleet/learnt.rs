//! Keeps what the scheduler has learnt in `learnt.json`, so that a restart does not start cold.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailwise_router::Router;
use tailwise_scheduler::{Knowledge, Learnt, PoolId};

use crate::snapshot::{Backend, Snapshot};

const VERSION: u32 = 1;
/// Past this, the entries that have gone longest without change are dropped.
const MAX_ENTRIES: usize = 4096;

#[derive(Deserialize, Serialize)]
struct File {
    version: u32,
    /// The most recently changed first.
    #[serde(default)]
    entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Entry {
    #[serde(flatten)]
    key: Key,
    #[serde(with = "Stored")]
    learnt: Knowledge,
}

/// A new engine version or model starts afresh.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize, Serialize)]
struct Key {
    backend: String,
    engine: String,
    engine_version: Option<String>,
    model: String,
}

/// The field names of the file's format.
#[derive(Deserialize, Serialize)]
#[serde(remote = "Knowledge")]
struct Stored {
    samples: u32,
    seconds: Vec<f64>,
    error: f64,
    step_tokens: f64,
    tokens_per_chunk: f64,
    cache_scale: f64,
    slots: u32,
    token_weights: Vec<f64>,
    replies_longer: Vec<f64>,
    mean_reply: f64,
    /// Earlier releases do not write it, and skip it when they read.
    #[serde(default)]
    has_timed_prefill: Option<bool>,
}

pub(super) struct LearntFile {
    /// `None` if the file there is not this version's to replace.
    path: Option<PathBuf>,
    entries: Mutex<Vec<Entry>>,
    /// The last write failed. The lock keeps writes apart.
    failing: Mutex<bool>,
    /// The entries that have changed since the last write.
    unsaved: Mutex<HashSet<Key>>,
}

impl LearntFile {
    /// Whatever is wrong with the file, the gateway starts: it only has to learn again.
    pub fn open(data_dir: &Path) -> Self {
        let path = data_dir.join("learnt.json");
        let (entries, is_ours) = read(&path).unwrap_or_else(|error| {
            let kept_as = path.with_extension("json.damaged");
            tracing::warn!(?path, ?kept_as, %error, "cannot read the learnt speeds; learning them anew");
            (Vec::new(), std::fs::rename(&path, kept_as).is_ok())
        });
        Self {
            path: is_ours.then_some(path),
            entries: Mutex::new(entries),
            failing: Mutex::new(false),
            unsaved: Mutex::default(),
        }
    }

    pub fn restore(&self, router: &Router, backend: &Backend, pool: PoolId, model: &str) {
        let Some(key) = key(backend, model) else { return };
        let entry = self.entries.lock().iter().find(|entry| entry.key == key).cloned();
        let Some(Entry { learnt, .. }) = entry else { return };
        if router.apply(|update| update.restore(backend.id, pool, &learnt)) {
            let (backend, samples) = (&*backend.name, learnt.samples);
            tracing::info!(backend, model, samples, "restored its learnt speed");
        }
    }

    /// Takes in what the router knows now.
    pub fn note(&self, snapshot: &Snapshot, router: &Router) {
        for backend in snapshot.backends() {
            for Learnt { model, knowledge, .. } in router.status().learnt(backend.id) {
                let Some(key) = key(backend, &model) else { continue };
                self.update(Entry { key, learnt: knowledge });
            }
        }
    }

    /// Blocks on the disk.
    pub fn save(&self) {
        let Some(path) = &self.path else { return };
        let mut failing = self.failing.lock();
        let unsaved = std::mem::take(&mut *self.unsaved.lock());
        if unsaved.is_empty() {
            return;
        }
        let entries = self.entries.lock().clone();
        let written = write(path, entries, &unsaved);
        if let Err(error) = &written {
            self.unsaved.lock().extend(unsaved);
            if !*failing {
                tracing::warn!(?path, %error, "cannot save the learnt speeds");
            }
        }
        *failing = written.is_err();
    }

    fn update(&self, entry: Entry) {
        let mut entries = self.entries.lock();
        if !entries.contains(&entry) {
            entries.retain(|other| other.key != entry.key);
            let key = entry.key.clone();
            entries.insert(0, entry);
            entries.truncate(MAX_ENTRIES);
            let mut unsaved = self.unsaved.lock();
            if unsaved.len() < MAX_ENTRIES {
                unsaved.insert(key);
            }
        }
    }
}

fn key(backend: &Backend, model: &str) -> Option<Key> {
    let facts = backend.server.facts.read();
    let facts = facts.as_ref()?;
    Some(Key {
        backend: backend.name.to_string(),
        engine: facts.engine.to_string(),
        engine_version: facts.version.clone(),
        model: model.to_owned(),
    })
}

/// The entries, and whether the file may be replaced.
fn read(path: &Path) -> io::Result<(Vec<Entry>, bool)> {
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok((Vec::new(), true)),
        text => text?,
    };
    let json: serde_json::Value = serde_json::from_str(&tailwise_core::without_bom(&text))?;
    if let Some(version) = json["version"].as_u64().filter(|version| *version > VERSION.into()) {
        tracing::warn!(
            ?path,
            version,
            "the learnt speeds are from a newer release; leaving them alone"
        );
        return Ok((Vec::new(), false));
    }
    Ok((File::deserialize(json)?.entries, true))
}

/// Keeps what other gateways on this folder have written meanwhile.
fn write(path: &Path, own: Vec<Entry>, changed: &HashSet<Key>) -> io::Result<()> {
    let _lock = tailwise_store::lock_folder(&path.with_file_name(".")).map_err(io::Error::other)?;
    let (stored, true) = read(path).unwrap_or((Vec::new(), true)) else { return Ok(()) };
    let (newer, older): (Vec<_>, Vec<_>) =
        own.into_iter().partition(|entry| changed.contains(&entry.key));
    let mut seen = HashSet::new();
    let entries = newer.into_iter().chain(stored).chain(older);
    let entries =
        entries.filter(|entry| seen.insert(entry.key.clone())).take(MAX_ENTRIES).collect();
    tailwise_store::replace_file(path, &serde_json::to_vec(&File { version: VERSION, entries })?)
}
