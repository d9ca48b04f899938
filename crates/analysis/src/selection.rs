//! Which records a command is about.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, HashSet};
use std::iter::Peekable;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tailwise_core::Record;
use tailwise_journal::{Figures, Period, Query, Reader};

use crate::{Error, Key};

/// A record is written soon after its request ends, so this many are enough to put them in order.
const REORDERED: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// A journal that is named twice counts once.
    pub data_dirs: Vec<PathBuf>,
    pub period: Period,
    /// A record must have one of the values, for each key.
    pub filters: Vec<(Key, Vec<String>)>,
}

struct ByEnd(SystemTime, Box<Record>);

impl Selection {
    /// Whole records: journal by journal, each in the order of writing.
    pub fn each_record<E: From<Error>>(
        &self,
        prefix_hashes: bool,
        mut take: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<(), E> {
        for reader in self.readers()? {
            let query = Query { period: self.period, prefix_hashes };
            for record in reader.records(query).map_err(Error::from)? {
                let record = record.map_err(Error::from)?;
                if self.admits(&record) {
                    take(record)?;
                }
            }
        }
        Ok(())
    }

    /// What reports need of each record, from the last request to end back to the first.
    pub(crate) fn each_from_last(
        &self,
        mut take: impl FnMut(Box<Record>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let start = |reader: &Reader| Ok(reader.figures(self.period)?.peekable());
        let mut journals = self.readers()?.iter().map(start).collect::<Result<Vec<_>, Error>>()?;
        let mut pending = BinaryHeap::new();
        while let Some(record) = latest(&mut journals).transpose()? {
            if self.admits(&record) {
                pending.push(ByEnd(end(&record), Box::new(record)));
            }
            if pending.len() > REORDERED
                && let Some(ByEnd(_, record)) = pending.pop()
            {
                take(record)?;
            }
        }
        std::iter::from_fn(|| pending.pop()).try_for_each(|ByEnd(_, record)| take(record))
    }

    fn readers(&self) -> Result<Vec<Reader>, Error> {
        let mut readers: Vec<_> =
            self.data_dirs.iter().map(|it| Reader::open(it)).collect::<Result<_, _>>()?;
        let mut paths = HashSet::new();
        readers.retain(|reader| paths.insert(reader.path().to_owned()));
        Ok(readers)
    }

    fn admits(&self, record: &Record) -> bool {
        let has = |key: &Key, wanted: &[String]| {
            key.name_in(record).is_some_and(|name| wanted.iter().any(|it| it == name))
        };
        self.filters.iter().all(|(key, wanted)| has(key, wanted))
    }
}

pub(crate) fn end(record: &Record) -> SystemTime {
    record.arrived_at + record.e2e.min(Duration::from_secs(u32::MAX.into()))
}

fn latest(journals: &mut [Peekable<Figures>]) -> Option<Result<Record, tailwise_journal::Error>> {
    if let [only] = journals {
        return only.next();
    }
    // An error comes first.
    let rank = |journal: &mut Peekable<Figures>| {
        journal.peek().map(|next| (next.is_err(), next.as_ref().ok().map(end)))
    };
    let (_, journal) =
        journals.iter_mut().map(|it| (rank(it), it)).max_by_key(|(rank, _)| *rank)?;
    journal.next()
}

impl Ord for ByEnd {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for ByEnd {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByEnd {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for ByEnd {}
