use std::time::Duration;

use tailwise_core::{OnOverload, Outcome, Policy, Priority, Slo};
use tailwise_scheduler::{Share, TenantRules};
use tailwise_sim::{Results, Scenario, Tenant, capacity};
use tailwise_workload::{Pattern, Trace};

use crate::{scenario, share};

const SECONDS: f64 = 100.0;

fn tenant(pattern: Pattern, rate: f64, seed: u64) -> Tenant {
    Tenant::new(Trace::generate(pattern, (rate * SECONDS) as usize, seed).at_rate(rate))
}

fn with_share(tenant: Tenant, weight: f64, priority: Priority) -> Tenant {
    Tenant { rules: TenantRules { share: Share { weight, priority }, ..tenant.rules }, ..tenant }
}

/// Each tenant's part of the tokens whose service began while all of them were sending.
fn served_shares(results: &Results, tenants: usize) -> Vec<f64> {
    let mut tokens = vec![0.0; tenants];
    for fate in results.fates.iter().filter(|fate| fate.outcome == Outcome::Ok) {
        if (10.0..SECONDS).contains(&(fate.arrived + fate.held).as_secs_f64()) {
            tokens[fate.tenant] += f64::from(fate.prompt_tokens + fate.output_tokens);
        }
    }
    tokens.iter().map(|own| own / tokens.iter().sum::<f64>()).collect()
}

#[test]
fn a_flood_of_ten_times_the_capacity_leaves_a_quiet_tenant_inside_its_slo() {
    const CALM: Duration = Duration::from_secs(20);
    for (seed, (fleet, pattern, on_overload)) in (0..).zip([
        ("mixed", Pattern::NoReuse, OnOverload::Defer),
        ("mixed", Pattern::Agent, OnOverload::Defer),
        ("uniform", Pattern::Chat, OnOverload::Defer),
        ("mixed", Pattern::Chat, OnOverload::Reject),
    ]) {
        let mut fleet = Scenario { seed, ..scenario(fleet) };
        let sustainable = capacity(&fleet, &Trace::generate(pattern, 1200, seed), 15.0).unwrap();
        // The flood fills the gateway's queue too.
        (fleet.settings.max_queue, fleet.warm_up) = (2000, 60);
        let mut flood = tenant(pattern, 10.0 * sustainable, seed);
        flood.on_overload = Some(on_overload);
        flood.trace.calls.iter_mut().for_each(|call| call.at += CALM);
        let quiet = Tenant::new(Trace::generate(Pattern::NoReuse, 360, seed + 100).at_rate(3.0));
        let results = fleet.run_tenants(&[flood, quiet]).unwrap();
        let (flood, quiet) = (results.of_tenant(0), results.of_tenant(1));
        let case = format!("{pattern:?} {on_overload} at 10 x {sustainable:.1}");
        println!("{case}: {:.3} for the quiet tenant", quiet.attainment());
        assert!(quiet.attainment() >= 0.99, "{case}: {}", quiet.attainment());
        let served = share(&flood.fates, |fate| fate.outcome == Outcome::Ok);
        assert!((0.05..0.5).contains(&served), "{case}: {served} of the flood was served");
    }
}

#[test]
fn service_follows_weights_in_tokens_whatever_the_size_of_requests() {
    let weights = [1.0, 2.0, 5.0];
    for (policy, on_overload) in [
        (Policy::Slo, OnOverload::Defer),
        (Policy::Slo, OnOverload::Reject),
        (Policy::LeastRequests, OnOverload::Defer),
    ] {
        let mut fleet = Scenario { on_overload, ..scenario("mixed") };
        fleet.rules.policy = policy;
        if policy != Policy::Slo {
            // Without slots, the other policies send everything on at once.
            fleet.fleet.drain(..3);
        }
        let mut tenants = [(1, 15.0), (2, 35.0), (3, 80.0)]
            .map(|(seed, rate)| tenant(Pattern::NoReuse, rate, seed));
        for call in &mut tenants[0].trace.calls {
            call.input_tokens = (call.input_tokens * 3).min(14_000);
        }
        tenants[1].trace.calls.iter_mut().for_each(|call| call.output_tokens *= 2);
        let tenants: Vec<_> = (tenants.into_iter().zip(weights))
            .map(|(tenant, weight)| with_share(tenant, weight, Priority::Interactive))
            .collect();
        let shares = served_shares(&fleet.run_tenants(&tenants).unwrap(), 3);
        println!("{policy} {on_overload}: {shares:.3?}");
        for (share, weight) in shares.iter().zip(weights) {
            assert!((share * 8.0 / weight - 1.0).abs() < 0.1, "{policy} {on_overload}: {shares:?}");
        }
    }
}

#[test]
fn batch_yields_to_interactive_and_keeps_a_tenth() {
    let batch = || with_share(tenant(Pattern::NoReuse, 40.0, 1), 100.0, Priority::Batch);
    let results =
        scenario("mixed").run_tenants(&[batch(), tenant(Pattern::NoReuse, 8.0, 2)]).unwrap();
    let attainment = results.of_tenant(1).attainment();
    assert!(attainment >= 0.99, "{attainment}");
    assert!(served_shares(&results, 2)[0] > 0.3);

    let flood = tenant(Pattern::NoReuse, 60.0, 2);
    let shares = served_shares(&scenario("mixed").run_tenants(&[batch(), flood]).unwrap(), 2);
    assert!((0.08..0.13).contains(&shares[0]), "{shares:?}");
}

#[test]
fn a_tenant_with_a_tighter_slo_gets_it_beside_a_flood() {
    let fleet = scenario("uniform");
    let tight = Slo { tpot: Some(Duration::from_millis(30)), ..fleet.rules.slo };
    let inside_tight_slo = |slo: Option<Slo>| {
        let own = Tenant { slo, ..tenant(Pattern::Chat, 3.0, 2) };
        let results = fleet.run_tenants(&[tenant(Pattern::NoReuse, 60.0, 1), own]).unwrap();
        share(&results.of_tenant(1).fates, |fate| fate.tpot <= tight.tpot)
    };
    let (with, without) = (inside_tight_slo(Some(tight)), inside_tight_slo(None));
    assert!(with >= 0.97 && without < 0.7, "{with} against {without}");
}

/// The median of several seeds, as one burst can decide a single run.
#[test]
fn splitting_the_same_traffic_among_tenants_costs_under_three_percent_of_capacity() {
    const RATE: f64 = 16.5;
    let attainment = |count: usize, rate: f64| {
        let of_seed = |seed| {
            let trace = Trace::generate(Pattern::Chat, 2000, seed).at_rate(rate);
            let part = |nth: usize| {
                let calls = trace.calls.iter().skip(nth).step_by(count).cloned().collect();
                Tenant::new(Trace { calls, ..trace.clone() })
            };
            let tenants: Vec<_> = (0..count).map(part).collect();
            Scenario { seed, ..scenario("mixed") }.run_tenants(&tenants).unwrap().attainment()
        };
        let mut attainments = [0, 1, 2, 3, 4].map(of_seed);
        attainments.sort_by(f64::total_cmp);
        attainments[2]
    };
    let alone = attainment(1, RATE);
    assert!(alone < 0.99, "the rate must be past the fleet's capacity: {alone}");
    for count in [2, 50] {
        let split = attainment(count, 0.97 * RATE);
        assert!(split > alone, "{count}: {split} against {alone}");
    }
}
