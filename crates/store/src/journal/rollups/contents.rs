//! What one rollup holds, and its bytes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, Value, ValueRef};
use rusqlite::{Error, Result, Row};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tailwise_core::{EngineKind, Gaps, Labels, Record};

use super::Grain;
use crate::journal::cells::{Cells, Name};
use crate::journal::{Part, Sums, blob};

/// In the order of [`Group::values`].
pub(super) const GROUP_COLUMNS: &str =
    "grain, start_us, tenant, user, key, model, backend, engine, translated, view";

/// The sums of like requests.
pub struct Rollup {
    /// A record with their names, which arrived at the start of their hour or month.
    pub names: Record,
    pub view: View,
    pub sums: Sums,
    /// `None` for a month.
    pub histograms: Option<Histograms>,
}

/// A request that failed over counts whole in totals, and in [parts](Part) for its backends, so it
/// is rolled up once for each view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum View {
    Whole,
    Parts,
    /// Requests that did not fail over.
    Both,
}

/// The latencies of successes, without batch work. Its fields are part of the journal's format.
#[derive(Default, Serialize, Deserialize)]
pub struct Histograms {
    /// TTFT, TPOT, ITL and end-to-end.
    #[serde(serialize_with = "encode", deserialize_with = "decode")]
    pub latencies: [Gaps; 4],
    /// Those that their backend had.
    pub labels: BTreeSet<Arc<Labels>>,
}

/// What the requests of one rollup have in common.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Group {
    pub grain: Grain,
    pub start: i64,
    pub tenant: Option<Arc<str>>,
    /// Empty for the users past the limit.
    pub user: Option<Arc<str>>,
    pub key: Option<Arc<str>>,
    pub model: Option<Arc<str>>,
    pub backend: Option<Arc<str>>,
    pub engine: Option<EngineKind>,
    pub translated: bool,
    pub view: View,
}

/// The column `sums`, in postcard's format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Contents {
    pub sums: Sums,
    pub histograms: Option<Histograms>,
}

impl Group {
    pub fn of(record: &Record, grain: Grain, start: i64, view: View) -> Self {
        let in_month = |name: &Option<Arc<str>>| name.clone().filter(|_| grain == Grain::Month);
        Self {
            grain,
            start,
            tenant: record.tenant.clone(),
            user: in_month(&record.user),
            key: in_month(&record.key),
            model: record.model.clone(),
            backend: record.backend.clone(),
            engine: record.engine,
            translated: record.translated,
            view,
        }
    }

    pub fn values(&self) -> impl Iterator<Item = Value> {
        let text = |name: Option<&str>| Value::from(name.map(str::to_owned));
        let names = [&self.tenant, &self.user, &self.key, &self.model, &self.backend];
        [text(Some(self.grain.as_str())), self.start.into()]
            .into_iter()
            .chain(names.map(|name| text(name.as_deref())))
            .chain([
                text(self.engine.map(EngineKind::as_str)),
                i64::from(self.translated).into(),
                text(Some(self.view.as_str())),
            ])
    }

    /// From a row that starts with [`GROUP_COLUMNS`].
    pub fn decode(grain: Grain, row: &Row) -> Result<Self> {
        let mut cells = Cells::after_first(row);
        Ok(Self {
            grain,
            start: cells.next()?,
            tenant: cells.next()?,
            user: cells.next()?,
            key: cells.next()?,
            model: cells.next()?,
            backend: cells.next()?,
            engine: cells.optional_name()?,
            translated: cells.next()?,
            view: cells.next::<Name<_>>()?.0,
        })
    }
}

impl View {
    fn as_str(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Parts => "parts",
            Self::Both => "both",
        }
    }
}

impl std::str::FromStr for View {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = [Self::Whole, Self::Parts, Self::Both].into_iter();
        all.find(|view| view.as_str() == text).ok_or_else(|| format!("{text:?} is not a view"))
    }
}

impl Contents {
    pub fn add(&mut self, part: &Part, grain: Grain) {
        let histograms = (grain == Grain::Hour).then(|| self.histograms.get_or_insert_default());
        let record = match part {
            Part::Last(record) => record,
            Part::Failed(record) => return self.sums.add_failed_attempt(record),
        };
        self.sums.add(record);
        let Some(Histograms { latencies, labels }) = histograms else { return };
        labels.extend(record.labels.clone());
        if record.counts_for_latency() {
            let [ttft, tpot, itl, e2e] = latencies;
            record.ttft.into_iter().for_each(|time| ttft.record(time));
            record.tpot.into_iter().for_each(|time| tpot.record(time));
            itl.add(&record.gaps);
            e2e.record(record.e2e);
        }
    }

    pub fn absorb(&mut self, other: Self) {
        self.sums.absorb(&other.sums);
        if let Some((own, more)) = self.histograms.as_mut().zip(other.histograms) {
            own.latencies.iter_mut().zip(&more.latencies).for_each(|(own, more)| own.add(more));
            own.labels.extend(more.labels);
        }
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(self).map_err(|cause| Error::ToSqlConversionFailure(cause.into()))
    }
}

impl FromSql for Contents {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        postcard::from_bytes(value.as_blob()?).map_err(FromSqlError::other)
    }
}

fn encode<S: Serializer>(latencies: &[Gaps; 4], serializer: S) -> Result<S::Ok, S::Error> {
    let encoded = latencies.each_ref().map(|gaps| {
        let mut bytes = Vec::new();
        blob::encode_gaps(gaps, &mut bytes);
        (bytes, gaps.total())
    });
    encoded.serialize(serializer)
}

fn decode<'de, D: Deserializer<'de>>(input: D) -> Result<[Gaps; 4], D::Error> {
    let [ttft, tpot, itl, e2e] =
        <[(&[u8], Duration); 4]>::deserialize(input)?.map(|(bytes, total)| {
            blob::decode_gaps(bytes, total).ok_or_else(|| D::Error::custom("malformed histogram"))
        });
    Ok([ttft?, tpot?, itl?, e2e?])
}
