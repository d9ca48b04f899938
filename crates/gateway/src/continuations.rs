//! Which backend holds each response, so that a `previous_response_id` returns to it.

use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tailwise_cluster::News;
use tailwise_core::Role;
use tailwise_engines::quirks;
use tailwise_protocol::{ApiError, ErrorCode};
use xxhash_rust::xxh3::xxh3_128;

use crate::detour::Detour;
use crate::guard::Guard;
use crate::intake::Call;
use crate::tenants::own_id;

const MAX_RESPONSES: usize = 262_144;
/// How long the news of a response that another replica relayed may take.
const NEWS_TIME: Duration = Duration::from_millis(100);

pub(crate) struct Continuations(Mutex<LruCache<u128, Origin>>);

#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub tenant: u64,
    /// The backend's identity.
    pub backend: u64,
    pub conversation: Option<u64>,
}

impl Default for Continuations {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

impl Continuations {
    /// Some engines let a client choose an id, so one that is taken keeps its tenant.
    pub fn remember(&self, id: u128, origin: Origin) {
        let mut known = self.0.lock();
        if known.peek(&id).is_none_or(|earlier| earlier.tenant == origin.tenant) {
            known.put(id, origin);
        }
        if known.len() > MAX_RESPONSES {
            known.pop_lru();
        }
    }
}

impl Guard {
    pub fn remember_response(&self, id: Option<&str>) {
        let id = id.filter(|_| !self.record.has_role(Role::Shadow));
        let Some((id, backend)) = id.zip(self.backend.as_ref()) else { return };
        let (id, backend) = (xxh3_128(id.as_bytes()), backend.identity);
        let (tenant, conversation) = (self.tenant_id().0, self.record.conversation);
        self.gateway.continuations.remember(id, Origin { tenant, backend, conversation });
        if let Some(replicas) = &self.gateway.replicas {
            replicas.cluster.tell(&News::Response { id, tenant, backend, conversation });
        }
    }

    /// Confines a call to the backend of the response that it goes on from.
    pub async fn follow_response(&mut self, call: &mut Call) -> Result<(), ApiError> {
        let Some(id) = &call.continues else { return Ok(()) };
        let (known, tenant) = (&self.gateway.continuations.0, self.tenant_id().0);
        // The client may name it as it chose to, and not as the engine was told to.
        let names = [id.clone(), own_id(self.tenant.as_deref(), id)];
        let look_up = |name: &String| known.lock().get(&xxh3_128(name.as_bytes())).copied();
        let find = || {
            names.iter().find_map(|it| Some((it, look_up(it).filter(|it| it.tenant == tenant)?)))
        };
        if self.gateway.replicas.is_some() && find().is_none() {
            tokio::time::sleep(NEWS_TIME).await;
        }
        let (name, origin) = find().unzip();
        if let Some(name) = name.filter(|name| *name != id) {
            call.rewrite.set_text("previous_response_id", name);
        }
        let backend =
            origin.and_then(|origin| self.live.backends().find(|it| it.identity == origin.backend));
        let backend = backend.ok_or_else(|| {
            ErrorCode::NotFound.because("previous_response_id names no response that is known; send the whole conversation as input")
        })?;
        if quirks(backend.engine()).forgets_responses {
            let message = format!(
                "backend {} does not keep responses; send the whole conversation as input",
                backend.shown_name
            );
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        if !call.route.is_offered_by(backend) {
            let fallback = match Detour::of(self, call).fallback {
                Some(fallback) if fallback.is_offered_by(backend) => fallback,
                _ => {
                    let message = "previous_response_id names a response of another model; send the whole conversation as input";
                    return Err(ErrorCode::InvalidRequest.because(message));
                }
            };
            (call.route, call.fell_back) = (fallback, true);
        }
        call.only = Some([backend.id].into());
        self.record.conversation = origin.and_then(|it| it.conversation);
        Ok(())
    }
}
