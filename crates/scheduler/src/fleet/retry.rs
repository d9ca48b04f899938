//! A request's failed attempts, and the budget that retries come out of.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use tailwise_core::Moment;

use super::{Fleet, eligible_among};
use crate::id::{BackendId, PoolId, TenantId};
use crate::request::{Failure, Lack, Request, Scope};
use crate::settings::Settings;

/// The attempts at one request that have failed.
#[derive(Debug, Default)]
pub(crate) struct Attempts {
    pub(super) failed: Vec<FailedAttempt>,
    /// The backends that answered with a server error, until it is known whose fault that was.
    pub(super) erred: Vec<BackendId>,
    /// How many of them [cost work](cost_work).
    pub(super) costly: u32,
    /// What its tenant was charged for a stream that broke. The continuation has all of that in its
    /// prompt, so it is given back once that begins.
    pub resumed_tokens: f64,
}

#[derive(Debug)]
pub(super) struct FailedAttempt {
    pub backend: BackendId,
    /// A backend that answered with an error is ruled out only in this pool, as it may yet serve
    /// the model's fallback. One that did not answer is ruled out in all.
    pub only_in: Option<PoolId>,
    /// What the backend said that it does not have.
    pub lack: Option<Lack>,
}

impl Attempts {
    pub(super) fn record(&mut self, backend: BackendId, pool: PoolId, failure: Failure) {
        let has_answered = !matches!(failure, Failure::Fault | Failure::Unreachable);
        let lack = if let Failure::Lacks(lack) = failure { Some(lack) } else { None };
        self.failed.push(FailedAttempt { backend, only_in: has_answered.then_some(pool), lack });
        if failure == Failure::Erred {
            self.erred.push(backend);
        }
        self.costly += u32::from(cost_work(failure));
    }

    /// Keeps the request from these backends, in every pool.
    pub fn rule_out(&mut self, backends: &[BackendId]) {
        for &backend in backends {
            if self.on(backend).all(|failed| failed.only_in.is_some()) {
                self.failed.push(FailedAttempt { backend, only_in: None, lack: None });
            }
        }
    }

    pub(super) fn on(&self, backend: BackendId) -> impl Iterator<Item = &FailedAttempt> {
        self.failed.iter().filter(move |failed| failed.backend == backend)
    }
}

/// Where a request could go if its attempt were given up.
#[derive(Clone, Copy, Debug)]
pub struct Alternatives<'a> {
    /// Besides its own.
    pub pools: &'a [PoolId],
    pub excluded: &'a [BackendId],
    /// How the attempt would be said to have failed.
    pub failure: Failure,
    /// The attempt may yet succeed, so it is not given up for a place in a queue.
    pub needs_free_slot: bool,
}

impl Fleet {
    /// Whether a request that runs on `current` would get another attempt, on a backend that is up.
    pub fn has_alternative(
        &self,
        now: Moment,
        request: &Request,
        attempts: &Attempts,
        current: BackendId,
        among: Alternatives<'_>,
        settings: &Settings,
    ) -> bool {
        let is_failover = attempts.costly == 0 && !self.backend(current).is_up();
        let may_retry = attempts.costly + 1 < settings.max_attempts
            && (is_failover || self.retry_budget.has_one_for(request.tenant));
        if request.scope.is_copy || (cost_work(among.failure) && !may_retry) {
            return false;
        }
        let is_open = |id: BackendId| {
            let backend = self.backend(id);
            id != current
                && !among.excluded.contains(&id)
                && backend.is_up()
                && (!among.needs_free_slot || backend.has_free_slot(now))
        };
        among.pools.iter().chain([&request.pool]).any(|&id| {
            let (pool, only) = (self.pool(id), request.scope.only.clone());
            let open =
                (0..pool.deployments.len()).filter(|at| is_open(pool.deployments[*at].backend));
            let moved =
                Request { pool: id, scope: Scope { only, ..Scope::default() }, ..request.clone() };
            let open = open.collect::<Vec<_>>().into_iter();
            eligible_among(open, now, pool, self.backends(), &moved, attempts).is_ok()
        })
    }
}

/// Whether the attempt added to a backend's load. Only such failures use up attempts and budget.
pub(super) fn cost_work(failure: Failure) -> bool {
    matches!(failure, Failure::Fault | Failure::Erred | Failure::Busy | Failure::BadOutput)
}

/// A token bucket of retries that requests refill, so that retries cannot multiply an overload.
///
/// A tenant gets a retry only while it owes fewer than are left, so one whose requests fail
/// everywhere cannot take the others'.
#[derive(Debug)]
pub(crate) struct RetryBudget {
    left: f64,
    /// What each tenant has spent and not earned back, since the bucket was last full.
    owed: HashMap<TenantId, f64, FixedState>,
}

impl RetryBudget {
    /// Each request earns a fifth of a retry, so a failing fleet sees at most 1.2 times its traffic.
    const EARNED_PER_REQUEST: f64 = 0.2;
    /// Enough retries for all the requests of one full backend.
    const CAPACITY: f64 = 256.0;

    pub fn earn(&mut self, tenant: TenantId) {
        self.left = (self.left + Self::EARNED_PER_REQUEST).min(Self::CAPACITY);
        if self.left == Self::CAPACITY {
            self.owed.clear();
        } else if let Some(owed) = self.owed.get_mut(&tenant) {
            *owed = (*owed - Self::EARNED_PER_REQUEST).max(0.0);
        }
    }

    fn has_one_for(&self, tenant: TenantId) -> bool {
        self.left >= 1.0 + self.owed.get(&tenant).unwrap_or(&0.0)
    }

    pub(super) fn spend(&mut self, tenant: TenantId) -> bool {
        let is_affordable = self.has_one_for(tenant);
        self.left -= f64::from(is_affordable);
        if is_affordable && tenant != TenantId::NONE {
            *self.owed.entry(tenant).or_default() += 1.0;
        }
        is_affordable
    }
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self { left: Self::CAPACITY, owed: HashMap::default() }
    }
}
