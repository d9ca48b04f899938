//! A fleet with room to spare loses nothing to the `slo` policy, even if it is unlike a GPU.

use std::time::Duration;

use tailwise_core::{OnOverload, Policy, Slo};

use crate::toy::{Case, TOY, Toy};

fn case(toy: Toy, ttft_ms: u64, tpot_ms: u64, rate: f64, output_tokens: (u32, u32)) -> Case {
    let [ttft, tpot] = [ttft_ms, tpot_ms].map(|millis| Some(Duration::from_millis(millis)));
    Case { toy, slo: Slo { ttft, tpot, ..Slo::default() }, rate, streams: true, output_tokens }
}

/// Each run includes its cold start, in which `slo` may hold or turn away a few.
#[track_caller]
fn assert_holds(case: Case) {
    for (policy, on_overload) in [
        (Policy::LeastRequests, OnOverload::Defer),
        (Policy::Slo, OnOverload::Defer),
        (Policy::Slo, OnOverload::Reject),
    ] {
        let runs = [0, 1, 2, 3, 4, 5, 6, 7].map(|seed| case.attainment(policy, on_overload, seed));
        assert!(runs.iter().sum::<f64>() / 8.0 >= 0.98, "{policy}, {on_overload}: {runs:?}");
    }
}

#[test]
fn when_one_stream_alone_takes_most_of_the_tpot_target() {
    let toy = Toy { delay: (0.07, 0.07), step: 0.038, per_stream: 3e-4, ..TOY };
    assert_holds(case(toy, 1000, 50, 10.0, (40, 80)));
}

#[test]
fn when_prefills_run_side_by_side() {
    let toy = Toy { per_prompt_token: 5e-4, prefills_overlap: true, ..TOY };
    assert_holds(case(toy, 1000, 50, 9.0, (10, 50)));
}

#[test]
fn when_some_or_all_replies_are_buffered_until_their_end() {
    for buffered in [0.3, 1.0] {
        assert_holds(case(Toy { buffered, ..TOY }, 3000, 50, 8.0, (10, 100)));
    }
}

#[test]
fn when_first_tokens_come_after_a_pause_of_any_length() {
    let toy = Toy { delay: (0.05, 1.5), prefills_overlap: true, ..TOY };
    assert_holds(case(toy, 3000, 50, 10.0, (10, 100)));
}

#[test]
fn when_a_first_token_comes_sooner_than_a_step() {
    let toy = Toy { delay: (0.005, 0.005), step: 0.06, per_stream: 1e-3, ..TOY };
    assert_holds(case(toy, 1000, 100, 8.0, (20, 60)));
}

#[test]
fn when_steps_pass_a_tpot_target_that_no_request_is_judged_by() {
    let toy = Toy { step: 0.06, per_stream: 4e-3, ..TOY };
    let slo = Slo { e2e: Some(Duration::from_secs(10)), ..Slo::default() };
    assert_holds(Case { toy, slo, rate: 7.0, streams: false, output_tokens: (15, 35) });
}

#[test]
fn when_the_delay_is_noisy() {
    let toy = Toy { delay: (0.3, 0.9), per_prompt_token: 0.0, prefills_overlap: true, ..TOY };
    assert_holds(case(toy, 1000, 50, 5.0, (10, 50)));
}
