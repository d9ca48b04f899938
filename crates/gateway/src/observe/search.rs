//! Finds requests: those that run, those that have just ended, and those in the journal.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use tailwise_core::Record;
use tailwise_router::Router;
use tailwise_store::journal::{Filter, Found, Reader};
use utoipa::ToSchema;

use super::{Explanation, Routing, Telemetry};

/// The journal lacks the costs of a request's candidates, so they are kept for only this many.
const MAX_RECENT: usize = 2048;
const PAGE: usize = 50;
/// A search answers with what it has after this long, and says where to go on from.
const PAGE_TIME: Duration = Duration::from_secs(2);

/// The requests that ended last, oldest first.
#[derive(Default)]
pub(crate) struct JustEnded(Mutex<VecDeque<Ended>>);

type Ended = (Record, Option<Routing>);

#[derive(Default, Serialize, ToSchema)]
pub struct Requests {
    /// Up to 50 that have ended, the last to end first.
    requests: Vec<Explanation>,
    /// Up to 50 that have not ended, the oldest first. Only the first page has them.
    running: Vec<Explanation>,
    running_in_all: usize,
    /// Pass it as `before` to search on. Null once the whole journal has been searched.
    next: Option<i64>,
    /// Why some of the journal could not be searched.
    incomplete: Option<String>,
}

/// Its methods block on the disk.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub telemetry: &'a Telemetry,
    pub router: &'a Router,
    pub data_dir: &'a Path,
    pub filter: &'a Filter,
}

impl JustEnded {
    pub(super) fn add(&self, record: Record, routing: Option<Routing>) {
        let mut recent = self.0.lock();
        let oldest = (recent.len() == MAX_RECENT).then(|| recent.pop_front());
        recent.push_back((record, routing));
        drop((recent, oldest));
    }

    /// The newest first.
    fn matching(&self, filter: &Filter, most: usize) -> Vec<Ended> {
        let recent = self.0.lock();
        recent
            .iter()
            .rev()
            .filter(|(record, _)| filter.matches(record))
            .take(most)
            .cloned()
            .collect()
    }
}

impl Search<'_> {
    /// The latest that the filter takes, however far back it is.
    pub fn latest(self) -> Result<Option<Explanation>, tailwise_store::Error> {
        let (mut running, _) = self.running_among(usize::MAX);
        let recent = || self.telemetry.recent.matching(self.filter, 1).pop().map(explain);
        if let Some(found) = running.pop().or_else(recent) {
            return Ok(Some(found));
        }
        let found = Reader::open(self.data_dir)?.search(self.filter, None, 1, Duration::MAX)?;
        Ok(found.records.into_iter().next().map(|(_, record)| explain((record, None))))
    }

    pub fn running(self) -> Requests {
        let (running, running_in_all) = self.running_among(PAGE);
        Requests { running, running_in_all, ..Requests::default() }
    }

    /// The journal is read first, so that a request which ends meanwhile is found among the recent.
    pub fn page(self, before: Option<i64>) -> Requests {
        let reader = Reader::open(self.data_dir);
        let found = reader.and_then(|reader| reader.search(self.filter, before, PAGE, PAGE_TIME));
        let incomplete = match &found {
            Ok(found) => found.met_damage.then(|| "part of the journal is damaged".into()),
            Err(error) => Some(error.to_string()),
        };
        let Found { records, mut next, .. } = found.unwrap_or_default();
        let mut requests = Requests::default();
        let mut ended = Vec::new();
        if before.is_none() {
            requests = self.running();
            ended = self.telemetry.recent.matching(self.filter, PAGE);
        }
        for (seq, record) in records {
            if ended.iter().any(|(known, _)| is_same(known, &record)) {
                continue;
            } else if ended.len() == PAGE {
                next = Some(seq + 1);
                break;
            }
            ended.push((record, None));
        }
        Requests {
            requests: ended.into_iter().map(explain).collect(),
            next,
            incomplete,
            ..requests
        }
    }

    fn running_among(self, most: usize) -> (Vec<Explanation>, usize) {
        let matches =
            |record: &Record| self.filter.outcome.is_none() && self.filter.matches(record);
        let (oldest, in_all) = self.telemetry.running.oldest(self.router, most, matches);
        (oldest.into_iter().map(Explanation::of_running).collect(), in_all)
    }
}

fn explain((record, routing): Ended) -> Explanation {
    Explanation::of_ended(&record, routing)
}

/// A client may use an id twice. The journal keeps times to the microsecond.
fn is_same(a: &Record, b: &Record) -> bool {
    let arrival = |record: &Record| {
        record.arrived_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros()
    };
    a.id == b.id && arrival(a) == arrival(b)
}
