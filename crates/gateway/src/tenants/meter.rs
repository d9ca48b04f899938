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
    pub output_tokens: u32,
    pub is_last: bool,
}

#[derive(Default)]
struct State {
    latest: Reading,
    /// As far as the client has had the reply.
    passed_on: Reading,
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
        state.held_parts = state.held_parts.saturating_sub(1);
        self.pass_on(&mut state, reading);
    }

    /// For a client that has left. If some of its reply was still held back, returns how many output
    /// tokens it did get. The next update is then the one that is charged.
    pub fn forget_held(&self) -> Option<u32> {
        let mut state = self.state.lock();
        let was_held = std::mem::take(&mut state.held_parts) > 0 && !state.passed_on.is_last;
        was_held.then_some(state.passed_on.output_tokens)
    }

    fn pass_on(&self, state: &mut State, reading: Reading) {
        let (Reading { used, is_last, .. }, charged) = (reading, state.charged);
        let is_due = is_last || charged.tokens == 0 || used.tokens >= charged.tokens + STEP_TOKENS;
        if is_due && used != charged {
            self.registry.charge(&self.tenant, charged, used);
            state.charged = used;
        }
        state.passed_on = reading;
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        let last = if state.held_parts == 0 { state.latest } else { state.passed_on };
        self.pass_on(&mut state, Reading { is_last: true, ..last });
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
            let (used, is_last) = (amount(tokens, None), tokens == 500);
            meter.update(Reading { used, is_last, ..Reading::default() }, true);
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
