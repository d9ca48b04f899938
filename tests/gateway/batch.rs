//! Batch work waits as long as it takes, in the room that interactive requests leave.

use crate::support::*;

const TENANTS: &str = "backends.a.slots = 1\ntenants.chat.keys = ['chat']\n\
                       tenants.bulk = { keys = ['bulk'], priority = 'batch' }\n";

fn start(mocks: &[Mock], more: &str) -> Gateway {
    Setup { flags: "", ..Setup::new(mocks, &format!("{TENANTS}{more}")) }.start()
}

#[test]
fn it_is_cancelled_for_an_interactive_request_and_its_client_gets_one_whole_reply() {
    let by_header = chat("Bulk").key("chat").header("x-tailwise-priority", "batch");
    for request in [chat("Bulk").key("bulk"), stream("Bulk").key("bulk"), by_header] {
        let mocks = Mock::fleet(["a"]);
        let (gateway, gate) = (start(&mocks, "slo.ttft = '500ms'"), Gate::on(&mocks));
        let (mut bulk, cancelled) = (gateway.open(&request), gate.next());
        let (mut urgent, call) = (gateway.open(&chat("Urgent").key("chat")), gate.next());
        assert_has(&call.seen.json().to_string(), "Urgent");
        wait_until("the batch request is cancelled", || cancelled.is_dropped_by_gateway());
        call.ok();
        urgent.finish().served_by();
        gate.next().ok();
        bulk.finish().served_by();
        assert_eq!(gateway.metric("batch_preemptions_total backend=a"), 1.0);
        let record = &gateway.records(2)[0];
        let seen = json!([record["outcome"], record["attempts"], record["verdict"]]);
        assert_eq!(seen, json!(["ok", 1, "unjudged"]));
    }
}

#[test]
fn a_stream_that_has_begun_is_left_to_finish() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (start(&mocks, "tenants.chat.queue_timeout = '300ms'"), Gate::on(&mocks));
    let (mut bulk, mut running) = (gateway.open(&stream("Bulk").key("bulk")), gate.next());
    running.begin(&token("a"));
    bulk.head();
    let refused = gateway.call(&chat("Urgent").key("chat"));
    refused.assert_error(503, "overloaded");
    assert_has(&refused.json().to_string(), "300ms (the tenant's queue_timeout)");
    running.finish();
    bulk.finish().served_by();
}

#[test]
fn a_tenant_waits_for_as_long_as_its_own_queue_timeout() {
    let mocks = Mock::fleet(["a"]);
    let more = "limits.queue_timeout = '200ms'\n\
                tenants.patient = { keys = ['patient'], priority = 'batch', queue_timeout = '1h' }";
    let (gateway, gate) = (start(&mocks, more), Gate::on(&mocks));
    let (_first, holder) = (gateway.open(&chat("Hold").key("chat")), gate.next());
    let mut patient = gateway.open(&chat("Hi").key("patient"));
    gateway.wait_for_metric("queued_requests", 1);
    for key in ["chat", "bulk"] {
        gateway.call(&chat("Hi").key(key)).assert_error(503, "overloaded");
    }
    holder.ok();
    gate.next().ok();
    patient.finish().served_by();
}

#[test]
fn more_of_it_than_fits_in_memory_waits_unread_and_is_all_served() {
    const REQUESTS: usize = 60;
    let mocks = Mock::fleet(["a"]);
    let gateway = start(&mocks, "limits = { max_body = '64KiB', max_buffered = '512KiB' }");
    let gate = Gate::on(&mocks);
    let (_first, holder) = (gateway.open(&chat("Hold").key("chat")), gate.next());
    let request = |nth| chat(&format!("{nth} {}", "x".repeat(10_000))).key("bulk");
    let mut clients: Vec<_> = (0..REQUESTS).map(|nth| gateway.open(&request(nth))).collect();
    gateway.wait_for_metric("unread_requests", REQUESTS as u32 - 3);
    gateway.wait_for_metric("queued_requests", 3);
    assert!(gateway.metric("buffered_bytes") < 64_000.0);
    holder.ok();
    (0..REQUESTS).for_each(|_| gate.next().ok());
    assert!(clients.iter_mut().all(|client| client.finish().status == 200));
    assert_eq!(gateway.metric("unread_requests"), 0.0);
}

#[test]
fn a_priority_that_does_not_exist_is_refused() {
    let mocks = Mock::fleet(["a"]);
    let reply = Gateway::over(&mocks, "").call(&chat("Hi").header("x-tailwise-priority", "low"));
    reply.assert_error(400, "invalid_request");
    assert!(mocks[0].posts().is_empty());
}

#[test]
fn a_key_that_is_revoked_while_it_waits_is_refused_and_a_cold_backend_gets_few_at_once() {
    let mocks = Mock::fleet(["a"]);
    let config = TENANTS.replace("backends.a.slots = 1", "");
    let gateway = Setup { flags: "", ..Setup::new(&mocks, &config) }.start();
    let gate = Gate::on(&mocks);
    let running = [(); 4].map(|()| (gateway.open(&chat("Hi").key("bulk")), gate.next()));
    let mut waiting = gateway.open(&chat("Hi").key("bulk"));
    gateway.wait_for_metric("queued_batch_requests", 1);
    gateway.reload(&config_for(&mocks, &config.replace("['bulk']", "['new']")));
    running.into_iter().for_each(|(_client, call)| call.ok());
    waiting.finish().assert_error(401, "invalid_api_key");
}
