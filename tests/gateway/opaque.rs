//! Rerank, and the endpoints of which only the model is read.

use crate::support::*;

const ALIAS: &str = "models.public.backends = { a = \"smollm2\", b = \"smollm2\" }";
const FORM: &str = "multipart/form-data; boundary=edge";
const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";

fn field(name: &str, value: &str) -> String {
    format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
}

/// The model comes after a file that is not text, and that quotes a field.
fn form(model: &str) -> Vec<u8> {
    let file =
        "--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\n\r\n";
    let mut form = Vec::from(file);
    form.extend((0..=255).cycle().take(300_000));
    form.extend(
        format!("name=\"model\"\r\n\r\nother\r\n{}--edge--\r\n", field("model", model)).bytes(),
    );
    form
}

fn speech() -> Request {
    Request::post("/v1/audio/speech", json!({"model": MODEL, "input": "Hi", "voice": "alloy"}))
}

#[test]
fn a_rerank_is_counted_and_may_be_answered_with_a_bare_list() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ALIAS), Gate::on(&mocks));
    for sent in [
        r#"{"model":"smollm2","results":[{"index":1}],"usage":{"prompt_tokens":7}}"#,
        r#"[{"index":1,"score":0.50}]"#,
    ] {
        let mut client = gateway.open(&rerank("Hi").with("model", "public"));
        let call = gate.next();
        assert_eq!(call.seen.body, rerank("Hi").body);
        call.reply(200, sent);
        assert_eq!(client.finish().body, sent.replace(MODEL, "public"));
    }
    assert_eq!(gateway.column("endpoint", 2), json!(["rerank", "rerank"]));
    assert_eq!(gateway.records(2)[0]["prompt_tokens"], 7);
}

#[test]
fn a_form_arrives_with_only_its_model_changed_on_a_retry_too() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ALIAS), Gate::on(&mocks));
    for path in [TRANSCRIPTIONS, "/v1/audio/translations", "/v1/images/edits"] {
        let request = Request::post(path, "").header("content-type", FORM);
        let mut client = gateway.upload(request, &form("public"));
        for (status, body) in [(503, "{}"), (200, r#"{"text":"Hi"}"#)] {
            let call = gate.next();
            assert_eq!(
                (call.seen.path(), call.seen.head.header("content-type")),
                (path, Some(FORM))
            );
            assert!(call.seen.bytes == form(MODEL), "{path}");
            call.reply(status, body);
        }
        assert_eq!(client.finish().json(), json!({"text": "Hi"}));
    }
    assert_eq!(gateway.column("prompt_tokens", 3), json!([null, null, null]));
}

#[test]
fn a_form_that_an_engine_might_read_otherwise_reaches_none() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let (model, end) = (field("model", MODEL), "--edge--\r\n");
    for (kind, body) in [
        (FORM, field("file", "x") + end),
        (FORM, model.clone()),
        (FORM, model.clone() + &field("model", "other") + end),
        (FORM, model.clone() + &field("Model", "other") + end),
        (FORM, model.clone() + &field("mod%65l", "other") + end),
        (FORM, model.clone() + &field("x\"; name*=\"utf-8''model", "other") + end),
        (FORM, model.clone() + &field("model", "other").replace("\r\n", "\n") + end),
        (FORM, model.clone() + end + &field("model", "other") + end),
        ("multipart/form-data", model.clone() + end),
        ("multipart/form-data; boundary=edge; boundary=other", model.clone() + end),
    ] {
        let request = Request::post(TRANSCRIPTIONS, &body).header("content-type", kind);
        let reply = gateway.call(&request);
        assert_eq!(reply.status, 400, "{kind}\n{body}");
    }
    assert!(mocks[0].posts().is_empty());
}

#[test]
fn audio_is_passed_on_as_it_comes_and_a_break_breaks_the_connection() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let [(mut whole, mut whole_call), (mut cut, cut_call)] = [(); 2].map(|()| {
        let (mut client, mut call) = (gateway.open(&speech()), gate.next());
        call.write(
            "HTTP/1.1 200 OK\r\ncontent-type: audio/wav\r\ntransfer-encoding: chunked\r\n\r\n",
        );
        call.send("RIFF");
        client.read_until("RIFF");
        (client, call)
    });
    whole_call.send("\0\0WAVE");
    whole_call.end();
    let reply = whole.finish();
    assert_eq!(
        (reply.head.header("content-type"), &*reply.body),
        (Some("audio/wav"), "RIFF\0\0WAVE")
    );
    cut_call.hang_up();
    assert!(cut.try_finish().is_err());
    assert_eq!(gateway.column("outcome", 2), json!(["ok", "error"]));
    assert_eq!(gateway.metric("backend_in_flight"), 0.0);
}

#[test]
fn opaque_requests_go_by_load_under_any_policy() {
    for policy in ["slo", "prefix"] {
        let mocks = Mock::fleet(["a", "b"]);
        let flags = &format!("--policy {policy}");
        let config = "backends.a.slots = 8\nbackends.b.slots = 8";
        let (gateway, gate) =
            (Setup { flags, ..Setup::new(&mocks, config) }.start(), Gate::on(&mocks));
        let (_held, busy) = (gateway.open(&speech().header("x-session-id", "s")), gate.next());
        for (done, path) in
            ["/v1/score", "/v1/moderations", "/v1/images/generations"].into_iter().enumerate()
        {
            let request = Request::post(path, speech().body).header("x-session-id", "s");
            let (mut client, call) = (gateway.open(&request), gate.next());
            assert_eq!((call.seen.path(), &call.seen.body), (path, &request.body));
            call.reply(200, r#"{"data":[]}"#);
            assert_ne!(client.finish().served_by(), busy.backend, "{policy} {path}");
            gateway.wait_for_metric("requests_total", done as u32 + 1);
        }
    }
}
