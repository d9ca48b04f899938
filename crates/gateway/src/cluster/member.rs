//! One request's leases, and the news that it makes.

use std::sync::Arc;

use tailwise_cluster::{Charge, Claim, Denied, End, Lease, News, Place, Rate, Resource, Start};
use tailwise_core::Record;
use tailwise_scheduler::{Denial, Ending, Refusal, Request, Served};

use super::Replicas;
use crate::backend::Backend;
use crate::tenants::Tenant;

pub(crate) struct Member {
    replicas: Arc<Replicas>,
    request: Request,
    leases: Vec<Lease>,
    tokens: Option<Charge>,
    /// It has passed its tenant's limits.
    is_admitted: bool,
    /// The tokens that it has reserved, until the other replicas are told.
    pub untold_charge: Option<f64>,
    run: Option<u64>,
}

impl Member {
    pub fn new(replicas: &Arc<Replicas>, request: &Request) -> Box<Self> {
        Box::new(Self {
            replicas: replicas.clone(),
            request: request.clone(),
            leases: Vec::new(),
            tokens: None,
            is_admitted: false,
            untold_charge: None,
            run: None,
        })
    }

    /// Asks Redis only if some limit applies.
    pub async fn claim(
        &mut self,
        tenant: Option<&Tenant>,
        backend: &Backend,
    ) -> Result<(), Denied> {
        let mut claim = Claim::default();
        if let Some(Tenant { id, spec, .. }) = tenant.filter(|_| !self.is_admitted) {
            let rate = |resource, amount| move |per_minute| Rate { resource, per_minute, amount };
            let tokens = self.untold_charge.unwrap_or(0.0);
            claim.rates.extend(spec.requests_per_minute.map(rate(Resource::Requests(*id), 1.0)));
            claim.rates.extend(spec.tokens_per_minute.map(rate(Resource::Tokens(*id), tokens)));
            let resource = Resource::Tenant(*id);
            claim.places.extend(spec.max_concurrency.map(|cap| Place { resource, cap }));
        }
        let resource = Resource::Backend(backend.identity);
        claim.places.extend(backend.slots().map(|cap| Place { resource, cap }));
        if !(claim.rates.is_empty() && claim.places.is_empty()) {
            let grant = self.replicas.cluster.claim(claim).await?;
            self.leases.extend(grant.leases);
            self.tokens = self.tokens.take().or(grant.tokens);
        }
        self.is_admitted = true;
        Ok(())
    }

    /// What the scheduler is to be told.
    pub fn denial(denied: Denied) -> Denial {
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

    /// Only after the scheduler has been told, or there would seem to be no need.
    pub fn wait_after(&self, denied: Denied) {
        if let Denied::Full { place, .. } = denied {
            self.replicas.cluster.want(place);
        }
    }

    pub fn started(&mut self, record: &Record, backend: &Backend) {
        let Request {
            prompt, endpoint, tenant, max_output, choices, streams, session, slo, ..
        } = &self.request;
        let start = Start {
            model: record.model.as_deref().unwrap_or_default().into(),
            endpoint: endpoint.as_str().into(),
            backend: backend.identity,
            tenant: tenant.0,
            prompt_tokens: record.prediction.map_or(0, |it| it.prompt_tokens),
            blocks: prompt.blocks.iter().map(|block| (block.hash, block.end)).collect(),
            preamble_blocks: prompt.preamble_blocks,
            inputs: prompt.inputs,
            choices: *choices,
            max_output: *max_output,
            streams: *streams,
            session: *session,
            tpot: slo.tpot,
            charge: self.untold_charge.take(),
        };
        // Listed before its start is told and until its end is, so that no report drops it early.
        let run = *self.run.insert(fastrand::u64(..));
        self.replicas.runs.lock().insert(run, self.request.progress.clone());
        self.replicas.cluster.tell(&News::Started(run, start));
    }

    pub fn first_token(&self) {
        self.run.into_iter().for_each(|run| self.replicas.cluster.tell(&News::FirstToken(run)));
    }

    pub fn leave_tenant(&mut self) {
        self.leases.retain(|lease| !matches!(lease.resource, Resource::Tenant(_)));
    }

    /// Before the scheduler is told, so that the next request finds the slot free.
    pub fn leave_backend(&mut self, ending: Ending) {
        self.leases.retain(|lease| !matches!(lease.resource, Resource::Backend(_)));
        let Some(run) = self.run.take() else { return };
        let how = match ending {
            Ending::Served(Served { prompt_tokens, cached_tokens, output_tokens, decode_time }) => {
                End::Served { prompt_tokens, cached_tokens, output_tokens, decode_time }
            }
            Ending::Abandoned => End::Abandoned,
            Ending::Broken(_) | Ending::Unused => End::Failed,
        };
        self.replicas.cluster.tell(&News::Ended(run, how));
        self.replicas.runs.lock().remove(&run);
    }

    pub fn settle(&mut self, used_tokens: f64) {
        self.tokens.iter_mut().for_each(|charge| charge.used = used_tokens);
    }
}
