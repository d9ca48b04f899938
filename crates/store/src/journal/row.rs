//! A record as a row of `requests`, and back.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rusqlite::{Params, Result, Row, Statement, params};
use tailwise_core::{EngineState, Quality, Record, Slo};

use super::budget::ROW_BYTES;
use super::cells::{Cells, JsonLabels, Micros, Name};
use super::secret::Secret;
use super::{Period, Query, blob};

/// In the order in which they are bound and read, up to the last one, `prefix_hashes`. That is
/// often the bulk of a row, so readers may skip it.
const COLUMNS: &str = "arrived_at_us, id, conversation, tenant, model, backend, server, engine, \
    labels, arm, experiment, epoch, role, pair, endpoint, streamed, outcome, status, error_code, \
    finish_reason, attempts, resumes, failed_backend, failed_engine, failed_for_us, queued_us, \
    tenant_queued_us, dispatched_after_us, ttft_us, tpot_us, e2e_us, prompt_tokens, \
    prompt_tokens_estimated, cached_tokens, output_tokens, output_tokens_estimated, deadline_tokens, \
    predicted_prompt_tokens, predicted_cached_tokens, predicted_ttft_us, concurrency, slots, \
    kv_tokens, context, kv_usage, preemptions, running, on_gpu, prefix_cache, weights, slo_ttft_us, \
    slo_ttft_per_1k_tokens_us, slo_tpot_us, slo_e2e_us, slo_percentile, verdict, key, user, \
    translated, empty, malformed, looped, prompt_bytes, agreement, ahead, ahead_tenant, \
    ahead_of_tenant, model_load, cost, cost_per_hour, gpu_time_us, spilled_from, batch, \
    gaps_total_us, gaps";

pub static INSERT: LazyLock<String> = LazyLock::new(|| {
    let values = "?, ".repeat(COLUMNS.split(',').count());
    format!("INSERT INTO requests ({COLUMNS}, prefix_hashes) VALUES ({values}?)")
});

/// The start of a query whose rows [`decode`] reads. Column 0 is `seq`.
pub fn select(prefix_hashes: bool) -> String {
    let hashes = if prefix_hashes { "prefix_hashes" } else { "x''" };
    format!("SELECT seq, {COLUMNS}, {hashes} FROM requests")
}

pub fn micros(duration: Duration) -> i64 {
    duration.as_micros().try_into().unwrap_or(i64::MAX)
}

pub fn unix_micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, micros)
}

pub fn from_unix_micros(micros: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(micros.try_into().unwrap_or(0))
}

/// Picks the rows of a query. [`parameters`] fills it in, after the first and the last `seq`.
pub const FILTER: &str = "arrived_at_us >= ?3 AND arrived_at_us < ?4 \
    AND (?5 OR role IS NOT 'shadow') AND (?6 IS NULL OR arrived_at_us + e2e_us >= ?6)";

pub fn parameters(query: Query, first: i64, last: i64) -> impl Params {
    let Period { since, until } = query.period;
    let since = since.map_or(i64::MIN, unix_micros);
    (
        first,
        last,
        since,
        until.map_or(i64::MAX, unix_micros),
        query.shadows,
        query.ended_since.map(unix_micros),
    )
}

pub struct Encoder {
    secret: Secret,
    gaps: Vec<u8>,
    hashes: Vec<u8>,
}

impl Encoder {
    pub fn new(secret: Secret) -> Self {
        Self { secret, gaps: Vec::new(), hashes: Vec::new() }
    }

    /// Runs [`INSERT`], and returns roughly how many bytes the row takes.
    pub fn insert(&mut self, statement: &mut Statement, record: &Record) -> Result<u64> {
        let keyed = |hash| self.secret.key(hash);
        blob::encode_gaps(&record.gaps, &mut self.gaps);
        blob::encode_hashes(record.prefix_hashes.iter().copied().map(keyed), &mut self.hashes);
        let labels = record.labels.as_deref().and_then(|labels| serde_json::to_string(labels).ok());
        let (trial, failover) = (record.trial.as_ref(), record.failover.as_ref());
        statement.execute(params![
            unix_micros(record.arrived_at),
            record.id,
            record.conversation.map(|hash| keyed(hash).cast_signed()),
            record.tenant,
            record.model,
            record.backend,
            record.server.map(u64::cast_signed),
            record.engine.map(|engine| engine.as_str()),
            labels,
            record.arm,
            trial.map(|trial| &trial.experiment),
            trial.map(|trial| trial.epoch),
            trial.map(|trial| trial.role.as_str()),
            trial.and_then(|trial| trial.pair).map(u64::cast_signed),
            record.endpoint.as_str(),
            record.streamed,
            record.outcome.as_str(),
            record.status,
            record.error_code,
            record.finish_reason.map(|reason| reason.as_str()),
            record.attempts,
            record.resumes,
            failover.map(|failover| &failover.backend),
            failover.map(|failover| failover.engine.as_str()),
            failover.map(|failover| micros(failover.time)),
            micros(record.queued),
            micros(record.tenant_queued),
            record.dispatched_after.map(micros),
            record.ttft.map(micros),
            record.tpot.map(micros),
            micros(record.e2e),
            record.prompt_tokens.map(|count| count.tokens),
            record.prompt_tokens.map(|count| count.estimated),
            record.cached_tokens,
            record.output_tokens.map(|count| count.tokens),
            record.output_tokens.map(|count| count.estimated),
            record.deadline_tokens,
            record.prediction.map(|predicted| predicted.prompt_tokens),
            record.prediction.map(|predicted| predicted.cached_tokens),
            record.prediction.map(|predicted| micros(predicted.ttft)),
            record.concurrency,
            record.engine_state.slots,
            record.engine_state.kv_tokens,
            record.engine_state.context,
            record.engine_state.kv_usage,
            record.engine_state.preemptions,
            record.engine_state.running,
            record.engine_state.on_gpu,
            record.engine_state.prefix_cache,
            record.engine_state.weights.map(u64::cast_signed),
            record.slo.ttft.map(micros),
            micros(record.slo.ttft_per_1k_tokens),
            record.slo.tpot.map(micros),
            record.slo.e2e.map(micros),
            record.slo.percentile,
            record.verdict.as_str(),
            record.key,
            record.user,
            record.translated,
            record.quality.empty,
            record.quality.malformed,
            record.quality.looped,
            record.quality.prompt_bytes,
            record.quality.agreement,
            record.ahead.as_ref().map(|ahead| ahead.requests),
            record.ahead.as_ref().and_then(|ahead| ahead.tenant.as_ref()),
            record.ahead.as_ref().map(|ahead| ahead.of_tenant),
            record.model_load,
            record.cost,
            record.cost_per_hour,
            record.gpu_time.map(micros),
            record.spilled_from,
            record.batch,
            micros(record.gaps.total()),
            self.gaps,
            self.hashes,
        ])?;
        let text = record.id.len() + labels.map_or(0, |json| json.len());
        Ok(ROW_BYTES + (text + self.gaps.len() + self.hashes.len()) as u64)
    }
}

pub fn decode(row: &Row) -> Result<Record> {
    let mut cells = Cells::after_first(row);
    Ok(Record {
        arrived_at: UNIX_EPOCH + cells.next::<Micros>()?.0,
        id: cells.next()?,
        conversation: cells.next::<Option<i64>>()?.map(i64::cast_unsigned),
        tenant: cells.next()?,
        model: cells.next()?,
        backend: cells.next()?,
        server: cells.next::<Option<i64>>()?.map(i64::cast_unsigned),
        engine: cells.optional_name()?,
        labels: cells.next::<Option<JsonLabels>>()?.map(|labels| labels.0.into()),
        arm: cells.next()?,
        trial: cells.trial()?,
        endpoint: cells.next::<Name<_>>()?.0,
        streamed: cells.next()?,
        outcome: cells.next::<Name<_>>()?.0,
        status: cells.next()?,
        error_code: cells.next()?,
        finish_reason: cells.optional_name()?,
        attempts: cells.next()?,
        resumes: cells.next()?,
        failover: cells.failover()?,
        queued: cells.next::<Micros>()?.0,
        tenant_queued: cells.next::<Micros>()?.0,
        dispatched_after: cells.optional_duration()?,
        ttft: cells.optional_duration()?,
        tpot: cells.optional_duration()?,
        e2e: cells.next::<Micros>()?.0,
        prompt_tokens: cells.token_count()?,
        cached_tokens: cells.next()?,
        output_tokens: cells.token_count()?,
        deadline_tokens: cells.next()?,
        prediction: cells.prediction()?,
        concurrency: cells.next()?,
        engine_state: EngineState {
            slots: cells.next()?,
            kv_tokens: cells.next()?,
            context: cells.next()?,
            kv_usage: cells.next()?,
            preemptions: cells.next()?,
            running: cells.next()?,
            on_gpu: cells.next()?,
            prefix_cache: cells.next()?,
            weights: cells.next::<Option<i64>>()?.map(i64::cast_unsigned),
        },
        slo: Slo {
            ttft: cells.optional_duration()?,
            ttft_per_1k_tokens: cells.next::<Micros>()?.0,
            tpot: cells.optional_duration()?,
            e2e: cells.optional_duration()?,
            percentile: cells.next()?,
        },
        verdict: cells.next::<Name<_>>()?.0,
        key: cells.next()?,
        user: cells.next()?,
        translated: cells.next()?,
        quality: Quality {
            empty: cells.next()?,
            malformed: cells.next()?,
            looped: cells.next()?,
            prompt_bytes: cells.next()?,
            agreement: cells.next()?,
        },
        ahead: cells.ahead()?,
        model_load: cells.next()?,
        cost: cells.next()?,
        cost_per_hour: cells.next()?,
        gpu_time: cells.optional_duration()?,
        spilled_from: cells.next()?,
        batch: cells.next()?,
        gaps: {
            let Micros(total) = cells.next()?;
            cells.blob(|bytes| blob::decode_gaps(bytes, total))?
        },
        prefix_hashes: cells.blob(blob::decode_hashes)?,
    })
}
