//! `tailwise batch`, through a gateway. A mock stands in for the gateway where a test needs an
//! exact reply from it.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::Signal;

use crate::support::*;

const IN: &str = "in.jsonl";
const OUT: &str = "out.jsonl";

fn line(id: &str, url: &str, body: Value) -> String {
    json!({"custom_id": id, "method": "POST", "url": url, "body": body}).to_string() + "\n"
}

/// A chat whose prompt is its id.
fn ask(id: &str) -> String {
    line(id, CHAT, json!({"model": MODEL, "messages": [{"role": "user", "content": id}]}))
}

fn asks(count: usize) -> String {
    (0..count).map(|number| ask(&format!("r{number}"))).collect()
}

fn prompt(call: &Call) -> String {
    call.seen.json()["messages"][0]["content"].as_str().unwrap().into()
}

fn echo(call: Call) {
    let choice = json!({"message": {"content": prompt(&call)}, "finish_reason": "stop"});
    call.reply(200, &format!("{:#}\n", json!({"choices": [choice]})));
}

fn echoing() -> [Mock; 1] {
    let mocks = Mock::fleet(["a"]);
    mocks[0].answer(echo);
    mocks
}

struct User {
    sandbox: Sandbox,
    url: String,
}

impl User {
    fn new(address: std::net::SocketAddr, input: &str) -> Self {
        let sandbox = Sandbox::new().env("KEY", "tw-right").env("OTHER", "tw-other");
        sandbox.write(IN, input);
        Self { sandbox, url: format!("http://{address}") }
    }

    fn command(&self, flags: &str) -> String {
        format!("batch {IN} --out {OUT} --url {} {flags}", self.url)
    }

    fn start(&self, flags: &str) -> Process {
        self.sandbox.spawn(&self.command(flags))
    }

    #[track_caller]
    fn run(&self, flags: &str, code: i32) -> String {
        self.sandbox.run(&self.command(flags), code)
    }

    fn output(&self) -> String {
        fs::read_to_string(self.sandbox.path(OUT)).unwrap_or_default()
    }

    fn answers(&self) -> Vec<Value> {
        self.output().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The code and the `custom_id` of each error, by its line.
    fn errors(&self) -> Value {
        let mut errors = self.answers();
        errors.retain(|answer| !answer["error"].is_null());
        errors.sort_by_key(|answer| answer["error"]["line"].as_u64());
        let row = |it: &Value| json!([it["error"]["line"], it["error"]["code"], it["custom_id"]]);
        errors.iter().map(row).collect()
    }

    /// Each of `count` lines has one answer, which is its own.
    #[track_caller]
    fn assert_echoed(&self, count: usize) {
        let mut answers = self.answers();
        for answer in &answers {
            let said = &answer["response"]["body"]["choices"][0]["message"]["content"];
            assert_eq!((said, &answer["error"]), (&answer["custom_id"], &Value::Null));
        }
        assert_eq!(answers.len(), count);
        answers.sort_by_key(|answer| answer["custom_id"].to_string());
        answers.dedup_by_key(|answer| answer["custom_id"].clone());
        assert_eq!(answers.len(), count);
    }
}

#[test]
fn every_kind_of_request_is_answered_whole() {
    let engines = Emulated::start(&[("vllm-4090", 100.0)]);
    let gateway = engines.gateway("");
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let streamed = json!({"model": MODEL, "messages": messages, "max_tokens": 3, "stream": true,
        "stream_options": {"include_usage": true}});
    let input = [
        line("chat.completion", CHAT, streamed),
        line("text_completion", "/v1/completions", json!({"model": MODEL, "prompt": "Hi"})),
        line("list", "/v1/embeddings", json!({"model": MODEL, "input": ["a", "b"]})),
        line("response", "/v1/responses", json!({"model": MODEL, "input": "Hi", "stream": true})),
        line(
            "message",
            "/v1/messages",
            json!({"model": MODEL, "messages": messages, "max_tokens": 3}),
        ),
    ];
    let user = User::new(gateway.api, &input.concat());
    let printed = user.run("--strict", 0);
    assert!(printed.starts_with("out.jsonl: 5 succeeded, 0 failed, 0 left, of 5."), "{printed}");
    assert_eq!(printed.lines().count(), 1);
    let request_ids = gateway.column("id", 5);
    assert_eq!(user.answers().len(), 5);
    for answer in user.answers() {
        let (response, body) = (&answer["response"], &answer["response"]["body"]);
        assert_eq!(body.get("object").unwrap_or(&body["type"]), &answer["custom_id"]);
        assert_eq!(response["status_code"], 200);
        assert!(request_ids.as_array().unwrap().contains(&response["request_id"]));
    }
}

#[test]
fn lines_go_as_batch_work_with_shared_prefixes_together() {
    let [gateway] = echoing();
    let system = words(0, 1000);
    let text = |number: usize| format!("{system} {} {number}", words(number % 3, 100));
    let body = |it| json!({"seed": it, "model": MODEL, "messages": [{"content": text(it)}]});
    let input: String = (0..12).map(|it| line(&it.to_string(), CHAT, body(it))).collect();
    User::new(gateway.address, &input).run("--concurrency 1", 0);
    let posts = gateway.posts();
    assert!(posts.iter().all(|post| post.head.header("x-tailwise-priority") == Some("batch")));
    let mut topics: Vec<_> =
        posts.iter().map(|it| it.json()["seed"].as_u64().unwrap() % 3).collect();
    topics.dedup();
    assert_eq!((posts.len(), topics.len()), (12, 3));
}

#[test]
fn hundreds_of_requests_are_open_with_no_tuning() {
    let gateway = Mock::fleet(["gateway"]);
    let gate = Gate::on(&gateway);
    let user = User::new(gateway[0].address, &asks(200));
    let mut run = user.start("");
    let calls: Vec<_> = (0..200).map(|_| gate.next()).collect();
    calls.into_iter().for_each(echo);
    assert_eq!(run.exit_code(), Some(0));
    user.assert_echoed(200);
}

#[test]
fn a_run_that_was_killed_is_finished_by_the_next() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let gate = Gate::on(&mocks);
    let user = User::new(gateway.api, &asks(20));
    let mut run = user.start("--concurrency 4");
    (0..7).for_each(|_| echo(gate.next()));
    let unanswered: Vec<_> = (0..4).map(|_| gate.next()).collect();
    assert_has(&user.run("", 1), "another run is writing out.jsonl");
    run.signal(Signal::KILL);
    assert_eq!(run.exit_code(), None);
    assert!(unanswered.iter().all(Call::is_dropped_by_gateway));
    user.assert_echoed(7);

    mocks[0].answer(echo);
    assert_has(&user.run("", 0), "20 succeeded, 0 failed, 0 left, of 20. This run answered 13 in");
    user.assert_echoed(20);
    assert_has(&user.run("", 0), "This run answered 0 in");
    assert_eq!(mocks[0].posts().len(), 20 + unanswered.len());
}

#[test]
fn an_output_that_is_cut_anywhere_is_mended() {
    let [gateway] = echoing();
    let user = User::new(gateway.address, &(ask("é") + "oops\n"));
    user.run("", 0);
    let whole = user.output();
    let (first_end, letter) = (whole.find('\n').unwrap(), whole.find('é').unwrap());
    for (cut, sent_again) in [
        (1, 1),
        (40, 1),
        (first_end, 1),
        (first_end + 2, 1),
        (letter + 1, 1),
        (whole.len() - 2, 1),
        (whole.len() - 1, 0),
    ] {
        fs::write(user.sandbox.path(OUT), &whole.as_bytes()[..cut]).unwrap();
        let sent = gateway.posts().len();
        user.run("", 0);
        assert_eq!((user.output(), gateway.posts().len() - sent), (whole.clone(), sent_again));
    }
}

#[test]
fn an_output_that_is_not_this_inputs_is_refused_and_left_alone() {
    let [gateway] = echoing();
    let user = User::new(gateway.address, &asks(2));
    user.run("", 0);
    let torn = user.output() + "{\"id\":\"bat";
    user.sandbox.write(IN, &asks(2).replace(MODEL, "another"));
    for (output, refusal) in [
        (&*torn, "out.jsonl belongs to another input"),
        ("my notes", "line 1 is not an answer"),
        (r#"{"id":"batch_req_of_openai"}"#, "line 1 is not an answer"),
        (&asks(1), "line 1 is not an answer"),
    ] {
        user.sandbox.write(OUT, output);
        assert_has(&user.run("", 1), refusal);
        assert_eq!(user.output(), output);
    }
    fs::remove_file(user.sandbox.path(OUT)).unwrap();
    fs::hard_link(user.sandbox.path(IN), user.sandbox.path(OUT)).unwrap();
    assert_has(&user.run("", 1), "out.jsonl is the input");
    assert_eq!(gateway.posts().len(), 2);
}

#[test]
fn each_bad_line_gets_its_own_error_once() {
    let mocks = Mock::fleet(["a"]);
    mocks[0].answer(|call| match &*prompt(&call) {
        "refused" => call.reply(400, r#"{"error": {"message": "no such role", "code": 400}}"#),
        _ => echo(call),
    });
    let gateway = Gateway::over(&mocks, "");
    let input = [
        ask("good"),
        "\n{\"custom_id\": \n{\"custom_id\": \n".into(),
        ask("nameless").replace("custom_id", "id"),
        ask("good"),
        ask("get").replace("POST", "GET"),
        ask("away").replace(CHAT, &format!("{}{CHAT}", mocks[0].url())),
        ask("audio").replace(CHAT, "/v1/audio/speech"),
        line("text", CHAT, json!("Hi")),
        ask("refused"),
        ask("unknown").replace(MODEL, "absent"),
    ];
    let user = User::new(gateway.api, "");
    fs::write(user.sandbox.path(IN), [input.concat().as_bytes(), b"{\"caf\xe9\": 1}"].concat())
        .unwrap();
    for (flags, code) in [("", 0), ("--strict", 3)] {
        assert_has(&user.run(flags, code), "1 succeeded, 11 failed, 0 left, of 12.");
        let expected = json!([
            [3, "invalid_json_line", null],
            [4, "invalid_json_line", null],
            [5, "missing_custom_id", null],
            [6, "duplicate_custom_id", null],
            [7, "invalid_method", "get"],
            [8, "invalid_url", "away"],
            [9, "invalid_url", "audio"],
            [10, "invalid_body", "text"],
            [11, "request_failed", "refused"],
            [12, "model_not_found", "unknown"],
            [13, "invalid_json_line", null],
        ]);
        assert_eq!(user.errors(), expected);
    }
    assert_has(&user.output(), "line 11: status 400: no such role");
    assert_eq!(mocks[0].posts().len(), 2);
}

#[test]
fn a_file_is_the_same_input_however_it_is_saved() {
    let [gateway] = echoing();
    let text = ask("où") + &ask("😀");
    let user = User::new(gateway.address, &text);
    user.run("", 0);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for saved in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.clone().into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        format!("\n \n{}\n\u{feff}{}", ask("😀"), ask("où").trim()).into_bytes(),
    ] {
        fs::write(user.sandbox.path(IN), saved).unwrap();
        assert_has(&user.run("", 0), "0 left, of 2. This run answered 0 in");
    }
    user.sandbox.write(IN, &(text + &ask("added")));
    user.run("", 0);
    user.assert_echoed(3);
    user.sandbox.write(IN, "id,prompt\n1,Hi\n");
    assert_has(&user.run("", 1), "no line of it is a request; line 1: it is not a JSON object");
}

/// If this fails, runs that a released version began can no longer be finished.
#[test]
fn the_ids_of_answers_do_not_change() {
    let [gateway] = echoing();
    let user = User::new(gateway.address, &(ask("a") + "oops"));
    user.run("", 0);
    let ids: Value = user.answers().iter().map(|answer| answer["id"].clone()).collect();
    assert_eq!(
        ids,
        json!([
            "batch_req_de6ed9f036ca0fb091816119a41a7e80",
            "batch_req_177c0c9b5103b8f1a39185368202b29e"
        ])
    );
}

#[test]
fn a_wrong_key_or_a_spent_budget_leaves_the_lines_for_another_run() {
    let mocks = echoing();
    let config = |tokens: u32| {
        format!(
            "tenants.t.keys = [\"tw-right\"]\n\
             tenants.t.budget = {{ tokens = {tokens}, period = \"month\" }}\n\
             tenants.u.keys = [\"tw-other\"]\ntenants.u.models = [\"another\"]\n"
        )
    };
    let gateway = Gateway::over(&mocks, &config(1));
    let user = User::new(gateway.api, &asks(20));
    assert_has(&user.run("", 1), "with --api-key-env");
    assert_has(&user.run("--api-key-env OTHER", 1), "this key may not use");
    assert_eq!(user.output(), "");
    assert_has(&user.run("--api-key-env KEY --concurrency 1", 1), "has spent its budget");
    assert_has(&user.run("--api-key-env OTHER", 1), "this key may not use");
    assert_eq!(user.errors(), json!([]));
    assert!(!user.answers().is_empty());

    gateway.reload(&config_for(&mocks, &config(1_000_000)));
    user.run("--api-key-env KEY", 0);
    user.assert_echoed(20);
}

#[test]
fn a_gateway_that_is_away_or_busy_is_waited_for() {
    let gateway = Mock::closed("gateway", Face::Generic);
    let user = User::new(gateway.address, &asks(1));
    assert_has(&user.run("--retry-for 1ms", 1), "is a gateway at --url?");
    assert_eq!(user.output(), "");

    gateway.open();
    let gate = Gate::on(std::slice::from_ref(&gateway));
    let mut run = user.start("");
    for status in [429, 503, 502, 502, 502] {
        gate.next().reply_with("retry-after: 0\r\n", status, "<html>Not now</html>");
    }
    let mut call = gate.next();
    call.begin("{\"choices\":");
    call.hang_up();
    echo(gate.next());
    assert_eq!(run.exit_code(), Some(0));
    assert_has(&run.output(), "Will send again: status 429");
    user.assert_echoed(1);
}

#[test]
fn a_reply_that_never_comes_is_given_up_at_the_limits() {
    let gateway = Mock::fleet(["gateway"]);
    let _gate = Gate::on(&gateway);
    let user = User::new(gateway[0].address, &asks(1));
    let printed = user.run("--timeout 50ms --retry-for 1ms", 1);
    assert_has(&printed, "0 succeeded, 0 failed, 1 left");
    assert_has(&printed, "no answer for 1ms (--retry-for): no reply within 50ms (--timeout)");
}

#[test]
fn a_tenants_cap_slows_a_run_and_fails_no_line() {
    let mocks = Mock::fleet(["a"]);
    let tenant = "tenants.t = { keys = [\"tw-right\"], max_concurrency = 2, max_queue = 0 }";
    let gateway = Gateway::over(&mocks, tenant);
    let gate = Gate::on(&mocks);
    let user = User::new(gateway.api, &asks(8));
    let mut run = user.start("--api-key-env KEY");
    run.wait_for("Will send again: status 429");
    (0..8).for_each(|_| echo(gate.next()));
    assert_eq!(run.exit_code(), Some(0));
    user.assert_echoed(8);
}

#[test]
fn a_server_error_is_a_lines_own_only_if_it_repeats_while_others_succeed() {
    let mocks = Mock::fleet(["a"]);
    let fail = |call: Call| call.reply(500, r#"{"error": {"message": "it broke"}}"#);
    mocks[0].answer(fail);
    let gateway = Gateway::over(&mocks, "limits.max_attempts = 1");
    let user = User::new(gateway.api, &(ask("always") + &ask("once") + &ask("never")));
    assert_has(&user.run("--retry-for 0s", 1), "0 succeeded, 0 failed, 3 left");

    let failures = AtomicUsize::new(0);
    mocks[0].answer(move |call| match &*prompt(&call) {
        "always" => fail(call),
        "once" if failures.fetch_add(1, Ordering::Relaxed) == 0 => fail(call),
        _ => echo(call),
    });
    user.run("", 0);
    let status = |it: &Value| (it["custom_id"].to_string(), it["response"]["status_code"].clone());
    let statuses: BTreeMap<_, _> = user.answers().iter().map(status).collect();
    assert_eq!(Value::from_iter(statuses.into_values()), json!([502, 200, 200]));
    assert_eq!(user.errors(), json!([[1, "backend_error", "always"]]));
}
