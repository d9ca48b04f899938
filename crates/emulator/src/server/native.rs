//! A chat on an engine's own API, answered whole.

use http::request::Parts;
use tailwise_core::Endpoint;

use super::SharedState;
use crate::call::Call;
use crate::fault::Fault;
use crate::job::Job;
use crate::pacer::Progress;

pub(super) async fn generate(
    shared: &SharedState,
    head: &Parts,
    call: &Call,
) -> Result<(Job, Progress), Fault> {
    let order = shared.face.order(Endpoint::Chat, head, call)?;
    let rule = shared.script.rule_for(call);
    let (job, request) =
        Job::plan(shared.next_request_id(), call, order, rule, true, shared.context)?;
    let done = shared.pacer.submit(request)?.reach(job.output_tokens).await;
    Ok((job, done))
}
