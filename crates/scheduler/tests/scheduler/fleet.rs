use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tailwise_core::{Endpoint, Moment, OnOverload, Policy, Priority, Slo};
use tailwise_prompt::Prompt;
use tailwise_protocol::RequestView;
use tailwise_scheduler::*;

pub const SETTINGS: Settings = Settings {
    queue_timeout: Duration::from_secs(60),
    max_hold: Duration::from_secs(210),
    max_queue: 100,
    max_attempts: 3,
    max_prefix_blocks: 65_536,
    tuning: Tuning::DEFAULT,
};

pub struct Fleet {
    pub scheduler: Scheduler,
    pub pool: PoolId,
    pub now: Moment,
    pub on_overload: OnOverload,
    slo: Slo,
    decisions: HashMap<Ticket, Decision>,
    prompts: u64,
}

pub fn model() -> ServedModel {
    ServedModel {
        model: "m".into(),
        context: Context::Unknown,
        cache: CacheSize::PRESUMED,
        kv_tokens: None,
        truncates: false,
        buffers_tool_calls: false,
        text_prompts_only: false,
        lacks: &[],
        unloaded: false,
        is_swappable: true,
    }
}

pub fn slots(count: u32) -> Capacity {
    Capacity { slots: Slots::Known(count), ..Capacity::default() }
}

pub fn rules(policy: Policy) -> Rules {
    Rules { policy, slo: Slo::default() }
}

impl Fleet {
    pub fn of(rules: Rules, backends: Vec<(Capacity, ServedModel)>) -> Self {
        let mut scheduler = Scheduler::new(SETTINGS, backends.len());
        let (pool, now) = (scheduler.add_pool(rules), Moment::ORIGIN);
        for (index, (capacity, model)) in backends.into_iter().enumerate() {
            scheduler.describe(now, BackendId(index), capacity, vec![(pool, model)]);
            scheduler.probe_passed(now, BackendId(index));
        }
        Self {
            scheduler,
            pool,
            now,
            on_overload: OnOverload::Defer,
            slo: rules.slo,
            decisions: HashMap::new(),
            prompts: 0,
        }
    }

    pub fn alike(policy: Policy, count: usize, capacity: Capacity) -> Self {
        Self::of(rules(policy), vec![(capacity, model()); count])
    }

    /// A prompt of exactly `tokens`, that shares nothing with any other.
    pub fn request(&mut self, tokens: u32) -> Request {
        self.prompts += 1;
        let hashes = (0..tokens.div_ceil(64)).map(|block| self.prompts << 32 | u64::from(block));
        self.request_of(Prompt::from_hashes(tokens, 64, hashes))
    }

    pub fn chat(&self, messages: &[(&str, &str)]) -> Request {
        let messages: Vec<Value> =
            messages.iter().map(|(role, text)| json!({"role": role, "content": text})).collect();
        let body = json!({"model": "m", "messages": messages}).to_string();
        self.request_of(Prompt::measure(
            &RequestView::scan(Endpoint::Chat, body.as_bytes()).unwrap(),
            None,
        ))
    }

    fn request_of(&self, prompt: Prompt) -> Request {
        Request {
            pool: self.pool,
            tenant: TenantId::NONE,
            slo: self.slo,
            on_overload: self.on_overload,
            priority: Priority::Interactive,
            queue_timeout: None,
            arrived: self.now,
            endpoint: Endpoint::Chat,
            prompt: Arc::new(prompt),
            max_output: None,
            allows_truncation: false,
            choices: 1,
            streams: true,
            session: None,
            scope: Default::default(),
            progress: Progress::default(),
        }
    }

    pub fn submit(&mut self, request: Request) -> Ticket {
        self.scheduler.submit(self.now, request)
    }

    pub fn send(&mut self, tokens: u32) -> Ticket {
        let request = self.request(tokens);
        self.submit(request)
    }

    /// `None` while it waits.
    pub fn decision(&mut self, ticket: Ticket) -> Option<Decision> {
        self.decisions.extend(std::iter::from_fn(|| self.scheduler.next_decision()));
        self.decisions.get(&ticket).cloned()
    }

    pub fn backend(&mut self, ticket: Ticket) -> Option<usize> {
        self.decision(ticket).map(|decision| decision.unwrap().backend.0)
    }

    pub fn refusal(&mut self, ticket: Ticket) -> Refusal {
        self.decision(ticket).unwrap().unwrap_err()
    }

    pub fn finish(&mut self, ticket: Ticket) {
        self.scheduler.finish(self.now, ticket, Ending::Served(Served::default()));
    }

    pub fn fail(&mut self, ticket: Ticket, failure: Failure) {
        self.scheduler.retry(self.now, ticket, failure);
    }

    /// Takes back its placement.
    pub fn deny(&mut self, ticket: Ticket, denial: Denial) {
        assert!(self.backend(ticket).is_some());
        self.decisions.remove(&ticket);
        self.scheduler.deny(self.now, ticket, denial);
    }

    /// Runs a request through with its first token after 10 ms, and says where it went.
    pub fn serve(&mut self, request: Request) -> usize {
        let ticket = self.submit(request);
        let backend = self.backend(ticket).unwrap();
        self.pass(0.01);
        self.scheduler.first_token(self.now, ticket);
        self.finish(ticket);
        backend
    }

    pub fn pass(&mut self, seconds: f64) {
        let until = self.now + Duration::from_secs_f64(seconds);
        while self.scheduler.next_tick() <= until {
            self.now = self.now.max(self.scheduler.next_tick());
            self.scheduler.tick(self.now);
        }
        self.now = until;
    }

    pub fn status(&self, backend: usize) -> BackendStatus {
        self.scheduler.status(self.now, BackendId(backend))
    }
}
