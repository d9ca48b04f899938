use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use tailwise_core::{EngineKind, Record};
use tailwise_store::journal::{Part, Rollup, View};
use utoipa::ToSchema;

use crate::backends::Backends;
use crate::findings::{self, Finding, Misses};
use crate::groups::{Groups, share_gpu_time};
use crate::reading::{Item, Read, Reading};
use crate::replicas::ReplicaTime;
use crate::selection::end;
use crate::spill::{self, Spill, Spills};
use crate::tally::Tally;
use crate::token_cost::Upkeep;
use crate::{Crossing, Curve, Error, Key, Missing, Row, Scope, Selection, TokenCost, crossings};

/// Serializes as the JSON of `tailwise report`.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct Report {
    pub scope: Scope,
    #[schema(value_type = Object)]
    pub total: Row,
    /// Sorted by their keys. Empty if no key was given.
    #[schema(value_type = Vec<Object>)]
    pub groups: Vec<Row>,
    /// One for each backend, however the requests are grouped.
    #[schema(value_type = Vec<Object>)]
    pub summaries: Vec<Summary>,
    /// Of all the backends that have a `cost_per_hour`.
    pub token_cost: Option<TokenCost>,
    /// One for each model that spilled. Only `tailwise report` has the field.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(ignore, value_type = Option<Vec<Object>>)]
    pub spill: Option<Vec<Spill>>,
    #[schema(value_type = Vec<Object>)]
    pub curves: Vec<Curve>,
    pub crossings: Vec<Crossing>,
    pub findings: Vec<Finding>,
    /// What the journal lacks of the period. The figures are of the rest.
    pub missing: Vec<Missing>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub row: Row,
    pub token_cost: Option<TokenCost>,
}

impl Report {
    /// A group takes several KiB, however few requests it has.
    pub const MAX_GROUPS: usize = 20_000;

    /// Takes rollups in place of records that are deleted, or too many to read quickly.
    pub fn build(selection: &Selection, by: &[Key]) -> Result<Self, Error> {
        Self::read(selection, by, &Reading::for_report(selection, by), |_| {})
    }

    /// From the records alone, however long they take to read.
    pub fn build_from_records(selection: &Selection, by: &[Key]) -> Result<Self, Error> {
        Self::read(selection, by, &Reading { spill: true, ..Reading::default() }, |_| {})
    }

    /// Covers records that are already in hand.
    pub fn from_records(
        records: impl IntoIterator<Item = impl Borrow<Record>>,
        by: &[Key],
    ) -> Result<Self, Error> {
        let mut records: Vec<_> = records.into_iter().collect();
        records.sort_by_key(|record| end(record.borrow()));
        let selection = Selection::default();
        let mut builder = Builder::new(&selection, by);
        for record in records.iter().rev() {
            builder.add(Item::Record(Box::new(record.borrow().clone())))?;
        }
        builder.finish(Read::default(), None)
    }

    /// The findings which say that some of the period's requests are not counted.
    pub fn gaps(&self) -> impl Iterator<Item = &Finding> {
        let is_gap = |kind| matches!(kind, "incomplete" | "period_cut" | "replica_left_out");
        self.findings.iter().filter(move |finding| is_gap(finding.kind))
    }

    pub(crate) fn read(
        selection: &Selection,
        by: &[Key],
        reading: &Reading,
        mut watch: impl FnMut(&Item),
    ) -> Result<Self, Error> {
        let mut builder = Builder::new(selection, by);
        // A request that failed over matches a filter on either of its backends.
        let mut wider = selection.clone();
        wider.filters.retain(|(key, _)| !key.is_of_backend());
        let mut spills = Spills::default();
        let take_spilled = |record: &Record| spills.add(record, selection);
        let read = reading.each(&wider, take_spilled, |item| {
            watch(&item);
            builder.add(item)
        })?;
        builder.finish(read, reading.spill.then_some(spills))
    }
}

struct Builder<'a> {
    selection: &'a Selection,
    groups: Groups,
    /// Groups take each backend's part of a request that failed over, and not the whole of it.
    groups_take_parts: bool,
    /// Set when such a request may be in two groups, so that the total must be counted apart.
    total: Option<Tally>,
    summaries: BTreeMap<Arc<str>, Tally>,
    backends: Option<Backends>,
    /// The requests that curves and findings have seen, which rollups cannot serve.
    in_curves: u64,
    /// A rollup was of a hosted API, so deleted requests may well have spilled.
    has_hosted_rollup: bool,
    misses: Misses,
    peers: findings::Peers,
}

impl<'a> Builder<'a> {
    fn new(selection: &'a Selection, by: &[Key]) -> Self {
        let is_by_backend = by.iter().any(|key| key.is_of_backend());
        let is_of_backend = selection.filters_by(Key::is_of_backend);
        Self {
            selection,
            groups: Groups::new(by),
            groups_take_parts: is_by_backend || is_of_backend,
            total: (is_by_backend && !is_of_backend).then(Tally::default),
            summaries: BTreeMap::new(),
            backends: selection.has_every_tenant().then(Backends::default),
            in_curves: 0,
            has_hosted_rollup: false,
            misses: Misses::default(),
            peers: Default::default(),
        }
    }

    fn add(&mut self, item: Item) -> Result<(), Error> {
        let (mut record, is_for_sums, is_for_curves) = match item {
            Item::Rollup(rollup) => return self.add_rollup(&rollup),
            Item::Record(record) => (record, true, true),
            Item::ForSums(record) => (record, true, false),
            Item::ForCurves(record) => (record, false, true),
        };
        let arrived_at = record.arrived_at;
        if is_for_sums && !self.groups_take_parts {
            let whole = Part::Last(record);
            self.groups.add(&whole, arrived_at)?;
            let (Part::Last(same) | Part::Failed(same)) = whole;
            record = same;
        } else if let Some(total) = self.total.as_mut().filter(|_| is_for_sums) {
            total.add(&record);
        }
        let selection = self.selection;
        for part in Part::all_of(record).filter(|part| selection.admits(part.record())) {
            if is_for_sums {
                if self.groups_take_parts {
                    self.groups.add(&part, arrived_at)?;
                }
                self.with_summary(part.record(), |tally| tally.add_part(&part))?;
            }
            if is_for_curves {
                self.in_curves += u64::from(matches!(part, Part::Last(_)));
                self.misses.add(&part);
                self.peers.add(part.record());
                self.backends.as_mut().map_or(Ok(()), |backends| backends.add(part))?;
            }
        }
        Ok(())
    }

    fn add_rollup(&mut self, rollup: &Rollup) -> Result<(), Error> {
        self.has_hosted_rollup |= rollup.names.engine == Some(EngineKind::Hosted);
        if rollup.view != View::Parts && !self.groups_take_parts {
            self.groups.add_rollup(rollup)?;
        } else if let Some(total) = self.total.as_mut().filter(|_| rollup.view != View::Parts) {
            total.add_rollup(rollup);
        }
        if rollup.view == View::Whole || !self.selection.admits(&rollup.names) {
            return Ok(());
        }
        if self.groups_take_parts {
            self.groups.add_rollup(rollup)?;
        }
        self.with_summary(&rollup.names, |tally| tally.add_rollup(rollup))
    }

    fn with_summary(&mut self, record: &Record, add: impl FnOnce(&mut Tally)) -> Result<(), Error> {
        let Some(backend) = &record.backend else { return Ok(()) };
        let is_full = self.summaries.len() >= Report::MAX_GROUPS;
        add(match self.summaries.get_mut(backend) {
            Some(tally) => tally,
            None if is_full => return Err(Error::TooManyGroups),
            None => self.summaries.entry(backend.clone()).or_insert_with(Tally::bounded),
        });
        Ok(())
    }

    fn finish(mut self, read: Read, spills: Option<Spills>) -> Result<Report, Error> {
        let (mut groups, of_groups) = self.groups.finish()?;
        if self.selection.has_every_tenant() {
            share_gpu_time(&mut groups);
        }
        let mut total = self.total.unwrap_or(of_groups);
        let (curves, of_backends) = self.backends.map(Backends::finish).unwrap_or_default();
        let crossings = crossings(&curves);

        let upkeep = Upkeep::new(self.selection, &read, &total.sums);
        if self.selection.filters.is_empty() {
            for idle in upkeep.backends() {
                self.summaries.entry(idle.into()).or_default();
            }
        }
        let (costs, token_cost) = upkeep.token_costs(&self.summaries, &curves);
        let summary = |((name, mut tally), token_cost): ((Arc<str>, Tally), _)| Summary {
            row: tally.row(vec![(Key::Backend, Some(name.to_string()))]),
            token_cost,
        };
        let summaries = self.summaries.into_iter().zip(costs).map(summary).collect();

        let mut causes = self.misses.findings();
        causes.extend(of_backends);
        causes.extend(self.peers.findings());
        let had_queue = causes.iter().any(|finding| finding.kind == "misses_gateway_queue");
        causes.extend(findings::of_curves(&curves, &crossings, had_queue));
        let scope = Scope::new(self.selection, &read, &total.sums, self.in_curves);
        if let Some(newest) = scope.curves_of_newest {
            let caveat = format!(" This is of the period's last {newest} requests.");
            causes.iter_mut().for_each(|finding| finding.evidence += &caveat);
        }
        let left_out = ReplicaTime::of(&read.cost_spans).finding(&total.sums);
        let context = spill::Context {
            selection: self.selection,
            read: &read,
            total: &total,
            curves: &curves,
        };
        let spill = spills.map(|spills| spills.finish(&context));
        let may_lack_spill =
            spill.as_ref().is_some_and(|it| !it.is_empty() || self.has_hosted_rollup);
        let spill_gap = read.deleted_until.filter(|_| read.used_rollups && may_lack_spill);
        let total = total.row(Vec::new());
        let missing = Missing::of(read.losses);
        let mut findings: Vec<_> = missing.iter().map(Missing::finding).collect();
        findings.extend(read.cuts.iter().map(crate::missing::cut_finding));
        findings.extend(left_out);
        findings.extend(findings::slo(&total, missing.is_empty()));
        findings.extend(token_cost.as_ref().and_then(TokenCost::finding));
        findings.extend(spill_gap.map(spill::incomplete_finding));
        findings.extend(spill.iter().flatten().map(Spill::finding));
        findings.extend(causes);
        Ok(Report {
            scope,
            total,
            groups,
            summaries,
            token_cost,
            spill,
            curves,
            crossings,
            findings,
            missing,
        })
    }
}
