//! Whether a backend's prefix cache is off.

use tailwise_core::EngineKind::{LlamaCpp, LmDeploy, TensorRtLlm};

use crate::{Fault, Found, Subject};

const LEAST_MISSES: usize = 3;

pub(crate) fn is_off(subject: &Subject) -> Found {
    let evidence = match subject.state.prefix_cache {
        Some(false) => "The engine says so.".into(),
        // Other servers may write a count of 0 without counting.
        None if matches!(subject.engine, LlamaCpp | LmDeploy | TensorRtLlm) => never_hits(subject)?,
        _ => return None,
    };
    Some((Fault::PrefixCacheOff, evidence))
}

/// A cache that is merely too small still hits now and then, if only on the chat template.
fn never_hits(subject: &Subject) -> Option<String> {
    let counted = subject.requests.iter().filter(|request| request.cached_tokens.is_some());
    if counted.clone().any(|request| request.cached_tokens > Some(0)) {
        return None;
    }
    // Requests that arrive together at a cold engine all miss.
    let warm_at = counted.clone().map(|request| request.ended).reduce(f64::min)?;
    let misses = counted.clone().filter(|it| it.repeats_prefix && it.sent >= warm_at).count();
    (misses >= LEAST_MISSES).then(|| {
        format!(
            "It counted no cached token in {} requests, although {misses} repeated the start of an \
             earlier prompt.",
            counted.count()
        )
    })
}
