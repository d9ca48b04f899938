//! The routes that move an experiment's traffic.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use tailwise_gateway::{Gateway, RolloutChange};
use tailwise_protocol::ErrorCode;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::audit::Detail;
use crate::extract::{Bytes, Path};
use crate::figures::Figures;
use crate::reply::Refused;

type Shared = State<Arc<Gateway>>;
type Computed = Extension<Arc<Figures>>;
type Done = Result<StatusCode, Refused>;

/// Either `share`, or `steps` and `every`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewRamp {
    /// Of the conversations, above 0 and at most 1.
    share: Option<f64>,
    /// Rising shares, to be taken in turn.
    steps: Option<Vec<f64>>,
    /// The least time between them, such as `10m`.
    every: Option<String>,
}

pub(crate) fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new()
        .routes(routes!(ramp))
        .routes(routes!(promote))
        .routes(routes!(roll_back))
        .routes(routes!(reset))
}

/// Give the arm a share of the traffic, or rising shares in turn, and the control the rest
#[utoipa::path(
    post, path = "/api/experiments/{name}/arms/{arm}/ramp", operation_id = "rampArm",
    request_body = NewRamp,
    params(("name" = String, Path), ("arm" = String, Path)), responses((status = NO_CONTENT))
)]
async fn ramp(
    gateway: Shared,
    figures: Computed,
    Path((name, arm)): Path<(String, String)>,
    Bytes(body): Bytes,
) -> Result<(Extension<Detail>, StatusCode), Refused> {
    let invalid = |why: String| ErrorCode::InvalidRequest.because(why);
    let NewRamp { share, steps, every } = serde_json::from_slice(&body)
        .map_err(|error| invalid(format!("send JSON such as {{\"share\": 0.25}}: {error}")))?;
    let steps = share.map(|share| vec![share]).xor(steps);
    let steps = steps.ok_or_else(|| invalid("give one of share and steps".into()))?;
    let detail = Detail(serde_json::json!({"steps": steps, "every": every}));
    let every = every.map(|text| tailwise_core::parse_duration(&text)).transpose();
    let every = every.map_err(|why| invalid(format!("every: {why}")))?;
    let ramp = RolloutChange::Ramp { arm, steps, every };
    Ok((Extension(detail), change(gateway, figures, name, ramp).await?))
}

/// Give the arm all the traffic, and keep the verdict
#[utoipa::path(
    post, path = "/api/experiments/{name}/arms/{arm}/promote", operation_id = "promoteArm",
    params(("name" = String, Path), ("arm" = String, Path)), responses((status = NO_CONTENT))
)]
async fn promote(
    gateway: Shared,
    figures: Computed,
    Path((name, arm)): Path<(String, String)>,
) -> Done {
    change(gateway, figures, name, RolloutChange::Ramp { arm, steps: vec![1.0], every: None }).await
}

/// Give the control all the traffic
#[utoipa::path(
    post, path = "/api/experiments/{name}/rollback", operation_id = "rollBack",
    params(("name" = String, Path)), responses((status = NO_CONTENT))
)]
async fn roll_back(State(gateway): Shared, Path(name): Path) -> Done {
    gateway.change_rollout(name, RolloutChange::RollBack).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Go by the config again: its shares or, after the experiment, one pool with the losers in it
#[utoipa::path(
    delete, path = "/api/experiments/{name}/rollout", operation_id = "resetArms",
    params(("name" = String, Path)), responses((status = NO_CONTENT))
)]
async fn reset(State(gateway): Shared, Path(name): Path) -> Done {
    gateway.change_rollout(name, RolloutChange::Reset).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn change(
    State(gateway): Shared,
    Extension(figures): Computed,
    name: String,
    change: RolloutChange,
) -> Done {
    // This stores the verdict that is acted on. A journal that cannot be read does not forbid it.
    let _ = figures.experiments(gateway.clone()).await;
    gateway.change_rollout(name, change).await?;
    Ok(StatusCode::NO_CONTENT)
}
