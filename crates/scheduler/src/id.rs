//! The names by which callers refer to what the scheduler holds.

/// A server, numbered from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendId(pub usize);

/// The deployments behind one public model name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolId(pub(crate) usize);

/// Any number that stays with a tenant for as long as it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TenantId(pub u64);

impl TenantId {
    /// The tenant of requests without a key. It always exists, and has no limits.
    pub const NONE: Self = Self(0);

    /// The name under which a tenant's requests queue, if they ask to be run as batch work.
    pub(crate) fn for_batch(self) -> Self {
        Self(!self.0)
    }
}

/// One request. Older tickets are smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);
