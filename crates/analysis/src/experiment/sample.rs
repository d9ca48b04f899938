//! The evidence, laid out for statistics: by arm, by conversation and by stretch of time.

use std::ops::Deref;

use foldhash::HashMap;

use super::estimate::BLOCKS;
use super::evidence::{Evidence, Observation};

/// Under a steady load the ratio would grow without bound, though it then explains little.
const MOST_IMBALANCE: f64 = 0.25;

pub(super) struct Sample<'a> {
    pub evidence: &'a Evidence,
    /// By arm.
    pub points: Vec<Vec<Point<'a>>>,
    /// For each conversation, its arm and its first arrival.
    pub conversations: Vec<(u8, f32)>,
    /// Requests that were due a copy, and have none.
    pub unpaired: usize,
    /// Chance gives one arm more work than its share, which slows all of its requests. This is the
    /// variance of that, over the variance of the load from one stretch of time to the next.
    pub imbalance: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Point<'a> {
    observation: &'a Observation,
    pub cluster: usize,
    pub block: usize,
}

impl<'a> Sample<'a> {
    pub fn of(evidence: &'a Evidence) -> Self {
        let mut used: Vec<_> = evidence.observations.iter().collect();
        let unpaired = if evidence.is_shadowed() { keep_pairs(&mut used) } else { 0 };
        let (mut clusters, mut conversations) = (HashMap::default(), Vec::new());
        let mut points = vec![Vec::new(); evidence.epoch.arms.len()];
        for (nth, &observation) in used.iter().enumerate() {
            let cluster = *clusters.entry(observation.conversation).or_insert_with(|| {
                conversations.push((observation.arm, observation.arrived));
                conversations.len() - 1
            });
            let block = nth * BLOCKS / used.len();
            points[usize::from(observation.arm)].push(Point { observation, cluster, block });
        }
        let imbalance = match evidence.is_shadowed() {
            true => 0.0,
            false => imbalance(&points, conversations.len(), &used),
        };
        Self { evidence, points, conversations, unpaired, imbalance }
    }

    pub fn name(&self, arm: usize) -> &'a str {
        &self.evidence.epoch.arms[arm].name
    }

    pub fn all(&self) -> impl Iterator<Item = &Point<'a>> + Clone {
        self.points.iter().flatten()
    }
}

fn imbalance(arms: &[Vec<Point>], conversations: usize, in_order: &[&Observation]) -> f64 {
    let of_arm = |points: &Vec<Point>| {
        let mut work = vec![0.0; conversations];
        points.iter().for_each(|it| work[it.cluster] += f64::from(it.running_ms) + 1e-3);
        work.iter().map(|it| it * it).sum::<f64>() / work.iter().sum::<f64>().powi(2).max(1e-9)
    };
    let by_chance = 2.0 * arms.iter().map(of_arm).fold(0.0, f64::max);
    // Stretches have equal counts, so their lengths tell the load. Quartiles ignore a silence.
    let end = |it: &Observation| f64::from(it.arrived + it.e2e_ms / 1e3);
    let stretches = in_order.chunks((in_order.len() / BLOCKS).max(1)).take(BLOCKS);
    let mut lengths: Vec<_> =
        stretches.map(|it| (end(it[it.len() - 1]) - end(it[0])).max(1e-6).ln()).collect();
    lengths.sort_by(f64::total_cmp);
    let quartile = |nth: usize| lengths.get(lengths.len() * nth / 4).copied().unwrap_or(0.0);
    let over_time = ((quartile(3) - quartile(1)) / 1.35).powi(2);
    (by_chance / over_time.max(1e-9)).min(MOST_IMBALANCE)
}

/// Leaves the pairs of which both say something, side by side. Returns how many had no copy.
fn keep_pairs(observations: &mut Vec<&Observation>) -> usize {
    let (originals, copies): (Vec<&Observation>, Vec<&Observation>) =
        observations.drain(..).partition(|it| it.arm == 0);
    let copies: HashMap<_, _> = copies.into_iter().map(|copy| (copy.pair, copy)).collect();
    let pairs = originals.iter().filter_map(|it| Some([*it, *copies.get(&it.pair)?]));
    let unpaired = originals.len() - pairs.clone().count();
    observations
        .extend(pairs.filter(|pair| pair.iter().all(|it| it.has_failed().is_some())).flatten());
    unpaired
}

impl Deref for Point<'_> {
    type Target = Observation;

    fn deref(&self) -> &Observation {
        self.observation
    }
}
