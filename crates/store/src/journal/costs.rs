//! When each backend was in the fleet, at what cost, and for how many replicas. Records cannot tell
//! that of an idle backend, or of another replica.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, Result, Row};

use super::row::{from_unix_micros, unix_micros};
use super::schema::FIRST_WITH_ROLLUPS;
use super::{Period, Reader};
use crate::Error;

/// How much idle time a killed gateway leaves uncounted.
const IDLE_NOTE_INTERVAL: Duration = Duration::from_secs(10);
/// Each start of a gateway, and each change to its priced backends or its replicas, takes a row.
const MAX_ROWS: i64 = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FleetCosts {
    /// By backend.
    pub per_hour: BTreeMap<String, f64>,
    /// The gateways that share these backends, this one included.
    pub replicas: u32,
}

/// A time for which one gateway ran with the same costs.
#[derive(Clone, Debug, PartialEq)]
pub struct CostSpan {
    pub from: SystemTime,
    pub until: SystemTime,
    pub costs: FleetCosts,
}

/// Keeps this gateway's latest span up to date.
pub(super) struct CostLog {
    from: SystemTime,
    noted_until: SystemTime,
    costs: Option<FleetCosts>,
}

impl CostLog {
    pub fn starting_now() -> Self {
        let now = SystemTime::now();
        Self { from: now, noted_until: now, costs: None }
    }

    /// With `at_once`, the span is extended however lately it was.
    pub fn note(
        &mut self,
        connection: &Connection,
        latest: FleetCosts,
        at_once: bool,
    ) -> Result<()> {
        let now = SystemTime::now();
        let costs = self.costs.get_or_insert_with(|| latest.clone());
        let is_recent = self.noted_until.elapsed().is_ok_and(|age| age < IDLE_NOTE_INTERVAL);
        if *costs == latest && is_recent && !at_once {
            return Ok(());
        }
        if !costs.per_hour.is_empty() || costs.replicas > 1 {
            save(connection, self.from, now, costs)?;
        }
        self.noted_until = now;
        if *costs != latest {
            (self.from, *costs) = (now, latest);
        }
        Ok(())
    }
}

fn save(
    connection: &Connection,
    from: SystemTime,
    until: SystemTime,
    costs: &FleetCosts,
) -> Result<()> {
    let (from, until) = (unix_micros(from), unix_micros(until));
    let extend = "UPDATE backend_costs SET until_us = ?2 WHERE rowid = \
                  (SELECT rowid FROM backend_costs WHERE from_us = ?1 ORDER BY rowid DESC LIMIT 1)";
    if connection.prepare_cached(extend)?.execute((from, until))? == 0 {
        let per_hour = serde_json::json!(costs.per_hour).to_string();
        let insert = "INSERT INTO backend_costs VALUES (?1, ?2, ?3, ?4)";
        connection.execute(insert, (from, until, costs.replicas, per_hour))?;
        let limit = "DELETE FROM backend_costs WHERE rowid <= last_insert_rowid() - ?1";
        connection.execute(limit, [MAX_ROWS])?;
    }
    Ok(())
}

impl Reader {
    /// The spans that reach into the period, cut to it, and the time before which others have been
    /// deleted, if any have.
    pub fn cost_spans(&self, period: Period) -> Result<(Vec<CostSpan>, Option<SystemTime>), Error> {
        if self.version < FIRST_WITH_ROLLUPS {
            return Ok(Default::default());
        }
        Ok(self.despite_damage(spans(&self.connection, period))?.unwrap_or_default())
    }
}

fn spans(connection: &Connection, period: Period) -> Result<(Vec<CostSpan>, Option<SystemTime>)> {
    let mut select = connection.prepare(
        "SELECT max(from_us, ?1), min(until_us, ?2), replicas, per_hour FROM backend_costs \
         WHERE max(from_us, ?1) < min(until_us, ?2)",
    )?;
    let decode = |row: &Row| {
        let (from, until, replicas, per_hour): (_, _, _, String) = row.try_into()?;
        let per_hour =
            serde_json::from_str(&per_hour).map_err(rusqlite::types::FromSqlError::other)?;
        let costs = FleetCosts { per_hour, replicas };
        Ok(CostSpan { from: from_unix_micros(from), until: from_unix_micros(until), costs })
    };
    let bounds = (period.since.map_or(0, unix_micros), period.until.map_or(i64::MAX, unix_micros));
    let spans = select.query_map(bounds, decode)?.collect::<Result<_>>()?;
    let kept_from = "SELECT iif(min(rowid) > 1, min(from_us), NULL) FROM backend_costs";
    let kept_from = connection.query_row(kept_from, [], |row| row.get::<_, Option<i64>>(0))?;
    Ok((spans, kept_from.map(from_unix_micros)))
}
