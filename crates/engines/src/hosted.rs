//! A provider's paid API. It tells nothing of its machines, and every call counts against a quota.

use std::time::Duration;

use tailwise_core::EngineKind;

use crate::generic::{self, Listing};
use crate::{Blame, Facts, Fetch, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: None,
    probe_period: Duration::from_secs(300),
    // Providers answer 403 to what their moderation refuses.
    blame: |status, _| (status == 403).then_some(Blame::Mismatch),
    ..generic::QUIRKS
};

/// Proxies that run on the operator's own machines also say `openai`, so that is no proof.
pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.entries().iter().any(|entry| {
        entry["pricing"].is_object()
            || matches!(entry["owned_by"].as_str(), Some("system" | "openai-internal"))
    })
}

/// Any answer will do: the list may be absent, slow, rationed or closed to this key.
pub(crate) async fn listing(server: &impl Fetch) -> Result<Listing, ProbeError> {
    match generic::listing(server).await {
        Err(error @ (ProbeError::Unreachable(_) | ProbeError::NotAsked(_))) => Err(error),
        listing => Ok(listing.unwrap_or_default()),
    }
}

pub(crate) fn facts(listing: &Listing) -> Facts {
    Facts { models: listing.models(), ..Facts::unknown(EngineKind::Hosted) }
}
