//! One backend's figures against concurrency, with its plateau and SLO limit.

use serde::Serialize;
use utoipa::ToSchema;

use crate::Row;

/// A point with fewer successful requests is shown, but no finding rests on it.
const LEAST_SUCCESSES: u64 = 4;
/// Throughput within this share of the best is the plateau.
const PLATEAU: f64 = 0.9;
/// Throughputs whose ratio is below this are a tie.
const LEAD: f64 = 1.05;
/// Crossings are looked for among this many of the busiest backends.
const MAX_COMPARED: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Curve {
    pub backend: String,
    /// All of its requests.
    pub total: Row,
    /// By rising `mean_concurrency`.
    pub points: Vec<Row>,
    /// The highest concurrency up to which every point held the SLO.
    pub slo_held_to: Option<f64>,
    /// Where total throughput stops growing, if twice that concurrency was seen.
    pub plateau_at: Option<f64>,
}

/// The concurrency at which one backend overtakes another in total throughput.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct Crossing {
    pub faster_below: String,
    pub faster_above: String,
    pub concurrency: f64,
}

impl Curve {
    pub fn new(backend: String, total: Row, mut points: Vec<Row>) -> Self {
        points.retain(|point| point.mean_concurrency.is_some());
        points.sort_by(|a, b| a.concurrency().total_cmp(&b.concurrency()));
        let mut curve = Self { backend, total, points, slo_held_to: None, plateau_at: None };
        curve.slo_held_to = curve.last_inside_slo().map(Row::concurrency);
        curve.plateau_at = curve.plateau().map(Row::concurrency);
        curve
    }

    pub fn sound_points(&self) -> impl DoubleEndedIterator<Item = &Row> + Clone {
        self.points.iter().filter(|point| point.ok >= LEAST_SUCCESSES && !point.is_confounded)
    }

    pub(crate) fn last_inside_slo(&self) -> Option<&Row> {
        self.judged_points().take_while(|point| point.slo_held == Some(true)).last()
    }

    /// `None` too if a lower level is undecided, since the limit may lie there.
    pub fn first_outside_slo(&self) -> Option<&Row> {
        let first = self
            .judged_points()
            .find(|point| point.slo_held == Some(false) || point.is_slo_undecided());
        first.filter(|point| point.slo_held == Some(false))
    }

    fn judged_points(&self) -> impl Iterator<Item = &Row> {
        self.points.iter().filter(|point| {
            point.slo_met + point.slo_missed + point.slo_unjudged_cancelled >= LEAST_SUCCESSES
        })
    }

    pub(crate) fn plateau(&self) -> Option<&Row> {
        let best = self
            .sound_points()
            .map(Row::throughput)
            .reduce(f64::max)
            .filter(|throughput| *throughput > 0.0)?;
        let start = self.sound_points().find(|point| point.throughput() >= PLATEAU * best)?;
        (self.sound_points().next_back()?.concurrency() >= 1.8 * start.concurrency())
            .then_some(start)
    }

    /// Total tokens a second, on the line between the nearest points; `None` outside them.
    pub fn throughput_at(&self, concurrency: f64) -> Option<f64> {
        let below = self.sound_points().rfind(|point| point.concurrency() <= concurrency + 1e-9)?;
        let above = self.sound_points().find(|point| point.concurrency() >= concurrency - 1e-9)?;
        let width = (above.concurrency() - below.concurrency()).max(1e-9);
        let way = ((concurrency - below.concurrency()) / width).clamp(0.0, 1.0);
        Some(below.throughput() + (above.throughput() - below.throughput()) * way)
    }

    pub fn nearest(&self, concurrency: f64) -> Option<&Row> {
        let distance = |point: &Row| (point.concurrency() / concurrency).ln().abs();
        self.sound_points().min_by(|a, b| distance(a).total_cmp(&distance(b)))
    }
}

pub fn crossings(curves: &[Curve]) -> Vec<Crossing> {
    let busiest = busiest(curves);
    let pairs = (0..busiest.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
    pairs.flat_map(|(a, b)| crossings_of(busiest[a], busiest[b])).collect()
}

pub(crate) fn busiest(curves: &[Curve]) -> Vec<&Curve> {
    let mut busiest: Vec<_> = curves.iter().collect();
    busiest.sort_by_key(|curve| std::cmp::Reverse(curve.total.ok));
    busiest.truncate(MAX_COMPARED);
    busiest.sort_by_key(|curve| &curve.backend);
    busiest
}

fn crossings_of(a: &Curve, b: &Curve) -> Vec<Crossing> {
    if a.total.main_model != b.total.main_model {
        return Vec::new();
    }
    let mut levels: Vec<_> =
        a.sound_points().chain(b.sound_points()).map(Row::concurrency).collect();
    levels.sort_by(f64::total_cmp);
    let lead = |level: f64| {
        let (of_a, of_b) = (a.throughput_at(level)?, b.throughput_at(level)?);
        (of_a.max(of_b) > LEAD * of_a.min(of_b)).then_some((level, of_a - of_b))
    };
    let leads: Vec<_> = levels.into_iter().filter_map(lead).collect();
    let crossing = |&[(low, before), (high, after)]: &[(f64, f64); 2]| {
        let (below, above) = if before > 0.0 { (a, b) } else { (b, a) };
        (before * after < 0.0).then(|| Crossing {
            faster_below: below.backend.clone(),
            faster_above: above.backend.clone(),
            concurrency: low + (high - low) * before / (before - after),
        })
    };
    leads.array_windows().filter_map(crossing).collect()
}
