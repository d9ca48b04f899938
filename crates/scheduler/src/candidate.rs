//! A backend that may take a request, and what the caches say about where the request belongs.

use std::cmp::Reverse;

use tailwise_core::Moment;
use tailwise_prompt::Count;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Request;
use crate::backend::Backend;
use crate::belief::Overlap;
use crate::eligibility::Eligible;
use crate::pool::Pool;
use crate::speed::Work;

/// A system prompt that this many recent requests share is worth warming on idle backends too.
const SHARERS_TO_SPREAD: usize = 8;
/// How much later than elsewhere a conversation may start at home, as a share of the target.
const HOME_BONUS: f64 = 0.1;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub replica: usize,
    pub count: Count,
    pub overlap: Overlap,
    pub load: u32,
    pub reserved_kv: u32,
    pub has_kv_limit: bool,
    /// The tokens that it is treated as holding: more than it does if the prefix is popular.
    pub credited_tokens: u32,
    /// Above zero for the backend that holds this conversation, unless it is swamped.
    pub home_bonus: f64,
    /// The blocks that count when breaking a tie.
    pub warmth: usize,
    /// For a prefix that no backend holds: a draw on which every gateway agrees. Zero otherwise.
    pub lot: u32,
}

impl Candidate {
    pub fn uncached(&self) -> u32 {
        self.count.tokens - self.overlap.tokens
    }

    pub fn prefill(&self) -> Work {
        Work::prefill(self.overlap.tokens, self.uncached())
    }

    pub fn charged_prefill(&self) -> Work {
        Work::prefill(self.credited_tokens, self.count.tokens - self.credited_tokens)
    }
}

pub(crate) fn candidates(
    now: Moment,
    pool: &Pool,
    backends: &[Backend],
    request: &Request,
    eligible: &[Eligible],
) -> Vec<Candidate> {
    let candidate = |&Eligible { replica: index, count }: &Eligible| {
        let replica = &pool.replicas[index];
        let backend = &backends[replica.backend.0];
        let overlap = replica.belief.overlap(&request.prompt.blocks, count.tokens);
        Candidate {
            replica: index,
            count,
            overlap,
            load: backend.load(now),
            reserved_kv: pool.kv_need(request, count),
            has_kv_limit: backend.kv_limit.is_some(),
            credited_tokens: overlap.tokens,
            home_bonus: 0.0,
            warmth: overlap.blocks,
            lot: backend
                .identity
                .zip(request.prompt.blocks.first())
                .map_or(0, |(identity, block)| {
                    xxh3_64_with_seed(&block.hash.to_le_bytes(), identity) as u32
                }),
        }
    };
    let mut candidates: Vec<_> = eligible.iter().map(candidate).collect();
    apply_affinity(pool, request, &mut candidates);
    candidates
}

fn apply_affinity(pool: &Pool, request: &Request, candidates: &mut [Candidate]) {
    let warmest = candidates.iter().min_by_key(|it| (Reverse(it.overlap.blocks), it.load)).copied();
    let Some(warmest) = warmest.filter(|_| candidates.len() > 1) else { return };
    let least_load = candidates.iter().map(|it| it.load).min().unwrap_or(0);
    let held = warmest.overlap.blocks;
    let (sharers, recent) = pool.recent_sharers(&request.prompt, held);
    // More than one and a half backends' share of the traffic.
    let is_popular = sharers >= 2 && 2 * sharers * pool.replicas.len() > 3 * recent;
    let is_preamble = held <= request.prompt.preamble_blocks;
    let (named, own) =
        (pool.session_home(request), (held > 0 && !is_popular).then_some(warmest.replica));
    let home = if is_preamble { named.or(own) } else { own.or(named) };
    for candidate in candidates {
        candidate.lot *= u32::from(held == 0);
        let is_swamped = candidate.load > least_load.saturating_mul(2).saturating_add(4);
        if home == Some(candidate.replica) && !is_swamped {
            candidate.home_bonus = HOME_BONUS;
        }
        if is_popular {
            let credited = candidate.count.tokens.saturating_sub(warmest.uncached());
            candidate.credited_tokens = candidate.credited_tokens.max(credited);
            if is_preamble && sharers >= SHARERS_TO_SPREAD {
                candidate.warmth = 0;
            }
        }
    }
}

/// The least loaded; then the warmest; then by lot; then whichever has had least lately.
pub(crate) fn spread<T>(
    pool: &Pool,
    among: impl Iterator<Item = T>,
    candidate: impl Fn(&T) -> &Candidate,
) -> Option<T> {
    let history = |it: &Candidate| {
        (pool.recent_dispatches_to(it.replica), pool.replicas[it.replica].last_used)
    };
    among.min_by(|a, b| {
        let (a, b) = (candidate(a), candidate(b));
        (a.load, b.warmth, a.lot)
            .cmp(&(b.load, a.warmth, b.lot))
            .then_with(|| history(a).cmp(&history(b)))
    })
}
