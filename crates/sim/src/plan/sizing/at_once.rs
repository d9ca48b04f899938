//! How many requests a backend runs at once, each fast enough and inside the SLO, by its curve.

use tailwise_analysis::{Curve, Report, Row};
use tailwise_core::Record;

use super::Limit;
use crate::plan::fleet::Member;

/// A level with fewer requests shows no limit. A benchmark's shortest run has so many.
const LEAST_REQUESTS: u64 = 16;
/// Misses must exceed those allowed by so many standard deviations to be more than chance.
const DEVIATIONS: f64 = 3.0;
/// A level is a band's mean, so one this close to the backend's slots has filled them.
const FULL: f64 = 0.85;
/// A limit is known if it lies between levels no further apart than those of a default sweep.
const WIDEST_STEP: u32 = 2;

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
    let curves = Report::from_records(member.records.iter().map(as_sent), &[])?.curves;
    let slots = member.latest(|record| record.engine_state.slots);
    Ok(curves.first().map(|curve| of_curve(curve, speed, slots)).unwrap_or_default())
}

fn of_curve(curve: &Curve, speed: f64, slots: Option<u32>) -> Limit {
    let level = |point: &Row| point.concurrency().round() as u32;
    let is_slow = |point: &Row| point.throughput() < speed * point.concurrency();
    let passes = |point: &&Row| !is_slow(point) && point.slo_held != Some(false);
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
        seen: curve.points.last().map_or(0, level),
        nearest: curve.nearest(least.max(1).into()).cloned(),
    }
}

/// Whether these levels together miss the SLO more often than chance explains.
fn misses_slo(points: &[&Row]) -> bool {
    let allowed = |point: &&Row| {
        (point.slo_met + point.slo_missed) as f64
            * (1.0 - point.slo_percentile.unwrap_or(100.0) / 100.0)
    };
    let allowed: f64 = points.iter().map(allowed).sum();
    let missed: u64 = points.iter().map(|point| point.slo_missed).sum();
    missed as f64 > allowed + DEVIATIONS * allowed.sqrt() + 1.0
}
