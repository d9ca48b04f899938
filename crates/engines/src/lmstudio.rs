use serde_json::Value;
use tailwise_core::{Endpoint, EngineKind};

use crate::fetch::{name, optional, positive};
use crate::generic::{self, Listing};
use crate::{Facts, Fetch, Quirks};

pub(crate) const QUIRKS: Quirks =
    Quirks { lacks: &[Endpoint::CountTokens], swaps_models: true, ..generic::QUIRKS };

pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner() == "organization_owner"
}

/// A model's `max_context_length` is what it was trained for. Only a loaded one tells what it has.
pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Facts {
    let page = optional(server, "/api/v1/models").await;
    let mut models = listing.models();
    for entry in elements(&page["models"]) {
        let instances = elements(&entry["loaded_instances"]);
        for model in &mut models {
            let instance = instances.iter().find(|instance| instance["id"] == *model.id);
            if instance.is_some() || entry["key"] == *model.id {
                let instance = instance.or(instances.first());
                model.unloaded = instance.is_none();
                model.context =
                    instance.and_then(|instance| positive(&instance["config"]["context_length"]));
                model.quantization = name(&entry["quantization"]["name"]);
            }
        }
    }
    Facts { models, ..Facts::unknown(EngineKind::LmStudio) }
}

fn elements(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
