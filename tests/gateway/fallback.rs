//! A model's fallback answers only while the model has no backend.

use crate::support::*;

const MODELS: &str = "models.big = { backends.a = 'large', fallback = 'small' }\n\
                      models.small.backends.b = 'little'\n";

fn big() -> Request {
    chat("Hi").with("model", "big")
}

#[test]
fn it_answers_under_its_own_name_until_the_model_is_back() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, MODELS);
    mocks[1].answer(|call| call.reply(200, r#"{"model":"little","choices":[]}"#));
    assert_eq!(gateway.call(&big()).served_by(), "a");

    mocks[0].page("/v1/models", 503, "{}");
    gateway.wait_for_metric("backend_up backend=a", 0);
    let reply = gateway.call(&big());
    assert_eq!([&*reply.served_by(), reply.json()["model"].as_str().unwrap()], ["b", "small"]);
    assert_eq!(mocks[1].posts()[0].json()["model"], "little");

    mocks[0].page("/v1/models", 200, "{}");
    gateway.wait_for_fleet();
    assert_eq!(gateway.call(&big()).served_by(), "a");
    assert_eq!(gateway.column("model", 3), json!(["big", "small", "big"]));
    assert_eq!(gateway.metric("fallbacks_total model=big"), 1.0);
}

#[test]
fn it_makes_a_failure_good_but_takes_no_overflow_and_no_bad_request() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, MODELS);
    for status in [400, 503] {
        mocks[0].answer(move |call| call.reply(status, "{}"));
        assert_eq!(gateway.call(&big()).status, status);
    }
    assert!(mocks[1].posts().is_empty());
    mocks[0].answer(|call| call.reply(500, "{}"));
    assert_eq!(gateway.call(&big()).served_by(), "b");
}

#[test]
fn it_serves_a_model_that_never_came_up_but_no_tenant_that_may_not_use_it() {
    let mocks = [Mock::closed("a", Face::Generic), Mock::new("b", Face::Generic)];
    let tenants = "tenants.t.keys = ['t']\ntenants.u = { keys = ['u'], models = ['big'] }";
    let gateway = Setup::new(&mocks, &format!("{MODELS}{tenants}")).start_without_waiting();
    gateway.wait_for_metric("backend_up backend=b", 1);
    gateway.call(&big().key("u")).assert_error(503, "no_backend");
    assert_eq!(gateway.call(&big().key("t")).served_by(), "b");
}

#[test]
fn models_that_fall_back_on_each_other_do_not_loop() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &format!("{MODELS}models.small.fallback = 'big'"));
    mocks.iter().for_each(|mock| mock.answer(|call| call.reply(500, "{}")));
    gateway.call(&big()).assert_error(502, "backend_error");
    assert_eq!(mocks.each_ref().map(|mock| mock.hits(CHAT)), [1, 1]);
    let record = &gateway.records(1)[0];
    assert_eq!(json!([record["model"], record["backend"]]), json!(["small", "b"]));
}

#[test]
fn a_response_that_it_gave_can_be_continued_under_the_first_models_name() {
    let mocks = [Mock::closed("a", Face::Generic), Mock::new("b", Face::Generic)];
    let gateway = Setup::new(&mocks, MODELS).start_without_waiting();
    gateway.wait_for_metric("backend_up backend=b", 1);
    mocks[1].answer(|call| call.reply(200, r#"{"id":"resp_1","status":"completed"}"#));
    let first = response("Hi").with("model", "big");
    for request in [first.clone(), first.with("previous_response_id", "resp_1")] {
        assert_eq!(gateway.call(&request).served_by(), "b");
    }
}

#[test]
fn it_is_spread_over_the_arms_of_its_experiment_and_needs_only_one() {
    let (a, b) = (Mock::new("a", Face::Generic), Mock::new("b", Face::Generic));
    let mocks = [a, b, Mock::closed("c", Face::Generic)];
    let big_model = format!("models.big = {{ backends.c = 'large', fallback = '{MODEL}' }}");
    let gateway = Setup::new(&mocks, &format!("{big_model}\n{A_B}")).start_without_waiting();
    gateway.wait_for_metric("backend_up", 2);
    let routes = |model: &str| -> Vec<_> {
        (0..16).map(|it| gateway.call(&turn(it).with("model", model)).served_by()).collect()
    };
    assert_eq!(routes("big"), routes(MODEL));
    mocks[0].answer(|call| call.reply(500, "{}"));
    assert_eq!(routes("big"), ["b"; 16]);
    assert_eq!(gateway.metric("fallbacks_total model=big"), 32.0);
}

#[test]
fn it_may_be_on_the_server_that_failed_the_model() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, &MODELS.replace("backends.b", "backends.a"));
    mocks[0].answer(|call| {
        if call.seen.json()["model"] == "large" { call.reply(500, "{}") } else { call.ok() }
    });
    assert!((0..12).all(|_| gateway.call(&big()).status == 200));
    assert_eq!(gateway.column("model", 12), json!(vec!["small"; 12]));
    let health = || gateway.admin_json("/api/backends").to_string();
    assert!(!health().contains("ejected") && !health().contains("warming_up"), "{}", health());
    mocks[0].answer(|call| call.reply(500, "{}"));
    assert!((0..40).any(|_| gateway.call(&big()).status != 200 && health().contains("ejected")));
}

#[test]
fn a_server_that_broke_is_not_asked_for_it_and_one_that_erred_only_last() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &format!("{MODELS}models.small.backends.a = 'little'"));
    mocks[0].answer(|call| call.reply(500, "{}"));
    assert_eq!((&*gateway.call(&big()).served_by(), mocks[0].hits(CHAT)), ("b", 1));
    mocks[0].answer(|call| call.reply(200, "<html>"));
    mocks[1].answer(|call| call.reply(500, "{}"));
    gateway.call(&big()).assert_error(502, "backend_error");
    assert!(mocks[0].posts().iter().all(|post| post.json()["model"] == "large"));
}

#[test]
fn its_lack_of_a_route_is_not_blamed_on_the_client() {
    let mocks = [Mock::closed("a", Face::Generic), Mock::new("b", Face::Generic)];
    let gateway = Setup::new(&mocks, MODELS).start_without_waiting();
    gateway.wait_for_metric("backend_up backend=b", 1);
    mocks[1].answer(|call| call.reply(404, "{}"));
    gateway.call(&response("Hi").with("model", "big")).assert_error(503, "no_backend");
}
