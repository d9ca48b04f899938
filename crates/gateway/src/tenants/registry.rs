//! Run-time tenants, their keys, and every tenant's spend: in memory, on the disk and among replicas.
//!
//! Requests read the memory alone. A row that is news there is queued for the disk and for Redis,
//! and what those two have that is new is merged into it. `tailwise_store::state::Row` says why
//! that ends with all in agreement.

mod disk;
mod outbox;
mod replicas;

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tailwise_cluster::Cluster;
use tailwise_config::KeyHash;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::TenantId;
use tailwise_store::state::{Amount, EncodedRow, Row, SpendRow};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::accounts::{Accounts, DAY_SECONDS};
use super::directory::Directory;
use super::now;
use crate::snapshot::Tenant;
use disk::{Disk, Spill};
use outbox::{Outbox, RowId};
use replicas::Replicas;

pub(crate) struct Registry {
    pub directory: Directory,
    pub(super) accounts: Accounts,
    /// Counts the changes to tenants, each of which needs a new snapshot.
    pub tenants_version: watch::Sender<u64>,
    /// Held for the whole of a change, so that changes come one at a time.
    disk: Mutex<Disk>,
    spill: Mutex<Spill>,
    unsaved: Outbox,
    replicas: Option<Replicas>,
}

/// Where a row came from, and so need not go.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Memory,
    Disk,
    Redis,
}

impl Registry {
    /// Blocks on the disk.
    pub fn open(
        data_dir: &Path,
        cluster: Option<Arc<Cluster>>,
    ) -> Result<Arc<Self>, tailwise_store::Error> {
        let registry = Self {
            directory: Directory::default(),
            accounts: Accounts::new(),
            tenants_version: watch::Sender::new(0),
            disk: Disk::at(data_dir).into(),
            spill: Spill::at(data_dir).into(),
            unsaved: Outbox::default(),
            replicas: cluster.map(Replicas::new),
        };
        registry.load()?;
        Ok(registry.into())
    }

    /// Puts the row that `make` returns in force, once it is on the disk. Unless Redis is away, the
    /// other replicas' changes are known by then, and this one is in Redis when this returns.
    pub async fn change(
        self: &Arc<Self>,
        make: impl FnOnce(&Directory) -> Result<Row, ApiError> + Send + 'static,
    ) -> Result<Row, ApiError> {
        self.sync_with_replicas().await;
        let this = self.clone();
        let changed = spawn_blocking(move || this.commit(make)).await;
        self.sync_with_replicas().await;
        changed.map_err(|error| ErrorCode::Internal.because(error.to_string()))?
    }

    /// Replaces what a request was charged `before` with what it has used by now. For a tenant with
    /// a budget that outlasts a kill from here on, and the other replicas are told at once.
    pub(super) fn charge(&self, tenant: &Tenant, before: Amount, used: Amount) {
        let has_budget = tenant.spec.budget.is_some();
        self.accounts.charge(tenant.id.0, now() / DAY_SECONDS, [before, used], |row| {
            if has_budget {
                self.spill.lock().write(row);
            }
            self.queue(RowId::of_spend(row), Source::Memory);
        });
        if let Some(replicas) = self.replicas.as_ref().filter(|_| has_budget) {
            replicas.charged(tenant.id, before, used);
        }
    }

    /// While Redis is away, what the other replicas are taken to have spent since.
    pub(super) fn spent_unheard(&self, tenant: TenantId) -> Option<Amount> {
        self.replicas.as_ref()?.spent_unheard(tenant)
    }

    /// The id and the tenant of a key that was made at run time, or why it is no longer valid.
    pub(super) fn use_key(&self, hash: &KeyHash) -> Option<Result<[Arc<str>; 2], &'static str>> {
        Some(self.directory.find(hash, now())?.map(|found| {
            if let Some(row) = found.used {
                self.merge(Row::Key(row), Source::Memory);
            }
            [found.id, found.tenant]
        }))
    }

    fn merge(&self, row: Row, source: Source) {
        let (id, is_news) = match row {
            Row::Tenant(row) => (RowId::Tenant(row.name.clone()), self.directory.merge_tenant(row)),
            Row::Key(row) => (RowId::Key(row.sha256.into()), self.directory.merge_key(row)),
            Row::Spend(row) => (RowId::of_spend(&row), self.accounts.merge(row)),
        };
        if is_news {
            if matches!(id, RowId::Tenant(_)) {
                self.tenants_version.send_modify(|version| *version += 1);
            }
            self.queue(id, source);
        }
    }

    fn queue(&self, id: RowId, source: Source) {
        if let Some(replicas) = self.replicas.as_ref().filter(|_| source != Source::Redis) {
            replicas.unsent.push(id.clone());
        }
        if source != Source::Disk {
            self.unsaved.push(id);
        }
    }

    /// As they are now.
    fn encode(&self, ids: &[RowId]) -> Vec<EncodedRow> {
        let encode = |id: &RowId| match *id {
            RowId::Tenant(ref name) => Some(self.directory.tenant_row(name)?.encode()),
            RowId::Key(hash) => Some(self.directory.key_row(&hash)?.encode()),
            RowId::Spend { tenant, writer } => Some(match self.accounts.get(tenant, writer) {
                Some(row) => Row::Spend(row).encode(),
                None => SpendRow::encode_deletion(tenant, writer),
            }),
        };
        ids.iter().filter_map(encode).collect()
    }

    /// In the order of an outbox's backlog, whose last go first.
    fn all_ids(&self) -> Vec<RowId> {
        let mut ids: Vec<_> = self.directory.all_hashes().into_iter().map(RowId::Key).collect();
        ids.extend(self.accounts.all().iter().map(RowId::of_spend));
        ids.extend(self.directory.all_names().into_iter().map(RowId::Tenant));
        ids
    }
}
