//! Copies of requests, sent to a candidate whose replies no client gets.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tailwise_core::{Record, Role, Trial};
use tokio::task::JoinSet;

use super::{Driver, Proxy};
use crate::experiment::Enrolment;
use crate::observe::{Pair, Recording};
use crate::request::Call;
use crate::tenants::Caller;

/// The tasks of the copies that are running.
#[derive(Default)]
pub(crate) struct Shadows(Mutex<JoinSet<()>>);

impl Shadows {
    /// Copies a request that is being sent, if it is due for that. It waits for nothing.
    pub(super) fn send_copy(
        &self,
        proxy: &Arc<Proxy>,
        caller: &Caller,
        call: &Call,
        real: &mut Record,
        enrolment: &mut Enrolment,
    ) {
        // The control did not serve it, so a copy would have nothing to be compared with.
        if real.spilled_from.is_some() {
            return;
        }
        let Some((trial, mut copy)) = real.trial.as_mut().zip(enrolment.take_copy()) else {
            return;
        };
        // A pair without its copy tells the report that one was skipped.
        trial.pair = Some(fastrand::u64(..));
        // Held from before the check, so that no copy starts after `abort_all`.
        let mut tasks = self.0.lock();
        let place = copy
            .take_place(&proxy.experiments)
            .filter(|_| !proxy.telemetry.in_flight.is_draining());
        let Some(place) = place else { return copy.count_as_skipped(&proxy.experiments) };

        let record = Record {
            trial: Some(Trial { role: Role::Shadow, ..trial.clone() }),
            arm: Some(copy.arm_name().clone()),
            model: real.model.clone(),
            tenant: real.tenant.clone(),
            conversation: real.conversation,
            streamed: real.streamed,
            ..Record::new(real.id.clone(), SystemTime::now(), call.endpoint, real.slo)
        };
        let recording =
            Recording::begin(proxy.telemetry.clone(), proxy.fleet.router.clock(), record);
        // With no tenant, it takes none of that tenant's places or tokens.
        let caller = Caller::without_tenant(caller.snapshot.clone());
        copy.pair = Some(call.pair.get_or_init(|| Pair::new(proxy.telemetry.clone())).clone());
        let (proxy, mut call) = (proxy.clone(), call.clone());
        call.is_resumable = false;
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move {
            let _place = place;
            Driver::admit(proxy, caller, call, recording, Some(copy), None).run_unobserved().await;
        });
    }

    /// A drain does not wait for copies.
    pub fn abort_all(&self) {
        self.0.lock().abort_all();
    }
}
