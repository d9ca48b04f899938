//! A server that is split into ranks, as one backend under the name that the config gives it.

use tailwise_scheduler::{BackendStatus, Health};

use super::{Backend, Status};
use crate::snapshot::{self, Snapshot};

impl Status<'_> {
    pub(super) fn describe_server(self, snapshot: &Snapshot, any: &snapshot::Backend) -> Backend {
        let ranks = snapshot.ranks_of(any.id);
        let each: Vec<_> = ranks.iter().map(|rank| self.status_of(rank)).collect();
        // It is as well as its best rank.
        let order = |status: &BackendStatus| {
            (status.draining, status.health == Health::Down, status.health == Health::Ejected)
        };
        let best = (0..each.len()).min_by_key(|at| order(&each[*at])).unwrap_or(0);
        // Requests from before it was split, or on ranks that have gone, hold up a drain too.
        let former = (snapshot.all_backends.iter())
            .filter(|other| other.retired && other.spec.url == any.spec.url)
            .map(|other| self.status_of(other));
        let status = BackendStatus {
            in_flight: each.iter().copied().chain(former).map(|status| status.in_flight).sum(),
            outside: total(each.iter().map(|status| Some(status.outside))).unwrap_or(u32::MAX),
            slots: total(each.iter().map(|status| status.slots)),
            warm_up_allowance: total(each.iter().map(|status| status.warm_up_allowance)),
            ..each[best]
        };
        let (whole, usage) = (any.configured(), |rank: &snapshot::Backend| {
            rank.server.load.lock().and_then(|load| load.kv_usage)
        });
        Backend {
            name: whole.name.as_str().into(),
            cost_per_hour: whole.cost_per_hour,
            kv_tokens: whole.kv_tokens.or_else(|| any.server_facts()?.kv_tokens),
            kv_usage: ranks.iter().filter_map(|rank| usage(rank)).reduce(f64::max),
            findings: ranks.iter().flat_map(|rank| rank.server.findings.lock().clone()).collect(),
            ..self.describe_backend(&ranks[best], status)
        }
    }
}

/// `None` unless every rank has a figure.
fn total(mut parts: impl Iterator<Item = Option<u32>>) -> Option<u32> {
    parts.try_fold(0u32, |sum, part| sum.checked_add(part?))
}
