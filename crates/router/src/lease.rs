//! One request's hold on its tenant's cap and on a backend.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::Moment;
use tailwise_prompt::Prompt;
use tailwise_scheduler::{
    Alternatives, BackendId, Considered, Decision, Ending, Failure, Placement, PoolId, Refusal,
    Request, Scheduler, Scope, Ticket,
};
use tokio::sync::{Notify, oneshot};

use crate::Router;
use crate::replicas::{Claims, denial};
use crate::router::State;

/// It lasts from admission to the reply's last byte, through any wait and any retry. Dropping it
/// frees whatever it holds.
///
/// [`Router::admit`], [`Self::retry`], [`Self::resume`], [`Self::requeue`],
/// [`Self::reconsider`] and [`Self::transfer`] each ask for a decision, which [`Self::decision`] waits for.
pub struct Lease {
    router: Arc<Router>,
    ticket: Ticket,
    asked: Option<oneshot::Receiver<Decision>>,
    /// Set for batch work.
    preempted: Option<Arc<Notify>>,
    queued: Duration,
    queued_since: Option<Moment>,
    /// Its part of the limits that replicas share.
    claims: Option<Box<Claims>>,
    is_finished: bool,
}

/// How long a request waited at the gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waits {
    pub queued: Duration,
    /// The part of that in which its own tenant was at its cap.
    pub for_tenant_cap: Duration,
}

impl Lease {
    pub(crate) fn new(router: Arc<Router>, request: Request) -> Self {
        let mut claims = router.replicas.as_ref().map(|replicas| Claims::new(replicas, &request));
        let (sender, asked) = oneshot::channel();
        let mut preempted = None;
        let ticket =
            router.with(|State { scheduler, directory, waiters, preemptible, .. }, now| {
                let is_batch = scheduler.is_batch(&request);
                let ticket = scheduler.submit(now, request);
                waiters.insert(ticket, sender);
                preempted = is_batch.then(|| preemptible.entry(ticket).or_default().clone());
                if let Some(claims) = &mut claims {
                    claims.admitted(directory, scheduler.reserved_tokens(ticket));
                    claims.announce_wait(scheduler, directory, now, ticket);
                }
                ticket
            });
        Self {
            router,
            ticket,
            asked: Some(asked),
            preempted,
            queued: Duration::ZERO,
            queued_since: None,
            claims,
            is_finished: false,
        }
    }

    /// Waits for a backend or a refusal. It is not cancel safe: if the future is dropped, the lease
    /// can only be finished.
    pub async fn decision(&mut self) -> Decision {
        let decision = self.scheduled().await;
        if self.claims.is_none() { decision } else { Box::pin(self.confirm(decision)).await }
    }

    /// Resolves once the request is found to be held, which can take far longer than any other wait.
    /// It looks every `period`.
    pub fn until_held(&self, period: Duration) -> impl Future<Output = ()> + use<> {
        let (router, ticket) = (self.router.clone(), self.ticket);
        async move {
            tokio::time::sleep(period).await;
            while !router.with(|state, _| state.scheduler.is_held(ticket)) {
                tokio::time::sleep(period).await;
            }
        }
    }

    /// Resolves if the attempt under way should be cancelled, and then [requeued](Self::requeue).
    pub async fn until_preempted(&self) {
        let Some(preempted) = &self.preempted else { return std::future::pending().await };
        preempted.notified().await;
        while !self.router.with(|state, _| state.scheduler.is_preempted(self.ticket)) {
            preempted.notified().await;
        }
    }

    pub fn requeue(&mut self) {
        self.leave_backend(Ending::Unused);
        self.ask(Scheduler::requeue);
    }

    /// The attempt failed before its first token.
    pub fn retry(&mut self, failure: Failure) {
        self.leave_backend(Ending::Unused);
        self.ask(|scheduler, now, ticket| scheduler.retry(now, ticket, failure));
    }

    /// The stream broke after its first token. The request is now for the rest of it, which the
    /// `excluded` cannot take.
    pub fn resume(
        &mut self,
        failure: Failure,
        prompt: Arc<Prompt>,
        max_output: Option<u32>,
        excluded: &[BackendId],
    ) {
        self.leave_backend(Ending::Broken(failure));
        self.ask(|scheduler, now, ticket| {
            scheduler.resume(now, ticket, failure, prompt, max_output, excluded);
        });
    }

    /// Whether its backend is down or ejected, and sends nothing to anyone.
    pub fn has_gone_silent(&self) -> bool {
        self.router.with(|state, now| state.scheduler.has_gone_silent(now, self.ticket))
    }

    /// Whether its first output is so late that its backend seems to hang.
    pub fn is_overdue(&self) -> bool {
        self.router.with(|state, now| state.scheduler.is_overdue(now, self.ticket))
    }

    /// Whether another backend would get it, if its attempt were given up now.
    pub fn has_alternative(&self, among: Alternatives<'_>) -> bool {
        self.router.with(|state, now| state.scheduler.has_alternative(now, self.ticket, among))
    }

    /// Gives back a placement that was not used, because the backend's facts have changed.
    pub fn reconsider(&mut self) {
        self.leave_backend(Ending::Unused);
        self.ask(Scheduler::reconsider);
    }

    /// Offers a request that its pool has refused to another.
    pub fn transfer(&mut self, pool: PoolId, scope: Scope) {
        self.leave_backend(Ending::Unused);
        self.ask(|scheduler, now, ticket| scheduler.transfer(now, ticket, pool, scope));
    }

    /// The request goes out now, for the public model of this name.
    pub fn sending(&mut self, placement: &Placement, model: &str) {
        if let Some(claims) = &mut self.claims {
            claims.announce(model, placement.prediction.prompt_tokens);
        }
    }

    /// The engine may have more of the prompt cached than the scheduler knows, so the time to its
    /// first token must not be learnt as the backend's speed.
    pub fn ignore_prefill_time(&self) {
        self.router.with(|state, _| state.scheduler.ignore_wait(self.ticket));
    }

    pub fn first_token(&self) {
        if let Some(claims) = &self.claims {
            claims.first_token();
        }
        self.router.with(|state, now| state.scheduler.first_token(now, self.ticket));
    }

    /// The reply is whole, and its last bytes are about to go out. The client's next request may
    /// come before the lease ends, and then waits for this place under its tenant's cap instead of
    /// being refused.
    pub fn closing(&self) {
        self.router.with(|state, _| state.scheduler.closing(self.ticket));
    }

    /// Frees its place under the tenant's cap for the other replicas, where the client's next
    /// request may go.
    pub fn leave_shared_cap(&mut self) {
        if let Some(claims) = &mut self.claims {
            claims.leave_tenant();
        }
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// What each backend would have cost, to explain a refusal.
    pub fn considered(&self) -> Vec<Considered> {
        self.router.with(|state, now| state.scheduler.considered_for(now, self.ticket))
    }

    /// Its time on backends so far, with each moment split among the requests that ran in it.
    pub fn gpu_time(&self) -> Duration {
        self.router.with(|state, now| state.scheduler.gpu_time(now, self.ticket))
    }

    /// The time that it has spent waiting for decisions.
    pub fn queued(&self) -> Duration {
        let waiting = self.queued_since.map(|since| self.router.clock().now().since(since));
        self.queued + waiting.unwrap_or_default()
    }

    /// Frees everything, settles its tenant's tokens, and lets the scheduler learn from it. Only
    /// the first call does anything.
    pub fn finish(&mut self, ending: Ending) -> Waits {
        if std::mem::replace(&mut self.is_finished, true) {
            return Waits::default();
        }
        let (ticket, queued) = (self.ticket, self.queued());
        self.leave_backend(ending);
        self.leave_shared_cap();
        let (capped, used_tokens) =
            self.router.with(|State { scheduler, waiters, preemptible, .. }, now| {
                waiters.remove(&ticket);
                preemptible.remove(&ticket);
                (scheduler.capped_for(now, ticket), scheduler.finish(now, ticket, ending))
            });
        if let Some(claims) = self.claims.take() {
            claims.settle(used_tokens);
        }
        Waits { queued, for_tenant_cap: capped.min(queued) }
    }

    fn ask(&mut self, event: impl FnOnce(&mut Scheduler, Moment, Ticket)) {
        let (sender, asked) = oneshot::channel();
        self.asked = Some(asked);
        self.router.with(|state, now| {
            state.waiters.insert(self.ticket, sender);
            event(&mut state.scheduler, now, self.ticket);
        });
    }

    async fn scheduled(&mut self) -> Decision {
        let mut asked = self.asked.take().ok_or(Refusal::NoBackend)?;
        if let Ok(decision) = asked.try_recv() {
            return decision;
        }
        self.queued_since = Some(self.router.clock().now());
        let decision = asked.await.unwrap_or(Err(Refusal::NoBackend));
        (self.queued, self.queued_since) = (self.queued(), None);
        decision
    }

    /// A placement stands once the limits that replicas share have room for it. If they have none,
    /// the scheduler takes it back and decides again.
    async fn confirm(&mut self, mut decision: Decision) -> Decision {
        while let (Ok(placement), Some(claims)) = (&decision, &mut self.claims) {
            // A cap may have been changed while it waited.
            let claim =
                self.router.with(|state, _| claims.needed(&state.directory, placement.backend));
            let Err(denied) = claims.claim(claim).await else { break };
            claims.leave_backend(Ending::Unused);
            self.ask(|scheduler, now, ticket| scheduler.deny(now, ticket, denial(denied)));
            if let Some(claims) = &self.claims {
                claims.wait_for(denied);
            }
            decision = self.scheduled().await;
        }
        decision
    }

    /// Before the scheduler is told, so that the next request finds the slot free in Redis.
    fn leave_backend(&mut self, ending: Ending) {
        if let Some(claims) = &mut self.claims {
            claims.leave_backend(ending);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.finish(Ending::Abandoned);
    }
}
