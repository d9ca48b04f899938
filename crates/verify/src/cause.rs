//! What can make servers differ, and what to change on each engine.

use serde::Serialize;
use tailwise_core::EngineKind::{self, LlamaCpp, LmDeploy, Ollama, Sglang, Vllm};

/// In the order in which they are worth fixing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Weights,
    Template,
    KvCache,
    Position,
    Context,
    Sampling,
    Stop,
    ReasoningParser,
    ToolParser,
    StructuredOutput,
    /// The replies differ, and nothing shows why.
    Unknown,
    ExpectedAnswers,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "other weights or quantization",
            Self::Template => "chat template",
            Self::KvCache => "KV cache type",
            Self::Position => "position (RoPE) settings",
            Self::Context => "context length",
            Self::Sampling => "default sampling",
            Self::Stop => "stop behaviour",
            Self::ReasoningParser => "reasoning parser",
            Self::ToolParser => "tool parser",
            Self::StructuredOutput => "structured output",
            Self::Unknown => "other replies",
            Self::ExpectedAnswers => "expected answers",
        }
    }

    pub fn fix(self, engine: EngineKind) -> &'static str {
        match (self, engine) {
            (Self::Weights, LlamaCpp) => "load the same file with -m, and the same --lora if any",
            (Self::Weights, Ollama) => {
                "pull the tag of the same quantization (a plain tag is mostly 4-bit), or create \
                 the model FROM the same file"
            }
            (Self::Weights, Vllm | Sglang) => {
                "serve the same model, with the same --revision, --quantization and --dtype"
            }
            (Self::Weights, _) => "serve the same model, revision and quantization",

            (Self::Template, LlamaCpp) => {
                "drop --chat-template and --no-jinja, or give the model's own with \
                 --chat-template-file; for a BOS token, see tokenizer.ggml.add_bos_token in the GGUF"
            }
            (Self::Template, Ollama) => {
                "match TEMPLATE and SYSTEM in the Modelfile to the model's own template"
            }
            (Self::Template, Vllm | Sglang | LmDeploy) => {
                "drop --chat-template, or give it the model's own"
            }
            (Self::Template, _) => "use the model's own chat template and tokenizer",

            (Self::KvCache, LlamaCpp) => "match -ctk and -ctv; f16 is the default",
            (Self::KvCache, Ollama) => "match OLLAMA_KV_CACHE_TYPE; f16 is the default",
            (Self::KvCache, Vllm | Sglang) => "match --kv-cache-dtype; auto is the default",
            (Self::KvCache, LmDeploy) => "match --quant-policy; 0 is the default",
            (Self::KvCache, _) => "turn off the quantization of the KV cache",

            (Self::Position, LlamaCpp) => "drop or match the --rope-* and --yarn-* flags",
            (Self::Position, Ollama) => "create the model from a GGUF with the same rope.* keys",
            (Self::Position, Vllm) => "match the rope_* keys of config.json and --hf-overrides",
            (Self::Position, Sglang) => {
                "match the rope_* keys of config.json and --json-model-override-args"
            }
            (Self::Position, _) => "match the RoPE base and scaling of the model's config",

            (Self::Context, LlamaCpp) => "raise -c, which -np divides among the slots",
            (Self::Context, Ollama) => "raise OLLAMA_CONTEXT_LENGTH, or num_ctx in the Modelfile",
            (Self::Context, Vllm) => "raise --max-model-len",
            (Self::Context, Sglang) => "raise --context-length",
            (Self::Context, LmDeploy) => "raise --session-len",
            (Self::Context, _) => "raise the context length",

            (Self::Sampling, LlamaCpp) => {
                "match --temp, --top-k, --top-p, --min-p and --repeat-penalty, or set the model's \
                 defaults in the gateway's config"
            }
            (Self::Sampling, Ollama) => {
                "match top_k, min_p and repeat_penalty (1.1 unless set) with PARAMETER in the \
                 Modelfile; set temperature and top_p as the model's defaults in the gateway's config"
            }
            (Self::Sampling, Vllm) => {
                "match generation_config.json with --override-generation-config, or set the \
                 model's defaults in the gateway's config"
            }
            (Self::Sampling, _) => "set sampling as the model's defaults in the gateway's config",

            (Self::Stop, LlamaCpp) => {
                "drop -r, -n and --ignore-eos, and check tokenizer.ggml.eos_token_id in the GGUF"
            }
            (Self::Stop, Ollama) => "match PARAMETER stop and num_predict in the Modelfile",
            (Self::Stop, Vllm | Sglang) => {
                "match eos_token_id and max_new_tokens in generation_config.json"
            }
            (Self::Stop, _) => "match the stop strings, the end token and the output limit",

            (Self::ReasoningParser, LlamaCpp) => "drop --reasoning-format none",
            (Self::ReasoningParser, Vllm | Sglang | LmDeploy) => {
                "set the model's --reasoning-parser"
            }
            (Self::ReasoningParser, _) => "use a template or parser that separates the reasoning",

            (Self::ToolParser, LlamaCpp) => "use --jinja, with a template that has tools",
            (Self::ToolParser, Ollama) => "use a TEMPLATE that has .Tools and .ToolCalls",
            (Self::ToolParser, Vllm) => {
                "set --enable-auto-tool-choice, and the model's --tool-call-parser"
            }
            (Self::ToolParser, Sglang | LmDeploy) => "set the model's --tool-call-parser",
            (Self::ToolParser, _) => "turn on tool calls, with the model's parser",

            (Self::StructuredOutput, LlamaCpp) => "drop --grammar and --json-schema, or upgrade",
            (Self::StructuredOutput, Vllm) => "check --structured-outputs-config, or upgrade",
            (Self::StructuredOutput, Sglang) => "set --grammar-backend xgrammar",
            (Self::StructuredOutput, _) => {
                "use a version that enforces response_format, and let no proxy drop it"
            }

            (Self::Unknown, _) => {
                "check the quantization, KV cache type, RoPE settings and repeat penalty; with \
                 log-probabilities from both servers, verify tells these apart"
            }
            (Self::ExpectedAnswers, _) => "fix any other difference first, and verify again",
        }
    }
}
