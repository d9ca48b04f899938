use rustix::process::Signal;

use crate::support::*;

#[test]
fn sigterm_finishes_running_and_queued_requests_and_exits_0() {
    let mocks = Mock::fleet(["a"]);
    let (mut gateway, gate) = (Gateway::over(&mocks, "backends.a.slots = 1"), Gate::on(&mocks));
    let mut running = gateway.open(&stream("Hi"));
    let mut call = gate.next();
    call.begin(&token("one"));
    let mut queued = gateway.open(&chat("Hi"));
    gateway.wait_for_metric("queued_requests", 1);

    gateway.process.signal(Signal::TERM);
    gateway.process.wait_for("draining");
    for request in [Request::get("/ready"), chat("Hi")] {
        gateway.call(&request).assert_error(503, "no_backend");
    }
    call.finish();
    gate.next().ok();
    assert_eq!([running.finish().served_by(), queued.finish().served_by()], ["a", "a"]);
    assert_eq!(gateway.process.exit_code(), Some(0));
    assert_eq!(gateway.column("outcome", 3), json!(["ok", "ok", "error"]));
}

#[test]
fn what_outlasts_the_drain_is_told_so_and_recorded() {
    for (config, signals) in [("limits.drain_timeout = \"50ms\"", &[][..]), ("", &[Signal::INT])] {
        let mocks = Mock::fleet(["a"]);
        let config = format!("backends.a.slots = 1\n{config}");
        let (mut gateway, gate) = (Gateway::over(&mocks, &config), Gate::on(&mocks));
        let mut client = gateway.open(&stream("Hi"));
        let mut call = gate.next();
        call.begin(&token("one"));
        client.read_until("one");
        let mut queued = gateway.open(&chat("Hi"));
        gateway.wait_for_metric("queued_requests", 1);
        gateway.process.signal(Signal::TERM);
        gateway.process.wait_for("draining");
        signals.iter().for_each(|signal| gateway.process.signal(*signal));
        queued.finish().assert_error(503, "no_backend");
        assert_eq!(client.finish().error_event()["code"], "no_backend");
        assert_eq!(gateway.process.exit_code(), Some(0));
        assert_eq!(gateway.column("outcome", 2), json!(["error", "error"]));
    }
}

#[test]
fn sigterm_finishes_the_requests_that_wait_for_a_tenants_cap() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = Gateway::over(&mocks, "tenants.t = { keys = ['k'], max_concurrency = 1 }");
    let gate = Gate::on(&mocks);
    let mut clients = [(); 3].map(|()| gateway.open(&stream("Hi").key("k")));
    gateway.wait_for_metric("tenant_queued_requests", 2);
    gateway.process.signal(Signal::TERM);
    gateway.process.wait_for("draining");
    (0..3).for_each(|_| gate.next().ok());
    assert_eq!(clients.each_mut().map(|client| client.finish().served_by()), ["a"; 3]);
    assert_eq!(gateway.process.exit_code(), Some(0));
    assert_eq!(gateway.column("outcome", 3), json!(["ok", "ok", "ok"]));
}
