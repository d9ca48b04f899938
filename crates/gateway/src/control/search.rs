//! The admin API's searches for requests. They block on the disk.

use serde::Deserialize;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::journal::{Filter, Session};
use utoipa::IntoParams;
use xxhash_rust::xxh3::xxh3_64;

use super::Gateway;
use crate::observe::{Explanation, Requests, Search};
use crate::snapshot::Tenant;

/// A request must match each that is given.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Wanted {
    /// A request's id, or the session id that its client sent.
    q: Option<String>,
    tenant: Option<String>,
    /// Where it was served, or where an attempt failed.
    backend: Option<String>,
    model: Option<String>,
    /// ok, client_error, error, rejected or cancelled; or running, which reads no journal.
    outcome: Option<String>,
    /// met, missed, unjudged or excluded. A request that runs and is late already has missed.
    verdict: Option<String>,
    /// The `next` of the page before.
    before: Option<i64>,
}

impl Gateway {
    pub fn search_requests(&self, wanted: Wanted) -> Result<Requests, ApiError> {
        let Wanted { q, tenant, backend, model, outcome, verdict, before } = wanted;
        let invalid =
            |name| move |cause| ErrorCode::InvalidRequest.because(format!("{name}: {cause}"));
        let only_running = outcome.as_deref() == Some("running");
        let outcome = outcome.filter(|_| !only_running).map(|text| text.parse()).transpose();
        let filter = Filter {
            session: q.as_deref().map(session),
            id: q,
            tenant,
            backend,
            model,
            outcome: outcome.map_err(|cause| cause + ", running").map_err(invalid("outcome"))?,
            verdict: verdict.map(|text| text.parse()).transpose().map_err(invalid("verdict"))?,
            arrived_at_ms: None,
        };
        Ok(self.search(
            &filter,
            |search| if only_running { search.running() } else { search.page(before) },
        ))
    }

    /// A client may use an id twice. Without the time of its arrival, this finds the latest.
    pub fn find_request(
        &self,
        id: String,
        arrived_at_ms: Option<i64>,
    ) -> Result<Option<Explanation>, ApiError> {
        let found = self
            .search(&Filter { id: Some(id), arrived_at_ms, ..Filter::default() }, |search| {
                search.latest()
            });
        found.map_err(|error| {
            ErrorCode::Internal.because(format!("cannot search the journal: {error}"))
        })
    }

    fn search<T>(&self, filter: &Filter, run: impl FnOnce(Search<'_>) -> T) -> T {
        let (telemetry, router) = (&self.proxy.telemetry, &self.proxy.fleet.router);
        run(Search { telemetry, router, data_dir: &self.data_dir(), filter })
    }
}

/// Hashes the name as a request's is, since only that hash is kept.
fn session(name: &str) -> Session {
    let hash = xxh3_64(name.as_bytes());
    Box::new(move |tenant| hash ^ tenant.map_or(0, |name| Tenant::id_of(name).0))
}
