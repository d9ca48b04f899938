//! The rules, on emulated engines in virtual time.

#![allow(clippy::unwrap_used)]

use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use tailwise_core::{Endpoint, EngineKind, EngineState, Moment, Record, Slo};
use tailwise_diagnosis::{
    Defaults, Observation, Preemptions, Recent, Sampling, Stream, Subject, diagnose,
    unlike_defaults,
};
use tailwise_emulator::Profile;
use tailwise_emulator::model::{Engine, EventKind, Request};

const NONE: [&str; 0] = [];

#[derive(Clone, Copy, Debug)]
struct Traffic {
    clients: usize,
    prompt: u32,
    output: u32,
    /// The longest pause of a client, in seconds.
    pause: f64,
    /// Each way, in seconds.
    network: f64,
}

const ONE_USER: Traffic = Traffic { clients: 1, prompt: 200, output: 40, pause: 0.1, network: 0.0 };

fn llamacpp(slots: u32, slowdown: f64) -> Profile {
    let usual: Profile = "llamacpp-4090".parse().unwrap();
    Profile { slots, base_ms: usual.base_ms * slowdown, ..usual }
}

/// Sixty requests of lengths within a fifth of the traffic's.
fn run(name: &str, profile: Profile, traffic: Traffic, seed: u64) -> Subject {
    let (mut engine, mut rng) = (Engine::new(profile, seed).unwrap(), Rng::with_seed(seed));
    let seconds = |moment: Moment| moment.since(Moment::ORIGIN).as_secs_f64();
    let after = |moment: Moment, wait: f64| moment + Duration::from_secs_f64(wait);
    let mut due: Vec<_> =
        (0..traffic.clients).map(|_| after(Moment::ORIGIN, rng.f64() * traffic.pause)).collect();
    let (mut requests, mut events) = (Vec::<Observation>::new(), Vec::new());
    loop {
        due.sort_by(|a, b| b.cmp(a));
        let (arrival, step) = (due.last().filter(|_| requests.len() < 60), engine.next_deadline());
        if let Some(&at) = arrival.filter(|at| step.is_none_or(|step| **at < step)) {
            due.pop();
            let [prompt_tokens, output_tokens] =
                [traffic.prompt, traffic.output].map(|most| rng.u32(most * 4 / 5..=most));
            let (id, block_hashes) = (requests.len() as u64, Vec::new());
            engine.submit(at, Request { id, prompt_tokens, output_tokens, block_hashes }).unwrap();
            let sent = seconds(at) - traffic.network;
            requests.push(Observation { sent, prompt_tokens, ..Observation::default() });
            continue;
        }
        let Some(step) = step else { break };
        engine.advance(step, &mut events);
        for event in events.drain(..) {
            let (request, at) =
                (&mut requests[event.id as usize], seconds(event.at) + traffic.network);
            let first = Stream { first_token: at, last_token: at, tokens: 0 };
            match event.kind {
                EventKind::Token => {
                    let stream = request.stream.get_or_insert(first);
                    (stream.last_token, stream.tokens, request.ended) = (at, stream.tokens + 1, at);
                }
                EventKind::Finished => {
                    due.push(after(event.at, 2.0 * traffic.network + rng.f64() * traffic.pause));
                }
                EventKind::Started { .. } => {}
            }
        }
    }
    Subject {
        backend: name.into(),
        model: "m".into(),
        engine: profile.engine,
        labels: None,
        state: EngineState { weights: Some(1), ..EngineState::default() },
        preemptions: None,
        requests,
    }
}

fn kinds(subjects: &[Subject]) -> Vec<String> {
    let name = |(subject, found): (&Subject, Vec<_>)| {
        let named = |it: tailwise_diagnosis::Finding| format!("{} {}", subject.backend, it.kind);
        found.into_iter().map(named).collect::<Vec<_>>()
    };
    subjects.iter().zip(diagnose(subjects)).flat_map(name).collect()
}

#[test]
fn healthy_twins_under_any_two_loads_have_no_finding() {
    let mut wrong = Vec::new();
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let profile = llamacpp(rng.choice([2, 4, 8]).unwrap(), 1.0);
        let loads = [(); 2].map(|()| Traffic {
            clients: rng.choice([1, 2, 3, 4, 16]).unwrap(),
            prompt: rng.choice([20, 500, 4000, 15_000]).unwrap(),
            output: rng.choice([10, 30, 100]).unwrap(),
            pause: rng.choice([0.0, 0.2, 5.0]).unwrap(),
            network: rng.choice([0.0, 0.1]).unwrap(),
        });
        let twins = [run("a", profile, loads[0], seed), run("b", profile, loads[1], !seed)];
        let describe = |kind| format!("{kind}, seed {seed}: {} slots, {loads:?}", profile.slots);
        wrong.extend(kinds(&twins).into_iter().map(describe));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn one_slot_is_found_from_the_overlap_whatever_slots_says() {
    for (seed, clients, slots) in [(0, 2, None), (1, 4, Some(4)), (2, 16, Some(4))] {
        let mut subject = run("a", llamacpp(1, 1.0), Traffic { clients, ..ONE_USER }, seed);
        subject.state.slots = slots;
        assert_eq!(kinds(&[subject]), ["a one_at_a_time"]);
    }
    let side_by_side = |slots, clients| {
        run("a", llamacpp(slots, 1.0), Traffic { clients, ..ONE_USER }, 0).runs_side_by_side()
    };
    assert_eq!([side_by_side(1, 1), side_by_side(2, 8)], [None, Some(true)]);
}

#[test]
fn half_the_speed_is_a_finding_only_with_like_weights_hardware_and_load() {
    let twins = |clients, change: &dyn Fn(&mut Subject)| {
        let mut slow = run("slow", llamacpp(8, 2.0), ONE_USER, 1);
        change(&mut slow);
        kinds(&[run("fast", llamacpp(8, 1.0), Traffic { clients, ..ONE_USER }, 0), slow])
    };
    let label = |key: &str| Some(std::sync::Arc::new([(key.to_owned(), "x".to_owned())].into()));
    assert_eq!(twins(1, &|_| {}), ["slow slower_than_twin"]);
    assert_eq!(twins(2, &|it| it.labels = label("zone")), ["slow slower_than_twin"]);
    assert_eq!(twins(1, &|it| it.labels = label("gpu")), NONE);
    assert_eq!(twins(1, &|it| it.state.weights = Some(2)), NONE);
    assert_eq!(twins(1, &|it| it.model = "other".into()), NONE);
    let others_traffic =
        |it: &mut Subject| it.requests.iter_mut().for_each(|it| it.concurrency = 3);
    assert_eq!(twins(1, &others_traffic), NONE);
}

#[test]
fn a_proxy_that_buffers_streams_is_no_slot_and_no_fast_twin() {
    let mut buffered = run("a", llamacpp(8, 1.0), Traffic { clients: 4, ..ONE_USER }, 0);
    for stream in buffered.requests.iter_mut().filter_map(|it| it.stream.as_mut()) {
        stream.first_token = stream.last_token - 0.0002;
    }
    assert_eq!(kinds(&[buffered, run("b", llamacpp(8, 1.0), ONE_USER, 1)]), NONE);
}

#[test]
fn a_requests_fields_replace_the_defaults_that_its_engine_lets_them() {
    let pairs = |text: &str| -> Vec<(String, String)> {
        let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.map(|(key, value)| (key.into(), value.into())).collect()
    };
    let differences = |fields: &str| {
        let [ollama, llamacpp] = [
            (EngineKind::Ollama, "temperature=1 top_k=20"),
            (EngineKind::LlamaCpp, "temperature=0.8 top_k=40"),
        ]
        .map(|(engine, stated)| {
            Sampling(pairs(stated).into_iter().collect()).under(engine, &pairs(fields))
        });
        ollama.differences(&llamacpp, false)
    };
    assert_eq!(differences(""), ["temperature is 1 against 0.8", "top_k is 20 against 40"]);
    assert_eq!(differences("temperature=0.7 top_k=50"), ["top_k is 20 against 50"]);
    assert_eq!(differences("temperature=0.7 top_k=20.0"), NONE);
    assert_eq!(differences("temperature=0.0"), NONE);
}

#[test]
fn a_cache_is_off_if_repeated_prompts_never_hit() {
    let found = |engine, prefix_cache, change: &dyn Fn(&mut [Observation])| {
        let mut subject = Subject { engine, ..run("a", llamacpp(8, 1.0), ONE_USER, 0) };
        subject.state.prefix_cache = prefix_cache;
        subject
            .requests
            .iter_mut()
            .for_each(|it| (it.cached_tokens, it.repeats_prefix) = (Some(0), true));
        change(&mut subject.requests);
        kinds(&[subject]) == ["a prefix_cache_off"]
    };
    assert!(found(EngineKind::LlamaCpp, None, &|_| {}));
    assert!(found(EngineKind::Vllm, Some(false), &|_| {}));
    assert!(!found(EngineKind::Vllm, Some(true), &|_| {}));
    assert!(!found(EngineKind::Generic, None, &|_| {}));
    assert!(!found(EngineKind::LlamaCpp, None, &|all| all[9].cached_tokens = Some(3)));
    assert!(!found(EngineKind::LlamaCpp, None, &|all| all
        .iter_mut()
        .for_each(|it| it.repeats_prefix = false)));
}

#[test]
fn memory_that_is_short_is_found_unless_it_is_rare_or_meant() {
    let found = |on_gpu, gpu: &str, count| {
        let mut subject = run("a", llamacpp(8, 1.0), ONE_USER, 0);
        subject.state.on_gpu = Some(on_gpu);
        subject.labels = Some(std::sync::Arc::new([("gpu".into(), gpu.into())].into()));
        subject.preemptions = Some(Preemptions { count, requests: 100_000, kv_usage_peak: None });
        kinds(&[subject])
    };
    assert_eq!(found(0.6, "4090", 0), ["a spilled_to_ram"]);
    assert_eq!(found(0.0, "4090", 500), ["a no_gpu", "a preemptions"]);
    assert_eq!(found(0.0, "none", 0), NONE);
    assert_eq!(found(1.0, "4090", 5), NONE);
}

#[test]
fn the_member_that_differs_from_most_is_named() {
    use EngineKind::{LlamaCpp, Ollama, Vllm};
    type Member<'a> = (EngineKind, Option<u64>, &'a [(&'a str, &'a str)]);
    let found = |pool: &[Member]| {
        let member = |(index, (engine, template, settings)): (usize, &(_, _, &[(&str, &str)]))| {
            let settings = settings.iter().map(|(key, value)| (key.to_string(), value.to_string()));
            let sampling = (*engine != Vllm).then(|| Sampling(settings.collect()));
            Defaults {
                backend: index.to_string().into(),
                engine: *engine,
                template: *template,
                sampling,
            }
        };
        let pool: Vec<_> = pool.iter().enumerate().map(member).collect();
        let all = unlike_defaults("m", &pool).into_iter().flatten();
        all.map(|it| it.text.split(',').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let (usual, hot) = (&[("temperature", "0.8")][..], &[("temperature", "2")][..]);
    assert_eq!(
        found(&[(LlamaCpp, Some(1), hot), (LlamaCpp, Some(1), usual), (LlamaCpp, Some(2), usual)]),
        ["0 has other sampling defaults than 1", "2 has another chat template than 0"]
    );
    assert_eq!(
        found(&[(LlamaCpp, Some(1), usual), (Ollama, Some(2), &[]), (Vllm, None, &[])]),
        NONE
    );
    for first in [(LlamaCpp, None, usual), (Ollama, None, &[])] {
        assert_eq!(found(&[first, (Ollama, None, hot)]), ["1 has other sampling defaults than 0"]);
    }
}

#[test]
fn the_last_requests_are_kept_in_whatever_order_they_come() {
    for seed in 0..20 {
        let mut seconds: Vec<u32> = (0..50).collect();
        Rng::with_seed(seed).shuffle(&mut seconds);
        let mut recent = Recent::new(8);
        for second in seconds {
            let arrived_at = UNIX_EPOCH + Duration::from_secs(second.into());
            let mut record = Record::new("r".into(), arrived_at, Endpoint::Chat, Slo::default());
            (record.backend, record.dispatched_after) = (Some("a".into()), Some(Duration::ZERO));
            record.engine_state.slots = Some(second);
            recent.add(&record);
        }
        recent.retain(UNIX_EPOCH + Duration::from_secs(44), |_| true);
        let [subject] = &recent.subjects()[..] else { panic!("seed {seed}") };
        assert!(subject.requests.iter().map(|it| it.ended as u32).eq(44..50), "seed {seed}");
        assert_eq!(subject.state.slots, Some(49));
    }
}
