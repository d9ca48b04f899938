//! A record as flat JSON, for other tools.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tailwise_core::Record;

/// Every record has the same fields, in the same order.
pub fn exported(record: &Record) -> Value {
    let ms = |time: Duration| time.as_micros() as f64 / 1e3;
    let Record { prediction, engine_state, slo, prompt_tokens, output_tokens, .. } = record;
    let itl_count: u64 = record.gaps.buckets().iter().map(|(_, count)| u64::from(*count)).sum();
    let (trial, failover) = (record.trial.as_ref(), record.failover.as_ref());
    let (quality, ahead) = (record.quality, record.ahead.as_ref());
    let parts = [
        json!({
            "id": &*record.id,
            "arrived_at": Timestamp::try_from(record.arrived_at).ok().map(|at| format!("{at:.6}")),
            "conversation": record.conversation.map(|hash| format!("c{hash:016x}")),
            "tenant": record.tenant.as_deref(),
            "model": record.model.as_deref(),
            "backend": record.backend.as_deref(),
            "engine": record.engine.map(|engine| engine.as_str()),
            "labels": record.labels.as_deref(),
            "arm": record.arm.as_deref(),
            "experiment": trial.map(|trial| &*trial.experiment),
            "epoch": trial.map(|trial| trial.epoch),
            "role": trial.map(|trial| trial.role.as_str()),
            "pair": trial.and_then(|trial| trial.pair).map(|pair| format!("p{pair:016x}")),
            "endpoint": record.endpoint.as_str(),
            "streamed": record.streamed,
            "outcome": record.outcome.as_str(),
            "status": record.status,
            "error_code": record.error_code.as_deref(),
            "finish_reason": record.finish_reason.map(|reason| reason.as_str()),
            "attempts": record.attempts,
            "verdict": record.verdict.as_str(),
        }),
        json!({
            "queued_ms": ms(record.queued),
            "tenant_queued_ms": ms(record.tenant_queued),
            "dispatched_after_ms": record.dispatched_after.map(ms),
            "ttft_ms": record.ttft.map(ms),
            "tpot_ms": record.tpot.map(ms),
            "itl_mean_ms": (itl_count > 0).then(|| ms(record.gaps.total()) / itl_count as f64),
            "e2e_ms": ms(record.e2e),
            "prompt_tokens": prompt_tokens.map(|count| count.tokens),
            "prompt_tokens_estimated": prompt_tokens.map(|count| count.estimated),
            "cached_tokens": record.cached_tokens,
            "output_tokens": output_tokens.map(|count| count.tokens),
            "output_tokens_estimated": output_tokens.map(|count| count.estimated),
        }),
        json!({
            "predicted_prompt_tokens": prediction.map(|predicted| predicted.prompt_tokens),
            "predicted_cached_tokens": prediction.map(|predicted| predicted.cached_tokens),
            "predicted_ttft_ms": prediction.map(|predicted| ms(predicted.ttft)),
            "concurrency": record.concurrency,
            "slots": engine_state.slots,
            "kv_tokens": engine_state.kv_tokens,
            "kv_usage": engine_state.kv_usage,
            "preemptions": engine_state.preemptions,
            "slo_ttft_ms": slo.ttft.map(ms),
            "slo_ttft_per_1k_tokens_ms": ms(slo.ttft_per_1k_tokens),
            "slo_tpot_ms": slo.tpot.map(ms),
            "slo_e2e_ms": slo.e2e.map(ms),
            "slo_percentile": slo.percentile,
        }),
        json!({
            "server": record.server.map(|hash| format!("s{hash:016x}")),
            "context": engine_state.context,
            "deadline_tokens": record.deadline_tokens,
            "failed_backend": failover.map(|failover| &*failover.backend),
            "failed_engine": failover.map(|failover| failover.engine.as_str()),
            "failed_for_ms": failover.map(|failover| ms(failover.time)),
            "resumes": record.resumes,
        }),
        json!({
            "key": record.key.as_deref(),
            "user": record.user.as_deref(),
            "translated": record.translated,
            "empty": quality.empty,
            "malformed": quality.malformed,
            "looped": quality.looped,
            "prompt_bytes": quality.prompt_bytes,
            "agreement": quality.agreement,
            "ahead": ahead.map(|ahead| ahead.requests),
            "ahead_tenant": ahead.and_then(|ahead| ahead.tenant.as_deref()),
            "ahead_of_tenant": ahead.map(|ahead| ahead.of_tenant),
            "model_load": record.model_load,
            "cost": record.cost,
            "cost_per_hour": record.cost_per_hour,
            "gpu_time_ms": record.gpu_time.map(ms),
        }),
        json!({
            "running": engine_state.running,
            "on_gpu": engine_state.on_gpu,
            "prefix_cache": engine_state.prefix_cache,
            "weights": engine_state.weights.map(|hash| format!("w{hash:016x}")),
            "spilled_from": record.spilled_from.as_deref(),
            "batch": record.batch,
        }),
    ];
    let members = |part| if let Value::Object(members) = part { Some(members) } else { None };
    Value::Object(parts.into_iter().filter_map(members).flatten().collect())
}
