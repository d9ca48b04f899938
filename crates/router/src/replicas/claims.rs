//! What one request holds in Redis, and the news of it that the other replicas get.

use std::sync::Arc;

use dashmap::DashMap;
use tailwise_cluster::{
    Charge, Claim, Cluster, Denied, End, Lease as HeldPlace, News, Place, Rate, Resource, Start,
};
use tailwise_core::{Moment, Priority};
use tailwise_scheduler::{
    BackendId, Denial, Ending, Progress, Refusal, Request, Scheduler, Served, TenantRules, Ticket,
};

use super::{Replicas, waiting};
use crate::fleet::Directory;

pub(crate) struct Claims {
    cluster: Arc<Cluster>,
    attempts: Arc<DashMap<u64, Progress>>,
    request: Request,
    /// Its tenant's, as last seen. They still apply if the tenant is removed while it waits.
    rules: Option<TenantRules>,
    places: Vec<HeldPlace>,
    tokens: Option<Charge>,
    /// It has passed its tenant's limits, which a retry does not claim again.
    is_admitted: bool,
    /// The tokens that it has reserved, until the other replicas are told.
    unannounced_tokens: Option<f64>,
    /// The identity of the backend that it was last placed on.
    server: u64,
    /// The number under which the other replicas know its attempt.
    attempt: Option<u64>,
    /// The number under which they know that it waits, which its attempt takes over.
    waiting: Option<u64>,
}

impl Claims {
    pub fn new(replicas: &Replicas, request: &Request) -> Box<Self> {
        Box::new(Self {
            cluster: replicas.cluster.clone(),
            attempts: replicas.attempts.clone(),
            request: request.clone(),
            rules: None,
            places: Vec::new(),
            tokens: None,
            is_admitted: false,
            unannounced_tokens: None,
            server: 0,
            attempt: None,
            waiting: None,
        })
    }

    pub fn admitted(&mut self, directory: &Directory, reserved_tokens: f64) {
        self.rules = directory.tenants.get(&self.request.tenant).copied();
        self.unannounced_tokens = Some(reserved_tokens);
    }

    /// What it must claim to be sent to this backend.
    pub fn needed(&mut self, directory: &Directory, backend: BackendId) -> Claim {
        let (mut claim, id) = (Claim::default(), self.request.tenant);
        self.rules = directory.tenants.get(&id).copied().or(self.rules);
        if let Some(rules) = self.rules.filter(|_| !self.is_admitted) {
            let rate = |resource, amount| move |per_minute| Rate { resource, per_minute, amount };
            let tokens = self.unannounced_tokens.unwrap_or(0.0);
            claim.rates.extend(rules.requests_per_minute.map(rate(Resource::Requests(id), 1.0)));
            claim.rates.extend(rules.tokens_per_minute.map(rate(Resource::Tokens(id), tokens)));
            let resource = Resource::Tenant(id);
            claim.places.extend(rules.max_concurrency.map(|cap| Place { resource, cap }));
        }
        if let Some(server) = directory.servers.get(&backend) {
            self.server = server.identity;
            let resource = Resource::Backend(server.identity);
            claim.places.extend(server.slots.map(|cap| Place { resource, cap }));
        }
        claim
    }

    /// Asks Redis only if some limit applies.
    pub async fn claim(&mut self, claim: Claim) -> Result<(), Denied> {
        if !(claim.rates.is_empty() && claim.places.is_empty()) {
            let grant = self.cluster.claim(claim).await?;
            self.places.extend(grant.leases);
            self.tokens = self.tokens.take().or(grant.tokens);
        }
        self.is_admitted = true;
        Ok(())
    }

    /// Joins the replicas that wait for the place. The scheduler must have been told of the denial
    /// first, or it would say that it needs none.
    pub fn wait_for(&self, denied: Denied) {
        if let Denied::Full { place, .. } = denied {
            self.cluster.want(place);
        }
    }

    /// Lets the other replicas plan for it, if it has been queued with a deadline.
    pub fn announce_wait(
        &mut self,
        scheduler: &Scheduler,
        directory: &Directory,
        now: Moment,
        ticket: Ticket,
    ) {
        if scheduler.waits_with_deadline(ticket)
            && let Some(likeliest) = scheduler.considered_for(now, ticket).first()
            && let Some(server) = directory.servers.get(&likeliest.backend)
            && let Some((model, _)) = directory.pools.get(&self.request.pool)
        {
            let tokens = scheduler.estimate_tokens(self.request.pool, &self.request.prompt);
            let start = Start { backend: server.identity, ..self.start(model, tokens) };
            let waiting = waiting::describe(directory, now, &self.request, start);
            self.cluster.tell(&News::Waiting(*self.waiting.insert(fastrand::u64(..)), waiting));
        }
    }

    pub fn announce(&mut self, model: &str, prompt_tokens: u32) {
        let start =
            Start { charge: self.unannounced_tokens.take(), ..self.start(model, prompt_tokens) };
        // Peers end an attempt that is missing from the list, so it is listed before its start is
        // told, and until its end is.
        let attempt =
            *self.attempt.insert(self.waiting.take().unwrap_or_else(|| fastrand::u64(..)));
        self.attempts.insert(attempt, self.request.progress.clone());
        if self.request.priority == Priority::Batch {
            self.cluster.tell(&News::Batch(attempt));
        }
        self.cluster.tell(&News::Started(attempt, start));
    }

    fn start(&self, model: &str, prompt_tokens: u32) -> Start {
        let Request { prompt, endpoint, tenant, slo, .. } = &self.request;
        Start {
            model: model.into(),
            endpoint: endpoint.as_str().into(),
            backend: self.server,
            tenant: tenant.0,
            prompt_tokens,
            blocks: prompt.blocks.iter().map(|block| (block.hash, block.end)).collect(),
            preamble_blocks: prompt.preamble_blocks,
            inputs: prompt.inputs,
            choices: self.request.choices,
            max_output: self.request.max_output,
            streams: self.request.streams,
            session: self.request.session,
            tpot: slo.tpot,
            charge: None,
        }
    }

    pub fn first_token(&self) {
        if let Some(attempt) = self.attempt {
            self.cluster.tell(&News::FirstToken(attempt));
        }
    }

    pub fn leave_tenant(&mut self) {
        self.places.retain(|place| !matches!(place.resource, Resource::Tenant(_)));
    }

    /// Ends its attempt, or the wait that the other replicas were told of.
    pub fn leave_backend(&mut self, ending: Ending) {
        self.places.retain(|place| !matches!(place.resource, Resource::Backend(_)));
        let Some(attempt) = self.attempt.take().or(self.waiting.take()) else { return };
        let end = match ending {
            Ending::Served(Served { prompt_tokens, cached_tokens, output_tokens, decode_time }) => {
                End::Served { prompt_tokens, cached_tokens, output_tokens, decode_time }
            }
            Ending::Abandoned => End::Abandoned,
            Ending::Broken(_) | Ending::Unused => End::Failed,
        };
        self.cluster.tell(&News::Ended(attempt, end));
        self.attempts.remove(&attempt);
    }

    /// Charges its tenant what it used, in place of what it reserved.
    pub fn settle(self: Box<Self>, used_tokens: f64) {
        if let Some(mut charge) = self.tokens {
            charge.used = used_tokens;
        }
    }
}

/// What the scheduler is told when Redis denies a claim.
pub(crate) fn denial(denied: Denied) -> Denial {
    match denied {
        Denied::Full { place: Place { resource: Resource::Tenant(_), .. }, allowance } => {
            Denial::TenantFull { allowance }
        }
        Denied::Full { allowance, .. } => Denial::BackendFull { allowance },
        Denied::Rate { rate, wait: retry_after } => {
            let (limit, tokens) = (rate.per_minute, rate.amount as u32);
            Denial::Refused(match rate.resource {
                Resource::Tokens(_) => Refusal::TokenRate { limit, tokens, retry_after },
                _ => Refusal::RequestRate { limit, retry_after },
            })
        }
    }
}
