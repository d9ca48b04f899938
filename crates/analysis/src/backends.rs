//! Each backend's curve, and what can be told of it only from its own records.

use std::collections::BTreeMap;
use std::sync::Arc;

use tailwise_store::journal::Part;

use tailwise_diagnosis::Recent;

use crate::findings::{Drift, Finding, faults};
use crate::sweep::{Levels, Sweep, band};
use crate::tally::Tally;
use crate::{Curve, Error, Key, Report, Row};

/// A concurrency level counts only if its running requests were replaced this many times. Fewer
/// means one burst, or a pile-up behind a hung backend, and neither shows what it can sustain.
const LEAST_TURNOVERS: f64 = 3.0;
/// A level with a larger share of errors is confounded: failed requests add load but no tokens.
const MOST_ERROR_RATE: f64 = 0.1;
/// Throughput at two levels is compared only if their mean lengths are within this factor of the
/// backend's usual ones.
const LIKE_LENGTHS: f64 = 2.0;

#[derive(Default)]
pub(crate) struct Backends {
    by_name: BTreeMap<Arc<str>, Backend>,
    recent: Recent,
}

struct Backend {
    sweep: Sweep,
    drift: Drift,
}

impl Backends {
    pub fn add(&mut self, mut part: Part) -> Result<(), Error> {
        if let Part::Last(record) = &mut part {
            self.recent.add(record);
            // A wait behind a tenant's cap is not the backend's doing.
            if !record.tenant_queued.is_zero() {
                record.leave_out_wait(record.tenant_queued);
            }
        }
        let record = part.record();
        let Some(name) = record.backend.as_ref().filter(|_| record.dispatched_after.is_some())
        else {
            return Ok(());
        };
        let is_full = self.by_name.len() >= Report::MAX_GROUPS;
        let backend = match self.by_name.get_mut(name) {
            Some(backend) => backend,
            None if is_full => return Err(Error::TooManyGroups),
            None => self
                .by_name
                .entry(name.clone())
                .or_insert(Backend { sweep: Sweep::new(Levels::Banded), drift: Drift::default() }),
        };
        backend.sweep.add(part, |record, level| backend.drift.add(record, band(level)));
        Ok(())
    }

    pub fn finish(self) -> (Vec<Curve>, Vec<Finding>) {
        let (mut curves, mut findings) = (Vec::new(), Vec::new());
        for (name, Backend { sweep, mut drift }) in self.by_name {
            let keys = || vec![(Key::Backend, Some(name.to_string()))];
            let (mut total, mut points) = (Tally::bounded(), Vec::new());
            for (_, mut cell) in sweep.finish(|record, level| drift.add(record, band(level))) {
                points.push(cell.row(keys()));
                total.absorb(cell.tally);
            }
            let has_several_models = total.has_several_models();
            let total = total.row(keys());
            let is_mixed = has_several_models && total.main_model.is_none();
            for point in &mut points {
                point.is_confounded = is_mixed || is_confounded(point, &total);
            }
            let curve = Curve::new(name.to_string(), total, points);
            findings.extend((is_mixed && curve.points.len() > 1).then(|| mixed_models(&name)));
            findings.extend(drift.finding(&name));
            curves.push(curve);
        }
        findings.extend(faults(&self.recent, &curves));
        (curves, findings)
    }
}

/// Whether something besides load, such as errors or request lengths, sets this level apart.
fn is_confounded(point: &Row, total: &Row) -> bool {
    let is_unlike = |length: fn(&Row) -> Option<f64>| {
        let both = length(point).zip(length(total));
        both.is_some_and(|(here, usual)| here.max(usual) > LIKE_LENGTHS * here.min(usual))
    };
    point.main_model != total.main_model
        || (point.ok as f64) < LEAST_TURNOVERS * point.concurrency().round()
        || point.error_rate > Some(MOST_ERROR_RATE)
        || point.cancelled > point.ok
        || is_unlike(|row| row.mean_prompt_tokens)
        || is_unlike(|row| row.mean_output_tokens)
}

fn mixed_models(backend: &str) -> Finding {
    Finding {
        kind: "mixed_models",
        text: format!("{backend} served several models, so its curve cannot show its capacity."),
        evidence: "Each has a speed of its own. Add --model NAME for the curve of one.".into(),
    }
}
