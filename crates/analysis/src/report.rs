use std::borrow::Borrow;
use std::collections::BTreeMap;

use serde::Serialize;
use tailwise_core::Record;
use utoipa::ToSchema;

use crate::backends::Backends;
use crate::failover::Part;
use crate::findings::{self, Finding, Misses};
use crate::key::Value;
use crate::selection::end;
use crate::sweep::{Levels, Sweep};
use crate::tally::Tally;
use crate::{Crossing, Curve, Error, Key, Missing, Row, Selection, crossings};

/// Serializes as the JSON of `tailwise report`.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct Report {
    #[schema(value_type = Object)]
    pub total: Row,
    /// Sorted by their keys. Empty if no key was given.
    #[schema(value_type = Vec<Object>)]
    pub groups: Vec<Row>,
    #[schema(value_type = Vec<Object>)]
    pub curves: Vec<Curve>,
    pub crossings: Vec<Crossing>,
    pub findings: Vec<Finding>,
    /// What the journal lacks of the period. The figures are of the rest.
    pub missing: Vec<Missing>,
}

impl Report {
    /// A group takes several KiB, however few requests it has.
    pub const MAX_GROUPS: usize = 20_000;

    /// A key that is named twice counts once.
    pub fn build(selection: &Selection, by: &[Key]) -> Result<Self, Error> {
        // A backend's concurrency cannot be worked out from only some of its requests.
        let is_partial = |(key, _): &(Key, _)| matches!(key, Key::Tenant | Key::Arm);
        let mut builder = Builder::new(by, !selection.filters.iter().any(is_partial));
        let missing = if selection.filters.iter().any(|(key, _)| key.is_of_backend()) {
            // A request that failed over matches a filter on either of its backends.
            let mut wider = selection.clone();
            wider.filters.retain(|(key, _)| !key.is_of_backend());
            builder.total = None;
            wider.each_from_last(|record| {
                Part::all_of(record)
                    .filter(|part| selection.admits(part.record()))
                    .try_for_each(|part| builder.add_part(part))
            })?
        } else {
            selection.each_from_last(|record| builder.add(record))?
        };
        builder.finish(missing)
    }

    /// Covers records that are already in hand.
    pub fn from_records(
        records: impl IntoIterator<Item = impl Borrow<Record>>,
        by: &[Key],
    ) -> Result<Self, Error> {
        let mut records: Vec<_> = records.into_iter().collect();
        records.sort_by_key(|record| end(record.borrow()));
        let mut builder = Builder::new(by, true);
        records
            .iter()
            .rev()
            .try_for_each(|record| builder.add(Box::new(record.borrow().clone())))?;
        builder.finish(Vec::new())
    }
}

pub(crate) struct Builder {
    by: Vec<Key>,
    /// Grouped by every key except concurrency, for which the value is [`Value::Absent`].
    groups: BTreeMap<Vec<Value>, Group>,
    /// The current record's values, kept to save an allocation for each record.
    values: Vec<Value>,
    /// Set when requests are split by backend. One that failed over is then in two groups, so the
    /// total must be counted apart.
    total: Option<Tally>,
    backends: Option<Backends>,
    misses: Misses,
    peers: findings::Peers,
}

enum Group {
    Whole(Box<Tally>),
    ByLevel(Sweep),
}

impl Builder {
    pub fn new(keys: &[Key], has_curves: bool) -> Self {
        let mut by = Vec::new();
        for key in keys {
            if !by.contains(key) {
                by.push(*key);
            }
        }
        let (backends, misses) = (has_curves.then(Backends::default), Misses::default());
        let total = by.iter().any(|key| key.is_of_backend()).then(Tally::default);
        Self {
            by,
            groups: BTreeMap::new(),
            values: Vec::new(),
            total,
            backends,
            misses,
            peers: Default::default(),
        }
    }

    pub fn add(&mut self, record: Box<Record>) -> Result<(), Error> {
        if let Some(total) = &mut self.total {
            total.add(&record);
            return Part::all_of(record).try_for_each(|part| self.add_part(part));
        }
        let whole = Part::Last(record);
        self.add_to_group(&whole)?;
        let (Part::Last(record) | Part::Failed(record)) = whole;
        Part::all_of(record).try_for_each(|part| self.add_to_findings(part))
    }

    fn add_part(&mut self, part: Part) -> Result<(), Error> {
        self.add_to_group(&part)?;
        self.add_to_findings(part)
    }

    fn add_to_findings(&mut self, part: Part) -> Result<(), Error> {
        self.misses.add(&part);
        self.peers.add(part.record());
        self.backends.as_mut().map_or(Ok(()), |backends| backends.add(part))
    }

    fn add_to_group(&mut self, part: &Part) -> Result<(), Error> {
        self.values.clear();
        self.values.extend(self.by.iter().map(|key| key.value_of(part.record())));
        let is_full = self.groups.len() >= Report::MAX_GROUPS;
        let group = match self.groups.get_mut(&self.values) {
            Some(group) => group,
            None if is_full => return Err(Error::TooManyGroups),
            None => self.groups.entry(self.values.clone()).or_insert(
                if self.by.contains(&Key::Concurrency) {
                    Group::ByLevel(Sweep::new(Levels::Each))
                } else {
                    Group::Whole(Box::default())
                },
            ),
        };
        match (group, part) {
            (Group::Whole(tally), Part::Last(record)) => tally.add(record),
            (Group::Whole(tally), Part::Failed(record)) => tally.add_failed_attempt(record),
            (Group::ByLevel(sweep), _) => sweep.add(part.clone(), |_, _| {}),
        }
        Ok(())
    }

    /// Samples are moved from each group into the total, not copied, to save memory.
    pub fn finish(self, missing: Vec<Missing>) -> Result<Report, Error> {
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
        let total = self.total.unwrap_or(total).row(Vec::new());
        let (curves, of_backends) = self.backends.map(Backends::finish).unwrap_or_default();
        let crossings = crossings(&curves);
        let mut findings: Vec<_> = missing.iter().map(Missing::finding).collect();
        findings.extend(findings::slo(&total, missing.is_empty()));
        findings.extend(self.misses.findings().into_iter().chain(of_backends));
        findings.extend(self.peers.findings());
        let had_queue = findings.iter().any(|finding| finding.kind == "misses_gateway_queue");
        findings.extend(findings::of_curves(&curves, &crossings, had_queue));
        Ok(Report {
            total,
            groups: rows.into_values().collect(),
            curves,
            crossings,
            findings,
            missing,
        })
    }
}
