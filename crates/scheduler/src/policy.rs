//! Picks one of the backends that could start a request now. `docs/routing.md` gives the rules.

use std::cmp::Reverse;
use std::time::Duration;

use tailwise_core::{Moment, Policy};
use tailwise_prompt::Count;

use crate::Request;
use crate::backend::Backend;
use crate::belief::Overlap;
use crate::eligibility::Eligible;
use crate::pool::Pool;
use crate::speed::{Speed, Work};

/// What loading a model is taken to cost.
const LOAD_TIME: Duration = Duration::from_secs(5);
/// Stands in for the TTFT target when that is off.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(2);
/// A backend passed over this many times gets a request, so that its speed is judged again.
const DISPATCHES_BEFORE_RECHECK: u64 = 200;
/// A system prompt that this many recent requests share is worth warming on idle backends too.
const SHARERS_TO_SPREAD: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub replica: usize,
    pub count: Count,
    pub overlap: Overlap,
    pub load: u32,
    /// Before its own prefill can begin.
    pub wait: Duration,
    pub ttft: Duration,
    /// The replica whose speed stands for this one's.
    pub timed_as: usize,
}

impl Candidate {
    pub fn uncached(&self) -> u32 {
        self.count.tokens - self.overlap.tokens
    }
}

pub(crate) fn assess(
    now: Moment,
    pool: &Pool,
    backends: &[Backend],
    request: &Request,
    eligible: &[Eligible],
) -> Vec<Candidate> {
    // An unmeasured backend is taken to be as fast as the best, or it might never be tried.
    let probe = Work::prefill(eligible.first().map_or(0, |first| first.count.tokens));
    let measured = pool.replicas.iter().enumerate().filter(|(_, replica)| replica.speed.measured);
    let fastest = measured.min_by_key(|(_, replica)| replica.speed.time(probe)).map(|(at, _)| at);
    let assess = |&Eligible { replica: index, count }: &Eligible| {
        let replica = &pool.replicas[index];
        let backend = &backends[replica.backend.0];
        let timed_as = fastest.filter(|_| !replica.speed.measured).unwrap_or(index);
        let overlap = replica.belief.overlap(&request.prompt.blocks, count.tokens);
        let load = backend.load(now);
        let for_a_slot = backend.parallelism.slots().map_or(Duration::ZERO, |slots| {
            pool.service_time.saturating_mul(load.saturating_add(1).saturating_sub(slots))
                / slots.max(1)
        });
        let for_loading = if replica.offer.unloaded { LOAD_TIME } else { Duration::ZERO };
        let wait = backend.prefill_wait(now).saturating_add(for_a_slot).saturating_add(for_loading);
        let own = pool.replicas[timed_as].speed.time(Work::prefill(count.tokens - overlap.tokens));
        Candidate {
            replica: index,
            count,
            overlap,
            load,
            wait,
            ttft: wait.saturating_add(own),
            timed_as,
        }
    };
    eligible.iter().map(assess).collect()
}

pub(crate) fn choose(
    pool: &Pool,
    request: &Request,
    candidates: &[Candidate],
) -> Option<Candidate> {
    let last_used = |candidate: &Candidate| pool.replicas[candidate.replica].last_used;
    let chosen = match pool.policy {
        _ if candidates.len() == 1 => candidates.first(),
        Policy::RoundRobin => candidates.iter().min_by_key(|it| last_used(it)),
        Policy::LeastRequests => candidates.iter().min_by_key(|it| (it.load, last_used(it))),
        Policy::Prefix => {
            let affinity = Affinity::of(pool, request, candidates)?;
            affinity.home.or_else(|| affinity.spread(candidates.iter()))
        }
        Policy::Slo => Affinity::of(pool, request, candidates)?.soonest(candidates),
    };
    chosen.copied()
}

/// What the caches say about where a request belongs.
struct Affinity<'a> {
    pool: &'a Pool,
    /// The backend that holds this conversation, unless it is swamped.
    home: Option<&'a Candidate>,
    /// The backend that holds the most, if that is only a prefix too popular for one backend.
    popular: Option<&'a Candidate>,
    is_common_system_prompt: bool,
    least_load: u32,
}

impl<'a> Affinity<'a> {
    fn of(pool: &'a Pool, request: &Request, candidates: &'a [Candidate]) -> Option<Self> {
        let least_load = candidates.iter().map(|it| it.load).min()?;
        let warmest = candidates.iter().min_by_key(|it| (Reverse(it.overlap.blocks), it.load))?;
        let held = warmest.overlap.blocks;
        let (sharers, recent) = pool.recent_sharers(&request.prompt, held);
        // More than one and a half backends' share of the traffic.
        let is_popular = sharers >= 2 && 2 * sharers * pool.replicas.len() > 3 * recent;
        let is_preamble = held <= request.prompt.preamble_blocks;
        let named = pool
            .session_home(request)
            .and_then(|home| candidates.iter().find(|it| it.replica == home));
        let own = Some(warmest).filter(|_| held > 0 && !is_popular);
        let home = if is_preamble { named.or(own) } else { own.or(named) };
        Some(Self {
            pool,
            home: home.filter(|home| !is_swamped(home, least_load)),
            popular: is_popular.then_some(warmest),
            is_common_system_prompt: is_popular && is_preamble && sharers >= SHARERS_TO_SPREAD,
            least_load,
        })
    }

    /// The least loaded; then the warmest; then whichever has had least lately.
    fn spread(&self, among: impl Iterator<Item = &'a Candidate>) -> Option<&'a Candidate> {
        let warmth =
            |it: &Candidate| if self.is_common_system_prompt { 0 } else { it.overlap.blocks };
        let history = |it: &Candidate| {
            (self.pool.recent_dispatches_to(it.replica), self.pool.replicas[it.replica].last_used)
        };
        among.min_by(|a, b| {
            (a.load, warmth(b)).cmp(&(b.load, warmth(a))).then_with(|| history(a).cmp(&history(b)))
        })
    }

    fn soonest(&self, candidates: &'a [Candidate]) -> Option<&'a Candidate> {
        let target = self.pool.slo.ttft_target(candidates.first()?.count.tokens);
        let target = target.unwrap_or(DEFAULT_PATIENCE);
        let score = |candidate: &Candidate| self.score(candidate, target);
        let best = candidates.iter().map(score).min()?;
        let close_enough = |home: &&Candidate| home.ttft <= best + (best / 2).max(target / 10);
        let near_best = |it: &&Candidate| score(it) <= best + (best / 5).max(target / 100);
        (self.home.filter(close_enough))
            .or_else(|| candidates.iter().find(|it| self.needs_recheck(it, target)))
            .or_else(|| self.spread(candidates.iter().filter(near_best)))
    }

    /// The predicted TTFT, except that warming a popular prefix is free, as later requests repay
    /// it, provided that this one can afford it or the warm backend is swamped.
    fn score(&self, candidate: &Candidate, target: Duration) -> Duration {
        match self.popular {
            Some(warm) if candidate.ttft <= target || is_swamped(warm, self.least_load) => {
                let uncached = warm.uncached().min(candidate.uncached());
                candidate.wait.saturating_add(self.speed(candidate).time(Work::prefill(uncached)))
            }
            _ => candidate.ttft,
        }
    }

    /// A recheck that may miss the target is ten times rarer, and never loads a model.
    fn needs_recheck(&self, candidate: &Candidate, target: Duration) -> bool {
        let replica = &self.pool.replicas[candidate.replica];
        let patience = DISPATCHES_BEFORE_RECHECK * if candidate.ttft <= target { 1 } else { 10 };
        self.pool.dispatches - replica.last_used
            >= patience.max(self.pool.replicas.len() as u64 * 4)
            && candidate.load == 0
            && !replica.offer.unloaded
    }

    fn speed(&self, candidate: &Candidate) -> &Speed {
        &self.pool.replicas[candidate.timed_as].speed
    }
}

pub(crate) fn is_stale(pool: &Pool, replica: usize) -> bool {
    pool.dispatches - pool.replicas[replica].last_used >= DISPATCHES_BEFORE_RECHECK
}

fn is_swamped(candidate: &Candidate, least_load: u32) -> bool {
    candidate.load > least_load.saturating_mul(2).saturating_add(4)
}
