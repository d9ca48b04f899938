use crate::support::*;

fn put(name: &str, body: Value) -> Request {
    let mut request = Request::new("PUT", &format!("/api/backends/{name}"));
    request.body = body.to_string();
    request
}

fn names(gateway: &Gateway) -> Value {
    let listed = gateway.admin_json("/api/backends");
    listed["backends"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect()
}

#[test]
fn a_drained_backend_finishes_its_stream_and_warms_up_when_resumed() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let (mut running, call) = (gateway.open(&stream("Hi")), gate.next());
    let path = format!("/api/backends/{}", call.backend);
    let order =
        |verb: &str| gateway.call_admin(&Request::post(&format!("{path}/{verb}"), "")).json();
    let (drained, mut held) = (call.backend, Vec::new());
    let mut share_of_ten = || {
        held.extend((0..10).map(|_| (gateway.open(&chat("Hi")), gate.next())));
        held.iter().filter(|(_, call)| call.backend == drained).count()
    };
    assert_eq!(order("drain")["state"], "draining");
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(share_of_ten(), 0);
    call.ok();
    running.finish().served_by();
    wait_until("it is drained", || gateway.admin_json(&path)["state"] == "drained");
    assert_eq!(gateway.metric("backend_draining"), 1.0);
    assert_eq!(order("resume")["state"], "warming_up");
    assert_eq!(share_of_ten(), 1);
}

#[test]
fn with_every_backend_drained_the_gateway_is_not_ready() {
    let mock = Mock::new("a", Face::Generic);
    let gateway = Gateway::launch(Sandbox::new(), &format!("serve --backend {}", mock.url()));
    let drain = Request::post(&format!("/api/backends/{}/drain", mock.address), "");
    assert_eq!(gateway.call_admin(&drain).status, 200);
    for request in [Request::get("/ready"), chat("Hi")] {
        gateway.call(&request).assert_error(503, "no_backend");
    }
}

#[test]
fn added_and_removed_backends_outlast_a_reload_until_the_file_catches_up() {
    let mocks = Mock::fleet(["a", "b"]);
    let pool = "models.public.backends.a = 'smollm2'";
    let (gateway, gate) = (Gateway::over(&mocks[..1], pool), Gate::on(&mocks[..1]));
    let ask = || stream("Hi").with("model", "public");
    let (mut running, call) = (gateway.open(&ask()), gate.next());
    let body = json!({"url": mocks[1].url(), "slots": 3, "models": {"public": MODEL}});
    let added = gateway.call_admin(&put("b", body)).json();
    assert_eq!(json!([added["source"], added["slots"]]), json!(["api", 3]));
    assert_eq!(gateway.call_admin(&Request::new("DELETE", "/api/backends/a")).status, 204);
    assert_eq!(gateway.call(&ask()).served_by(), "b");
    call.ok();
    assert_eq!(running.finish().served_by(), "a");

    gateway.reload(&config_for(&mocks[..1], pool));
    assert_eq!(names(&gateway), json!(["b"]));
    assert_eq!(gateway.admin_json("/api/config")["removed_backends"], json!(["a"]));
    gateway.reload(&config_for(&mocks[1..], ""));
    assert_eq!(gateway.admin_json("/api/backends/b")["source"], "config");
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(names(&gateway), json!(["a", "b"]));
}

#[test]
fn a_bad_backend_is_refused_with_the_cause_and_changes_nothing() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks[..1], "");
    let url = mocks[1].url();
    for (name, body, cause) in [
        ("b", json!([]), "send a JSON object"),
        ("b", json!({}), "url"),
        ("b", json!({"url": url, "slots": 0}), "slots: write a whole number"),
        ("b", json!({"url": url, "slot": 1}), "slot"),
        ("b", json!({"url": url, "api_key": "env:HOME"}), "send the key itself"),
        ("b", json!({"url": url, "tls": {"ca": "/dev/zero"}}), "in the config file"),
        ("b", json!({"url": url, "models": {"none": "x"}}), "no model with a list of backends"),
        ("b", json!({"url": mocks[0].url()}), "the same URL"),
        ("a", json!({"url": url}), "the config file defines"),
        ("b%0A", json!({"url": url}), "printable"),
        ("%ff", json!({"url": url}), "UTF-8"),
    ] {
        let refused = gateway.call_admin(&put(name, body));
        refused.assert_error(400, "invalid_request");
        assert_has(&refused.body, cause);
    }
    for request in
        [Request::new("DELETE", "/api/backends/b"), Request::post("/api/backends/b/drain", "")]
    {
        gateway.call_admin(&request).assert_error(404, "not_found");
    }
    let from_a_page = put("b", json!({"url": url})).header("origin", "https://evil.example");
    gateway.call_admin(&from_a_page).assert_error(403, "forbidden");
    assert_eq!((names(&gateway), mocks[1].seen().len()), (json!(["a"]), 0));
}

#[test]
fn backends_that_come_and_go_leave_no_series_behind_for_ever() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks[..1], "");
    gateway.call(&chat("Hi"));
    gateway.records(1);
    gateway.call_admin(&Request::new("DELETE", "/api/backends/a"));
    for n in 0..300 {
        gateway.call_admin(&put(&n.to_string(), json!({"url": mocks[1].url()})));
        gateway.call_admin(&Request::new("DELETE", &format!("/api/backends/{n}")));
    }
    assert!(!gateway.metrics().contains("backend=\"a\""));
}

fn resolved<'a>(schema: &'a Value, description: &'a Value) -> &'a Value {
    schema["$ref"]
        .as_str()
        .map_or(schema, |reference| description.pointer(&reference[1..]).unwrap())
}

/// One object's schema in place of those that are flattened into it.
fn merged(schema: &Value, description: &Value) -> Value {
    let schema = resolved(schema, description);
    let Some(parts) = schema["allOf"].as_array() else { return schema.clone() };
    let mut whole = json!({"type": "object", "properties": {}});
    for part in parts.iter().map(|part| merged(part, description)) {
        for (key, property) in part["properties"].as_object().into_iter().flatten() {
            whole["properties"][key] = property.clone();
        }
        if part["additionalProperties"].is_object() {
            whole["additionalProperties"] = part["additionalProperties"].clone();
        }
    }
    whole
}

/// Checks types, and that an object has exactly the members that its schema lists.
#[track_caller]
pub fn assert_fits(value: &Value, schema: &Value, description: &Value) {
    let schema = &merged(schema, description);
    if let Some(choices) = schema["oneOf"].as_array() {
        let choice = choices.iter().find(|choice| (choice["type"] == "null") == value.is_null());
        return assert_fits(value, choice.unwrap(), description);
    }
    let kinds = match value {
        Value::Null => vec!["null"],
        Value::Bool(_) => vec!["boolean"],
        Value::Number(number) if number.is_f64() => vec!["number"],
        Value::Number(_) => vec!["number", "integer"],
        Value::String(_) => vec!["string"],
        Value::Array(items) => {
            items.iter().for_each(|item| assert_fits(item, &schema["items"], description));
            vec!["array"]
        }
        Value::Object(members) => {
            if let Some(listed) = schema["properties"].as_object() {
                assert!(listed.keys().all(|key| members.contains_key(key)), "{value}: {schema}");
                for (key, member) in members {
                    let described = listed.get(key).or(schema.get("additionalProperties"));
                    assert_fits(member, described.unwrap_or_else(|| panic!("{key}")), description);
                }
            }
            vec!["object"]
        }
    };
    assert!(
        kinds.iter().any(|kind| schema["type"].to_string().contains(kind)),
        "{value}: {schema}"
    );
    assert!(schema["enum"].as_array().is_none_or(|names| names.contains(value)), "{value}");
}

#[test]
fn every_described_operation_succeeds_as_described_only_with_the_token_and_no_other_method_does() {
    let mocks = [("x", Face::Vllm), ("added", Face::Ollama), ("y", Face::Generic)]
        .map(|(name, face)| Mock::new(name, face));
    let config = "admin.token = 'token'\n\
                  tenants.x = { keys = ['k'], max_concurrency = 4, tokens_per_minute = 9000 }\n";
    let experiment = A_B.replace("'a'", "'x'").replace("'b'", "'y'");
    let config = config_for(&mocks[2..], &format!("{config}{experiment}"));
    let gateway = Setup::new(&mocks[..1], &config).start_without_waiting();
    wait_until("it is ready", || gateway.call(&Request::get("/ready")).status == 200);
    gateway.call(&stream("Hi").key("k").header("x-request-id", "x")).served_by();
    (0..30).for_each(|it| _ = gateway.call(&turn(it).key("k")));
    gateway.records(31);
    let description = gateway.call_admin(&Request::get("/api/openapi.json").key("token")).json();
    let mut operations = 0;
    for (path, methods) in description["paths"].as_object().unwrap() {
        for method in ["get", "put", "post", "patch", "delete"] {
            // They need a tenant that is not the file's; tenants.rs calls them.
            if path.starts_with("/api/tenants/") && method != "get" && methods.get(method).is_some()
            {
                let request = Request::new(&method.to_uppercase(), &path.replace(['{', '}'], ""));
                gateway.call_admin(&request).assert_error(401, "invalid_api_key");
                continue;
            }
            let is_added = ["put", "delete"].contains(&method) && path.contains("backends");
            let name = if is_added { "added" } else { "x" };
            let path = path.replace("{name}", name).replace("{id}", name).replace("{arm}", "new");
            let mut request = Request::new(&method.to_uppercase(), &path);
            if method == "put" {
                request.body = json!({"url": mocks[1].url()}).to_string();
            } else if path.ends_with("/ramp") {
                request.body = json!({"share": 0.5}).to_string();
            }
            let refused = gateway.call_admin(&request);
            refused.assert_error(401, "invalid_api_key");
            assert_fits(
                &refused.json(),
                &json!({"$ref": "#/components/schemas/Error"}),
                &description,
            );
            // It would reset the counts that are checked below; restart.rs calls it.
            if (method, &*path) == ("post", "/api/upgrade") {
                continue;
            }
            let reply = gateway.call_admin(&request.key("token"));
            let Some(operation) = methods.get(method) else {
                reply.assert_error(404, "not_found");
                assert_has(&reply.body, "no such route or method");
                continue;
            };
            let described = &operation["responses"][reply.status.to_string()];
            assert!(reply.status < 300 && described.is_object(), "{method} {path}: {reply:?}");
            if let Some(content) = described["content"].get("application/json") {
                assert_fits(&reply.json(), &content["schema"], &description);
            }
            operations += 1;
        }
    }
    assert_eq!(operations, 28);
    let tenant = gateway.call_admin(&Request::get("/api/tenants/x").key("token")).json();
    assert_eq!(json!([tenant["requests"]["ok"], tenant["max_concurrency"]]), json!([31, 4]));
}
