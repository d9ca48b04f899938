//! Keeps label values apart that differ only in their backslashes.
//!
//! The exporter takes a backslash before a quote or another backslash for an escape that has already
//! been made. So each is doubled first, and then comes out escaped once.

use std::borrow::Cow;

use metrics::{
    Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit,
};

pub(super) struct Escaping<'a, R>(pub &'a R);

fn escaped(key: &Key) -> Cow<'_, Key> {
    if key.labels().all(|label| !label.value().contains('\\')) {
        return Cow::Borrowed(key);
    }
    let escape =
        |label: &Label| Label::new(label.key().to_owned(), label.value().replace('\\', r"\\"));
    let labels: Vec<_> = key.labels().map(escape).collect();
    Cow::Owned(Key::from_parts(key.name().to_owned(), labels))
}

impl<R: Recorder> Recorder for Escaping<'_, R> {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.0.describe_counter(name, unit, help);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.0.describe_gauge(name, unit, help);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.0.describe_histogram(name, unit, help);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        self.0.register_counter(&escaped(key), metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.0.register_gauge(&escaped(key), metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.0.register_histogram(&escaped(key), metadata)
    }
}
