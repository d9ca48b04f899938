//! A stream that breaks after its first token is finished on another backend.

use crate::support::*;
use crate::translate::events;

fn engines() -> [Mock; 2] {
    [Mock::new("a", Face::Vllm), Mock::new("b", Face::LlamaCpp)]
}

fn event(id: &str, choice: Value) -> String {
    format!("data: {}\n\n", json!({"id": id, "created": id.len(), "choices": [choice]}))
}

/// A chat's opening, and a chunk for each text.
fn says(id: &str, texts: &[&str]) -> String {
    let role = event(id, json!({"delta": {"role": "assistant", "content": ""}}));
    let chunks = texts.iter().map(|text| event(id, json!({"delta": {"content": text}})));
    role + &chunks.collect::<String>()
}

fn ends(id: &str, prompt: u32, output: u32) -> String {
    let usage = json!({
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": prompt},
    });
    let usage = json!({"id": id, "choices": [], "usage": usage});
    event(id, json!({"delta": {}, "finish_reason": "stop"})) + &format!("data: {usage}\n\n{DONE}")
}

fn with_usage(request: Request) -> Request {
    request.with("stream_options", json!({"include_usage": true}))
}

/// Checks that it is one whole reply, and returns its text and its last event.
#[track_caller]
fn one_reply(reply: &Reply) -> (String, Value) {
    let data = reply.body.strip_suffix(DONE).unwrap_or_else(|| panic!("{reply:?}")).lines();
    let events: Vec<Value> =
        data.filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect();
    for key in ["id", "created"] {
        assert!(events.iter().all(|event| event[key] == events[0][key]), "{reply:?}");
    }
    assert!(reply.body.matches("\"role\"").count() <= 1, "{reply:?}");
    let choices = events.iter().map(|event| &event["choices"][0]);
    let texts = choices.filter_map(|it| it["delta"]["content"].as_str().or(it["text"].as_str()));
    (texts.collect(), events.last().unwrap().clone())
}

/// Has a backend send `events`, and returns once the client has them.
fn begin(gateway: &Gateway, gate: &Gate, request: &Request, events: &str) -> (Client, Call) {
    let (mut client, mut call) = (gateway.open(request), gate.next());
    call.begin(events);
    client.read_until(events);
    (client, call)
}

#[test]
fn however_a_stream_breaks_the_client_gets_one_reply_and_usage_that_adds_up() {
    let breaks: [fn(Call); 7] = [
        Call::hang_up,
        Call::reset,
        Call::end,
        |mut call| _ = call.send("data: {\"choices\":[{\"delta\":{\"content\":\"lost"),
        |mut call| _ = call.send("data: {\"error\":{\"message\":\"died\",\"code\":500}}\n\n"),
        |mut call| {
            let abort = json!({"delta": {"content": "lost"}, "finish_reason": "abort"});
            call.send(&(event("first", abort) + DONE));
            call.end();
        },
        |mut call| {
            let said = json!({"error": {"message": "Failed to parse input at pos 9", "code": 500}});
            call.send(&format!("data: {said}\n\n"));
        },
    ];
    let request = with_usage(stream("Hi")).with("max_tokens", 10).with("min_tokens", 5);
    for break_it in breaks {
        let mocks = engines();
        let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
        let (mut client, call) =
            begin(&gateway, &gate, &request, &says("first", &["Say", " \"é\"", "\n"]));
        let broken = call.backend;
        break_it(call);

        let call = gate.next();
        let (sent, last) = (call.seen.json(), call.backend);
        assert_eq!(sent["messages"][1], json!({"role": "assistant", "content": "Say \"é\"\n"}));
        assert_eq!(
            json!([sent["continue_final_message"], sent["add_generation_prompt"]]),
            json!([true, false])
        );
        assert_eq!([&sent["max_tokens"], &sent["min_tokens"]], [7, 2]);
        call.replay(&(says("the second", &["and", " stop"]) + &ends("the second", 12, 2)));

        let (text, last_event) = one_reply(&client.finish());
        assert_eq!(text, "Say \"é\"\nand stop");
        let usage = json!({
            "prompt_tokens": 9,
            "completion_tokens": 5,
            "total_tokens": 14,
            "prompt_tokens_details": {"cached_tokens": 9},
        });
        assert_eq!(last_event["usage"], usage);
        let record = &gateway.records(1)[0];
        let columns = "outcome attempts resumes backend failed_backend prompt_tokens output_tokens";
        assert_eq!(
            columns.split(' ').map(|name| record[name].clone()).collect::<Value>(),
            json!(["ok", 2, 1, last, broken, 9, 5])
        );
        assert_eq!(
            gateway.metric(&format!("broken_streams_total backend={broken} result=resumed")),
            1.0
        );
        assert_eq!(gateway.metric("itl_seconds_count"), 4.0);
        let explained =
            gateway.admin_json(&format!("/api/requests/{}", record["id"].as_str().unwrap()));
        assert_eq!(explained["resumes"], 1);
        gateway.wait_for_metric("backend_in_flight", 0);
        gateway.wait_for_metric("buffered_bytes", 0);
    }
}

#[test]
fn a_stalled_completion_is_resumed_and_kept_alive_meanwhile() {
    let mocks = engines();
    let config = "limits = { stream_idle_timeout = '300ms', keep_alive = '400ms' }";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let text = |id, text| event(id, json!({"text": text}));
    let request = completion(json!("One,")).with("stream", true);
    let (mut client, stalled) = begin(&gateway, &gate, &request, &text("first", " two,"));
    let call = gate.next();
    assert_eq!(call.seen.json()["prompt"], "One, two,");
    assert!(stalled.is_dropped_by_gateway());
    client.read_until(&format!("{}: keep-alive", text("first", " two,")));
    call.replay(&(text("the second", " three") + FINISH + USAGE + DONE));
    let (text, last_event) = one_reply(&client.finish());
    assert_eq!((&*text, &last_event["usage"]), (" two, three", &Value::Null));
}

#[test]
fn each_resume_extends_the_clients_own_prefill_until_the_attempts_are_spent() {
    let mocks = ["a", "b", "c", "d"].map(|name| Mock::new(name, Face::Vllm));
    let config = "models.smollm2.caps.max_tokens = 9";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let turns = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "0"}]);
    let request = stream("").with("messages", turns).with("continue_final_message", true);
    for is_third_whole in [true, false] {
        let mut client = gateway.open(&request);
        for (nth, prefill) in ["0", "0 1", "0 1 2"].into_iter().enumerate() {
            let mut call = gate.next();
            let sent = call.seen.json();
            assert_eq!(
                json!([sent["messages"][1]["content"], sent["max_tokens"]]),
                json!([prefill, 9 - nth])
            );
            call.begin(&says(call.backend, &[&format!(" {}", nth + 1)]));
            client.read_until(&format!("\" {}\"", nth + 1));
            if nth == 2 && is_third_whole {
                call.send(&ends("last", 12, 1));
            }
        }
        match is_third_whole {
            true => assert_eq!(one_reply(&client.finish()).0, " 1 2 3"),
            false => assert_eq!(client.finish().error_event()["code"], "backend_error"),
        }
    }
    for (name, values) in [("resumes", [2, 2]), ("attempts", [3, 3]), ("output_tokens", [3, 3])] {
        assert_eq!(gateway.column(name, 2), json!(values));
    }
}

#[test]
fn what_a_prefill_cannot_stand_for_still_ends_in_the_error_event() {
    let (plain, text) = (stream("Hi"), token("one"));
    let with = |key: &str, value: Value| (plain.clone().with(key, value), text.clone());
    let after = |more: Value| (plain.clone(), text.clone() + &delta(more));
    let bare = |prompt: Value| completion(prompt).with("stream", true);
    let cases = [
        with("n", json!(2)),
        with("response_format", json!({"type": "json_object"})),
        with("guided_regex", json!("a+")),
        with("tool_choice", json!("required")),
        with("echo", json!(true)),
        with("stop", json!(["x", "ne more"])),
        with("add_generation_prompt", json!(false)),
        with("messages", json!([{"role": "assistant", "content": "Well,"}])),
        with("model", json!("off")),
        with("model", json!("schema")),
        with("model", json!("stripped")),
        after(json!({"tool_calls": [{"index": 0, "function": {"name": "f"}}]})),
        after(json!({"reasoning_content": "Hm"})),
        after(json!({"content": "</think>"})),
        (plain.clone(), text.clone() + "data: {\"almost\":NaN}\n\n"),
        (bare(json!([1, 2])), text.clone()),
        (bare(json!("Hi")).with("logprobs", 0), text.clone()),
    ];
    let mocks = engines();
    let model = |name, key| {
        format!("models.{name} = {{ backends = {{ a = '{MODEL}', b = '{MODEL}' }}, {key} }}\n")
    };
    let config = model("off", "resume = false")
        + &model("schema", "defaults.response_format.type = 'json_object'")
        + &model("stripped", "remove = ['continue_final_message']")
        + &model(MODEL, "resume = true");
    let gateway = Gateway::over(&mocks, &config);
    for (sent, (request, events)) in cases.into_iter().enumerate() {
        mocks.iter().for_each(|mock| {
            let events = events.clone();
            mock.answer(move |call| call.replay(&events));
        });
        gateway.call(&request).error_event();
        assert_eq!(mocks[0].posts().len() + mocks[1].posts().len(), sent + 1, "{}", request.body);
    }
    wait_until("each is logged", || gateway.process.output().matches("not_resumed=").count() == 17);
    for why in ["resume = false", "from a prefill", "more than plain text", "a stop string"] {
        assert_has(&gateway.process.output(), why);
    }
    // The same break is resumed when nothing stands in the way.
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let gate = Gate::on(&mocks);
    let mut client = gateway.open(&plain.with("stop", "more").with("tools", tools));
    gate.next().replay(&text);
    gate.next().ok();
    assert_eq!(one_reply(&client.finish()).0, "oneHi");
}

#[test]
fn only_an_engine_that_takes_a_prefill_and_only_the_same_model_continues() {
    let faces = [("a", Face::Vllm), ("o", Face::Ollama), ("g", Face::Generic), ("f", Face::Vllm)];
    let mocks = faces.map(|(name, face)| Mock::new(name, face));
    let config = "models.smollm2 = { backends = { a = 'smollm2', o = 'smollm2', g = 'smollm2' }, fallback = 'other' }\n\
        models.other.backends.f = 'smollm2'";
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, config) }.start();
    mocks[0].answer(|call| call.replay(&token("one")));
    let mut sent = 0;
    wait_until("a has had it", || {
        sent += 1;
        gateway.call(&stream("Hi")).body.contains("backend_error")
    });
    assert_eq!(mocks.iter().map(|mock| mock.hits(CHAT)).sum::<usize>(), sent);
    assert_has(&gateway.process.wait_for("stream failed"), "no other backend took it");
    assert_eq!(gateway.metric("broken_streams_total backend=a result=failed"), 1.0);
}

#[test]
fn a_backend_that_refuses_the_prefill_or_reasons_anew_is_passed_over() {
    let mocks = ["a", "b", "c", "d"].map(|name| Mock::new(name, Face::Vllm));
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    gate.next().replay(&token("one"));
    gate.next().reply(400, "{}");
    gate.next().replay(&(delta(json!({"reasoning": "two"})) + FINISH + DONE));
    gate.next().ok();
    assert_eq!(client.finish().body, [&token("one"), &token("Hi"), FINISH, DONE].concat());
}

#[test]
fn a_stream_that_breaks_after_all_its_text_is_ended_without_a_backend() {
    let mocks = engines();
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let finish = event("first", json!({"delta": {}, "finish_reason": "stop"}));
    for (limit, more, reason) in [(2, "", "length"), (9, &*finish, "stop")] {
        let (request, events) =
            (stream("Hi").with("max_tokens", limit), says("first", &["a", "b"]) + more);
        let (mut client, call) = begin(&gateway, &gate, &request, &events);
        call.hang_up();
        let (text, last) = one_reply(&client.finish());
        assert_eq!(json!([text, last["choices"][0]["finish_reason"]]), json!(["ab", reason]));
    }
    assert_eq!(gateway.column("outcome", 2), json!(["ok", "ok"]));
    assert_eq!(gateway.column("finish_reason", 2), json!(["length", "stop"]));
}

#[test]
fn a_client_that_leaves_while_it_waits_for_the_rest_frees_everything() {
    let mocks = engines();
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let (client, call) = begin(&gateway, &gate, &stream("Hi"), &token("one"));
    call.hang_up();
    let call = gate.next();
    drop(client);
    assert!(call.is_dropped_by_gateway());
    let record = &gateway.records(1)[0];
    assert_eq!(json!([record["outcome"], record["output_tokens"]]), json!(["cancelled", 1]));
    gateway.wait_for_metric("backend_in_flight", 0);
    gateway.wait_for_metric("buffered_bytes", 0);
}

#[test]
fn a_tenant_pays_once_keeps_its_one_place_and_its_cache_stays_private() {
    let mocks = engines();
    let config = "tenants.t = { keys = ['k'], max_concurrency = 1, tokens_per_minute = 600 }\n\
        tenants.other.keys = ['o']";
    // On a slow machine tokens come back, so only a second charge for the prompt must show.
    let request = with_usage(stream(&words(0, 250))).with("max_tokens", 9).key("k");
    for first in ["a", "b"] {
        let gateway = Gateway::over(&mocks, config);
        let (gate, other) = (Gate::on(&mocks), if first == "a" { "b" } else { "a" });
        let steer =
            |verb| gateway.call_admin(&Request::post(&format!("/api/backends/{other}/{verb}"), ""));
        steer("drain");
        let (mut client, call) = begin(&gateway, &gate, &request, &says("x", &["one"]));
        steer("resume");
        call.hang_up();
        let call = gate.next();
        assert_eq!(call.seen.json()["cache_salt"].is_string(), other == "a");
        call.replay(&(token("two") + &ends("x", 261, 1)));
        let usage = &one_reply(&client.finish()).1["usage"];
        assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [260, 2]);
        assert!(usage["prompt_tokens_details"].is_null(), "{usage}");

        gateway.records(1);
        assert_eq!(gateway.metric("tenant_tokens_total"), 262.0);
        mocks.iter().for_each(|mock| mock.answer(Call::ok));
        gateway.call(&request).served_by();
    }
}

#[test]
fn an_arm_whose_stream_is_finished_by_another_has_failed_it() {
    let mocks = engines();
    let gateway = Gateway::over(&mocks, A_B);
    let in_new = gateway.routes(0..10).iter().position(|it| it == "new/b").unwrap();
    mocks[1].answer(|call| call.replay(&token("one")));
    let reply = gateway.call(&turn(in_new));
    assert_eq!((reply.arm(), &*one_reply(&reply).0), ("new", "oneHi"));
    let record = &gateway.records(11)[10];
    assert_eq!([&record["arm"], &record["role"], &record["backend"]], ["new", "diverted", "a"]);
    assert_eq!(gateway.metric("experiment_requests_total arm=new result=failed_over"), 1.0);
    wait_until("it is reported", || experiment_report(&gateway, "")["arms"][1]["failovers"] == 1);
}

#[test]
fn a_backend_that_drains_or_is_removed_hands_its_streams_over_at_the_deadline() {
    const DEADLINE: &str = "limits.drain_timeout = '50ms'";
    for is_removed in [false, true] {
        let mocks = engines();
        let gateway = Gateway::over(&mocks[..1], DEADLINE);
        let gate = Gate::on(&mocks);
        let (mut client, moved) = begin(&gateway, &gate, &stream("Hi"), &token("one"));
        let schema = stream("Hi").with("response_format", json!({"type": "json_object"}));
        let (mut staying, stays) = begin(&gateway, &gate, &schema, &token("{}"));
        gateway.reload(&config_for(&mocks[usize::from(is_removed)..], DEADLINE));
        if !is_removed {
            gateway.call_admin(&Request::post("/api/backends/a/drain", ""));
        }
        gate.next().ok();
        assert!(moved.is_dropped_by_gateway());
        assert_eq!(one_reply(&client.finish()).0, "oneHi");
        stays.finish();
        staying.finish().served_by();
    }
}

#[test]
fn what_is_kept_for_resuming_is_counted_and_never_refuses_a_request() {
    let mocks = ["a", "b"].map(|name| Mock::new(name, Face::Vllm));
    let gateway = Gateway::over(&mocks, "limits = { max_body = '1MB', max_buffered = '2MB' }");
    let (gate, large) = (Gate::on(&mocks), stream("Hi").with("padding", "x".repeat(400_000)));
    let mut streams = Vec::from([(); 6].map(|()| begin(&gateway, &gate, &large, &token("one"))));
    assert!((8e5..1e6).contains(&gateway.metric("buffered_bytes")));
    let (mut client, call) = streams.pop().unwrap();
    call.hang_up();
    client.finish().error_event();
    assert_has(&gateway.process.wait_for("stream failed"), "limits.max_buffered");
    let (mut client, call) = streams.remove(0);
    call.hang_up();
    gate.next().ok();
    assert_eq!(one_reply(&client.finish()).0, "oneHi");
}

#[test]
fn an_emulated_engine_that_crashes_leaves_the_same_text_and_usage_as_one_that_does_not() {
    let mut fleet = Emulated::start(&[("llamacpp-4090", 50.0), ("vllm-4090", 0.2)]);
    let gateway = fleet.gateway("");
    let steer = |action| gateway.call_admin(&Request::post(&format!("/api/backends/{action}"), ""));
    let request = with_usage(stream("Hi")).with("max_tokens", 300);
    steer("e0/drain");
    let mut client = gateway.open(&request);
    client.read_until("\"content\":\" ");
    steer("e0/resume");
    fleet.crash_last();
    let [resumed, unbroken] = [client.finish(), gateway.call(&request)].map(|reply| {
        let (text, last) = one_reply(&reply);
        json!([text, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]])
    });
    assert_eq!(resumed, unbroken);
    assert_eq!(gateway.column("resumes", 2), json!([1, 0]));
    let rows = gateway.report("--by backend")["groups"].clone();
    assert_eq!([&rows[0]["requests"], &rows[1]["failed_over"]], [2, 1]);
}

#[test]
fn the_engine_that_resumes_counts_the_text_or_else_each_word_is_a_token() {
    for (face, field) in [(Face::Vllm, "prompt"), (Face::LlamaCpp, "content")] {
        let mocks = ["a", "b"].map(|name| Mock::new(name, face));
        let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
        let request = with_usage(stream("Hi")).with("max_tokens", 10).with("min_tokens", 10);
        for (counted, delivered) in [(7, 7), (0, 3), (500, 3), (10, 10)] {
            let count = json!({"tokens": vec![1; counted]});
            mocks.iter().for_each(|mock| mock.page("/tokenize", 200, &count));
            let (mut client, mut call) =
                begin(&gateway, &gate, &request, &says("x", &["龍 鳳 麒"]));
            call.send("data: {\"error\":{\"message\":\"Failed to parse input at pos 9\"}}\n\n");
            if delivered == 10 {
                assert_eq!(one_reply(&client.finish()).1["choices"][0]["finish_reason"], "length");
                continue;
            }
            let call = gate.next();
            let sent = call.seen.json();
            assert_eq!([&sent["max_tokens"], &sent["min_tokens"]], [10 - delivered; 2]);
            let seen = mocks.iter().find(|mock| mock.name == call.backend).unwrap().seen();
            let asked = seen.iter().rfind(|seen| seen.path() == "/tokenize").unwrap();
            assert_eq!(asked.json()[field], "龍 鳳 麒");
            call.replay(&(token("麟") + &ends("x", 9 + delivered, 3)));
            let usage = &one_reply(&client.finish()).1["usage"];
            assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [9, delivered + 3]);
        }
        assert_eq!(gateway.column("output_tokens", 4), json!([10, 6, 6, 10]));
        assert!(gate.is_empty());
        gateway.wait_for_metric("backend_in_flight", 0);
    }
}

#[test]
fn a_tenant_that_fills_its_share_of_memory_leaves_another_its_resume() {
    let mocks = ["a", "b"].map(|name| Mock::new(name, Face::Vllm));
    let config = "limits = { max_body = '1MB', max_buffered = '2MB' }
        tenants.big = { keys = ['b'], max_concurrency = 1 }
        tenants.small.keys = ['s']";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let padded = |bytes| stream("Hi").with("padding", "x".repeat(bytes));
    let _running = (gateway.open(&padded(200_000).key("b")), gate.next());
    let queue = |nth| {
        let client = gateway.open(&padded(200_000).key("b"));
        gateway.wait_for_metric("tenant_queued_requests", nth);
        client
    };
    let _queued: Vec<_> = (1..=4).map(queue).collect();
    assert!(gateway.metric("buffered_bytes") > 1e6);
    let (mut client, call) = begin(&gateway, &gate, &padded(50_000).key("s"), &token("one"));
    mocks.iter().for_each(|mock| mock.answer(Call::ok));
    call.hang_up();
    assert_eq!(one_reply(&client.finish()).0, "oneHi");
}

/// A captured stream, up to the event that has `part`.
fn until(file: &str, part: &str) -> String {
    let sent = capture(file);
    let at = sent.find(part).unwrap();
    sent[..at + sent[at..].find("\n\n").unwrap() + 2].to_owned()
}

#[test]
fn messages_and_responses_go_on_as_one_stream_whoever_began_them() {
    let mocks = ["a", "b", "c"].map(|name| Mock::new(name, Face::Vllm));
    for (engine, translate) in
        [("vllm", "auto"), ("llamacpp", "auto"), ("ollama", "auto"), ("vllm", "always")]
    {
        let config = ["a", "b", "c"].map(|it| format!("backends.{it}.translate = '{translate}'\n"));
        let (gateway, gate) = (Gateway::over(&mocks, &config.concat()), Gate::on(&mocks));
        let resumed = |request: Request, api: &str| {
            let mut client = gateway.open(&request.with("stream", true));
            let api = if translate == "always" { "chat" } else { api };
            gate.next().replay(&until(&format!("{engine}/{api}.sse"), "\"!\""));
            for (prefill, rest) in [
                ("Hello!", says("second", &[" I"])),
                ("Hello! I", says("third", &[" am"]) + &ends("third", 36, 1)),
            ] {
                let call = gate.next();
                assert_eq!(call.seen.path(), CHAT);
                assert_eq!(call.seen.json()["messages"][1]["content"], prefill);
                call.replay(&rest);
            }
            events(&client.finish())
        };
        let kinds =
            |events: &[Value]| events.iter().map(|it| it["type"].clone()).collect::<Value>();
        let unbroken = |api: &str| {
            let body = capture(&format!("llamacpp/{api}.sse"));
            let names = body.lines().filter_map(|line| line.strip_prefix("event: "));
            names.collect::<Value>()
        };

        let events = resumed(message("Hi").with("max_tokens", 9), "messages");
        assert_eq!(kinds(&events), unbroken("messages"));
        assert!(events[1..7].iter().all(|event| event["index"] == 0));
        let usage = json!({"input_tokens": 0, "cache_read_input_tokens": 33, "output_tokens": 4});
        assert_eq!(events[7]["usage"], usage);

        let events = resumed(response("Hi"), "responses");
        assert_eq!(kinds(&events), unbroken("responses"));
        let (last, item) = (&events[11]["response"], &events[2]["item"]["id"]);
        assert_eq!([&last["id"], &last["output"][0]["id"]], [&events[0]["response"]["id"], item]);
        assert!(events[3..10].iter().all(|event| event["item_id"] == *item));
        assert_eq!(last["output"][0]["content"][0]["text"], "Hello! I am");
        assert_eq!([&last["usage"]["input_tokens"], &last["usage"]["output_tokens"]], [33, 4]);
        let numbers: Vec<_> =
            events.iter().filter_map(|it| it["sequence_number"].as_u64()).collect();
        assert!(numbers.iter().copied().eq(0..numbers.len() as u64), "{numbers:?}");

        assert_eq!(gateway.column("resumes", 2), json!([2, 2]));
        assert_eq!(gateway.column("translated", 2), json!([1, 1]));
        // The first backend never had the whole of it.
        let going_on = response("And?").with("previous_response_id", last["id"].clone());
        gateway.call(&going_on).assert_error(400, "invalid_request");
    }
}

#[test]
fn a_broken_message_is_ended_if_it_has_all_its_text_and_fails_if_chat_cannot_go_on() {
    let mocks = engines();
    let text = until("vllm/messages.sse", "\"!\"");
    let thinking = text.replace(r#"{"type":"text","text":""}"#, r#"{"type":"thinking"}"#);
    let request = message("Hi").with("stream", true);
    for (request, sent, ending) in [
        (request.clone().with("max_tokens", 2), text.clone(), "message_stop"),
        (request.clone(), until("vllm/messages.sse", "max_tokens"), "message_stop"),
        (request.clone(), thinking, "error"),
        (request.clone().with("mcp_servers", json!([{}])), text.clone(), "error"),
        (request.clone().with("tool_choice", json!({"type": "any"})), text.clone(), "error"),
    ] {
        let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
        let mut client = gateway.open(&request);
        let mut call = gate.next();
        call.begin(&sent);
        client.read_until(&sent);
        call.hang_up();
        let events = events(&client.finish());
        let [.., before, last] = &events[..] else { panic!("{events:?}") };
        assert_eq!(last["type"], ending);
        assert_eq!(before["delta"]["stop_reason"] == "max_tokens", ending == "message_stop");
        assert!(gate.is_empty());
    }
    let config = "backends.a.translate = 'never'\nbackends.b.translate = 'never'";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let mut client = gateway.open(&request);
    gate.next().replay(&text);
    assert_eq!(events(&client.finish()).pop().unwrap()["type"], "error");
}
