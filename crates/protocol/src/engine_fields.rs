//! Fields by which a client can steer an engine past what the gateway counts and schedules.

use crate::RequestView;

/// Fields that replace the prompt, or tie the request to state or machines that the gateway cannot
/// see. Dropping one would change what is asked, so it cannot simply be removed.
const UNSEEN_INPUTS: [&str; 15] = [
    // vLLM
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
    "prompt_embeds",
    // TensorRT-LLM
    "disaggregated_params",
    "prompt_token_ids",
    // SGLang and LMDeploy
    "input_ids",
    "input_embeds",
    "image_data",
    "custom_params",
    "session_params",
    "bootstrap_host",
    "custom_logit_processor",
    "migration_request",
    // llama.cpp's second name for `n`
    "n_cmpl",
];

/// Fields that pick a queue position, rank, slot or cache in the engine, or a provider's more
/// expensive tier. They can be removed without changing what is asked.
const PLACEMENT_HINTS: [&str; 13] = [
    "priority",
    "data_parallel_rank",
    "routed_dp_rank",
    "disagg_prefill_dp_rank",
    "id_slot",
    "n_cache_reuse",
    "session_id",
    "rid",
    "extra_key",
    "with_cache",
    "preserve_cache",
    "models",
    "service_tier",
];

impl RequestView<'_> {
    /// A field that gives the engine input which the gateway does not count.
    pub fn unseen_input(&self) -> Option<&'static str> {
        UNSEEN_INPUTS.into_iter().find(|name| self.fields.all(name).any(|value| !value.is_blank()))
    }

    pub fn drop_placement_hints(&mut self) {
        let sent = PLACEMENT_HINTS.into_iter().filter(|name| self.fields.get(name).is_some());
        self.rewrite.common.extend(sent.map(|name| (name, None)));
    }
}
