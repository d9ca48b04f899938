//! The handles of the series that every request adds to, so that each is looked up only once.

use std::collections::HashMap;
use std::sync::Arc;

use metrics::{Counter, Histogram, Label, SharedString, counter, histogram};

type Name = Option<Arc<str>>;

/// By model and backend. It has a handle only for a series that exists, and so the same bound.
#[derive(Default)]
pub(super) struct Handles(HashMap<(Name, Name), Series, foldhash::fast::RandomState>);

/// Those of one model on one backend. A new one is registered with the thread's local recorder.
pub(super) struct Series {
    labels: Vec<Label>,
    /// By name, and the value of the third label.
    counters: Vec<([&'static str; 2], Counter)>,
    histograms: Vec<(&'static str, Histogram)>,
}

impl Handles {
    pub fn of(&mut self, model: &Name, backend: &Name) -> &mut Series {
        self.0.entry((model.clone(), backend.clone())).or_insert_with(|| {
            let label = |key, name: &Name| {
                Label::new(key, name.clone().map_or("".into(), SharedString::from))
            };
            let labels = vec![label("model", model), label("backend", backend)];
            Series { labels, counters: Vec::new(), histograms: Vec::new() }
        })
    }
}

impl Series {
    pub fn counter(
        &mut self,
        name: &'static str,
        key: &'static str,
        value: &'static str,
    ) -> &Counter {
        find_or_add(&mut self.counters, [name, value], || {
            counter!(name, [&self.labels[..], &[Label::new(key, value)]].concat())
        })
    }

    pub fn histogram(&mut self, name: &'static str) -> &Histogram {
        find_or_add(&mut self.histograms, name, || histogram!(name, self.labels.clone()))
    }
}

fn find_or_add<K: PartialEq, V>(list: &mut Vec<(K, V)>, key: K, new: impl FnOnce() -> V) -> &V {
    let at = list.iter().position(|(own, _)| *own == key).unwrap_or(list.len());
    if at == list.len() {
        list.push((key, new()));
    }
    &list[at].1
}
