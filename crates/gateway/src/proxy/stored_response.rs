//! Sends a request with a `previous_response_id` to the backend that keeps that response, and one
//! whose response is to be stored to a backend that can store it.

use tailwise_core::Record;
use tailwise_engines::quirks;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::{BackendId, Scope};

use super::{Proxy, fallback};
use crate::fleet::Fleet;
use crate::request::Call;
use crate::snapshot::Backend;
use crate::tenants::Caller;

/// Stands for the server of a response that the gateway wrote, from a chat. No URL hashes to it.
pub(super) const NOT_STORED: u64 = 0;

/// Confines the call to that backend, and returns the conversation that it goes on with.
pub(super) async fn follow(
    fleet: &Fleet,
    caller: &Caller,
    call: &mut Call,
) -> Result<Option<u64>, ApiError> {
    let Some(id) = &call.continues else { return Ok(None) };
    let refuse = |code: ErrorCode, why: &str| {
        code.because(format!("{why}; send the whole conversation as input"))
    };
    let unknown =
        || refuse(ErrorCode::NotFound, "previous_response_id names no response that is known");
    // The client may name it as it chose to, and not as the engine was told to.
    let own_id = caller.own_id(id);
    let (stored_as, response) =
        fleet.router.find_response(caller.id(), &[id, &own_id]).await.ok_or_else(unknown)?;
    if response.server == NOT_STORED {
        let why = "previous_response_id names a response that was translated from a chat \
            completion, which no backend keeps";
        return Err(refuse(ErrorCode::InvalidRequest, why));
    }
    let mut backends = caller.snapshot.backends();
    let backend =
        backends.find(|backend| backend.server_identity == response.server).ok_or_else(unknown)?;
    if forgets(backend) {
        let why = format!("backend {} does not keep responses", backend.shown_name);
        return Err(refuse(ErrorCode::InvalidRequest, &why));
    }
    if stored_as != id {
        call.rewrite.set_text("previous_response_id", stored_as);
    }
    if !call.route.is_served_by(backend) {
        let mut others = [fallback::other_model, fallback::spill_model].into_iter();
        let other = others
            .find_map(|other| other(fleet, caller, call).filter(|it| it.is_served_by(backend)));
        let why = "previous_response_id names a response of another model";
        (call.route, call.fell_back) =
            (other.ok_or_else(|| refuse(ErrorCode::InvalidRequest, why))?, true);
    }
    // The server keeps it, and not one of its ranks.
    call.only = Some(caller.snapshot.ranks_of(backend.id).iter().map(|rank| rank.id).collect());
    Ok(response.conversation)
}

/// The part of `scope` that a call tries first, if its response is to be stored: no translated one
/// is. `None` if it has no reason to prefer any backend.
pub(super) fn first_scope(
    proxy: &Proxy,
    call: &Call,
    record: &Record,
    scope: &Scope,
) -> Option<Scope> {
    if !call.wants_storing || scope.only.is_some() || scope.is_copy {
        return None;
    }
    let snapshot = proxy.fleet.snapshot();
    let (translated, native): (Vec<_>, Vec<_>) = (snapshot.backends())
        .filter(|backend| call.route.is_served_by(backend))
        .partition(|backend| proxy.translations.lacks_route(backend, call, record));
    if translated.is_empty() || native.iter().all(|backend| forgets(backend)) {
        return None;
    }
    let earlier = scope.excluded.as_deref().unwrap_or_default().iter().copied();
    let excluded = translated.iter().map(|backend| backend.id).chain(earlier).collect();
    Some(Scope { excluded: Some(excluded), has_fallback: true, ..scope.clone() })
}

/// The backends that are known not to store this call's response.
pub(super) fn cannot_store(proxy: &Proxy, call: &Call, record: &Record) -> Vec<BackendId> {
    let snapshot = proxy.fleet.snapshot();
    let unable = (snapshot.backends())
        .filter(|it| forgets(it) || proxy.translations.lacks_route(it, call, record));
    unable.map(|backend| backend.id).collect()
}

fn forgets(backend: &Backend) -> bool {
    quirks(backend.engine()).forgets_responses
}
