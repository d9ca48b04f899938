//! Short messages for whichever replica they concern, kept for a while in a Redis stream.

use crate::Cluster;

/// Past either of these, a replica that was away misses the oldest.
const MAX_MESSAGES: u32 = 10_000;
const TTL_SECONDS: u32 = 3600;

impl Cluster {
    /// Returns whether it was stored.
    pub async fn post_mail(&self, topic: &str, text: &str) -> bool {
        let Some(mut connection) = self.connection.lock().clone() else { return false };
        let (key, mut calls) = (self.key(topic), redis::pipe());
        calls.cmd("XADD").arg((&key, "MAXLEN", "~", MAX_MESSAGES, "*", "text", text));
        calls.cmd("EXPIRE").arg((&key, TTL_SECONDS));
        calls.exec_async(&mut connection).await.is_ok()
    }

    /// The messages after the one with the id `after`, each with its id. None while Redis is down.
    pub async fn read_mail(&self, topic: &str, after: Option<&str>) -> Vec<(String, String)> {
        let Some(mut connection) = self.connection.lock().clone() else { return Vec::new() };
        let mut call = redis::cmd("XRANGE");
        call.arg((self.key(topic), after.unwrap_or("-"), "+"));
        let entries: Vec<redis::Value> =
            call.query_async(&mut connection).await.unwrap_or_default();
        let read = |entry| {
            let (id, mut fields): (String, Vec<String>) = redis::from_redis_value(entry).ok()?;
            (Some(&*id) != after).then_some((id, fields.pop()?))
        };
        entries.into_iter().filter_map(read).collect()
    }
}
