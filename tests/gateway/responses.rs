//! OpenAI's Responses API.

use crate::support::*;

fn going_on_from(id: &str) -> Request {
    response("And then?").with("previous_response_id", id)
}

/// Answers as vLLM does, under an id made of the backend's name and the request's `user`.
fn keep_responses(call: Call) {
    let asked = call.seen.json();
    let id = format!("{}-{}", call.backend, asked["user"].as_str().unwrap_or_default());
    match asked["stream"] == true {
        true => call.replay(&capture("vllm/responses.sse").replace("resp_a7c9ae1aebfa1872", &id)),
        false => {
            call.reply(200, &capture("vllm/responses.json").replace("resp_bae037e920f7ab95", &id))
        }
    }
}

#[test]
fn a_previous_response_id_returns_to_its_backend_however_loaded_that_is() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut held = Vec::new();
    for streams in [false, true] {
        let mut client = gateway.open(&response("Hi").with("stream", streams).with("user", "0"));
        keep_responses(gate.next());
        let home = client.finish().served_by();
        for turn in 0..3 {
            let request = going_on_from(&format!("{home}-{turn}"));
            held.push((gateway.open(&request), gate.next()));
            let mut client = gateway.open(&request.with("user", (turn + 1).to_string()));
            keep_responses(gate.next());
            assert_eq!([held.last().unwrap().1.backend, &client.finish().served_by()], [&home; 2]);
        }
    }
}

#[test]
fn another_tenants_response_is_as_unknown_as_one_that_never_was() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "tenants.t.keys = ['t']\ntenants.u.keys = ['u']");
    mocks[0].answer(keep_responses);
    // The second is given the same id, as it could be by an engine that lets clients choose.
    for key in ["t", "u"] {
        gateway.call(&response("Hi").with("user", "0").key(key)).served_by();
    }
    let [foreign, unknown] = ["a-0", "a-1"].map(|id| gateway.call(&going_on_from(id).key("u")));
    foreign.assert_error(404, "not_found");
    assert_eq!(foreign.body, unknown.body);
    for request in
        [Request::get("/v1/responses/a-0"), Request::post("/v1/responses/a-0/cancel", "")]
    {
        gateway.call(&request.key("u")).assert_error(404, "not_found");
    }
    assert_eq!(mocks[0].posts().len(), 2);
    gateway.call(&going_on_from("a-0").key("t")).served_by();
}

#[test]
fn a_continuation_fails_rather_than_go_where_its_history_is_not() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&response("Hi"));
    keep_responses(gate.next());
    let mut client = gateway.open(&going_on_from(&(client.finish().served_by() + "-")));
    gate.next().reply(500, "{}");
    client.finish().assert_error(502, "backend_error");
    assert!(gate.is_empty());
}

#[test]
fn what_would_be_silently_forgotten_or_outlive_its_slot_is_refused() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(keep_responses);
    gateway.call(&response("Hi")).served_by();
    for request in [going_on_from("a-"), response("Hi").with("background", true)] {
        gateway.call(&request).assert_error(400, "invalid_request");
    }
    assert_eq!(mocks[0].posts().len(), 1);
}
