//! Clients' scores, weighed so that a tenant's say is its share of the traffic, however many of its
//! requests it scores and whichever arm it sends them to.

use foldhash::HashMap;

use super::sample::{Point, Sample};

pub(super) struct Scores<'a> {
    by_request: &'a HashMap<u64, f32>,
    /// For each tenant that has scored every arm, the weight of one score by arm.
    weights: HashMap<u32, Vec<f64>>,
    /// Those tenants' share of the requests.
    pub coverage: f64,
}

impl<'a> Scores<'a> {
    pub fn of(sample: &Sample<'a>) -> Self {
        let by_request = &sample.evidence.scores;
        let mut tenants: HashMap<u32, (f64, Vec<f64>)> = HashMap::default();
        for point in sample.all().take_while(|_| !by_request.is_empty()) {
            let new = || (0.0, vec![0.0; sample.points.len()]);
            let (requests, scored) = tenants.entry(point.tenant).or_insert_with(new);
            *requests += 1.0;
            scored[usize::from(point.arm)] += f64::from(score_of(by_request, point).is_some());
        }
        tenants.retain(|_, (_, scored)| !scored.contains(&0.0));
        let covered: f64 = tenants.values().map(|(requests, _)| requests).sum();
        let weigh = |(tenant, (requests, scored)): (u32, (f64, Vec<f64>))| {
            (tenant, scored.iter().map(|count| requests / count).collect())
        };
        Self {
            by_request,
            weights: tenants.into_iter().map(weigh).collect(),
            coverage: covered / sample.all().count().max(1) as f64,
        }
    }

    /// A tenant with a small part of the traffic does not decide for those that send no scores.
    pub fn speak_for_most(&self) -> bool {
        self.coverage >= 0.5
    }

    pub fn is_scored(&self, point: &Point) -> bool {
        score_of(self.by_request, point).is_some()
    }

    /// For [`Mean::of`](super::estimate::Mean::of).
    pub fn term(&self, point: &Point) -> Option<[f64; 2]> {
        let weight = self.weights.get(&point.tenant)?[usize::from(point.arm)];
        Some([weight * score_of(self.by_request, point)?, weight])
    }
}

/// A reply that another arm wrote says nothing of this one's answers.
fn score_of(by_request: &HashMap<u64, f32>, point: &Point) -> Option<f64> {
    by_request.get(&point.request).filter(|_| !point.failed_over).map(|score| f64::from(*score))
}
