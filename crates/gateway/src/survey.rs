//! Reads a backend's facts and passes them on to the catalog and the scheduler.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tailwise_core::Endpoint;
use tailwise_engines::{Facts, ProbeError, load_model, quirks};
use tailwise_scheduler::Placement;

use crate::Gateway;
use crate::backend::{Backend, Prober};
use crate::catalog::{Catalog, Route};
use crate::offers::{self, NamedOffer};

/// `restarted` means that nothing it said before can be relied on.
pub(crate) async fn survey(
    gateway: &Arc<Gateway>,
    backend: &Backend,
    restarted: bool,
) -> Result<(), ProbeError> {
    let _in_order = backend.surveying.lock().await;
    let configured = gateway.config.backends[backend.id.0].engine;
    let mut facts = tailwise_engines::survey(&backend.prober(), configured).await?;
    if restarted {
        backend.overflowed.store(false, Ordering::Relaxed);
    } else if let Some(older) = &*backend.facts.read() {
        facts.fill_from(older);
    }
    adopt(gateway, backend, facts);
    Ok(())
}

/// Finds out the context of a backend that would truncate, before a long prompt is sent to it.
pub(crate) async fn verify_context(
    gateway: &Arc<Gateway>,
    placement: &Placement,
    endpoint: Endpoint,
) -> Result<(), ProbeError> {
    let backend = gateway.backend(placement.backend);
    let patient = Prober { backend, timeout: gateway.config.limits.first_token_timeout };
    load_model(&patient, &placement.model, endpoint == Endpoint::Embeddings).await?;
    survey(gateway, backend, false).await?;

    // If it still does not tell, its default stands in until a survey finds better.
    let _in_order = backend.surveying.lock().await;
    let Some(mut facts) = backend.facts.read().clone() else { return Ok(()) };
    let id = facts.model(&placement.model).map(|model| model.id.clone());
    for model in facts.models.iter_mut().filter(|model| Some(&model.id) == id.as_ref()) {
        model.context = model.context.or(quirks(facts.engine).default_context);
    }
    adopt(gateway, backend, facts);
    Ok(())
}

fn adopt(gateway: &Arc<Gateway>, backend: &Backend, mut facts: Facts) {
    facts.kv_overflow_is_fatal |= backend.overflowed.load(Ordering::Relaxed);
    if backend.facts.write().replace(facts.clone()).as_ref() == Some(&facts) {
        return;
    }
    let capacity = offers::capacity(&gateway.config.backends[backend.id.0], &facts);
    let offers = offers::offers(&gateway.config, backend.id.0, &facts);
    let mut published = Catalog::publish(gateway, backend.id, capacity, offers);
    for (route, named) in &published {
        gateway.learnt.restore(gateway, backend, route.pool, &named.offer.model);
    }
    published.retain(|(route, _)| route.tokenizer.get().is_none());
    tokio::spawn(find_tokenizers(gateway.clone(), published));
}

/// Until one is loaded, the model's counts are estimates.
async fn find_tokenizers(gateway: Arc<Gateway>, routes: Vec<(Arc<Route>, NamedOffer)>) {
    for (route, named) in routes {
        let Some(source) = gateway.tokenizers.find_local(&named) else { continue };
        match gateway.tokenizers.load(&source).await.map(|tokenizer| route.tokenizer.set(tokenizer))
        {
            Ok(Ok(())) => tracing::info!(model = &*route.name, %source, "found a tokenizer"),
            Ok(Err(_)) => {}
            Err(error) => {
                tracing::warn!(model = &*route.name, %error, "token counts stay estimates")
            }
        }
    }
}
