//! Runs the step model against the real clock.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tailwise_core::Moment;
use tokio::sync::{Notify, watch};
use tokio::time::{Duration, Instant};

use crate::model::{Engine, Event, EventKind, Load, Refusal, Request};

pub(crate) struct Pacer {
    origin: Instant,
    speed: f64,
    state: Mutex<State>,
    arrival: Notify,
}

struct State {
    engine: Engine,
    watchers: HashMap<u64, watch::Sender<Progress>>,
}

/// How far a request has come. Counts instead of a queue, so a slow reader costs no memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub cached_tokens: u32,
    pub output_tokens: u32,
    pub prefill_time: Duration,
    pub decode_time: Duration,
    started: Moment,
}

/// A request in the engine. Dropping it cancels the request.
pub(crate) struct RequestHandle {
    id: u64,
    pacer: Arc<Pacer>,
    progress: watch::Receiver<Progress>,
}

impl Pacer {
    pub fn new(engine: Engine, speed: f64) -> Self {
        let state = Mutex::new(State { engine, watchers: HashMap::default() });
        Self { origin: Instant::now(), speed, state, arrival: Notify::new() }
    }

    pub fn submit(self: &Arc<Self>, request: Request) -> Result<RequestHandle, Refusal> {
        let id = request.id;
        let (sender, progress) = watch::channel(Progress::default());
        let mut state = self.state.lock();
        state.engine.submit(self.engine_time(), request)?;
        state.watchers.insert(id, sender);
        self.arrival.notify_one();
        Ok(RequestHandle { id, pacer: Arc::clone(self), progress })
    }

    pub fn load(&self) -> Load {
        self.state.lock().engine.load()
    }

    /// Steps end at times that the model fixes, so a late timer delays one delivery and is made
    /// up for; it never slows the engine.
    pub async fn run(&self) {
        let mut events = Vec::new();
        loop {
            match self.catch_up(&mut events) {
                Some(deadline) => {
                    let due = self.origin + deadline.since(Moment::ORIGIN).div_f64(self.speed);
                    tokio::time::sleep_until(due).await;
                }
                None => self.arrival.notified().await,
            }
        }
    }

    fn engine_time(&self) -> Moment {
        Moment::ORIGIN + self.origin.elapsed().mul_f64(self.speed)
    }

    fn catch_up(&self, events: &mut Vec<Event>) -> Option<Moment> {
        let state = &mut *self.state.lock();
        let now = self.engine_time();
        // A step at a time keeps `events` to the size of one batch.
        while let Some(deadline) = state.engine.next_deadline().filter(|&at| at <= now) {
            state.engine.advance(deadline, events);
            for event in events.drain(..) {
                if event.kind == EventKind::Finished {
                    state.watchers.remove(&event.id);
                } else if let Some(watcher) = state.watchers.get(&event.id) {
                    watcher.send_modify(|progress| progress.note(event, self.speed));
                }
            }
        }
        state.engine.next_deadline()
    }
}

impl Progress {
    fn note(&mut self, event: Event, speed: f64) {
        if let EventKind::Started { cached_tokens } = event.kind {
            (self.cached_tokens, self.started) = (cached_tokens, event.at);
            return;
        }
        let running_time = event.at.since(self.started).div_f64(speed);
        if self.output_tokens == 0 {
            self.prefill_time = running_time;
        }
        self.decode_time = running_time.saturating_sub(self.prefill_time);
        self.output_tokens += 1;
    }
}

impl RequestHandle {
    /// Waits until there are `tokens` of output, or the request has ended.
    pub async fn reach(&mut self, tokens: u32) -> Progress {
        let reached = self.progress.wait_for(|progress| progress.output_tokens >= tokens).await;
        let reached = reached.ok().map(|progress| *progress);
        reached.unwrap_or_else(|| *self.progress.borrow())
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        let mut state = self.pacer.state.lock();
        if state.watchers.remove(&self.id).is_some() {
            state.engine.cancel(self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Profile;

    /// On tokio's paused clock, whose timers still round up to a millisecond.
    #[tokio::test(start_paused = true)]
    async fn steps_shorter_than_a_timer_tick_keep_their_pace() {
        let profile = Profile { noise: 0.0, per_1k_context_ms: 0.0, ..Profile::ALL[1] };
        let pacer = Arc::new(Pacer::new(Engine::new(profile, 0).unwrap(), 20.0));
        let request =
            Request { id: 0, prompt_tokens: 1, output_tokens: 4_000, block_hashes: Vec::new() };
        let mut handle = pacer.submit(request).unwrap();
        tokio::select! {
            () = pacer.run() => panic!("the pacer ended"),
            done = handle.reach(4_000) => assert_eq!(done.output_tokens, 4_000),
        }
        let expected_ms = 4_000.0 * (profile.base_ms + profile.per_sequence_ms) / 20.0;
        assert!((pacer.origin.elapsed().as_secs_f64() * 1e3 - expected_ms).abs() <= 2.0);
    }
}
