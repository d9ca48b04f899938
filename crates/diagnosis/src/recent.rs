//! The last requests of each model on each backend, gathered from records.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use foldhash::HashMap;
use tailwise_core::{EngineKind, EngineState, Labels, Record};

use crate::{Observation, Preemptions, Subject};

/// Further pairs of a backend and a model are not diagnosed. Each takes about 100 KiB.
const MAX_SUBJECTS: usize = 1024;

/// Records may come in any order. One that is older than all that are kept costs one look-up.
pub struct Recent {
    limit: usize,
    subjects: usize,
    /// By backend, and then by model.
    windows: HashMap<Arc<str>, HashMap<Arc<str>, Window>>,
}

/// The engine, the labels and the state are those of the last request to end.
struct Window {
    engine: EngineKind,
    labels: Option<Arc<Labels>>,
    state: EngineState,
    /// By their ends.
    entries: VecDeque<Entry>,
}

struct Entry {
    request: Observation,
    preemptions: u32,
    kv_usage: Option<f32>,
}

impl Default for Recent {
    fn default() -> Self {
        Self::new(Self::REQUESTS)
    }
}

impl Recent {
    /// How many requests of a model on a backend are kept by default.
    pub const REQUESTS: usize = 1024;

    pub fn new(limit: usize) -> Self {
        Self { limit, subjects: 0, windows: HashMap::default() }
    }

    pub fn add(&mut self, record: &Record) {
        let Some((backend, request)) = record.backend.as_ref().zip(Observation::of(record)) else {
            return;
        };
        let model = record.model.as_deref().unwrap_or_default();
        if let Some(window) = self.windows.get_mut(backend).and_then(|it| it.get_mut(model)) {
            window.add(record, request, self.limit);
        } else if self.subjects < MAX_SUBJECTS {
            self.subjects += 1;
            let mut window = Window {
                engine: EngineKind::Generic,
                labels: None,
                state: EngineState::default(),
                entries: VecDeque::new(),
            };
            window.add(record, request, self.limit);
            self.windows.entry(backend.clone()).or_default().insert(model.into(), window);
        }
    }

    /// Forgets the requests that ended before `time`, and all those of the backends that fail `keep`.
    pub fn retain(&mut self, time: SystemTime, keep: impl Fn(&str) -> bool) {
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        self.windows.retain(|backend, models| {
            models.retain(|_, window| {
                while window.entries.pop_front_if(|entry| entry.request.ended < time).is_some() {}
                !window.entries.is_empty()
            });
            !models.is_empty() && keep(backend)
        });
        self.subjects = self.windows.values().map(|models| models.len()).sum();
    }

    pub fn subject(&self, backend: &str, model: &str) -> Option<Subject> {
        let (backend, models) = self.windows.get_key_value(backend)?;
        let (model, window) = models.get_key_value(model)?;
        let entries = window.entries.iter();
        let usages = entries.clone().filter_map(|entry| entry.kv_usage);
        Some(Subject {
            backend: backend.clone(),
            model: model.clone(),
            engine: window.engine,
            labels: window.labels.clone(),
            state: window.state,
            preemptions: Some(Preemptions {
                count: entries.clone().map(|entry| u64::from(entry.preemptions)).sum(),
                requests: entries.len() as u64,
                kv_usage_peak: usages.reduce(f32::max).map(f64::from),
            }),
            requests: entries.map(|entry| entry.request).collect(),
        })
    }

    /// By backend, and then by model.
    pub fn subjects(&self) -> Vec<Subject> {
        let names = self
            .windows
            .iter()
            .flat_map(|(backend, models)| models.keys().map(move |model| (backend, model)));
        let mut names: Vec<_> = names.collect();
        names.sort_unstable();
        names.into_iter().filter_map(|(backend, model)| self.subject(backend, model)).collect()
    }
}

impl Window {
    fn add(&mut self, record: &Record, request: Observation, limit: usize) {
        let is_later = |entry: &Entry| entry.request.ended > request.ended;
        if self.entries.len() >= limit {
            if self.entries.front().is_none_or(is_later) {
                return;
            }
            self.entries.pop_front();
        }
        let (state, mut place) = (record.engine_state, self.entries.len());
        if self.entries.back().is_some_and(is_later) {
            place = self.entries.partition_point(|entry| !is_later(entry));
            // A request that had to load its model was not told where the model would be.
            self.state.on_gpu = self.state.on_gpu.or(state.on_gpu);
        } else {
            self.engine = record.engine.unwrap_or(EngineKind::Generic);
            self.labels.clone_from(&record.labels);
            self.state = EngineState { on_gpu: state.on_gpu.or(self.state.on_gpu), ..state };
        }
        let (preemptions, kv_usage) =
            (state.preemptions.unwrap_or(0), state.kv_usage.map(|usage| usage as f32));
        self.entries.insert(place, Entry { request, preemptions, kv_usage });
    }
}
