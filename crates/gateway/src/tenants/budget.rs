//! A tenant's spend against its budget.

use std::time::Duration;

use serde::Serialize;
use tailwise_config::{Budget, Config, Period};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::Amount;
use utoipa::ToSchema;

use super::accounts::{DAY_SECONDS, NANOS_PER_UNIT, amount, end_of, plus};
use super::{Registry, now};
use crate::snapshot::Tenant;

/// What a tenant has used through all replicas, by the calendar in UTC.
#[derive(Serialize, ToSchema)]
pub struct Spending {
    today: Spend,
    this_week: Spend,
    this_month: Spend,
}

#[derive(Serialize, ToSchema)]
struct Spend {
    tokens: u64,
    /// Of the models that have a price. Null if none has.
    cost: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub struct BudgetStatus {
    period: &'static str,
    /// In seconds since 1970.
    resets_at: u64,
    pub(crate) tokens: Option<TokensLeft>,
    pub(crate) cost: Option<CostLeft>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct TokensLeft {
    pub limit: u64,
    pub used: u64,
    pub remaining: u64,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct CostLeft {
    pub limit: f64,
    pub used: f64,
    pub remaining: f64,
}

impl Registry {
    pub fn spending(&self, tenant: &Tenant, config: &Config) -> Spending {
        let has_prices = config.models.iter().any(|model| model.price.is_some());
        let day = now() / DAY_SECONDS;
        let [today, this_week, this_month] = Period::ALL.map(|period| {
            let Amount { tokens, nano_cost } = self.accounts.spent(tenant.id.0, period, day);
            Spend { tokens, cost: (has_prices || nano_cost > 0).then(|| units(nano_cost)) }
        });
        Spending { today, this_week, this_month }
    }

    pub fn budget(&self, tenant: &Tenant) -> Option<BudgetStatus> {
        self.budget_with(tenant, Amount::default())
    }

    /// Refuses a request for `model` if the tenant's budget, as this replica knows it, is spent or
    /// could not count the request.
    pub fn check_budget(
        &self,
        tenant: &Tenant,
        model: &str,
        has_price: bool,
    ) -> Result<(), ApiError> {
        let Some(budget) = self.budget(tenant) else { return Ok(()) };
        if let Some(limit) = budget.spent_limit() {
            let (period, resets_at) = (budget.period, budget.resets_at.cast_signed());
            let resets_at = jiff::Timestamp::from_second(resets_at).unwrap_or_default();
            let message = format!(
                "this tenant has spent its budget of {limit} a {period}, which starts again at \
                 {resets_at}"
            );
            let retry_after = Duration::from_secs(budget.seconds_left());
            return Err(ApiError { code: ErrorCode::InsufficientQuota, message, retry_after });
        } else if budget.cost.is_some() && !has_price {
            return Err(ErrorCode::Forbidden.because(format!(
                "this tenant has a budget of cost, and the model {model:?} has no price to count \
                 against it; use another model, or have the operator give it a price"
            )));
        }
        let unheard = self.spent_unheard(tenant.id);
        if unheard.and_then(|more| self.budget_with(tenant, more)?.spent_limit()).is_some() {
            return Err(ErrorCode::Overloaded.because(
                "the gateway's replicas cannot reach each other, and this one has spent its share \
                 of what was left of this tenant's budget",
            ));
        }
        Ok(())
    }

    fn budget_with(&self, tenant: &Tenant, more: Amount) -> Option<BudgetStatus> {
        let Budget { tokens, cost, period } = tenant.spec.budget?;
        let today = now() / DAY_SECONDS;
        let used = plus(self.accounts.spent(tenant.id.0, period, today), more);
        Some(BudgetStatus {
            period: period.as_str(),
            resets_at: end_of(period, today) * DAY_SECONDS,
            tokens: tokens.map(|limit| TokensLeft {
                limit,
                used: used.tokens,
                remaining: limit.saturating_sub(used.tokens),
            }),
            cost: cost.map(|limit| CostLeft {
                limit,
                used: units(used.nano_cost),
                remaining: units(amount(0, cost).nano_cost.saturating_sub(used.nano_cost)),
            }),
        })
    }
}

impl BudgetStatus {
    pub(crate) fn seconds_left(&self) -> u64 {
        self.resets_at.saturating_sub(now())
    }

    /// The share that is used of each limit that it has, by the limit's name.
    pub(crate) fn used_ratios(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let ratio = |used: f64, limit: f64| if limit > 0.0 { used / limit } else { 1.0 };
        let tokens =
            self.tokens.as_ref().map(|it| ("tokens", ratio(it.used as f64, it.limit as f64)));
        tokens.into_iter().chain(self.cost.as_ref().map(|it| ("cost", ratio(it.used, it.limit))))
    }

    /// A limit of which nothing is left, in words.
    fn spent_limit(&self) -> Option<String> {
        let tokens = self.tokens.as_ref().filter(|it| it.remaining == 0);
        let cost = self.cost.as_ref().filter(|it| it.remaining == 0.0);
        let tokens = tokens.map(|it| format!("{} tokens", it.limit));
        tokens.or_else(|| cost.map(|it| format!("{} in cost", it.limit)))
    }
}

fn units(nano_cost: u64) -> f64 {
    nano_cost as f64 / NANOS_PER_UNIT
}
