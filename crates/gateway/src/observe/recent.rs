//! What is remembered of the latest requests, in bounded memory.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use tailwise_core::signs::Reading;

/// A key is remembered for at least this many later ones, and at most twice as many.
const GENERATION_KEYS: usize = 28_000;
/// Few enough that a backend that breaks after a long good run soon shows it.
const MAX_READINGS: usize = 256;
/// A backend that gets no traffic is not judged by older replies than this.
const MAX_READING_AGE: Duration = Duration::from_hours(6);

/// A map from hashes that forgets the oldest.
pub(crate) struct Recent<V> {
    newer: HashMap<u64, V>,
    older: HashMap<u64, V>,
}

/// Those of the latest conversations.
#[derive(Default)]
pub(crate) struct Readings(VecDeque<(Instant, Reading)>);

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

impl<V> Recent<V> {
    /// Returns whether the key is new.
    pub fn insert(&mut self, key: u64, value: V) -> bool {
        if self.newer.len() >= GENERATION_KEYS {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(key, value).is_none() && !self.older.contains_key(&key)
    }

    pub fn get(&self, key: u64) -> Option<&V> {
        self.newer.get(&key).or_else(|| self.older.get(&key))
    }
}

impl Readings {
    pub fn push(&mut self, reading: Reading) {
        if self.0.len() == MAX_READINGS {
            self.0.pop_front();
        }
        self.0.push_back((Instant::now(), reading));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Reading> {
        let stale = self.0.partition_point(|(at, _)| at.elapsed() > MAX_READING_AGE);
        self.0.range(stale..).map(|(_, reading)| reading)
    }
}
