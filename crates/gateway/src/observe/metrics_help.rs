//! Each metric's line of help.

use metrics::{describe_counter, describe_gauge, describe_histogram};

pub(super) fn describe() {
    describe_counter!("tailwise_requests_total", "Requests that have ended, by outcome.");
    describe_counter!(
        "tailwise_slo_requests_total",
        "Requests by SLO verdict: met, missed or unjudged."
    );
    describe_counter!(
        "tailwise_slo_unstreamed_requests_total",
        "The part of tailwise_slo_requests_total that does not stream."
    );
    describe_counter!(
        "tailwise_tokens_total",
        "Tokens of whole and partial replies: prompt, cached, predicted_cached, output."
    );
    describe_counter!(
        "tailwise_failed_attempts_total",
        "Attempts that failed before the first token."
    );
    describe_counter!(
        "tailwise_overdue_attempts_total",
        "Attempts whose first token was long overdue, while the backend sent nothing to anyone."
    );
    describe_counter!(
        "tailwise_broken_streams_total",
        "Streams that broke after the first token: resumed, finished or failed."
    );
    describe_counter!(
        "tailwise_experiment_requests_total",
        "Requests by assigned arm: met, missed, failed_over, unjudged or, for a shadow, skipped."
    );
    describe_gauge!(
        "tailwise_backend_unlike_peers",
        "1 while a backend's replies clearly differ from its peers' in this sign."
    );
    describe_gauge!("tailwise_experiment_arm_stopped", "1 while the arm is stopped.");
    describe_gauge!(
        "tailwise_cluster_up",
        "0 while this replica keeps to its share, without Redis."
    );
    describe_gauge!("tailwise_cluster_replicas", "Replicas at the last count, this one included.");
    describe_counter!(
        "tailwise_cluster_claims_total",
        "Times that a request has waited for Redis."
    );
    describe_counter!("tailwise_traces_dropped_total", "Traces that the collector did not get.");
    describe_counter!("tailwise_journal_records_total", "Records written to the journal.");
    describe_counter!("tailwise_journal_dropped_total", "Records that the journal lost.");
    describe_counter!("tailwise_journal_deleted_total", "Records that retention deleted.");
    describe_counter!(
        "tailwise_tokenized_bytes_total",
        "Text that was tokenized rather than remembered."
    );
    describe_histogram!("tailwise_queue_seconds", "Time in the gateway's queue.");
    describe_histogram!("tailwise_ttft_seconds", "From arrival to the first token.");
    describe_histogram!("tailwise_tpot_seconds", "Time for each output token after the first.");
    describe_histogram!("tailwise_itl_seconds", "Gaps between a stream's chunks.");
    describe_histogram!("tailwise_e2e_seconds", "From arrival to the end of the reply.");
    describe_gauge!("tailwise_queued_requests", "Requests waiting at the gateway.");
    describe_gauge!(
        "tailwise_held_requests",
        "Those that are agents' turns, waiting for KV memory."
    );
    describe_gauge!(
        "tailwise_buffered_bytes",
        "Bodies and replies held in memory, against limits.max_buffered."
    );
    describe_counter!(
        "tailwise_fallbacks_total",
        "Requests for the model that went to its fallback."
    );
    describe_counter!(
        "tailwise_spills_total",
        "Requests for the model that were offered to its spill."
    );
    describe_counter!("tailwise_failed_spills_total", "Those of them that came back unserved.");
    describe_counter!(
        "tailwise_batch_preemptions_total",
        "Batch requests that were cancelled and queued again."
    );
    describe_counter!(
        "tailwise_model_loads_total",
        "Model loads and wake-ups that requests waited for."
    );
    describe_gauge!("tailwise_backend_max_models", "How many models it keeps loaded at once.");
    describe_gauge!("tailwise_queued_batch_requests", "The queued requests that are batch work.");
    describe_gauge!("tailwise_unread_requests", "Batch requests whose bodies wait to be read.");
    describe_gauge!(
        "tailwise_backends_needed",
        "The backends that the model's recent interactive requests need."
    );
    describe_gauge!("tailwise_slo_target_ratio", "The share of requests that must meet the SLO.");
    describe_gauge!("tailwise_backend_up", "1 unless the backend is down or ejected.");
    describe_gauge!("tailwise_backend_in_flight", "Requests that the gateway has on the backend.");
    describe_gauge!(
        "tailwise_backend_outside_requests",
        "Requests on the backend that came from elsewhere."
    );
    describe_gauge!("tailwise_backend_slots", "How many requests the backend runs at once.");
    describe_gauge!(
        "tailwise_backend_prefix_blocks",
        "Blocks that the backend is believed to have cached."
    );
    describe_gauge!(
        "tailwise_backend_kv_usage_ratio",
        "KV memory in use, as the engine reports it."
    );
    describe_histogram!("tailwise_ttft_error_seconds", "How far the predicted TTFT was off.");
    describe_gauge!("tailwise_backend_prefill_tokens_per_second", "The learnt prefill rate.");
    describe_gauge!(
        "tailwise_backend_decode_tokens_per_second",
        "The learnt speed of one stream alone."
    );
    describe_gauge!("tailwise_backend_cache_tokens", "The learnt size of the prefix cache.");
    describe_gauge!("tailwise_backend_slowdown_ratio", "Recent times over the usual ones.");
    describe_gauge!("tailwise_backend_finding", "1 while the backend has this kind of fault.");
    describe_gauge!("tailwise_backend_slowed", "1 while the backend is much slower than usual.");
    describe_gauge!("tailwise_backend_info", "The backend's engine and version.");
    describe_gauge!("tailwise_backend_draining", "1 while the backend gets no new requests.");
    describe_counter!("tailwise_auth_failures_total", "Requests with a missing or wrong key.");
    describe_counter!("tailwise_config_reloads_total", "Reloads of the config file, by result.");
    describe_gauge!(
        "tailwise_config_valid",
        "0 while the file is broken and an older config runs."
    );
    describe_gauge!("tailwise_tenant_in_flight", "Requests that count against the tenant's cap.");
    describe_gauge!("tailwise_tenant_queued_requests", "Requests waiting for the tenant's cap.");
    describe_gauge!("tailwise_tenant_budget_used_ratio", "The share of its budget that is spent.");
    describe_gauge!("tailwise_tenant_max_concurrency", "The tenant's cap.");
    describe_counter!("tailwise_tenant_requests_total", "The tenant's requests, by outcome.");
    describe_counter!(
        "tailwise_tenant_slo_requests_total",
        "The tenant's requests by SLO verdict."
    );
    describe_counter!("tailwise_tenant_limited_total", "The tenant's 429s, by the kind of limit.");
    describe_counter!(
        "tailwise_tenant_tokens_total",
        "Tokens of the tenant's whole and partial replies."
    );
}
