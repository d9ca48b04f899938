//! The evidence, laid out for statistics: by arm, by conversation and by stretch of time.

use std::ops::Deref;

use foldhash::HashMap;

use super::estimate::BLOCKS;
use super::evidence::{Evidence, Observation};
use super::service::keep_comparable;

/// Under a steady load the ratio would grow without bound, though it then explains little.
const MOST_IMBALANCE: f64 = 0.25;
/// With fewer requests, an average or a share of them says little.
pub(super) const LEAST_REQUESTS: usize = 20;

pub(super) struct Sample<'a> {
    pub evidence: &'a Evidence,
    /// By arm.
    pub points: Vec<Vec<Point<'a>>>,
    pub conversations: Vec<Conversation>,
    /// By arm, how many it had in service.
    pub backends: Vec<u32>,
    /// Requests from the times at which the arms had other numbers.
    pub left_out: usize,
    /// Requests that were due a copy, and have none.
    pub unpaired: usize,
    /// Chance gives one arm more work than its share, which slows all of its requests. This is the
    /// variance of that, over the variance of the load from one stretch of time to the next.
    pub imbalance: f64,
}

pub(super) struct Conversation {
    pub arm: usize,
    /// The one that has its first request.
    pub journal: u32,
    /// The first and the last arrival.
    pub began: f64,
    pub ended: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Point<'a> {
    observation: &'a Observation,
    /// Its place among the points of all arms.
    pub index: usize,
    pub cluster: usize,
    pub block: usize,
}

impl<'a> Sample<'a> {
    pub fn of(evidence: &'a Evidence) -> Self {
        let mut used: Vec<_> = evidence.observations.iter().collect();
        let backends = keep_comparable(evidence, &mut used);
        let left_out = evidence.observations.len() - used.len();
        let unpaired = if evidence.is_shadowed() { keep_pairs(&mut used) } else { 0 };
        let (mut clusters, mut conversations) = (HashMap::default(), Vec::new());
        let mut points = vec![Vec::new(); evidence.epoch.arms.len()];
        for (nth, &observation) in used.iter().enumerate() {
            let cluster = *clusters.entry(observation.conversation).or_insert_with(|| {
                let Observation { arm, journal, arrived, .. } = *observation;
                conversations.push(Conversation {
                    arm: arm.into(),
                    journal,
                    began: arrived,
                    ended: arrived,
                });
                conversations.len() - 1
            });
            conversations[cluster].ended = observation.arrived;
            let block = nth * BLOCKS / used.len();
            points[usize::from(observation.arm)].push(Point {
                observation,
                index: nth,
                cluster,
                block,
            });
        }
        let imbalance = match evidence.is_shadowed() {
            true => 0.0,
            false => imbalance(&points, conversations.len(), &used),
        };
        Self { evidence, points, conversations, backends, left_out, unpaired, imbalance }
    }

    pub fn name(&self, arm: usize) -> &'a str {
        &self.evidence.epoch.arms[arm].name
    }

    pub fn conversations_of(&self, arm: usize) -> usize {
        self.conversations.iter().filter(|conversation| conversation.arm == arm).count()
    }

    /// `None` while either arm has too few requests.
    pub fn averages(
        &self,
        arms: [usize; 2],
        value: impl Fn(&Point) -> Option<f64>,
    ) -> Option<[f64; 2]> {
        let average = |arm: usize| {
            let values = self.points[arm].iter().filter_map(&value);
            let (sum, count) =
                values.fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
            (count >= LEAST_REQUESTS).then(|| sum / count as f64)
        };
        Some([average(arms[0])?, average(arms[1])?])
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
    let stretches = in_order.chunks((in_order.len() / BLOCKS).max(1)).take(BLOCKS);
    let mut lengths: Vec<_> =
        stretches.map(|it| (it[it.len() - 1].ended() - it[0].ended()).max(1e-6).ln()).collect();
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
