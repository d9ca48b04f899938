//! Each backend's curve, and what can be told of it only from its own records.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Outcome, Record, Verdict};

use crate::findings::{Drift, Finding};
use crate::sweep::{Levels, Sweep, band};
use crate::tally::Tally;
use crate::{Curve, Error, Key, Report};

const LEAST_WAITERS: u64 = 10;

#[derive(Default)]
pub(crate) struct Backends(BTreeMap<Arc<str>, Backend>);

struct Backend {
    sweep: Sweep,
    drift: Drift,
    /// Requests that waited for the fleet for over half as long as they then ran.
    waiters: u64,
}

impl Backends {
    pub fn add(&mut self, mut record: Box<Record>) -> Result<(), Error> {
        if !record.tenant_queued.is_zero() {
            leave_out_tenant_wait(&mut record);
        }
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
        backend.waiters += u64::from(held > record.e2e.saturating_sub(held) / 2);
        backend.sweep.add(record, |record, level| backend.drift.add(record, band(level)));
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
            let curve = Curve::new(name.to_string(), total.row(keys()), points);
            findings.extend(held_to_one(&curve, waiters).into_iter().chain(drift.finding(&name)));
            curves.push(curve);
        }
        (curves, findings)
    }
}

/// A wait behind a tenant's cap is not the backend's doing, and nor is a miss that it may explain.
fn leave_out_tenant_wait(record: &mut Record) {
    let (wait, was_prompt) = (record.tenant_queued, record.started_late() == Some(false));
    record.arrived_at += wait.min(record.e2e).min(Duration::from_secs(u32::MAX.into()));
    let times = [record.ttft.as_mut(), record.dispatched_after.as_mut(), Some(&mut record.e2e)];
    times.into_iter().flatten().for_each(|time| *time = time.saturating_sub(wait));
    let is_own_miss =
        was_prompt || record.started_late() == Some(true) || record.outcome == Outcome::Error;
    if record.verdict == Verdict::Missed && !is_own_miss {
        record.verdict = Verdict::Excluded;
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
