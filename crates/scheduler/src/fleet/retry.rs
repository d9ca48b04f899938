//! A request's failed attempts, and the budget that retries come out of.

use crate::id::{BackendId, PoolId};
use crate::request::{Failure, Lack};

/// The attempts at one request that have failed.
#[derive(Debug, Default)]
pub(crate) struct Attempts {
    pub(super) failed: Vec<FailedAttempt>,
    /// The backends that answered with a server error, until it is known whose fault that was.
    pub(super) erred: Vec<BackendId>,
    /// How many of them [cost work](cost_work).
    pub(super) costly: u32,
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

    pub(super) fn on(&self, backend: BackendId) -> impl Iterator<Item = &FailedAttempt> {
        self.failed.iter().filter(move |failed| failed.backend == backend)
    }
}

/// Whether the attempt added to a backend's load. Only such failures use up attempts and budget.
pub(super) fn cost_work(failure: Failure) -> bool {
    matches!(failure, Failure::Fault | Failure::Erred | Failure::Busy | Failure::BadOutput)
}

/// A token bucket of retries that requests refill, so that retries cannot multiply an overload.
#[derive(Debug)]
pub(crate) struct RetryBudget(f64);

impl RetryBudget {
    /// Each request earns a fifth of a retry, so a failing fleet sees at most 1.2 times its traffic.
    const EARNED_PER_REQUEST: f64 = 0.2;
    /// Enough retries for all the requests of one full backend.
    const CAPACITY: f64 = 256.0;

    pub fn earn(&mut self) {
        self.0 = (self.0 + Self::EARNED_PER_REQUEST).min(Self::CAPACITY);
    }

    pub(super) fn spend(&mut self) -> bool {
        let is_affordable = self.0 >= 1.0;
        self.0 -= f64::from(is_affordable);
        is_affordable
    }
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self(Self::CAPACITY)
    }
}
