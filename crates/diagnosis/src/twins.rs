//! Whether a backend decodes much slower than another with the same weights and hardware.

use std::collections::BTreeMap;

use crate::subject::Occupancy;
use crate::{Fault, Found, Subject};

/// The slower one's median TPOT over its twin's. Healthy engines tie for one user within a tenth.
const NOTABLE_RATIO: f64 = 1.5;
/// Even its fastest tenth must be this much slower, so that a passing disturbance is no finding.
const LEAST_RATIO_AT_BEST: f64 = 1.35;
/// In seconds a token. A smaller difference is within the error of timing a stream.
const LEAST_DIFFERENCE: f64 = 0.002;
const LEAST_STREAMS: usize = 5;
/// Under more load, healthy engines differ by how they batch.
const MAX_CONCURRENCY: u32 = 4;
/// Other requests' prompts stall a stream. One that shared more of its time with them is not held
/// against its backend.
const MAX_PREFILL_SHARE: f64 = 0.1;
/// Any other label may describe hardware, so twins must agree on it.
const NOT_HARDWARE: [&str; 10] =
    ["driver", "engine", "env", "host", "owner", "rack", "region", "team", "version", "zone"];

/// Streams are compared only within a power of two of context length, and at a concurrency.
type Conditions = (u32, u32);

/// TPOTs in seconds.
#[derive(Clone, Copy)]
struct Speed {
    best_tenth: f64,
    median: f64,
    streams: usize,
}

/// Load only slows a backend. So a slow one is judged by the most load that it may have had, and
/// against streams of its twin that certainly had as much.
#[derive(Default)]
struct Speeds {
    at_most: BTreeMap<Conditions, Speed>,
    at_least: BTreeMap<Conditions, Speed>,
}

/// For each subject.
pub(crate) fn slower(subjects: &[Subject]) -> Vec<Found> {
    let speeds_of = |subject: &Subject| {
        if !subjects.iter().any(|other| subject.is_twin_of(other)) {
            return Speeds::default();
        }
        let on_backend = subjects.iter().filter(|other| other.backend == subject.backend);
        let requests = on_backend.flat_map(|other| &other.requests);
        Speeds::of(subject, &Occupancy::of(requests.clone()), &Occupancy::of_prefills(requests))
    };
    let speeds: Vec<_> = subjects.iter().map(speeds_of).collect();
    let judge = |(subject, own): (&Subject, &Speeds)| {
        let mut twins = subjects.iter().zip(&speeds).filter(|(twin, _)| subject.is_twin_of(twin));
        twins.find_map(|(twin, theirs)| {
            let (level, slow, fast) = own.lag_behind(theirs)?;
            let evidence = format!(
                "A token of {} took {:.1} ms at concurrency {level}, against {:.1} ms under no \
                 less load (medians of {} and {} streams).",
                subject.model,
                slow.median * 1e3,
                fast.median * 1e3,
                slow.streams,
                fast.streams,
            );
            Some((Fault::SlowerThan(twin.backend.clone()), evidence))
        })
    };
    subjects.iter().zip(&speeds).map(judge).collect()
}

impl Subject {
    fn is_twin_of(&self, other: &Self) -> bool {
        self.state.weights.is_some()
            && (self.state.weights, &self.model) == (other.state.weights, &other.model)
            && self.backend != other.backend
            && self.hardware().eq(other.hardware())
    }

    fn hardware(&self) -> impl Iterator<Item = (&String, &String)> {
        let labels = self.labels.iter().flat_map(|labels| labels.iter());
        labels.filter(|(key, _)| !NOT_HARDWARE.contains(&key.as_str()))
    }
}

impl Speeds {
    fn of(subject: &Subject, occupancy: &Occupancy, prefills: &Occupancy) -> Self {
        let [mut at_most, mut at_least] = [(); 2].map(|()| BTreeMap::<_, Vec<_>>::new());
        for (request, stream) in subject.streams() {
            let context =
                (request.prompt_tokens.saturating_add(stream.tokens / 2) / 1024 + 1).ilog2();
            let seen = occupancy.level(stream.first_token, stream.last_token);
            let most = seen.max(request.concurrency);
            if prefills.mean(stream.first_token, stream.last_token) <= MAX_PREFILL_SHARE {
                at_most.entry((context, most)).or_default().push(stream.tpot());
            }
            at_least.entry((context, seen)).or_default().push(stream.tpot());
        }
        let [at_most, at_least] = [at_most, at_least].map(|tpots| {
            tpots.into_iter().filter_map(|(key, tpots)| Some((key, Speed::of(tpots)?))).collect()
        });
        Self { at_most, at_least }
    }

    /// Judged at the least load that both have seen, where engines differ least.
    fn lag_behind(&self, twin: &Self) -> Option<(u32, Speed, Speed)> {
        let light = self.at_most.iter().filter(|((_, level), _)| *level <= MAX_CONCURRENCY);
        let shared = light.filter_map(|(&(context, level), slow)| {
            let (_, fast) = twin.at_least.range((context, level)..=(context, u32::MAX)).next()?;
            Some((level, *slow, *fast))
        });
        shared.min_by_key(|(level, ..)| *level).filter(|(_, slow, fast)| {
            slow.median >= NOTABLE_RATIO * fast.median
                && slow.best_tenth >= LEAST_RATIO_AT_BEST * fast.median
                && slow.median - fast.median >= LEAST_DIFFERENCE
        })
    }
}

impl Speed {
    fn of(mut tpots: Vec<f64>) -> Option<Self> {
        let streams = tpots.len();
        tpots.sort_unstable_by(f64::total_cmp);
        (streams >= LEAST_STREAMS).then(|| Self {
            best_tenth: tpots[streams / 10],
            median: tpots[streams / 2],
            streams,
        })
    }
}
