//! A client that leaves, at any stage, frees all that it held and gets one record.

use crate::support::*;

const ONE_SLOT: &str = "backends.a.slots = 1\n";

#[track_caller]
fn assert_settled(gateway: &Gateway, gate: &Gate, cancelled: usize, served: usize) {
    gateway.wait_for_metric("requests_total outcome=cancelled", cancelled as u32);
    gateway.wait_for_metric("backend_in_flight", 0);
    assert_eq!(gateway.metric("queued_requests"), 0.0);
    assert!(gate.is_empty());
    let mut next = gateway.open(&chat("Hi"));
    gate.next().ok();
    next.finish().served_by();
    let records = gateway.records(cancelled + served + 1);
    assert_eq!(records.iter().filter(|it| it["outcome"] == "cancelled").count(), cancelled);
}

#[test]
fn while_queued() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ONE_SLOT), Gate::on(&mocks));
    let mut running = gateway.open(&chat("Hi"));
    let call = gate.next();
    let queued = [chat("Hi"), stream("Hi")].map(|request| gateway.open(&request));
    gateway.wait_for_metric("queued_requests", 2);
    drop(queued);
    gateway.wait_for_metric("queued_requests", 0);
    call.ok();
    running.finish().served_by();
    assert_settled(&gateway, &gate, 2, 1);
}

#[test]
fn before_headers() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ONE_SLOT), Gate::on(&mocks));
    for (request, has_role) in [(chat("Hi"), false), (stream("Hi"), false), (stream("Hi"), true)] {
        let client = gateway.open(&request);
        let mut call = gate.next();
        if has_role {
            call.begin(ROLE);
        }
        drop(client);
        assert!(call.is_dropped_by_gateway());
    }
    assert_settled(&gateway, &gate, 3, 0);
}

#[test]
fn after_an_early_commit_or_halfway_through_its_body() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, &format!("{ONE_SLOT}limits.keep_alive = \"20ms\""));
    let gate = Gate::on(&mocks);
    let mut client = gateway.open(&stream("Hi"));
    let call = gate.next();
    client.head();
    drop(client);
    assert!(call.is_dropped_by_gateway());
    drop(gateway.open(&chat("Hi").header("content-length", "9999")));
    assert_settled(&gateway, &gate, 2, 0);
}

#[test]
fn while_streaming_fifty_times_over() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ONE_SLOT), Gate::on(&mocks));
    for _ in 0..50 {
        let mut client = gateway.open(&stream("Hi"));
        let mut call = gate.next();
        call.begin(&token("one"));
        client.read_until("one");
        drop(client);
        assert!(call.is_dropped_by_gateway());
    }
    assert_settled(&gateway, &gate, 50, 0);
}

#[test]
fn hanging_up_at_done_is_a_success() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ONE_SLOT), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    let mut call = gate.next();
    call.begin(&(token("one") + FINISH + DONE));
    client.read_until(DONE);
    drop(client);
    assert_settled(&gateway, &gate, 0, 1);
}

#[test]
fn a_client_that_stays_and_stops_reading_loses_its_slot() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, &format!("{ONE_SLOT}limits.client_timeout = \"1s\""));
    let gate = Gate::on(&mocks);
    let mut client = gateway.open(&stream("Hi"));
    let mut call = gate.next();
    call.begin(ROLE);
    // Far more than the sockets between can hold.
    let event = token(&"x".repeat(100_000));
    std::thread::spawn(move || (0..2000).all(|_| call.send(&event)));
    assert_settled(&gateway, &gate, 1, 0);
    assert!(client.try_finish().is_err());
}

#[test]
fn one_that_leaves_with_its_last_byte_is_still_recorded() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    // Stopped, it finds each request and its hang-up waiting together.
    gateway.process.suspend();
    (0..20).for_each(|_| drop(gateway.open(&chat("Hi"))));
    gateway.process.signal(rustix::process::Signal::CONT);
    assert_eq!(gateway.column("outcome", 20), json!(vec!["cancelled"; 20]));
}
