//! What a tenant is told of its own spend: `GET /v1/usage`, and the headers of its replies.

use http::{HeaderMap, Response};
use serde_json::{Value, json};
use tailwise_protocol::{ApiError, ErrorCode};

use crate::proxy::{Proxy, ReplyBody};
use crate::snapshot::Tenant;
use crate::tenants::{BudgetStatus, Caller, Registry};

pub(super) fn page(Proxy { registry, .. }: &Proxy, caller: &Caller) -> Result<Value, ApiError> {
    let tenant = caller.tenant.as_ref().ok_or_else(|| {
        ErrorCode::InvalidApiKey.because("use is counted by tenant; send a tenant's API key")
    })?;
    let usage = registry.spending(tenant, &caller.snapshot.config);
    Ok(json!({"tenant": tenant.spec.name, "usage": usage, "budget": registry.budget(tenant)}))
}

/// Says what is left of the tenant's budget.
pub(super) async fn add_budget(
    reply: &mut Response<ReplyBody>,
    registry: &Registry,
    tenant: &Tenant,
) {
    // A whole reply has been charged, and the client's next request may go to another replica.
    if reply.status().is_success() && !reply.body().is_events() {
        registry.sync_with_replicas().await;
    }
    if let Some(budget) = registry.budget(tenant) {
        add_headers(reply.headers_mut(), &budget);
    }
}

fn add_headers(headers: &mut HeaderMap, budget: &BudgetStatus) {
    if let Some(tokens) = &budget.tokens {
        headers.insert("x-tailwise-budget-remaining-tokens", tokens.remaining.into());
    }
    if let Some(Ok(cost)) = budget.cost.as_ref().map(|cost| cost.remaining.to_string().try_into()) {
        headers.insert("x-tailwise-budget-remaining-cost", cost);
    }
    headers.insert("x-tailwise-budget-reset", budget.seconds_left().into());
}
