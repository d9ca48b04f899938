//! SLO attainment is what clients saw, and each miss is put down to the right backend.

use std::time::{Duration, Instant};

use crate::support::*;

const SLO: &str = "slo = { ttft = '1s', tpot = '200ms' }\n";
const TTFT_MS: f64 = 1000.0;
const TPOT_MS: f64 = 200.0;
/// The client's clock and the gateway's start and stop a little apart.
const DOUBT_MS: f64 = 150.0;

/// How the engine answers, and after how many tokens the client leaves.
#[derive(Clone, Copy, Debug)]
struct Case {
    streams: bool,
    first_ms: u64,
    step_ms: u64,
    tokens: u64,
    leaves_after: Option<u64>,
}

impl Case {
    /// Whether the engine itself is late. A client on a loaded machine may find others late too.
    fn is_slow(self) -> bool {
        let decoding_ms = |step_ms: f64| step_ms * (self.tokens - 1) as f64;
        let late_start = self.first_ms as f64 - TTFT_MS;
        let late_end = decoding_ms(self.step_ms as f64) - decoding_ms(TPOT_MS);
        match (self.streams, self.leaves_after) {
            (true, _) => late_start.max(late_end) > 0.0,
            (false, None) => late_start + late_end > 0.0,
            (false, Some(_)) => late_start > 0.0,
        }
    }
}

fn play(mut call: Call) {
    let body = call.seen.json();
    let [first, step, tokens] =
        ["first", "step", "max_tokens"].map(|key| body[key].as_u64().unwrap());
    // However late that client leaves, it must not have been answered.
    if body["stream"] != true && body["leaves"] == true {
        return assert!(call.is_dropped_by_gateway());
    }
    pause(first);
    if body["stream"] != true {
        pause(step * (tokens - 1));
        let usage = json!({"prompt_tokens": 9, "completion_tokens": tokens});
        return call.reply(200, &json!({"choices": [], "usage": usage}).to_string());
    }
    call.begin(&token("<1>"));
    for nth in 2..=tokens {
        pause(step);
        if !call.send(&token(&format!("<{nth}>"))) {
            return;
        }
    }
    call.finish();
}

/// By how many milliseconds the client saw the request miss its worst target. Negative if it met all.
fn lateness(gateway: &Gateway, case: Case) -> f64 {
    let request = chat("Hi").with("stream", case.streams).with("max_tokens", case.tokens);
    let request = request.with("first", case.first_ms).with("step", case.step_ms);
    let request = request.with("leaves", case.leaves_after.is_some());
    let (started, mut client) = (Instant::now(), gateway.open(&request));
    let ms = || started.elapsed().as_secs_f64() * 1e3;
    if !case.streams {
        match case.leaves_after {
            Some(_) => pause(case.first_ms / 2),
            None => drop(client.finish().served_by()),
        }
        return ms() - TTFT_MS - TPOT_MS * (case.tokens - 1) as f64;
    }
    client.read_until("<1>");
    let (ttft, read) = (ms(), case.leaves_after.unwrap_or(case.tokens));
    client.read_until(&format!("<{read}>"));
    let decoding = ms() - ttft - TPOT_MS * (read - 1) as f64;
    if case.leaves_after.is_none() {
        client.finish().served_by();
    }
    decoding.max(ttft - TTFT_MS)
}

#[test]
fn it_equals_what_a_client_measures_of_streams_whole_replies_and_abandoned_requests() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, SLO);
    mocks[0].answer(play);
    let mut rng = fastrand::Rng::with_seed(14);
    let cases: Vec<_> = (0..60)
        .map(|_| {
            let (streams, leaves) = (rng.bool(), rng.u8(..3) == 0);
            let slow_start = if leaves && !streams { 6000 } else { 2000 };
            Case {
                streams,
                first_ms: if rng.u8(..3) == 0 { slow_start } else { 400 },
                step_ms: if rng.u8(..3) == 0 { 600 } else { 10 },
                tokens: if leaves && streams { 500 } else { 5 },
                leaves_after: leaves.then_some(4),
            }
        })
        .collect();
    let seen: Vec<_> = std::thread::scope(|scope| {
        let gateway = &gateway;
        let clients: Vec<_> = cases
            .iter()
            .map(|case| scope.spawn(move || (*case, lateness(gateway, *case))))
            .collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    gateway.records(cases.len());

    let total = &gateway.report("")["total"];
    for (field, metric, counts) in [
        ("slo", "slo_requests_total", (|_| true) as fn(&Case) -> bool),
        ("unstreamed_slo", "slo_unstreamed_requests_total", |case| !case.streams),
    ] {
        let count = |is_so: &dyn Fn(&Case, f64) -> bool| {
            seen.iter().filter(|(case, late)| counts(case) && is_so(case, *late)).count() as u64
        };
        let surely_missed = |case: &Case, late| case.is_slow() && late > DOUBT_MS;
        let surely_met = |case: &Case, late| case.leaves_after.is_none() && late < -DOUBT_MS;
        let may_have_met =
            |case: &Case, late| case.leaves_after.is_none() && !surely_missed(case, late);
        for (verdict, expected) in [
            ("met", count(&surely_met)..=count(&may_have_met)),
            ("missed", count(&surely_missed)..=count(&|_, late| late > -DOUBT_MS)),
        ] {
            let reported = total[format!("{field}_{verdict}")].as_u64().unwrap();
            assert!(expected.contains(&reported), "{field} {verdict}: {expected:?} {total}");
            assert_eq!(gateway.metric(&format!("{metric} verdict={verdict}")), reported as f64);
        }
    }
}

#[test]
fn one_error_among_whole_replies_is_one_miss_and_none_with_the_slo_off() {
    for (config, attainment) in
        [("slo.ttft = '1m'", json!(0.95)), ("slo = { ttft = 'off', tpot = 'off' }", Value::Null)]
    {
        let mocks = Mock::fleet(["a"]);
        let gateway = Gateway::over(&mocks, config);
        (0..19).for_each(|_| drop(gateway.call(&chat("Hi")).served_by()));
        mocks[0].answer(|call| call.reply(500, "{}"));
        gateway.call(&chat("Hi")).assert_error(502, "backend_error");
        gateway.records(20);
        let total = &gateway.report("")["total"];
        assert_eq!(
            [&total["slo_attainment"], &total["unstreamed_slo_attainment"]],
            [&attainment; 2]
        );
    }
}

#[test]
fn a_whole_reply_that_waited_at_the_gateway_past_the_ttft_target_misses() {
    let mocks = Mock::fleet(["a"]);
    let config = "slo = { ttft = '100ms', tpot = '1m' }\nbackends.a.slots = 1";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let mut first = gateway.open(&stream("Hi"));
    let running = gate.next();
    let mut second = gateway.open(&chat("Hi"));
    gateway.wait_for_metric("queued_requests", 1);
    pause(150);
    running.ok();
    first.finish();
    gate.next().reply(200, r#"{"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":9}}"#);
    second.finish();
    assert_eq!(gateway.column("verdict", 2)[1], "missed");
}

#[test]
fn time_lost_on_a_failing_backend_is_its_miss_and_not_the_next_ones() {
    let mocks = [Mock::new("a", Face::Generic), Mock::new("b", Face::Vllm)];
    let setup = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, "slo.ttft = '2s'") };
    let gateway = setup.start();
    mocks[0].answer(|call| {
        pause(2100);
        call.reply(500, "{}");
    });
    let mut clients = [(); 6].map(|()| gateway.open(&stream("Hi")));
    assert_eq!(clients.each_mut().map(|client| client.finish().served_by()), ["b"; 6]);
    gateway.records(6);

    let failed = mocks[0].posts().len();
    let figures = |row: &Value| json!([row["requests"], row["failed_over"], row["slo_missed"]]);
    for key in ["backend", "engine"] {
        let report = gateway.report(&format!("--by {key}"));
        let groups = report["groups"].as_array().unwrap();
        let row = |name| groups.iter().find(|row| row[key] == name).unwrap();
        let [a, b] = if key == "backend" { ["a", "b"] } else { ["generic", "vllm"] }.map(row);
        assert_eq!([a, b].map(figures), [json!([0, failed, failed]), json!([6, 0, 0])]);
        assert_eq!([&a["slo_held"], &b["slo_held"]], [false, true]);
        assert_eq!(report["total"]["slo_missed"], failed);
        let longest =
            |row: &Value| Duration::from_secs_f64(row["ttft_ms"]["p99"].as_f64().unwrap() / 1e3);
        assert!((longest(b)..longest(&report["total"])).contains(&Duration::from_secs(2)));
        assert_has(&report["findings"].to_string(), "a fails 100% of its requests");
    }
    assert_eq!(figures(&gateway.report("--backend a")["total"]), json!([0, failed, failed]));
    assert_eq!(figures(&gateway.report("--backend b")["total"]), json!([6, 0, 0]));
    assert_eq!(gateway.metric("slo_requests_total backend=a verdict=missed"), failed as f64);
    assert_eq!(gateway.metric("slo_requests_total backend=b verdict=missed"), 0.0);
}

#[test]
fn a_stopped_streams_tokens_have_one_count_everywhere() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, "tenants.t.keys = ['t']"), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi").key("t"));
    let mut call = gate.next();
    call.begin(&(token("word").repeat(49) + &token("last")));
    client.read_until("last");
    drop(client);
    gateway.records(1);
    assert_eq!(gateway.report("")["total"]["output_tokens"], 50);
    for metric in ["tenant_tokens_total kind=output", "tokens_total kind=output"] {
        assert_eq!(gateway.metric(metric), 50.0);
    }
}

/// The client waits for `ms` on a backend that never answers, and leaves.
fn abandon(gateway: &Gateway, gate: &Gate, request: &Request, ms: u64) {
    let (client, hung) = (gateway.open(request), gate.next());
    pause(ms);
    drop(client);
    assert!(hung.is_dropped_by_gateway());
}

#[test]
fn a_hung_backend_whose_clients_leave_whole_replies_never_holds_the_slo() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, "slo.ttft = '1m'"), Gate::on(&mocks));
    let mut served = gateway.open(&chat("Hi"));
    gate.next().ok();
    served.finish();
    gateway.reload(&config_for(&mocks, "slo = { ttft = '1s', tpot = '1m' }"));
    for request in [chat("Hi"), chat("Hi").with("max_tokens", 4000)] {
        abandon(&gateway, &gate, &request, 1100);
    }
    assert_eq!(gateway.column("verdict", 3), json!(["met", "unjudged", "unjudged"]));

    let report = gateway.report("--by backend");
    for row in [&report["total"], &report["groups"][0]] {
        assert_eq!(
            json!([row["slo_unjudged"], row["slo_unjudged_cancelled"], row["slo_held"]]),
            json!([2, 2, null])
        );
    }
    assert_eq!(report["findings"][0]["kind"], "slo_undecided");
    let table = gateway.sandbox.run("report", 0);
    assert!(table.contains("undecided for p99") && !table.contains("holds"), "{table}");
    assert_eq!(gateway.metric("slo_requests_total verdict=unjudged"), 2.0);
}

#[test]
fn an_abandoned_whole_reply_misses_once_one_that_fills_the_context_would_have_been_due() {
    let mocks = Mock::fleet(["a"]);
    let config = "slo = { ttft = '500ms', tpot = '1ms' }\nbackends.a.context = 200";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    for request in [chat("Hi"), chat("Hi").with("max_tokens", 1_000_000)] {
        abandon(&gateway, &gate, &request, 750);
    }
    assert_eq!(gateway.column("verdict", 2), json!(["missed", "missed"]));
    assert_eq!(gateway.report("")["total"]["slo_held"], false);
}

#[test]
fn a_whole_reply_with_several_choices_is_due_when_its_longest_is() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let choice =
        |(index, tokens)| json!({"index": index, "message": {"content": "a ".repeat(tokens)}});
    let choices: Vec<_> = [2, 60, 2, 2].into_iter().enumerate().map(choice).collect();
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 66});
    let mut client = gateway.open(&chat("Hi").with("n", 4));
    gate.next().reply(200, &json!({"choices": choices, "usage": usage}).to_string());
    client.finish();
    assert_eq!(gateway.column("deadline_tokens", 1), json!([60]));
}

#[test]
fn a_stream_with_several_choices_is_judged_by_the_pace_of_each() {
    let mocks = Mock::fleet(["a"]);
    let config = "slo = { ttft = '1m', tpot = '20ms' }";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let of_each = |says: Value| -> String {
        let event = |index: usize| {
            let mut choice = says.clone();
            choice["index"] = index.into();
            format!("data: {}\n\n", json!({"choices": [choice]}))
        };
        (0..8).map(event).collect()
    };
    let step = |nth: usize| of_each(json!({"delta": {"content": format!("<{nth}>")}}));
    // Over all eight choices, a token comes well inside the target.
    for leaves in [false, true] {
        let mut client = gateway.open(&stream("Hi").with("n", 8));
        let mut call = gate.next();
        call.begin(&step(0));
        client.read_until("<0>");
        for nth in 1..4 {
            pause(40);
            call.send(&step(nth));
        }
        client.read_until("<3>");
        if !leaves {
            call.send(&(of_each(json!({"finish_reason": "stop"})) + DONE));
            call.end();
            client.finish();
        }
    }
    assert_eq!(gateway.column("verdict", 2), json!(["missed", "missed"]));
    let total = &gateway.report("")["total"];
    assert!(total["tpot_ms"]["p50"].as_f64() >= Some(40.0), "{total}");
}
