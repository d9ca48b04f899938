use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::support::*;

fn capped(mocks: &[Mock], cap: u32, more: &str) -> Gateway {
    let config = format!("tenants.t.keys = ['k']\ntenants.t.max_concurrency = {cap}\n{more}");
    Setup { flags: "", ..Setup::new(mocks, &config) }.start()
}

fn wait_until_free(gateway: &Gateway) {
    for gauge in
        ["tenant_in_flight", "tenant_queued_requests", "queued_requests", "backend_in_flight"]
    {
        gateway.wait_for_metric(gauge, 0);
    }
}

#[test]
fn a_hundred_simultaneous_calls_reach_the_cap_and_never_pass_it() {
    let mocks = Mock::fleet(["a", "b"]);
    // Answered one by one, they would pass for engines with few slots.
    let gateway = capped(&mocks, 5, "backends.a.slots = 50\nbackends.b.slots = 50");
    let gate = Gate::on(&mocks);
    let mut clients: Vec<_> = (0..100).map(|_| gateway.open(&stream("Hi").key("k"))).collect();
    gateway.wait_for_metric("tenant_queued_requests", 95);
    let mut running: Vec<_> = (0..5).map(|_| gate.next()).collect();
    for _ in 0..95 {
        assert!(gate.is_empty());
        running.remove(0).ok();
        running.push(gate.next());
    }
    running.into_iter().for_each(Call::ok);
    clients.iter_mut().for_each(|client| drop(client.finish().served_by()));
    let waited = gateway.records(100).iter().filter(|it| it["tenant_queued_us"] != 0).count();
    assert_eq!(waited, 95);
}

#[test]
fn each_of_two_gateways_holds_its_own_cap() {
    let mocks = Mock::fleet(["a"]);
    let (gateways, gate) = ([(); 2].map(|()| capped(&mocks, 5, "")), Gate::on(&mocks));
    let _clients: Vec<_> = (0..100).map(|n| gateways[n % 2].open(&chat("Hi").key("k"))).collect();
    gateways.iter().for_each(|gateway| gateway.wait_for_metric("tenant_queued_requests", 45));
    let _running: Vec<_> = (0..10).map(|_| gate.next()).collect();
    assert!(gate.is_empty());
}

#[test]
fn past_its_queue_or_its_wait_a_request_gets_a_429_that_is_no_miss() {
    let mocks = Mock::fleet(["a"]);
    let more = "tenants.t.max_queue = 1\nlimits.queue_timeout = '2s'\ntenants.u.keys = ['u']";
    let (gateway, gate) = (capped(&mocks, 1, more), Gate::on(&mocks));
    let (mut running, call) = (gateway.open(&stream("Hi").key("k")), gate.next());
    let mut pair = [(); 2].map(|()| gateway.open(&chat("Hi").key("k")));
    let replies = pair.each_mut().map(Client::finish);
    replies.iter().for_each(|reply| reply.assert_error(429, "concurrency_limit_exceeded"));
    for part in ["limit of 1 at once (max_concurrency)", "(max_queue)", "(limits.queue_timeout)"] {
        assert_has(&format!("{}{}", replies[0].body, replies[1].body), part);
    }
    let mut other = gateway.open(&chat("Hi").key("u"));
    gate.next().ok();
    other.finish().served_by();
    call.ok();
    running.finish();
    assert_eq!(gateway.column("verdict", 4), json!(["missed", "excluded", "excluded", "met"]));
    assert_eq!(gateway.report("")["total"]["rejected"], 2);
    assert_eq!(gateway.metric("tenant_limited_total tenant=t limit=concurrency"), 2.0);
}

#[test]
fn without_a_cap_max_queue_bounds_the_wait_for_the_fleet() {
    let mocks = Mock::fleet(["a"]);
    let config = "backends.a.slots = 1\ntenants.t = { keys = ['k'], max_queue = 0 }";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let (_running, _call) = (gateway.open(&chat("Hi").key("k")), gate.next());
    gateway.call(&chat("Hi").key("k")).assert_error(429, "concurrency_limit_exceeded");
}

#[test]
fn a_client_that_sends_on_seeing_done_is_never_refused_for_its_last_stream() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (capped(&mocks, 1, "tenants.t.max_queue = 0"), Gate::on(&mocks));
    let mut unended = Vec::new();
    for _ in 0..3 {
        let (mut client, mut call) = (gateway.open(&stream("Hi").key("k")), gate.next());
        call.begin(&(token("Hi") + FINISH + DONE));
        client.read_until(DONE);
        unended.push((client, call));
    }
}

#[test]
fn fifty_streams_that_are_cut_off_give_their_place_back() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (capped(&mocks, 1, ""), Gate::on(&mocks));
    for _ in 0..50 {
        let (mut client, mut call) = (gateway.open(&stream("Hi").key("k")), gate.next());
        call.begin(&token("one"));
        client.read_until("one");
    }
    mocks[0].answer(Call::ok);
    gateway.call(&chat("Hi").key("k")).served_by();
    wait_until_free(&gateway);
}

#[test]
fn every_kind_of_failure_gives_the_place_back() {
    let mocks = Mock::fleet(["a", "b"]);
    let more = "tenants.t.max_queue = 0\nlimits.first_token_timeout = '1s'\nlimits.stream_idle_timeout = '300ms'";
    let gateway = capped(&mocks, 1, more);
    let failures: [(fn(Call), u16); 6] = [
        (|call| call.reply(400, "{}"), 400),
        (|call| call.reply(502, "{}"), 502),
        (Call::reset, 502),
        (|call| _ = call.is_dropped_by_gateway(), 504),
        (|call| call.replay(&token("cut")), 200),
        (|mut call| _ = (call.begin(&token("stuck")), call.is_dropped_by_gateway()), 200),
    ];
    for (script, status) in failures {
        mocks.iter().for_each(|mock| mock.answer(script));
        assert_eq!(gateway.call(&stream("Hi").key("k")).status, status);
        mocks.iter().for_each(|mock| mock.answer(Call::ok));
        gateway
            .call(&chat("Hi").with("model", "none").key("k"))
            .assert_error(404, "model_not_found");
        gateway.call(&chat("Hi").key("k")).served_by();
    }
    wait_until_free(&gateway);
}

#[test]
fn a_retry_keeps_its_place_and_takes_no_second_one() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (capped(&mocks, 1, ""), Gate::on(&mocks));
    let (mut first, failing) = (gateway.open(&chat("first").key("k")), gate.next());
    let mut second = gateway.open(&chat("second").key("k"));
    gateway.wait_for_metric("tenant_queued_requests", 1);
    failing.reply(500, "{}");
    let retried = gate.next();
    assert_has(&retried.seen.body, "first");
    assert_eq!(gateway.metric("tenant_queued_requests"), 1.0);
    retried.ok();
    gate.next().ok();
    assert_eq!([first.finish().status, second.finish().status], [200; 2]);
}

#[test]
fn leaving_at_any_stage_returns_every_gauge_to_zero() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (capped(&mocks, 2, "backends.a.slots = 1"), Gate::on(&mocks));
    let (before_headers, call) = (gateway.open(&chat("Hi").key("k")), gate.next());
    let waiting = [(); 2].map(|()| gateway.open(&chat("Hi").key("k")));
    gateway.wait_for_metric("queued_requests", 1);
    gateway.wait_for_metric("tenant_queued_requests", 1);
    drop(waiting);
    gateway.wait_for_metric("tenant_in_flight", 1);
    drop(before_headers);
    assert!(call.is_dropped_by_gateway());
    wait_until_free(&gateway);
    assert_eq!(gateway.column("outcome", 3), json!(["cancelled", "cancelled", "cancelled"]));
}

#[test]
fn the_cap_holds_while_the_config_is_reloaded_again_and_again() {
    let mocks = Mock::fleet(["a"]);
    let gateway = capped(&mocks, 3, "");
    let (running, peak) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
    let counts = (running, peak.clone());
    mocks[0].answer(move |call| {
        counts.1.fetch_max(counts.0.fetch_add(1, SeqCst) + 1, SeqCst);
        pause(5);
        counts.0.fetch_sub(1, SeqCst);
        call.ok();
    });
    let mut clients: Vec<_> = (0..150).map(|_| gateway.open(&stream("Hi").key("k"))).collect();
    (0..20).for_each(|_| {
        assert_eq!(gateway.call_admin(&Request::post("/api/reload", "")).status, 200)
    });
    clients.iter_mut().for_each(|client| drop(client.finish().served_by()));
    assert!(peak.load(SeqCst) <= 3);
    wait_until_free(&gateway);
}
