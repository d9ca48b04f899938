//! A request against its tenant's key and budget: the checks when it starts, and what it is charged.

use tailwise_core::{Outcome, Role, TokenCount};
use tailwise_protocol::{ApiError, ErrorCode, Usage};

use super::{Driver, estimate};
use crate::proxy::answer::Source;
use crate::proxy::measurements::Measurements;
use crate::tenants::{Reading, amount};

impl Driver {
    /// Batch work may have waited for hours, in which its key may have been revoked.
    pub(super) fn check_key(&self) -> Result<(), ApiError> {
        if !self.caller.is_batch() || self.delivered.is_some() {
            return Ok(());
        }
        match self.caller.as_of(&self.proxy.fleet.snapshot(), &self.proxy.registry) {
            Some(caller) if caller.may_use(&self.call.route.name) => Ok(()),
            Some(_) => Err(ErrorCode::Forbidden.because("this key may no longer use the model")),
            None => Err(ErrorCode::InvalidApiKey
                .because("the API key was revoked while the request waited")),
        }
    }

    /// For when it has a backend. The budget may have run out while it waited, here or on another
    /// replica, or it may have fallen back to a model with no price.
    pub(super) async fn check_budget(&mut self) -> Result<(), ApiError> {
        let tenant = self.caller.tenant.as_ref().filter(|tenant| tenant.spec.budget.is_some());
        // A reply that has begun is finished.
        let Some(tenant) = tenant.filter(|_| self.delivered.is_none()) else { return Ok(()) };
        let (registry, route) = (&self.proxy.registry, &self.call.route);
        Box::pin(registry.sync_with_replicas()).await;
        registry.check_budget(tenant, &route.name, route.price.is_some())
    }

    /// Charges what has come of the reply, before the client sees it. The record corrects that.
    pub(super) fn charge_so_far(&self) {
        let (reported, seen, is_complete) = match (&self.source, &self.measurements) {
            _ if self.meter.is_none() => return,
            (Some(Source::Events(relay)), _) => {
                (relay.observer.usage, relay.observer.least_tokens(), relay.is_complete())
            }
            (None, Measurements::Whole { usage, .. }) => (*usage, 0, true),
            _ => return,
        };
        let record = &self.recording.record;
        let Usage { prompt, cached, output } =
            self.call.plausible(reported, record.engine_state.context);
        // An engine that resumes a stream reads what was delivered as a part of the prompt.
        let delivered = self.delivered.as_ref().map_or(0, |delivered| delivered.tokens);
        let prompt = prompt.map(|tokens| tokens.saturating_sub(delivered));
        let prompt = prompt.unwrap_or(tokens(record.prompt_tokens));
        let output = output.filter(|output| is_complete || *output > seen).unwrap_or(seen);
        self.charge(prompt, cached, output.saturating_add(delivered), is_complete);
    }

    /// For a record that has its outcome and its counts. It comes before the lease is freed, so that
    /// the request that gets the slot is checked against this charge.
    pub(super) fn charge_record(&mut self) {
        let record = &mut self.recording.record;
        if record.has_role(Role::Shadow) {
            return;
        }
        // What was held back to hide a cache hit is not charged, so it must not be billed either.
        if record.outcome == Outcome::Cancelled
            && let Some(passed_on) = self.meter.as_ref().and_then(|meter| meter.forget_held())
        {
            record.output_tokens = Some(estimate(passed_on));
        }
        let record = &self.recording.record;
        let counts = [record.prompt_tokens, record.output_tokens];
        let [prompt, output] = counts.map(|count| tokens(count.filter(|_| record.used_tokens())));
        self.recording.record.cost = self.charge(prompt, record.cached_tokens, output, true);
    }

    /// Returns the cost, if the model has a price.
    fn charge(&self, prompt: u32, cached: Option<u32>, output: u32, is_last: bool) -> Option<f64> {
        // A lower price for a hit on another tenant's prompt would give away what the reply hides.
        let own = self.mask.as_ref().map_or(u32::MAX, |mask| mask.own_cached_tokens);
        let cached = cached.unwrap_or(0).min(own);
        let cost = self.call.route.price.map(|price| price.of(prompt, cached, output));
        if let Some(meter) = &self.meter {
            let used = amount(u64::from(prompt) + u64::from(output), cost);
            meter.update(Reading { used, output_tokens: output, is_last }, self.mask.is_some());
        }
        cost
    }
}

fn tokens(count: Option<TokenCount>) -> u32 {
    count.map_or(0, |count| count.tokens)
}
