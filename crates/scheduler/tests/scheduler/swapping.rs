//! One server with more models than it can keep loaded.

use std::time::Duration;

use tailwise_core::{Moment, Policy, Priority, Slo};
use tailwise_scheduler::*;

use crate::fleet::{Fleet, model, rules, slots};

const POLICIES: [Policy; 4] =
    [Policy::Slo, Policy::Prefix, Policy::LeastRequests, Policy::RoundRobin];
const SERVER: BackendId = BackendId(0);
const NAMES: [&str; 4] = ["a", "b", "c", "remote"];
const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const REMOTE: usize = 3;
/// In seconds.
const STEP: f64 = 0.01;
const LOAD: f64 = 1.0;
const PREFILL: f64 = 0.05;
const REPLY: f64 = 0.3;

/// It loads a model as soon as it is asked for it, and evicts the least recently used one, even in
/// the middle of a request.
struct Server {
    fleet: Fleet,
    pools: Vec<PoolId>,
    capacity: Capacity,
    room: usize,
    /// The tenant's own, for the interactive requests that are sent while it is set.
    queue_timeout: Option<Duration>,
    /// Each with when it is ready, the least recently used first.
    loaded: Vec<(usize, f64)>,
    jobs: Vec<Job>,
    loads: Vec<usize>,
    /// The requests whose model was evicted under them.
    broken: usize,
    most_models_at_once: usize,
    /// Of each request that has started: its model, and how long it waited for that.
    waits: Vec<(usize, f64)>,
}

struct Job {
    ticket: Ticket,
    model: usize,
    arrived: f64,
    first_token: Option<f64>,
    has_answered: bool,
    loads_model: bool,
    /// Its client sends another when it ends.
    repeats: Option<Priority>,
}

impl Server {
    fn new(policy: Policy, room: usize, model_limit: ModelLimit) -> Self {
        let capacity = Capacity { model_limit, ..slots(4) };
        let mut fleet = Fleet::alike(policy, 1, capacity);
        let pools = NAMES.iter().map(|_| fleet.scheduler.add_pool(rules(policy))).collect();
        let mut server = Self {
            fleet,
            pools,
            capacity,
            room,
            queue_timeout: None,
            loaded: Vec::new(),
            jobs: Vec::new(),
            loads: Vec::new(),
            broken: 0,
            most_models_at_once: 0,
            waits: Vec::new(),
        };
        server.describe();
        server
    }

    fn with_room_for(room: usize, policy: Policy) -> Self {
        Self::new(policy, room, ModelLimit::Known(room as u32))
    }

    fn now(&self) -> f64 {
        self.fleet.now.seconds_after(Moment::ORIGIN)
    }

    fn describe(&mut self) {
        let is_ready = |nth| self.loaded.iter().any(|&(it, at)| it == nth && at <= self.now());
        let served = |(nth, pool): (usize, &PoolId)| {
            let (is_swappable, name) = (nth != REMOTE, NAMES[nth].into());
            let unloaded = is_swappable && !is_ready(nth);
            (*pool, ServedModel { model: name, unloaded, is_swappable, ..model() })
        };
        let models = self.pools.iter().enumerate().map(served).collect();
        self.fleet.scheduler.describe(self.fleet.now, SERVER, self.capacity, models);
    }

    fn submit(&mut self, model: usize, priority: Priority, repeats: bool) {
        let queue_timeout =
            (priority == Priority::Batch).then(|| Duration::from_hours(1)).or(self.queue_timeout);
        let request =
            Request { pool: self.pools[model], priority, queue_timeout, ..self.fleet.request(100) };
        let ticket = self.fleet.submit(request);
        self.jobs.push(Job {
            ticket,
            model,
            arrived: self.now(),
            first_token: None,
            has_answered: false,
            loads_model: false,
            repeats: repeats.then_some(priority),
        });
    }

    fn send(&mut self, models: impl IntoIterator<Item = usize>) {
        models.into_iter().for_each(|model| self.submit(model, Priority::Interactive, false));
    }

    /// Clients that each keep one request going, and do not end theirs together.
    fn add_clients(&mut self, models: impl IntoIterator<Item = usize>) {
        for model in models {
            self.submit(model, Priority::Interactive, true);
            self.run(0.1);
        }
    }

    /// Returns when the model is ready.
    fn load(&mut self, model: usize) -> f64 {
        if model == REMOTE {
            return self.now();
        }
        let place = self.loaded.iter().position(|(it, _)| *it == model);
        let entry = place.map_or((model, self.now() + LOAD), |at| self.loaded.remove(at));
        self.loads.extend(place.is_none().then_some(model));
        self.loaded.push(entry);
        if self.loaded.len() > self.room {
            let (evicted, _) = self.loaded.remove(0);
            self.broken += self.running().filter(|model| *model == evicted).count();
        }
        entry.1.max(self.now())
    }

    fn running(&self) -> impl Iterator<Item = usize> {
        self.jobs.iter().filter(|job| job.first_token.is_some()).map(|job| job.model)
    }

    fn step(&mut self) {
        for nth in 0..self.jobs.len() {
            let Job { ticket, model, arrived, first_token, .. } = self.jobs[nth];
            if let (None, Some(decision)) = (first_token, self.fleet.decision(ticket)) {
                self.jobs[nth].loads_model = decision.unwrap().loads_model;
                self.jobs[nth].first_token = Some(self.load(model) + PREFILL);
                self.waits.push((model, self.now() - arrived));
            }
        }
        let models = (A..=C).filter(|model| self.running().any(|it| it == *model)).count();
        self.most_models_at_once = self.most_models_at_once.max(models);
        self.fleet.pass(STEP);
        let now = self.now();
        let has_passed = |job: &Job, after| job.first_token.is_some_and(|at| at + after <= now);
        while let Some(job) =
            self.jobs.iter_mut().find(|it| !it.has_answered && has_passed(it, 0.0))
        {
            job.has_answered = true;
            self.fleet.scheduler.first_token(self.fleet.now, job.ticket);
            if job.loads_model {
                self.describe();
            }
        }
        while let Some(nth) = self.jobs.iter().position(|job| has_passed(job, REPLY)) {
            let job = self.jobs.remove(nth);
            let decode_time = Some(Duration::from_secs_f64(REPLY));
            let served = Served { output_tokens: Some(16), decode_time, ..Served::default() };
            self.fleet.scheduler.finish(self.fleet.now, job.ticket, Ending::Served(served));
            if let Some(priority) = job.repeats {
                self.submit(job.model, priority, true);
            }
        }
    }

    fn run(&mut self, seconds: f64) {
        (0..(seconds / STEP) as u32).for_each(|_| self.step());
    }

    fn finish(&mut self) {
        self.jobs.iter_mut().for_each(|job| job.repeats = None);
        while !self.jobs.is_empty() {
            self.step();
        }
    }

    fn waits_of(&self, model: usize) -> impl Iterator<Item = f64> {
        self.waits.iter().filter(move |(it, _)| *it == model).map(|(_, wait)| *wait)
    }

    fn longest_wait(&self, model: usize) -> f64 {
        self.waits_of(model).reduce(f64::max).unwrap()
    }
}

#[test]
fn interleaved_requests_are_grouped_by_model() {
    for policy in POLICIES {
        for models in [&[A, B][..], &[A, B, C]] {
            let mut server = Server::with_room_for(1, policy);
            server.send(models.repeat(12));
            server.finish();
            assert_eq!((&server.loads[..], server.broken), (models, 0), "{policy:?}");
        }
    }
}

#[test]
fn the_limit_is_learnt_from_the_first_eviction() {
    for policy in POLICIES {
        for room in [1, 2] {
            let mut server = Server::new(policy, room, ModelLimit::Unknown);
            for model in [A, B, C] {
                server.send([model]);
                server.finish();
                let has_evicted = model >= room;
                assert_eq!(server.fleet.status(0).max_models, has_evicted.then_some(room as u32));
            }
            server.loads.clear();
            server.send([C, B, A].repeat(12));
            server.finish();
            assert_eq!((server.loads.len(), server.broken), (3 - room, 0), "{policy:?}");
        }
    }
}

#[test]
fn endless_traffic_for_the_loaded_model_keeps_another_waiting_for_one_turn() {
    for policy in POLICIES {
        let mut server = Server::with_room_for(1, policy);
        server.add_clients([A; 6]);
        // A turn is a quarter of the queue's time limit until the load has been timed.
        for turn in [15.0, 5.0 * LOAD] {
            server.run(3.0);
            server.waits.clear();
            server.send([B]);
            server.run(20.0);
            let wait = server.longest_wait(B);
            assert!((turn..turn + 1.0).contains(&wait), "{policy:?}: {wait}");
        }
        assert_eq!((&server.loads[..], server.broken), (&[A, B, A, B, A][..], 0));
    }
}

#[test]
fn a_turn_ends_in_time_for_a_tenants_shorter_queue_timeout() {
    for policy in POLICIES {
        let mut server = Server::with_room_for(1, policy);
        server.add_clients([A; 6]);
        server.run(3.0);
        server.queue_timeout = Some(Duration::from_secs(12));
        server.send([B]);
        server.queue_timeout = None;
        server.run(13.0);
        let wait = server.longest_wait(B);
        assert!((2.9..4.0).contains(&wait), "{policy:?}: {wait}");
    }
}

#[test]
fn three_busy_models_share_the_server_and_spend_little_of_it_on_loading() {
    for policy in POLICIES {
        for room in [1, 2] {
            let mut server = Server::with_room_for(room, policy);
            server.add_clients([A, B, C].repeat(2));
            server.run(40.0);
            server.waits.clear();
            server.loads.clear();
            server.run(60.0);
            let waits = [A, B, C].map(|model| server.longest_wait(model));
            let state = format!("{policy:?}, room for {room}: {waits:?} {:?}", server.loads);
            assert!(waits.iter().all(|wait| *wait < 15.0) && server.loads.len() <= 10, "{state}");
            assert_eq!((server.most_models_at_once, server.broken), (room, 0), "{state}");
        }
    }
}

#[test]
fn no_model_is_evicted_in_use_under_random_traffic_and_probes() {
    for (seed, policy) in (0..16).zip(POLICIES.into_iter().cycle()) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut server = Server::with_room_for(rng.usize(1..=2), policy);
        for _ in 0..80 {
            server.send([rng.usize(A..=REMOTE)]);
            server.run(rng.f64() * 0.6);
            if rng.bool() {
                server.describe();
            }
        }
        server.finish();
        assert_eq!((server.waits.len(), server.broken), (80, 0), "seed {seed}");
    }
}

#[test]
fn models_that_fit_together_run_side_by_side() {
    for policy in POLICIES {
        for limit in [ModelLimit::Known(2), ModelLimit::Unknown] {
            let mut server = Server::new(policy, 2, limit);
            server.add_clients([A, B]);
            server.run(10.0);
            let wait = server.longest_wait(A).max(server.longest_wait(B));
            assert!(wait < LOAD, "{policy:?}: {wait}");
            assert_eq!((&server.loads[..], server.most_models_at_once), (&[A, B][..], 2));
        }
    }
}

#[test]
fn models_that_go_while_none_is_loaded_set_no_limit() {
    // A restart leaves none, and the end of a keep-alive leaves one.
    for left in [0, 1] {
        let mut server = Server::new(Policy::Slo, 2, ModelLimit::Unknown);
        server.send([A, B]);
        server.finish();
        server.loaded.truncate(left);
        server.describe();
        assert_eq!(server.fleet.status(0).max_models, None, "{left} left");
    }
}

#[test]
fn a_limit_that_was_learnt_too_low_rises_again() {
    let mut server = Server::new(Policy::Slo, 2, ModelLimit::Unknown);
    server.send([A]);
    server.finish();
    // An operator unloads one just as another is loaded.
    server.loaded.clear();
    server.send([B]);
    server.finish();
    assert_eq!(server.fleet.status(0).max_models, Some(1));
    server.send([A, B]);
    server.finish();
    assert_eq!(server.fleet.status(0).max_models, Some(2));
}

#[test]
fn a_remote_model_neither_waits_for_a_turn_nor_holds_one_up() {
    for policy in POLICIES {
        let mut server = Server::with_room_for(1, policy);
        server.add_clients([REMOTE, REMOTE]);
        server.send([A, B]);
        server.run(5.0);
        assert_eq!(server.loads, [A, B], "{policy:?}");
        assert!(server.longest_wait(REMOTE) < LOAD, "{policy:?}");
    }
}

#[test]
fn one_client_that_alternates_is_not_kept_waiting() {
    for policy in POLICIES {
        let mut server = Server::with_room_for(1, policy);
        for model in [A, B, A, B] {
            server.send([model]);
            server.finish();
        }
        assert!(server.waits.iter().all(|(_, wait)| *wait == 0.0), "{:?}", server.waits);
    }
}

#[test]
fn batch_work_evicts_an_interactive_model_only_after_an_idle_minute() {
    for policy in POLICIES {
        let mut server = Server::with_room_for(1, policy);
        server.send([A]);
        server.run(5.0);
        server.submit(B, Priority::Batch, false);
        for _ in 0..3 {
            server.send([A]);
            server.run(2.0);
            // Batch work for the same model makes it no less interactive.
            server.submit(A, Priority::Batch, false);
            server.run(38.0);
        }
        assert_eq!(server.loads, [A], "{policy:?}");
        server.run(25.0);
        assert_eq!(server.loads, [A, B], "{policy:?}");
    }
}

#[test]
fn an_interactive_request_waits_no_turn_for_batch_work() {
    for policy in POLICIES {
        let mut server = Server::with_room_for(1, policy);
        (0..80).for_each(|_| server.submit(A, Priority::Batch, false));
        server.run(2.0);
        server.send([B]);
        server.finish();
        let wait = server.longest_wait(B);
        assert!(wait < 2.0 * (PREFILL + REPLY), "{policy:?}: {wait}");
        assert_eq!(server.broken, 0);
    }
}

#[test]
fn a_load_is_timed() {
    let mut server = Server::with_room_for(1, Policy::Slo);
    for model in [A, A, A, A, B, A] {
        server.send([model]);
        server.finish();
    }
    let learnt = server.fleet.scheduler.learnt_about(SERVER).find(|it| &*it.model == "a");
    let seconds = learnt.unwrap().load_time.unwrap().as_secs_f64();
    assert!((seconds - LOAD).abs() < 0.1, "{seconds}");
}

#[test]
fn a_request_that_waits_for_its_shortlist_starts_when_a_server_comes_free() {
    const SERVERS: usize = 33;
    let capacity = Capacity { model_limit: ModelLimit::Known(1), ..slots(4) };
    let mut fleet = Fleet::alike(Policy::Slo, SERVERS, capacity);
    let other = fleet.scheduler.add_pool(rules(Policy::Slo));
    let mut running = Vec::new();
    for id in (0..SERVERS).map(BackendId) {
        let unloaded = ServedModel { model: "other".into(), unloaded: true, ..model() };
        let models = vec![(fleet.pool, model()), (other, unloaded)];
        fleet.scheduler.describe(fleet.now, id, capacity, models);
        let request = fleet.request(100);
        running.push(fleet.scheduler.adopt(fleet.now, request, id, None).unwrap());
    }
    let slo = Slo { ttft: Some(std::time::Duration::from_secs(50)), ..Slo::default() };
    let request = Request { pool: other, slo, ..fleet.request(100) };
    let waiting = fleet.submit(request);
    assert_eq!(fleet.decision(waiting), None);
    running.into_iter().for_each(|ticket| fleet.finish(ticket));
    fleet.pass(1.0);
    assert!(fleet.backend(waiting).is_some());
}
