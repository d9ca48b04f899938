//! The tenants and keys that were made at run time. A change is a new row, which takes effect when
//! it is merged, so this replica's changes and the others' go the same way.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::UNIX_EPOCH;

use dashmap::{DashMap, Entry};
use foldhash::fast::RandomState;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tailwise_config::{KeyHash, MAX_TENANTS, is_name};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::{KeyRow, Row, TenantRow};
use utoipa::ToSchema;

/// Revoked ones count, as they are kept so that they stay revoked.
const MAX_KEYS: usize = 1_000_000;
/// A key's last use is kept to within this many seconds, so that a busy key is seldom written.
const LAST_USE_STEP: u64 = 60;

#[derive(Default)]
pub(crate) struct Directory {
    tenants: DashMap<Arc<str>, TenantRow, RandomState>,
    keys: DashMap<KeyHash, KeyRow, RandomState>,
    key_count: AtomicUsize,
    /// The keys of each generation of each tenant, by id. Requests do not look here.
    key_ids: RwLock<BTreeMap<(Arc<str>, u64), KeyIds>>,
}

type KeyIds = BTreeMap<Arc<str>, KeyHash>;

/// A key that was made at run time. Its times are in seconds since 1970.
#[derive(Serialize, ToSchema)]
pub struct Key {
    /// It is no secret, and names the key in the journal.
    pub id: Arc<str>,
    pub name: Option<Arc<str>>,
    state: KeyState,
    created_at: u64,
    pub expires_at: Option<u64>,
    /// To within a minute.
    last_used_at: Option<u64>,
    revoked_at: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum KeyState {
    Active,
    Expired,
    Revoked,
}

/// The body that asks for a key.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object, which may have name and expires_at")]
pub(crate) struct NewKey {
    name: Option<Arc<str>>,
    expires_at: Option<Value>,
}

/// A valid key.
pub(super) struct Found {
    pub id: Arc<str>,
    pub tenant: Arc<str>,
    /// Set if this use is to be noted.
    pub used: Option<KeyRow>,
}

impl Directory {
    /// Those that have not been removed, by name.
    pub fn tenants(&self) -> BTreeMap<Arc<str>, Map<String, Value>> {
        self.tenants
            .iter()
            .filter_map(|row| Some((row.name.clone(), row.settings.clone()?)))
            .collect()
    }

    pub fn has_tenants(&self) -> bool {
        self.tenants.iter().any(|row| row.settings.is_some())
    }

    pub fn settings(&self, tenant: &str) -> Option<Map<String, Value>> {
        self.tenants.get(tenant)?.settings.clone()
    }

    /// A page of a tenant's keys, by id.
    pub fn keys(&self, tenant: &str, after: Option<&str>, limit: usize, now: u64) -> Vec<Key> {
        let after = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.with_key_ids(tenant, |ids| {
            let hashes = ids.range::<str, _>((after, Bound::Unbounded)).take(limit);
            hashes.filter_map(|(_, hash)| Some(Key::of(&*self.keys.get(hash)?, now))).collect()
        })
    }

    pub fn active_keys(&self, tenant: &str, now: u64) -> usize {
        let is_active = |hash: &&KeyHash| {
            self.keys.get(hash).is_some_and(|row| state_of(&row, now) == KeyState::Active)
        };
        self.with_key_ids(tenant, |ids| ids.values().filter(is_active).count())
    }

    /// The row that makes a tenant, or replaces its settings.
    pub fn put_tenant(&self, name: &str, settings: Map<String, Value>) -> Result<Row, ApiError> {
        let Some(old) = self.tenants.get(name).map(|row| row.clone()) else {
            if self.tenants.len() >= MAX_TENANTS {
                return Err(invalid(format!(
                    "{MAX_TENANTS} tenants have been made, which is the limit; use a name again"
                )));
            }
            let none = TenantRow { name: name.into(), generation: 1, version: 0, settings: None };
            return Ok(changed(none, Some(settings)));
        };
        let generation = old.generation + u64::from(old.settings.is_none());
        Ok(changed(TenantRow { generation, ..old }, Some(settings)))
    }

    pub fn remove_tenant(&self, name: &str) -> Result<Row, ApiError> {
        let row = self.tenants.get(name).filter(|row| row.settings.is_some());
        Ok(changed(row.ok_or_else(no_tenant)?.clone(), None))
    }

    pub fn add_key(
        &self,
        tenant: &str,
        hash: KeyHash,
        new: NewKey,
        now: u64,
    ) -> Result<Row, ApiError> {
        let generation = self.generation_of(tenant).ok_or_else(no_tenant)?;
        if self.key_count.load(Ordering::Relaxed) >= MAX_KEYS {
            return Err(invalid(format!("{MAX_KEYS} keys have been made, which is the limit")));
        } else if new.name.as_ref().is_some_and(|name| !is_name(name)) {
            return Err(invalid("name: use 1 to 256 printable characters"));
        }
        Ok(Row::Key(KeyRow {
            id: format!("key_{:016x}", fastrand::u64(..)).into(),
            sha256: hash.into(),
            tenant: tenant.into(),
            generation,
            name: new.name,
            created_at: now,
            expires_at: new.expires_at.map(|time| read_expiry(&time, now)).transpose()?,
            last_used_at: None,
            revoked_at: None,
        }))
    }

    pub fn revoke_key(&self, tenant: &str, id: &str, now: u64) -> Result<Row, ApiError> {
        let hash = self.with_key_ids(tenant, |ids| ids.get(id).copied());
        let row = hash.and_then(|hash| Some(self.keys.get(&hash)?.clone())).ok_or_else(|| {
            ErrorCode::NotFound.because("no key has this tenant and id; list the tenant's keys")
        })?;
        Ok(Row::Key(KeyRow { revoked_at: row.revoked_at.or(Some(now.max(1))), ..row }))
    }

    pub(super) fn has_keys(&self) -> bool {
        self.key_count.load(Ordering::Relaxed) > 0
    }

    /// `None` for a key that was never made, and for one that is no longer valid, the reason.
    pub(super) fn find(&self, hash: &KeyHash, now: u64) -> Option<Result<Found, &'static str>> {
        let row = self.keys.get(hash)?;
        let is_due = row.last_used_at.is_none_or(|at| at.saturating_add(LAST_USE_STEP) <= now);
        Some(match state_of(&row, now) {
            KeyState::Expired => Err("the API key has expired"),
            KeyState::Active if self.generation_of(&row.tenant) == Some(row.generation) => {
                Ok(Found {
                    id: row.id.clone(),
                    tenant: row.tenant.clone(),
                    used: is_due.then(|| KeyRow { last_used_at: Some(now), ..row.clone() }),
                })
            }
            _ => Err("the API key has been revoked"),
        })
    }

    /// Returns whether it was news.
    pub(super) fn merge_tenant(&self, row: TenantRow) -> bool {
        keep_higher(self.tenants.entry(row.name.clone()), row, TenantRow::rank)
    }

    /// Returns whether it was news.
    pub(super) fn merge_key(&self, row: KeyRow) -> bool {
        let (hash, id) = (KeyHash::from(row.sha256), row.id.clone());
        if !self.keys.contains_key(&hash) {
            let mut ids = self.key_ids.write();
            let before =
                ids.entry((row.tenant.clone(), row.generation)).or_default().insert(id, hash);
            self.key_count.fetch_add(before.is_none().into(), Ordering::Relaxed);
        }
        keep_higher(self.keys.entry(hash), row, KeyRow::rank)
    }

    pub(super) fn tenant_row(&self, name: &str) -> Option<Row> {
        Some(Row::Tenant(self.tenants.get(name)?.clone()))
    }

    pub(super) fn key_row(&self, hash: &KeyHash) -> Option<Row> {
        Some(Row::Key(self.keys.get(hash)?.clone()))
    }

    pub(super) fn all_names(&self) -> Vec<Arc<str>> {
        self.tenants.iter().map(|row| row.name.clone()).collect()
    }

    pub(super) fn all_hashes(&self) -> Vec<KeyHash> {
        self.keys.iter().map(|row| *row.key()).collect()
    }

    /// `None` unless the tenant exists.
    fn generation_of(&self, tenant: &str) -> Option<u64> {
        self.tenants.get(tenant).filter(|row| row.settings.is_some()).map(|row| row.generation)
    }

    fn with_key_ids<T: Default>(&self, tenant: &str, read: impl FnOnce(&KeyIds) -> T) -> T {
        let Some(generation) = self.generation_of(tenant) else { return T::default() };
        self.key_ids.read().get(&(tenant.into(), generation)).map(read).unwrap_or_default()
    }
}

impl Key {
    pub(crate) fn of(row: &KeyRow, now: u64) -> Self {
        let KeyRow { id, name, created_at, expires_at, last_used_at, revoked_at, .. } = row.clone();
        let state = state_of(row, now);
        Self { id, name, state, created_at, expires_at, last_used_at, revoked_at }
    }
}

fn state_of(row: &KeyRow, now: u64) -> KeyState {
    match (row.revoked_at, row.expires_at) {
        (Some(_), _) => KeyState::Revoked,
        (_, Some(expiry)) if expiry <= now => KeyState::Expired,
        _ => KeyState::Active,
    }
}

fn changed(old: TenantRow, settings: Option<Map<String, Value>>) -> Row {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    Row::Tenant(TenantRow { version: now.max(old.version.saturating_add(1)), settings, ..old })
}

fn keep_higher<K: Eq + std::hash::Hash, T>(
    entry: Entry<'_, K, T>,
    row: T,
    rank: fn(&T) -> [u64; 3],
) -> bool {
    let is_news = !matches!(&entry, Entry::Occupied(known) if rank(known.get()) >= rank(&row));
    if is_news {
        entry.insert(row);
    }
    is_news
}

fn read_expiry(time: &Value, now: u64) -> Result<u64, ApiError> {
    // Milliseconds are past the last year that a timestamp can have, so they are refused.
    let time = match time {
        Value::String(text) => text.parse().ok(),
        other => other.as_i64().and_then(|seconds| jiff::Timestamp::from_second(seconds).ok()),
    };
    let time = time.ok_or_else(|| {
        invalid("expires_at: write seconds since 1970, or a time such as \"2030-01-31T00:00:00Z\"")
    })?;
    let seconds = u64::try_from(time.as_second()).ok().filter(|seconds| *seconds > now);
    seconds.ok_or_else(|| invalid(format!("expires_at: {time} has passed")))
}

fn invalid(message: impl Into<String>) -> ApiError {
    ErrorCode::InvalidRequest.because(message)
}

fn no_tenant() -> ApiError {
    ErrorCode::NotFound.because("no tenant has this name; see /api/tenants")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(directory: &Directory, row: Row) {
        match row {
            Row::Tenant(row) => _ = directory.merge_tenant(row),
            Row::Key(row) => _ = directory.merge_key(row),
            Row::Spend(_) => {}
        }
    }

    /// Replicas change one tenant while they hear of each other's changes late, twice or not at all.
    #[test]
    fn replicas_agree_in_the_end_and_none_revives_a_key() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let replicas: [Directory; 3] = Default::default();
            let (mut rows, mut hashes, mut dead) = (Vec::<Row>::new(), Vec::new(), Vec::new());
            for now in 1..60 {
                let replica = &replicas[random.usize(..3)];
                let is_valid = |hash: &KeyHash| matches!(replica.find(hash, now), Some(Ok(_)));
                let valid: Vec<_> = hashes.iter().copied().filter(is_valid).collect();
                let found = random.choice(&valid).and_then(|hash| replica.find(hash, now)?.ok());
                let (action, hash) = (random.u8(..9), KeyHash::of(&now.to_le_bytes()));
                let row = match action {
                    0 => replica.remove_tenant("t").ok(),
                    1 => found.and_then(|key| replica.revoke_key("t", &key.id, now).ok()),
                    2 => replica.put_tenant("t", Map::from_iter([("n".into(), now.into())])).ok(),
                    3 => replica.add_key("t", hash, NewKey::default(), now).ok(),
                    4 => found.and_then(|key| key.used).map(Row::Key),
                    _ => random.choice(&rows).cloned(),
                };
                hashes.push(hash);
                rows.extend(row.inspect(|row| merge(replica, row.clone())));
                dead.extend(valid.into_iter().filter(|hash| !is_valid(hash)));
            }
            let views = replicas.each_ref().map(|replica| {
                random.shuffle(&mut rows);
                rows.iter().for_each(|row| merge(replica, row.clone()));
                assert!(dead.iter().all(|hash| matches!(replica.find(hash, 99), Some(Err(_)))));
                let keys: Vec<_> = hashes.iter().map(|hash| replica.key_row(hash)).collect();
                (replica.tenant_row("t"), keys)
            });
            assert!(views.iter().all(|view| *view == views[0]), "seed {seed}");
        }
    }
}
