use crate::support::*;

/// Each " ab" is one token, and each "b" another.
const TINY: &str = include_str!("../tiny-tokenizer.json");
const HUB_PATH: &str = "/org/tiny/resolve/main/tokenizer.json";

/// The estimate for this text is under 200.
#[track_caller]
fn assert_counts_with_the_tokenizer(gateway: &Gateway) {
    let mut records = gateway.journal().len();
    wait_until("the tokenizer counts", || {
        gateway.call(&completion(json!("b".repeat(1000)))).served_by();
        records += 1;
        gateway.records(records)[records - 1]["predicted_prompt_tokens"]
            .as_u64()
            .unwrap()
            .abs_diff(1000)
            < 5
    });
}

#[test]
fn a_file_a_folder_or_the_backends_own_folder_gives_real_counts() {
    for flags in ["--tokenizer model/tokenizer.json", "--tokenizer model", ""] {
        let (mocks, sandbox) = ([Mock::new("a", Face::Generic)], Sandbox::new());
        sandbox.write("model/tokenizer.json", TINY);
        if flags.is_empty() {
            mocks[0].page(
                "/v1/models",
                200,
                json!({"data": [{"id": MODEL, "root": sandbox.path("model")}]}),
            );
        }
        assert_counts_with_the_tokenizer(
            &Setup { flags, sandbox, ..Setup::new(&mocks, "") }.start(),
        );
    }
}

#[test]
fn a_hub_id_is_downloaded_once_with_the_users_token() {
    let (mocks, [hub]) = (Mock::fleet(["a"]), Mock::fleet(["hub"]));
    hub.page(HUB_PATH, 200, TINY);
    let mut sandbox = Sandbox::new()
        .env("HF_ENDPOINT", hub.url())
        .env("HF_HUB_OFFLINE", 0)
        .env("HF_TOKEN", "hf_x");
    for _ in 0..2 {
        let mut gateway =
            Setup { sandbox, ..Setup::new(&mocks, "models.smollm2.tokenizer = \"org/tiny\"") }
                .start();
        assert_counts_with_the_tokenizer(&gateway);
        gateway.process.terminate();
        sandbox = gateway.sandbox;
    }
    assert_eq!((hub.seen().len(), hub.hits(HUB_PATH)), (1, 1));
    assert_eq!(hub.seen()[0].head.header("authorization"), Some("Bearer hf_x"));

    let serve = format!(
        "serve --backend {} --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0",
        mocks[0].url()
    );
    assert_has(&sandbox.run(&format!("{serve} --tokenizer org/missing"), 1), "status 404");
}

#[test]
fn a_conversations_history_is_tokenized_once() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    sandbox.write("tokenizer.json", TINY);
    let gateway =
        Setup { flags: "--tokenizer tokenizer.json", sandbox, ..Setup::new(&mocks, "") }.start();
    let mut messages = Vec::new();
    for turn in 0..10 {
        messages.push(json!({"role": "user", "content": words(turn, 600)}));
        gateway.call(&chat("").with("messages", messages.clone())).served_by();
    }
    assert_eq!(gateway.metric("tokenized_bytes_total"), 10.0 * words(0, 600).len() as f64);
}

#[test]
fn without_a_tokenizer_the_estimate_learns_from_usage() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    for topic in 0..55 {
        let length = 50 + topic * 37 % 400;
        let mut client = gateway.open(&chat(&words(topic, length)));
        gate.next()
            .reply(200, &json!({"usage": {"prompt_tokens": length * 3 / 2 + 30}}).to_string());
        client.finish().served_by();
    }
    let error = |record: &Value| {
        (record["predicted_prompt_tokens"].as_f64().unwrap()
            / record["prompt_tokens"].as_f64().unwrap()
            - 1.0)
            .abs()
    };
    let errors: Vec<_> = gateway.records(55).iter().map(error).collect();
    assert!(errors[0] > 0.15 && errors[50..].iter().all(|error| *error < 0.15), "{errors:?}");
}
