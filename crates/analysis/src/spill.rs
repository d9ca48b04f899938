//! What each model spilled, and what that cost.

mod extra_backend;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use tailwise_core::{Record, Verdict};

use crate::missing::rfc_3339;
use crate::reading::Read;
use crate::tally::{Tally, ratio};
use crate::{Curve, Finding, Key, Selection};
pub use extra_backend::ExtraBackend;

/// The requests for one model that another served. `docs/reference/reports.md` defines the fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Spill {
    pub model: Arc<str>,
    pub spilled_to: BTreeSet<Arc<str>>,
    /// Set if retention has deleted the period's earlier records.
    pub since: Option<String>,
    pub requests: u64,
    /// Of all the requests for the model, from 0 to 1.
    pub share: Option<f64>,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    /// `None` unless every request that used tokens had a price.
    pub cost: Option<f64>,
    pub slo_met: u64,
    pub slo_missed: u64,
    #[serde(flatten)]
    pub extra_backend: ExtraBackend,
}

/// The running sums behind each [`Spill`].
#[derive(Default)]
pub(crate) struct Spills {
    by_model: BTreeMap<Arc<str>, Spilled>,
    /// The requests that each model served for another, which were not for it.
    taken_in: BTreeMap<Arc<str>, u64>,
}

#[derive(Default)]
struct Spilled {
    to: BTreeSet<Arc<str>>,
    requests: u64,
    met: u64,
    missed: u64,
    prompt_tokens: u64,
    output_tokens: u64,
    unpriced: u64,
    priced_cost: Option<f64>,
    /// By the second since 1970 in which they arrived. There are no more than there are records.
    seconds: BTreeMap<u64, Second>,
}

#[derive(Default)]
struct Second {
    requests: f64,
    output_tokens: f64,
    cost: f64,
}

/// The rest of the report.
pub(crate) struct Context<'a> {
    pub selection: &'a Selection,
    pub read: &'a Read,
    pub total: &'a Tally,
    pub curves: &'a [Curve],
}

impl Spills {
    /// A filter on the model takes it by either of its two.
    pub fn add(&mut self, record: &Record, selection: &Selection) {
        let Some((from, to)) = record.spilled_from.as_ref().zip(record.model.as_ref()) else {
            return;
        };
        if selection.admits(record) {
            *self.taken_in.entry(to.clone()).or_default() += 1;
        } else if !selection.admits_as_asked(record) {
            return;
        }
        self.by_model.entry(from.clone()).or_default().add(record, to);
    }

    pub fn finish(self, context: &Context) -> Vec<Spill> {
        let Context { selection, read, total, .. } = context;
        let spill = |(model, spilled): (Arc<str>, Spilled)| {
            // Rollups count deleted requests, but do not say which of them spilled.
            let has_deleted = read.used_rollups && read.deleted_until.is_some();
            let taken_in = self.taken_in.get(&model).copied().unwrap_or(0);
            let stayed = total.requests_of(&model).saturating_sub(taken_in);
            Spill {
                since: read.deleted_until.map(rfc_3339),
                requests: spilled.requests,
                share: ratio(spilled.requests as f64, (spilled.requests + stayed) as f64)
                    .filter(|_| !has_deleted && selection.has_every_backend_of(&model)),
                prompt_tokens: spilled.prompt_tokens,
                output_tokens: spilled.output_tokens,
                cost: spilled.cost(),
                slo_met: spilled.met,
                slo_missed: spilled.missed,
                extra_backend: ExtraBackend::against(&model, &spilled, context),
                spilled_to: spilled.to,
                model,
            }
        };
        self.by_model.into_iter().map(spill).collect()
    }
}

impl Spilled {
    fn add(&mut self, record: &Record, to: &Arc<str>) {
        self.to.insert(to.clone());
        self.requests += 1;
        self.met += u64::from(record.verdict == Verdict::Met);
        self.missed += u64::from(record.verdict == Verdict::Missed);
        if !record.used_tokens() {
            return;
        }
        let [prompt, output] = [record.prompt_tokens, record.output_tokens]
            .map(|count| count.map_or(0, |count| u64::from(count.tokens)));
        self.prompt_tokens += prompt;
        self.output_tokens += output;
        self.unpriced += u64::from(record.cost.is_none() && prompt + output > 0);
        if let Some(cost) = record.cost {
            *self.priced_cost.get_or_insert(0.0) += cost;
            let second = self.seconds.entry(seconds(record.arrived_at) as u64).or_default();
            second.requests += 1.0;
            second.output_tokens += output as f64;
            second.cost += cost;
        }
    }

    fn cost(&self) -> Option<f64> {
        self.priced_cost.filter(|_| self.unpriced == 0)
    }
}

impl Selection {
    /// Whether the requests that stayed with the model are in the report too.
    fn has_every_backend_of(&self, model: &str) -> bool {
        self.filters.iter().all(|(key, names)| match key {
            Key::Model => names.iter().any(|name| name == model),
            key => !key.is_of_backend(),
        })
    }
}

pub(crate) fn incomplete_finding(deleted_until: SystemTime) -> Finding {
    Finding {
        kind: "spill_incomplete",
        text: format!("What spilled up to {} is not counted as spill.", rfc_3339(deleted_until)),
        evidence:
            "Those records are deleted, and rollups have their requests only under the model \
            that served them. Start the period after that, or raise journal.max_age or \
            journal.max_size."
                .into(),
    }
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
