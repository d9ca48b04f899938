//! Reads a backend's facts and passes them on to the catalog and the scheduler.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tailwise_core::EngineKind;
use tailwise_engines::{Facts, ProbeError};

use crate::backend::Backend;
use crate::catalog::Published;
use crate::{Gateway, truncation};

/// `restarted` means that nothing it said before can be relied on.
pub(crate) async fn survey(
    gateway: &Arc<Gateway>,
    backend: &Backend,
    restarted: bool,
) -> Result<(), ProbeError> {
    let _in_order = backend.seen.surveying.lock().await;
    let hosted = Some(backend.engine()).filter(|engine| *engine == EngineKind::Hosted);
    let configured = backend.spec.engine.or(hosted);
    let mut facts = tailwise_engines::survey(&backend.prober(), configured).await?;
    if restarted {
        backend.seen.overflowed.store(false, Ordering::Relaxed);
        backend.seen.verified_contexts.lock().clear();
    } else if let Some(older) = &*backend.seen.facts.read() {
        facts.fill_from(older);
    }
    truncation::doubt_changed_contexts(backend, &mut facts);
    adopt(gateway, backend, facts);
    Ok(())
}

fn adopt(gateway: &Arc<Gateway>, backend: &Backend, mut facts: Facts) {
    facts.kv_overflow_is_fatal |= backend.seen.overflowed.load(Ordering::Relaxed);
    let sole = facts.models.first().filter(|_| facts.answers_any_name).map(|model| &model.id);
    let replaced = sole.map(|id| backend.seen.first_model.get_or_init(|| id.clone()));
    let replaced = replaced.filter(|first| Some(*first) != sole);
    facts.answers_any_name &= replaced.is_none();
    if backend.seen.facts.write().replace(facts.clone()).as_ref() == Some(&facts) {
        return;
    }
    if let Some(was) = replaced {
        let backend = &*backend.name;
        tracing::warn!(
            backend,
            was,
            "it has another model now, which is served only under its own name"
        );
    }
    let mut routes = gateway.catalog.edit();
    // The config may have changed during the survey.
    let live = gateway.live();
    let backend = live.backend(backend.id);
    let published = gateway
        .dispatcher
        .with(|scheduler, now| routes.publish(&live, backend, scheduler, now, &gateway.tokenizers));
    drop(routes);
    follow_up(gateway, backend, published);
}

/// Looks for what is known from elsewhere about the models that a backend has published.
pub(crate) fn follow_up(gateway: &Arc<Gateway>, backend: &Backend, mut published: Published) {
    for (route, named) in &published {
        gateway.learnt.restore(gateway, backend, route.pool_of(backend), &named.offer.model);
    }
    published.retain(|(route, _)| route.tokenizer.get().is_none());
    tokio::spawn(find_tokenizers(gateway.clone(), published));
}

/// Until one is loaded, the model's counts are estimates.
async fn find_tokenizers(gateway: Arc<Gateway>, routes: Published) {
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
