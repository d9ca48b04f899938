//! Which records a command is about.

use std::collections::{HashSet, VecDeque};
use std::iter::Peekable;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tailwise_core::Record;
use tailwise_store::journal::{Figures, Period, Query, Reader};

use crate::{Error, Key, Missing};

/// Records are written in nearly the order that requests end. A buffer of this many sorts them.
const REORDERED: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// A journal that is named twice counts once.
    pub data_dirs: Vec<PathBuf>,
    pub period: Period,
    /// A record must have one of the values, for each key.
    pub filters: Vec<(Key, Vec<String>)>,
    /// Only among this many of each journal's last rows.
    pub newest: Option<u32>,
}

impl Selection {
    /// Visits whole records, one journal after another, in the order of writing. Returns the losses
    /// in that period.
    pub fn each_record<E: From<Error>>(
        &self,
        prefix_hashes: bool,
        take: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<Vec<Missing>, E> {
        self.each_admitted(prefix_hashes, Self::admits, take)
    }

    /// Like [`Self::each_record`], but a request that spilled is one for the model that it named,
    /// which no backend served.
    pub fn each_as_asked<E: From<Error>>(
        &self,
        prefix_hashes: bool,
        mut take: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<Vec<Missing>, E> {
        self.each_admitted(prefix_hashes, Self::admits_as_asked, |mut record| {
            if record.spilled_from.is_some() {
                record.model.clone_from(&record.spilled_from);
                (record.backend, record.server, record.dispatched_after) = (None, None, None);
            }
            take(record)
        })
    }

    fn each_admitted<E: From<Error>>(
        &self,
        prefix_hashes: bool,
        admits: fn(&Self, &Record) -> bool,
        mut take: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<Vec<Missing>, E> {
        let readers = self.readers()?;
        for reader in &readers {
            for record in reader.records(self.query(prefix_hashes)).map_err(Error::from)? {
                let record = record.map_err(Error::from)?;
                if admits(self, &record) {
                    take(record)?;
                }
            }
        }
        let losses = readers.iter().map(|reader| reader.losses(self.period));
        Ok(Missing::of(losses.collect::<Result<Vec<_>, _>>().map_err(Error::from)?.concat()))
    }

    /// Visits records with only the columns that reports need, latest end first.
    pub(crate) fn each_from_last<'a>(
        &self,
        queries: impl IntoIterator<Item = (&'a Reader, Query)>,
        most: Option<u32>,
        mut take: impl FnMut(Box<Record>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let start = |(reader, query): (&Reader, _)| Ok(reader.figures(query)?.peekable());
        let mut journals = queries.into_iter().map(start).collect::<Result<Vec<_>, Error>>()?;
        let records = std::iter::from_fn(|| latest(&mut journals));
        // The last to end is at the front.
        let mut pending: VecDeque<(SystemTime, Box<Record>)> = VecDeque::new();
        for record in records.take(most.map_or(usize::MAX, |most| most as usize)) {
            let record = record?;
            if self.admits(&record) {
                let ended = end(&record);
                let place = pending.iter().rposition(|(other, _)| *other >= ended);
                pending.insert(place.map_or(0, |at| at + 1), (ended, record));
            }
            if let Some((_, record)) =
                (pending.len() > REORDERED).then(|| pending.pop_front()).flatten()
            {
                take(record)?;
            }
        }
        pending.into_iter().try_for_each(|(_, record)| take(record))
    }

    pub(crate) fn filters_by(&self, is_so: impl Fn(Key) -> bool) -> bool {
        self.filters.iter().any(|(key, _)| is_so(*key))
    }

    /// A backend's concurrency, and shares of its time, cannot be told from only some tenants or arms.
    pub(crate) fn has_every_tenant(&self) -> bool {
        !self.filters_by(|key| matches!(key, Key::Tenant | Key::Arm))
    }

    /// Shadow copies serve no user, so they are read only when a filter names an arm.
    pub(crate) fn query(&self, prefix_hashes: bool) -> Query {
        let shadows = self.filters_by(|key| key == Key::Arm);
        Query {
            period: self.period,
            prefix_hashes,
            shadows,
            newest: self.newest,
            ..Query::default()
        }
    }

    pub(crate) fn readers(&self) -> Result<Vec<Reader>, Error> {
        let mut readers: Vec<_> = self
            .data_dirs
            .iter()
            .map(|data_dir| Reader::open(data_dir))
            .collect::<Result<_, _>>()?;
        let mut paths = HashSet::new();
        readers.retain(|reader| paths.insert(reader.path().to_owned()));
        for (at, reader) in readers.iter().enumerate() {
            for earlier in &readers[..at] {
                if reader.overlaps(earlier)? {
                    return Err(Error::Copy(earlier.path().into(), reader.path().into()));
                }
            }
        }
        Ok(readers)
    }

    pub(crate) fn admits(&self, record: &Record) -> bool {
        self.admits_for(record.model.as_deref(), record)
    }

    pub(crate) fn admits_as_asked(&self, record: &Record) -> bool {
        self.admits_for(record.asked_for().map(|model| &**model), record)
    }

    fn admits_for(&self, model: Option<&str>, record: &Record) -> bool {
        let has = |key: &Key, wanted: &[String]| {
            let name = if *key == Key::Model { model } else { key.name_in(record) };
            let Some(name) = name else { return false };
            // A server's name also stands for its data-parallel ranks.
            let rank = name.rsplit_once("/rank").filter(|_| *key == Key::Backend);
            let server = rank.filter(|(_, index)| index.parse::<u32>().is_ok()).map(|it| it.0);
            wanted.iter().any(|value| value == name || Some(value.as_str()) == server)
        };
        self.filters.iter().all(|(key, wanted)| has(key, wanted))
    }
}

pub(crate) fn end(record: &Record) -> SystemTime {
    record.arrived_at + record.e2e.min(Duration::from_secs(u32::MAX.into()))
}

fn latest(
    journals: &mut [Peekable<Figures>],
) -> Option<Result<Box<Record>, tailwise_store::Error>> {
    if let [only] = journals {
        return only.next();
    }
    // A journal whose next item is an error ranks first, so the error is reported at once.
    let rank = |journal: &mut Peekable<Figures>| {
        journal.peek().map(|next| (next.is_err(), next.as_deref().ok().map(end)))
    };
    let (_, journal) = journals
        .iter_mut()
        .map(|journal| (rank(journal), journal))
        .max_by_key(|(rank, _)| *rank)?;
    journal.next()
}
