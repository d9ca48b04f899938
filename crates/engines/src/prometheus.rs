//! Picks a few gauges out of a Prometheus page.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Fetch, ProbeError};

#[derive(Default)]
pub(crate) struct Metrics {
    path: String,
    text: String,
}

impl Metrics {
    pub async fn fetch(server: &impl Fetch, path: &str) -> Result<Self, ProbeError> {
        let page = server.fetch(path, None).await?;
        match page.status {
            200 => Ok(Self {
                path: path.into(),
                text: String::from_utf8_lossy(&page.body).into_owned(),
            }),
            status => Err(ProbeError::Status(path.into(), status)),
        }
    }

    /// Without the series whose labels fail `keep`.
    pub fn only(self, keep: impl Fn(&str) -> bool) -> Self {
        Self { text: self.text.split_inclusive('\n').filter(|line| keep(line)).collect(), ..self }
    }

    /// A page for each number that the label has, with the series that have it.
    pub fn split_by(&self, label: &str) -> BTreeMap<u32, Self> {
        let mut pages = BTreeMap::new();
        for line in self.text.split_inclusive('\n') {
            let labels = line.split_once('{').and_then(|(_, rest)| rest.rsplit_once('}'));
            if let Some(number) = labels.and_then(|(labels, _)| number_of(labels, label)) {
                let empty = || Self { path: self.path.clone(), text: String::new() };
                pages.entry(number).or_insert_with(empty).text.push_str(line);
            }
        }
        pages
    }

    /// The numbers that a label has in a metric's series.
    pub fn numbers_in(&self, metric: &str, label: &str) -> BTreeSet<u32> {
        self.series(metric).filter_map(|(labels, _)| number_of(labels, label)).collect()
    }

    /// The labels and the value of each series of a metric.
    fn series<'a>(&'a self, metric: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.text.lines().filter_map(move |line| {
            // Some exporters write the colon as an underscore.
            let rest = match metric.split_once(':') {
                Some((engine, name)) => {
                    line.strip_prefix(engine)?.strip_prefix([':', '_'])?.strip_prefix(name)?
                }
                None => line.strip_prefix(metric)?,
            };
            match rest.strip_prefix('{') {
                Some(labelled) => labelled.rsplit_once('}'),
                None => rest.starts_with(' ').then_some(("", rest)),
            }
        })
    }

    pub fn values<'a>(&'a self, metric: &'a str) -> impl Iterator<Item = f64> {
        let values = self.series(metric).filter_map(|(_, rest)| rest.split_whitespace().next());
        values.filter_map(|value| value.parse().ok()).filter(|value: &f64| value.is_finite())
    }

    /// The sum over all series, one for each data-parallel rank.
    pub fn total(&self, metric: &str) -> Result<u32, ProbeError> {
        let sum = self.values(metric).reduce(|a, b| a + b);
        sum.map(|sum| sum as u32).ok_or(ProbeError::Unexpected(self.path.clone()))
    }

    pub fn highest(&self, metric: &str) -> Option<f64> {
        self.values(metric).reduce(f64::max)
    }

    /// The highest of the series that have this `label="value"`.
    pub fn highest_with(&self, metric: &str, pair: &str) -> Option<f64> {
        let series = self.series(metric).filter(|(labels, _)| labels.contains(pair));
        series.filter_map(|(_, rest)| rest.split_whitespace().next()?.parse().ok()).reduce(f64::max)
    }

    pub fn count(&self, metric: &str) -> u32 {
        self.series(metric).count() as u32
    }

    pub fn label<'a>(&'a self, metric: &'a str, label: &str) -> Option<&'a str> {
        value_of(self.series(metric).next()?.0, label)
    }
}

fn value_of<'a>(labels: &'a str, label: &str) -> Option<&'a str> {
    let value =
        |pair: &'a str| pair.trim().strip_prefix(label)?.strip_prefix("=\"")?.strip_suffix('"');
    labels.split(',').find_map(value)
}

fn number_of(labels: &str, label: &str) -> Option<u32> {
    value_of(labels, label)?.parse().ok()
}
