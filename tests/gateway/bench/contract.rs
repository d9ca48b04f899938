//! The factor under test, and every other difference.

use super::*;

const SHORT: &str = "--concurrency 1 --requests 2 --repeats 2 --warm-up 0 --input 8";

#[test]
fn a_known_difference_breaks_the_contract_unless_it_is_under_test() {
    for (field, values, cause, factor) in [
        ("labels", json!([{"gpu": "4090"}, {"gpu": "L40S"}]), "gpu is 4090 and L40S", "gpu"),
        ("quantization", json!(["Q8_0", "Q4_0"]), "quantization is Q8_0 and Q4_0", "quantization"),
        ("weights_bytes", json!([143_000_000, 90_000_000]), "143 MB and 90 MB", "weights"),
        ("template", json!(["1", "2"]), "template is 1 and 2", "template"),
        ("sampling", json!([{}, {"repeat_penalty": "1.3"}]), "repeat_penalty=1.3", "sampling"),
        ("context", json!([16_384, 4096]), "context is 16384 and 4096", "context"),
        ("slots", json!([8, 2]), "slots are 8 and 2", "slots"),
        ("prefix_cache", json!([true, false]), "prefix cache is on and off", "cache"),
        ("kv_cache_type", json!(["auto", "fp8"]), "KV cache type is auto and fp8", "cache"),
    ] {
        let sandbox = Sandbox::new();
        for (nth, name, slowdown) in [(0, "a.json", 2.0), (1, "b.json", 1.0)] {
            let mut file = released_with(&[slowdown; 3]);
            file["targets"][0][field] = values[nth].clone();
            sandbox.write(name, &file.to_string());
        }
        let broken =
            sandbox.run("bench compare a.json b.json --max-regression 10% --format json", 3);
        for part in [cause, "breaks the contract", &format!("add --vary {factor}.")] {
            assert_has(&broken, part);
        }
        assert!(broken.contains(r#""changes": []"#), "{broken}");
        let named =
            findings(&sandbox, &format!("a.json b.json --max-regression 10% --vary {factor}"));
        for part in [cause, "under_test", "gate_passed"] {
            assert_has(&named, part);
        }
        assert!(!findings(&sandbox, "a.json b.json").contains("winner"));
        assert_has(&findings(&sandbox, &format!("a.json b.json --vary {factor}")), "winner");
    }
}

#[test]
fn the_engine_is_under_test_until_something_else_is_named() {
    let (mut upgraded, sandbox) = (released_with(&[1.0; 3]), Sandbox::new());
    sandbox.write("a.json", &upgraded.to_string());
    upgraded["targets"][0]["engine_version"] = "0.25.0".into();
    sandbox.write("b.json", &upgraded.to_string());
    let gate = "bench compare a.json b.json --max-regression 10%";
    assert_has(&sandbox.run(gate, 0), "version is 0.24.0 and 0.25.0");
    assert_has(&sandbox.run(&format!("{gate} --vary slots"), 3), "version is 0.24.0 and 0.25.0");
    assert_has(&sandbox.run(&format!("{gate} --vary slot"), 1), "or one of engine, version");
}

#[test]
fn what_is_unknown_is_said_to_be_and_breaks_nothing() {
    let mut labelled = released_with(&[2.0; 3]);
    labelled["targets"][0]["labels"]["gpu"] = "4090".into();
    labelled["targets"][0]["quantization"] = Value::Null;
    let found = compared(&released_with(&[1.0; 3]), &labelled);
    for part in ["unknown whether these are alike: quantization,", "slots", "hardware.", "winner"] {
        assert_has(&found, part);
    }
}

#[test]
fn two_modelfiles_on_one_gguf_have_the_same_weights() {
    let [a, b] = [(1.0, "first"), (2.0, "second")].map(|(slowdown, manifest)| {
        let mut file = released_with(&[slowdown; 3]);
        file["targets"][0]["revision"] = manifest.into();
        file["targets"][0]["weights_digest"] = "one".into();
        file
    });
    assert_has(&compared(&a, &b), "a.json: desk wins");
}

#[test]
fn a_template_shows_in_the_counts_of_long_prompts_too() {
    let [a, b] = [521, 542].map(|tokens| {
        let mut file = released_with(&[1.0]);
        for request in file["runs"][0]["requests"].as_array_mut().unwrap() {
            request["prompt_tokens"] = tokens.into();
        }
        file
    });
    for part in ["not_comparable", "521 and 542 tokens", "chat templates", "--system"] {
        assert_has(&compared(&a, &b), part);
    }
}

#[test]
fn only_the_sampling_defaults_that_requests_leave_in_force_must_be_alike() {
    let [usual, hot] = ["a", "b"].map(|name| Mock::new(name, Face::LlamaCpp));
    let mut props: Value = serde_json::from_str(&capture("llamacpp/props.json")).unwrap();
    props["default_generation_settings"]["params"]["top_k"] = 3.into();
    hot.page("/props", 200, props);
    let bench = format!("bench --url {} --url {} {SHORT}", usual.url(), hot.url());
    for (flags, is_broken) in [
        ("", false),
        ("--temperature 1", true),
        (r#"--temperature 1 --extra-body {"top_k":9}"#, false),
        ("--temperature 1 --vary sampling", false),
    ] {
        let output = Sandbox::new().run(&format!("{bench} {flags}"), 0);
        assert_eq!(output.contains("are not comparable"), is_broken, "{output}");
    }
}

#[test]
fn a_rerun_goes_where_it_is_sent_and_copies_no_fact() {
    let (old, new) = (Mock::new("a", Face::LlamaCpp), Mock::new("b", Face::Vllm));
    let sandbox = Sandbox::new();
    let labels = "--label gpu=4090 --label driver=550 --label quantization=Q4 --label revision=r1";
    sandbox.run(&format!("bench --url desk={} {SHORT} {labels} --out a.json", old.url()), 0);
    let rerun = format!("bench rerun a.json --url {} --label gpu=L40S --out b.json", new.url());
    let output = sandbox.run(&rerun, 0);
    for part in
        ["not copied (driver, quantization, revision)", "desk has changed", "llamacpp and vllm"]
    {
        assert_has(&output, part);
    }
    assert_eq!([old.posts().len(), new.posts().len()], [4, 4]);
    let target = &result(&sandbox, "b.json")["targets"][0];
    let facts =
        ["name", "url", "labels", "quantization", "revision", "slots"].map(|it| &target[it]);
    assert_eq!(json!(facts), json!(["desk", new.url(), {"gpu": "L40S"}, null, null, null]));

    sandbox.run(&format!("bench --url a={0} --url b={0} {SHORT} --out two.json", old.url()), 0);
    assert_has(&sandbox.run(&format!("bench rerun two.json --url {}", new.url()), 1), "NAME=URL");
    sandbox.run(&format!("bench rerun two.json --url b={}", new.url()), 0);
    assert_eq!([old.posts().len(), new.posts().len()], [16, 8]);
}

#[test]
fn a_result_of_version_2_opens_and_is_run_again_as_it_was() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    sandbox.write("old.json", include_str!("../bench_version_2.json"));
    let page = sandbox.run("bench compare old.json --format markdown", 0);
    for part in ["2026-12-31T06:32:57Z", "the engine's defaults", "| hardware | gpu=4090 |"] {
        assert_has(&page, part);
    }
    sandbox.run(&format!("bench rerun old.json --url {}", mock.url()), 0);
    assert!(mock.posts()[0].json().get("temperature").is_none());

    sandbox.run(&format!("bench --url {} {SHORT} --out new.json", mock.url()), 0);
    assert_has(
        &findings(&sandbox, "old.json new.json"),
        "(the engine's defaults) and (temperature 0",
    );
}
