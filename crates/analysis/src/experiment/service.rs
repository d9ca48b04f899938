//! Leaves out the times at which an arm lacked backends, as during a drain. The other backends
//! then carried more than their share, so no arm's requests of that time count.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::evidence::{Evidence, Observation};
use super::load::is_like_load;

/// Times of like load are the ones that count, if they hold one request in this many.
const LEAST_AT_LIKE_LOAD: usize = 10;

/// Returns each arm's backends in service for most of the requests that remain.
pub(super) fn keep_comparable(evidence: &Evidence, used: &mut Vec<&Observation>) -> Vec<u32> {
    let (arms, changes) = (&evidence.epoch.arms, &evidence.epoch.in_service);
    let configured = || arms.iter().map(|arm| arm.backends.len().max(1) as u32).collect();
    if changes.is_empty() {
        return configured();
    }
    let starts: Vec<_> = changes.iter().map(|change| evidence.seconds_until(change.at())).collect();
    let backends_at = |request: &Observation| {
        let begun = starts.partition_point(|start| *start <= request.arrived);
        &changes[begun.saturating_sub(1)].backends
    };
    let mut counted: BTreeMap<&Vec<u32>, usize> = BTreeMap::new();
    used.iter().for_each(|request| *counted.entry(backends_at(request)).or_default() += 1);
    counted.retain(|backends, _| !backends.contains(&0));

    let is_like = |backends: &[u32]| {
        let load = |arm: usize| arms[arm].share / f64::from(backends[arm]);
        (1..arms.len()).all(|arm| is_like_load(load(arm) / load(0)))
    };
    let at_like_load: usize =
        counted.iter().filter(|(backends, _)| is_like(backends)).map(|(_, count)| count).sum();
    let has_like_load = at_like_load * LEAST_AT_LIKE_LOAD >= counted.values().sum();
    counted.retain(|backends, _| !has_like_load || is_like(backends));
    let usual = counted.iter().max_by_key(|(_, count)| **count).map(|(backends, _)| *backends);
    counted.retain(|backends, _| has_like_load || Some(*backends) == usual);

    let counts = |request: &Observation| counted.contains_key(backends_at(request));
    if !used.iter().all(|request| counts(request)) {
        drop_with_backlog(used, arms.len(), counts);
    }
    let latest = changes.iter().map(|change| &change.backends).rfind(|all| !all.contains(&0));
    usual.or(latest).cloned().unwrap_or_else(configured)
}

/// Drops the requests that do not count, and those after them until the queue that they left has
/// gone: until the busiest arm has no more in flight than it usually does.
fn drop_with_backlog(
    used: &mut Vec<&Observation>,
    arms: usize,
    counts: impl Fn(&Observation) -> bool,
) {
    used.sort_by(|a, b| a.arrived.total_cmp(&b.arrived));
    let mut ends = vec![BinaryHeap::new(); arms];
    let micros = |seconds: f64| (seconds * 1e6) as i64;
    let busiest_at_arrival = |request: &&Observation| {
        for ends in &mut ends {
            while ends.peek().is_some_and(|Reverse(end)| *end <= micros(request.arrived)) {
                ends.pop();
            }
        }
        let busiest = ends.iter().map(BinaryHeap::len).max().unwrap_or(0);
        // A drained arm's requests go to the control.
        let arm = if request.failed_over { 0 } else { usize::from(request.arm) };
        ends[arm].push(Reverse(micros(request.ended())));
        busiest
    };
    let busiest: Vec<_> = used.iter().map(busiest_at_arrival).collect();
    let counted = used.iter().zip(&busiest).filter(|(request, _)| counts(request));
    let mut counted: Vec<_> = counted.map(|(_, in_flight)| *in_flight).collect();
    counted.sort_unstable();
    let median = counted.get(counted.len() / 2).copied().unwrap_or(0);

    let (mut busiest, mut has_backlog) = (busiest.into_iter(), false);
    used.retain(|request| {
        let is_busy = busiest.next() > Some(median);
        has_backlog = !counts(request) || (has_backlog && is_busy);
        !has_backlog
    });
    used.sort_by(|a, b| a.ended().total_cmp(&b.ended()));
}
