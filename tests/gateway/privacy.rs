//! No tenant learns of another's prompts, or of the operator's accounts and machines.

use std::time::{Duration, Instant};

use crate::support::*;

const TWO: &str = "tenants.t.keys = ['t']\ntenants.u.keys = ['u']\n";

#[test]
fn an_engine_that_takes_no_salt_shows_no_cache_hits_on_any_api() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, TWO);
    for (request, name) in
        [(chat("Hi"), "chat"), (message("Hi"), "messages"), (response("Hi"), "responses")]
    {
        let [whole, events] = ["json", "sse"].map(|it| capture(&format!("llamacpp/{name}.{it}")));
        assert!(whole.contains("cache") && events.contains("cache"));
        mocks[0].answer(move |call| match call.seen.json()["stream"] == true {
            true => call.replay(&events),
            false => call.reply(200, &whole),
        });
        let streamed = request
            .clone()
            .with("stream", true)
            .with("stream_options", json!({"include_usage": true}));
        for reply in [request, streamed].map(|it| gateway.call(&it.key("t"))) {
            assert_has(&reply.body, "_tokens");
            assert!(!reply.body.contains("cache") && !reply.body.contains("timings"), "{reply:?}");
        }
    }
    let usage = json!({"content": [], "usage": {"input_tokens": 1, "cache_read_input_tokens": 40}});
    mocks[0].answer(move |call| call.reply(200, &usage.to_string()));
    assert_eq!(gateway.call(&message("Hi").key("t")).json()["usage"], json!({"input_tokens": 41}));
    assert_eq!(gateway.records(7)[6]["cached_tokens"], 40);
}

#[test]
fn hits_are_shown_where_a_salt_keeps_them_apart_or_nobody_is_private() {
    let sharing = "tenants.t = { keys = ['t'], private_cache = false }\ntenants.u = { keys = ['u'], private_cache = false }";
    for (face, config) in
        [(Face::Vllm, TWO), (Face::LlamaCpp, sharing), (Face::LlamaCpp, "tenants.t.keys = ['t']")]
    {
        let mocks = [Mock::new("a", face)];
        let gateway = Gateway::over(&mocks, config);
        mocks[0].answer(|call| call.reply(200, &capture("llamacpp/chat.json")));
        assert_has(&gateway.call(&chat("Hi").key("t")).body, "cached_tokens");
    }
}

/// Only lower bounds are asserted, which a slow machine cannot break.
#[test]
fn a_hit_on_another_tenants_prefix_comes_no_sooner_than_a_miss() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, TWO);
    teach_speed(&gateway, &mocks[0], "t", 4);
    mocks[0].answer(Call::ok);
    for request in
        [0, 1, 2].map(|it| stream(&words(it, 1000))).into_iter().chain([chat(&words(3, 1000))])
    {
        let started = Instant::now();
        let mut client = gateway.open(&request.key("u"));
        client.head();
        assert!(started.elapsed() > PREFILL * 3 / 4, "{:?}", started.elapsed());
        client.finish().served_by();
    }
    assert!(gateway.records(8)[4]["ttft_us"].as_u64().unwrap() > 150_000);
}

const PREFILL: Duration = Duration::from_millis(400);

/// A llama.cpp with three slots, on which `t` has had four prompts of 1,000 words prefilled.
fn after_four_prompts_of_t(mocks: &[Mock; 1]) -> Gateway {
    let gateway =
        Gateway::over(mocks, &format!("{TWO}backends.a.slots = 3\nbackends.a.kv_tokens = 100000"));
    teach_speed(&gateway, &mocks[0], "t", 4);
    gateway
}

/// The same with no limit on slots, and a policy that holds no request back.
fn round_robin_after_four_prompts_of_t(mocks: &[Mock; 1]) -> Gateway {
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(mocks, TWO) }.start();
    teach_speed(&gateway, &mocks[0], "t", 4);
    gateway
}

fn teach_speed(gateway: &Gateway, mock: &Mock, key: &str, prompts: usize) {
    mock.answer(|call| {
        std::thread::sleep(PREFILL);
        call.ok();
    });
    (0..prompts).for_each(|topic| drop(gateway.call(&stream(&words(topic, 1000)).key(key))));
}

/// A stream of `u` that has had its first token.
fn watching(gateway: &Gateway, gate: &Gate) -> (Client, Call) {
    let (mut client, mut call) = (gateway.open(&stream("Hi").key("u")), gate.next());
    call.begin(&token("before"));
    client.read_until("before");
    (client, call)
}

/// A tenant that watches its other requests must see a prefill there too.
#[test]
fn a_hit_on_another_tenants_prefix_stalls_its_tenants_replies_and_keeps_its_slot() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let (gateway, gate) = (after_four_prompts_of_t(&mocks), Gate::on(&mocks));
    let (mut watcher, mut running) = watching(&gateway, &gate);
    let (mut whole, whole_call) = (gateway.open(&chat("Hello").key("u")), gate.next());

    let started = Instant::now();
    let mut guess = gateway.open(&stream(&words(0, 1000)).key("u"));
    gate.next().ok();
    running.send(&token("during"));
    let _next = gateway.open(&stream("Next").key("t"));
    let took = std::thread::scope(|scope| {
        let watching = scope.spawn(|| (watcher.read_until("during"), started.elapsed()).1);
        let _next_call = gate.next();
        [started.elapsed(), watching.join().unwrap()]
    });
    assert!(took.iter().all(|time| *time > PREFILL * 3 / 4), "{took:?}");
    guess.finish().served_by();
    let answered = Instant::now();
    whole_call.ok();
    whole.finish().served_by();
    assert!(answered.elapsed() > PREFILL / 4);
}

/// Templates ignore much that the gateway hashes, so it cannot count on seeing a hit coming.
#[test]
fn a_hit_that_the_gateway_did_not_expect_stalls_its_tenants_replies_too() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let (gateway, gate) = (after_four_prompts_of_t(&mocks), Gate::on(&mocks));
    let (mut watcher, mut running) = watching(&gateway, &gate);
    let named = json!([{"role": "user", "name": "x", "content": words(0, 1000)}]);
    let started = Instant::now();
    let _guess = gateway.open(&stream("").with("messages", named).key("u"));
    gate.next().ok();
    running.send(&token("during"));
    watcher.read_until("during");
    assert!(started.elapsed() > PREFILL * 3 / 4, "{:?}", started.elapsed());
}

#[test]
fn a_stream_goes_on_while_its_tenants_prompts_follow_one_another() {
    let mocks = [Mock::new("a", Face::Generic)];
    let gateway = round_robin_after_four_prompts_of_t(&mocks);
    let gate = Gate::on(&mocks);
    let (mut watcher, mut running) = watching(&gateway, &gate);
    let prompt = |topic| (gateway.open(&stream(&words(topic, 1000)).key("u")), gate.next());
    let mut open = vec![prompt(10)];
    running.send(&token("during"));
    std::thread::scope(|scope| {
        let watching = scope.spawn(|| watcher.read_until("during"));
        while !watching.is_finished() {
            assert!(open.len() < 100, "the stream is still paused");
            std::thread::sleep(PREFILL / 4);
            open.push(prompt(10 + open.len()));
        }
    });
}

#[test]
fn a_prompt_that_follows_a_hidden_hit_waits_for_both_prefills() {
    for next in [stream(&words(8, 1000)), chat(&words(8, 1000))] {
        let mocks = [Mock::new("a", Face::LlamaCpp)];
        let (gateway, gate) = (after_four_prompts_of_t(&mocks), Gate::on(&mocks));
        let started = Instant::now();
        let _guess = gateway.open(&stream(&words(0, 1000)).key("u"));
        gate.next().ok();
        let (mut client, call) = (gateway.open(&next.key("u")), gate.next());
        std::thread::sleep(PREFILL);
        call.ok();
        client.finish().served_by();
        assert!(started.elapsed() > PREFILL * 3 / 2, "{:?}", started.elapsed());
    }
}

/// The abandoned prompt is so long that its stall would outlast the test's wait.
#[test]
fn a_prompt_that_is_abandoned_before_its_turn_stalls_nothing() {
    let mocks = [Mock::new("a", Face::Generic)];
    let (gateway, gate) = (round_robin_after_four_prompts_of_t(&mocks), Gate::on(&mocks));
    let (mut watcher, mut running) = watching(&gateway, &gate);
    let _first = (gateway.open(&stream(&words(8, 10_000)).key("u")), gate.next());
    let (abandoned, _call) = (gateway.open(&stream(&words(9, 400_000)).key("u")), gate.next());
    drop(abandoned);
    gateway.records(5);
    running.send(&token("after"));
    watcher.read_until("after");
}

#[test]
fn a_stalled_streams_record_has_the_times_that_its_client_saw() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let (gateway, gate) = (after_four_prompts_of_t(&mocks), Gate::on(&mocks));
    let (mut watcher, mut running) = watching(&gateway, &gate);
    let mut guess = gateway.open(&stream(&words(0, 1000)).key("u"));
    gate.next().ok();
    running.send(&token("during"));
    running.finish();
    for client in [&mut watcher, &mut guess] {
        client.finish().served_by();
    }
    let record = &gateway.records(6)[4];
    assert!(record["tpot_us"].as_u64().unwrap() > 300_000, "{record}");
}

/// The prompt is so long that its stall would outlast the test's wait.
#[test]
fn a_guess_that_the_engine_refuses_stalls_nothing() {
    let mocks = [Mock::new("a", Face::Generic)];
    let gateway = round_robin_after_four_prompts_of_t(&mocks);
    let (gate, secret) = (Gate::on(&mocks), stream(&words(9, 400_000)));
    let _victim = (gateway.open(&secret.clone().key("t")), gate.next());
    let (mut watcher, mut running) = watching(&gateway, &gate);
    let mut guess = gateway.open(&secret.key("u"));
    gate.next().reply(400, r#"{"error":{"message":"n must be 1"}}"#);
    assert_eq!(guess.finish().status, 400);
    running.send(&token("after"));
    watcher.read_until("after");
}

#[test]
fn hits_that_an_engine_reports_add_their_time_however_long_the_reply_took() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let (gateway, gate) = (after_four_prompts_of_t(&mocks), Gate::on(&mocks));
    let (mut client, call) = (gateway.open(&chat(&words(7, 1000)).key("u")), gate.next());
    std::thread::sleep(PREFILL * 2);
    let usage = json!({"prompt_tokens": 1000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 999}});
    let answered = Instant::now();
    call.reply(200, &json!({"choices": [], "usage": usage}).to_string());
    client.finish().served_by();
    assert!(answered.elapsed() > PREFILL * 3 / 4);
}

/// Sends prompts that are new to the gateway, which the engine answers as if it had them cached.
fn assert_that_hits_of_u_teach_no_speed(gateway: &Gateway, mock: &Mock, length: usize) {
    let learnt = || gateway.metric("backend_prefill_tokens_per_second");
    let before = learnt();
    mock.answer(Call::ok);
    (100..140).for_each(|topic| drop(gateway.call(&stream(&words(topic, length)).key("u"))));
    assert!(before > 0.0 && learnt() < before * 2.5, "{before} became {}", learnt());
}

#[test]
fn one_tenants_hidden_hits_teach_no_prefill_speed() {
    for length in [1000, 350] {
        let mocks = [Mock::new("a", Face::LlamaCpp)];
        assert_that_hits_of_u_teach_no_speed(&after_four_prompts_of_t(&mocks), &mocks[0], length);
    }
}

#[test]
fn a_hit_on_a_tenants_prefix_is_no_measure_for_that_tenants_own_hits() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = after_four_prompts_of_t(&mocks);
    gateway.call(&stream(&words(5, 1000)).key("u")).served_by();
    mocks[0].answer(Call::ok);
    gateway.call(&stream(&words(5, 1000)).key("t")).served_by();
    assert_that_hits_of_u_teach_no_speed(&gateway, &mocks[0], 1000);
}

#[test]
fn a_tenant_that_has_a_backend_to_itself_teaches_no_prefill_speed() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, TWO);
    teach_speed(&gateway, &mocks[0], "u", 22);
    assert_that_hits_of_u_teach_no_speed(&gateway, &mocks[0], 1000);
}

#[test]
fn ids_that_clients_choose_are_their_tenants_own() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let gateway = Gateway::over(&mocks, TWO);
    mocks[0].answer(|call| {
        let id = call.seen.json()["request_id"].as_str().unwrap_or("other").to_owned();
        call.reply(200, &json!({"id": id, "status": "completed"}).to_string());
    });
    let opening = response("Hi")
        .with("request_id", "ticket")
        .with("Request_id", "")
        .header("x-session-id", "s");
    let ids = ["t", "u"].map(|key| gateway.call(&opening.clone().key(key)).json()["id"].clone());
    assert_ne!(ids[0], ids[1]);
    let conversations = gateway.column("conversation", 2);
    assert_ne!(conversations[0], conversations[1]);
    let next = |id: &Value| {
        gateway.call(&response("Hi").with("previous_response_id", id.clone()).key("t"))
    };
    for id in [&json!("ticket"), &ids[0]] {
        next(id).served_by();
        assert_eq!(mocks[0].posts().pop().unwrap().json()["previous_response_id"], ids[0]);
    }
    next(&ids[1]).assert_error(404, "not_found");
}

#[test]
fn a_backends_cookies_account_and_address_stay_with_the_gateway() {
    let mock = Mock::new("a", Face::Generic);
    let setup = Setup::new(&[], "backends.gpus.discover = 'file:urls'\ntenants.t.keys = ['t']");
    setup.sandbox.write("urls", &mock.url());
    let gateway = setup.start();
    for status in [200, 400, 500] {
        let lines = "set-cookie: leak\r\nopenai-organization: leak\r\nx-ratelimit-limit-tokens: leak\r\nx-upstream: leak\r\n";
        mock.answer(move |call| {
            call.reply_with(
                lines,
                status,
                if status == 500 { r#"{"error":"leak"}"# } else { r#"{"choices":[]}"# },
            )
        });
        let reply = format!("{:?}", gateway.call(&chat("Hi").key("t")));
        assert_has(&reply, "gpus/0");
        assert!(!reply.contains("leak") && !reply.contains(&mock.address.to_string()), "{reply}");
    }
    mock.answer(|call| call.replay(&format!("{}data: {{\"error\":\"leak\"}}\n\n", token("one"))));
    assert!(!gateway.call(&stream("Hi").key("t")).error_event().to_string().contains("leak"));
}
