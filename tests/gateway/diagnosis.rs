//! `check`, `serve` and `report` find the same faults, in the same words.

use tailwise_emulator::Profile;

use crate::support::*;

/// The text of the first finding of a kind.
fn text_of(findings: &Value, kind: &str) -> Option<String> {
    let found = findings.as_array().unwrap().iter().find(|finding| finding["kind"] == kind);
    Some(found?["text"].as_str().unwrap().to_owned())
}

fn checked(gateway: &Gateway) -> Value {
    gateway.sandbox.json("check --config tailwise.toml")
}

/// Sends `traffic` until the fault shows, since a starved machine may blur one try's times.
#[track_caller]
fn found_everywhere(gateway: &Gateway, backend: &str, kind: &str, traffic: impl Fn()) -> String {
    let mut texts = [None, None, None];
    wait_until("check finds it", || {
        texts[0] = text_of(&checked(gateway)["warnings"], kind);
        texts[0].is_some()
    });
    wait_until("serve and report find it", || {
        traffic();
        texts[1] =
            text_of(&gateway.admin_json(&format!("/api/backends/{backend}"))["findings"], kind);
        texts[1].is_some() && gateway.metric(&format!("backend_finding kind={kind}")) == 1.0 && {
            texts[2] = text_of(&gateway.report("")["findings"], kind);
            texts[2].is_some()
        }
    });
    let [check, serve, report] = texts.map(Option::unwrap);
    assert_eq!([&serve, &report], [&check; 2]);
    gateway.process.wait_for(&check);
    assert_eq!(gateway.process.output().matches(&check).count(), 1);
    check
}

fn gateway_over(fleet: &Emulated, more: &str) -> Gateway {
    let urls = fleet.engines.iter().enumerate();
    let urls = urls.map(|(nth, it)| format!("backends.e{nth}.url = 'http://{}'\n", it.address()));
    let config = urls.collect::<String>() + more;
    Setup { flags: "--policy round-robin", ..Setup::new(&[], &config) }.start()
}

fn short_stream() -> Request {
    stream("Hi").with("max_tokens", 16)
}

fn ollama(slots: u32) -> Emulated {
    Emulated::of([(Profile { slots, .."ollama-l40s".parse().unwrap() }, 2.0)])
}

#[test]
fn an_ollama_with_one_slot_is_found_although_four_are_configured() {
    let fleet = ollama(1);
    let gateway = gateway_over(&fleet, "backends.e0.slots = 4");
    let text = found_everywhere(&gateway, "e0", "one_at_a_time", || {
        [(); 4].map(|()| gateway.open(&short_stream())).iter_mut().for_each(|it| drop(it.finish()));
    });
    assert_has(&text, "OLLAMA_NUM_PARALLEL");
}

#[test]
fn an_ollama_with_four_slots_is_not_warned_of() {
    let (fleet, sandbox) = (ollama(4), Sandbox::new());
    let command = format!("check --backend http://{}", fleet.engines[0].address());
    wait_until("its replies overlap", || {
        let checked = sandbox.json(&command);
        assert_eq!(text_of(&checked["warnings"], "one_at_a_time"), None);
        checked["backends"][0]["runs_side_by_side"] == true
    });
}

#[test]
fn a_slow_twin_is_found_until_its_hardware_is_labelled() {
    let fleet = Emulated::start(&[("llamacpp-4090", 5.0), ("llamacpp-4090", 0.5)]);
    let gateway = gateway_over(&fleet, "");
    let text = found_everywhere(&gateway, "e1", "slower_than_twin", || {
        gateway.call(&short_stream()).served_by();
    });
    assert_has(&text, "e1 is much slower than e0");

    let config = std::fs::read_to_string(gateway.sandbox.path("tailwise.toml")).unwrap();
    gateway.reload(&format!("{config}backends.e1.labels.gpu = 'T4'"));
    gateway.wait_for_metric("backend_finding kind=slower_than_twin", 0);
}

#[test]
fn a_busy_engine_is_not_timed() {
    let fleet = Emulated::start(&[("llamacpp-4090", 1.0)]);
    let ollama = ollama(2);
    let sandbox = Sandbox::new();
    for address in [&fleet, &ollama].map(|it| it.engines[0].address()) {
        let mut other = Client::connect(address).send(&stream("Hi").with("max_tokens", 16_000));
        other.read_until("content");
        let backend = &sandbox.json(&format!("check --backend http://{address}"))["backends"][0];
        assert_has(backend["not_timed"].as_str().unwrap(), "not idle");
        assert_eq!(backend["runs_side_by_side"], Value::Null);
    }
}

#[test]
fn a_spill_and_a_cache_that_is_off_are_found_from_what_engines_state() {
    let (vllm, ollama) = (Mock::new("a", Face::Vllm), Mock::new("b", Face::Ollama));
    vllm.page(
        "/metrics",
        200,
        capture("vllm/metrics.txt").replace("caching=\"True", "caching=\"False"),
    );
    ollama.page("/api/ps", 200, capture("ollama/ps.json").replace("vram\":0", "vram\":95105664"));
    let mocks = [vllm, ollama];
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, "") }.start();
    let traffic = || drop(gateway.call(&chat("Hi")).served_by());
    assert_has(
        &found_everywhere(&gateway, "a", "prefix_cache_off", traffic),
        "--enable-prefix-caching",
    );
    assert_has(
        &found_everywhere(&gateway, "b", "spilled_to_ram", traffic),
        "OLLAMA_CONTEXT_LENGTH",
    );
}

#[test]
fn llamacpps_cache_is_found_off_from_its_counts() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    mocks[0].page(
        "/metrics",
        200,
        "llamacpp:requests_processing 0\nllamacpp:requests_deferred 0\n",
    );
    mocks[0].answer(|call| {
        let usage = json!({
            "prompt_tokens": 1000, "completion_tokens": 1,
            "prompt_tokens_details": {"cached_tokens": 0},
        });
        let usage = json!({"choices": [], "usage": usage});
        call.replay(&format!("{}{FINISH}data: {usage}\n\n{DONE}", token("Hi")));
    });
    let gateway = Gateway::over(&mocks, "");
    let text = found_everywhere(&gateway, "a", "prefix_cache_off", || {
        gateway.call(&stream(&words(0, 800))).served_by();
        pause(50);
    });
    assert_has(&text, "--no-cache-prompt");
}

#[test]
fn preemptions_are_found_with_their_fix() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let (gateway, count) = (Gateway::over(&mocks, ""), std::cell::Cell::new(0));
    let preempt = || {
        let series = "vllm:num_preemptions_total{engine=\"0\",model_name=\"smollm2\"} ";
        count.set(count.get() + 1);
        let page = capture("vllm/metrics.txt").replace(series, &format!("{series}{}", count.get()));
        mocks[0].page("/metrics", 200, page);
        gateway.call(&chat("Hi")).served_by();
        pause(100);
    };
    preempt();
    assert_has(&found_everywhere(&gateway, "a", "preemptions", preempt), "--max-num-seqs");
}
