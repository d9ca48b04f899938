//! Messages and Responses on backends that take them only as chat completions.

use std::collections::BTreeSet;

use crate::support::*;

const MESSAGES: &str = "/v1/messages";
const ALWAYS: &str = "backends.a.translate = 'always'\n";

fn chat_only(call: Call) {
    if call.seen.path() == CHAT { call.ok() } else { call.reply(404, "404 page not found") }
}

fn paths(mock: &Mock) -> Vec<String> {
    mock.posts().iter().map(|post| post.path().to_owned()).collect()
}

/// Checks that each is named for its type, as Anthropic's SDKs need.
#[track_caller]
pub fn events(reply: &Reply) -> Vec<Value> {
    let events = reply.body.split_terminator("\n\n").map(|event| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        data
    });
    events.collect()
}

#[test]
fn by_default_a_chat_only_backend_serves_both_apis_and_is_asked_for_each_route_once() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "models.public.backends.a = 'smollm2'");
    mocks[0].answer(chat_only);
    let call = |request: Request, streams| {
        gateway.call(&request.with("model", "public").with("stream", streams))
    };
    let whole = call(message("Hi"), false).json();
    assert_eq!([&whole["content"][0]["text"], &whole["model"]], ["Hi", "public"]);
    assert_eq!(events(&call(message("Hi"), true))[2]["delta"]["text"], "Hi");
    assert_eq!(call(response("Hi"), false).json()["output"][0]["content"][0]["text"], "Hi");
    let last = events(&call(response("Hi"), true)).pop().unwrap();
    assert_eq!([&last["type"], &last["response"]["model"]], ["response.completed", "public"]);
    assert_eq!(paths(&mocks[0]), [MESSAGES, CHAT, CHAT, "/v1/responses", CHAT, CHAT]);
    assert_eq!(mocks[0].posts()[1].json()["model"], MODEL);
    for record in gateway.records(4) {
        let found = ["outcome", "translated", "attempts"].map(|name| record[name].clone());
        assert_eq!(json!(found), json!(["ok", 1, 1]));
    }
    assert_eq!(gateway.metric("failed_attempts_total"), 0.0);

    let count = Request::post("/v1/messages/count_tokens", message("Hi").body);
    assert!(call(count, false).json()["input_tokens"].as_u64().unwrap() > 0);
    let refused =
        call(response("And?").with("previous_response_id", last["response"]["id"].clone()), false);
    refused.assert_error(400, "invalid_request");
    assert_has(&refused.body, "which no backend keeps; send the whole conversation");
    gateway.wait_for_metric("buffered_bytes", 0);
}

#[test]
fn a_refusal_is_learnt_only_for_like_requests_of_the_same_tenant() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, "tenants.t.keys = ['t']\ntenants.u.keys = ['u']");
    let refusal = r#"{"error":{"message":"Jinja Exception: System message must be first"}}"#;
    mocks[0].answer(move |call| match call.seen.path() {
        CHAT if call.seen.body.contains("wrong") => call.reply(400, r#"{"error":"Chat says no"}"#),
        CHAT => call.ok(),
        _ if call.seen.body.contains("system") => call.reply(500, refusal),
        MESSAGES => call.reply(200, &capture("llamacpp/messages.json")),
        _ => call.reply(200, r#"{"input_tokens":1}"#),
    });
    let late = |text: &str| {
        let turns = json!([{"role": "user", "content": text}, {"role": "system", "content": "S"}]);
        message("").with("messages", turns)
    };
    // What chat refuses too teaches nothing, and gets the route's own answer.
    assert_eq!(gateway.call(&late("wrong").key("t")).body, refusal);
    for request in
        [late("1").key("t"), late("2").key("t"), message("3").key("t"), late("4").key("u")]
    {
        gateway.call(&request).served_by();
    }
    assert_eq!(paths(&mocks[0]), [MESSAGES, CHAT, MESSAGES, CHAT, CHAT, MESSAGES, MESSAGES, CHAT]);
    assert_eq!(gateway.column("translated", 5), json!([0, 1, 1, 0, 1]));
    assert_eq!(gateway.metric("failed_attempts_total"), 0.0);
    let count = Request::post("/v1/messages/count_tokens", late("5").body).key("t");
    assert!(gateway.call(&count).json()["input_tokens"].as_u64().unwrap() > 1);
}

#[test]
fn what_cannot_be_translated_goes_to_a_native_backend_or_is_refused_by_name() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let config = "backends.b.translate = 'never'\n\
        models.mixed.backends = { a = 'smollm2', b = 'smollm2' }\n\
        models.a = { backends.a = 'smollm2' }\n\
        models.b = { backends.b = 'smollm2' }\n\
        models.c = { backends.c = 'smollm2', remove = ['conversation'] }";
    let gateway = Setup {
        flags: "--policy round-robin",
        ..Setup::new(&mocks, &(ALWAYS.to_owned() + config))
    }
    .start();
    mocks[1].answer(|call| call.reply(200, &capture("vllm/responses.json")));
    mocks[2].answer(chat_only);
    let search =
        |model| response("Hi").with("model", model).with("tools", json!([{"type": "web_search"}]));
    assert_eq!([(); 3].map(|()| gateway.call(&search("mixed")).served_by()), ["b"; 3]);
    let prefill = message("").with("messages", json!([{"role": "assistant", "content": "Well"}]));
    for (request, field) in [
        (search("a"), "tools[0].type is"),
        (search("c"), "tools[0].type is"),
        (prefill.with("model", "a"), "a prefill"),
    ] {
        let reply = gateway.call(&request);
        reply.assert_error(400, "invalid_request");
        assert_has(&reply.body, field);
    }
    assert!(mocks[0].posts().is_empty());
    // Those requests have not cost it its turn.
    let unstored = response("Hi").with("model", "mixed").with("store", false);
    let mut served = [(); 2].map(|()| gateway.call(&unstored).served_by());
    served.sort();
    assert_eq!(served, ["a", "b"]);
    gateway.call(&response("Hi").with("model", "c").with("conversation", "x")).served_by();

    mocks[1].answer(chat_only);
    assert_eq!(gateway.call(&message("Hi").with("model", "b")).status, 404);
    assert_eq!(mocks[1].hits(CHAT), 0);
}

#[test]
fn a_translation_gets_the_models_parameters_and_keeps_tenants_caches_apart() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::LlamaCpp)];
    let config = "backends.b.translate = 'always'\ntenants.t.keys = ['t']\ntenants.u.keys = ['u']\n\
        models.a = { backends.a = 'smollm2', defaults.top_p = 0.5, caps = { max_completion_tokens = 3, temperature = 1 } }\n\
        models.b.backends.b = 'smollm2'";
    let gateway = Gateway::over(&mocks, &(ALWAYS.to_owned() + config));
    let asked =
        |request: Request| request.with("model", "a").with("temperature", 2).with("priority", -1);
    for request in [chat("Hi").key("t"), message("Hi").key("t"), response("Hi").key("t")] {
        gateway.call(&asked(request)).served_by();
    }
    let sent: Vec<_> = mocks[0].posts().iter().map(|post| post.json()).collect();
    assert!(sent[0]["cache_salt"].is_string() && sent[0]["max_completion_tokens"] == 3);
    assert_eq!([&sent[1], &sent[2]], [&sent[0]; 2]);

    mocks[1].answer(|call| match call.seen.json()["stream"] == true {
        true => call.replay(&capture("llamacpp/chat.sse")),
        false => call.reply(200, &capture("llamacpp/chat.json")),
    });
    for (request, streams) in
        [message("Hi"), response("Hi")].iter().flat_map(|it| [(it, false), (it, true)])
    {
        let body =
            gateway.call(&request.clone().with("model", "b").with("stream", streams).key("t")).body;
        assert!(body.contains("\"input_tokens\":33") && !body.contains("cache"), "{body}");
    }
    assert_eq!(gateway.records(7)[6]["cached_tokens"], 32);
}

#[test]
fn a_prompt_that_ollama_cut_is_an_error_and_a_prefill_is_not_repeated() {
    let mocks = [Mock::new("a", Face::Ollama), Mock::new("b", Face::LlamaCpp)];
    let config = "backends.b.translate = 'always'\n\
        models.a.backends.a = 'smollm2'\nmodels.b.backends.b = 'smollm2'";
    let gateway = Gateway::over(&mocks, &(ALWAYS.to_owned() + config));
    let reply = |text: &str, read: u32| {
        let reply =
            json!({"choices": [{"message": {"content": text}}], "usage": {"prompt_tokens": read}});
        move |call: Call| call.reply(200, &reply.to_string())
    };
    mocks[0].answer(reply("Hi", 2048));
    let refused = gateway.call(&message("Hi").with("model", "a"));
    refused.assert_error(400, "context_length_exceeded");
    assert_eq!(refused.json()["type"], "error");

    mocks[1].answer(reply("One, two", 9));
    let turns =
        json!([{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One,"}]);
    let rest = gateway.call(&message("").with("model", "b").with("messages", turns)).json();
    assert_eq!(rest["content"][0]["text"], " two");
}

#[test]
fn errors_and_keep_alives_are_in_the_clients_own_api() {
    let mocks = Mock::fleet(["a"]);
    let config = ALWAYS.to_owned() + "limits.keep_alive = '50ms'";
    let (gateway, gate) = (Gateway::over(&mocks, &config), Gate::on(&mocks));
    let mut client = gateway.open(&message("Hi"));
    gate.next().reply(422, r#"{"object":"error","message":"Too hot"}"#);
    let error =
        json!({"type": "invalid_request_error", "message": "Too hot", "code": "invalid_request"});
    assert_eq!(client.finish().json(), json!({"type": "error", "error": error}));

    let (mut client, mut call) = (gateway.open(&message("Hi").with("stream", true)), gate.next());
    client.read_until("event: ping");
    call.begin(&token("one"));
    client.read_until("\"one\"}}\n\nevent: ping");
    call.hang_up();
    assert_eq!(events(&client.finish()).pop().unwrap()["error"]["code"], "backend_error");

    // A custom tool's input is held back while it is written.
    let tools = json!([{"type": "custom", "name": "patch"}]);
    let mut client = gateway.open(&response("Hi").with("stream", true).with("tools", tools));
    let (mut call, part) =
        (gate.next(), |function| delta(json!({"tool_calls": [{"function": function}]})));
    call.begin(&part(json!({"name": "patch", "arguments": "{\"input\":\""})));
    client.read_until("custom_tool_call");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| client.read_until("\"patch\"}}\n\nevent: keepalive"));
        while !waiting.is_finished() {
            call.send(&part(json!({"arguments": "a"})));
            pause(5);
        }
    });
    call.hang_up();
    let events = events(&client.finish());
    let created = events.iter().find(|event| event["type"] == "response.created").unwrap();
    let failed = events.last().unwrap();
    assert_eq!(
        [&failed["type"], &failed["response"]["id"]],
        [&json!("response.failed"), &created["response"]["id"]]
    );
}

#[test]
fn a_request_fails_over_between_native_and_translated_backends() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, ALWAYS) }.start();
    let gate = Gate::on(&mocks);
    for sent in 1..=2 {
        let mut client = gateway.open(&message("Hi").with("stream", true));
        gate.next().reply(500, "{}");
        let call = gate.next();
        let is_chat = call.seen.path() == CHAT;
        assert_eq!(is_chat, call.backend == "a");
        call.replay(&capture(if is_chat { "vllm/chat.sse" } else { "vllm/messages.sse" }));
        assert_eq!(events(&client.finish()).pop().unwrap()["type"], "message_stop");
        let record = gateway.records(sent).pop().unwrap();
        let found = ["translated", "attempts", "prompt_tokens"].map(|name| record[name].clone());
        assert_eq!(found, [u32::from(is_chat), 2, 33]);
    }
}

#[test]
fn an_experiment_compares_a_translated_arm_with_a_native_one() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &(ALWAYS.to_owned() + A_B));
    mocks[1].answer(|call| call.reply(200, &capture("vllm/messages.json")));
    for conversation in 0..20 {
        let request = message("Hi").header("x-session-id", &conversation.to_string());
        assert_eq!(gateway.call(&request).json()["type"], "message");
    }
    let sent = gateway.records(20).into_iter();
    let sent: BTreeSet<_> = sent.map(|it| format!("{} {}", it["arm"], it["translated"])).collect();
    assert_eq!(Vec::from_iter(sent), ["\"new\" 0", "\"old\" 1"]);
    assert_eq!(requests_in(&experiment_report(&gateway, "")), 20);
}

#[test]
fn tgi_is_never_asked_for_a_route_that_it_is_known_to_lack() {
    let mocks = Mock::fleet(["a"]);
    mocks[0].page("/health", 200, "");
    mocks[0].page("/info", 200, json!({"model_id": MODEL}));
    for (translate, status) in [("auto", 200), ("never", 404)] {
        let config = format!("backends.a.engine = 'tgi'\nbackends.a.translate = '{translate}'");
        assert_eq!(Gateway::over(&mocks, &config).call(&message("Hi")).status, status);
    }
    assert_eq!(paths(&mocks[0]), [CHAT]);
}

fn native(call: Call) {
    call.reply(200, &capture("vllm/responses.json"));
}

#[test]
fn a_response_to_be_stored_is_translated_only_if_no_backend_can_store_it() {
    let mocks = Mock::fleet(["a", "b"]);
    let config = "models.m.backends = { a = 'smollm2', b = 'smollm2' }\n\
        models.unstored = { backends = { a = 'smollm2', b = 'smollm2' }, defaults.store = false }";
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, config) }.start();
    mocks[0].answer(chat_only);
    mocks[1].answer(native);
    let first = response("Hi").with("model", "m");
    for _ in 0..4 {
        let reply = gateway.call(&first);
        assert_eq!(reply.served_by(), "b");
        let next = first.clone().with("previous_response_id", reply.json()["id"].clone());
        // Two in a row, so that each backend has its turn.
        assert_eq!(gateway.call(&first).served_by(), "b");
        assert_eq!(gateway.call(&next).served_by(), "b");
    }
    assert_eq!(paths(&mocks[0]), ["/v1/responses"]);
    assert_eq!(gateway.metric("failed_attempts_total"), 1.0);

    for request in [first.clone().with("store", false), first.clone().with("model", "unstored")] {
        let served = [(); 2].map(|()| gateway.call(&request).served_by());
        assert_eq!(BTreeSet::from(served).len(), 2);
    }
    mocks[1].answer(|call| call.reply(500, "{}"));
    let reply = gateway.call(&first);
    assert_eq!((&*reply.served_by(), &reply.json()["store"]), ("a", &json!(false)));
}

#[test]
fn a_pool_in_which_no_backend_stores_shares_such_requests() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, "") }.start();
    mocks.iter().for_each(|mock| mock.answer(chat_only));
    let served = [(); 3].map(|()| gateway.call(&response("Hi")).served_by());
    assert_eq!(BTreeSet::from(served).len(), 2);
    assert_eq!(mocks.each_ref().map(|mock| mock.hits("/v1/responses")), [1, 1]);
}

#[test]
fn one_refusal_does_not_keep_like_responses_from_being_stored() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| match call.seen.path() {
        CHAT => call.ok(),
        _ if call.seen.json()["max_output_tokens"] == 1 => call.reply(400, r#"{"error":"Low"}"#),
        _ => native(call),
    });
    for limit in [1, 20] {
        gateway.call(&response("Hi").with("max_output_tokens", limit)).served_by();
    }
    assert_eq!(paths(&mocks[0]), ["/v1/responses", CHAT, "/v1/responses"]);
}

#[test]
fn what_only_a_backend_that_is_down_could_take_is_not_the_clients_fault() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(chat_only);
    for page in ["/health", "/v1/models"] {
        mocks[1].page(page, 503, "");
    }
    gateway.wait_for_metric("backend_up backend=b", 0);
    let refused = gateway.call(&response("Hi").with("tools", json!([{"type": "web_search"}])));
    refused.assert_error(503, "no_backend");
    assert_has(&refused.body, "tools[0].type is");
    assert_eq!(gateway.call(&response("Hi")).served_by(), "a");
}

#[test]
fn the_error_events_of_a_response_are_numbered_after_its_others() {
    let mocks = Mock::fleet(["a"]);
    for (config, file) in [("", "vllm/responses.sse"), (ALWAYS, "vllm/chat.sse")] {
        let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
        let mut client = gateway.open(&response("Hi").with("stream", true));
        let (mut call, sent) = (gate.next(), capture(file));
        let (opening, rest) = sent.split_at(sent.find("\"!\"").unwrap());
        call.begin(opening);
        client.read_until("Hello");
        call.send(&rest[..rest.find("\n\n").unwrap() + 2]);
        client.read_until("\"!\"");
        call.hang_up();
        let events = events(&client.finish());
        assert_eq!(events[7]["type"], "response.failed");
        let numbers = events.iter().map(|event| event["sequence_number"].clone());
        assert_eq!(numbers.collect::<Value>(), Value::from_iter(0..8));
    }
}

#[test]
fn a_translated_reply_is_charged_and_judged_as_a_chat_is() {
    let second_of_day = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400;
    wait_until("no budget's period is about to end", || second_of_day() < 86_400 - 20);
    let mocks = Mock::fleet(["a"]);
    let config = "models.smollm2.price = { input = 1000, cached_input = 100, output = 4000 }\n\
        tenants.t = { keys = ['t'], budget = { tokens = 1000, period = 'month' } }";
    let gateway = Gateway::over(&mocks, &(ALWAYS.to_owned() + config));
    mocks[0].answer(|call| {
        let function = json!({"name": "find", "arguments": "{}"});
        let output = json!({"tool_calls": [{"function": function}]});
        let streams = call.seen.json()["stream"] == true;
        let key = if streams { "delta" } else { "message" };
        let usage = json!({"prompt_tokens": 80, "completion_tokens": 20,
            "prompt_tokens_details": {"cached_tokens": 40}});
        let reply = json!({"choices": [{key: output, "finish_reason": "stop"}], "usage": usage});
        match streams {
            true => call.replay(&format!("data: {reply}\n\n{DONE}")),
            false => call.reply(200, &reply.to_string()),
        }
    });
    let mut sent = 0;
    for (required, streams) in
        [(json!([]), false), (json!(["city"]), false), (json!(["city"]), true)]
    {
        let schema = json!({"required": required});
        let function = json!({"type": "function", "name": "find", "parameters": schema});
        for request in [
            message("Hi").with("tools", json!([{"name": "find", "input_schema": schema}])),
            response("Hi").with("tools", json!([function])),
        ] {
            gateway.call(&request.with("stream", streams).key("t")).served_by();
            sent += 1;
            let record = gateway.records(sent).pop().unwrap();
            let found = ["cost", "empty", "malformed"].map(|name| record[name].clone());
            assert_eq!(json!(found), json!([0.124, 0, u32::from(required != json!([]))]));
        }
    }
    let reply = gateway.call(&message("Hi").key("t"));
    assert_eq!(reply.head.header("x-tailwise-budget-remaining-tokens"), Some("300"));
}
