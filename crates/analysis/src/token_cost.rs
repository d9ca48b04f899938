//! What a million tokens cost on backends that are paid for by the hour.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use tailwise_store::journal::{Loss, Sums};
use utoipa::ToSchema;

use crate::present::amount;
use crate::reading::Read;
use crate::replicas::ReplicaTime;
use crate::tally::{Tally, ratio};
use crate::{Curve, Finding, Row, Selection};

/// The share of the requests or of the time that may be unaccounted for.
const TOLERANCE: f64 = 0.01;
/// A capacity is known only if the SLO failed within this factor of the last level that held it.
const WIDEST_BRACKET: f64 = 2.5;
const SECONDS_PER_HOUR: f64 = 3600.0;

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct TokenCost {
    /// In the fleet, busy or idle.
    pub hours: f64,
    /// For those hours.
    pub cost: f64,
    /// As served, for prompt and output tokens together.
    pub per_million_tokens: Option<f64>,
    pub per_million_output_tokens: Option<f64>,
    /// If it had always served as much as it can inside the SLO. Null unless its curve shows that.
    pub per_million_output_tokens_at_capacity: Option<f64>,
    /// Why no cost of tokens is given.
    pub withheld: Option<&'static str>,
}

/// The hours that each backend was paid for in a period.
pub(crate) struct Upkeep<'a> {
    backends: BTreeMap<&'a str, Paid>,
    withheld: Option<&'static str>,
}

#[derive(Clone, Copy, Default)]
struct Paid {
    hours: f64,
    cost: f64,
    /// The end of the time that is counted, as replicas note the same hours.
    until: Option<SystemTime>,
}

impl Paid {
    fn extend(&mut self, from: SystemTime, until: SystemTime, per_hour: f64) {
        let hours = hours_between(self.until.map_or(from, |counted| counted.max(from)), until);
        self.hours += hours;
        self.cost += hours * per_hour;
        self.until = self.until.max(Some(until));
    }
}

impl<'a> Upkeep<'a> {
    pub fn new(selection: &Selection, read: &'a Read, total: &Sums) -> Self {
        // Hours whose requests are lost would make the others' tokens look dear.
        let matters = |loss: &&Loss| {
            loss.requests.is_none_or(|lost| lost as f64 > TOLERANCE * total.requests() as f64)
                || loss.cause.is_retention()
        };
        let lost_until = read.losses.iter().filter(matters).map(|loss| loss.until);
        let known_from = lost_until.chain(read.cost_spans_from).max().unwrap_or(UNIX_EPOCH);

        let mut spans: Vec<_> = read
            .cost_spans
            .iter()
            .filter(|span| !span.costs.per_hour.is_empty() && span.until > known_from)
            .collect();
        spans.sort_by_key(|span| span.from);
        let (mut backends, mut fleet) = (BTreeMap::<_, Paid>::new(), Paid::default());
        for span in &spans {
            let from = span.from.max(known_from);
            for (name, per_hour) in &span.costs.per_hour {
                backends.entry(name.as_str()).or_default().extend(from, span.until, *per_hour);
            }
            fleet.extend(from, span.until, 0.0);
        }

        let first_arrival = total.window.and_then(|(first, _)| UNIX_EPOCH.checked_add(first));
        let hours_unknown = first_arrival.map_or(0.0, |first| hours_between(first, known_from));
        let withheld = if selection.filters_by(|key| !key.is_of_backend()) {
            Some("the filters leave out some of the backends' tokens")
        } else if hours_unknown > TOLERANCE * fleet.hours {
            Some("the journal lacks part of the period; start it after that part")
        } else if ReplicaTime::of(spans).lacks_some() {
            Some("other replicas used the backends too; give each one's folder to --data-dir")
        } else {
            None
        };
        Self { backends, withheld }
    }

    pub fn backends(&self) -> impl Iterator<Item = &'a str> {
        self.backends.keys().copied()
    }

    /// For each of the backends, and for all of them that have a `cost_per_hour`.
    pub fn token_costs(
        &self,
        backends: &BTreeMap<Arc<str>, Tally>,
        curves: &[Curve],
    ) -> (Vec<Option<TokenCost>>, Option<TokenCost>) {
        let work = |(name, tally): (&Arc<str>, &Tally)| {
            let Paid { hours, cost, .. } = *self.backends.get(&**name)?;
            let [prompt, output] = tally.sums.costed_tokens.map(|tokens| tokens as f64);
            let rate = curves.iter().find(|curve| *curve.backend == **name).and_then(capacity);
            let capacity = rate.map(|rate| rate * hours * SECONDS_PER_HOUR);
            Some(Work { hours, cost, prompt, output, capacity })
        };
        let each: Vec<_> = backends.iter().map(work).collect();
        let all = each.iter().flatten().copied().reduce(Work::with);
        let cost = |work: Option<Work>| Some(work?.token_cost(self.withheld));
        (each.into_iter().map(cost).collect(), cost(all))
    }
}

/// What was paid, and the tokens that it bought or could have.
#[derive(Clone, Copy)]
struct Work {
    hours: f64,
    cost: f64,
    prompt: f64,
    output: f64,
    capacity: Option<f64>,
}

impl Work {
    fn with(self, other: Self) -> Self {
        Self {
            hours: self.hours + other.hours,
            cost: self.cost + other.cost,
            prompt: self.prompt + other.prompt,
            output: self.output + other.output,
            capacity: self.capacity.zip(other.capacity).map(|(own, more)| own + more),
        }
    }

    fn token_cost(self, withheld: Option<&'static str>) -> TokenCost {
        let is_known = withheld.is_none() && self.hours > 0.0;
        let per_million = |tokens: f64| ratio(self.cost * 1e6, tokens).filter(|_| is_known);
        TokenCost {
            hours: self.hours,
            cost: self.cost,
            per_million_tokens: per_million(self.prompt + self.output),
            per_million_output_tokens: per_million(self.output),
            per_million_output_tokens_at_capacity: self.capacity.and_then(per_million),
            withheld,
        }
    }
}

/// Output tokens a second inside the SLO. A backend that was never pushed to a plateau or past the
/// SLO may do far more than was seen, so it has none.
fn capacity(curve: &Curve) -> Option<f64> {
    let held_to = curve.slo_held_to?;
    let inside = curve.sound_points().filter(|point| point.concurrency() <= held_to);
    let sound_to = inside.clone().next_back()?.concurrency();
    let has_limit = curve.first_outside_slo().is_some_and(|failed| {
        // Errors, or unlike requests, would fail the SLO at any load.
        !failed.is_confounded && failed.concurrency() <= WIDEST_BRACKET * sound_to
    });
    let has_plateau = curve.plateau_at.is_some_and(|start| start <= sound_to);
    inside.map(Row::throughput).reduce(f64::max).filter(|_| has_limit || has_plateau)
}

fn hours_between(from: SystemTime, until: SystemTime) -> f64 {
    until.duration_since(from).unwrap_or_default().as_secs_f64() / SECONDS_PER_HOUR
}

impl TokenCost {
    pub(crate) fn finding(&self) -> Option<Finding> {
        let served = amount(self.per_million_output_tokens?);
        let (at_capacity, advice) = match self.per_million_output_tokens_at_capacity {
            Some(cost) => (format!(", and would cost {} at the SLO's capacity", amount(cost)), ""),
            None => (String::new(), " Not all of them were loaded enough to show their capacity."),
        };
        Some(Finding {
            kind: "token_cost",
            text: format!("A million output tokens cost {served} as served{at_capacity}."),
            evidence: format!(
                "The backends with a cost_per_hour cost {} for {} hours in all, busy or idle.{advice}",
                amount(self.cost),
                amount(self.hours)
            ),
        })
    }
}
