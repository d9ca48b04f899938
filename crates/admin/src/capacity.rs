//! How much more each model's backends can take, from what they have been seen to serve. Nothing is
//! extrapolated: a backend that was never busy counts only for the load that it has had.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde::Serialize;
use tailwise_analysis::{Curve, Row};
use tailwise_gateway::Gateway;
use tailwise_gateway::status::Backend;
use utoipa::ToSchema;

use crate::figures::Figures;
use crate::reply::{Reply, off_thread};

/// With fewer successes, a backend's speed is not compared with others'.
const LEAST_SUCCESSES: u64 = 10;
/// A level this near a backend's slots shows what it does when it is full.
const NEARLY_FULL: f64 = 0.9;

/// From the last hour's requests, or the last 50,000 if those are fewer.
#[derive(Serialize, ToSchema)]
pub(crate) struct Capacity {
    models: Vec<ModelCapacity>,
}

/// Rates are in output tokens a second.
#[derive(Serialize, ToSchema)]
struct ModelCapacity {
    model: Arc<str>,
    /// Over the last minute.
    tokens_per_s: f64,
    /// The part of it that was batch work, which gives way to other requests.
    batch_tokens_per_s: f64,
    /// What another model served of the requests for this one.
    spilled_tokens_per_s: f64,
    /// What needs room inside the SLO: `tokens_per_s` without batch work, and with what spilled.
    demand_tokens_per_s: f64,
    /// The sum of `inside_slo` over the fit backends, plus what the slowed ones serve now. Null if no
    /// fit one has been measured.
    inside_slo_tokens_per_s: Option<f64>,
    /// Every fit backend has been seen at its limit. Otherwise the fleet may take more.
    is_limit: bool,
    /// The fastest for each user first.
    backends: Vec<BackendCapacity>,
}

#[derive(Serialize, ToSchema)]
struct BackendCapacity {
    name: Arc<str>,
    /// It gets new requests, and has not slowed.
    fit: bool,
    /// It gets new requests, but its earlier speed no longer holds.
    slowed: bool,
    /// Over the last minute.
    tokens_per_s: f64,
    /// Over all its requests, at `mean_concurrency`. Null if it has had too few.
    per_user_tokens_per_s: Option<f64>,
    mean_concurrency: Option<f64>,
    /// Its best level of load among those up to which it held the SLO.
    inside_slo: Option<Level>,
    /// What kept it from serving more, if it has been seen to reach that.
    limit: Option<Limit>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = LoadLevel)]
struct Level {
    tokens_per_s: f64,
    concurrency: f64,
    requests: u64,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = CapacityLimit)]
enum Limit {
    /// It missed the SLO at a higher level.
    Slo,
    Slots,
    /// More requests at once gave no more tokens.
    Plateau,
}

/// What each backend has served inside the SLO, against what it serves now
#[utoipa::path(get, path = "/api/capacity", operation_id = "getCapacity", responses((status = OK, body = Capacity)))]
pub(crate) async fn capacity(
    State(gateway): State<Arc<Gateway>>,
    Extension(figures): Extension<Arc<Figures>>,
) -> Reply<Capacity> {
    let curves = figures.curves(gateway.clone()).await?;
    let status = move || (gateway.status().backends(), gateway.status().output_tokens_per_s());
    let (backends, rates) = off_thread(status).await?;
    let mut by_model = BTreeMap::<_, Vec<_>>::new();
    for backend in backends {
        // One that served several models has no curve that tells of any one of them.
        let curve = curves.iter().find(|curve| *curve.backend == *backend.name);
        if let Some((curve, model)) = curve.and_then(|it| Some((it, it.total.main_model.clone()?)))
        {
            let rate = rates.by_backend.get(&backend.name).copied().unwrap_or(0.0);
            by_model.entry(model).or_default().push(BackendCapacity::of(&backend, curve, rate));
        }
    }
    let of_model = |(model, backends): (Arc<str>, Vec<BackendCapacity>)| {
        let batch = backends.iter().filter_map(|it| rates.batch_by_backend.get(&it.name));
        let batch = batch.fold(0.0, |sum, rate| sum + rate);
        let spilled = rates.spilled_by_model.get(&model).copied().unwrap_or(0.0);
        ModelCapacity::of(model, backends, batch, spilled)
    };
    Ok(Json(Capacity { models: by_model.into_iter().map(of_model).collect() }))
}

impl ModelCapacity {
    fn of(model: Arc<str>, mut backends: Vec<BackendCapacity>, batch: f64, spilled: f64) -> Self {
        let speed = |backend: &BackendCapacity| backend.per_user_tokens_per_s.unwrap_or(0.0);
        backends.sort_by(|a, b| speed(b).total_cmp(&speed(a)));
        let mut fit = backends.iter().filter(|backend| backend.fit);
        let is_measured = fit.clone().any(|backend| backend.inside_slo.is_some());
        let inside_slo_tokens_per_s =
            is_measured.then(|| backends.iter().map(BackendCapacity::counts_for).sum());
        let tokens_per_s: f64 = backends.iter().map(|backend| backend.tokens_per_s).sum();
        Self {
            model,
            tokens_per_s,
            batch_tokens_per_s: batch,
            spilled_tokens_per_s: spilled,
            demand_tokens_per_s: (tokens_per_s - batch).max(0.0) + spilled,
            inside_slo_tokens_per_s,
            is_limit: is_measured && fit.all(|it| it.limit.is_some()),
            backends,
        }
    }
}

impl BackendCapacity {
    fn counts_for(&self) -> f64 {
        match &self.inside_slo {
            Some(level) if self.fit => level.tokens_per_s,
            _ if self.slowed => self.tokens_per_s,
            _ => 0.0,
        }
    }

    fn of(backend: &Backend, curve: &Curve, tokens_per_s: f64) -> Self {
        let held = |point: &&Row| {
            point.slo_held == Some(true) && Some(point.concurrency()) <= curve.slo_held_to
        };
        let best = curve
            .sound_points()
            .filter(held)
            .max_by(|a, b| a.throughput().total_cmp(&b.throughput()));
        let is_full = |point: &Row| {
            backend.slots.is_some_and(|slots| point.concurrency() >= NEARLY_FULL * f64::from(slots))
        };
        let total = Some(&curve.total).filter(|total| total.ok >= LEAST_SUCCESSES);
        Self {
            name: backend.name.clone(),
            fit: backend.is_serving() && !backend.is_slowed(),
            slowed: backend.is_serving() && backend.is_slowed(),
            tokens_per_s,
            per_user_tokens_per_s: total.and_then(|total| total.per_user_tokens_per_s),
            mean_concurrency: total.and_then(|total| total.mean_concurrency),
            inside_slo: best.filter(|point| point.throughput() > 0.0).map(|point| Level {
                tokens_per_s: point.throughput(),
                concurrency: point.concurrency(),
                requests: point.ok,
            }),
            limit: if best.is_some_and(is_full) {
                Some(Limit::Slots)
            } else if curve.first_outside_slo().is_some() {
                Some(Limit::Slo)
            } else {
                curve.plateau_at.and(Some(Limit::Plateau))
            },
        }
    }
}
