//! Load is counted on every path, from dispatch, and no policy herds.

use crate::support::*;

const ROOMY: &str = "backends.a.slots = 64\nbackends.b.slots = 64\nbackends.c.slots = 64\n";

fn start(policy: &str, more: &str) -> ([Mock; 3], Gateway) {
    // A target so loose that no pause of this machine's makes a backend look late.
    let flags = &format!("--policy {policy} --slo ttft=10m,tpot=off");
    let mocks = Mock::fleet(["a", "b", "c"]);
    let gateway = Setup { flags, ..Setup::new(&mocks, &format!("{ROOMY}{more}")) }.start();
    (mocks, gateway)
}

fn shares<'a>(backends: impl Iterator<Item = &'a str> + Clone) -> [usize; 3] {
    ["a", "b", "c"].map(|name| backends.clone().filter(|it| *it == name).count())
}

/// Where requests go while none of them gets an answer.
fn burst(gateway: &Gateway, gate: &Gate, requests: Vec<Request>) -> [usize; 3] {
    let mut clients: Vec<_> = requests.iter().map(|request| gateway.open(request)).collect();
    let calls: Vec<_> = clients.iter().map(|_| gate.next()).collect();
    assert_eq!(gateway.metric("backend_in_flight"), calls.len() as f64);
    let spread = shares(calls.iter().map(|call| call.backend));
    // A refusal teaches no speed, so the backends stay alike. This one is not tried again as a chat.
    calls.into_iter().for_each(|call| call.reply(413, "{}"));
    clients.iter_mut().for_each(|client| assert_eq!(client.finish().status, 413));
    gateway.wait_for_metric("backend_in_flight", 0);
    spread
}

#[test]
fn many_calls_with_one_prefix_use_every_backend_on_every_endpoint() {
    for policy in ["slo", "prefix"] {
        let (mocks, gateway) = start(policy, "");
        let (gate, text) = (Gate::on(&mocks), &words(0, 300));
        let others = [embedding(json!(text)), rerank(text), response(text), message(text)];
        for request in [stream(text), completion(json!(text))].into_iter().chain(others) {
            let spread = burst(&gateway, &gate, vec![request; 64]);
            assert!(spread.iter().all(|share| *share >= 10), "{policy}: {spread:?}");
        }
    }
}

#[test]
fn a_burst_spreads_evenly_before_any_reply_has_begun() {
    for policy in ["slo", "prefix", "round-robin"] {
        let (mocks, gateway) = start(policy, "");
        let requests = (0..30).map(|topic| stream(&words(topic, 50))).collect();
        let spread = burst(&gateway, &Gate::on(&mocks), requests);
        assert!(spread.iter().all(|share| (7..=13).contains(share)), "{policy}: {spread:?}");
    }
}

#[test]
fn one_backends_overload_does_not_move_a_conversation_that_is_warm_on_another() {
    for policy in ["slo", "prefix"] {
        let (mocks, gateway) = start(policy, "models.only_a.backends.a = 'other'");
        let gate = Gate::on(&mocks[..1]);
        let _held: Vec<_> = (0..40)
            .map(|_| (gateway.open(&stream("Hi").with("model", "only_a")), gate.next()))
            .collect();
        mocks[0].answer(Call::ok);
        let call = |topic| gateway.call(&stream(&words(topic, 2000))).served_by();
        let homes = [0, 1].map(call);
        assert!(homes.iter().all(|home| home != "a"), "{policy}");
        for topic in [1, 1, 0, 1, 0, 0] {
            assert_eq!(call(topic), homes[topic], "{policy}");
        }
    }
}

#[test]
fn equal_backends_keep_equal_shares_through_refusals_and_disconnects() {
    let (mocks, gateway) = start("least-requests", "");
    let (gate, mut used) = (Gate::on(&mocks), Vec::new());
    for turn in 0..36 {
        let (mut client, call) = (gateway.open(&stream("Hi")), gate.next());
        used.push(call.backend);
        // A miscount on any of these paths would then always hit the same backend.
        match call.backend {
            "a" => call.ok(),
            "b" => call.reply(400, "{}"),
            _ => client = Client::connect(gateway.api),
        }
        gateway.wait_for_metric("requests_total", turn + 1);
        drop(client);
    }
    for window in used.chunks(9) {
        assert_eq!(shares(window.iter().copied()), [3; 3], "{used:?}");
    }
}

#[test]
fn models_that_take_turns_each_use_every_backend() {
    let members = "backends = { a = 'm', b = 'm', c = 'm' }";
    let config = ["x", "y", "z"].map(|name| format!("models.{name}.{members}\n")).concat();
    for policy in ["prefix", "least-requests", "round-robin"] {
        let (_mocks, gateway) = start(policy, &config);
        let call = |turn: usize| {
            gateway.wait_for_metric("backend_in_flight", 0);
            gateway
                .call(&chat(&words(turn, 50)).with("model", ["x", "y", "z"][turn % 3]))
                .served_by()
        };
        let used: Vec<_> = (0..9).map(call).collect();
        for model in 0..3 {
            let spread = shares(used[model..].iter().step_by(3).map(String::as_str));
            assert_eq!(spread, [1; 3], "{policy}: {used:?}");
        }
    }
}

#[test]
fn probes_and_load_reports_leave_the_count_of_running_streams_alone() {
    let mocks = [Mock::new("a", Face::Vllm)];
    mocks[0].page("/metrics", 200, "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n");
    let (gateway, gate) = (Gateway::over(&mocks, "backends.a.slots = 10"), Gate::on(&mocks));
    let _held = [(); 10].map(|()| (gateway.open(&stream("Hi")), gate.next()));
    let _eleventh = gateway.open(&stream("Hi"));
    let scrapes = mocks[0].hits("/metrics");
    wait_until("it has reported no load", || mocks[0].hits("/metrics") > scrapes);
    let probes = mocks[0].hits("/health");
    wait_until("it has been probed", || mocks[0].hits("/health") > probes);
    assert_eq!(["backend_in_flight", "queued_requests"].map(|it| gateway.metric(it)), [10.0, 1.0]);
}

#[test]
fn a_burst_spreads_while_every_backend_is_in_a_long_prefill() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let (gateway, gate) =
        (Setup { flags: "", ..Setup::new(&mocks, ROOMY) }.start(), Gate::on(&mocks));
    let send = |topic| (gateway.open(&stream(&words(topic, 50))), gate.next());
    let _early: Vec<_> = (0..7).map(send).collect();
    // Past the default target for the first token, so that every backend looks late.
    pause(2500);
    let late: Vec<_> = (7..30).map(send).collect();
    let spread = shares(late.iter().map(|(_, call)| call.backend));
    assert!(spread.iter().all(|share| *share >= 3), "{spread:?}");
}
