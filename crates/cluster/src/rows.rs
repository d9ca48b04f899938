//! Rows that every replica keeps a copy of, such as tenants. Redis only passes them on, so it may
//! lose them: the replicas then send them all again.

use redis::{ErrorKind, RedisResult};
use tokio::time::timeout;

use crate::Cluster;

pub(crate) const SCRIPT: &str = include_str!("rows.lua");
/// The most rows in a call, each way. Redis does nothing else for the few milliseconds that it takes.
pub const PAGE_ROWS: usize = 256;

/// How far a replica has read.
#[derive(Default)]
pub struct Cursor {
    connection: u64,
    epoch: String,
    number: String,
}

pub struct Page {
    pub values: Vec<String>,
    /// Redis may lack rows that it was sent before.
    pub may_have_lost_rows: bool,
}

/// The script, as the connection in use has loaded it.
#[derive(Clone, Default)]
pub(crate) struct Loaded {
    pub hash: String,
    /// Counts the connections.
    pub connection: u64,
}

impl Cluster {
    /// Sends rows as their name, rank and value, of which Redis keeps the highest rank under each
    /// name. Returns the next page of those that have changed.
    pub async fn exchange_rows(
        &self,
        cursor: &mut Cursor,
        rows: &[[String; 3]],
    ) -> RedisResult<Page> {
        let mut redis =
            self.connection.lock().clone().ok_or((ErrorKind::Client, "not connected"))?;
        let Loaded { hash, connection } = self.rows_script.lock().clone();
        // A Redis that was restored from a snapshot has its old epoch, but not its last changes.
        let known_epoch = if cursor.connection == connection { &*cursor.epoch } else { "" };
        let keys = [self.key("tenants"), self.key("tenants:changes")];
        let mut call = redis::cmd("EVALSHA");
        call.arg(hash).arg(keys.len()).arg(&keys);
        call.arg((known_epoch, &cursor.number, fastrand::u64(..), PAGE_ROWS));
        call.arg(rows.as_flattened());
        let late = |_| (ErrorKind::Client, "no answer within cluster.timeout");
        let (epoch, number, values): (String, _, _) =
            timeout(self.timeout(), call.query_async(&mut redis)).await.map_err(late)??;
        let may_have_lost_rows = epoch != known_epoch;
        *cursor = Cursor { connection, epoch, number };
        Ok(Page { values, may_have_lost_rows })
    }
}
