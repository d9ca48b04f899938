//! Where the time of the requests that missed the SLO went.

use std::collections::BTreeMap;
use std::sync::Arc;

use tailwise_core::{Outcome, Record, Verdict};
use tailwise_store::journal::Part;

use super::Finding;
use crate::present::percent;

/// A cause is mentioned only if it accounts for at least this share of the SLO misses.
const NOTABLE: f64 = 0.2;

#[derive(Default)]
pub(crate) struct Misses(BTreeMap<(Cause, Option<Arc<str>>), u64>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    TenantQueue,
    GatewayQueue,
    Shed,
    Failed,
    FailedOver,
    SlowStart,
    SlowReply,
}

impl Misses {
    pub fn add(&mut self, part: &Part) {
        if part.record().verdict == Verdict::Missed {
            let cause = match part {
                Part::Last(record) => cause(record),
                Part::Failed(record) => (Cause::FailedOver, record.backend.clone()),
            };
            *self.0.entry(cause).or_default() += 1;
        }
    }

    pub fn findings(&self) -> Vec<Finding> {
        let all: u64 = self.0.values().sum();
        let mut causes: Vec<_> =
            self.0.iter().filter(|(_, n)| **n as f64 >= NOTABLE * all as f64).collect();
        causes.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let finding = |((cause, name), count): (&(Cause, Option<Arc<str>>), &u64)| {
            let name = name.as_deref().unwrap_or("no backend");
            let (kind, what, sign) = match cause {
                Cause::TenantQueue => (
                    "misses_tenant_queue",
                    format!("waited in tenant {name}'s own queue"),
                    "spent most of their wait behind its max_concurrency",
                ),
                Cause::GatewayQueue => (
                    "misses_gateway_queue",
                    "waited at the gateway for a backend".into(),
                    "spent most of their wait before being sent on, so the fleet was full",
                ),
                Cause::Shed => ("misses_shed", "were turned away".into(), "got a 503 for overload"),
                Cause::Failed => {
                    ("misses_errors", format!("were errors on {name}"), "failed or broke off")
                }
                Cause::FailedOver => (
                    "misses_failed_over",
                    format!("lost their time to attempts that {name} failed"),
                    "were then served in time by another backend",
                ),
                Cause::SlowStart => (
                    "misses_first_token",
                    format!("had a late first token on {name}"),
                    "spent most of their wait on the backend",
                ),
                Cause::SlowReply => (
                    "misses_slow_reply",
                    format!("ran slowly on {name}"),
                    "missed the TPOT target, or the time allowed for the whole reply",
                ),
            };
            let text = format!("{} of misses {what}.", percent(*count as f64 / all as f64));
            Finding { kind, text, evidence: format!("{count} of {all} misses {sign}.") }
        };
        causes.into_iter().map(finding).collect()
    }
}

fn cause(record: &Record) -> (Cause, Option<Arc<str>>) {
    let wait = record.ttft.unwrap_or(record.e2e);
    let held = record.dispatched_after.unwrap_or(record.e2e);
    let started_late = record.started_late() == Some(true);
    let cause = match record.outcome {
        Outcome::Rejected => return (Cause::Shed, None),
        Outcome::Error => Cause::Failed,
        _ if record.ttft.is_some() && !started_late => Cause::SlowReply,
        _ if record.tenant_queued > wait / 2 => return (Cause::TenantQueue, record.tenant.clone()),
        _ if held > wait / 2 => return (Cause::GatewayQueue, None),
        _ if !record.streamed => Cause::SlowReply,
        _ => Cause::SlowStart,
    };
    (cause, record.backend.clone())
}
