//! Charges one request to its tenant, as its client gets the reply.
//!
//! A reply that hides a cache hit is held back. Were it charged as the engine wrote it, the tenant
//! could tell the hit from its own spend: by watching that while it waits, or by hanging up early.

use std::sync::Arc;

use parking_lot::Mutex;
use tailwise_store::state::Amount;

use super::Registry;
use crate::snapshot::Tenant;

/// A running stream is charged each time that it has grown by this many tokens, which is the most
/// that a kill forgets of it.
const STEP_TOKENS: u64 = 64;

/// Dropping it charges the rest.
pub(crate) struct Meter {
    registry: Arc<Registry>,
    tenant: Arc<Tenant>,
    state: Mutex<State>,
}

/// What a request has used up to some point of its reply.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reading {
    pub used: Amount,
    pub is_last: bool,
}

#[derive(Default)]
struct State {
    latest: Reading,
    /// As far as the client has had the reply.
    passed_on: Amount,
    charged: Amount,
    held_parts: usize,
}

impl Meter {
    pub fn new(registry: Arc<Registry>, tenant: Arc<Tenant>) -> Arc<Self> {
        Arc::new(Self { registry, tenant, state: Mutex::default() })
    }

    pub fn update(&self, reading: Reading, is_held_back: bool) {
        let mut state = self.state.lock();
        state.latest = reading;
        if !is_held_back {
            self.pass_on(&mut state, reading);
        }
    }

    /// For a part of the reply that has just come. The result is for [`Self::release`].
    pub fn hold(&self) -> Reading {
        let mut state = self.state.lock();
        state.held_parts += 1;
        state.latest
    }

    pub fn release(&self, reading: Reading) {
        let mut state = self.state.lock();
        state.held_parts -= 1;
        self.pass_on(&mut state, reading);
    }

    fn pass_on(&self, state: &mut State, Reading { used, is_last }: Reading) {
        let charged = state.charged;
        let is_due = is_last || charged.tokens == 0 || used.tokens >= charged.tokens + STEP_TOKENS;
        if is_due && used != charged {
            self.registry.charge(&self.tenant, charged, used);
            state.charged = used;
        }
        state.passed_on = used;
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        let used = if state.held_parts == 0 { state.latest.used } else { state.passed_on };
        self.pass_on(&mut state, Reading { used, is_last: true });
    }
}

#[cfg(test)]
mod tests {
    use tailwise_config::{Config, Flags, Period};

    use super::*;
    use crate::snapshot::Tenants;
    use crate::tenants::amount;

    #[test]
    fn what_is_held_back_is_not_charged_even_if_the_client_leaves() {
        let text = "backends.a.url = 'http://127.0.0.1:1'\ntenants.t.keys = []";
        let tenants = Tenants::new(&Config::from_text(text, &Flags::default()).unwrap());
        let tenant = tenants.named("t").unwrap();
        let registry = Registry::open("no such folder".as_ref(), None).unwrap();
        let spent = || {
            let rows = registry.accounts.all();
            rows.iter().map(|row| row.totals[Period::Month as usize].tokens).sum::<u64>()
        };
        let meter = Meter::new(registry.clone(), tenant.clone());
        let [first, second, _] = [10, 11, 500].map(|tokens| {
            meter.update(Reading { used: amount(tokens, None), is_last: tokens == 500 }, true);
            meter.hold()
        });
        assert_eq!(spent(), 0);
        meter.release(first);
        meter.release(second);
        assert_eq!(spent(), 10);
        drop(meter);
        assert_eq!(spent(), 11);
    }
}
