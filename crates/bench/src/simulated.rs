//! Whole benchmarks on emulated engines in virtual time, where the truth is known.

use std::time::Duration;

use fastrand::Rng;
use tailwise_core::{Moment, Slo};
use tailwise_emulator::Profile;
use tailwise_emulator::model::{Engine, EventKind, Request};
use tailwise_sim::Scenario;
use tailwise_workload::Trace;

use crate::contract::Contract;
use crate::prompts::Prompts;
use crate::queue::median;
use crate::results::{Run, Sample};
use crate::runner::{Benchmark, Runner};
use crate::spec::milliseconds;
use crate::{Additions, Load, Outcome, Question, Results, Spec, Summary, TargetSpec, Workload};

/// Standard deviations of the logarithm of an engine's speed.
#[derive(Clone, Copy, Debug, Default)]
struct Noise {
    each_run: f64,
    /// One target's, for all levels of a repeat.
    each_repeat: f64,
    /// Of runs at concurrency 1, on top of the rest.
    lowest_level: f64,
    /// The machine's, as a step of a random walk with each run.
    wander: f64,
    /// Not random: by how much the machine slows with each run.
    drift: f64,
    /// Not a deviation: the share of runs that a neighbour slows by half.
    stalls: f64,
}

/// Targets are named by their place in `engines`.
struct Machine {
    engines: Vec<Profile>,
    noise: Noise,
    /// Runs at a rate go through the scheduler, to all the engines.
    has_gateway: bool,
    seed: u64,
    rng: Rng,
    log_slowdown: f64,
}

fn normal(rng: &mut Rng) -> f64 {
    (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0
}

impl Machine {
    fn new(engines: &[Profile], noise: Noise, seed: u64) -> Self {
        let (engines, rng) = (engines.to_vec(), Rng::with_seed(seed));
        Self { engines, noise, has_gateway: false, seed, rng, log_slowdown: 0.0 }
    }

    fn bench(mut self, spec: &Spec) -> Results {
        let spec = &Spec { seed: self.rng.u64(..), ..spec.clone() };
        let prompts = &Prompts::new(spec, None, Additions::default()).unwrap();
        let mut results = Results::new(spec, prompts, &[]);
        let contract = |target: &TargetSpec| Contract {
            name: target.name.clone(),
            quantization: Some("Q4".into()),
            ..Contract::default()
        };
        results.targets = spec.targets.iter().map(contract).collect();
        let warm_up = |profile: &Profile| {
            let engine = Engine::new(*profile, 0).unwrap();
            serve(engine, &prompts.calls(spec, 1, 0), Some(1))[0].e2e_ms / 1e3
        };
        let seconds_each = self.engines.iter().map(warm_up).collect();
        let mut benchmark =
            Benchmark { spec, prompts, runner: self, results: &mut results, seconds_each };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(benchmark.measure()).unwrap();
        results.complete = true;
        results
    }

    fn slowdown(&mut self, target: usize, run: &Run) -> f64 {
        let (noise, rng) = (self.noise, &mut self.rng);
        self.log_slowdown += noise.drift + noise.wander * normal(rng);
        let of_repeat = (self.seed, target, run.repeat);
        let of_repeat = xxhash_rust::xxh3::xxh3_64(format!("{of_repeat:?}").as_bytes());
        let lowest_level = if run.concurrency == Some(1) { noise.lowest_level } else { 0.0 };
        let own = noise.each_run.hypot(lowest_level) * normal(rng)
            + noise.each_repeat * normal(&mut Rng::with_seed(of_repeat));
        (self.log_slowdown + own).exp() * if rng.f64() < noise.stalls { 1.5 } else { 1.0 }
    }

    fn through_gateway(&mut self, trace: &Trace) -> Vec<Sample> {
        let mut scenario = Scenario::new(self.engines.clone());
        (scenario.seed, scenario.rules.slo) = (self.rng.u64(..), Slo::default());
        let sample = |fate: &tailwise_sim::Fate| Sample {
            start_ms: milliseconds(fate.arrived),
            error: (fate.outcome != tailwise_core::Outcome::Ok).then(|| "refused".into()),
            ttft_ms: fate.ttft.map(milliseconds),
            tpot_ms: fate.tpot.map(milliseconds),
            e2e_ms: milliseconds(fate.e2e),
            output_tokens: fate.output_tokens,
            ..Sample::default()
        };
        scenario.run(trace).unwrap().fates.iter().map(sample).collect()
    }
}

impl Runner for Machine {
    async fn send(
        &mut self,
        trace: Trace,
        run: &mut Run,
        _: &str,
        mut goes_on: impl FnMut(&Sample) -> bool,
    ) {
        let target: usize = run.target.parse().unwrap();
        let samples = if self.has_gateway {
            self.through_gateway(&trace)
        } else {
            let mut engine = Engine::new(self.engines[target], self.rng.u64(..)).unwrap();
            engine.set_slowdown(self.slowdown(target, run));
            serve(engine, &trace, run.concurrency)
        };
        run.complete = samples.into_iter().all(|sample| goes_on(run.requests.push_mut(sample)));
    }

    fn save(&self, _: &Results) -> anyhow::Result<()> {
        Ok(())
    }
}

/// In a closed loop of this many clients, or else at the trace's own times.
fn serve(mut engine: Engine, trace: &Trace, clients: Option<u32>) -> Vec<Sample> {
    let (mut samples, mut events) = (Vec::<Sample>::new(), Vec::new());
    let (mut now, mut in_flight) = (Duration::ZERO, 0);
    loop {
        let call = trace.calls.get(samples.len());
        let due = call.and_then(|call| match clients {
            Some(clients) => (in_flight < clients).then_some(now),
            None => Some(call.at),
        });
        let step = engine.next_deadline().map(|step| step.since(Moment::ORIGIN));
        let Some(next) = due.into_iter().chain(step).min() else { return samples };
        now = next;
        if let Some(call) = call.filter(|_| due == Some(now)) {
            let (prompt_tokens, output_tokens) = (call.input_tokens, call.output_tokens);
            let id = samples.len() as u64;
            let request = Request { id, prompt_tokens, output_tokens, block_hashes: Vec::new() };
            let error = engine.submit(Moment::ORIGIN + now, request).err();
            in_flight += u32::from(error.is_none());
            let (start_ms, error) = (milliseconds(now), error.map(|error| error.to_string()));
            samples.push(Sample { start_ms, error, prompt_tokens, ..Sample::default() });
            continue;
        }
        engine.advance(Moment::ORIGIN + now, &mut events);
        let now_ms = milliseconds(now);
        for event in &events {
            let sample = &mut samples[event.id as usize];
            sample.e2e_ms = now_ms - sample.start_ms;
            match event.kind {
                EventKind::Started { .. } => {}
                EventKind::Token => {
                    sample.ttft_ms.get_or_insert(sample.e2e_ms);
                    sample.output_tokens += 1;
                }
                EventKind::Finished => {
                    let gaps = f64::from(sample.output_tokens - 1).max(1.0);
                    sample.tpot_ms = sample.ttft_ms.map(|ttft| (sample.e2e_ms - ttft) / gaps);
                    in_flight -= 1;
                }
            }
        }
        events.clear();
    }
}

fn profile(name: &str) -> Profile {
    name.parse().unwrap()
}

fn slowed(profile: Profile, factor: f64) -> Profile {
    Profile {
        base_ms: profile.base_ms * factor,
        per_sequence_ms: profile.per_sequence_ms * factor,
        per_1k_context_ms: profile.per_1k_context_ms * factor,
        prefill_tokens_per_s: profile.prefill_tokens_per_s / factor,
        ..profile
    }
}

fn spec(targets: usize, load: Load, [input, output]: [&str; 2], repeats: u32) -> Spec {
    let target = |nth: usize| TargetSpec {
        name: nth.to_string(),
        url: String::new(),
        model: None,
        labels: Default::default(),
    };
    let (input, output) = (input.parse().unwrap(), output.parse().unwrap());
    Spec {
        targets: (0..targets).map(target).collect(),
        completions: false,
        tokenizer: None,
        workload: Workload::Generated { input, output, shared_prefix: 0.0, turns: 1 },
        load,
        stops_at_plateau: false,
        requests: None,
        warm_up: 0,
        repeats,
        seed: 0,
        temperature: Some(0.0),
        vary: Vec::new(),
        slo: Slo::default().into(),
        timeout_s: 600.0,
        ignore_eos: true,
    }
}

fn short_sweep(targets: usize, levels: &[u32], repeats: u32) -> Spec {
    let sweep = spec(targets, Load::Concurrency(levels.into()), ["lognormal:64", "2..8"], repeats);
    Spec { requests: Some(8), ..sweep }
}

fn summary(files: impl IntoIterator<Item = Results>) -> Summary {
    answer(files, &Question::default())
}

fn answer(files: impl IntoIterator<Item = Results>, question: &Question) -> Summary {
    let named = files.into_iter().enumerate().map(|(nth, results)| (nth.to_string(), results));
    Summary::of(&named.collect::<Vec<_>>(), question).unwrap()
}

/// The texts of the findings whose kind begins so.
fn found(summary: &Summary, kind: &str) -> Vec<String> {
    let findings = summary.findings.iter().filter(|finding| finding.kind.starts_with(kind));
    findings.map(|finding| finding.text.clone()).collect()
}

fn share_of_seeds(seeds: u64, is_so: impl Fn(u64) -> bool) -> f64 {
    (0..seeds).filter(|seed| is_so(*seed)).count() as f64 / seeds as f64
}

fn names_a_winner(summary: &Summary) -> bool {
    summary.comparisons.iter().any(|level| level.verdict == crate::compare::Verdict::Win)
        || ["winner", "crossing"].iter().any(|kind| !found(summary, kind).is_empty())
}

#[test]
fn identical_engines_get_a_winner_in_under_5_percent_of_benchmarks() {
    let calm = Noise { each_run: 0.02, ..Noise::default() };
    let noisy = Noise { each_run: 0.2, ..calm };
    let cases: [(usize, &[u32], u32, Noise); 10] = [
        (2, &[1, 2, 4], 1, noisy),
        (2, &[1, 2, 4], 2, noisy),
        (2, &[1, 2, 4], 3, noisy),
        (2, &[4], 3, noisy),
        (3, &[1, 4], 3, noisy),
        (2, &[1, 2, 4], 3, Noise { drift: 0.08, ..calm }),
        (2, &[1, 2, 4], 3, Noise { wander: 0.15, ..calm }),
        (2, &[1, 2, 4], 3, Noise { each_repeat: 0.2, ..calm }),
        (2, &[1, 2, 4], 3, Noise { lowest_level: 0.3, ..calm }),
        (2, &[1, 2, 4], 3, Noise { stalls: 0.15, ..calm }),
    ];
    for (targets, levels, repeats, noise) in cases {
        let engines = vec![profile("llamacpp-4090"); targets];
        let spec = short_sweep(targets, levels, repeats);
        let share = share_of_seeds(300, |seed| {
            names_a_winner(&summary([Machine::new(&engines, noise, seed).bench(&spec)]))
        });
        println!("{share:.3}: {targets} at {levels:?}, {repeats} repeats, {noise:?}");
        assert!(share < 0.05);
    }
}

#[test]
fn two_results_of_one_engine_get_a_winner_in_under_5_percent_of_comparisons() {
    let noise = Noise { each_run: 0.1, each_repeat: 0.1, ..Noise::default() };
    let spec = short_sweep(1, &[1, 2, 4], 3);
    let bench = |seed| Machine::new(&[profile("llamacpp-4090")], noise, seed).bench(&spec);
    let share = share_of_seeds(300, |seed| names_a_winner(&summary([bench(seed), bench(!seed)])));
    println!("{share:.3}");
    assert!(share < 0.05);
}

#[test]
fn an_engine_that_is_20_percent_slower_loses() {
    let engines = [slowed(profile("llamacpp-4090"), 1.2), profile("llamacpp-4090")];
    let cases: [(&[u32], u32, f64); 5] = [
        (&[4], 3, 0.015),
        (&[4], 6, 0.05),
        (&[1, 2, 4], 3, 0.03),
        (&[1, 2, 4], 5, 0.06),
        (&[1, 2, 4], 10, 0.12),
    ];
    for (levels, repeats, each_run) in cases {
        let noise = Noise { each_run, drift: 0.005, ..Noise::default() };
        let spec = short_sweep(2, levels, repeats);
        let share = share_of_seeds(100, |seed| {
            let wins =
                found(&summary([Machine::new(&engines, noise, seed).bench(&spec)]), "winner");
            !wins.is_empty() && wins.iter().all(|text| text.contains(", 1 wins on throughput"))
        });
        println!("{share:.2}: {levels:?}, {repeats} repeats, {noise:?}");
        assert!(share >= 0.9);
    }
}

/// The shares of seeds in which a gate of 10% passes and fails an engine that is `slowdown` times as
/// slow as its base.
fn gate_shares(slowdown: f64, levels: &[u32], repeats: u32, noise: Noise) -> [f64; 2] {
    const SEEDS: u64 = 100;
    let spec = spec(1, Load::Concurrency(levels.into()), ["64", "4"], repeats);
    let spec = Spec { requests: Some(8), ..spec };
    let question = Question { max_regression: Some(0.1), ..Question::default() };
    let outcome = |seed: u64| {
        let engine = |slowdown| [slowed(profile("ollama-l40s"), slowdown)];
        let sides = [(1.0, seed), (slowdown, !seed)];
        let files =
            sides.map(|(factor, seed)| Machine::new(&engine(factor), noise, seed).bench(&spec));
        answer(files, &question).gate.unwrap().outcome
    };
    let outcomes: Vec<_> = (0..SEEDS).map(outcome).collect();
    let shares = [Outcome::Passed, Outcome::Regressed]
        .map(|wanted| share_of_seeds(SEEDS, |seed| outcomes[seed as usize] == wanted));
    println!("{shares:?}: {slowdown} times, {levels:?}, {repeats} repeats, {noise:?}");
    shares
}

#[test]
fn a_gate_hardly_ever_fails_an_equal_engine_and_passes_it_where_the_noise_allows() {
    let (many, run) =
        (&[1, 2, 3, 4, 5, 6, 7, 8], |each_run| Noise { each_run, ..Noise::default() });
    for (levels, repeats, noise, least_passed) in [
        (&[4][..], 3, run(0.02), 0.9),
        (many, 3, run(0.04), 0.9),
        (&[1, 2, 4], 10, run(0.08), 0.9),
        (many, 2, run(0.3), 0.0),
        (many, 3, Noise { each_repeat: 0.2, ..run(0.02) }, 0.0),
        (many, 3, Noise { stalls: 0.15, ..run(0.02) }, 0.0),
    ] {
        let [passed, failed] = gate_shares(1.0, levels, repeats, noise);
        assert!(passed >= least_passed && failed <= 0.02);
    }
}

#[test]
fn a_gate_hardly_ever_passes_a_regression_and_fails_it_where_the_noise_allows() {
    for (slowdown, each_run, least_failed) in
        [(1.3, 0.02, 0.95), (2.0, 0.1, 0.85), (1.15, 0.05, 0.0), (1.15, 0.3, 0.0)]
    {
        let noise = Noise { each_run, ..Noise::default() };
        let [passed, failed] = gate_shares(slowdown, &[1, 2, 4], 3, noise);
        assert!(passed <= 0.05 && failed >= least_failed);
    }
}

#[test]
fn a_real_crossing_is_found_between_levels_that_were_asked_for() {
    let engines = [profile("llamacpp-4090"), profile("vllm-l40s")];
    let spec = spec(2, Load::Concurrency(vec![1, 32]), ["16", "32"], 3);
    let noise = Noise { each_run: 0.01, ..Noise::default() };
    assert_eq!(
        found(&summary([Machine::new(&engines, noise, 0).bench(&spec)]), "crossing"),
        ["The lead changes hands: 0 is faster at concurrency 1, and 1 at 32."]
    );
}

#[test]
fn each_targets_sweep_stops_two_levels_past_its_plateau() {
    let engines = ["ollama-l40s", "llamacpp-4090", "vllm-4090"].map(profile);
    let levels = Load::Concurrency(vec![1, 2, 4, 8, 16, 32, 64]);
    let spec = Spec { stops_at_plateau: true, ..spec(3, levels, ["16", "64"], 2) };
    let summary = summary([Machine::new(&engines, Noise::default(), 0).bench(&spec)]);
    let last = summary.targets.iter().map(|target| target.points.last().unwrap());
    let last: Vec<_> =
        last.map(|point| (point.concurrency.unwrap(), point.repeats.len())).collect();
    assert_eq!(last, [(4, 2), (32, 2), (64, 2)]);
    assert!(found(&summary, "one_at_a_time")[0].starts_with("0 serves one request at a time"));
    assert!(found(&summary, "plateau")[0].starts_with("1 plateaus at concurrency 8:"));
}

#[test]
fn a_searched_rate_holds_for_a_run_ten_times_as_long_and_is_not_far_too_low() {
    let cases: [(&[&str], [&str; 2], u32); 7] = [
        (&["llamacpp-4090"], ["64", "8"], 500),
        (&["llamacpp-4090"], ["64", "8"], 50),
        (&["llamacpp-4090"], ["lognormal:1500", "lognormal:30"], 500),
        (&["ollama-l40s"], ["256", "lognormal:12"], 500),
        (&["vllm-4090"], ["512", "32"], 500),
        (&["vllm-4090"], ["64", "400"], 100),
        (&["llamacpp-4090", "llamacpp-l40s"], ["256", "lognormal:16"], 300),
    ];
    let mut attainments = Vec::new();
    for (names, lengths, requests) in cases {
        let engines: Vec<_> = names.iter().copied().map(profile).collect();
        let bench = |load, requests, seed| {
            let spec = Spec { requests: Some(requests), ..spec(1, load, lengths, 1) };
            let machine = Machine::new(&engines, Noise::default(), seed);
            Machine { has_gateway: engines.len() > 1, ..machine }.bench(&spec)
        };
        let attainment = |rate: f64, requests, seed: u64| {
            let run = &bench(Load::Rate(vec![rate]), requests, !seed).runs[0];
            let met = run.requests.iter().filter(|sample| !sample.misses(Slo::default()));
            met.count() as f64 / f64::from(requests)
        };
        let search = |seed| bench(Load::Search, requests, seed).searches[0].held.unwrap();
        let rates: Vec<_> = (0..15).map(search).collect();
        let longer = (0..).zip(&rates).map(|(seed, rate)| attainment(*rate, 10 * requests, seed));
        attainments.extend(longer);
        let typical = median(rates.iter().copied());
        println!("{typical} requests a second: {names:?}, {lengths:?}, {requests} requests");
        assert!(attainment(1.6 * typical, 5000, 0) < 0.99);
    }
    // The long run is a sample too, so a rate just inside the limit can fall a little short.
    let short: Vec<_> = attainments.iter().filter(|share| **share < 0.99).collect();
    println!("Of {}, these fell short: {short:?}", attainments.len());
    assert!(short.len() * 20 < attainments.len() && short.iter().all(|share| **share > 0.98));
}

#[test]
fn a_search_finds_the_capacity_of_a_target_so_fast_that_a_whole_run_fits_in_the_slo() {
    let engine = Profile {
        base_ms: 100.0,
        per_sequence_ms: 0.0,
        per_1k_context_ms: 0.0,
        prefill_tokens_per_s: 1e9,
        slots: 30,
        ..profile("vllm-4090")
    };
    let spec = spec(1, Load::Search, ["16", "1"], 1);
    for seed in 0..20 {
        let results = Machine::new(&[engine], Noise::default(), seed).bench(&spec);
        // Thirty at a time, for a tenth of a second each.
        let rate = results.searches[0].held.unwrap();
        assert!((220.0..300.0).contains(&rate), "{rate}");
    }
}

#[test]
fn a_short_run_above_capacity_is_seen_to_fall_behind_though_it_meets_the_slo() {
    let spec =
        Spec { requests: Some(500), ..spec(1, Load::Rate(vec![40.0, 69.0]), ["64", "8"], 3) };
    let machine = Machine::new(&[profile("llamacpp-4090")], Noise::default(), 0);
    let summary = summary([machine.bench(&spec)]);
    assert_eq!(found(&summary, "queue_grows"), ["0 falls behind at 69 req/s: its queue grows."]);
    assert!(summary.targets[0].points[1].figures.slo_attainment > Some(0.99));
}
