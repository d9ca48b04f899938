//! The latest traffic, for the dashboard: a report by backend, and the same over time.

use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tailwise_store::journal::{Grain, Period, Query, Reader, View};
use utoipa::ToSchema;

use crate::reading::{Item, Reading};
use crate::selection::end;
use crate::tally::Tally;
use crate::{Error, Key, Report, Row, Selection};

/// The overview is rebuilt every few seconds while the gateway serves, so its cost is capped. A
/// window of several hours takes the rest from rollups.
const MAX_RECORDS: u32 = 50_000;
const STEPS: u32 = 60;
const HOUR: Duration = Duration::from_hours(1);

#[derive(Clone, Serialize, ToSchema)]
pub struct Traffic {
    /// In seconds since 1970.
    until: f64,
    window_s: f64,
    /// The window has more requests than were read, so its start is missing.
    truncated: bool,
    #[serde(flatten)]
    report: Report,
    /// By backend, the requests that arrived before the window and ended in it. They are in the
    /// timeline but not in the report, whose rates they would spread over a longer time.
    #[schema(value_type = Vec<Object>)]
    began_earlier: Vec<Row>,
    timeline: Vec<Step>,
}

/// The requests that ended in one sixtieth of the window or, from rollups, arrived in one hour.
#[derive(Clone, Serialize, ToSchema)]
struct Step {
    start: f64,
    requests: u64,
    slo_met: u64,
    slo_missed: u64,
    ttft_p99_ms: Option<f64>,
    /// The lowest that applied.
    ttft_target_ms: Option<f64>,
}

impl Traffic {
    pub fn build(data_dir: &Path, now: SystemTime, window: Duration) -> Result<Self, Error> {
        let mut selection = Selection {
            data_dirs: vec![data_dir.into()],
            period: Period { since: now.checked_sub(window), until: None },
            newest: Some(MAX_RECORDS),
            ..Selection::default()
        };
        let reader = Reader::open(data_dir)?;
        let mut truncated = reader.leaves_out(selection.query(false))?;
        let mut reading = Reading::default();
        if window > HOUR && (truncated || !reader.losses(selection.period)?.is_empty()) {
            (selection.newest, truncated) = (None, false);
            reading = Reading {
                grains: vec![Grain::Hour],
                for_deleted: true,
                most_records: MAX_RECORDS,
                records_for_curves: MAX_RECORDS,
                spill: false,
            };
        }
        let hours = (window.as_secs() / HOUR.as_secs()) as u32;
        let mut timeline = None;
        let report = Report::read(&selection, &[Key::Backend], &reading, |item| {
            let steps = if matches!(item, Item::Record(_)) { STEPS } else { hours };
            timeline.get_or_insert_with(|| Timeline::new(now, window, steps)).add(item);
        })?;
        let mut timeline = timeline.unwrap_or_else(|| Timeline::new(now, window, STEPS));
        let since = selection.period.since;
        let earlier = reader.records(Query {
            period: Period { since: None, until: since },
            ended_since: since,
            newest: Some(MAX_RECORDS),
            ..Query::default()
        })?;
        let earlier: Vec<_> = earlier.collect::<Result<_, _>>()?;
        for record in &earlier {
            timeline.at(end(record)).into_iter().for_each(|tally| tally.add(record));
        }
        Ok(Self {
            began_earlier: Report::from_records(&earlier, &[Key::Backend])?.groups,
            until: seconds(now),
            window_s: window.as_secs_f64(),
            truncated,
            timeline: timeline.finish(),
            report,
        })
    }
}

struct Timeline {
    /// In seconds. Steps end on multiples of it, so that they do not shift with each refresh.
    step: f64,
    /// Counted in steps since 1970.
    first: f64,
    tallies: Vec<Tally>,
}

impl Timeline {
    fn new(now: SystemTime, window: Duration, steps: u32) -> Self {
        let step = window.as_secs_f64() / f64::from(steps);
        let first = (seconds(now) / step).floor() - f64::from(steps - 1);
        Self { step, first, tallies: (0..steps).map(|_| Tally::default()).collect() }
    }

    fn at(&mut self, time: SystemTime) -> Option<&mut Tally> {
        let at = (seconds(time) / self.step).floor() - self.first;
        self.tallies.get_mut(at as usize).filter(|_| at >= 0.0)
    }

    fn add(&mut self, item: &Item) {
        match item {
            Item::Record(record) => self.at(end(record)).map(|tally| tally.add(record)),
            Item::ForSums(record) => self.at(record.arrived_at).map(|tally| tally.add(record)),
            Item::Rollup(rollup) if rollup.view != View::Parts => {
                self.at(rollup.names.arrived_at).map(|tally| tally.add_rollup(rollup))
            }
            Item::Rollup(_) | Item::ForCurves(_) => None,
        };
    }

    fn finish(self) -> Vec<Step> {
        let step = |(at, mut tally): (u32, Tally)| {
            let row = tally.row(Vec::new());
            let target = tally.sums.targets.iter().find_map(|targets| targets.ttft);
            Step {
                start: (self.first + f64::from(at)) * self.step,
                requests: row.requests,
                slo_met: row.slo_met,
                slo_missed: row.slo_missed,
                ttft_p99_ms: row.ttft_ms.p99,
                ttft_target_ms: target.map(|target| target.as_secs_f64() * 1e3),
            }
        };
        (0..).zip(self.tallies).map(step).collect()
    }
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
