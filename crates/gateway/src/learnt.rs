//! Keeps what the scheduler has learnt in `learnt.json`, so that a restart does not start cold.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailwise_scheduler::{Knowledge, Learnt, PoolId};

use crate::Gateway;
use crate::backend::Backend;

const VERSION: u32 = 1;
const SAVE_PERIOD: Duration = Duration::from_secs(10);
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
#[derive(Clone, PartialEq, Deserialize, Serialize)]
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
}

pub(crate) struct Store {
    /// `None` if the file there is not this version's to replace.
    path: Option<PathBuf>,
    entries: Mutex<Vec<Entry>>,
    /// The last write failed. The lock keeps writes apart.
    failing: Mutex<bool>,
    unsaved: AtomicBool,
}

impl Store {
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
            unsaved: AtomicBool::new(false),
        }
    }

    pub fn restore(&self, gateway: &Gateway, backend: &Backend, pool: PoolId, model: &str) {
        let key = key(backend, model);
        let Some(entry) =
            self.entries.lock().iter().find(|it| Some(&it.key) == key.as_ref()).cloned()
        else {
            return;
        };
        if gateway
            .dispatcher
            .with(|scheduler, _| scheduler.restore(backend.id, pool, &entry.learnt))
        {
            tracing::info!(
                backend = &*backend.name,
                model,
                samples = entry.learnt.samples,
                "restored its learnt speed"
            );
        }
    }

    pub fn note(&self, gateway: &Gateway) {
        for backend in gateway.live().backends() {
            for Learnt { model, knowledge, .. } in gateway.learnt_about(backend) {
                let Some(key) = key(backend, &model) else { continue };
                self.update(Entry { key, learnt: knowledge });
            }
        }
    }

    /// Blocks on the disk.
    pub fn save(&self, gateway: &Gateway) {
        let Some(path) = &self.path else { return };
        let mut failing = self.failing.lock();
        self.note(gateway);
        if self.unsaved.swap(false, Ordering::Relaxed) || *failing {
            let file = File { version: VERSION, entries: self.entries.lock().clone() };
            let written = write(path, &file);
            if let (Err(error), false) = (&written, *failing) {
                tracing::warn!(?path, %error, "cannot save the learnt speeds");
            }
            *failing = written.is_err();
        }
    }

    fn update(&self, entry: Entry) {
        let mut entries = self.entries.lock();
        if !entries.contains(&entry) {
            entries.retain(|other| other.key != entry.key);
            entries.insert(0, entry);
            entries.truncate(MAX_ENTRIES);
            self.unsaved.store(true, Ordering::Relaxed);
        }
    }
}

pub(crate) async fn keep_saving(gateway: Arc<Gateway>) {
    loop {
        tokio::time::sleep(SAVE_PERIOD).await;
        let gateway = gateway.clone();
        let _ = tokio::task::spawn_blocking(move || gateway.learnt.save(&gateway)).await;
    }
}

fn key(backend: &Backend, model: &str) -> Option<Key> {
    let facts = backend.seen.facts.read();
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
    let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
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

fn write(path: &Path, file: &File) -> io::Result<()> {
    tailwise_store::replace_file(path, &serde_json::to_vec(file)?)
}
