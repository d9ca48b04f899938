//! Shares a listener's connections, and the memory that they hold, among its clients.
//!
//! A connection is *pending* until it shows a key, and again while a large request head is
//! arriving on it. Pending connections make room for newer ones, oldest first. A real client is
//! pending for a round trip or two, so those that only hold a place cannot shut it out.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::TenantId;
use tokio::sync::Notify;

use crate::request::Charge;

/// What a connection holds before it has sent anything: its task, and hyper's first buffers.
const CONNECTION_BYTES: u64 = 24 << 10;
/// A head of up to this size fits in those buffers.
const SMALL_HEAD_BYTES: u64 = 8 << 10;
/// Pending connections get this part of the memory budget: half of what is kept for small bodies.
const BUDGET_DIVISOR: u64 = 8;
/// However small the budget, a burst of this many new connections is let in.
const MIN_PENDING: usize = 256;
/// Pending connections beyond `max_connections`. They can be probes, or be told of the limit.
const SPARE_CONNECTIONS: u64 = 64;
/// Among several tenants, one may hold this many connections for each that is still free. So the
/// first gets at most three quarters, the next three quarters of the rest, and so on.
const HELD_PER_FREE: u64 = 3;

pub(super) struct Connections(Mutex<Table>);

#[derive(Default)]
struct Table {
    max_connections: u64,
    max_pending_bytes: u64,
    by_tenant: HashMap<TenantId, u64>,
    /// The sum of `by_tenant`.
    admitted: u64,
    /// By turn, which counts up from 1.
    pending: BTreeMap<u64, Pending>,
    turns: u64,
    pending_bytes: u64,
    /// The pending connections' part of the memory budget, if the listener has one.
    charge: Option<Charge>,
}

struct Pending {
    bytes: u64,
    eviction: Arc<Eviction>,
}

#[derive(Default)]
struct Eviction {
    has_happened: AtomicBool,
    notice: Notify,
}

/// One client's connection. Dropping it frees its place.
pub struct Connection {
    pub peer: IpAddr,
    all: Arc<Connections>,
    tenant: OnceLock<TenantId>,
    /// Its key in `Table::pending`, or 0. It changes only under the table's lock.
    turn: AtomicU64,
    eviction: Arc<Eviction>,
}

impl Connections {
    pub fn new(charge: Option<Charge>) -> Arc<Self> {
        Arc::new(Self(Table { charge, ..Table::default() }.into()))
    }

    /// Enters a new connection, under the limits that are now in force.
    pub fn enter(
        self: &Arc<Self>,
        peer: IpAddr,
        max_connections: u64,
        max_buffered: u64,
    ) -> Arc<Connection> {
        let connection = Arc::new(Connection {
            peer,
            all: self.clone(),
            tenant: OnceLock::new(),
            turn: AtomicU64::new(0),
            eviction: Arc::default(),
        });
        let mut table = self.0.lock();
        table.max_connections = max_connections;
        table.max_pending_bytes = max_buffered / BUDGET_DIVISOR;
        table.hold(&connection, CONNECTION_BYTES);
        connection
    }
}

impl Connection {
    /// Counts it as the tenant's from its first request with a key. `is_shared` says that there
    /// are other tenants to leave room for.
    pub(crate) fn admit(&self, tenant: TenantId, is_shared: bool) -> Result<(), ApiError> {
        if self.has_key() {
            return Ok(());
        }
        let mut table = self.all.0.lock();
        let (limit, held) = (table.max_connections, *table.by_tenant.get(&tenant).unwrap_or(&0));
        let free = limit.saturating_sub(table.admitted);
        let full = if free == 0 {
            format!("the gateway has {limit} connections open")
        } else if is_shared && held >= free * HELD_PER_FREE {
            format!("this tenant has {held} connections open, which is its share of {limit}")
        } else {
            if self.tenant.set(tenant).is_ok() {
                table.by_tenant.insert(tenant, held + 1);
                table.admitted += 1;
                table.release(self);
            }
            return Ok(());
        };
        let message = format!("{full} (limits.max_connections, or half its open files)");
        Err(ErrorCode::Overloaded.because(message))
    }

    pub(super) fn has_key(&self) -> bool {
        self.tenant.get().is_some()
    }

    /// It holds this many bytes that no request accounts for. They count until it next sends a
    /// whole head with a key.
    pub(super) fn hold(&self, bytes: u64) {
        if bytes > SMALL_HEAD_BYTES {
            self.all.0.lock().hold(self, CONNECTION_BYTES + bytes);
        }
    }

    pub(super) fn release(&self) {
        if self.turn.load(Relaxed) != 0 {
            self.all.0.lock().release(self);
        }
    }

    /// Resolves if it must close to make room.
    pub(super) async fn evicted(&self) {
        self.eviction.notice.notified().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut table = self.all.0.lock();
        table.release(self);
        if let Some(tenant) = self.tenant.get() {
            table.admitted -= 1;
            let others = table.by_tenant.remove(tenant).filter(|held| *held > 1);
            table.by_tenant.extend(others.map(|held| (*tenant, held - 1)));
        }
    }
}

impl Table {
    fn hold(&mut self, connection: &Connection, bytes: u64) {
        if connection.eviction.has_happened.load(Relaxed) {
            return;
        }
        if connection.turn.load(Relaxed) == 0 {
            self.turns += 1;
            connection.turn.store(self.turns, Relaxed);
        }
        let new = || Pending { bytes: 0, eviction: connection.eviction.clone() };
        let pending = self.pending.entry(connection.turn.load(Relaxed)).or_insert_with(new);
        // A buffer that has grown stays so.
        let more = bytes.saturating_sub(pending.bytes);
        pending.bytes += more;
        self.pending_bytes += more;
        while self.is_overfull()
            && let Some((_, oldest)) = self.pending.pop_first()
        {
            self.pending_bytes -= oldest.bytes;
            oldest.eviction.has_happened.store(true, Relaxed);
            oldest.eviction.notice.notify_one();
        }
        self.update_charge();
    }

    fn release(&mut self, connection: &Connection) {
        if let Some(pending) = self.pending.remove(&connection.turn.swap(0, Relaxed)) {
            self.pending_bytes -= pending.bytes;
            self.update_charge();
        }
    }

    fn is_overfull(&self) -> bool {
        let room = self.max_connections.saturating_sub(self.admitted) + SPARE_CONNECTIONS;
        let least_bytes = MIN_PENDING as u64 * CONNECTION_BYTES;
        self.pending.len() as u64 > room
            || self.pending_bytes > self.max_pending_bytes.max(least_bytes)
    }

    /// The charge stays within their part even under a tiny budget, which bodies need.
    fn update_charge(&mut self) {
        if let Some(charge) = &mut self.charge {
            *charge = charge.another();
            charge.grow_to(self.pending_bytes.min(self.max_pending_bytes) as usize);
        }
    }
}
