use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_record_has_the_requests_whole_story() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| call.replay(&capture("llamacpp/chat.sse")));
    for (id, topic) in [("one", 0), ("two", 0), ("three", 1)] {
        gateway.call(&stream(&words(topic, 1000)).header("x-request-id", id)).served_by();
    }
    let [one, two, three] = &gateway.records(3)[..] else { unreachable!() };
    let expected = json!({
        "id": "one", "model": MODEL, "backend": "a", "engine": "llamacpp", "endpoint": "chat",
        "streamed": 1, "outcome": "ok", "status": 200, "finish_reason": "length", "attempts": 1,
        "prompt_tokens": 33, "cached_tokens": 32, "output_tokens": 3, "concurrency": 1,
        "predicted_cached_tokens": 0, "slo_ttft_us": 2_000_000, "tenant": null, "labels": null,
    });
    for (column, value) in expected.as_object().unwrap() {
        assert_eq!(&one[column], value, "{column}");
    }
    assert!(
        two["predicted_cached_tokens"].as_u64().unwrap() > 0 && one["predicted_ttft_us"].is_u64()
    );
    for column in ["conversation", "prefix_hashes"] {
        assert!(one[column] == two[column] && one[column] != three[column], "{column}");
    }
}

#[test]
fn labels_are_carried_into_reports_by_backend() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway =
        Gateway::over(&mocks, "backends.a.labels = { gpu = \"A100 40GB\", quant = \"AWQ\" }");
    for _ in &mocks {
        gateway.call(&chat("Hi")).served_by();
    }
    gateway.records(2);
    let groups = &gateway.report("--by model,backend --since 1h")["groups"];
    assert_eq!(groups[0]["labels"], json!({"gpu": "A100 40GB", "quant": "AWQ"}));
    assert_eq!(groups[1]["labels"], json!({}));
    assert_has(&gateway.sandbox.run("report --by backend", 0), "a        gpu=A100 40GB, quant=AWQ");
}

#[test]
fn kill_9_loses_no_record_that_was_counted_as_written_and_a_restart_carries_on() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = Gateway::over(&mocks, "");
    for _ in 0..20 {
        gateway.call(&chat("Hi")).served_by();
    }
    gateway.wait_for_metric("journal_records_total", 20);
    gateway.call(&chat("Hi")).served_by();
    gateway.process.signal(Signal::KILL);
    assert_eq!(gateway.process.exit_code(), None);
    let kept = gateway.report("")["total"]["requests"].as_u64().unwrap();
    assert!(kept >= 20, "{kept}");

    let mut gateway = Setup { sandbox: gateway.sandbox, ..Setup::new(&mocks, "") }.start();
    gateway.call(&chat("Hi")).served_by();
    gateway.process.terminate();
    assert_eq!(gateway.report("")["total"]["requests"], kept + 1);
}

#[test]
fn a_journal_that_cannot_grow_costs_records_and_not_requests() {
    let mocks = Mock::fleet(["a"]);
    let sandbox = Sandbox::new().after("ulimit -f 100");
    let mut gateway = Setup { sandbox, ..Setup::new(&mocks, "") }.start();
    let mut sent = 0.0;
    wait_until("records are lost", || {
        gateway.call(&chat(&words(0, 20_000))).served_by();
        sent += 1.0;
        gateway.metric("journal_dropped_total") > 0.0
    });
    gateway.call(&stream("Hi")).served_by();
    wait_until("every record is accounted for", || {
        gateway.metric("journal_dropped_total") + gateway.metric("journal_records_total")
            == sent + 1.0
    });
    gateway.process.terminate();
    assert_has(&gateway.process.output(), "journal");
}

#[test]
fn old_records_are_deleted() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "journal.max_age = \"300ms\"");
    gateway.call(&chat("Hi")).served_by();
    gateway.wait_for_metric("journal_records_total", 1);
    wait_until("the journal is empty", || gateway.journal().is_empty());
}

#[test]
fn no_text_and_no_key_is_stored_or_logged() {
    const SECRET: &str = "quokka";
    let mocks = Mock::fleet(["a"]);
    let (mut gateway, gate) =
        (Gateway::over(&mocks, "backends.a.api_key = \"quokka\""), Gate::on(&mocks));
    let private = |request: Request| {
        request.header("authorization", "Bearer quokka").header("x-session-id", SECRET)
    };
    let error = json!({"error": {"message": SECRET, "code": SECRET}}).to_string();
    let odd_finish = FINISH.replace("stop", SECRET);
    let answers: [&dyn Fn(Call); 4] = [
        &|call| call.replay(&(token(SECRET) + &odd_finish + DONE)),
        &|call| call.replay(&format!("{}data: {error}\n\n", token(SECRET))),
        &|call| call.reply(400, &error),
        &|call| call.reply(500, &error),
    ];
    for answer in answers {
        let mut client = gateway.open(&private(stream(SECRET)));
        answer(gate.next());
        assert_has(&client.finish().body, SECRET);
    }
    gateway.call(&private(chat("Hi").with("model", SECRET))).assert_error(404, "model_not_found");
    gateway.call(&private(Request::post(CHAT, SECRET))).assert_error(400, "invalid_request");
    gateway.records(6);
    assert!(!gateway.metrics().contains(SECRET));
    gateway.process.terminate();
    assert!(!gateway.process.output().contains(SECRET), "{}", gateway.process.output());
    for file in std::fs::read_dir(gateway.sandbox.path("tailwise-data")).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(SECRET));
    }
}
