//! The words for each fault, and its fix on each engine.

use std::sync::Arc;

use serde::Serialize;
use tailwise_core::EngineKind::{
    self, LlamaCpp, LmDeploy, LmStudio, Ollama, Sglang, TensorRtLlm, Tgi, Vllm,
};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct Finding {
    /// For programs; `docs/reference/reports.md` lists them.
    pub kind: &'static str,
    /// What was found and, for a fault, what to change.
    pub text: String,
    pub evidence: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    OneSlot,
    SpilledToRam,
    NoGpu,
    PrefixCacheOff,
    Preemptions,
    SlowerThan(Arc<str>),
    TemplateUnlike(Arc<str>),
    SamplingUnlike(Arc<str>),
}

impl Fault {
    /// Every value of [`Self::kind`].
    pub fn kinds() -> impl Iterator<Item = &'static str> {
        let own = [
            Self::OneSlot,
            Self::SpilledToRam,
            Self::NoGpu,
            Self::PrefixCacheOff,
            Self::Preemptions,
        ];
        let relative = [Self::SlowerThan, Self::TemplateUnlike, Self::SamplingUnlike];
        own.into_iter().chain(relative.map(|fault| fault(Arc::default()))).map(|it| it.kind())
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::OneSlot => "one_at_a_time",
            Self::SpilledToRam => "spilled_to_ram",
            Self::NoGpu => "no_gpu",
            Self::PrefixCacheOff => "prefix_cache_off",
            Self::Preemptions => "preemptions",
            Self::SlowerThan(_) => "slower_than_twin",
            Self::TemplateUnlike(_) => "unlike_template",
            Self::SamplingUnlike(_) => "unlike_sampling",
        }
    }

    pub fn finding(&self, backend: &str, engine: EngineKind, evidence: String) -> Finding {
        let text = format!("{} {}.", self.statement(backend), self.fix(engine));
        Finding { kind: self.kind(), text, evidence }
    }

    fn statement(&self, backend: &str) -> String {
        match self {
            Self::OneSlot => format!("{backend} serves one request at a time. It has one slot:"),
            Self::SpilledToRam => {
                format!("{backend} has spilled to RAM, which is several times slower:")
            }
            Self::NoGpu => format!("{backend} holds its model wholly in RAM, not on a GPU:"),
            Self::PrefixCacheOff => {
                format!("{backend} computes every turn anew. Its prefix cache is off:")
            }
            Self::Preemptions => {
                format!("{backend} runs out of KV memory. It preempts requests, and redoes them:")
            }
            Self::SlowerThan(twin) => {
                format!("{backend} is much slower than {twin}, which has the same weights:")
            }
            Self::TemplateUnlike(peer) => {
                format!("{backend} has another chat template than {peer}, so their answers differ:")
            }
            Self::SamplingUnlike(peer) => format!(
                "{backend} has other sampling defaults than {peer}, so their answers differ:"
            ),
        }
    }

    fn fix(&self, engine: EngineKind) -> String {
        match self {
            Self::OneSlot => {
                let setting = match engine {
                    Ollama => "OLLAMA_NUM_PARALLEL",
                    LlamaCpp => "-np and -c",
                    Vllm => "--max-num-seqs",
                    Sglang => "--max-running-requests",
                    LmDeploy => "--max-batch-size",
                    Tgi => "--max-concurrent-requests",
                    TensorRtLlm => "--max_batch_size",
                    LmStudio => "Max Concurrent Predictions",
                    _ => "the engine's parallelism",
                };
                format!("raise {setting}, and set the backend's slots to match")
            }
            Self::SpilledToRam => {
                "lower OLLAMA_CONTEXT_LENGTH or OLLAMA_NUM_PARALLEL, or use smaller weights".into()
            }
            Self::NoGpu => "look in the engine's log for why it found no GPU, or label the \
                            backend gpu = \"none\""
                .into(),
            Self::PrefixCacheOff => match engine {
                Vllm | LmDeploy => "start it with --enable-prefix-caching",
                LlamaCpp => {
                    "start it without --no-cache-prompt, and with --swa-full if the model has a \
                     sliding window"
                }
                Sglang => "start it without --disable-radix-cache",
                TensorRtLlm => "set kv_cache_config.enable_block_reuse",
                _ => "turn it on",
            }
            .into(),
            Self::Preemptions => match engine {
                Vllm => {
                    "raise --gpu-memory-utilization, set --kv-cache-dtype fp8, or lower \
                     --max-num-seqs"
                }
                Sglang => {
                    "raise --mem-fraction-static or --schedule-conservativeness, or lower \
                     --max-running-requests"
                }
                _ => "give it more KV memory, or lower the backend's slots",
            }
            .into(),
            Self::SlowerThan(_) => {
                let settings = match engine {
                    Ollama => "ollama ps, OLLAMA_FLASH_ATTENTION and num_thread",
                    LlamaCpp => "-ngl, -fa and -t",
                    Vllm => "--enforce-eager, --cpu-offload-gb and --tensor-parallel-size",
                    Sglang => "--disable-cuda-graph, --cpu-offload-gb and --tp",
                    _ => "its settings",
                };
                format!(
                    "check {settings}, and what else uses its GPU. If their hardware differs, \
                     give them different gpu labels"
                )
            }
            Self::TemplateUnlike(_) => match engine {
                Ollama => "give their Modelfiles the same TEMPLATE and SYSTEM",
                _ => "start them with the same --chat-template-file, or the same GGUF file",
            }
            .into(),
            Self::SamplingUnlike(_) => match engine {
                Ollama => {
                    "set temperature and top_p in the model's defaults, as /v1 ignores the \
                     Modelfile's, and match the other PARAMETER lines"
                }
                _ => "start them with the same sampling flags, or set the model's defaults",
            }
            .into(),
        }
    }
}
