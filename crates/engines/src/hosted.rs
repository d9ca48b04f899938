//! A provider's paid API. It tells nothing of its machines, and every call counts against a quota.

use std::time::Duration;

use tailwise_core::EngineKind;

use crate::generic::{self, Listing};
use crate::{Blame, Facts, Fetch, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: None,
    probe_period: Duration::from_secs(300),
    blame,
    works_unseen: true,
    ..generic::QUIRKS
};

/// Self-hosted servers also give `openai` or `system` as the owner, so those prove nothing.
pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.entries().iter().any(|entry| {
        let is_gpt =
            entry["id"].as_str().is_some_and(|id| id.starts_with("gpt") && !id.contains("oss"));
        entry["pricing"].is_object()
            || entry["owned_by"] == "openai-internal"
            || (entry["owned_by"] == "system" && is_gpt)
    })
}

fn blame(status: u16, message: &str) -> Option<Blame> {
    match status {
        _ if message.contains("credit balance") => Some(Blame::Account),
        // Providers answer 403 to a request that their moderation refuses.
        403 => Some(Blame::Mismatch),
        _ => None,
    }
}

/// Any HTTP answer counts as healthy: the list may be absent, slow, rate limited or closed to this
/// key.
pub(crate) async fn listing(server: &impl Fetch) -> Result<Listing, ProbeError> {
    match generic::listing(server).await {
        Err(error @ (ProbeError::Unreachable(_) | ProbeError::NotAsked(_))) => Err(error),
        listing => Ok(listing.unwrap_or_default()),
    }
}

pub(crate) fn facts(listing: &Listing) -> Facts {
    Facts { models: listing.models(), ..Facts::unknown(EngineKind::Hosted) }
}
