//! A request that would miss the SLO goes to its model's `spill`, and comes back if that fails it.

use std::sync::Arc;
use std::time::Duration;

use tailwise_scheduler::{PoolId, Refusal, Scope};

use super::Driver;
use crate::fleet::Route;
use crate::proxy::{Proxy, fallback};
use crate::request::Call;
use crate::tenants::Caller;

pub(super) struct Spill {
    own_model: Arc<Route>,
    other_model: Arc<Route>,
    /// Where it asked first.
    home: (PoolId, Scope),
    has_left: bool,
}

impl Spill {
    /// `None` if the call has to stay. Otherwise `scope` is told that it may go.
    pub fn of(
        proxy: &Proxy,
        caller: &Caller,
        call: &Call,
        pool: PoolId,
        scope: &mut Scope,
    ) -> Option<Box<Self>> {
        /// Without a price, an output token counts as this many of the prompt, as providers charge.
        const OUTPUT_TO_INPUT: f64 = 4.0;

        // Another model's embeddings or scores could not be used with this one's.
        if !call.endpoint.generates() || scope.is_copy || caller.is_batch() {
            return None;
        }
        let other_model = fallback::spill_model(&proxy.fleet, caller, call)?;
        let (input_price, output_price) =
            other_model.price.map_or((1.0, OUTPUT_TO_INPUT), |price| (price.input, price.output));
        let (own_model, home) = (call.route.clone(), (pool, scope.clone()));
        let spill = Self { own_model, other_model, home, has_left: false };
        spill.is_affordable(proxy, caller).then(|| {
            let pool = spill.other_model.pool();
            scope.spill = Some(tailwise_scheduler::Spill { pool, input_price, output_price });
            spill.into()
        })
    }

    /// The config may have changed, or the budget run out, while the request waited.
    fn is_still_allowed(&self, proxy: &Proxy, caller: &Caller) -> bool {
        caller.as_of(&proxy.fleet.snapshot(), &proxy.registry).is_some_and(|caller| {
            caller.may_spill()
                && caller.may_use(&self.other_model.name)
                && self.is_affordable(proxy, &caller)
        })
    }

    fn is_affordable(&self, proxy: &Proxy, caller: &Caller) -> bool {
        let Route { name, price, .. } = &*self.other_model;
        let within_budget = |tenant| proxy.registry.check_budget(tenant, name, price.is_some());
        caller.tenant.as_deref().is_none_or(|tenant| within_budget(tenant).is_ok())
    }
}

impl Driver {
    /// The model that it named, while it is with the other.
    pub(super) fn spilled_from(&self) -> Option<&Arc<str>> {
        self.spill.as_ref().filter(|spill| spill.has_left).map(|spill| &spill.own_model.name)
    }

    /// Resolves, with the time, if it has spilled and has had no token for so long that it should go
    /// back. A reply that does not stream cannot be told from a long one.
    pub(super) async fn until_spill_is_overdue(&self) -> Duration {
        /// In TTFT targets: 20 s by default. A provider's slow reply is paid for, and seldom slower.
        const OVERDUE: u32 = 10;
        if self.spilled_from().is_none() || !self.call.stream || self.delivered.is_some() {
            return std::future::pending().await;
        }
        let limit = self.recording.record.slo.allowed_wait().saturating_mul(OVERDUE);
        Box::pin(tokio::time::sleep(limit)).await;
        limit
    }

    /// Where it asks next, if this refusal makes it spill or come back.
    pub(super) fn spill_or_return(&mut self, refusal: Refusal) -> Option<(PoolId, Scope)> {
        // A reply that has begun is finished by the same model.
        let spill = self.spill.as_mut().filter(|_| self.delivered.is_none())?;
        let (record, metrics) = (&mut self.recording.record, self.proxy.telemetry.metrics());
        let spills = match refusal {
            Refusal::Spill | Refusal::QueueFull { .. } => !self.fallback.has_begun(),
            Refusal::NoBackend => record.attempts == 0 && !self.fallback.is_possible(),
            _ => false,
        };
        if spill.has_left {
            metrics.spill_failed(&spill.own_model.name);
            (self.call.route, self.call.fell_back) = (spill.own_model.clone(), false);
            record.model = Some(spill.own_model.name.clone());
            record.spilled_from.take_if(|_| self.last_attempt.is_none());
            self.retries.forget_errors();
        } else if !spills {
            return None;
        } else if spill.is_still_allowed(&self.proxy, &self.caller) {
            metrics.spilled(&spill.own_model.name);
            (self.call.route, self.call.fell_back) = (spill.other_model.clone(), true);
            (record.model, spill.has_left) = (Some(spill.other_model.name.clone()), true);
            record.spilled_from = self.last_attempt.is_none().then(|| spill.own_model.name.clone());
            let scope = Scope { has_fallback: true, is_spilled: true, ..Scope::default() };
            return Some((spill.other_model.pool(), scope));
        }
        self.whole_pool = None;
        self.spill.take().map(|spill| spill.home)
    }
}
