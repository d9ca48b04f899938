use crate::support::*;

#[test]
fn a_backend_that_is_down_at_start_joins_when_it_comes_up() {
    let mocks = [Mock::closed("a", Face::Vllm)];
    let gateway = Setup::new(&mocks, "").start_without_waiting();
    assert_eq!(gateway.call(&Request::get("/health")).status, 200);
    for request in [Request::get("/ready"), chat("Hi")] {
        gateway.call(&request).assert_error(503, "no_backend");
    }
    mocks[0].open();
    wait_until("it is ready", || gateway.call(&Request::get("/ready")).status == 200);
    assert_eq!(gateway.call(&chat("Hi")).served_by(), "a");
    assert_eq!(gateway.column("engine", 2), json!([null, "vllm"]));
}

#[test]
fn a_backend_that_says_it_is_not_ready_gets_nothing_until_it_is() {
    let mocks = [Mock::new("a", Face::LlamaCpp), Mock::new("b", Face::Generic)];
    let gateway = Gateway::over(&mocks, "");
    mocks[0].page("/health", 503, "{}");
    gateway.wait_for_metric("backend_up backend=a", 0);
    assert_eq!([(); 3].map(|()| gateway.call(&chat("Hi")).served_by()), ["b"; 3]);
    mocks[0].page("/health", 200, "{}");
    wait_until("it serves again", || gateway.call(&chat("Hi")).served_by() == "a");
}

#[test]
fn failing_requests_eject_a_backend_whose_probes_pass_and_a_success_brings_it_back() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| call.reply(500, "{}"));
    for _ in 0..30 {
        assert_eq!(gateway.call(&chat("Hi")).served_by(), "b");
    }
    assert_eq!(gateway.metric("backend_up backend=a"), 0.0);
    // Three faults eject it. On a slow machine a few trials may follow.
    assert!((3..8).contains(&mocks[0].hits(CHAT)));
    mocks[0].answer(Call::ok);
    wait_until("it serves again", || gateway.call(&chat("Hi")).served_by() == "a");
    gateway.wait_for_metric("backend_up backend=a", 1);
}

#[test]
fn busy_is_not_dead() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    for status in [429, 503].repeat(5) {
        mocks[0].answer(move |call| call.reply(status, "{}"));
        gateway.call(&chat("Hi")).assert_error(503, "overloaded");
    }
    assert_eq!(gateway.metric("backend_up"), 1.0);
    mocks[0].answer(Call::ok);
    assert_eq!(gateway.call(&chat("Hi")).served_by(), "a");
}

#[test]
fn stalled_probes_count_only_against_a_backend_whose_tokens_do_not_flow() {
    let mocks = [Mock::new("a", Face::LlamaCpp), Mock::new("b", Face::LlamaCpp)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    let mut call = gate.next();
    call.begin(&token("one"));
    mocks.iter().for_each(|mock| mock.stall("/health"));
    let busy = mocks.iter().find(|mock| mock.name == call.backend).unwrap();
    let probes = busy.hits("/health");
    wait_until("two probes of each have timed out", || {
        pause(40);
        call.send(&token("a"))
            && busy.hits("/health") >= probes + 3
            && gateway.metric("backend_up") < 2.0
    });
    assert_eq!(gateway.metric(&format!("backend_up backend={}", busy.name)), 1.0);
    assert_eq!(gateway.metric("backend_in_flight"), 1.0);
    call.finish();
    client.finish().served_by();
}

#[test]
fn load_reports_are_used_if_they_come_and_nothing_depends_on_them() {
    let mocks = ["good", "hanging", "missing", "renamed"].map(|name| Mock::new(name, Face::Vllm));
    mocks[2].page("/metrics", 404, "");
    mocks[3].page("/metrics", 200, "vllm:other 1\n");
    let asleep = Mock::new("asleep", Face::LlamaCpp);
    asleep.page(
        "/props",
        200,
        capture("llamacpp/props.json").replace("sleeping\":false", "sleeping\":true"),
    );
    let gateway = Gateway::over(&mocks, &format!("backends.asleep.url = \"{}\"", asleep.url()));
    mocks[1].stall("/metrics");
    for mock in &mocks[1..] {
        gateway.process.wait_for(&format!("own count backend=\"{}\"", mock.name));
    }
    gateway.wait_for_metric("backend_outside_requests backend=good", 4);
    assert!(asleep.hits("/metrics") == 0 && asleep.posts().is_empty());
    let mut used = [(); 3].map(|()| gateway.call(&chat("Hi")).served_by());
    used.sort();
    assert_eq!(used, ["hanging", "missing", "renamed"]);
}

#[test]
fn each_backend_gets_its_own_key_on_probes_and_requests() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::Ollama)];
    let sandbox = Sandbox::new().env("A_KEY", "sk-a");
    sandbox.write("b.key", "sk-b\n");
    let config = "backends.a.api_key = \"env:A_KEY\"\nbackends.b.api_key = \"file:b.key\"";
    let gateway = Setup { sandbox, ..Setup::new(&mocks, config) }.start();
    for _ in &mocks {
        gateway.call(&chat("Hi").header("authorization", "Bearer sk-client")).served_by();
    }
    for mock in &mocks {
        assert_eq!(mock.posts().len(), 1);
        let bearer = format!("Bearer sk-{}", mock.name);
        assert!(mock.seen().iter().all(|seen| seen.head.header("authorization") == Some(&bearer)));
    }
}
