//! Made-up traffic through arms that queue, which is quick enough to run a thousand times.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use tailwise_core::{Endpoint, Outcome, Record, Role, Slo, TokenCount, Trial};
use tailwise_store::state::{Epoch, EpochArm};

/// Of the whole fleet; each arm has its share.
const SLOTS: f64 = 40.0;
/// Conversations a second and mean seconds: of calm, and of a burst that overloads the fleet.
/// The seed picks one: short bursts, long swells, or rare spikes over a busy day.
const WEATHERS: [[(f64, f64); 2]; 3] =
    [[(2.0, 40.0), (8.0, 8.0)], [(1.0, 120.0), (5.5, 60.0)], [(4.0, 60.0), (25.0, 2.0)]];

#[derive(Clone, Copy)]
pub struct Arm {
    pub share: f64,
    /// Times the usual time for everything.
    pub slowness: f64,
    pub failures: f64,
}

pub const EVEN: Arm = Arm { share: 0.5, slowness: 1.0, failures: 0.0 };

pub fn epoch(arms: &[Arm]) -> Epoch {
    let arm = |(at, arm): (usize, &Arm)| EpochArm {
        name: at.to_string(),
        share: arm.share,
        ..EpochArm::default()
    };
    Epoch { arms: arms.iter().enumerate().map(arm).collect(), ..Epoch::default() }
}

/// In the order in which they end. A conversation has four turns on average, one in a hundred has
/// up to 60, and each has its own size, so its turns are alike.
pub fn records(arms: &[Arm], conversations: u64, seed: u64) -> Vec<Record> {
    let (rng, phases) = (&mut Rng::with_seed(seed), WEATHERS[seed as usize % WEATHERS.len()]);
    let (mut due, mut plans) = (BinaryHeap::new(), Vec::new());
    let (mut now, mut phase, mut phase_ends) = (0.0, 1, 0.0);
    for id in 0..conversations as usize {
        if now >= phase_ends {
            phase = 1 - phase;
            phase_ends = now + exponential(rng, phases[phase].1);
        }
        now += exponential(rng, 1.0 / phases[phase].0);
        let mut draw = rng.f64();
        let arm = arms.iter().position(|arm| {
            draw -= arm.share;
            draw < 0.0
        });
        let turns = if rng.f64() < 0.01 { rng.u32(20..=60) } else { rng.u32(1..=6) };
        plans.push((arm.unwrap_or(0), turns, lognormal(rng, 0.7), rng.u64(..)));
        due.push(Reverse((micros(now), id)));
    }

    let slots = |arm: &Arm| vec![0.0; (SLOTS * arm.share).round() as usize];
    let (mut free_at, mut records): (Vec<_>, _) = (arms.iter().map(slots).collect(), Vec::new());
    while let Some(Reverse((arrived, id))) = due.pop() {
        let (at, turns, size, conversation) = &mut plans[id];
        let (arrived, arm, slots) = (arrived as f64 / 1e6, arms[*at], &mut free_at[*at]);
        let running = 1 + slots.iter().filter(|free| **free > arrived).count();
        let tpot =
            0.01 * arm.slowness * (1.0 + running as f64 / slots.len() as f64) * lognormal(rng, 0.1);
        let prefill = 0.3 * arm.slowness * *size * lognormal(rng, 0.3);
        let tokens = (60.0 * size.sqrt() * lognormal(rng, 0.5)).ceil();
        let slot = slots.iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
        let waited = (*slot - arrived).max(0.0);
        *slot = arrived + waited + prefill + tokens * tpot;
        let seconds = Duration::from_secs_f64;
        let start = SystemTime::UNIX_EPOCH + seconds(arrived);
        let mut record = Record {
            conversation: Some(*conversation),
            arm: Some(at.to_string().into()),
            trial: Some(Trial { experiment: "x".into(), epoch: 0, role: Role::Member, pair: None }),
            outcome: if rng.f64() < arm.failures { Outcome::Error } else { Outcome::Ok },
            streamed: true,
            queued: seconds(waited),
            dispatched_after: Some(seconds(waited)),
            ttft: Some(seconds(waited + prefill)),
            tpot: Some(seconds(tpot)),
            e2e: seconds(*slot - arrived),
            output_tokens: Some(TokenCount { tokens: tokens as u32, estimated: false }),
            concurrency: Some(running as u32),
            ..Record::new("".into(), start, Endpoint::Chat, Slo::default())
        };
        record.verdict = record.slo.judge(&record);
        records.push(record);
        *turns -= 1;
        if *turns > 0 {
            due.push(Reverse((micros(*slot + exponential(rng, 2.0)), id)));
        }
    }
    records.sort_by_cached_key(|it| it.arrived_at + it.e2e);
    records
}

fn micros(seconds: f64) -> u64 {
    (seconds * 1e6) as u64
}

pub fn exponential(rng: &mut Rng, mean: f64) -> f64 {
    -(1.0 - rng.f64()).ln() * mean
}

pub fn lognormal(rng: &mut Rng, sigma: f64) -> f64 {
    let normal = (2.0 * exponential(rng, 1.0)).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    (sigma * normal).exp()
}
