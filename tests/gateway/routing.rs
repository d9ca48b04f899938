//! Slots, the queue, and each policy as a client sees it.

use std::collections::BTreeMap;

use crate::support::*;

fn shares(backends: impl IntoIterator<Item = String>) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    backends.into_iter().for_each(|backend| *counts.entry(backend).or_default() += 1);
    counts.into_values().collect()
}

/// A turn of a conversation. All of them share a long system prompt.
fn turn(conversation: usize, turn: usize) -> Request {
    let message = |role, text| json!({"role": role, "content": text});
    let mut messages =
        vec![message("system", words(0, 1500)), message("user", words(conversation, 300))];
    for earlier in 0..turn {
        messages
            .extend([message("assistant", words(earlier, 4)), message("user", words(earlier, 40))]);
    }
    stream("").with("messages", messages).with("max_tokens", 4)
}

#[test]
fn slots_are_never_exceeded_and_never_idle_under_a_backlog() {
    for policy in ["slo", "prefix", "least-requests", "round-robin"] {
        // llama.cpp reports two slots.
        let mocks = [Mock::new("a", Face::LlamaCpp), Mock::new("b", Face::Generic)];
        // `slo` may wait for a backend that has seemed quicker, for a time that the target bounds.
        let flags = &format!("--policy {policy} --slo ttft=1s,tpot=off");
        let gateway = Setup { flags, ..Setup::new(&mocks, "backends.b.slots = 1") }.start();
        let gate = Gate::on(&mocks);
        let clients: Vec<_> =
            (0..12).map(|topic| gateway.open(&stream(&words(topic, 5)))).collect();
        let mut running = std::collections::VecDeque::new();
        for waiting in (0..12).rev() {
            let mut call = gate.next();
            call.begin(&token("one"));
            running.push_back(call);
            if running.len() == 3 {
                gateway.wait_for_metric("queued_requests", waiting);
                assert_eq!(
                    shares(running.iter().map(|call| call.backend.into())),
                    [2, 1],
                    "{policy}"
                );
                assert!(gate.is_empty(), "{policy}");
                running.pop_front().unwrap().finish();
            }
        }
        running.into_iter().for_each(Call::finish);
        assert!(clients.into_iter().all(|mut client| client.finish().body.ends_with(DONE)));
    }
}

#[test]
fn the_queue_is_first_come_first_served_and_its_time_counts_in_ttft() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, "backends.a.slots = 1"), Gate::on(&mocks));
    let _clients = [0, 1, 2].map(|place| {
        let client = gateway.open(&stream("Hi").with("seed", place));
        gateway.wait_for_metric("backend_in_flight", 1);
        gateway.wait_for_metric("queued_requests", place);
        client
    });
    pause(100);
    for place in 0..3 {
        let call = gate.next();
        assert_eq!(call.seen.json()["seed"], place);
        call.ok();
    }
    let last = &gateway.records(3)[2];
    let [queued, ttft] = ["queued_us", "ttft_us"].map(|name| last[name].as_u64().unwrap());
    assert!(queued >= 100_000 && ttft >= queued, "{last}");
}

#[test]
fn round_robin_rotates_for_each_model_apart() {
    let mocks = Mock::fleet(["a", "b"]);
    let config = "models.x = { policy = \"round-robin\", backends = { a = \"m\", b = \"m\" } }\n\
                  models.y = { policy = \"round-robin\", backends = { a = \"m\", b = \"m\" } }";
    let gateway = Setup { flags: "", ..Setup::new(&mocks, config) }.start();
    let call = |model| gateway.call(&chat(&words(0, 500)).with("model", model)).served_by();
    let (x, y): (Vec<_>, Vec<_>) = (0..6).map(|_| (call("x"), call("y"))).unzip();
    assert_eq!([shares(x), shares(y)], [[3, 3]; 2]);
}

#[test]
fn least_requests_counts_from_dispatch_and_passes_a_frozen_backend_by() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let _burst: Vec<_> = (0..12).map(|_| gateway.open(&stream("Hi"))).collect();
    let calls: Vec<_> = (0..12).map(|_| gate.next()).collect();
    assert_eq!(shares(calls.iter().map(|call| call.backend.into())), [4; 3]);

    let (_frozen, freed): (Vec<_>, Vec<_>) =
        calls.into_iter().partition(|call| call.backend != "b");
    freed.into_iter().for_each(Call::ok);
    gateway.wait_for_metric("backend_in_flight", 8);
    mocks[1].answer(Call::ok);
    assert_eq!([(); 3].map(|()| gateway.call(&chat("Hi")).served_by()), ["b"; 3]);
}

#[test]
fn conversations_that_share_a_system_prompt_stay_put_and_spread() {
    for policy in ["prefix", "slo"] {
        let fleet = Emulated::start(&[("vllm-4090", 20.0); 3]);
        // A target so loose that no pause of this machine's is a reason to move.
        let gateway = fleet.gateway(&format!("--policy {policy} --slo ttft=10m,tpot=off"));
        let round =
            |number| (0..18).map(|it| gateway.call(&turn(it, number)).served_by()).collect();
        let homes: Vec<String> = round(0);
        let spread = shares(homes.clone());
        assert!(spread.len() == 3 && spread.iter().all(|share| *share >= 2), "{policy}: {homes:?}");
        assert_eq!([round(1), round(2)], [homes.clone(), homes], "{policy}");
        for record in &gateway.records(54)[18..] {
            assert!(record["cached_tokens"].as_u64().unwrap() > 1750, "{policy}: {record}");
        }
    }
}

#[test]
fn a_session_id_keeps_unlike_prompts_together() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Setup { flags: "--policy prefix", ..Setup::new(&mocks, "") }.start();
    let call = |session, topic| {
        gateway.call(&chat(&words(topic, 9)).header("x-session-id", session)).served_by()
    };
    let (one, twelve) = (call("s-1", 0), call("s-12", 1));
    assert_ne!(one, twelve);
    assert_eq!([call("s-12", 2), call("s-12", 3), call("s-1", 4)], [&*twelve, &twelve, &one]);
}

#[test]
fn slo_learns_which_backend_is_slow() {
    // Both ways round, so that a habit of choosing the first backend does not pass.
    for slow in [0, 1] {
        let mocks = Mock::fleet(["a", "b"]);
        let gateway = Setup { flags: "--slo ttft=300ms", ..Setup::new(&mocks, "") }.start();
        mocks[slow].answer(|call| {
            pause(800);
            call.ok();
        });
        // A busy machine may make the other look slow too, but only for a while.
        let mut topics = 0..;
        wait_until("20 requests in a row avoid it", || {
            let serve = |topic| gateway.call(&stream(&words(topic, 400))).served_by();
            topics.by_ref().take(20).map(serve).all(|backend| backend != mocks[slow].name)
        });
    }
}
