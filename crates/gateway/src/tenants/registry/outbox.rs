//! The rows that a copy of the registry lacks.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;
use tailwise_config::KeyHash;
use tailwise_store::state::SpendRow;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum RowId {
    Tenant(Arc<str>),
    Key(KeyHash),
    Spend { tenant: u64, writer: u64 },
}

/// A row is in it at most twice, however often it changes, so the registry's limits bound it.
#[derive(Default)]
pub(super) struct Outbox(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    changed: HashSet<RowId>,
    /// Rows that are sent again because the copy may have lost them. They wait for the changed ones.
    backlog: Vec<RowId>,
}

impl RowId {
    pub fn of_spend(row: &SpendRow) -> Self {
        Self::Spend { tenant: row.tenant, writer: row.writer }
    }
}

impl Outbox {
    pub fn push(&self, id: RowId) {
        self.0.lock().changed.insert(id);
    }

    pub fn put_back(&self, ids: Vec<RowId>) {
        self.0.lock().changed.extend(ids);
    }

    pub fn set_backlog(&self, ids: Vec<RowId>) {
        self.0.lock().backlog = ids;
    }

    pub fn take(&self, most: usize) -> Vec<RowId> {
        let Waiting { changed, backlog } = &mut *self.0.lock();
        let mut ids: Vec<_> = changed.extract_if(|_| true).take(most).collect();
        if changed.is_empty() {
            // After a burst, each search of the emptied table would take as long as of a full one.
            changed.shrink_to(ids.len());
        }
        ids.extend(backlog.drain(backlog.len().saturating_sub(most - ids.len())..));
        ids
    }
}
