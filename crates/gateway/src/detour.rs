//! A model's fallback, for when none of its backends can be reached.

use std::sync::Arc;

use tailwise_scheduler::{Decision, Refusal, Scope};

use crate::catalog::Route;
use crate::guard::Guard;
use crate::intake::Call;

pub(crate) enum Detour {
    None,
    Open(Arc<Route>),
    /// With the route that it came from.
    Taken(Arc<Route>),
}

impl Detour {
    pub fn of(guard: &Guard, call: &Call) -> Self {
        let is_free =
            call.only.is_none() && guard.enrolment.as_ref().is_none_or(|it| !it.is_copy());
        let is_allowed = |name: &&String| {
            is_free && guard.tenant.as_ref().is_none_or(|it| it.spec.may_use(name))
        };
        let route = call
            .route
            .fallback
            .as_ref()
            .filter(is_allowed)
            .and_then(|it| guard.gateway.catalog.find(it));
        route.map_or(Self::None, Self::Open)
    }

    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open(_))
    }

    /// If the fallback cannot serve either, the request goes back to try its own ejected backends.
    pub async fn take(
        &mut self,
        guard: &mut Guard,
        call: &mut Call,
        refusal: Refusal,
    ) -> Option<Decision> {
        match std::mem::replace(self, Self::None) {
            Self::Open(fallback) if refusal == Refusal::NoBackend => {
                guard.gateway.metrics.fell_back(&call.route.name);
                *self = Self::Taken(std::mem::replace(&mut call.route, fallback));
            }
            Self::Taken(own) if refusal.is_of_the_pool() => call.route = own,
            _ => return None,
        }
        call.fell_back = matches!(self, Self::Taken(_));
        guard.record.model = Some(call.route.name.clone());
        guard.transfer(call.route.pool(), Scope::default()).await
    }
}
