//! Which failures take a backend out, which never do, and how it comes back.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::support::*;

fn state(gateway: &Gateway, backend: &str) -> Value {
    gateway.admin_json(&format!("/api/backends/{backend}"))["state"].clone()
}

#[test]
fn each_kind_of_broken_backend_is_ejected_unnoticed_and_tried_again_later() {
    let mocks = Mock::fleet(["resets", "babbles", "foreign", "fails", "empty", "flaps", "good"]);
    let gateway = Gateway::over(&mocks, "limits.max_attempts = 7");
    let (turns, broken) = (AtomicU32::new(0), &mocks[..6]);
    mocks[0].answer(Call::reset);
    mocks[1].answer(|mut call| _ = call.write("\u{1}not HTTP\r\n\r\n"));
    mocks[2].answer(|call| call.reply(200, r#"{"status":"ok"}"#));
    mocks[3].answer(|call| call.reply(500, "{}"));
    mocks[4].answer(|call| call.replay(DONE));
    mocks[5].answer(move |call| match turns.fetch_add(1, Relaxed) % 2 {
        0 => call.reply(500, "{}"),
        _ => call.ok(),
    });
    let mut in_service: Vec<_> = broken.iter().map(|mock| mock.name).collect();
    wait_until("each has been ejected", || {
        assert_eq!(gateway.call(&stream("Hi")).body, token("Hi") + FINISH + DONE);
        in_service.retain(|name| state(&gateway, name) != "ejected");
        in_service.is_empty()
    });
    // Three faults in a row eject one. On a slow machine a few trials may follow.
    assert!(mocks[3].hits(CHAT) < 8);

    broken.iter().for_each(|mock| mock.answer(Call::ok));
    wait_until("all serve again", || {
        gateway.call(&stream("Hi")).served_by();
        gateway.metric("backend_up") == 7.0
    });
}

#[test]
fn a_backend_whose_probes_pass_and_whose_requests_hang_is_ejected_and_comes_back() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "limits.first_token_timeout = '300ms'");
    mocks[0].answer(|call| _ = call.is_dropped_by_gateway());
    // A slow machine may time `b` out as well, so these replies prove nothing.
    wait_until("it is ejected", || {
        [(); 6].map(|()| gateway.open(&stream("Hi"))).iter_mut().for_each(|it| _ = it.finish());
        state(&gateway, "a") == "ejected"
    });
    gateway.reload(&config_for(&mocks, ""));
    mocks[0].answer(Call::ok);
    wait_until("it serves again", || gateway.call(&stream("Hi")).served_by() == "a");
    gateway.wait_for_metric("backend_up backend=a", 1);
}

#[test]
fn bad_requests_and_busy_answers_eject_nothing() {
    const UNPARSED: &str = r#"{"error":{"code":500,"message":"[json.exception.type_error.302]"}}"#;
    let mocks = ["a", "b"].map(|name| Mock::new(name, Face::LlamaCpp));
    let gateway = Gateway::over(&mocks, "");
    for (status, body, told) in [
        (400, "{}", 400),
        (422, "{}", 422),
        (500, UNPARSED, 500),
        // What every backend fails is the request's fault.
        (500, "{}", 502),
        (429, "{}", 503),
        (503, "{}", 503),
    ] {
        mocks.iter().for_each(|mock| mock.answer(move |call| call.reply(status, body)));
        for _ in 0..8 {
            assert_eq!(gateway.call(&chat("Hi")).status, told);
        }
        assert_eq!(gateway.metric("backend_up"), 2.0, "{status} {body}");
    }
}

#[test]
fn with_every_backend_ejected_requests_are_still_tried() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "");
    mocks.iter().for_each(|mock| mock.answer(|call| call.reply(200, "<html>")));
    for _ in 0..6 {
        gateway.call(&chat("Hi")).assert_error(502, "backend_error");
    }
    assert_eq!(gateway.metric("backend_up"), 0.0);
    mocks[1].answer(Call::ok);
    assert_eq!(gateway.call(&chat("Hi")).served_by(), "b");
}

#[test]
fn retries_on_a_failing_fleet_dwindle_to_a_fifth_of_its_traffic() {
    let mocks = Mock::fleet(["a", "b", "c", "d", "e"]);
    let gateway = Gateway::over(&mocks, "limits.max_attempts = 5");
    mocks.iter().for_each(|mock| mock.answer(|call| call.reply(503, "{}")));
    let attempts_after = |requests| {
        (0..requests).for_each(|_| gateway.call(&chat("Hi")).assert_error(503, "overloaded"));
        mocks.iter().map(|mock| mock.hits(CHAT)).sum::<usize>()
    };
    assert_eq!(attempts_after(1), 5);
    let spent = attempts_after(70);
    assert!((59..=61).contains(&(attempts_after(50) - spent)));
}

#[test]
fn a_request_that_crashes_two_engines_gets_no_third_even_if_its_client_repeats_it() {
    let vanish: fn(&mut Vec<Mock>, Call) = |mocks, call| {
        mocks.retain(|mock| mock.name != call.backend);
        call.reset();
    };
    let lose_core: fn(&mut Vec<Mock>, Call) = |mocks, call| {
        mocks.iter().find(|mock| mock.name == call.backend).unwrap().page("/health", 503, "");
        call.reply(500, r#"{"error":{"message":"EngineCore encountered an issue"}}"#);
    };
    for crash in [vanish, lose_core] {
        let mut mocks = Vec::from(["a", "b", "c", "d"].map(|name| Mock::new(name, Face::Vllm)));
        let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
        let mut client = gateway.open(&chat("poison"));
        crash(&mut mocks, gate.next());
        let second = gate.next();
        mocks.iter().for_each(|mock| mock.answer(Call::ok));
        crash(&mut mocks, second);
        client.finish().assert_error(502, "backend_error");

        gateway.wait_for_metric("backend_up", 2);
        gateway.call(&chat("poison")).assert_error(503, "no_backend");
        gateway.call(&chat("Hi")).served_by();
    }
}

#[test]
fn engines_that_were_dead_behind_their_proxies_get_no_request_quarantined() {
    for status in [502, 504] {
        let mocks = ["a", "b", "c"].map(|name| Mock::new(name, Face::Vllm));
        let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
        let mut client = gateway.open(&chat("Hi"));
        for _ in 0..2 {
            let call = gate.next();
            mocks.iter().find(|it| it.name == call.backend).unwrap().page("/health", status, "");
            call.reply(status, "<html>");
        }
        gate.next().ok();
        client.finish().served_by();
        mocks.iter().for_each(|mock| mock.answer(Call::ok));
        gateway.wait_for_metric("backend_up", 1);
        gateway.call(&chat("Hi")).served_by();
    }
}

#[test]
fn a_request_that_keeps_crashing_engines_behind_proxies_is_quarantined_at_the_fourth() {
    let mocks = ["a", "b", "c", "d", "e"].map(|name| Mock::new(name, Face::Vllm));
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    for (crashes, left) in [(3, 2), (1, 1)] {
        let mut client = gateway.open(&chat("poison"));
        for _ in 0..crashes {
            let call = gate.next();
            mocks.iter().find(|it| it.name == call.backend).unwrap().page("/health", 502, "");
            call.reply(502, "<html>");
        }
        client.finish().assert_error(502, "backend_error");
        gateway.wait_for_metric("backend_up", left);
    }
    gateway.call(&chat("poison")).assert_error(503, "no_backend");
}

#[test]
fn a_tenant_whose_requests_fail_everywhere_leaves_the_others_their_retries() {
    let mocks = Mock::fleet(["a", "b", "c", "d", "e"]);
    let config = "limits.max_attempts = 5\ntenants = { x.keys = ['x'], y.keys = ['y'] }";
    let gateway = Gateway::over(&mocks, config);
    mocks.iter().for_each(|mock| mock.answer(|call| call.reply(503, "{}")));
    let attempts_after = |requests, key| {
        (0..requests).for_each(|_| assert_eq!(gateway.call(&chat("Hi").key(key)).status, 503));
        mocks.iter().map(|mock| mock.hits(CHAT)).sum::<usize>()
    };
    let spent = attempts_after(75, "x");
    assert_eq!(attempts_after(3, "y") - spent, 15);
}
