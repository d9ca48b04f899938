//! The latest traffic, for the dashboard: a report by backend, and the same over time.

use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tailwise_core::{Outcome, Record};
use tailwise_store::journal::{Period, Reader};
use utoipa::ToSchema;

use crate::report::Builder;
use crate::selection::end;
use crate::tally::Tally;
use crate::{Error, Key, Report, Selection};

/// The overview is rebuilt every few seconds while the gateway serves, so its cost is capped.
const MAX_RECORDS: u32 = 50_000;
const STEPS: u32 = 60;

#[derive(Clone, Serialize, ToSchema)]
pub struct Traffic {
    /// In seconds since 1970.
    until: f64,
    window_s: f64,
    /// The window has more requests than were read, so its start is missing.
    truncated: bool,
    #[serde(flatten)]
    report: Report,
    timeline: Vec<Step>,
}

/// The requests that ended in one sixtieth of the window.
#[derive(Clone, Serialize, ToSchema)]
struct Step {
    start: f64,
    requests: u64,
    slo_met: u64,
    slo_missed: u64,
    ttft_p99_ms: Option<f64>,
    /// The target of the last success.
    ttft_target_ms: Option<f64>,
}

impl Traffic {
    pub fn build(data_dir: &Path, now: SystemTime, window: Duration) -> Result<Self, Error> {
        let seconds = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
        };
        let selection = Selection {
            data_dirs: vec![data_dir.into()],
            period: Period { since: now.checked_sub(window), until: None },
            newest: Some(MAX_RECORDS),
            ..Selection::default()
        };
        // Steps end on multiples of their length, so that they do not shift with each refresh.
        let step = window.as_secs_f64() / f64::from(STEPS);
        let first = (seconds(now) / step).floor() - f64::from(STEPS - 1);
        let mut steps: Vec<(Tally, _)> = (0..STEPS).map(|_| Default::default()).collect();
        let mut builder = Builder::new(&[Key::Backend], true);
        let missing = selection.each_from_last(|record| {
            let at = (seconds(end(&record)) / step).floor() - first;
            if let Some((tally, target)) = steps.get_mut(at as usize).filter(|_| at >= 0.0) {
                tally.add(&record);
                *target = Option::or(*target, ttft_target_ms(&record));
            }
            builder.add(record)
        })?;
        let report = builder.finish(missing)?;
        let to_step = |(at, (mut tally, ttft_target_ms)): (u32, (Tally, _))| {
            let row = tally.row(Vec::new());
            Step {
                start: (first + f64::from(at)) * step,
                requests: row.requests,
                slo_met: row.slo_met,
                slo_missed: row.slo_missed,
                ttft_p99_ms: row.ttft_ms.p99,
                ttft_target_ms,
            }
        };
        Ok(Self {
            until: seconds(now),
            window_s: window.as_secs_f64(),
            truncated: Reader::open(data_dir)?.leaves_out(selection.query(false))?,
            timeline: (0..).zip(steps).map(to_step).collect(),
            report,
        })
    }
}

fn ttft_target_ms(record: &Record) -> Option<f64> {
    record
        .slo
        .ttft
        .filter(|_| record.outcome == Outcome::Ok)
        .map(|target| target.as_secs_f64() * 1e3)
}
