use tailwise_core::{Endpoint, Policy};
use tailwise_scheduler::*;

use crate::fleet::{Fleet, model, rules};

fn serving(policy: Policy, models: &[ServedModel]) -> Fleet {
    Fleet::of(
        rules(policy),
        models.iter().map(|model| (Capacity::default(), model.clone())).collect(),
    )
}

fn context(tokens: u32) -> ServedModel {
    ServedModel { context: Context::Known(tokens), ..model() }
}

#[test]
fn the_output_limit_is_a_preference_and_only_the_prompt_must_fit() {
    for &policy in Policy::ALL {
        let mut fleet = serving(policy, &[context(1000), context(2000)]);
        for limit in [101, 101, 32_000, 32_000] {
            let request = Request { max_output: Some(limit), ..fleet.request(900) };
            assert_eq!(fleet.serve(request), 1, "{policy}");
        }
        let ticket = fleet.send(2001);
        assert_eq!(fleet.refusal(ticket), Refusal::Context { context: 2000 });
        let request = Request { allows_truncation: true, ..fleet.request(5000) };
        fleet.serve(request);
    }
}

#[test]
fn an_uncertain_count_goes_to_an_engine_that_refuses_before_one_that_truncates() {
    let text = "word ".repeat(1000);
    let mut unlimited = serving(Policy::Slo, &[model()]);
    let ticket = unlimited.submit(unlimited.chat(&[("user", &text)]));
    let estimate = unlimited.decision(ticket).unwrap().unwrap().prediction.prompt_tokens;
    let just_enough = estimate.max(1000) + 1;

    let truncating = ServedModel { truncates: true, ..context(just_enough) };
    let mut both = serving(Policy::RoundRobin, &[truncating.clone(), context(just_enough)]);
    assert_eq!([0; 3].map(|_| both.serve(both.chat(&[("user", &text)]))), [1; 3]);
    let mut alone = serving(Policy::Slo, &[truncating]);
    assert_eq!(alone.serve(alone.chat(&[("user", &text)])), 0);
}

#[test]
fn an_estimate_far_over_every_context_still_goes_to_the_longest() {
    let digits = "1".repeat(20_000);
    let mut fleet = serving(Policy::RoundRobin, &[context(1000), context(2000), context(500)]);
    assert_eq!([0; 3].map(|_| fleet.serve(fleet.chat(&[("user", &digits)]))), [1; 3]);
}

#[test]
fn an_overflow_rules_out_every_backend_that_is_no_longer() {
    let mut fleet = serving(Policy::RoundRobin, &[context(1000), context(1000), model()]);
    let ticket = fleet.send(900);
    assert_eq!(fleet.backend(ticket), Some(0));
    fleet.fail(ticket, Failure::Lacks(Lack::Context(1000)));
    assert_eq!(fleet.backend(ticket), Some(2));
}

#[test]
fn a_request_that_only_a_down_backend_fits_is_not_called_too_long() {
    let mut fleet = serving(Policy::Slo, &[context(1000), context(2000)]);
    fleet.scheduler.probe_failed(fleet.now, BackendId(1));
    let ticket = fleet.send(1500);
    assert_eq!(fleet.refusal(ticket), Refusal::NoBackend);
}

#[test]
fn token_ids_avoid_engines_that_take_only_text() {
    let text_only = ServedModel { text_prompts_only: true, ..model() };
    let completion =
        |fleet: &mut Fleet| Request { endpoint: Endpoint::Completions, ..fleet.request(10) };
    let mut both = serving(Policy::RoundRobin, &[text_only.clone(), model()]);
    let request = completion(&mut both);
    assert_eq!(both.serve(request), 1);
    let mut alone = serving(Policy::RoundRobin, &[text_only]);
    let request = completion(&mut alone);
    let ticket = alone.submit(request);
    assert_eq!(alone.refusal(ticket), Refusal::PromptForm);
}

#[test]
fn an_endpoint_that_was_refused_is_avoided_and_the_others_are_not() {
    let mut fleet = serving(Policy::RoundRobin, &[model(), model()]);
    let embedding = Request { endpoint: Endpoint::Embeddings, ..fleet.request(10) };
    let ticket = fleet.submit(embedding.clone());
    fleet.fail(ticket, Failure::Lacks(Lack::Endpoint(Endpoint::Embeddings)));
    fleet.finish(ticket);
    assert_eq!([0; 3].map(|_| fleet.serve(embedding.clone())), [1; 3]);
    let chat = fleet.request(10);
    assert_eq!(fleet.serve(chat), 0);
}
