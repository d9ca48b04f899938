use std::time::Duration;

use tailwise_core::{Endpoint, EngineKind, EngineState};

use crate::{Blame, Sampling, Weights, sleep};

/// What a backend says of itself. What it does not say is `None`.
#[derive(Clone, Debug, PartialEq)]
pub struct Facts {
    pub engine: EngineKind,
    pub version: Option<String>,
    pub models: Vec<ModelFacts>,
    /// The most requests that it runs at once.
    pub slots: Option<u32>,
    pub kv_tokens: Option<u32>,
    /// The data-parallel ranks that a request can be sent to, at least 1. They share `slots` and
    /// `kv_tokens`.
    pub ranks: u32,
    /// Overfilling `kv_tokens` fails every running request.
    pub kv_overflow_is_fatal: bool,
    pub cache: Cache,
    /// The type of the KV cache's elements, such as `fp8`. `auto` is that of the weights.
    pub kv_cache_type: Option<String>,
    /// It serves its one model whatever a request calls it.
    pub answers_any_name: bool,
    /// Its models are listed as a provider's would be.
    pub looks_hosted: bool,
    /// How many models it keeps loaded at most.
    pub max_models: Option<u32>,
    pub sleep_support: Option<sleep::Support>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelFacts {
    pub id: String,
    /// What a request must call it, if that is not its id.
    pub selector: Option<String>,
    /// Where the weights came from: a folder or a Hub id.
    pub origin: Option<String>,
    /// The path of its weights, if they are one file.
    pub file: Option<String>,
    pub context: Option<u32>,
    pub quantization: Option<String>,
    /// What tells these weights from another version of the model.
    pub revision: Option<String>,
    /// A request would first have to load it, or wake it.
    pub unloaded: bool,
    /// The server forwards its requests to a provider.
    pub is_remote: bool,
    /// The share of the model that is in GPU memory.
    pub on_gpu: Option<f64>,
    /// The bytes that it takes while loaded, with the KV cache of all its slots.
    pub memory: Option<u64>,
    pub weights: Weights,
    /// A hash of its chat template. Hashes of two kinds of engine cannot be compared.
    pub template: Option<u64>,
    pub sampling: Option<Sampling>,
    /// Ollama loads the models that agree in this only once, under the first one's name.
    pub runner: Option<u64>,
}

/// What an engine's prefix cache keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    Off,
    /// Whatever was used last and fits in the KV memory.
    Recent,
    /// Only the last prompt of each slot.
    PerSlot,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub running: u32,
    pub waiting: u32,
    /// From 0 to 1.
    pub kv_usage: Option<f64>,
    /// Since the engine started.
    pub preemptions: Option<u32>,
    /// The requests that it has finished since it started.
    pub finished: Option<u32>,
}

/// How an engine departs from what the OpenAI API leads one to expect.
#[derive(Debug)]
pub struct Quirks {
    pub(crate) health_path: Option<&'static str>,
    /// How often its health is checked while it is up.
    pub probe_period: Duration,
    pub output_limit: OutputLimit,
    /// It sends nothing while the model writes a tool call, which can take minutes.
    pub buffers_tool_calls: bool,
    /// It may load a model, or let one reason, for minutes in which it shows nothing of that.
    pub works_unseen: bool,
    /// The endpoints on which it goes on from the text that a request ends in, and streams only
    /// what it adds.
    pub takes_prefill: &'static [Endpoint],
    /// A chat's reply that does not stream begins with that text.
    pub repeats_prefill: bool,
    /// It cuts a prompt that is too long, and says nothing.
    pub truncates: bool,
    /// The context to assume until it tells.
    pub default_context: Option<u32>,
    /// How many requests it runs at once by default, if it never tells.
    pub default_slots: Option<u32>,
    /// It refuses token ids and batches as a completion's prompt.
    pub text_prompts_only: bool,
    /// An empty prompt stops its engine until it is restarted.
    pub dies_of_empty_prompt: bool,
    pub ignores_max_completion_tokens: bool,
    /// It refuses a request that has the output limit under both names.
    pub takes_one_limit: bool,
    /// What it is known not to serve, and does not say so with a 404.
    pub lacks: &'static [Endpoint],
    /// It has neither Messages nor Responses.
    pub is_chat_only: bool,
    /// It takes a `previous_response_id`, and answers as if there were none.
    pub forgets_responses: bool,
    /// Each request has its own KV memory, or a hard limit, in place of one pool to wait for.
    pub has_slots: bool,
    /// How often to read its load: no more often than the engine refreshes it.
    pub load_period: Duration,
    /// Decides the blame from an error's status and message, where the general rules would be
    /// wrong.
    pub(crate) blame: fn(u16, &str) -> Option<Blame>,
    /// The endpoints on which `cache_salt` keeps a prompt's cached blocks from other requests.
    pub takes_cache_salt: &'static [Endpoint],
    /// It closes the connection after a stream, whatever its headers said.
    pub closes_after_stream: bool,
    /// A model that it does not list cannot be asked for.
    pub lists_every_model: bool,
    /// It unloads a model to make room for another, and does not say how many fit.
    pub swaps_models: bool,
}

/// The highest output limit that an engine takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputLimit {
    Any,
    Context,
    /// What the prompt leaves of the context.
    Room,
}

impl Facts {
    pub fn unknown(engine: EngineKind) -> Self {
        Self {
            engine,
            version: None,
            models: Vec::new(),
            slots: None,
            kv_tokens: None,
            ranks: 1,
            kv_overflow_is_fatal: false,
            cache: Cache::Recent,
            kv_cache_type: None,
            answers_any_name: false,
            looks_hosted: false,
            max_models: None,
            sleep_support: None,
        }
    }

    /// Fills in facts from an earlier probe of the same process that this one lacks: the context of
    /// a model that has been unloaded, or figures from a page that timed out.
    pub(crate) fn fill_from(&mut self, older: &Self) {
        if self.engine != older.engine {
            return;
        }
        if self.kv_tokens.is_none() {
            (self.kv_tokens, self.cache) = (older.kv_tokens, older.cache);
            self.kv_cache_type.clone_from(&older.kv_cache_type);
        }
        self.slots = self.slots.or(older.slots);
        self.version = self.version.take().or_else(|| older.version.clone());
        for model in self.models.iter_mut().filter(|model| model.context.is_none()) {
            model.context =
                older.models.iter().find(|old| old.id == model.id).and_then(|old| old.context);
        }
    }

    /// It takes requests, and answers none until it is woken.
    pub fn is_asleep(&self) -> bool {
        self.engine == EngineKind::Vllm && self.models.iter().any(|model| model.unloaded)
    }

    /// Whether its prefix cache is on, if it says.
    pub fn prefix_cache(&self) -> Option<bool> {
        // These tell of their cache on the same page as of their KV memory.
        let tells = matches!(self.engine, EngineKind::Vllm | EngineKind::Sglang);
        let is_on = self.cache != Cache::Off;
        (!is_on || (tells && self.kv_tokens.is_some())).then_some(is_on)
    }

    /// What it states of itself and of one model, as records and diagnoses hold it.
    pub fn state_of(&self, model: &str) -> EngineState {
        let model = self.model(model);
        EngineState {
            slots: self.slots,
            kv_tokens: self.kv_tokens,
            context: model.and_then(|model| model.context),
            on_gpu: model.and_then(|model| model.on_gpu),
            prefix_cache: self.prefix_cache(),
            weights: model.and_then(ModelFacts::weights_id),
            ..EngineState::default()
        }
    }

    pub fn model(&self, name: &str) -> Option<&ModelFacts> {
        let same = |model: &&ModelFacts| match self.engine {
            EngineKind::Ollama => {
                ModelFacts::plain(&model.id).eq_ignore_ascii_case(ModelFacts::plain(name))
            }
            _ => model.id == name || model.selector.as_deref() == Some(name),
        };
        self.models.iter().find(same).or(match &self.models[..] {
            // A different GGUF file name means different weights.
            [only] if name.ends_with(".gguf") => Some(only)
                .filter(|_| self.answers_any_name && file_name(&only.id) == file_name(name)),
            [only] if self.answers_any_name => Some(only),
            _ => None,
        })
    }
}

impl ModelFacts {
    /// A name without Ollama's default tag.
    pub fn plain(name: &str) -> &str {
        name.strip_suffix(":latest").unwrap_or(name)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}
