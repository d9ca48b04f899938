//! Tenants and keys that are made at run time, and the audit log.

use std::fs;
use std::time::UNIX_EPOCH;

use crate::admin::assert_fits;
use crate::support::*;

const CLOSED: &str = "auth = 'keys'\n";

fn put(name: &str, settings: Value) -> Request {
    let mut request = Request::new("PUT", &format!("/api/tenants/{name}"));
    request.body = settings.to_string();
    request
}

fn delete(path: &str) -> Request {
    Request::new("DELETE", &format!("/api/tenants/{path}"))
}

#[track_caller]
fn change(gateway: &Gateway, request: Request) -> Value {
    let reply = gateway.call_admin(&request);
    assert!(reply.status < 300, "{reply:?}");
    serde_json::from_str(&reply.body).unwrap_or_default()
}

/// Its id, and the key.
fn make_key(gateway: &Gateway, tenant: &str, body: Value) -> [String; 2] {
    let made = change(gateway, Request::post(&format!("/api/tenants/{tenant}/keys"), body));
    ["id", "key"].map(|field| made[field].as_str().unwrap().to_owned())
}

fn statuses<const N: usize>(gateway: &Gateway, keys: [&str; N]) -> [u16; N] {
    keys.map(|key| gateway.call(&Request::get("/v1/models").key(key)).status)
}

#[test]
fn a_key_works_at_once_is_stored_as_a_hash_and_stays_revoked() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, CLOSED);
    let description = gateway.admin_json("/api/openapi.json");
    let fits = |value: &Value, name: &str| {
        assert_fits(value, &json!({"$ref": format!("#/components/schemas/{name}")}), &description);
    };
    let budget = json!({"tokens": 900, "cost": null, "period": "day"});
    let tenant = change(&gateway, put("t", json!({"max_concurrency": 3, "budget": budget})));
    fits(&tenant, "Tenant");
    assert_eq!(json!([tenant["source"], tenant["max_concurrency"]]), json!(["api", 3]));
    fits(&change(&gateway, Request::post("/api/tenants/t/keys", "")), "MadeKey");
    let [kept_id, kept] = make_key(&gateway, "t", json!({"name": "ci"}));
    let [id, revoked] = make_key(&gateway, "t", json!({"expires_at": "2999-01-01T00:00:00Z"}));
    gateway.call(&chat("Hi").key(&kept)).served_by();
    assert_eq!(gateway.column("key", 1), json!([kept_id]));
    assert_eq!(statuses(&gateway, [&revoked]), [200]);
    change(&gateway, delete(&format!("t/keys/{id}")));
    assert_has(&gateway.call(&chat("Hi").key(&revoked)).body, "has been revoked");

    let gateway = gateway.killed().serve(&mocks, CLOSED);
    assert_eq!(statuses(&gateway, [&kept, &revoked, "other"]), [200, 401, 401]);
    gateway.reload(&config_for(&mocks, "auth = 'none'"));
    // An open API takes an SDK's dummy key, but no key of the gateway's own that it does not know.
    let mistyped = &kept[..kept.len() - 1];
    assert_eq!(statuses(&gateway, [&kept, &revoked, "other", mistyped]), [200, 401, 200, 401]);

    let first = gateway.admin_json("/api/tenants/t/keys?limit=2");
    fits(&first, "Keys");
    let rest = gateway
        .admin_json(&format!("/api/tenants/t/keys?after={}", first["next"].as_str().unwrap()));
    let keys: Vec<_> =
        [&first, &rest].iter().flat_map(|it| it["keys"].as_array().unwrap()).collect();
    let key = |id: &str| keys.iter().find(|key| key["id"] == id).unwrap();
    assert_eq!((keys.len(), &rest["next"]), (3, &Value::Null));
    assert_eq!(json!([key(&kept_id)["name"], key(&id)["state"]]), json!(["ci", "revoked"]));
    assert!(key(&kept_id)["last_used_at"].as_u64() >= key(&kept_id)["created_at"].as_u64());
    assert_eq!(gateway.admin_json("/api/tenants/t")["keys"], 2);
    for name in gateway.sandbox.list("tailwise-data") {
        let bytes = fs::read(gateway.sandbox.path(&format!("tailwise-data/{name}")));
        assert!(
            !String::from_utf8_lossy(&bytes.unwrap_or_default()).contains(&kept[3..]),
            "{name}"
        );
    }
    assert!(!gateway.process.output().contains(&kept[3..]));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_makes_no_key_but_revokes_one_and_saves_that_later() {
    use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, CLOSED);
    change(&gateway, put("t", json!({})));
    let [[_, kept], [early_id, early], [id, leaked]] =
        [(); 3].map(|()| make_key(&gateway, "t", json!({})));
    change(&gateway, delete(&format!("t/keys/{early_id}")));
    let pid = gateway.upgrade();
    assert_eq!(statuses(&gateway, [&kept, &early, &leaked]), [200, 401, 200]);

    let room = getrlimit(Resource::Fsize);
    prlimit(Some(pid), Resource::Fsize, Rlimit { current: Some(0), ..room }).unwrap();
    for (request, result) in [
        (Request::post("/api/tenants/t/keys", ""), "nothing was changed"),
        (delete(&format!("t/keys/{id}")), "it is in force, but not saved"),
    ] {
        let reply = gateway.call_admin(&request);
        reply.assert_error(503, "overloaded");
        assert_has(&reply.body, result);
    }
    assert_eq!(statuses(&gateway, [&kept, &leaked]), [200, 401]);

    prlimit(Some(pid), Resource::Fsize, room).unwrap();
    let neighbour = gateway.neighbour(&mocks, CLOSED);
    wait_until("it is saved", || statuses(&neighbour, [&kept, &leaked]) == [200, 401]);
    assert_eq!(neighbour.admin_json("/api/tenants/t")["keys"], 1);
}

#[test]
fn a_key_ends_when_it_expires_or_its_tenant_is_removed_even_if_the_name_returns() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, CLOSED);
    change(&gateway, put("t", json!({})));
    let [_, old] = make_key(&gateway, "t", json!({}));
    change(&gateway, put("t", json!({"weight": 2})));
    assert_eq!(statuses(&gateway, [&old]), [200]);
    change(&gateway, delete("t"));
    gateway.call(&chat("Hi")).assert_error(401, "invalid_api_key");
    gateway.call_admin(&delete("t")).assert_error(404, "not_found");
    change(&gateway, put("t", json!({})));
    let [_, new] = make_key(&gateway, "t", json!({}));
    let mut brief = Value::Null;
    wait_until("a key is made before its expiry", || {
        let body = json!({"expires_at": UNIX_EPOCH.elapsed().unwrap().as_secs() + 2});
        brief =
            gateway.call_admin(&Request::post("/api/tenants/t/keys", body)).json()["key"].take();
        brief.is_string()
    });

    // The file has neither tenants nor `auth`, and the API stays closed.
    let gateway = gateway.killed().serve(&mocks, "");
    assert_eq!(statuses(&gateway, [&old, &new, "other"]), [401, 200, 401]);
    let request = Request::get("/v1/models").key(brief.as_str().unwrap());
    wait_until("it expires", || gateway.call(&request).body.contains("has expired"));
}

#[test]
fn the_files_tenants_stay_the_files_and_bad_settings_name_their_fault() {
    let (mocks, config) = (Mock::fleet(["a"]), "tenants.file.keys = ['k']\n");
    let gateway = Gateway::over(&mocks, config);
    change(&gateway, put("made", json!({})));
    let key = |body: Value| Request::post("/api/tenants/made/keys", body);
    for (request, fault) in [
        (put("file", json!({})), "the config file defines"),
        (delete("file"), "the config file defines"),
        (Request::post("/api/tenants/file/keys", ""), "the config file defines"),
        (put("t", json!([])), "send a JSON object"),
        (put("%20t", json!({})), "printable characters"),
        (put("t", json!({"keys": ["k"]})), "keys: leave it out"),
        (put("t", json!({"weight": -1})), "weight: write a number"),
        (put("t", json!({"tokens_per_month": 5})), "is its budget"),
        (put("t", json!({"budget": {"period": "day"}})), "budget: add tokens, cost or both"),
        (put("t", json!({"budget": {"tokens": 5, "period": "year"}})), "budget.period: use"),
        (put("t", json!({"budget": {"cost": 5, "period": "day"}})), "no model has a price"),
        (key(json!({"expires_at": 5})), "has passed"),
        (key(json!({"expires_at": 4_000_000_000_000_u64})), "write seconds since 1970"),
        (key(json!({"name": "a\nb"})), "printable characters"),
        (key(json!({"expires": 5})), "unknown field"),
    ] {
        let reply = gateway.call_admin(&request);
        reply.assert_error(400, "invalid_request");
        assert_has(&reply.body, fault);
    }
    gateway.call_admin(&Request::post("/api/tenants/t/keys", "")).assert_error(404, "not_found");

    let clashing = config_for(&mocks, &format!("{config}tenants.made.keys = ['m']"));
    gateway.sandbox.write("tailwise.toml", &clashing);
    let fault = "was made through the admin API";
    assert_has(&gateway.call_admin(&Request::post("/api/reload", "")).body, fault);
    assert_eq!(statuses(&gateway, ["k", "m"]), [200, 401]);
    assert_has(&gateway.sandbox.run("check --offline --config tailwise.toml", 1), fault);
    let serve = "serve --config tailwise.toml --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0";
    assert_has(&gateway.killed().run(serve, 1), fault);
}

#[test]
fn the_commands_serve_a_script_and_the_first_tenant_locks_nobody_out() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    assert_eq!(statuses(&gateway, ["tw-handed-out-early"]), [200]);
    let script = format!(
        "at='--url http://{}'
         tailwise tenant set 'a/b c' '{{}}' $at > tenant.json
         tailwise key create 'a/b c' --name ci --expires-in 90d $at > key
         tailwise key list 'a/b c' $at > keys.json
         tailwise tenant list $at > tenants.json",
        gateway.admin
    );
    let mut script = gateway.sandbox.shell(&script);
    assert_eq!(script.exit_code(), Some(0), "{}", script.output());
    assert_has(&script.output(), "requests without a key are still served");
    let read = |name| fs::read_to_string(gateway.sandbox.path(name)).unwrap();
    let [tenant, keys, tenants] = ["tenant.json", "keys.json", "tenants.json"]
        .map(|name| read(name).parse::<Value>().unwrap());
    assert_eq!(
        json!([tenant["name"], tenants[0]["keys"], keys[0]["name"]]),
        json!(["a/b c", 1, "ci"])
    );
    gateway.call(&chat("Hi").key(read("key").trim_end())).served_by();
    gateway.call(&chat("Hi")).served_by();
    assert_eq!(gateway.column("tenant", 2), json!(["a/b c", null]));
    // From the first tenant on, a change needs the token.
    gateway.call_admin(&put("u", json!({})).key("wrong")).assert_error(401, "invalid_api_key");
}

#[test]
fn every_change_is_in_the_audit_log_and_no_secret_is() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks[..1], CLOSED);
    change(&gateway, put("t", json!({"weight": 2})).header("x-request-id", "first"));
    let [id, key] = make_key(&gateway, "t", json!({}));
    gateway.call_admin(&delete(&format!("t/keys/{key}"))).assert_error(404, "not_found");
    let mut backend = Request::new("PUT", "/api/backends/b");
    backend.body = json!({"url": mocks[1].url(), "api_key": "sk-secret"}).to_string();
    change(&gateway, backend);
    change(&gateway, Request::post("/api/backends/b/drain", ""));
    gateway.process.signal(rustix::process::Signal::HUP);
    wait_until("it reloads", || gateway.admin_json("/api/audit")["entries"][0]["by"] == "SIGHUP");

    let gateway = gateway.killed().serve(&mocks[..1], CLOSED);
    let text = gateway.sandbox.run(&format!("admin audit --url http://{}", gateway.admin), 0);
    assert!(!text.contains(&key[3..]) && !text.contains("sk-secret"), "{text}");
    let entries: Vec<Value> = serde_json::from_str(&text).unwrap();
    let actions: Vec<_> = entries.iter().map(|entry| entry["action"].as_str().unwrap()).collect();
    let (drain, add) = ("POST /api/backends/b/drain", "PUT /api/backends/b");
    assert_eq!(actions, ["reload", drain, add, "POST /api/tenants/t/keys", "PUT /api/tenants/t"]);
    assert_eq!(entries[3]["detail"]["id"], id);
    let first = json!(["by", "status", "request_id", "detail"].map(|field| &entries[4][field]));
    assert_eq!(first, json!(["127.0.0.1", 200, "first", {"weight": 2}]));
    assert_eq!(gateway.admin_json("/api/audit?limit=2&before=4")["next"], 2);

    let log = rusqlite::Connection::open(gateway.sandbox.path("tailwise-data/audit.db")).unwrap();
    log.execute("UPDATE changes SET seq = 100003 WHERE seq = 5", []).unwrap();
    change(&gateway, delete("t"));
    assert_eq!(gateway.admin_json("/api/audit")["entries"].as_array().unwrap().len(), 2);
}

#[test]
fn a_record_names_its_key_and_its_end_user() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "tenants.t.keys = ['old', 'k']");
    let claude = json!({"device_id": "d1", "session_id": "s"}).to_string();
    let long = |end: &str| chat("Hi").with("user", "é".repeat(5000) + end);
    let requests = [
        chat("Hi").with("user", "ann").header("x-openwebui-user-id", "other"),
        response("Hi").with("safety_identifier", "bo\nb"),
        message("Hi").with("metadata", json!({"user_id": "cy"})),
        message("Hi").with("metadata", json!({"user_id": claude})),
        message("Hi").with("metadata", json!({"user_id": "user_d2_account__session_s"})),
        chat("Hi")
            .with("user", json!({"id": 1}))
            .header("x-openwebui-user-email", "di@example.com"),
        chat("Hi").with("user", " "),
        long("1"),
        long("2"),
    ];
    requests.into_iter().for_each(|request| _ = gateway.call(&request.key("k")));
    assert_eq!(gateway.column("key", 9), json!(["t:2"; 9].to_vec()));
    let users = gateway.column("user", 9);
    let (named, long) = users.as_array().unwrap().split_at(7);
    assert_eq!(json!(named), json!(["ann", "bo b", "cy", "d1", "d2", "di@example.com", null]));
    assert!(long[0] != long[1] && long[0].as_str().unwrap().len() <= 128, "{long:?}");
}

#[test]
fn keys_outlast_the_deletion_of_their_file_and_reach_a_gateway_on_the_same_folder() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, CLOSED);
    change(&gateway, put("t", json!({})));
    let [id, first] = make_key(&gateway, "t", json!({}));
    fs::remove_file(gateway.sandbox.path("tailwise-data/tenants.db")).unwrap();
    let [_, second] = make_key(&gateway, "t", json!({}));
    let neighbour = gateway.neighbour(&mocks, CLOSED);
    assert_eq!(statuses(&neighbour, [&first, &second]), [200, 200]);
    change(&gateway, delete(&format!("t/keys/{id}")));
    change(&gateway, put("u", json!({})));
    let [_, third] = make_key(&gateway, "u", json!({}));
    wait_until("it hears", || statuses(&neighbour, [&first, &third]) == [401, 200]);
}
