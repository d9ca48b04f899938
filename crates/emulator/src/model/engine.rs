//! Continuous batching, first come first served, with chunked prefill and preemption.

use std::collections::VecDeque;

use tailwise_core::Moment;

use super::cost::Batch;
use super::kv::{Lease, Pool};
use super::{Event, EventKind, Load, Refusal, Request, Totals};
use crate::{InvalidProfile, Profile};

pub struct Engine {
    profile: Profile,
    rng: fastrand::Rng,
    pool: Pool,
    waiting: VecDeque<Sequence>,
    /// Oldest first. Only the last can be in mid-prefill.
    running: Vec<Sequence>,
    /// When the latest step ends, or ended.
    step_end: Moment,
    in_step: bool,
    /// Memory is full, so nothing more is admitted until some request ends.
    short_of_memory: bool,
    slowdown: f64,
    totals: Totals,
}

struct Sequence {
    id: u64,
    arrived: Moment,
    started: bool,
    /// The prompt and the output so far.
    known: u32,
    /// How many of them have KV, once the current step is over.
    computed: u32,
    final_length: u32,
    lease: Lease,
}

impl Engine {
    pub fn new(profile: Profile, seed: u64) -> Result<Self, InvalidProfile> {
        profile.validate()?;
        Ok(Self {
            profile,
            rng: fastrand::Rng::with_seed(seed),
            pool: Pool::new(profile.kv_tokens),
            waiting: VecDeque::new(),
            running: Vec::new(),
            step_end: Moment::ORIGIN,
            in_step: false,
            short_of_memory: false,
            slowdown: 1.0,
            totals: Totals::default(),
        })
    }

    /// Queues a request. It joins no step that begins before `now`, however late `advance` is.
    pub fn submit(&mut self, now: Moment, request: Request) -> Result<(), Refusal> {
        let final_length = request.prompt_tokens.saturating_add(request.output_tokens);
        if request.prompt_tokens == 0 || request.output_tokens == 0 {
            return Err(Refusal::Empty);
        }
        if final_length > self.profile.context {
            return Err(Refusal::TooLong);
        }
        if self.waiting.len() >= self.profile.max_waiting as usize {
            return Err(Refusal::QueueFull);
        }
        self.waiting.push_back(Sequence {
            id: request.id,
            arrived: now,
            started: false,
            known: request.prompt_tokens,
            computed: 0,
            final_length,
            lease: Lease::new(request.block_hashes),
        });
        Ok(())
    }

    /// Ends a request without another event, and says whether it was there. A step under way
    /// still takes its time, and what it computed stays cached.
    pub fn cancel(&mut self, id: u64) -> bool {
        self.short_of_memory = false;
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.pool.release(&mut self.running.remove(index).lease);
            return true;
        }
        let index = self.waiting.iter().position(|sequence| sequence.id == id);
        index.and_then(|index| self.waiting.remove(index)).is_some()
    }

    /// From now on each step takes `factor` times what the profile says, as on a throttled card.
    pub fn set_slowdown(&mut self, factor: f64) {
        self.slowdown = factor.clamp(1e-3, 1e3);
    }

    /// When `advance` next has something to do; `None` until another request comes.
    pub fn next_deadline(&self) -> Option<Moment> {
        if self.in_step || !self.running.is_empty() {
            return Some(self.step_end);
        }
        self.waiting.front().map(|first| first.arrived.max(self.step_end))
    }

    /// Runs up to and including `now`, and appends what happened, in order of time.
    pub fn advance(&mut self, now: Moment, events: &mut Vec<Event>) {
        while let Some(at) = self.next_deadline().filter(|&at| at <= now) {
            if self.in_step {
                self.end_step(at, events);
            } else {
                self.begin_step(at, events);
            }
            self.in_step = !self.in_step;
        }
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            used_blocks: self.pool.used(),
            idle_blocks: self.pool.idle(),
            capacity_blocks: self.pool.capacity(),
            totals: self.totals,
        }
    }

    fn begin_step(&mut self, at: Moment, events: &mut Vec<Event>) {
        let mut batch = Batch::default();
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if !self.pool.grow(&mut sequence.lease, sequence.known) {
                self.preempt_newest();
                continue;
            }
            if sequence.known - sequence.computed == 1 {
                batch.add_decode(sequence.known);
                sequence.computed += 1;
            } else {
                sequence.prefill(&mut batch, self.profile.step_tokens);
            }
            self.pool.publish(&mut sequence.lease, sequence.computed);
            index += 1;
        }
        if !self.short_of_memory {
            self.admit(at, &mut batch, events);
        }
        self.step_end = at + batch.duration(&self.profile, &mut self.rng).mul_f64(self.slowdown);
    }

    fn preempt_newest(&mut self) {
        if let Some(mut sequence) = self.running.pop() {
            self.pool.release(&mut sequence.lease);
            self.waiting.push_front(sequence);
            self.totals.preemptions += 1;
            self.short_of_memory = true;
        }
    }

    fn admit(&mut self, at: Moment, batch: &mut Batch, events: &mut Vec<Event>) {
        while batch.tokens < self.profile.step_tokens
            && self.running.len() < self.profile.slots as usize
            && let Some(sequence) = self.waiting.front_mut().filter(|first| first.arrived <= at)
        {
            let Some(cached_tokens) = self.pool.admit(&mut sequence.lease, sequence.known) else {
                self.short_of_memory = true;
                return;
            };
            if !std::mem::replace(&mut sequence.started, true) {
                self.totals.prompt_tokens += u64::from(sequence.known);
                self.totals.cached_tokens += u64::from(cached_tokens);
                let kind = EventKind::Started { cached_tokens };
                events.push(Event { id: sequence.id, at, kind });
            }
            sequence.computed = cached_tokens;
            sequence.prefill(batch, self.profile.step_tokens);
            // At once, so that two requests on one cold prefix compute it once, as in vLLM.
            self.pool.publish(&mut sequence.lease, sequence.computed);
            self.running.extend(self.waiting.pop_front());
        }
    }

    fn end_step(&mut self, at: Moment, events: &mut Vec<Event>) {
        self.running.retain_mut(|sequence| {
            if sequence.computed < sequence.known {
                return true;
            }
            sequence.known += 1;
            self.totals.output_tokens += 1;
            events.push(Event { id: sequence.id, at, kind: EventKind::Token });
            let finished = sequence.known == sequence.final_length;
            if finished {
                self.short_of_memory = false;
                self.pool.release(&mut sequence.lease);
                events.push(Event { id: sequence.id, at, kind: EventKind::Finished });
            }
            !finished
        });
    }
}

impl Sequence {
    fn prefill(&mut self, batch: &mut Batch, step_tokens: u32) {
        let chunk = (self.known - self.computed).min(step_tokens.saturating_sub(batch.tokens));
        batch.add_prefill(self.computed, chunk);
        self.computed += chunk;
    }
}
