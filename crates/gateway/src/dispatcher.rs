//! The scheduler behind its lock, with a clock, and the requests that wait for its decisions.

use std::time::Instant;

use foldhash::HashMap;
use parking_lot::Mutex;
use tailwise_config::Config;
use tailwise_core::Moment;
use tailwise_scheduler::{Decision, Ending, Scheduler, Settings, Ticket};
use tokio::sync::oneshot;

pub(crate) struct Dispatcher {
    origin: Instant,
    state: Mutex<State>,
}

struct State {
    scheduler: Scheduler,
    waiters: HashMap<Ticket, oneshot::Sender<Decision>>,
}

/// A decision made at once, or the way to wait for one.
pub(crate) enum Asked {
    Decided(Decision),
    Queued(oneshot::Receiver<Decision>),
}

impl Dispatcher {
    pub fn new(config: &Config) -> Self {
        let settings = Settings {
            queue_timeout: config.limits.queue_timeout,
            max_queue: config.limits.max_queue as usize,
            max_attempts: config.limits.max_attempts,
            max_prefix_blocks: config.limits.max_prefix_blocks as usize,
        };
        let scheduler = Scheduler::new(settings, config.backends.len());
        Self {
            origin: Instant::now(),
            state: Mutex::new(State { scheduler, waiters: HashMap::default() }),
        }
    }

    pub fn now(&self) -> Moment {
        Moment::ORIGIN + self.origin.elapsed()
    }

    /// Runs `act` under the lock, and delivers the decisions that follow from it.
    pub fn with<T>(&self, act: impl FnOnce(&mut Scheduler, Moment) -> T) -> T {
        let mut state = self.state.lock();
        let result = act(&mut state.scheduler, self.now());
        state.deliver();
        result
    }

    /// Like [`Self::with`], for an event that calls for a decision on the ticket that it returns.
    pub fn ask(&self, act: impl FnOnce(&mut Scheduler, Moment) -> Ticket) -> (Ticket, Asked) {
        let (sender, mut receiver) = oneshot::channel();
        let mut state = self.state.lock();
        let ticket = act(&mut state.scheduler, self.now());
        state.waiters.insert(ticket, sender);
        state.deliver();
        drop(state);
        (ticket, receiver.try_recv().map_or(Asked::Queued(receiver), Asked::Decided))
    }

    pub fn finish(&self, ticket: Ticket, ending: Ending) {
        let mut state = self.state.lock();
        state.waiters.remove(&ticket);
        state.scheduler.finish(self.now(), ticket, ending);
        state.deliver();
    }
}

impl State {
    fn deliver(&mut self) {
        while let Some((ticket, decision)) = self.scheduler.next_decision() {
            if let Some(waiter) = self.waiters.remove(&ticket) {
                // If the client has just left, its guard is about to give the slot back.
                let _ = waiter.send(decision);
            }
        }
    }
}
