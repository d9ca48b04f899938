//! A request that waits for a backend, as one replica tells it and as the others read it.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tailwise_cluster::{Start, Waiting};
use tailwise_core::{Moment, OnOverload, Slo};
use tailwise_scheduler::{BackendId, Request, Scope};

use crate::fleet::Directory;

/// Replicas have no clock in common, so deadlines are told as the time that is left.
pub(super) fn describe(
    directory: &Directory,
    now: Moment,
    request: &Request,
    start: Start,
) -> Waiting {
    let Request { arrived, slo, scope, .. } = request;
    let left = |target: Duration| target.saturating_sub(now.since(*arrived));
    let identities = |backends: &[BackendId]| {
        backends.iter().filter_map(|id| Some(directory.servers.get(id)?.identity)).collect()
    };
    Waiting {
        ttft_left: slo.ttft_target(start.prompt_tokens).map(left),
        e2e_left: slo.e2e.map(left),
        rejects: request.on_overload == OnOverload::Reject,
        excluded: scope.excluded.as_deref().map(identities),
        only: scope.only.as_deref().map(identities),
        start,
    }
}

/// `None` if its model or its backend is not known here.
pub(super) fn read(directory: &Directory, now: Moment, waiting: Waiting) -> Option<Request> {
    let Waiting { start, ttft_left, e2e_left, rejects, excluded, only } = waiting;
    let backends = |identities: Vec<u64>| -> Arc<[BackendId]> {
        let identities: HashSet<_> = identities.into_iter().collect();
        let named = directory.servers.iter().filter(|(_, it)| identities.contains(&it.identity));
        named.map(|(id, _)| *id).collect()
    };
    let (request, _) = super::peer::read_start(directory, now, start)?;
    Some(Request {
        slo: Slo {
            ttft: ttft_left,
            ttft_per_1k_tokens: Duration::ZERO,
            e2e: e2e_left,
            ..request.slo
        },
        on_overload: if rejects { OnOverload::Reject } else { OnOverload::Defer },
        scope: Scope {
            excluded: excluded.map(backends),
            only: only.map(backends),
            ..request.scope
        },
        ..request
    })
}
