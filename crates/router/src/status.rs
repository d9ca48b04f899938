use std::time::Duration;

use tailwise_core::Moment;
use tailwise_prompt::Prompt;
use tailwise_scheduler::{
    BackendId, BackendStatus, Health, Learnt, PoolId, Scheduler, TenantId, TenantStatus, Ticket,
    Wait,
};

use crate::Router;

/// Reads the router's state. Each call takes the lock for itself, so that a page of thousands of
/// tenants does not hold up requests.
#[derive(Clone, Copy)]
pub struct Status<'a>(&'a Router);

impl<'a> Status<'a> {
    pub(crate) fn of(router: &'a Router) -> Self {
        Self(router)
    }

    pub fn backend(self, id: BackendId) -> BackendStatus {
        self.read(|scheduler, now| scheduler.status(now, id))
    }

    pub fn health(self, id: BackendId) -> Health {
        self.read(|scheduler, _| scheduler.health(id))
    }

    /// For each of its models that has been measured.
    pub fn learnt(self, id: BackendId) -> Vec<Learnt> {
        self.read(|scheduler, _| scheduler.learnt_about(id).collect())
    }

    pub fn tenant(self, id: TenantId) -> TenantStatus {
        self.read(|scheduler, now| scheduler.tenant_status(now, id))
    }

    /// What a request waits for now, and how long it has waited for its tenant's cap.
    pub fn wait(self, ticket: Ticket) -> (Option<Wait>, Duration) {
        self.read(|scheduler, now| (scheduler.wait_of(ticket), scheduler.capped_for(now, ticket)))
    }

    /// The requests that wait for a backend of these pools.
    pub fn queued(self, pools: &[PoolId]) -> usize {
        self.read(|scheduler, _| pools.iter().map(|pool| scheduler.queued(*pool)).sum())
    }

    /// Those of them that are batch work.
    pub fn backlog(self, pools: &[PoolId]) -> usize {
        self.read(|scheduler, _| pools.iter().map(|pool| scheduler.backlog(*pool)).sum())
    }

    /// Those of them that are held until their conversations have a place.
    pub fn held(self, pools: &[PoolId]) -> usize {
        self.read(|scheduler, _| pools.iter().map(|pool| scheduler.held(*pool)).sum())
    }

    /// How many backends like their present ones the pools' interactive requests need.
    pub fn backends_needed(self, pools: &[PoolId]) -> Option<f64> {
        self.read(|scheduler, now| {
            let needed = pools.iter().filter_map(|pool| scheduler.backends_needed(now, *pool));
            needed.reduce(|one, other| one + other)
        })
    }

    /// Whether some backend lists the pool's model, up or not.
    pub fn has_backends(self, pool: PoolId) -> bool {
        self.read(|scheduler, _| scheduler.is_served(pool))
    }

    /// Whether one of the pool's backends would be tried.
    pub fn is_in_service(self, pool: PoolId) -> bool {
        self.read(|scheduler, _| scheduler.is_in_service(pool))
    }

    pub fn estimate_tokens(self, pool: PoolId, prompt: &Prompt) -> u32 {
        self.read(|scheduler, _| scheduler.estimate_tokens(pool, prompt))
    }

    fn read<T>(self, read: impl FnOnce(&mut Scheduler, Moment) -> T) -> T {
        self.0.with(|state, now| read(&mut state.scheduler, now))
    }
}
