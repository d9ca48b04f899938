//! What has happened to the gateway and its fleet since it started.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

/// Past this, the oldest are forgotten.
const MAX_EVENTS: usize = 1000;

#[derive(Default)]
pub(crate) struct Events(Mutex<VecDeque<Event>>);

#[derive(Clone, Serialize, ToSchema)]
pub struct Event {
    /// Counts from 1, when the gateway starts.
    number: u64,
    /// In seconds since 1970.
    at: f64,
    kind: Kind,
    /// The backend that it is about.
    backend: Option<Arc<str>>,
    text: String,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = EventKind)]
pub(crate) enum Kind {
    Started,
    Reloaded,
    ReloadFailed,
    SloFailing,
    SloRecovered,
    Up,
    Down,
    Ejected,
    Drained,
    Removed,
    Slowed,
    UsualSpeed,
    ArmStopped,
    ArmResumed,
    NewEpoch,
}

impl Events {
    pub fn add(&self, kind: Kind, backend: Option<&Arc<str>>, text: String) {
        let (at, mut events) = (unix_seconds(SystemTime::now()), self.0.lock());
        let number = events.back().map_or(1, |last| last.number + 1);
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(Event { number, at, kind, backend: backend.cloned(), text });
    }

    pub fn reloaded(&self, trigger: &str, result: &Result<(), String>) {
        let (kind, text) = match result {
            Ok(()) => (Kind::Reloaded, format!("The config was reloaded ({trigger}).")),
            Err(cause) => {
                (Kind::ReloadFailed, format!("A reload failed, so the old config runs: {cause}"))
            }
        };
        self.add(kind, None, text);
    }

    /// The newest first; with `backend`, only those about it.
    pub fn latest(&self, backend: Option<&str>) -> Vec<Event> {
        let is_wanted = |event: &&Event| backend.is_none() || event.backend.as_deref() == backend;
        self.0.lock().iter().rev().filter(is_wanted).cloned().collect()
    }
}

/// To the millisecond.
pub(crate) fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}
