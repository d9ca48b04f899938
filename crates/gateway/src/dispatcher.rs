//! The scheduler behind its lock, with a clock, and the requests that wait for its decisions.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tailwise_config::Limits;
use tailwise_core::Moment;
use tailwise_scheduler::{Decision, Ending, Scheduler, Settings, Ticket, Tuning};
use tokio::sync::{Notify, oneshot};

pub(crate) struct Dispatcher {
    origin: Instant,
    state: Mutex<State>,
    /// The next tick has been brought forward.
    hurry: Notify,
}

struct State {
    scheduler: Scheduler,
    waiters: HashMap<Ticket, oneshot::Sender<Decision>>,
    /// When the ticker will next wake by itself.
    alarm: Moment,
}

/// A decision made at once, or the way to wait for one.
pub(crate) enum Asked {
    Decided(Decision),
    Queued(oneshot::Receiver<Decision>),
}

pub(crate) fn settings(limits: &Limits) -> Settings {
    Settings {
        queue_timeout: limits.queue_timeout,
        max_queue: limits.max_queue as usize,
        max_attempts: limits.max_attempts,
        max_prefix_blocks: limits.max_prefix_blocks as usize,
        tuning: Tuning::DEFAULT,
    }
}

impl Dispatcher {
    pub fn new(limits: &Limits) -> Self {
        let scheduler = Scheduler::new(settings(limits), 0);
        Self {
            origin: Instant::now(),
            state: Mutex::new(State {
                scheduler,
                waiters: HashMap::default(),
                alarm: Moment::ORIGIN,
            }),
            hurry: Notify::new(),
        }
    }

    pub fn now(&self) -> Moment {
        Moment::ORIGIN + self.origin.elapsed()
    }

    /// Runs `act` under the lock, and delivers the decisions that follow from it.
    pub fn with<T>(&self, act: impl FnOnce(&mut Scheduler, Moment) -> T) -> T {
        let mut state = self.state.lock();
        let result = act(&mut state.scheduler, self.now());
        state.deliver(&self.hurry);
        result
    }

    /// Like [`Self::with`], for an event that calls for a decision on the ticket that it returns.
    pub fn ask(&self, act: impl FnOnce(&mut Scheduler, Moment) -> Ticket) -> (Ticket, Asked) {
        let (sender, mut receiver) = oneshot::channel();
        let mut state = self.state.lock();
        let ticket = act(&mut state.scheduler, self.now());
        state.waiters.insert(ticket, sender);
        state.deliver(&self.hurry);
        drop(state);
        (ticket, receiver.try_recv().map_or(Asked::Queued(receiver), Asked::Decided))
    }

    pub async fn keep_ticking(&self) {
        loop {
            let alarm = {
                let mut state = self.state.lock();
                state.scheduler.tick(self.now());
                state.alarm = state.scheduler.next_tick();
                state.deliver(&self.hurry);
                state.alarm
            };
            let wake_at = self.origin + alarm.since(Moment::ORIGIN);
            let _ = tokio::time::timeout_at(wake_at.into(), self.hurry.notified()).await;
            // A tick that is due at once must not keep other tasks from running.
            tokio::task::yield_now().await;
        }
    }

    /// Returns how long it waited for its tenant's cap, and the tokens that it used.
    pub fn finish(&self, ticket: Ticket, ending: Ending) -> (Duration, f64) {
        let mut state = self.state.lock();
        let now = self.now();
        let capped_for = state.scheduler.capped_for(now, ticket);
        state.waiters.remove(&ticket);
        let used_tokens = state.scheduler.finish(now, ticket, ending);
        state.deliver(&self.hurry);
        (capped_for, used_tokens)
    }
}

impl State {
    fn deliver(&mut self, hurry: &Notify) {
        let next_tick = self.scheduler.next_tick();
        if next_tick < self.alarm {
            self.alarm = next_tick;
            hurry.notify_one();
        }
        while let Some((ticket, decision)) = self.scheduler.next_decision() {
            if let Some(waiter) = self.waiters.remove(&ticket) {
                // If the client has just left, its guard is about to give the slot back.
                let _ = waiter.send(decision);
            }
        }
    }
}
