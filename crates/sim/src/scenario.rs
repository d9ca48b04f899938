use std::time::Duration;

use tailwise_core::{EngineKind, OnOverload, Policy, Slo};
use tailwise_emulator::{InvalidProfile, Profile};
use tailwise_scheduler::{
    CacheSize, Capacity, Context, Rules, ServedModel, Settings, Slots, TenantRules, Tuning,
};
use tailwise_workload::{Conversations, Trace};

use crate::Results;
use crate::world::World;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub fleet: Vec<Profile>,
    /// How long a request takes to reach each engine. Those not listed are on the local network.
    pub delays: Vec<Duration>,
    /// Tokens by which a reply may run past an engine's context without being refused.
    pub reply_room: u32,
    pub rules: Rules,
    pub on_overload: OnOverload,
    /// If requests may spill: the other model's time to the first token.
    pub spill_ttft: Option<Duration>,
    pub settings: Settings,
    pub replicas: Replicas,
    /// If there are any, they decide when the calls arrive.
    pub clients: Option<Clients>,
    /// The first requests, which are served and not scored.
    pub warm_up: usize,
    /// The share of requests that stream, and the share whose client leaves at a random moment.
    pub streaming: f64,
    pub cancelling: f64,
    /// The engines report their cache hits. vLLM does only with a flag, and Ollama never.
    pub reports_cached_tokens: bool,
    /// Each happens when the request with that index arrives.
    pub incidents: Vec<(usize, Incident)>,
    pub seed: u64,
    /// A benchmark's real clock, by which the scheduler is timed. By default it stands still.
    pub stopwatch: fn() -> Duration,
}

/// The gateways, which take the requests in turn.
#[derive(Clone, Copy, Debug)]
pub struct Replicas {
    pub count: usize,
    /// From an event on one of them until the others hear of it.
    pub news_delay: Duration,
}

impl Replicas {
    /// With their Redis on the local network.
    pub fn of(count: usize) -> Self {
        Self { count, news_delay: Duration::from_millis(1) }
    }
}

/// Each sends a call, waits for its reply, thinks, and sends the next.
#[derive(Clone, Copy, Debug)]
pub struct Clients {
    pub count: u32,
    /// The mean of an exponential distribution.
    pub think_time: Duration,
}

/// Each works through one conversation after another, and sends a turn when its tool has run.
#[derive(Clone, Debug)]
pub struct Agents {
    pub count: usize,
    pub conversations: Conversations,
    /// The median time between a reply and the next turn, and the deviation of its logarithm.
    pub pause: Duration,
    pub pause_spread: f64,
    /// No turn is sent after this.
    pub duration: Duration,
    pub names_sessions: bool,
}

impl Agents {
    /// They pause for 2 s, name their sessions, and work for ten minutes.
    pub fn new(count: usize, conversations: Conversations) -> Self {
        let (pause, duration) = (Duration::from_secs(2), Duration::from_secs(600));
        Self { count, conversations, pause, pause_spread: 0.0, duration, names_sessions: true }
    }
}

#[derive(Clone, Debug)]
pub struct Tenant {
    pub trace: Trace,
    /// They send their turns beside the trace's calls.
    pub agents: Option<Agents>,
    pub rules: TenantRules,
    /// These replace the scenario's.
    pub slo: Option<Slo>,
    pub on_overload: Option<OnOverload>,
    pub queue_timeout: Option<Duration>,
    pub streaming: Option<f64>,
}

impl Tenant {
    pub fn new(trace: Trace) -> Self {
        Self {
            trace,
            agents: None,
            rules: TenantRules::default(),
            slo: None,
            on_overload: None,
            queue_timeout: None,
            streaming: None,
        }
    }

    pub fn of_agents(agents: Agents) -> Self {
        let trace = Trace { block_tokens: agents.conversations.block_tokens, calls: Vec::new() };
        Self { agents: Some(agents), ..Self::new(trace) }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Incident {
    Slowdown {
        backend: usize,
        factor: f64,
    },
    /// Its requests break and its cache is lost.
    Crash {
        backend: usize,
    },
    Restart {
        backend: usize,
    },
    /// It finishes what it has and gets no more, or is resumed.
    Draining {
        backend: usize,
        draining: bool,
    },
    /// From now on a copy of this share of the requests goes straight to the engine.
    OutsideTraffic {
        backend: usize,
        share: f64,
    },
}

impl Scenario {
    /// The gateway's default limits, and an SLO of 3 s TTFT and 100 ms TPOT.
    pub fn new(fleet: Vec<Profile>) -> Self {
        let slo = Slo { ttft: Some(Duration::from_secs(3)), ..Slo::default() };
        Self {
            fleet,
            delays: Vec::new(),
            reply_room: 0,
            rules: Rules { policy: Policy::Slo, slo },
            on_overload: OnOverload::Defer,
            spill_ttft: None,
            settings: Settings {
                queue_timeout: Duration::from_secs(60),
                max_hold: Duration::from_secs(210),
                max_queue: 16_384,
                max_attempts: 3,
                max_prefix_blocks: 65_536,
                tuning: Tuning::DEFAULT,
            },
            replicas: Replicas::of(1),
            clients: None,
            warm_up: 200,
            streaming: 1.0,
            cancelling: 0.0,
            reports_cached_tokens: true,
            incidents: Vec::new(),
            seed: 0,
            stopwatch: Duration::default,
        }
    }

    pub fn run(&self, trace: &Trace) -> Result<Results, InvalidProfile> {
        self.run_tenants(&[Tenant::new(trace.clone())])
    }

    /// The tenants' traffic, all at once.
    pub fn run_tenants(&self, tenants: &[Tenant]) -> Result<Results, InvalidProfile> {
        Ok(World::new(self, tenants)?.run())
    }
}

/// What probes would find out about an engine, and no more.
pub fn discovered(profile: &Profile) -> (Capacity, ServedModel) {
    let (slots, cache, kv_tokens) = match profile.engine {
        EngineKind::Vllm => {
            (Slots::Unknown, CacheSize::Tokens(profile.kv_tokens), Some(profile.kv_tokens))
        }
        EngineKind::LlamaCpp => (
            Slots::Known(profile.slots),
            CacheSize::Tokens(profile.slots.saturating_mul(profile.context)),
            None,
        ),
        EngineKind::Ollama => (Slots::Presumed(1), CacheSize::PerSlot, None),
        _ => (Slots::Unknown, CacheSize::PRESUMED, None),
    };
    let offer = ServedModel {
        model: profile.name.into(),
        context: Context::Known(profile.context),
        cache,
        kv_tokens,
        truncates: false,
        buffers_tool_calls: false,
        text_prompts_only: false,
        lacks: &[],
        unloaded: false,
        is_swappable: true,
    };
    (Capacity { slots, ..Capacity::default() }, offer)
}
