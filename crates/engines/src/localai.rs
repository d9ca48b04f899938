//! LocalAI imitates Ollama's routes, and tells no context on them.

use crate::fetch::optional;
use crate::generic::{self, Listing};
use crate::{Fetch, Quirks};

pub(crate) const QUIRKS: Quirks =
    Quirks { health_path: Some("/readyz"), works_unseen: true, ..generic::QUIRKS };

pub(crate) async fn recognise(listing: &Listing, server: &impl Fetch) -> bool {
    if !listing.owner().is_empty() {
        return false;
    }
    let page = optional(server, "/.well-known/localai.json").await;
    page.is_object() && page["error"].is_null()
}
