//! Throughput and cost rest on the time that backends were busy, which is not known of all.

use foldhash::HashMap;
use tailwise_core::Metric;

use super::compare::LEAST_CONVERSATIONS;
use super::sample::{Point, Sample};

/// Whether each backend that served the arm shows `value`. If one does not, a mean would be of the
/// others alone.
pub(super) fn all_show(sample: &Sample, arm: usize, value: fn(&Point) -> Option<f32>) -> bool {
    let mut backends = HashMap::<u32, bool>::default();
    for point in sample.points[arm].iter().filter(|point| point.is_served()) {
        *backends.entry(point.backend).or_default() |= value(point).is_some();
    }
    backends.values().all(|shows| *shows)
}

/// Why more traffic would not settle the metric for this arm, and what would.
pub(super) fn obstacle(sample: &Sample, arm: usize, metric: Metric) -> Option<String> {
    let name = sample.name(arm);
    // No ratio can be taken to nothing.
    let is_zero = |term: fn(&Point) -> Option<[f64; 2]>| {
        let served = sample.points[arm].iter().filter(|point| point.is_served());
        let mut terms = served.filter_map(term);
        terms.clone().count() as f64 >= LEAST_CONVERSATIONS && terms.all(|[it, _]| it == 0.0)
    };
    Some(match metric {
        Metric::Throughput | Metric::Cost if !all_show(sample, arm, |it| it.busy_seconds) => {
            format!(
                "{name} has a hosted backend, whose busy time is unknown; choose another metric."
            )
        }
        Metric::Cost if !all_show(sample, arm, |it| it.cost) => {
            format!("A backend of {name} has no cost_per_hour; give each of them one.")
        }
        Metric::Cost if is_zero(|it| it.cost_of_serving()) => {
            format!("{name} costs nothing; give it a cost_per_hour above 0.")
        }
        Metric::Throughput if is_zero(|it| it.goodput()) => format!(
            "{name} delivered no tokens within the SLO; set metric = \"slo_attainment\", or relax \
             the SLO."
        ),
        _ => return None,
    })
}
