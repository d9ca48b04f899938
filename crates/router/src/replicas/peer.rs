//! Another replica's attempts and waiting requests, as they stand in this one's scheduler.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tailwise_cluster::{End, News, Start};
use tailwise_core::{Moment, OnOverload, Priority, Slo};
use tailwise_prompt::{Block, Prompt};
use tailwise_scheduler::{
    BackendId, Ending, Progress, Request, Scheduler, Scope, Served, TenantId, Ticket,
};
use tokio::time::Instant;

use super::waiting;
use crate::fleet::Directory;
use crate::router::State;
use crate::{Router, StoredResponse};

/// A replica that has said nothing for this long is taken to have no requests.
const MAX_SILENCE: Duration = Duration::from_secs(3);
const MAX_ATTEMPTS: usize = 65_536;
/// A plan looks only at the front of a queue, so more would add nothing.
const MAX_WAITING: usize = 1024;

pub(super) struct Peer {
    heard_at: Instant,
    attempts: HashMap<u64, (Ticket, Progress)>,
    waiting: HashMap<u64, Ticket>,
    /// The attempts that are batch work, until their starts are heard.
    batch: HashSet<u64>,
}

impl Peer {
    pub fn new() -> Self {
        Self {
            heard_at: Instant::now(),
            attempts: HashMap::default(),
            waiting: HashMap::default(),
            batch: HashSet::default(),
        }
    }

    pub fn hear(&mut self, router: &Router, news: Vec<News>) {
        /// Each event has the queues planned again. More than this are a backlog, which would only
        /// grow that way, so they get one plan together.
        const MAX_PLANS: usize = 8;

        self.heard_at = Instant::now();
        let is_backlog = news.len() > MAX_PLANS;
        router.with(|State { scheduler, directory, .. }, now| {
            let take_all = |scheduler: &mut Scheduler| {
                news.into_iter()
                    .for_each(|item| self.take(router, scheduler, directory, now, item));
            };
            if is_backlog { scheduler.reconfigure(now, take_all) } else { take_all(scheduler) }
        });
    }

    /// Returns whether it was silent.
    pub fn end_if_silent(&mut self, router: &Router) -> bool {
        let is_silent = self.heard_at.elapsed() > MAX_SILENCE;
        if is_silent {
            let waiting = self.waiting.drain().map(|(_, ticket)| ticket);
            for ticket in waiting.chain(self.attempts.drain().map(|(_, (ticket, _))| ticket)) {
                router.with(|state, now| finish(&mut state.scheduler, now, ticket, End::Failed));
            }
        }
        is_silent
    }

    fn take(
        &mut self,
        router: &Router,
        scheduler: &mut Scheduler,
        directory: &Directory,
        now: Moment,
        news: News,
    ) {
        match news {
            News::Waiting(number, waiting) => {
                if self.waiting.len() < MAX_WAITING
                    && !self.waiting.contains_key(&number)
                    && let Some(request) = waiting::read(directory, now, waiting)
                    && let Some(ticket) = scheduler.adopt_waiting(now, request)
                {
                    self.waiting.insert(number, ticket);
                }
            }
            News::Batch(attempt) => {
                if self.batch.len() < MAX_ATTEMPTS {
                    self.batch.insert(attempt);
                }
            }
            News::Started(attempt, start) => {
                let is_batch = self.batch.remove(&attempt);
                if self.attempts.len() < MAX_ATTEMPTS && !self.attempts.contains_key(&attempt) {
                    let adopted = adopt(scheduler, directory, now, start, is_batch);
                    self.attempts.extend(adopted.map(|adopted| (attempt, adopted)));
                }
                // Only now, or its place would look free in between.
                self.stop_waiting(scheduler, now, attempt);
            }
            News::FirstToken(attempt) => {
                if let Some((ticket, progress)) = self.attempts.get(&attempt) {
                    progress.set(progress.get().max(1));
                    scheduler.first_token(now, *ticket);
                }
            }
            News::Ended(attempt, end) => {
                if let Some((ticket, _)) = self.attempts.remove(&attempt) {
                    finish(scheduler, now, ticket, end);
                }
                self.stop_waiting(scheduler, now, attempt);
            }
            // The full list makes good any news that was lost.
            News::Running(running) => {
                let chunks: HashMap<_, _> = running.into_iter().collect();
                self.attempts.retain(|attempt, (ticket, progress)| {
                    match chunks.get(attempt) {
                        Some(chunks) => progress.set(*chunks),
                        None => finish(scheduler, now, *ticket, End::Failed),
                    }
                    chunks.contains_key(attempt)
                });
                self.batch.retain(|attempt| chunks.contains_key(attempt));
                self.waiting.retain(|_, ticket| scheduler.waits_with_deadline(*ticket));
            }
            News::Response { id, tenant, backend: server, conversation } => {
                let tenant = TenantId(tenant);
                router.responses.remember(id, StoredResponse { tenant, server, conversation });
            }
        }
    }

    fn stop_waiting(&mut self, scheduler: &mut Scheduler, now: Moment, number: u64) {
        if let Some(ticket) = self.waiting.remove(&number) {
            scheduler.finish(now, ticket, Ending::Unused);
        }
    }
}

fn adopt(
    scheduler: &mut Scheduler,
    directory: &Directory,
    now: Moment,
    start: Start,
    is_batch: bool,
) -> Option<(Ticket, Progress)> {
    let charge = start.charge;
    let (mut request, backend) = read_start(directory, now, start)?;
    if is_batch {
        request.priority = Priority::Batch;
        (request.slo.ttft, request.slo.e2e) = (None, None);
    }
    let progress = request.progress.clone();
    Some((scheduler.adopt(now, request, backend, charge)?, progress))
}

/// `None` if its model or its backend is not known here.
pub(super) fn read_start(
    directory: &Directory,
    now: Moment,
    start: Start,
) -> Option<(Request, BackendId)> {
    let mut prompt = Prompt::from_hashes(start.prompt_tokens.max(1), 1, []);
    prompt.blocks = start.blocks.into_iter().map(|(hash, end)| Block { hash, end }).collect();
    (prompt.preamble_blocks, prompt.inputs) = (start.preamble_blocks, start.inputs);
    let endpoint = start.endpoint.parse().ok()?;
    let (backend, server) = directory.server(start.backend)?;
    let (pool, slo) = server.pools.iter().find_map(|pool| {
        let (model, slo) = directory.pools.get(pool)?;
        (**model == start.model).then_some((*pool, *slo))
    })?;
    let request = Request {
        pool,
        tenant: TenantId(start.tenant),
        slo: Slo { tpot: start.tpot, ..slo },
        on_overload: OnOverload::Defer,
        priority: Priority::Interactive,
        queue_timeout: None,
        arrived: now,
        endpoint,
        prompt: prompt.into(),
        max_output: start.max_output,
        allows_truncation: false,
        choices: start.choices,
        streams: start.streams,
        session: start.session,
        progress: Progress::default(),
        scope: Scope::default(),
    };
    Some((request, backend))
}

/// A failure is not held against the backend, since each replica judges health from its own
/// attempts.
fn finish(scheduler: &mut Scheduler, now: Moment, ticket: Ticket, end: End) {
    let ending = match end {
        End::Served { prompt_tokens, cached_tokens, output_tokens, decode_time } => {
            Ending::Served(Served { prompt_tokens, cached_tokens, output_tokens, decode_time })
        }
        End::Abandoned => Ending::Abandoned,
        End::Failed => Ending::Unused,
    };
    scheduler.finish(now, ticket, ending);
}
