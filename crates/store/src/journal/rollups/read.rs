//! Divides a period between the rollups and the records.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use rusqlite::{Connection, Row};
use tailwise_core::{Endpoint, Record, Slo};

use super::contents::{Contents, GROUP_COLUMNS, Group};
use super::{Grain, Progress, Rollup};
use crate::Error;
use crate::journal::row::{from_unix_micros, unix_micros};
use crate::journal::schema::FIRST_WITH_ROLLUPS;
use crate::journal::{Loss, Period, Query, Reader};

/// Stands for the end users past the limit.
const OTHER_USERS: &str = "(other)";

/// Arrivals, in microseconds since 1970.
pub(super) type Span = Range<i64>;

/// When rollups may stand in for records.
#[derive(Clone, Copy, Debug)]
pub struct RollupUse<'a> {
    /// Those that have the names and the times that the reader tells apart.
    pub grains: &'a [Grain],
    /// For records that retention has deleted.
    pub for_deleted: bool,
    /// For speed, if the period has more records than this.
    pub above_records: u32,
}

/// What is left to read of a period after its rollups.
#[derive(Debug)]
pub struct Remainder {
    pub queries: Vec<Query>,
    /// For all the records of the period, also those that were in the rollups.
    pub whole: Query,
    /// Whether any of the period was taken from rollups.
    pub used_rollups: bool,
    pub cuts: Vec<Cut>,
    /// Where records that retention deleted are not made up for.
    uncovered: Vec<Span>,
    /// The first `seq` after the rollups, if the journal had it.
    backlog: Option<i64>,
}

/// An end of the period that takes only a part of a rollup, whose records are deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub grain: Grain,
    pub from: SystemTime,
    pub until: SystemTime,
}

impl Reader {
    /// Passes on the rollups that stand in for records of the query.
    pub fn rollups<E: From<Error>>(
        &self,
        query: Query,
        wanted: RollupUse,
        mut take: impl FnMut(Rollup) -> Result<(), E>,
    ) -> Result<Remainder, E> {
        let period = span_of(query.period);
        let mut remainder = Remainder {
            queries: vec![query],
            whole: query,
            used_rollups: false,
            cuts: Vec::new(),
            uncovered: vec![period.clone()],
            backlog: None,
        };
        if self.version < FIRST_WITH_ROLLUPS || wanted.grains.is_empty() {
            return Ok(remainder);
        }
        // One snapshot, so that the rollups and the mark agree while a gateway writes.
        let _snapshot = self.despite_damage(self.connection.unchecked_transaction())?;
        let Some(progress) = self.despite_damage(Progress::load(&self.connection))? else {
            return Ok(remainder);
        };
        let (first, last) = self.stored(query)?;
        let seqs_in = |span: &Span| {
            let found = self.despite_damage(seqs_in(&self.connection, progress, span))?;
            Ok::<_, Error>(found.unwrap_or((first, progress.seq)))
        };
        let (low, high) = seqs_in(&period)?;
        let is_large = high.saturating_sub(low.max(first)) > i64::from(wanted.above_records);
        let losses = self.losses(query.period)?;
        let deleted = losses.iter().filter(|loss| loss.cause.is_retention()).map(span_of_loss);
        let deleted = deleted.reduce(hull);
        let plan = Plan { wanted, progress, period: period.clone(), deleted, is_large };
        remainder.cuts = plan.cuts();
        let (rolled, loose) = plan.divide();
        if rolled.is_empty() {
            return Ok(remainder);
        }
        for (grain, span) in &rolled {
            self.each_rollup(*grain, span, &mut take)?;
        }

        remainder.used_rollups = true;
        remainder.backlog = (last > progress.seq).then(|| first.max(progress.seq + 1));
        remainder.whole.seqs = Some((low, if last > progress.seq { last } else { high }));
        remainder.queries = vec![Query { seqs: Some((progress.seq + 1, last)), ..query }];
        for span in &loose {
            let [since, until] = [span.start, span.end].map(|time| Some(from_unix_micros(time)));
            let (period, seqs) = (Period { since, until }, Some(seqs_in(span)?));
            remainder.queries.push(Query { period, seqs, ..query });
        }
        remainder.uncovered = loose;
        remainder.uncovered.extend(overlap(&period, &(0..progress.whole_from)));
        Ok(remainder)
    }

    fn each_rollup<E: From<Error>>(
        &self,
        grain: Grain,
        span: &Span,
        take: &mut impl FnMut(Rollup) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql = format!(
            "SELECT {GROUP_COLUMNS}, sums FROM rollups \
             WHERE grain = ?1 AND start_us >= ?2 AND start_us < ?3"
        );
        let Some(mut select) = self.despite_damage(self.connection.prepare(&sql))? else {
            return Ok(());
        };
        let rows = select.query((grain.as_str(), span.start, span.end));
        let Some(mut rows) = self.despite_damage(rows)? else { return Ok(()) };
        while let Some(row) = self.despite_damage(rows.next())?.flatten() {
            match decode(grain, row) {
                Ok(rollup) => take(rollup)?,
                Err(_) => self.met_damage.store(true, Relaxed),
            }
        }
        Ok(())
    }
}

impl Remainder {
    /// Like [`Reader::losses`], without what the rollups made up for.
    pub fn losses(&self, reader: &Reader) -> Result<Vec<Loss>, Error> {
        let losses = reader.losses(self.whole.period)?;
        let (first, _) = reader.stored(Query::default())?;
        let was_overtaken = self.backlog.is_some_and(|backlog| first > backlog);
        let left = |loss: Loss| {
            if !self.used_rollups || was_overtaken || !loss.cause.is_retention() {
                return Some(loss);
            }
            let all = span_of_loss(&loss);
            let mut parts = self.uncovered.iter().filter_map(|span| overlap(span, &all));
            let left = parts.clone().reduce(hull)?;
            let requests = loss.requests.filter(|_| parts.any(|part| part == all));
            Some(Loss::new(loss.cause, left.start, left.end - 1, requests))
        };
        Ok(losses.into_iter().filter_map(left).collect())
    }
}

struct Plan<'a> {
    wanted: RollupUse<'a>,
    progress: Progress,
    period: Span,
    deleted: Option<Span>,
    is_large: bool,
}

impl Plan<'_> {
    /// The spans to take from rollups, and those to take from records.
    fn divide(&self) -> (Vec<(Grain, Span)>, Vec<Span>) {
        let deleted_until = self.deleted.as_ref().map_or(0, |deleted| deleted.end);
        let from = if self.wanted.for_deleted { 0 } else { deleted_until };
        let until = if self.is_large { i64::MAX } else { deleted_until };
        let (mut rolled, mut loose) = (Vec::new(), vec![self.period.clone()]);
        // Hours have latencies, so months are only for the time before the first hour that is kept.
        let months_until = self.hours_from().map_or(until, |hours_from| hours_from.min(until));
        for (grain, until) in [(Grain::Month, months_until), (Grain::Hour, until)] {
            if !self.wanted.grains.contains(&grain) || from >= until {
                continue;
            }
            let from = from.max(self.progress.kept_from[grain as usize]);
            for span in std::mem::take(&mut loose) {
                let start = grain.ceil(span.start.max(from));
                let end = grain.floor(span.end).min(grain.ceil(until));
                if start < end {
                    rolled.push((grain, start..end));
                    loose.extend([span.start..start, end..span.end]);
                } else {
                    loose.push(span);
                }
            }
            loose.retain(|span| !span.is_empty());
        }
        (rolled, loose)
    }

    fn hours_from(&self) -> Option<i64> {
        let kept_from = self.progress.kept_from[Grain::Hour as usize];
        let from = if kept_from > self.period.start { kept_from } else { 0 };
        self.wanted.grains.contains(&Grain::Hour).then_some(from)
    }

    fn cuts(&self) -> Vec<Cut> {
        let cut_at = |bound: i64| {
            let has_hours = self.hours_from().is_some_and(|from| bound >= from);
            let grain = if has_hours { Grain::Hour } else { Grain::Month };
            let rollup = grain.floor(bound)..grain.ceil(bound);
            let lost = overlap(&overlap(&rollup, &self.period)?, self.deleted.as_ref()?)?;
            let [from, until] = [lost.start, lost.end].map(from_unix_micros);
            let is_kept = rollup.start >= self.progress.kept_from[grain as usize];
            (self.wanted.for_deleted && self.wanted.grains.contains(&grain) && is_kept)
                .then_some(Cut { grain, from, until })
        };
        let mut cuts: Vec<_> =
            [self.period.start, self.period.end].into_iter().filter_map(cut_at).collect();
        cuts.dedup();
        cuts
    }
}

/// The first and the last `seq` among which the rolled up records of a span are.
fn seqs_in(
    connection: &Connection,
    progress: Progress,
    span: &Span,
) -> rusqlite::Result<(i64, i64)> {
    if span.start < progress.kept_from[Grain::Hour as usize] {
        return Ok((0, progress.seq));
    }
    let sql = "SELECT coalesce(min(first_seq), ?3 + 1), min(coalesce(max(last_seq), 0), ?3) \
               FROM rollups WHERE grain = 'hour' AND start_us >= ?1 AND start_us < ?2";
    let hours = (Grain::Hour.floor(span.start), span.end, progress.seq);
    connection.query_row(sql, hours, |row| row.try_into())
}

fn decode(grain: Grain, row: &Row) -> rusqlite::Result<Rollup> {
    let Group { start, tenant, user, key, model, backend, engine, translated, view, .. } =
        Group::decode(grain, row)?;
    let Contents { sums, histograms } = row.get("sums")?;
    let user = user.map(|user| if user.is_empty() { OTHER_USERS.into() } else { user });
    let blank = Record::new("".into(), from_unix_micros(start), Endpoint::Chat, Slo::default());
    let names = Record { tenant, user, key, model, backend, engine, translated, ..blank };
    Ok(Rollup { names, view, sums, histograms })
}

pub(super) fn span_of(period: Period) -> Span {
    period.since.map_or(0, unix_micros)..period.until.map_or(i64::MAX, unix_micros)
}

fn span_of_loss(loss: &Loss) -> Span {
    loss.from.map_or(0, unix_micros)..unix_micros(loss.until).saturating_add(1)
}

fn overlap(a: &Span, b: &Span) -> Option<Span> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

fn hull(a: Span, b: Span) -> Span {
    a.start.min(b.start)..a.end.max(b.end)
}
