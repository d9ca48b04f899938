//! Where a request's time went.

use std::time::Duration;

use serde::Serialize;
use tailwise_core::Record;
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    /// Its body is received and parsed.
    Read,
    TenantCap,
    Queue,
    /// Attempts that failed.
    Retry,
    ModelLoad,
    /// From the dispatch to the first token.
    Prefill,
    Decode,
    /// Prefill and decode together, which only a stream tells apart.
    Reply,
}

/// The phases that took any time, in order. They add up to the record's `e2e`. A record has only
/// the total of each, so the waits before and after a retry are shown as one.
pub(super) fn phases(record: &Record) -> Vec<(Phase, Duration)> {
    let sent = sent_after(record);
    let first_token = record.ttft.map(|ttft| ttft.clamp(sent, record.e2e));
    let mut rest = sent;
    let mut take = |time: Duration| {
        let part = time.min(rest);
        rest -= part;
        part
    };
    let cap = take(record.tenant_queued);
    let queue = take(record.queued.saturating_sub(cap));
    let retry = take(record.failover.as_ref().map_or(Duration::ZERO, |failover| failover.time));
    let (read, load) =
        if record.model_load { (Duration::ZERO, rest) } else { (rest, Duration::ZERO) };
    let mut phases = vec![
        (Phase::Read, read),
        (Phase::TenantCap, cap),
        (Phase::Queue, queue),
        (Phase::Retry, retry),
        (Phase::ModelLoad, load),
    ];
    if let Some(first_token) = first_token {
        phases.push((Phase::Prefill, first_token - sent));
        phases.push((Phase::Decode, record.e2e - first_token));
    } else {
        // After its last attempt failed, it may have waited in vain for another.
        let in_vain = record.queued.saturating_sub(cap + queue).min(record.e2e - sent);
        let attempt = if record.streamed { Phase::Prefill } else { Phase::Reply };
        phases.extend([(attempt, record.e2e - sent - in_vain), (Phase::Queue, in_vain)]);
    }
    phases.retain(|(_, time)| !time.is_zero());
    phases
}

/// From its arrival to the attempt that gave its first token, or else to its last attempt or end.
pub(super) fn sent_after(record: &Record) -> Duration {
    let sent = match (record.dispatched_after, record.ttft) {
        (Some(sent), ttft) if ttft.is_none_or(|ttft| sent <= ttft) => sent,
        // A resumed stream's record has lost its first dispatch.
        (_, Some(ttft)) => record.queued.min(ttft),
        _ => record.e2e,
    };
    sent.min(record.e2e)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use tailwise_core::{Endpoint, EngineKind, Failover, Slo};

    use super::*;

    #[test]
    fn the_phases_of_any_record_add_up_to_its_whole_time() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let [a, b, c, d, e, e2e] = [(); 6].map(|()| Duration::from_millis(rng.u64(..50)));
            let failover = Failover { backend: "a".into(), engine: EngineKind::Vllm, time: e };
            let record = Record {
                queued: a,
                tenant_queued: b,
                dispatched_after: rng.bool().then_some(c),
                ttft: rng.bool().then_some(d),
                failover: rng.bool().then_some(failover),
                model_load: rng.bool(),
                streamed: rng.bool(),
                e2e,
                ..Record::new("r".into(), SystemTime::UNIX_EPOCH, Endpoint::Chat, Slo::default())
            };
            let total: Duration = phases(&record).iter().map(|(_, time)| *time).sum();
            assert_eq!(total, e2e, "{record:?}");
        }
    }
}
