//! What `bench` sends, and what it keeps of that.

use super::*;

const ONCE: &str = "--concurrency 1 --requests 1 --repeats 1 --warm-up 0";

#[test]
fn sampling_is_fixed_unless_it_is_left_to_the_engine() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    for (flags, expected) in [
        ("", json!([0.0, 0, null])),
        ("--temperature 0.7 --seed 5", json!([0.7, 5, null])),
        ("--temperature engine", json!([null, null, null])),
        (r#"--extra-body {"seed":null,"top_k":4} --out a.json"#, json!([0.0, null, 4])),
    ] {
        sandbox.run(&format!("bench --url {} {ONCE} {flags}", mock.url()), 0);
        let body = mock.posts().pop().unwrap().json();
        assert_eq!(json!([body["temperature"], body["seed"], body["top_k"]]), expected);
        assert!(!body.to_string().contains("null"), "{body}");
    }
    assert_has(&sandbox.run("bench rerun a.json", 0), r#"{"seed":null,"top_k":4}"#);
    assert_eq!(mock.posts().pop().unwrap().json()["top_k"], 4);
}

#[test]
fn the_users_text_is_sent_and_is_in_no_result_or_page() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    // Some engines quote the request that they refuse.
    mock.answer(|call| {
        let error = json!({"error": {"message": call.seen.json()["messages"].to_string()}});
        call.reply(400, &error.to_string());
    });
    sandbox.write("prompts.txt", "SECRET question\n");
    let text = r#"--system=SECRET-rules --extra-body {"user":"SECRET-name"}"#;
    let bench = format!("bench --url {}?key=SECRET {ONCE} --prompts prompts.txt", mock.url());
    assert_has(&sandbox.run(&format!("{bench} {text} --out a.json"), 0), "omits its words");
    let body = mock.posts()[0].json();
    assert_eq!(body["messages"][0], json!({"role": "system", "content": "SECRET-rules"}));
    assert_has(body["messages"][1]["content"].as_str().unwrap(), "SECRET question");
    assert_eq!(body["user"], "SECRET-name");

    assert_has(&sandbox.run("bench rerun a.json", 1), "give --system again");
    assert_has(&sandbox.run("bench rerun a.json --system SECRET-rules", 1), "give --extra-body");
    let other = text.replace("rules", "other");
    assert_has(&sandbox.run(&format!("bench rerun a.json {other}"), 1), "--system has changed");
    sandbox.run(&format!("bench rerun a.json {text} --out b.json"), 0);

    let files = ["a.json", "b.json"].map(|name| result(&sandbox, name).to_string());
    let pages = ["table", "json", "csv", "markdown", "html"]
        .map(|format| sandbox.run(&format!("bench compare a.json b.json --format {format}"), 0));
    for kept in files.iter().chain(&pages) {
        assert!(!kept.contains("SECRET"), "{kept}");
    }
    assert_has(&pages[0], "status 400");
}

#[test]
fn a_refused_key_is_not_kept_even_if_the_server_quotes_it() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new().env("KEY", "SECRET"));
    mock.answer(|call| call.reply(401, r#"{"error": {"message": "wrong key: SECRET"}}"#));
    sandbox.run(&format!("bench --url {} {ONCE} --api-key-env KEY --out a.json", mock.url()), 0);
    assert_eq!(result(&sandbox, "a.json")["runs"][0]["requests"][0]["error"], "status 401");
}

#[test]
fn real_prompts_all_come_in_turn_and_never_twice_alike_unless_verbatim() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    sandbox.write(
        "p.jsonl",
        "{\"prompt\": \"one\"}\n{\"messages\": [{\"role\": \"user\", \"content\": \"two\"}]}",
    );
    let flags = "--prompts p.jsonl --concurrency 1 --requests 4 --repeats 2 --warm-up 0";
    sandbox.run(&format!("bench --url {} {flags} --out a.json", mock.url()), 0);
    sandbox.run(&format!("bench --url {} {flags} --verbatim", mock.url()), 0);
    let sent = prompts(&mock);
    for lap in sent.chunks(2) {
        assert!(["one", "two"].iter().all(|end| lap.iter().any(|it| it.ends_with(end))), "{lap:?}");
    }
    let distinct = |texts: &[String]| std::collections::BTreeSet::from_iter(texts).len();
    assert_eq!([distinct(&sent[..8]), distinct(&sent[8..])], [8, 2]);

    std::fs::rename(sandbox.path("p.jsonl"), sandbox.path("moved.jsonl")).unwrap();
    assert_has(&sandbox.run("bench rerun a.json", 1), "cannot read");
    sandbox.run("bench rerun a.json --prompts moved.jsonl", 0);
    sandbox.write("p.jsonl", "{\"prompt\": \"three\"}");
    assert_has(&sandbox.run("bench rerun a.json", 1), "the prompts have changed");
}

#[test]
fn a_rerun_reads_a_system_prompt_from_its_file() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    sandbox.write("system.txt", "Be brief.\n");
    sandbox.run(&format!("bench --url {} {ONCE} --system @system.txt --out a.json", mock.url()), 0);
    sandbox.run("bench rerun a.json", 0);
    assert_eq!(prompts(&mock), ["Be brief.", "Be brief."]);
}
