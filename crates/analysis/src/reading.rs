//! Reads a selection for a report: rollups where they must or may stand in, and records for the rest.

use std::time::{SystemTime, UNIX_EPOCH};

use tailwise_core::Record;
use tailwise_store::journal::{CostSpan, Cut, Grain, Loss, Rollup, RollupUse};

use crate::{Error, Key, Selection};

/// Reading this many records takes about five seconds on two cores.
const MOST_RECORDS: u32 = 2_000_000;
/// Curves need records. Beside rollups they get this many, which leaves time for the rest.
const RECORDS_FOR_CURVES: u32 = 1_000_000;

/// The default reads only records.
#[derive(Default)]
pub(crate) struct Reading {
    pub grains: Vec<Grain>,
    pub for_deleted: bool,
    pub most_records: u32,
    pub records_for_curves: u32,
    /// Whether to read the requests that spilled once more, on their own.
    pub spill: bool,
}

/// Records for curves come latest end first.
pub(crate) enum Item {
    /// For every figure.
    Record(Box<Record>),
    Rollup(Box<Rollup>),
    /// It is in none of the rollups.
    ForSums(Box<Record>),
    /// It has been counted already, in a rollup or for sums.
    ForCurves(Box<Record>),
}

/// What is known of the period besides its requests.
#[derive(Default)]
pub(crate) struct Read {
    pub losses: Vec<Loss>,
    pub cuts: Vec<Cut>,
    pub used_rollups: bool,
    /// Retention has deleted the period's records up to then, whether or not rollups stood in.
    pub deleted_until: Option<SystemTime>,
    pub cost_spans: Vec<CostSpan>,
    /// Earlier ones have been deleted.
    pub cost_spans_from: Option<SystemTime>,
}

impl Reading {
    /// A question about the calendar covers deleted records. One about "the last week", or about
    /// whatever there is, keeps the exact percentiles and the curves of the records that are left.
    pub fn for_report(selection: &Selection, by: &[Key]) -> Self {
        let keys = || by.iter().chain(selection.filters.iter().map(|(key, _)| key));
        let is_on_the_hour = |time: &SystemTime| {
            time.duration_since(UNIX_EPOCH).is_ok_and(|age| age.as_micros() % 3_600_000_000 == 0)
        };
        let bounds: Vec<_> =
            selection.period.since.into_iter().chain(selection.period.until).collect();
        Self {
            grains: Grain::ALL
                .into_iter()
                .filter(|grain| keys().all(|key| key.is_in(*grain)))
                .collect(),
            for_deleted: by.iter().any(|key| key.is_time())
                || (!bounds.is_empty() && bounds.iter().all(is_on_the_hour)),
            most_records: MOST_RECORDS,
            records_for_curves: RECORDS_FOR_CURVES,
            spill: true,
        }
    }

    /// `take_spilled` gets its records whatever the filters are.
    pub fn each(
        &self,
        selection: &Selection,
        mut take_spilled: impl FnMut(&Record),
        mut take: impl FnMut(Item) -> Result<(), Error>,
    ) -> Result<Read, Error> {
        let (readers, mut read) = (selection.readers()?, Read::default());
        let wanted = RollupUse {
            grains: &self.grains,
            for_deleted: self.for_deleted,
            above_records: self.most_records / readers.len().max(1) as u32,
        };
        let mut journals = Vec::new();
        for reader in &readers {
            let remainder = reader.rollups(selection.query(false), wanted, |rollup| {
                if selection.admits(&rollup.names) {
                    take(Item::Rollup(rollup.into()))
                } else {
                    Ok(())
                }
            })?;
            for other in readers.iter().filter(|other| other.path() != reader.path()) {
                if remainder.used_rollups && reader.has_rollups_of(other, selection.period)? {
                    return Err(Error::Copy(reader.path().into(), other.path().into()));
                }
            }
            read.used_rollups |= remainder.used_rollups;
            journals.push((reader, remainder));
        }

        let whole = journals.iter().map(|(reader, remainder)| (*reader, remainder.whole));
        if read.used_rollups {
            for (reader, remainder) in &journals {
                for query in &remainder.queries {
                    let only = [(*reader, *query)];
                    selection.each_from_last(only, None, |record| take(Item::ForSums(record)))?;
                }
            }
            let most = Some(self.records_for_curves);
            selection.each_from_last(whole, most, |record| take(Item::ForCurves(record)))?;
        } else {
            selection.each_from_last(whole, None, |record| take(Item::Record(record)))?;
        }

        for (reader, remainder) in &journals {
            if self.spill {
                reader.each_spilled(remainder.whole, &mut take_spilled)?;
            }
            let losses = reader.losses(selection.period)?;
            let deleted = losses.iter().filter(|loss| loss.cause.is_retention());
            read.deleted_until = read.deleted_until.max(deleted.map(|loss| loss.until).max());
            let (spans, kept_from) = reader.cost_spans(selection.period)?;
            read.cost_spans.extend(spans);
            read.cost_spans_from = read.cost_spans_from.max(kept_from);
            read.losses.extend(remainder.losses(reader)?);
            read.cuts.extend(&remainder.cuts);
        }
        read.cuts.sort_by_key(|cut| cut.from);
        read.cuts.dedup();
        Ok(read)
    }
}
