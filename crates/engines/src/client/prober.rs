//! Fetches an engine's own pages, each within a time limit.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method};
use tailwise_core::EngineKind;

use super::{Client, JSON, SendError};
use crate::{Facts, Fetch, Page, ProbeError, check_health, probe};

const MAX_PAGE_BYTES: u64 = 16 << 20;

pub struct Prober<'a> {
    pub client: &'a Client,
    pub timeout: Duration,
}

impl<'a> Prober<'a> {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

    pub fn new(client: &'a Client) -> Self {
        Self { client, timeout: Self::DEFAULT_TIMEOUT }
    }

    /// The backend's facts, if it also passes its health check.
    pub async fn facts_if_ready(
        &self,
        configured: Option<EngineKind>,
    ) -> Result<Facts, ProbeError> {
        let facts = probe(self, configured).await?;
        check_health(self, facts.engine).await.map(|()| facts)
    }
}

impl Fetch for Prober<'_> {
    async fn fetch(&self, path: &str, json: Option<Bytes>) -> Result<Page, ProbeError> {
        let method = if json.is_some() { Method::POST } else { Method::GET };
        let headers: HeaderMap = json.iter().map(|_| (CONTENT_TYPE, JSON)).collect();
        let fetch = async {
            let sent = self.client.send(method, path, &headers, json.into_iter().collect()).await;
            let response = sent.map_err(|error| match error {
                SendError::ConnectTimeout(_) => ProbeError::Timeout(path.into()),
                error @ SendError::Exhausted(_) => ProbeError::NotAsked(error.to_string()),
                error => ProbeError::Unreachable(error.to_string()),
            })?;
            let status = response.status().as_u16();
            let body = response.into_body().read_whole(MAX_PAGE_BYTES).await;
            Ok(Page { status, body: body.map_err(|_| ProbeError::Unexpected(path.into()))? })
        };
        tokio::time::timeout(self.timeout, fetch)
            .await
            .unwrap_or_else(|_| Err(ProbeError::Timeout(path.into())))
    }
}
