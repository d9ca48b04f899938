//! What is wrong with each backend's engine, by the rules that `check` and `serve` apply too.

use tailwise_diagnosis::{Fault, Preemptions, Recent, diagnose};

use super::{Finding, shape};
use crate::Curve;

pub(crate) fn faults(recent: &Recent, curves: &[Curve]) -> Vec<Finding> {
    let curve_of = |backend: &str| curves.iter().find(|curve| curve.backend == backend);
    let mut subjects = recent.subjects();
    for subject in &mut subjects {
        // The report's rows count them over its whole period.
        subject.preemptions = curve_of(&subject.backend).and_then(|Curve { total, .. }| {
            let (requests, kv_usage_peak) = (total.requests, total.kv_usage_peak);
            Some(Preemptions { count: total.preemptions?, requests, kv_usage_peak })
        });
    }
    let mut all: Vec<Finding> = Vec::new();
    for (subject, found) in subjects.iter().zip(diagnose(&subjects)) {
        // The curve may show what the last requests were too few or too quiet for.
        let queues = curve_of(&subject.backend).and_then(shape::one_slot);
        let queues = queues.map(|it| Fault::OneSlot.finding(&subject.backend, subject.engine, it));
        for finding in found.into_iter().chain(queues) {
            // A fault of the server shows in each of its models.
            if all.iter().all(|earlier| earlier.text != finding.text) {
                all.push(finding);
            }
        }
    }
    all
}
