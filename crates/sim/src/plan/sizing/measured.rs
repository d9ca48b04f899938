//! How many requests a backend runs at once, each fast enough and inside the SLO, by its curve.

use std::time::{Duration, UNIX_EPOCH};

use tailwise_analysis::{Curve, Report, Row};
use tailwise_core::{Outcome, Record, Verdict};

use super::{Failure, Limit, WIDEST_STEP};
use crate::plan::fleet::Member;

/// A level with fewer requests shows no limit. A benchmark's shortest run has a few more.
const LEAST_REQUESTS: u64 = 12;
/// Misses must exceed those allowed by so many standard deviations to be more than chance.
const DEVIATIONS: f64 = 3.0;
/// A level is a band's mean, so one this close to the backend's slots has filled them.
const FULL: f64 = 0.85;
/// Of random arrivals, this share come within the same share of the time between two replies' ends.
const PROMPTLY: f64 = 0.25;
/// If this share do, each took the place of a request that had ended.
const STEADY_SHARE: f64 = 0.6;

/// Whether a fixed number of clients seem to have each sent again on a reply, as when a sweep runs
/// through the gateway. A journal does not record that, as a benchmark's result does.
pub(super) fn has_steady_load(member: &Member) -> bool {
    let seconds = |record: &Record, after: Duration| {
        let arrived = record.arrived_at.duration_since(UNIX_EPOCH).unwrap_or_default();
        arrived.saturating_add(after).as_secs_f64()
    };
    let mut ends: Vec<_> =
        member.records.iter().map(|record| seconds(record, record.e2e)).collect();
    ends.sort_by(f64::total_cmp);
    let follows_an_end = |record: &&Record| {
        let arrived = seconds(record, Duration::ZERO);
        let (before, after) = ends.split_at(ends.partition_point(|end| *end <= arrived));
        before
            .last()
            .zip(after.first())
            .is_some_and(|(last, next)| arrived - last <= PROMPTLY * (next - last))
    };
    member.records.iter().filter(follows_an_end).count() as f64 >= STEADY_SHARE * ends.len() as f64
}

pub(super) fn limit(member: &Member, speed: f64) -> anyhow::Result<Limit> {
    // A wait at the gateway comes from more users than the backend had at once.
    let as_sent = |record: &Record| {
        let mut record = record.clone();
        if let Some(wait) = record.dispatched_after.filter(|wait| !wait.is_zero()) {
            record.leave_out_wait(wait);
            record.tenant_queued = Default::default();
            record.failover = None;
        }
        record
    };
    let mut records: Vec<_> = member.records.iter().map(as_sent).collect();
    cut_drains(&mut records);
    let curves = Report::from_records(records, &[])?.curves;
    let slots = member.latest(|record| record.engine_state.slots);
    Ok(curves
        .first()
        .map(|curve| of_curve(curve, speed, slots, member.is_benchmarked))
        .unwrap_or_default())
}

/// A run's last requests finish with no new prompts to slow them, so the levels that they pass
/// through look too fast. They are cut off where the last one arrived.
fn cut_drains(records: &mut [Record]) {
    let mut arrivals: Vec<_> = records.iter().map(|record| record.arrived_at).collect();
    arrivals.sort();
    let end =
        |record: &Record| record.arrived_at.checked_add(record.e2e).unwrap_or(record.arrived_at);
    let last_arrival = |record: &Record| {
        let earlier = arrivals.partition_point(|arrived| *arrived < end(record));
        arrivals[earlier.saturating_sub(1)]
    };
    records.sort_by_key(end);
    for ending in records.chunk_by_mut(|a, b| last_arrival(a) == last_arrival(b)) {
        let (first, last) = (&ending[0], &ending[ending.len() - 1]);
        if end(last).duration_since(end(first)).unwrap_or_default() <= first.e2e / 2 {
            continue;
        }
        for record in ending {
            let kept = last_arrival(record).duration_since(record.arrived_at).unwrap_or_default();
            let silent = record.ttft.unwrap_or_default().min(kept);
            let share = (kept - silent).div_duration_f64(record.e2e.saturating_sub(silent));
            record
                .output_tokens
                .iter_mut()
                .for_each(|count| count.tokens = (f64::from(count.tokens) * share) as u32);
            (record.e2e, record.ttft) = (kept, record.ttft.map(|_| silent));
            (record.outcome, record.verdict) = (Outcome::Cancelled, Verdict::Excluded);
        }
    }
}

fn of_curve(curve: &Curve, speed: f64, slots: Option<u32>, is_benchmark: bool) -> Limit {
    let level = |point: &Row| point.concurrency().round() as u32;
    let is_slow = |point: &Row| point.throughput() < speed * point.concurrency();
    let passes = |point: &&Row| {
        !is_slow(point) && point.slo_held != Some(false) && !point.is_slo_undecided()
    };
    let points: Vec<_> =
        curve.points.iter().filter(|point| point.ok + point.slo_missed >= LEAST_REQUESTS).collect();
    // A bad moment at a low level is no limit, if the higher levels do well.
    let fails = |at: &usize| {
        let higher = &points[*at..];
        is_slow(points[*at]) && higher.iter().all(|point| is_slow(point))
            || misses_slo(&higher[..1]) && misses_slo(higher) && !higher.last().is_some_and(passes)
    };
    let failed = (0..points.len()).find(fails).map(|at| points[at]);
    let below =
        |point: &&Row| failed.is_none_or(|failed| point.concurrency() < failed.concurrency());
    let passed = curve.sound_points().filter(below).rfind(passes);

    let (mut least, mut most) =
        (passed.map_or(0, level), failed.map(|point| level(point).saturating_sub(1)));
    if let Some((passed, failed)) = passed.zip(failed) {
        // Speed changes smoothly between two levels. Attainment does not.
        let is_fast = |users: &u32| {
            let at = f64::from(*users).clamp(passed.concurrency(), failed.concurrency());
            curve.throughput_at(at).is_none_or(|total| total >= speed * at)
        };
        let fast = (least..level(failed)).take_while(is_fast).last().unwrap_or(least);
        if failed.slo_held != Some(false) && level(failed) <= WIDEST_STEP * (least + 1) {
            (least, most) = (fast, Some(fast));
        }
    }
    if let Some(slots) = slots.filter(|slots| f64::from(least) >= FULL * f64::from(*slots)) {
        // Past its slots, further requests only wait.
        least = if failed.is_none() { least.max(slots) } else { least };
        most = most.or((least == slots).then_some(slots));
    }
    Limit {
        least,
        most: most.map(|most| most.max(least)).filter(|most| *most <= WIDEST_STEP * least),
        // In a journal, a pile-up may be behind an outage, and then says nothing of its capacity.
        failure: failed
            .filter(|point| is_benchmark || !point.is_confounded)
            .map(|point| Failure::of(level(point), point)),
        is_simulated: false,
        seen: curve.points.last().map_or(0, level),
        nearest: curve.nearest(least.max(1).into()).cloned(),
    }
}

/// Whether these levels together miss the SLO more often than chance explains.
pub(super) fn misses_slo(points: &[&Row]) -> bool {
    let allowed = |point: &&Row| {
        (point.slo_met + point.slo_missed) as f64
            * (1.0 - point.slo_percentile.unwrap_or(100.0) / 100.0)
    };
    let allowed: f64 = points.iter().map(allowed).sum();
    let missed: u64 = points.iter().map(|point| point.slo_missed).sum();
    missed as f64 > allowed + DEVIATIONS * allowed.sqrt() + 1.0
}
