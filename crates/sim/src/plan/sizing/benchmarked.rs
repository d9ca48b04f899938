//! How many requests a backend runs at once, by the levels of a benchmark's sweep.

use std::collections::BTreeMap;

use tailwise_analysis::{Report, Row};

use super::measured::misses_slo;
use super::{Failure, Limit, WIDEST_STEP};
use crate::plan::fleet::Member;

/// With fewer requests for each client, a run is one burst and shows no load that lasts.
const LEAST_TURNOVERS: u64 = 3;

/// The runs with one number of clients, and the figures that `bench` prints for them.
struct Level {
    clients: u32,
    figures: Row,
}

/// `None` if its records are not those of a sweep.
pub(super) fn limit(member: &Member, speed: f64) -> anyhow::Result<Option<Limit>> {
    let levels = levels(member)?;
    let Some(highest) = levels.last() else { return Ok(None) };
    let is_slow = |level: &Level| level.speed() < speed;
    let fails = |level: &Level| is_slow(level) || level.figures.slo_held == Some(false);

    // What it is sure to hold lies below every level that failed, even if that was by chance.
    let (below, rest) = levels.split_at(levels.iter().position(fails).unwrap_or(levels.len()));
    let passed = below.iter().rfind(|level| level.has_lasted());
    let mut least = passed.map_or(0, |level| level.clients);
    // What it is sure not to hold is more than chance, and no higher level did well.
    let last_failures = levels.iter().rev().take_while(|level| fails(level));
    let clear =
        last_failures.filter(|level| is_slow(level) || misses_slo(&[&level.figures])).last();
    let mut most = clear.map(|level| level.clients.saturating_sub(1));

    let failed = rest.first();
    if let Some((passed, failed)) = passed.zip(failed)
        && clear.is_some_and(|clear| clear.clients == failed.clients)
        && failed.figures.slo_held != Some(false)
        && failed.clients <= WIDEST_STEP.saturating_mul(least.saturating_add(1))
    {
        // Throughput changes smoothly between two levels. Attainment does not.
        let slope = (failed.throughput() - passed.throughput()) / f64::from(failed.clients - least);
        let is_fast = |users: &u32| {
            let total = passed.throughput() + slope * f64::from(users - passed.clients);
            total >= speed * f64::from(*users)
        };
        least = (least..failed.clients).take_while(is_fast).last().unwrap_or(least);
        most = Some(least);
    }
    // Past its slots, further requests only wait.
    let slots = member.latest(|record| record.engine_state.slots);
    Ok(Some(Limit {
        least,
        most: most.or(slots.filter(|slots| *slots == least)),
        seen: highest.clients,
        failure: failed.map(|level| Failure::of(level.clients, &level.figures)),
        is_simulated: false,
        nearest: passed.or(failed).map(|level| level.figures.clone()),
    }))
}

/// By rising load.
fn levels(member: &Member) -> anyhow::Result<Vec<Level>> {
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for record in member.records.iter().filter(|_| member.is_benchmarked) {
        if let Some(clients) = record.concurrency {
            runs.entry(clients).or_default().push(record);
        }
    }
    let level = |(clients, records)| {
        Ok(Level { clients, figures: Report::from_records(records, &[])?.total })
    };
    runs.into_iter().map(level).collect()
}

impl Level {
    fn speed(&self) -> f64 {
        self.figures.per_user_tokens_per_s.unwrap_or(0.0)
    }

    /// While all of its clients are busy. A run's own mean is lower, as it fills and drains.
    fn throughput(&self) -> f64 {
        self.speed() * f64::from(self.clients)
    }

    fn has_lasted(&self) -> bool {
        self.figures.ok >= LEAST_TURNOVERS * u64::from(self.clients)
    }
}
