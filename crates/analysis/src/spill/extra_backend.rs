//! When one more backend would have cost less than the spill that it could have taken.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::{Context, Spilled, seconds};
use crate::replicas::ReplicaTime;
use crate::{Curve, Row};

/// The seconds of work that a backend takes on at once: about as long as a reply lasts.
const BURST_S: f64 = 10.0;
const HOUR_S: f64 = 3600.0;
/// The share of the requests, or of the time, that may be unaccounted for.
const TOLERANCE: f64 = 0.01;
/// A throughput in output tokens says little of requests with more than this many times as much
/// prompt for each of them.
const LIKE_PROMPTS: f64 = 2.0;

/// What is not given is null, and `withheld` says why.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ExtraBackend {
    /// The one of the model's backends of which another would have saved most.
    pub like_backend: Option<String>,
    pub cost_per_hour: Option<f64>,
    /// The most that it was seen to serve inside the SLO.
    pub backend_output_tokens_per_s: Option<f64>,
    /// The clock hours in which it would have cost less, if paid for the whole of each.
    pub cheaper_hours: Option<u32>,
    /// How many of them began at each time of day, in UTC.
    pub cheaper_at: Option<BTreeMap<String, u32>>,
    pub saving_in_cheaper_hours: Option<f64>,
    pub period_hours: Option<f64>,
    /// For those hours, and of the spill that it could have taken in them.
    pub period_backend_cost: Option<f64>,
    pub period_avoided_cost: Option<f64>,
    pub cheaper_for_period: Option<bool>,
    pub withheld: Option<&'static str>,
}

struct Candidate<'a> {
    name: &'a str,
    cost_per_hour: f64,
    tokens_per_s: f64,
}

impl ExtraBackend {
    pub(super) fn against(model: &str, spilled: &Spilled, context: &Context) -> Self {
        let candidates = match candidates(model, spilled, context) {
            Ok(candidates) => candidates,
            Err(why) => return Self { withheld: Some(why), ..Self::default() },
        };
        let (period, is_whole) = period(context);
        let saving = |it: &Self| {
            let in_period = it.period_avoided_cost.zip(it.period_backend_cost);
            (it.saving_in_cheaper_hours, in_period.map(|(avoided, cost)| avoided - cost))
        };
        let each = candidates.iter().map(|candidate| candidate.compare(spilled, &period));
        let best =
            each.reduce(|best, next| if saving(&next) > saving(&best) { next } else { best });
        let best = best.unwrap_or_default();
        if is_whole {
            return best;
        }
        Self {
            period_hours: None,
            period_backend_cost: None,
            period_avoided_cost: None,
            cheaper_for_period: None,
            withheld: Some("retention has deleted part of the period; start it after that part"),
            ..best
        }
    }
}

impl Candidate<'_> {
    fn compare(&self, spilled: &Spilled, period: &Range<f64>) -> ExtraBackend {
        // A leaky bucket, since a backend cannot save up a quiet minute's capacity for a burst.
        let mut avoided_by_hour = BTreeMap::<u64, f64>::new();
        let mut busy_until = 0f64;
        for (number, second) in &spilled.seconds {
            let (now, tokens) = (*number as f64, second.output_tokens.max(1.0));
            let room = (now + BURST_S - busy_until.max(now)) * self.tokens_per_s;
            if room > 0.0 {
                let taken = (room / tokens).max(1.0 / second.requests).min(1.0);
                busy_until = busy_until.max(now) + taken * tokens / self.tokens_per_s;
                *avoided_by_hour.entry(number / HOUR_S as u64).or_default() += taken * second.cost;
            }
        }
        let (mut cheaper_at, mut saving) = (BTreeMap::new(), 0.0);
        for (hour, avoided) in avoided_by_hour.iter().filter(|(_, it)| **it > self.cost_per_hour) {
            *cheaper_at.entry(format!("{:02}:00", hour % 24)).or_default() += 1;
            saving += avoided - self.cost_per_hour;
        }
        let hours = (period.end - period.start) / HOUR_S;
        let (cost, avoided) = (hours * self.cost_per_hour, avoided_by_hour.values().sum());
        ExtraBackend {
            like_backend: Some(self.name.into()),
            cost_per_hour: Some(self.cost_per_hour),
            backend_output_tokens_per_s: Some(self.tokens_per_s),
            cheaper_hours: Some(cheaper_at.values().sum()),
            cheaper_at: Some(cheaper_at),
            saving_in_cheaper_hours: Some(saving),
            period_hours: Some(hours),
            period_backend_cost: Some(cost),
            period_avoided_cost: Some(avoided),
            cheaper_for_period: Some(avoided > cost),
            withheld: None,
        }
    }
}

/// The model's backends that can be compared with its spill, or else why none can.
fn candidates<'a>(
    model: &str,
    spilled: &Spilled,
    Context { selection, read, total, curves }: &Context<'a>,
) -> Result<Vec<Candidate<'a>>, &'static str> {
    let allowed = TOLERANCE * total.sums.requests() as f64;
    let mut lost = read.losses.iter().filter(|loss| !loss.cause.is_retention());
    if !(selection.has_every_tenant() && selection.has_every_backend_of(model)) {
        return Err("the filters leave out some of the model's requests; filter by it alone");
    } else if ReplicaTime::of(&read.cost_spans).lacks_some() {
        return Err("other replicas served the model too; give each one's folder to --data-dir");
    } else if lost.any(|loss| loss.requests.is_none_or(|count| count as f64 > allowed)) {
        return Err("the journal has lost part of the period; start it after that part");
    } else if spilled.cost().is_none() {
        return Err("the spill has no whole cost; give the model that takes it a price");
    }
    let cost_per_hour = |curve: &Curve| {
        let spans = read.cost_spans.iter();
        let costs =
            spans.filter_map(|it| Some((it.until, *it.costs.per_hour.get(&curve.backend)?)));
        costs.max_by_key(|(until, _)| *until).map(|(_, latest)| latest)
    };
    let own = curves.iter().filter(|curve| curve.total.main_model.as_deref() == Some(model));
    if own.clone().next().is_none() {
        return Err("no backend mainly served the model; give it to --model, or widen the period");
    }
    let priced: Vec<_> = own.filter_map(|curve| Some((curve, cost_per_hour(curve)?))).collect();
    if priced.is_empty() {
        return Err("the model's backends have no cost; give them a cost_per_hour");
    }
    let with_best = |(curve, cost)| Some((curve, cost, best_inside_slo(curve)?));
    let mut measured: Vec<_> = priced.into_iter().filter_map(with_best).collect();
    if measured.is_empty() {
        return Err("no backend with a cost has held the SLO under steady load; widen the period");
    }
    measured.retain(|(_, _, point)| {
        let usual = point.prompt_tokens as f64 / point.output_tokens.max(1) as f64;
        spilled.prompt_tokens as f64 <= LIKE_PROMPTS * usual * spilled.output_tokens as f64
    });
    if measured.is_empty() {
        return Err("the spill has far more prompt for each output token than the backends were \
            measured with; ask tailwise plan what-if --add");
    }
    let candidate = |(curve, cost_per_hour, point): (&'a Curve, f64, &Row)| Candidate {
        name: &curve.backend,
        cost_per_hour,
        tokens_per_s: point.throughput(),
    };
    Ok(measured.into_iter().map(candidate).collect())
}

/// Spill keeps a backend from failing the SLO, so its curve need not show a limit above this.
fn best_inside_slo(curve: &Curve) -> Option<&Row> {
    let held = curve.sound_points().filter(|it| it.slo_held == Some(true) && it.throughput() > 0.0);
    held.max_by(|a, b| a.throughput().total_cmp(&b.throughput()))
}

/// From when a gateway first ran in the period to when one last did, in seconds since 1970, and
/// whether the records of all that the report counts are left.
fn period(Context { selection, read, total, .. }: &Context) -> (Range<f64>, bool) {
    let ran = read.cost_spans.iter().map(|span| (seconds(span.from), seconds(span.until)));
    let served = total.sums.window.map(|(first, last)| (first.as_secs_f64(), last.as_secs_f64()));
    let hull = ran.chain(served).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    let (start, end) = hull.unwrap_or_default();
    let kept_from = read.deleted_until.map_or(start, seconds).clamp(start, end);
    // A report of "whatever there is" begins with the oldest record that is left.
    let is_open = selection.period.since.is_none() && !read.used_rollups;
    (kept_from..end, is_open || kept_from - start <= TOLERANCE * (end - start))
}
