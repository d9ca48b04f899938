//! A report's rows: one for each group, and the total.

use std::collections::BTreeMap;
use std::time::SystemTime;

use tailwise_core::Record;
use tailwise_store::journal::{Part, Rollup};

use crate::key::Value;
use crate::sweep::{Levels, Sweep};
use crate::tally::{Tally, ratio};
use crate::{Error, Key, Report, Row};

pub(crate) struct Groups {
    by: Vec<Key>,
    /// Grouped by every key except concurrency, for which the value is [`Value::Absent`].
    groups: BTreeMap<Vec<Value>, Group>,
    /// The current record's values, kept to save an allocation for each record.
    values: Vec<Value>,
}

enum Group {
    Whole(Box<Tally>),
    ByLevel(Sweep),
}

impl Groups {
    /// A key that is named twice counts once.
    pub fn new(keys: &[Key]) -> Self {
        let mut by = Vec::new();
        for key in keys {
            if !by.contains(key) {
                by.push(*key);
            }
        }
        Self { by, groups: BTreeMap::new(), values: Vec::new() }
    }

    /// `arrived_at` is the whole request's, since a part that follows a failed attempt starts later.
    pub fn add(&mut self, part: &Part, arrived_at: SystemTime) -> Result<(), Error> {
        self.with_group(part.record(), arrived_at, |group| match group {
            Group::Whole(tally) => tally.add_part(part),
            Group::ByLevel(sweep) => sweep.add(part.clone(), |_, _| {}),
        })
    }

    /// No rollup is read for groups by concurrency.
    pub fn add_rollup(&mut self, rollup: &Rollup) -> Result<(), Error> {
        self.with_group(&rollup.names, rollup.names.arrived_at, |group| {
            if let Group::Whole(tally) = group {
                tally.add_rollup(rollup);
            }
        })
    }

    fn with_group(
        &mut self,
        record: &Record,
        arrived_at: SystemTime,
        add: impl FnOnce(&mut Group),
    ) -> Result<(), Error> {
        self.values.clear();
        self.values.extend(self.by.iter().map(|key| key.value_of(record, arrived_at)));
        let is_full = self.groups.len() >= Report::MAX_GROUPS;
        add(match self.groups.get_mut(&self.values) {
            Some(group) => group,
            None if is_full => return Err(Error::TooManyGroups),
            None => self.groups.entry(self.values.clone()).or_insert(
                if self.by.contains(&Key::Concurrency) {
                    Group::ByLevel(Sweep::new(Levels::Each))
                } else {
                    Group::Whole(Box::default())
                },
            ),
        });
        Ok(())
    }

    /// The rows, and their total. Samples are moved into that, not copied, to save memory.
    pub fn finish(self) -> Result<(Vec<Row>, Tally), Error> {
        let (mut total, mut rows) = (Tally::default(), BTreeMap::new());
        let keys = |values: &[Value]| {
            self.by.iter().copied().zip(values.iter().map(Value::label)).collect()
        };
        for (mut values, group) in self.groups {
            match group {
                Group::Whole(mut tally) => {
                    if !values.is_empty() {
                        rows.insert(values.clone(), tally.row(keys(&values)));
                    }
                    total.absorb(*tally);
                }
                Group::ByLevel(sweep) => {
                    let place =
                        self.by.iter().position(|key| *key == Key::Concurrency).unwrap_or(0);
                    for (level, mut cell) in sweep.finish(|_, _| {}) {
                        values[place] = if level > 0 { Value::Level(level) } else { Value::Absent };
                        rows.insert(values.clone(), cell.row(keys(&values)));
                        total.absorb(cell.tally);
                    }
                }
            }
            if rows.len() > Report::MAX_GROUPS {
                return Err(Error::TooManyGroups);
            }
        }
        Ok((rows.into_values().collect(), total))
    }
}

/// Gives each row its share among the rows of the same hour, day or month, if all of those have
/// their GPU time.
pub(crate) fn share_gpu_time(rows: &mut [Row]) {
    let time = |row: &Row| -> Vec<_> {
        row.keys.iter().filter(|(key, _)| key.is_time()).map(|(_, time)| time.clone()).collect()
    };
    let mut totals = BTreeMap::new();
    for row in &*rows {
        let total = totals.entry(time(row)).or_insert(Some(0.0));
        *total = total.zip(row.gpu_seconds).map(|(total, more)| total + more);
    }
    for row in rows {
        let total = totals.get(&time(row)).copied().flatten();
        row.gpu_share = row.gpu_seconds.zip(total).and_then(|(own, total)| ratio(own, total));
    }
}
