//! Copies of requests, sent to a candidate whose replies nobody reads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use http::HeaderMap;
use http_body_util::BodyExt;
use tailwise_core::{Role, Trial};

use super::Enrolment;
use crate::guard::Guard;
use crate::intake::Call;
use crate::{RequestId, exchange};

/// One of a shadow's `max_concurrency` places.
struct Place(Arc<AtomicU32>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Copies a request that is being sent, if it is due for that. It waits for nothing.
pub(crate) fn send_copy(real: &mut Guard, call: &Call, headers: &HeaderMap, session: Option<u64>) {
    let Some((enrolment, trial)) = real.enrolment.as_mut().zip(real.record.trial.as_mut()) else {
        return;
    };
    let Some(at) = enrolment.shadow.take() else { return };
    let (gateway, experiment) = (&real.gateway, &enrolment.experiment);
    let arm = &experiment.spec.arms[at];
    // A pair without its copy tells the report that one was skipped.
    trial.pair = Some(fastrand::u64(..));
    let in_flight = gateway.experiments.copies_of(&experiment.spec.name);
    let is_full = in_flight.fetch_add(1, Ordering::Relaxed) >= arm.max_copies.unwrap_or(0);
    let place = Place(in_flight);
    let mut tasks = gateway.experiments.shadows.lock();
    if is_full || gateway.draining.load(Ordering::Relaxed) {
        return gateway.experiments.skipped_copy(&experiment.spec.name, &arm.name);
    }

    // With no tenant, it takes none of that tenant's places or tokens.
    let id = RequestId(real.record.id.clone());
    let mut copy = Guard::new(gateway.clone(), real.live.clone(), None, &id, call.endpoint);
    copy.enrolment = Some(Enrolment::new(experiment.clone(), at));
    copy.record.trial = Some(Trial { role: Role::Shadow, ..trial.clone() });
    copy.record.arm = Some(arm.name.clone());
    copy.record.model.clone_from(&real.record.model);
    copy.record.tenant.clone_from(&real.record.tenant);
    copy.record.conversation = real.record.conversation;
    (copy.record.slo, copy.record.streamed) = (real.record.slo, real.record.streamed);
    let (call, headers) = (call.clone(), headers.clone());
    while tasks.try_join_next().is_some() {}
    tasks.spawn(async move {
        let _place = place;
        let mut reply = exchange::serve_copy(copy, call, headers, session).await;
        while reply.frame().await.is_some() {}
    });
}
