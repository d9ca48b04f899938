//! Agents in a closed loop, with prompts of full size, on engines that report no cache hits.

use std::ops::Range;
use std::time::Duration;

use tailwise_core::{Outcome, Policy};
use tailwise_emulator::Profile;
use tailwise_sim::{Agents, Results, Scenario, Tenant};
use tailwise_workload::{Conversations, Pattern, Trace};

use crate::{scenario, share};

const STEADY: Range<Duration> = Duration::from_secs(150)..Duration::from_secs(600);

/// Its memory holds about 22 of these agents.
fn fleet() -> Scenario {
    Scenario { reports_cached_tokens: false, warm_up: 0, ..with_ttft(scenario("h100"), 15) }
}

fn with_ttft(mut scenario: Scenario, seconds: u64) -> Scenario {
    scenario.rules.slo.ttft = Some(Duration::from_secs(seconds));
    scenario
}

fn agents(count: usize) -> Agents {
    Agents::new(count, Conversations::generate(300, 131_072, count as u64))
}

fn run(scenario: &Scenario, agents: Agents) -> Results {
    let results = scenario.run_tenants(&[Tenant::of_agents(agents)]).unwrap();
    assert_eq!((results.leaked, results.stray_decisions), (0, 0));
    results
}

fn without_holding(mut scenario: Scenario) -> Scenario {
    scenario.settings.max_hold = Duration::ZERO;
    scenario
}

fn same_work(count: usize) -> Agents {
    Agents { count, ..agents(0) }
}

#[test]
fn twice_the_agents_that_fit_keep_the_throughput_and_the_cache() {
    let peak = run(&fleet(), same_work(20)).throughput(STEADY);
    for names_sessions in [true, false] {
        let all = run(&fleet(), Agents { names_sessions, ..same_work(40) });
        let steady = all.during(STEADY);
        assert!(all.throughput(STEADY) >= 0.95 * peak, "{} of {peak}", all.throughput(STEADY));
        assert!(steady.cache_hit_rate() >= 0.85, "{}", steady.cache_hit_rate());
        assert!(steady.attainment() >= 0.93, "{}", steady.attainment());
        assert!(steady.ttft_quantile(0.5) < Duration::from_secs(1));
        assert!(all.ttft_quantile(1.0) < Duration::from_secs(240));
        assert_eq!(share(&all.fates, |fate| fate.outcome == Outcome::Ok), 1.0);
    }
    let collapsed = run(&without_holding(fleet()), same_work(40));
    assert!(collapsed.throughput(STEADY) < 0.75 * peak, "the case must be a hard one");
}

#[test]
fn at_no_number_of_agents_is_the_prefix_policy_ahead() {
    let mut prefix = fleet();
    prefix.rules.policy = Policy::Prefix;
    // While all fit, the two differ only by which conversations happen to share an engine.
    for (counts, least) in [(&[8, 12, 16][..], 0.98), (&[28], 1.1), (&[96], 1.2)] {
        let [ours, theirs] = [&fleet(), &prefix].map(|scenario| {
            counts.iter().map(|count| run(scenario, agents(*count)).throughput(STEADY)).sum::<f64>()
        });
        assert!(ours >= least * theirs, "{counts:?}: {ours} against {theirs}");
    }
}

#[test]
fn tools_that_take_very_different_times_and_unlike_engines_keep_the_cache_too() {
    let mut unlike = fleet();
    unlike.fleet[0] = Profile { kv_tokens: 200_000, ..unlike.fleet[0] };
    unlike.fleet[1] = Profile { prefill_tokens_per_s: 20_000.0, base_ms: 12.0, ..unlike.fleet[1] };
    let varied = Agents { pause_spread: 1.0, ..agents(32) };
    let [held, unheld] =
        [unlike.clone(), without_holding(unlike)].map(|scenario| run(&scenario, varied.clone()));
    assert!(
        held.during(STEADY).cache_hit_rate() >= 0.8,
        "{}",
        held.during(STEADY).cache_hit_rate()
    );
    let gain = held.throughput(STEADY) / unheld.throughput(STEADY);
    assert!(gain >= 1.2, "{gain}");
}

#[test]
fn short_chats_pass_while_agents_are_held() {
    let chats = Tenant::new(Trace::generate(Pattern::Chat, 600, 1).at_rate(1.0));
    let results = fleet().run_tenants(&[Tenant::of_agents(agents(40)), chats]).unwrap();
    let (turns, chats) = (results.of_tenant(0), results.of_tenant(1));
    assert!(turns.ttft_quantile(1.0) > Duration::from_secs(100), "none was held");
    assert!(turns.during(STEADY).cache_hit_rate() >= 0.8);
    assert!(chats.ttft_quantile(0.99) < Duration::from_secs(15));
    assert!(chats.ttft_quantile(0.5) < Duration::from_secs(1));
}

#[test]
fn a_tenant_with_a_few_agents_is_not_held_for_one_with_many() {
    let tenants = [48, 4].map(|count| Tenant::of_agents(agents(count)));
    let results = fleet().run_tenants(&tenants).unwrap().during(STEADY);
    assert!(results.of_tenant(0).ttft_quantile(1.0) > Duration::from_secs(100), "none was held");
    let longest = results.of_tenant(1).ttft_quantile(1.0);
    assert!(longest < Duration::from_secs(45), "{longest:?}");
}

#[test]
fn agents_of_a_tenant_with_a_cap_keep_the_cache() {
    let mut capped = Tenant::of_agents(agents(40));
    capped.rules.max_concurrency = Some(28);
    let results = fleet().run_tenants(&[capped]).unwrap();
    assert!(results.tenant_peaks[0] <= 28 && results.leaked == 0);
    assert!(results.during(STEADY).cache_hit_rate() >= 0.85);
}

#[test]
fn people_whose_conversations_outgrow_the_memory_are_not_held() {
    let people = Agents { pause: Duration::from_secs(90), pause_spread: 0.5, ..agents(40) };
    let results = run(&fleet(), people).during(STEADY);
    assert!(results.cache_hit_rate() < 0.7, "they must not fit: {}", results.cache_hit_rate());
    assert!(results.ttft_quantile(1.0) < Duration::from_secs(30));
}
