//! Each backend's curve, and what can be told of it only from its own records.

use std::collections::BTreeMap;
use std::sync::Arc;

use tailwise_store::journal::Part;

use crate::findings::{Drift, Finding};
use crate::sweep::{Levels, Sweep, band};
use crate::tally::Tally;
use crate::{Curve, Error, Key, Report, Row};

const LEAST_WAITERS: u64 = 10;
/// A concurrency level counts only if its running requests were replaced this many times. Fewer
/// means one burst, or a pile-up behind a hung backend, and neither shows what it can sustain.
const LEAST_TURNOVERS: f64 = 3.0;
/// A level with a larger share of errors is confounded: failed requests add load but no tokens.
const MOST_ERROR_RATE: f64 = 0.1;
/// Throughput at two levels is compared only if their mean lengths are within this factor of the
/// backend's usual ones.
const LIKE_LENGTHS: f64 = 2.0;

#[derive(Default)]
pub(crate) struct Backends(BTreeMap<Arc<str>, Backend>);

struct Backend {
    sweep: Sweep,
    drift: Drift,
    /// Requests that waited for a backend for over half as long as they then ran.
    waiters: u64,
}

impl Backends {
    pub fn add(&mut self, mut part: Part) -> Result<(), Error> {
        if let Part::Last(record) = &mut part
            && !record.tenant_queued.is_zero()
        {
            // A wait behind a tenant's cap is not the backend's doing.
            record.leave_out_wait(record.tenant_queued);
        }
        let record = part.record();
        let Some((name, held)) = record.backend.as_ref().zip(record.dispatched_after) else {
            return Ok(());
        };
        let is_full = self.0.len() >= Report::MAX_GROUPS;
        let backend = match self.0.get_mut(name) {
            Some(backend) => backend,
            None if is_full => return Err(Error::TooManyGroups),
            None => self.0.entry(name.clone()).or_insert(Backend {
                sweep: Sweep::new(Levels::Banded),
                drift: Drift::default(),
                waiters: 0,
            }),
        };
        let has_waited =
            matches!(part, Part::Last(_)) && held > record.e2e.saturating_sub(held) / 2;
        backend.waiters += u64::from(has_waited);
        backend.sweep.add(part, |record, level| backend.drift.add(record, band(level)));
        Ok(())
    }

    pub fn finish(self) -> (Vec<Curve>, Vec<Finding>) {
        let (mut curves, mut findings) = (Vec::new(), Vec::new());
        for (name, Backend { sweep, mut drift, waiters }) in self.0 {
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
            findings.extend(held_to_one(&curve, waiters).into_iter().chain(drift.finding(&name)));
            curves.push(curve);
        }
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

/// The gateway sends a backend with one slot one request, so its curve cannot show the plateau.
fn held_to_one(curve: &Curve, waiters: u64) -> Option<Finding> {
    let alone = curve.points.first().filter(|point| point.concurrency() < 1.5)?;
    let (backend, all) = (&curve.backend, curve.total.requests);
    let is_so = alone.requests * 10 >= all * 9 && waiters >= LEAST_WAITERS.max(all / 5);
    (is_so && curve.plateau_at.is_none()).then(|| Finding {
        kind: "one_at_a_time",
        text: format!("{backend} serves one request at a time."),
        evidence: format!(
            "{} of its {all} requests ran alone, although {waiters} had waited at the gateway for \
             over half as long as they then ran.",
            alone.requests
        ),
    })
}
