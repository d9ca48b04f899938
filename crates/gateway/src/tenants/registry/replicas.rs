//! The registry's exchange with the other replicas.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use tailwise_cluster::{Cluster, Cursor, PAGE_ROWS};
use tailwise_scheduler::TenantId;
use tailwise_store::state::{Amount, Row};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::{Outbox, Registry, Source};
use crate::tenants::accounts::replaced;

/// The longest time between calls to Redis, and so about how long a change takes to spread.
const POLL_PERIOD: Duration = Duration::from_millis(200);

pub(super) struct Replicas {
    pub unsent: Outbox,
    cluster: Arc<Cluster>,
    has_work: Notify,
    calls_begun: AtomicU64,
    last_call: watch::Sender<Call>,
    /// What tenants with budgets have spent here since Redis went away.
    spent_alone: DashMap<TenantId, Amount>,
}

#[derive(Clone, Copy, Default)]
struct Call {
    number: u64,
    is_answered: bool,
    /// Redis has more changes to tell of.
    is_behind: bool,
}

impl Replicas {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            unsent: Outbox::default(),
            cluster,
            has_work: Notify::new(),
            calls_begun: AtomicU64::new(0),
            last_call: watch::Sender::default(),
            spent_alone: DashMap::new(),
        }
    }

    pub fn charged(&self, tenant: TenantId, before: Amount, used: Amount) {
        if self.is_up() {
            self.has_work.notify_one();
        } else {
            let mut spent = self.spent_alone.entry(tenant).or_default();
            *spent = replaced(*spent, before, used);
        }
    }

    /// Each of the others is taken to spend as much as this one, which so keeps to its share of
    /// what was left.
    pub fn spent_unheard(&self, tenant: TenantId) -> Option<Amount> {
        let spent = *(!self.is_up()).then(|| self.spent_alone.get(&tenant))??;
        let others = u64::from(self.cluster.status().replicas.saturating_sub(1));
        let [tokens, nano_cost] =
            [spent.tokens, spent.nano_cost].map(|it| it.saturating_mul(others));
        Some(Amount { tokens, nano_cost })
    }

    fn is_up(&self) -> bool {
        self.last_call.borrow().is_answered
    }

    async fn until(&self, is_so: impl FnMut(&Call) -> bool) {
        let _ = self.last_call.subscribe().wait_for(is_so).await;
    }
}

impl Registry {
    /// False while a change would not reach the other replicas.
    pub fn is_replicated(&self) -> bool {
        self.replicas.as_ref().is_none_or(Replicas::is_up)
    }

    /// Returns once Redis has this replica's changes and this replica has Redis's, or at once while
    /// Redis is away. Callers that come together share a round trip.
    pub async fn sync_with_replicas(&self) {
        let Some(replicas) = self.replicas.as_ref().filter(|it| it.is_up()) else { return };
        let begun = replicas.calls_begun.load(Ordering::SeqCst);
        replicas.has_work.notify_one();
        replicas.until(|call| call.number > begun).await;
    }

    /// Returns once all that Redis has is known here, or Redis has failed. A replica that was away
    /// must not serve before that, as it would accept keys that were revoked meanwhile.
    pub async fn caught_up(&self) {
        if let Some(replicas) = &self.replicas {
            replicas.until(|call| call.number > 0 && !call.is_behind).await;
        }
    }

    pub async fn keep_replicating(self: Arc<Self>) {
        let Some(replicas) = &self.replicas else { return };
        let mut cursor = Cursor::default();
        loop {
            let number = replicas.calls_begun.fetch_add(1, Ordering::SeqCst) + 1;
            let (ids, was_up) = (replicas.unsent.take(PAGE_ROWS), replicas.is_up());
            let mut call = Call { number, ..Call::default() };
            let mut has_more_to_send = false;
            match replicas.cluster.exchange_rows(&mut cursor, &self.encode(&ids)).await {
                Ok(page) => {
                    if page.may_have_lost_rows {
                        replicas.unsent.set_backlog(self.all_ids());
                    }
                    if !was_up {
                        replicas.spent_alone.clear();
                    }
                    // What cannot be read is from a later release, in a rolling upgrade.
                    let rows = page.values.iter().filter_map(|json| Row::decode(json).ok());
                    rows.for_each(|row| self.merge(row, Source::Redis));
                    (call.is_answered, call.is_behind) = (true, page.values.len() == PAGE_ROWS);
                    has_more_to_send = page.may_have_lost_rows || ids.len() == PAGE_ROWS;
                }
                Err(error) => {
                    if was_up || number == 1 {
                        let cause = tailwise_config::explain_tls(&error);
                        tracing::warn!(
                            cause,
                            "tenants, keys and spend do not reach other replicas"
                        );
                    }
                    replicas.unsent.put_back(ids);
                }
            }
            replicas.last_call.send_replace(call);
            if !(call.is_behind || has_more_to_send) {
                let _ = timeout(POLL_PERIOD, replicas.has_work.notified()).await;
            }
        }
    }
}
