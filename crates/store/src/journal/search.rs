//! Finds records, the newest first.
//!
//! It scans, and there is no index. One on ids or conversations, which are random, would have the
//! writer and retention each change a page for every row, and an upgrade build it for a full journal.
//! Searches are rare, and most are for something recent.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rusqlite::{Result, Row, params};
use tailwise_core::{Outcome, Record, Verdict};

use super::secret::Secret;
use super::{Query, Reader, row};
use crate::Error;

/// Rows scanned in one transaction, a few milliseconds' worth, so that the writer can reuse its log.
const ROWS_PER_SCAN: i64 = 8192;

/// A session's name is compared outside SQLite, since the hash that is stored differs by tenant.
const SCAN: &str = "SELECT seq, id, conversation, tenant FROM requests \
    WHERE seq BETWEEN ?1 AND ?2 AND (?3 IS NULL OR id = ?3) AND (?4 IS NULL OR tenant = ?4) \
    AND (?5 IS NULL OR backend = ?5 OR failed_backend = ?5) \
    AND (?6 IS NULL OR model = ?6 OR spilled_from = ?6) \
    AND (?7 IS NULL OR outcome = ?7) AND (?8 IS NULL OR verdict = ?8) \
    AND (?9 IS NULL OR arrived_at_us / 1000 = ?9) AND role IS NOT 'shadow' ORDER BY seq DESC";

/// A record must match each field that is set.
#[derive(Default)]
pub struct Filter {
    pub id: Option<String>,
    /// With `id`, it is enough to match one of the two.
    pub session: Option<Session>,
    pub tenant: Option<String>,
    /// Where it was served, or where it lost the most time to a failed attempt.
    pub backend: Option<String>,
    /// The one that served it, or the one that it spilled from.
    pub model: Option<String>,
    pub outcome: Option<Outcome>,
    pub verdict: Option<Verdict>,
    /// Since 1970. It tells apart the requests of a client that uses an id twice.
    pub arrived_at_ms: Option<i64>,
}

/// Gives the [`Record::conversation`] that a session would have, for the tenant of this name.
pub type Session = Box<dyn Fn(Option<&str>) -> u64 + Send + Sync>;

#[derive(Debug, Default)]
pub struct Found {
    /// Each with its `seq`, the highest first.
    pub records: Vec<(i64, Record)>,
    /// The `before` that searches on. `None` once the first row has been searched.
    pub next: Option<i64>,
    pub met_damage: bool,
}

impl Filter {
    /// For a record that has not been stored, and whose conversation is so not keyed.
    pub fn matches(&self, record: &Record) -> bool {
        let is = |wanted: &Option<String>, own: Option<&str>| {
            wanted.is_none() || wanted.as_deref() == own
        };
        let failed = record.failover.as_ref().map(|failover| &*failover.backend);
        self.names(&record.id, record.tenant.as_deref(), |hash| record.conversation == Some(hash))
            && is(&self.tenant, record.tenant.as_deref())
            && (is(&self.backend, record.backend.as_deref()) || is(&self.backend, failed))
            && (is(&self.model, record.model.as_deref())
                || is(&self.model, record.spilled_from.as_deref()))
            && self.outcome.is_none_or(|outcome| outcome == record.outcome)
            && self.verdict.is_none_or(|verdict| verdict == record.verdict)
            && self.arrived_at_ms.is_none_or(|at| at == row::unix_micros(record.arrived_at) / 1000)
    }

    fn names(&self, id: &str, tenant: Option<&str>, is_conversation: impl Fn(u64) -> bool) -> bool {
        (self.id.is_none() && self.session.is_none())
            || self.id.as_deref() == Some(id)
            || self.session.as_ref().is_some_and(|session| is_conversation(session(tenant)))
    }
}

impl Reader {
    /// Among the rows below the `seq` of `before`. It stops at `most` records, or after `time`.
    pub fn search(
        &self,
        filter: &Filter,
        before: Option<i64>,
        most: usize,
        time: Duration,
    ) -> Result<Found, Error> {
        let (began, secret) = (Instant::now(), Secret::load(&self.data_dir)?);
        let (first, last) = self.stored(Query::default())?;
        let (mut records, mut next) =
            (Vec::new(), before.unwrap_or(i64::MAX).min(last.saturating_add(1)));
        while next > first && records.len() < most {
            let rows = (next.saturating_sub(ROWS_PER_SCAN).max(first), next - 1);
            self.despite_damage(self.scan(filter, secret.as_ref(), rows, most, &mut records))?;
            next = records.last().filter(|_| records.len() == most).map_or(rows.0, |(seq, _)| *seq);
            if began.elapsed() >= time {
                break;
            }
        }
        let met_damage = self.met_damage.load(Ordering::Relaxed);
        Ok(Found { records, next: (next > first).then_some(next), met_damage })
    }

    fn scan(
        &self,
        filter: &Filter,
        secret: Option<&Secret>,
        (first, last): (i64, i64),
        most: usize,
        found: &mut Vec<(i64, Record)>,
    ) -> Result<()> {
        let Filter { id, session, tenant, backend, model, outcome, verdict, arrived_at_ms } =
            filter;
        let is_named = |row: &Row| -> Result<bool> {
            let stored = row.get::<_, Option<i64>>(2)?.map(i64::cast_unsigned);
            let is_conversation =
                |hash| secret.is_some_and(|secret| stored == Some(secret.key(hash)));
            Ok(filter.names(
                row.get_ref(1)?.as_str()?,
                row.get_ref(3)?.as_str_or_null()?,
                is_conversation,
            ))
        };
        let id = id.as_ref().filter(|_| session.is_none());
        let (outcome, verdict) = (outcome.map(Outcome::as_str), verdict.map(Verdict::as_str));
        let mut whole =
            self.connection.prepare_cached(&format!("{} WHERE seq = ?1", row::select(false)))?;
        let mut scan = self.connection.prepare_cached(SCAN)?;
        let mut rows = scan.query(params![
            first,
            last,
            id,
            tenant,
            backend,
            model,
            outcome,
            verdict,
            arrived_at_ms
        ])?;
        while found.len() < most
            && let Some(row) = rows.next()?
        {
            let seq = row.get(0)?;
            let record = is_named(row).and_then(|is_named| {
                is_named.then(|| whole.query_row([seq], row::decode)).transpose()
            });
            match record {
                Ok(record) => found.extend(record.map(|record| (seq, record))),
                Err(_) => self.met_damage.store(true, Ordering::Relaxed),
            }
        }
        Ok(())
    }
}
