use std::borrow::Borrow;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::SystemTime;

use serde::Serialize;
use tailwise_core::Record;
use tailwise_journal::{Query, Reader};

use crate::key::Value;
use crate::tally::Tally;
use crate::{Error, Key, Row, table};

/// Serializes as the JSON of `tailwise report`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub total: Row,
    /// Sorted by their keys. Empty if no key was given.
    pub groups: Vec<Row>,
}

impl Report {
    /// A group takes several KiB, however few requests it has.
    pub const MAX_GROUPS: usize = 20_000;

    /// Covers the requests in these folders' journals that arrived at `since` or later. A journal
    /// or a key that is named twice counts once.
    pub fn build(
        data_dirs: &[impl AsRef<Path>],
        by: &[Key],
        since: Option<SystemTime>,
    ) -> Result<Self, Error> {
        let mut groups = Groups::new(by);
        let mut journals = HashSet::new();
        for data_dir in data_dirs {
            let reader = Reader::open(data_dir.as_ref())?;
            if journals.insert(reader.path().to_owned()) {
                for record in reader.records(Query { since, prefix_hashes: false })? {
                    groups.add(&record?)?;
                }
            }
        }
        Ok(groups.finish())
    }

    /// Covers records that are already in hand.
    pub fn from_records(
        records: impl IntoIterator<Item = impl Borrow<Record>>,
        by: &[Key],
    ) -> Result<Self, Error> {
        let mut groups = Groups::new(by);
        records.into_iter().try_for_each(|record| groups.add(record.borrow()))?;
        Ok(groups.finish())
    }

    /// Plain text for a terminal, ending in a newline.
    pub fn to_table(&self) -> String {
        table::render(self)
    }
}

struct Groups {
    by: Vec<Key>,
    tallies: BTreeMap<Vec<Value>, Tally>,
    /// The current record's values, kept to save an allocation for each record.
    values: Vec<Value>,
}

impl Groups {
    fn new(keys: &[Key]) -> Self {
        let mut by = Vec::new();
        for key in keys {
            if !by.contains(key) {
                by.push(*key);
            }
        }
        Self { by, tallies: BTreeMap::new(), values: Vec::new() }
    }

    fn add(&mut self, record: &Record) -> Result<(), Error> {
        self.values.clear();
        self.values.extend(self.by.iter().map(|key| key.value_of(record)));
        if let Some(tally) = self.tallies.get_mut(&self.values) {
            tally.add(record);
        } else if self.tallies.len() < Report::MAX_GROUPS {
            self.tallies.entry(self.values.clone()).or_default().add(record);
        } else {
            return Err(Error::TooManyGroups);
        }
        Ok(())
    }

    /// The total takes over each group's samples in turn, so that none is held twice.
    fn finish(self) -> Report {
        let (mut total, mut groups) = (Tally::default(), Vec::new());
        for (values, mut tally) in self.tallies {
            if !self.by.is_empty() {
                let keys = self.by.iter().copied().zip(values.iter().map(Value::label));
                groups.push(tally.row(keys.collect()));
            }
            total.absorb(tally);
        }
        Report { total: total.row(Vec::new()), groups }
    }
}
