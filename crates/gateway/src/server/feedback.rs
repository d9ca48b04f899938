//! `POST /v1/feedback`

use std::sync::Arc;
use std::time::SystemTime;

use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::{Value, json};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::journal::Score;
use tokio::time::timeout;

use super::routes::{Reply, error_reply, json_reply};
use crate::experiment::Delivery;
use crate::proxy::Proxy;
use crate::tenants::Caller;

const MAX_BODY_BYTES: usize = 4096;
/// No request has a longer one.
const MAX_ID_BYTES: usize = 128;

pub(super) async fn serve(proxy: Arc<Proxy>, caller: Caller, request: Request<Incoming>) -> Reply {
    let answer = async {
        let score = read(&caller, request.into_body()).await?;
        let mut reply = json_reply(&json!({"request_id": score.request_id, "score": score.score}));
        if let Delivery::PassedOn = proxy.experiments.feedback.accept(score).await? {
            *reply.status_mut() = StatusCode::ACCEPTED;
        }
        Ok(reply)
    };
    answer.await.unwrap_or_else(|error| error_reply(&error, None))
}

async fn read(caller: &Caller, body: Incoming) -> Result<Score, ApiError> {
    let limit = caller.snapshot.config.limits.client_timeout;
    let late = format!("the body did not arrive within {limit:?} (limits.client_timeout)");
    let large = format!("the body is over {MAX_BODY_BYTES} bytes, or was cut off");
    let body = timeout(limit, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let body = body.map_err(|_| ErrorCode::RequestTimeout.because(late))?;
    let body = body.map_err(|_| ErrorCode::RequestTooLarge.because(large))?.to_bytes();
    let invalid = |why: &str| ErrorCode::InvalidRequest.because(why);
    let json: Value = serde_json::from_slice(&body)
        .map_err(|error| invalid(&format!("the body is not valid JSON: {error}")))?;
    let id = json["request_id"].as_str().filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    let score = json["score"].as_f64().filter(|score| (0.0..=1.0).contains(score));
    Ok(Score {
        tenant: caller.tenant.as_ref().map(|tenant| tenant.spec.name.to_string()),
        request_id: id
            .ok_or_else(|| invalid("\"request_id\" must be the x-request-id of a reply"))?
            .into(),
        score: score.ok_or_else(|| invalid("\"score\" must be a number from 0 to 1"))?,
        given_at: SystemTime::now(),
    })
}
