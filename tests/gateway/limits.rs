//! Past a limit comes a refusal that names it, and slow clients hold nothing for ever.

use crate::support::*;

/// False too if the connection is cut, as it may be while the gateway is full.
fn is_served(gateway: &Gateway) -> bool {
    gateway.open(&chat("Hi")).try_finish().is_ok_and(|reply| reply.status == 200)
}

#[test]
fn nesting_and_messages_are_served_at_their_limits_and_refused_past_them() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits = { max_nesting = 10, max_messages = 3 }");
    let nested = |depth: usize| {
        let (open, close) = ("[".repeat(depth - 1), "]".repeat(depth - 1));
        Request::post(CHAT, format!(r#"{{"model":"smollm2","messages":[],"x":{open}{close}}}"#))
    };
    let turns = |count| vec![json!({"role": "user", "content": "[{".repeat(20)}); count];
    for request in [nested(10), chat("").with("messages", turns(3)), embedding(["a"; 9].into())] {
        gateway.call(&request).served_by();
    }
    for request in [nested(11), nested(50_000)] {
        let reply = gateway.call(&request);
        reply.assert_error(400, "invalid_request");
        assert_has(&reply.body, "limits.max_nesting");
    }
    for (request, key) in
        [(chat(""), "messages"), (message(""), "messages"), (response(""), "input")]
    {
        let reply = gateway.call(&request.with(key, turns(4)));
        reply.assert_error(413, "request_too_large");
        assert_has(&reply.body, "limits.max_messages");
    }
    assert_eq!(mocks[0].posts().len(), 3);
}

#[test]
fn large_bodies_share_one_budget_and_leave_room_for_small_ones() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits = { max_body = '1MB', max_buffered = '2MB' }");
    let (gate, large) = (Gate::on(&mocks), chat("Hi").with("padding", "x".repeat(700_000)));
    let (running, _call) = (gateway.open(&large), gate.next());
    let unfinished = gateway.open(&large.clone().header("content-length", "900000"));
    gateway.wait_for_metric("buffered_bytes", 2 * large.body.len() as u32);

    let reply = gateway.call(&large);
    reply.assert_error(503, "overloaded");
    assert_has(&reply.body, "limits.max_buffered");
    mocks[0].answer(Call::ok);
    gateway.call(&chat("Hi")).served_by();

    drop((running, unfinished));
    gateway.wait_for_metric("buffered_bytes", 0);
    gateway.call(&large).served_by();
}

#[test]
fn a_connection_past_the_limit_is_told_so_and_the_others_and_the_admin_are_served() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits.max_connections = 2");
    let [mut kept, left] = [(); 2].map(|()| gateway.open(&chat("Hi")));
    kept.finish().served_by();
    let reply = gateway.call(&chat("Hi"));
    reply.assert_error(503, "overloaded");
    assert_has(&reply.body, "limits.max_connections");
    assert_eq!(gateway.metric("backend_up"), 1.0);
    let mut kept = kept.send(&chat("Hi"));
    kept.finish().served_by();
    drop(left);
    wait_until("its place is free", || is_served(&gateway));
}

#[test]
fn a_client_that_trickles_or_idles_is_dropped_and_one_that_waits_for_a_backend_is_not() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits.client_timeout = '1s'");
    let gate = Gate::on(&mocks);
    let (mut waiting, call) = (gateway.open(&chat("Hi")), gate.next());
    let mut idle = gateway.open(&Request::get("/health"));
    idle.finish();
    let mut in_headers = Client::connect(gateway.api);
    in_headers.write("POST /v1/completions HTTP/1.1\r\nx-long: ");
    let mut in_body = gateway.open(&chat("Hi").header("content-length", "900000"));
    wait_until("both are cut off", || {
        [&mut in_headers, &mut in_body].map(|client| client.try_write(" ")) == [false; 2]
    });
    assert!(idle.is_dropped_by_server());
    assert_eq!(gateway.column("error_code", 1), json!(["request_timeout"]));
    call.ok();
    waiting.finish().served_by();
    gateway.wait_for_metric("buffered_bytes", 0);
}

#[test]
fn running_out_of_file_descriptors_is_survived_and_blamed_on_no_backend() {
    let mocks = Mock::fleet(["a"]);
    let sandbox = Sandbox::new().after("ulimit -n 64");
    let (gateway, gate) = (Setup { sandbox, ..Setup::new(&mocks, "") }.start(), Gate::on(&mocks));
    let (mut running, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    let mut early = gateway.open(&Request::get("/health"));
    early.finish();

    // So that no pooled connection is left to stand in for a new one.
    mocks[0].answer(|call| call.reply_with("connection: close\r\n", 200, r#"{"choices":[]}"#));
    let mut flood = Vec::new();
    for round in 0.. {
        // Those past the limit hold a descriptor for the second in which they are told so.
        if round % 5 == 0 {
            flood = (0..100).map(|_| Client::connect(gateway.api)).collect();
        }
        // Lets the flood take the descriptor that the last request gave back.
        pause(150);
        early = early.send(&chat("Hi"));
        let reply = early.finish();
        if reply.status != 200 {
            reply.assert_error(503, "overloaded");
            assert_has(&reply.body, "no socket to spare");
            break;
        }
        assert!(round < 300, "the descriptors never ran out");
    }
    call.finish();
    running.finish().served_by();

    drop(flood);
    wait_until("it serves again", || is_served(&gateway));
    let log = gateway.process.output();
    assert!(!log.contains("backend is down") && !log.contains("ejected"), "{log}");
}

#[test]
fn one_tenants_queue_of_large_bodies_leaves_room_for_anothers() {
    let mocks = Mock::fleet(["a"]);
    let config = "limits = { max_body = '1MB', max_buffered = '4MB' }\n\
        tenants.bulk = { keys = ['b'], max_concurrency = 1, max_queue = 99 }\ntenants.other.keys = ['o']";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let large = chat("Hi").with("padding", "x".repeat(400_000));
    let (_running, _call) = (gateway.open(&large.clone().key("b")), gate.next());
    let _queued = [1, 2, 3].map(|queued| {
        let client = gateway.open(&large.clone().key("b"));
        gateway.wait_for_metric("tenant_queued_requests", queued);
        client
    });
    gateway.call(&large.clone().key("b")).assert_error(503, "overloaded");
    mocks[0].answer(Call::ok);
    gateway.call(&large.key("o")).served_by();
}

#[test]
fn replies_that_are_being_read_count_and_are_bounded_by_the_budget() {
    let json =
        "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ntransfer-encoding: chunked\r\n\r\n";
    for events in [None, Some(ROLE.to_owned()), Some(token("one"))] {
        let mocks = Mock::fleet(["a"]);
        let gateway = Gateway::over(&mocks, "limits = { max_body = '1MB', max_buffered = '2MB' }");
        let gate = Gate::on(&mocks);
        let mut client = gateway.open(&chat("Hi").with("stream", events.is_some()));
        let (mut call, part) = (gate.next(), "x".repeat(1_000_000));
        match &events {
            Some(events) => call.begin(events),
            None => _ = call.write(json),
        }
        call.send(&part);
        wait_until("it is counted", || gateway.metric("buffered_bytes") >= 1e6);
        call.send(&part);
        assert_has(&client.finish().body, "limits.max_buffered");
        gateway.wait_for_metric("buffered_bytes", 0);
    }
}
