//! What is measured of a reply.

use crate::support::*;

#[test]
fn usage_is_asked_for_and_counted_however_the_stream_is_split() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, "");
    for (line_end, piece) in [("\n", 1), ("\r\n", 1), ("\n", 97), ("\r\n", 500)] {
        mocks[0].answer(move |mut call| {
            call.begin("");
            for chunk in
                capture("llamacpp/chat.sse").replace('\n', line_end).as_bytes().chunks(piece)
            {
                call.send(str::from_utf8(chunk).unwrap());
            }
            call.end();
        });
        let body = gateway
            .call(&stream("Hi").with("stream_options", json!({"include_usage": false})))
            .body;
        assert!(!body.contains("usage") && body.trim_end().ends_with("[DONE]"), "{body}");
    }
    assert_eq!(mocks[0].posts()[0].json()["stream_options"], json!({"include_usage": true}));
    gateway.records(4);
    let total = &gateway.report("")["total"];
    let counts = ["ok", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests"];
    assert_eq!(counts.map(|name| total[name].clone()), [4, 4 * 33, 4 * 32, 4 * 3, 0]);
}

#[test]
fn ttft_runs_past_a_role_only_chunk_to_any_kind_of_output() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, "slo.ttft = \"100ms\""), Gate::on(&mocks));
    let firsts = [
        json!({"content": "a"}),
        json!({"reasoning": "a"}),
        json!({"reasoning_content": "a"}),
        json!({"tool_calls": [{"index": 0, "function": {"name": "f"}}]}),
    ];
    let begun = firsts.map(|first| {
        let client = gateway.open(&stream("Hi"));
        let mut call = gate.next();
        call.begin(ROLE);
        (client, call, delta(first))
    });
    pause(200);
    for (mut client, mut call, first) in begun {
        assert!(client.has_heard_nothing());
        call.send(&first);
        // It must come while the stream is still open.
        client.read_until(&first);
        call.finish();
        assert_eq!(client.finish().body, [ROLE, &first, FINISH, DONE].concat());
    }
    for record in gateway.records(4) {
        assert!(record["ttft_us"].as_u64().unwrap() >= 200_000, "{record}");
        assert_eq!((&record["verdict"], &record["tpot_us"]), (&json!("missed"), &Value::Null));
    }
}

#[test]
fn tpot_is_the_decode_time_over_the_engines_count_of_tokens() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    let mut call = gate.next();
    call.begin(&token("one"));
    client.read_until("one");
    pause(100);
    call.send(&(token("two three") + USAGE));
    call.finish();
    assert_eq!(client.finish().head.header("x-accel-buffering"), Some("no"));
    let record = &gateway.records(1)[0];
    let [tpot, gap] = ["tpot_us", "gaps_total_us"].map(|name| record[name].as_u64().unwrap());
    assert!(gap >= 100_000 && tpot.abs_diff(gap / 2) <= 1, "{record}");
}

#[test]
fn what_was_not_observed_is_null_and_an_estimate_is_marked() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    gateway.call(&chat("Hi")).served_by();
    let record = &gateway.records(1)[0];
    assert!(
        ["ttft_us", "tpot_us", "cached_tokens", "output_tokens"]
            .iter()
            .all(|it| record[it].is_null())
    );
    let total = &gateway.report("")["total"];
    assert!(total["ttft_ms"]["p50"].is_null(), "{total}");
    assert_eq!(total["estimated_requests"], 1);
}

#[test]
fn the_reports_token_totals_are_the_engines_own() {
    let fleet =
        Emulated::start(&[("vllm-4090", 50.0), ("llamacpp-4090", 50.0), ("ollama-l40s", 50.0)]);
    let gateway = fleet.gateway("--policy round-robin");
    for topic in 0..9 {
        // The emulator counts a token a word, and 5 for the template.
        gateway.call(&stream(&words(topic, 94)).with("max_tokens", 6)).served_by();
    }
    gateway.records(9);
    let report = gateway.report("--by engine");
    assert_eq!([&report["total"]["prompt_tokens"], &report["total"]["output_tokens"]], [900, 54]);
    let engines: Value =
        report["groups"].as_array().unwrap().iter().map(|row| row["engine"].clone()).collect();
    assert_eq!(engines, json!(["vllm", "llamacpp", "ollama"]));
}

#[test]
fn a_chunk_of_several_words_is_several_tokens_when_the_engine_gives_no_usage() {
    let mocks = Mock::fleet(["a"]);
    mocks[0].answer(|mut call| {
        call.begin(ROLE);
        for text in ["One two three", " four five six", " seven", " eight \"nine\" ten"] {
            call.send(&token(text));
            pause(30);
        }
        call.send(&format!("{FINISH}{DONE}"));
        call.end();
    });
    let gateway = Gateway::over(&mocks, "");
    gateway.call(&stream("Hi"));
    let record = &gateway.records(1)[0];
    assert_eq!(record["output_tokens"], 10, "{record}");
}
