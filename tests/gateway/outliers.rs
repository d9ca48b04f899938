//! What is learnt withstands one tenant's odd requests and an engine's absurd figures.

use crate::support::*;

const TENANTS: &str = "tenants.odd = { keys = ['odd'], tokens_per_minute = 1000000 }
    tenants.plain = { keys = ['plain'], tokens_per_minute = 20000 }";

fn report_usage(mock: &Mock, prompt: u64, output: u64) {
    let reply =
        json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}});
    mock.answer(move |call| call.reply(200, &reply.to_string()));
}

fn pictures(count: usize) -> Request {
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}});
    chat("").with("messages", json!([{"role": "user", "content": vec![image; count]}]))
}

/// Three at once fit the tenant's limit only if their counts are about right.
fn assert_counted_sanely(gateway: &Gateway, mocks: &[Mock], request: &Request) {
    let gate = Gate::on(mocks);
    let clients = [0; 3].map(|_| gateway.open(&request.clone().key("plain")));
    gateway.wait_for_metric("backend_in_flight", 3);
    [0; 3].map(|_| gate.next()).into_iter().for_each(Call::ok);
    assert_eq!(clients.map(|mut client| client.finish().status), [200; 3]);
}

#[test]
fn one_tenants_large_pictures_and_hidden_text_spoil_no_other_count() {
    let documents = chat("Hi").with("documents", json!([words(0, 8000)]));
    for (odd, plain) in
        [(pictures(1), pictures(6)), (documents, chat("Hi")), (chat("Hi"), chat("Hi"))]
    {
        let mocks = Mock::fleet(["a"]);
        let gateway = Gateway::over(&mocks, &format!("backends.a.context = 32768\n{TENANTS}"));
        for tokens in [16_000, 16_000, 4000, 4000, 4000] {
            report_usage(&mocks[0], tokens, 5);
            gateway.call(&odd.clone().key("odd")).served_by();
        }
        assert_counted_sanely(&gateway, &mocks, &plain);
        mocks[0].answer(|call| call.reply(404, "{}"));
        let count = Request::post("/v1/messages/count_tokens", &plain.body).key("plain");
        assert!(gateway.call(&count).json()["input_tokens"].as_u64().unwrap() < 5000);
    }
}

#[test]
fn a_usage_that_the_request_could_not_have_had_is_ignored() {
    for (prompt, output) in
        [(9, u32::MAX.into()), (9, 1_000_000), (9, 30_000), (u32::MAX.into(), 5)]
    {
        let mocks = [Mock::new("a", Face::Vllm)];
        let gateway = Gateway::over(&mocks, TENANTS);
        report_usage(&mocks[0], prompt, output);
        gateway.call(&chat("Hi").with("max_tokens", 5).key("plain")).served_by();
        let record = &gateway.records(1)[0];
        let counts = ["prompt_tokens", "output_tokens"].map(|it| record[it].as_u64().unwrap_or(0));
        assert!(counts.iter().all(|tokens| *tokens < 20), "{record}");
        assert_counted_sanely(&gateway, &mocks, &chat("Hi"));
    }
}

#[test]
fn a_spoilt_learnt_file_heals() {
    let mut learnt: Value = serde_json::from_str(include_str!("learnt_version_1.json")).unwrap();
    learnt["entries"][0]["learnt"]["mean_reply"] = 2e7.into();
    learnt["entries"][0]["learnt"]["token_weights"] = vec![16_000; 30].into();
    let mocks = [Mock::new("a", Face::Vllm)];
    let setup = Setup::new(&mocks, TENANTS);
    setup.sandbox.write("tailwise-data/learnt.json", &learnt.to_string());
    let gateway = setup.start();
    assert_counted_sanely(&gateway, &mocks, &chat("Hi"));
    assert!(gateway.records(3)[0]["prompt_tokens"].as_u64().unwrap() < 20);
    assert_eq!(gateway.metric("backend_cache_tokens"), 2.0 * 8640.0);
}
