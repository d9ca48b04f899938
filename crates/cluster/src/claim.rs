//! What a request asks of the shared limits, and what it holds of them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, Serializer};
use tailwise_scheduler::TenantId;

use crate::Cluster;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Tenant(TenantId),
    /// By its identity.
    Backend(u64),
    Requests(TenantId),
    Tokens(TenantId),
}

impl Serialize for Resource {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let (kind, id) = match *self {
            Self::Tenant(id) => ("tenant", id.0),
            Self::Backend(id) => ("backend", id),
            Self::Requests(id) => ("requests", id.0),
            Self::Tokens(id) => ("tokens", id.0),
        };
        output.collect_str(&format_args!("{kind}:{id:x}"))
    }
}

/// One of the `cap` places that a resource has.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Place {
    pub resource: Resource,
    pub cap: u32,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rate {
    pub resource: Resource,
    pub per_minute: u32,
    /// Negative for a refund.
    pub amount: f64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Claim {
    pub rates: Vec<Rate>,
    pub places: Vec<Place>,
}

#[derive(Clone, Copy, Debug)]
pub enum Denied {
    Rate {
        rate: Rate,
        wait: Duration,
    },
    /// `allowance` is how many places this replica may have for now.
    Full {
        place: Place,
        allowance: u32,
    },
}

pub type Verdict = Result<Grant, Denied>;

#[derive(Default)]
pub struct Grant {
    pub leases: Vec<Lease>,
    pub tokens: Option<Charge>,
}

/// Dropping it frees the place.
pub struct Lease {
    pub resource: Resource,
    cluster: Arc<Cluster>,
}

/// Reserved tokens. Dropping it settles them at `used`.
pub struct Charge {
    pub used: f64,
    reserved: Rate,
    cluster: Arc<Cluster>,
}

impl Grant {
    /// The ledger must already count the claim as held.
    pub(crate) fn of(claim: &Claim, cluster: &Arc<Cluster>) -> Self {
        let lease = |place: &Place| Lease { resource: place.resource, cluster: cluster.clone() };
        let tokens = claim.rates.iter().find(|rate| matches!(rate.resource, Resource::Tokens(_)));
        Self {
            leases: claim.places.iter().map(lease).collect(),
            tokens: tokens.map(|&reserved| Charge {
                used: 0.0,
                reserved,
                cluster: cluster.clone(),
            }),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.cluster.change(|ledger| ledger.release(self.resource));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let surplus = Rate { amount: self.used - self.reserved.amount, ..self.reserved };
        self.cluster.change(|ledger| ledger.settle(surplus));
    }
}
