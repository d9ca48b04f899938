//! An agent's turn waits while other conversations fill the KV memory.

use crate::support::*;

/// It has room for one of the conversations below.
const SMALL: &str = "backends.a.kv_tokens = 3000\nlimits.keep_alive = \"50ms\"\n";

fn with_slo_policy(mocks: &[Mock], config: &str) -> Gateway {
    Setup { flags: "", ..Setup::new(mocks, config) }.start()
}

fn turn(request: fn(&str) -> Request, session: usize) -> Request {
    request(&words(session, 1800)).header("x-session-id", &session.to_string())
}

#[test]
fn a_held_stream_is_kept_alive_and_a_short_chat_passes_it() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (with_slo_policy(&mocks, SMALL), Gate::on(&mocks));
    let mut resident = gateway.open(&turn(stream, 1));
    let running = gate.next();
    let mut held = gateway.open(&turn(stream, 2));
    held.read_until(": keep-alive\n\n: keep-alive\n\n");
    assert_eq!(gateway.metric("held_requests"), 1.0);

    let mut short = gateway.open(&chat("Hi"));
    gate.next().ok();
    assert_eq!((short.finish().status, mocks[0].posts().len()), (200, 2));

    running.ok();
    resident.finish();
    gate.next().ok();
    assert!(held.finish().body.ends_with(DONE));
    assert_eq!(gateway.metric("held_requests"), 0.0);
}

#[test]
fn a_turn_that_gets_no_place_is_told_which_limit_it_met() {
    let mocks = Mock::fleet(["a"]);
    let config = format!("{SMALL}limits.max_hold = \"2s\"");
    let (gateway, gate) = (with_slo_policy(&mocks, &config), Gate::on(&mocks));
    let (_resident, _running) = (gateway.open(&turn(chat, 1)), gate.next());
    let _next_in_line = gateway.open(&turn(chat, 2));
    gateway.wait_for_metric("held_requests", 1);
    let refused = gateway.call(&turn(chat, 3));
    refused.assert_error(503, "overloaded");
    assert!(refused.body.contains("for 2s (limits.max_hold)"), "{}", refused.body);
}
