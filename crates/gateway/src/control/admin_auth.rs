//! Who may use the admin listener.

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderMap, Request};
use tailwise_config::{Config, KeyHash};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::State;

use crate::server::check_admin_access;
use crate::tenants::{KeyRefusals, keys_in};

#[derive(Clone)]
pub(super) struct AdminAuth {
    state: State,
    refusals: Arc<KeyRefusals>,
}

impl AdminAuth {
    pub fn new(state: State, refusals: Arc<KeyRefusals>) -> Self {
        Self { state, refusals }
    }

    pub async fn admit(
        &self,
        config: &Config,
        request: &Request<()>,
        peer: IpAddr,
    ) -> Result<(), ApiError> {
        if is_read_only(config, request.headers()) {
            let refusal =
                "this is the read-only token (admin.read_token); a change needs admin.token";
            return request
                .method()
                .is_safe()
                .then_some(())
                .ok_or(ErrorCode::Forbidden.because(refusal));
        }
        let (token, what) = match &config.admin.token {
            Some(token) => (token.expose().to_owned(), "admin token"),
            None => {
                check_admin_access(request)?;
                if request.method().is_safe() || !config.needs_generated_token() {
                    return Ok(());
                }
                (self.generated_token().await?, "admin token (admin.token in the data folder)")
            }
        };
        if shows(request.headers(), &token) {
            return Ok(());
        }
        Err(self.refusals.refuse("admin", what, request.headers(), peer).await)
    }

    /// Writes a token to the data folder if the config needs one. Blocks on the disk.
    pub fn provide_token(&self, config: &Config) {
        if !config.needs_generated_token() {
            return;
        }
        let path = self.state.admin_token_path();
        match self.state.admin_token_or_new() {
            Ok(_) => tracing::info!(?path, "changes through the admin API need the token there"),
            Err(error) => {
                tracing::error!(%error, "no admin token, so the admin API takes no change")
            }
        }
    }

    /// Read for each change, so that replacing or deleting the file revokes the old token.
    async fn generated_token(&self) -> Result<String, ApiError> {
        let state = self.state.clone();
        let failed =
            |cause: String| ErrorCode::Overloaded.because(format!("no admin token: {cause}"));
        let read = tokio::task::spawn_blocking(move || state.admin_token_or_new()).await;
        read.map_err(|error| failed(error.to_string()))?.map_err(|error| failed(error.to_string()))
    }
}

pub(super) fn is_read_only(config: &Config, headers: &HeaderMap) -> bool {
    config.admin.read_token.as_ref().is_some_and(|token| shows(headers, token.expose()))
}

/// Only hashes are compared, so the time that it takes says nothing about the token.
fn shows(headers: &HeaderMap, token: &str) -> bool {
    let token = KeyHash::of(token.as_bytes());
    keys_in(headers).any(|given| KeyHash::of(given) == token)
}
