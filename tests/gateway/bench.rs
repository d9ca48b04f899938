use rustix::process::Signal;

use crate::support::*;

mod contract;
mod faults;
mod gate;
mod page;
mod requests;

const QUICK: &str = "--input 64 --output 4 --repeats 1 --warm-up 1";

fn result(sandbox: &Sandbox, name: &str) -> Value {
    serde_json::from_str(&std::fs::read_to_string(sandbox.path(name)).unwrap()).unwrap()
}

fn findings(sandbox: &Sandbox, files: &str) -> String {
    let summary = sandbox.json(&format!("bench compare {files}"));
    summary["findings"].to_string()
}

fn prompts(mock: &Mock) -> Vec<String> {
    let first = |body: Value| body["messages"][0]["content"].as_str().unwrap().to_owned();
    mock.posts().iter().map(|seen| first(seen.json())).collect()
}

#[test]
fn a_result_holds_its_contract_and_every_request_and_the_gateway_agrees() {
    let (fleet, sandbox) = (Emulated::start(&[("llamacpp-4090", 50.0)]), Sandbox::new());
    let gateway = fleet.gateway("");
    let urls = format!(
        "--url direct=http://{} --url http://{}/v1",
        fleet.engines[0].address(),
        gateway.api
    );
    let flags = "--concurrency 1,4 --requests 8 --repeats 2 --warm-up 0 --input 100 --output 5";
    let labels = "--label gpu=4090 --label direct:quantization=Q4";
    assert_has(
        &sandbox.run(&format!("bench {urls} {flags} {labels} --out r.json"), 0),
        "Spread over repeats",
    );
    let file = result(&sandbox, "r.json");
    let fields = ["engine", "slots", "context", "quantization", "revision", "labels"];
    let contract = |at: usize| json!(fields.map(|field| &file["targets"][at][field]));
    assert_eq!(contract(0), json!(["llamacpp", 8, 16_384, "Q4", null, {"gpu": "4090"}]));
    assert_eq!(contract(1), json!([null, null, 16_384, null, null, {"gpu": "4090"}]));
    assert!(file["command"].to_string().contains("--concurrency") && file["complete"] == true);
    assert_eq!(file["runs"].as_array().unwrap().len(), 8);

    let points = &sandbox.json("bench compare r.json")["targets"][1]["points"];
    gateway.records(32);
    let reported = &gateway.report("")["total"];
    for (field, each) in [("requests", 1), ("prompt_tokens", 105), ("output_tokens", 5)] {
        assert_eq!(
            (&points[1]["figures"][field], &reported[field]),
            (&json!(16 * each), &json!(32 * each))
        );
    }
    assert_has(
        &sandbox.run("bench compare r.json --format markdown", 0),
        "| quantization | Q4 | unknown |",
    );
}

#[test]
fn a_rerun_has_the_same_lengths_and_no_prompt_comes_twice() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new().env("KEY", "secret"));
    let flags =
        "--input 200..400 --shared-prefix 0.5 --concurrency 1 --requests 3 --repeats 2 --warm-up 0";
    sandbox.run(&format!("bench --url {} {flags} --api-key-env KEY --out a.json", mock.url()), 0);
    sandbox.run("bench rerun a.json --out b.json", 0);
    let prompts = prompts(&mock);
    let lengths: Vec<_> = prompts.iter().map(|text| text.split_whitespace().count()).collect();
    assert!(lengths[..6] == lengths[6..] && lengths.iter().all(|it| (200..=400).contains(it)));
    let openings: Vec<_> = prompts.iter().map(|text| &text[..300]).collect();
    let mut distinct = openings.clone();
    distinct.dedup();
    assert!(distinct.len() == 4 && distinct[0] != distinct[2] && prompts[0] != prompts[1]);
    let keys: Vec<_> =
        mock.posts().iter().map(|it| it.head.header("authorization").is_some()).collect();
    assert_eq!(keys, [[true; 6], [false; 6]].concat());
    assert!(!result(&sandbox, "a.json").to_string().contains("secret"));
    assert_has(&sandbox.run("bench rerun a.json --out b.json", 1), "b.json exists");
}

#[test]
fn a_conversation_carries_the_servers_own_replies() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    sandbox.run(
        &format!(
            "bench --url {} --turns 3 --requests 3 --rate 50 --repeats 1 --warm-up 0",
            mock.url()
        ),
        0,
    );
    let [first, _, third] = &mock.posts()[..] else { panic!() };
    assert_eq!(third.json()["messages"][0], first.json()["messages"][0]);
    assert_eq!(third.json()["messages"][3], json!({"role": "assistant", "content": "Hi"}));
}

#[test]
fn an_open_loop_sends_without_waiting_and_ctrl_c_keeps_what_has_ended() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    let gate = Gate::on(&mocks);
    let flags = "--rate 100 --requests 20 --warm-up 0 --repeats 2 --out r.json";
    let mut bench = sandbox.spawn(&format!("bench --url {} {flags}", mocks[0].url()));
    let calls: Vec<_> = (0..20).map(|_| gate.next()).collect();
    calls.into_iter().for_each(Call::ok);
    let _unanswered = gate.next();
    bench.signal(Signal::INT);
    assert_eq!(bench.exit_code(), Some(1));
    assert_has(&bench.output(), "100 req/s");
    let file = result(&sandbox, "r.json");
    assert!(
        file["complete"] == false && file["runs"][0]["requests"].as_array().unwrap().len() == 20
    );
}

#[test]
fn a_generator_that_stalls_says_so_and_hides_no_delay() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    let flags = "--rate 30 --requests 60 --repeats 1 --warm-up 0 --out r.json";
    let mut bench = sandbox.spawn(&format!("bench --url {} {flags}", mock.url()));
    wait_until("it has begun", || !mock.posts().is_empty());
    bench.suspend();
    pause(1500);
    bench.signal(Signal::CONT);
    assert_eq!(bench.exit_code(), Some(0));
    assert_has(&findings(&sandbox, "r.json"), "generator_bottleneck");
    let figures = &sandbox.json("bench compare r.json")["targets"][0]["points"][0]["figures"];
    assert!(figures["ttft_ms"]["p99"].as_f64().unwrap() > 1000.0);
}

#[test]
fn a_search_finds_no_rate_for_a_target_that_sheds() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    mock.answer(|call| call.reply(503, "{}"));
    sandbox.run(
        &format!(
            "bench --url {} --search --requests 1 --repeats 1 --warm-up 0 --out r.json",
            mock.url()
        ),
        0,
    );
    assert_has(&findings(&sandbox, "r.json"), "held the SLO at no rate");
}

#[test]
fn a_search_does_not_take_a_burst_for_a_rate() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    let flags = "--search --slo ttft=1m --requests 5 --repeats 1 --out r.json";
    sandbox.run(&format!("bench --url {} {flags}", mock.url()), 0);
    assert_has(&findings(&sandbox, "r.json"), "No limit was found");
    assert_eq!(result(&sandbox, "r.json")["runs"].as_array().unwrap().len(), 1);
}

#[test]
fn a_rerun_refuses_a_trace_that_has_changed() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    let row = |at| format!("{}\n", json!({"timestamp": at, "input_length": 9, "output_length": 1}));
    sandbox.write("t.jsonl", &(row(0) + &row(5)));
    sandbox.run(&format!("bench --url {} --trace t.jsonl --out a.json", mock.url()), 0);
    sandbox.run("bench rerun a.json --out b.json", 0);
    let crowded = format!("bench --url {} --trace t.jsonl --concurrency 3", mock.url());
    assert_has(&sandbox.run(&crowded, 1), "only 2 requests of the trace");
    sandbox.write("t.jsonl", &(row(0) + &row(6)));
    assert_has(&sandbox.run("bench rerun a.json --out c.json", 1), "the trace has changed");
}

/// The released result, with a run for each of `slowdowns` whose times are multiplied by it.
fn released_with(slowdowns: &[f64]) -> Value {
    let mut file: Value = serde_json::from_str(include_str!("bench_version_1.json")).unwrap();
    let run = |(repeat, slowdown): (usize, &f64)| {
        let mut run = file["runs"][0].clone();
        run["repeat"] = repeat.into();
        for request in run["requests"].as_array_mut().unwrap() {
            for time in ["start_ms", "e2e_ms"] {
                request[time] = (request[time].as_f64().unwrap() * slowdown).into();
            }
        }
        run
    };
    file["runs"] = slowdowns.iter().enumerate().map(run).collect();
    file
}

fn compared(a: &Value, b: &Value) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("a.json", &format!("\u{feff}{a}"));
    sandbox.write("b.json", &b.to_string());
    findings(&sandbox, "a.json b.json")
}

#[test]
fn a_winner_needs_a_lead_outside_the_noise_of_the_repeats() {
    for (a, b, verdict) in [
        (&[1.0][..], &[3.0][..], "one repeat says nothing of the noise; run it with --repeats 3"),
        (&[1.0, 1.3, 0.9], &[1.5, 1.2, 1.3], "cannot be told apart: --repeats 27 would"),
        (&[1.0, 1.01, 0.99], &[1.01, 1.01, 1.0], "tie on throughput"),
        (&[1.0, 1.01, 0.99], &[1.21, 1.2, 1.19], "a.json: desk wins on throughput, by 1.20 times"),
    ] {
        let found = compared(&released_with(a), &released_with(b));
        assert_has(&found, verdict);
        assert_eq!(found.contains("winner"), verdict.contains("wins"), "{found}");
    }
    let mut late = released_with(&[1.0; 3]);
    late["runs"][0]["requests"][0]["ttft_ms"] = 2500.into();
    assert_has(
        &compared(&released_with(&[2.0; 3]), &late),
        "b.json: desk wins on throughput, but FAILS the SLO; a.json: desk missed it in no request",
    );
}

#[test]
fn unlike_results_have_no_winner() {
    type Change = fn(&mut Value);
    let changes: [(Change, _); 5] = [
        (|file| file["targets"][0]["quantization"] = "AWQ".into(), "quantization is Q8_0 and AWQ"),
        (|file| file["targets"][0]["revision"] = "other".into(), "revision is"),
        (|file| file["spec"]["workload"]["generated"]["output"] = "5".into(), "workload is"),
        (
            |file| file["runs"][0]["requests"][0]["prompt_tokens"] = 141.into(),
            "prompts have 21 and 31",
        ),
        (
            |file| {
                file["spec"]["requests"] = 3.into();
                file["runs"][0]["requests"].as_array_mut().unwrap().pop();
            },
            "runs have 4 and 3 requests",
        ),
    ];
    for (change, cause) in changes {
        let mut slower = released_with(&[2.0; 3]);
        change(&mut slower);
        let found = compared(&released_with(&[1.0; 3]), &slower);
        assert_has(&found, cause);
        assert!(found.contains("not_comparable") && !found.contains("winner"), "{found}");
    }
}

#[test]
fn a_released_result_opens_and_claims_no_more_than_it_shows() {
    let (mut file, sandbox) = (released_with(&[1.0, 2.0]), Sandbox::new());
    sandbox.write("a.json", &file.to_string());
    assert_has(&sandbox.run("bench compare a.json", 0), "100.00%, too few for p99");
    let point = &sandbox.json("bench compare a.json")["targets"][0]["points"][0];
    assert!(point["figures"]["slo_held"].is_null() && point["intervals"]["ttft_p99_ms"].is_null());
    let throughput = point["intervals"]["output_tokens_per_s"]["estimate"].as_f64().unwrap();
    assert!((37.0..39.0).contains(&throughput), "{throughput}");

    sandbox.write("search.json", include_str!("bench_search_version_1.json"));
    assert_has(&findings(&sandbox, "search.json"), "No rate is known to last");
    assert!(sandbox.json("bench compare search.json")["targets"][0]["highest_rates"][0].is_f64());

    file["version"] = 4.into();
    sandbox.write("c.json", &file.to_string());
    assert_has(&sandbox.run("bench compare c.json", 1), "newer release");
}

#[test]
fn findings_name_the_level_that_was_asked_for() {
    let (mut file, sandbox) = (released_with(&[1.0, 1.0]), Sandbox::new());
    (file["runs"][0]["concurrency"], file["runs"][1]["concurrency"]) = (16.into(), 32.into());
    file["runs"][1]["requests"][0]["ttft_ms"] = 2500.into();
    sandbox.write("few.json", &file.to_string());
    assert_has(
        &findings(&sandbox, "few.json"),
        "misses the SLO at concurrency 32; to tell if it holds at concurrency 16, raise --requests",
    );
    file["spec"]["slo"]["percentile"] = 75.into();
    file["runs"][1]["requests"][1]["ttft_ms"] = 2500.into();
    sandbox.write("enough.json", &file.to_string());
    assert_has(&findings(&sandbox, "enough.json"), "holds the SLO up to concurrency 16, and");
}

#[test]
fn the_default_sweep_stops_when_throughput_does_not_grow_and_shows_the_time_left() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    // No tokens at any level is a plateau that no load on this machine can disturb.
    mock.answer(|call| call.reply(503, "{}"));
    let bench = format!("bench --url {} --repeats 2 --warm-up 0", mock.url());
    let output = sandbox.run(&bench, 0);
    assert_has(&output, "stopped after concurrency 4");
    // 4,096 requests in each repeat, at the second each that is assumed with no warm-up.
    assert_has(&output, "1 at once, repeat 1; up to 2 hours left");
    assert_has(&output, "4 at once, repeat 2; about ");
    assert_eq!(mock.posts().len(), 2 * (16 + 16 + 32));
    assert_has(&sandbox.run(&format!("{bench} --concurrency 1,2,3,4"), 0), "4 at once");
}

#[test]
fn tokens_with_no_text_are_in_the_time_that_tpot_divides() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    mock.answer(|mut call| {
        call.begin(&delta(json!({"role": "assistant", "content": ""})));
        for text in ["", "", ""] {
            call.send(&token(text));
            pause(300);
        }
        let usage = json!({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}});
        call.send(&format!("{}{}data: {usage}\n\ndata: [DONE]\n\n", token("a"), token("b")));
        call.end();
    });
    let flags = "--concurrency 1 --requests 1 --repeats 1 --warm-up 0 --out r.json";
    sandbox.run(&format!("bench --url {} {flags}", mock.url()), 0);
    let request = &result(&sandbox, "r.json")["runs"][0]["requests"][0];
    // The two tokens with text came together, so their own gap is nothing.
    assert!(request["tpot_ms"].as_f64().unwrap() > 50.0, "{request}");
}

#[test]
fn a_trace_in_seconds_is_replayed_at_its_own_pace_which_is_stated() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    let rows = "7,20,2\n7.1,0,0\n7.5,30,2\n7.6,900,2\n9,20,2\n";
    sandbox.write("t.csv", &format!("Timestamp,Request tokens,Response tokens\n{rows}"));
    let bench = format!("bench --url {} --trace t.csv --repeats 1 --warm-up 0", mock.url());
    let output = sandbox.run(&format!("{bench} --requests 2 --max-tokens 99 --out r.json"), 0);
    for part in [
        "read as BurstGPT, with times in seconds",
        "2 requests over 0.50 s, 4.0 requests a second",
        "1 of its 5 rows have no tokens",
        "1 of its 5 rows are over --max-tokens",
        "1 of its 5 rows are past the limit on --requests",
    ] {
        assert_has(&output, part);
    }
    let requests = result(&sandbox, "r.json")["runs"][0]["requests"].take();
    assert!(requests.as_array().unwrap().iter().any(|request| request["start_ms"] == 500.0));
    assert_has(&sandbox.run(&format!("{bench} --trace-unit ms"), 0), "2000 requests a second");
}

#[test]
fn mistakes_end_in_their_cause_before_anything_is_measured() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    mock.answer(|call| call.reply(400, r#"{"error": {"message": "unknown field ignore_eos"}}"#));
    sandbox.write(
        "bad.csv",
        "TIMESTAMP;ContextTokens;GeneratedTokens\r\n\r\n31.01.2026 10:00;1;1\r\n",
    );
    for (flags, code, cause) in [
        (QUICK, 1, "unknown field ignore_eos"),
        ("--concurrency 0", 1, "--concurrency must be"),
        ("--concurrency 8 --requests 4", 1, "--requests must be at least 8"),
        ("--search --slo ttft=off,tpot=off", 1, "--search needs a target"),
        ("--rate nan", 1, "--rate"),
        ("--speed 2", 1, "--speed needs --trace"),
        ("--rate 1 --search", 2, "cannot be used"),
        ("--input 9..1", 2, "256..1024"),
        ("--label b:gpu=x", 1, "no --url has that name"),
        ("--api-key-env ABSENT", 1, "ABSENT"),
        ("--temperature nan", 2, "or engine"),
        ("--extra-body [1]", 1, "write a JSON object"),
        (r#"--extra-body {"stream":false}"#, 1, "leave out \"stream\""),
        (r#"--extra-body {"temperature":1}"#, 1, "with --temperature"),
        ("--system @absent.txt", 1, "cannot read absent.txt"),
        ("--prompts absent.txt", 1, "absent.txt"),
        ("--vary gpu", 1, "write the key of a --label"),
        ("--trace bad.csv", 1, "bad.csv, line 3"),
    ] {
        assert_has(&sandbox.run(&format!("bench --url {} {flags}", mock.url()), code), cause);
    }
    assert_eq!(mock.posts().len(), 1);
}
