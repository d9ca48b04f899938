//! Closed sets of names. Their spellings are stored in journals and typed in config files, so
//! they never change.

macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($text => Ok(Self::$variant),)+
                    _ => Err(format!("{text:?} is not one of: {}", [$($text,)+].join(", "))),
                }
            }
        }
    };
}

named_enum! {
    /// A routed API call.
    Endpoint {
        Chat = "chat",
        Completions = "completions",
        Embeddings = "embeddings",
        Responses = "responses",
        Messages = "messages",
        Rerank = "rerank",
        CountTokens = "count_tokens",
        Score = "score",
        Moderations = "moderations",
        Speech = "speech",
        Transcriptions = "transcriptions",
        Translations = "translations",
        ImageGenerations = "image_generations",
        ImageEdits = "image_edits",
    }
}

impl Endpoint {
    pub fn at(path: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|endpoint| endpoint.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Rerank => "/v1/rerank",
            Self::CountTokens => "/v1/messages/count_tokens",
            Self::Score => "/v1/score",
            Self::Moderations => "/v1/moderations",
            Self::Speech => "/v1/audio/speech",
            Self::Transcriptions => "/v1/audio/transcriptions",
            Self::Translations => "/v1/audio/translations",
            Self::ImageGenerations => "/v1/images/generations",
            Self::ImageEdits => "/v1/images/edits",
        }
    }

    /// Its reply is tokens, which may stream.
    pub fn generates(self) -> bool {
        self.converses() || self == Self::Completions
    }

    /// Its prompt is messages, under a chat template.
    pub fn converses(self) -> bool {
        matches!(self, Self::Chat | Self::Responses | Self::Messages)
    }

    /// Only its model is parsed. Its cost is unknown, so it is routed by load alone, and no speed
    /// is learnt from it.
    pub fn is_opaque(self) -> bool {
        !self.generates() && !matches!(self, Self::Embeddings | Self::Rerank)
    }
}

named_enum! {
    /// The server software behind a backend.
    EngineKind {
        Vllm = "vllm",
        LlamaCpp = "llamacpp",
        Ollama = "ollama",
        LmDeploy = "lmdeploy",
        Sglang = "sglang",
        Tgi = "tgi",
        TensorRtLlm = "tensorrt-llm",
        LlamaSwap = "llama-swap",
        LocalAi = "localai",
        LmStudio = "lmstudio",
        /// A provider's paid API.
        Hosted = "hosted",
        Generic = "generic",
    }
}

named_enum! {
    /// How a model's requests are shared among its backends.
    Policy {
        Slo = "slo",
        Prefix = "prefix",
        LeastRequests = "least-requests",
        RoundRobin = "round-robin",
    }
}

named_enum! {
    /// What becomes of a request that the fleet cannot serve inside the SLO.
    OnOverload {
        Defer = "defer",
        Reject = "reject",
    }
}

named_enum! {
    /// Whose requests go first when the fleet is full.
    Priority {
        Interactive = "interactive",
        Batch = "batch",
    }
}

named_enum! {
    /// How a request ended.
    Outcome {
        /// The client got a whole reply.
        Ok = "ok",
        /// The request was at fault: a 4xx from the gateway or from an engine.
        ClientError = "client_error",
        /// The fleet was at fault: a failed, silent or missing backend, or a broken stream.
        Error = "error",
        /// Turned away, because the fleet was full (503) or its tenant at a limit (429).
        Rejected = "rejected",
        /// The client left before the end.
        Cancelled = "cancelled",
    }
}

named_enum! {
    /// What a request counts as in SLO attainment, which is met / (met + missed).
    Verdict {
        Met = "met",
        Missed = "missed",
        /// No target applies to a request of its kind, or its client left a reply that does not
        /// stream, and that may have been late.
        Unjudged = "unjudged",
        /// Says nothing about the fleet: a client's fault, a tenant's limit, or a cancel before the deadline.
        Excluded = "excluded",
    }
}

named_enum! {
    /// Why generation stopped. An engine's own words become `Other`, so none is ever stored.
    FinishReason {
        Stop = "stop",
        Length = "length",
        ToolCalls = "tool_calls",
        ContentFilter = "content_filter",
        Other = "other",
    }
}

named_enum! {
    /// The figure that decides an experiment.
    Metric {
        SloAttainment = "slo_attainment",
        Ttft = "ttft",
        Tpot = "tpot",
        E2e = "e2e",
        TtftP90 = "ttft_p90",
        TtftP95 = "ttft_p95",
        TtftP99 = "ttft_p99",
        TpotP90 = "tpot_p90",
        TpotP95 = "tpot_p95",
        TpotP99 = "tpot_p99",
        E2eP90 = "e2e_p90",
        E2eP95 = "e2e_p95",
        E2eP99 = "e2e_p99",
        /// Output tokens of requests that met the SLO, for each second that a backend was busy.
        Throughput = "throughput",
        /// What the backends' time cost, for each request that they served.
        Cost = "cost",
        /// The mean score that clients sent.
        Feedback = "feedback",
    }
}

impl Metric {
    /// For a percentile, the latency that it is of and its rank in percent.
    pub fn percentile(self) -> Option<(Self, u8)> {
        let (latency, percent) = self.as_str().split_once("_p")?;
        Some((latency.parse().ok()?, percent.parse().ok()?))
    }

    /// The latency that it is a mean or a percentile of.
    pub fn latency(self) -> Option<Self> {
        let latency = self.percentile().map_or(self, |(latency, _)| latency);
        matches!(latency, Self::Ttft | Self::Tpot | Self::E2e).then_some(latency)
    }

    /// It runs from 0 to 1, so arms are compared by their difference and not by their ratio.
    pub fn is_share(self) -> bool {
        matches!(self, Self::SloAttainment | Self::Feedback)
    }
}

named_enum! {
    /// A sign of a wrong answer that can be seen without its text.
    Sign {
        Empty = "empty",
        Malformed = "malformed",
        Looped = "looped",
        /// It ran into its output limit.
        CutOff = "cut_off",
        /// The tokens that the engine counted for a byte of prompt, which show its chat template.
        PromptCount = "prompt_count",
    }
}

named_enum! {
    /// What a request was to the arm that it was assigned to.
    Role {
        /// The arm served or refused it.
        Member = "member",
        /// The arm could not take it, so it went to other backends.
        Diverted = "diverted",
        /// A copy, whose reply nobody got.
        Shadow = "shadow",
    }
}
