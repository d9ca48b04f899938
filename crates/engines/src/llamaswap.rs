//! llama-swap starts a server for a model on demand. Any question about a model would start it, so
//! only the listing is read.

use crate::Quirks;
use crate::generic::{self, Listing};

pub(crate) const QUIRKS: Quirks =
    Quirks { health_path: Some("/health"), works_unseen: true, ..generic::QUIRKS };

pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner() == "llama-swap"
}
