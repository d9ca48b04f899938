//! Who may change the fleet, and the command that makes it easy for those who may.

use crate::support::*;

const TENANT: &str = "tenants.t.keys = ['k']\n";

fn bare(gateway: &Gateway, request: &Request) -> Reply {
    Client::connect(gateway.admin).send(request).finish()
}

fn drain() -> Request {
    Request::post("/api/backends/a/drain", "")
}

#[test]
fn with_tenants_every_change_needs_the_generated_token_and_reading_does_not() {
    let mocks = Mock::fleet(["a", "b", "mine"]);
    let gateway = Gateway::over(&mocks[..2], &format!("{TENANT}{A_B}"));
    let (description, mut changes) = (gateway.admin_json("/api/openapi.json"), 0);
    for (path, methods) in description["paths"].as_object().unwrap() {
        for method in ["put", "post", "delete"].iter().filter(|it| methods.get(it).is_some()) {
            let name = if path.contains("experiments") { "x" } else { "a" };
            let path = path.replace("{name}", name).replace("{arm}", "new");
            let mut request = Request::new(&method.to_uppercase(), &path);
            request.body = json!({"url": mocks[2].url()}).to_string();
            bare(&gateway, &request).assert_error(401, "invalid_api_key");
            changes += 1;
        }
    }
    assert!(changes >= 7 && mocks[2].seen().is_empty());
    bare(&gateway, &drain().key("k")).assert_error(401, "invalid_api_key");
    assert_eq!(bare(&gateway, &Request::get("/api/backends/a")).json()["state"], "up");

    let token = gateway.generated_token().unwrap();
    assert!(token.len() > 40 && !gateway.process.output().contains(&token));
    let gateway = gateway.restarted();
    assert_eq!(bare(&gateway, &drain().key(&token)).status, 200);
    std::fs::remove_file(gateway.sandbox.path("tailwise-data/admin.token")).unwrap();
    bare(&gateway, &drain().key(&token)).assert_error(401, "invalid_api_key");
    assert_eq!(bare(&gateway, &drain().key(&gateway.generated_token().unwrap())).status, 200);
}

#[test]
fn the_token_comes_with_the_first_tenant_and_gives_way_to_the_configs() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    assert_eq!((bare(&gateway, &drain()).status, gateway.generated_token()), (200, None));
    gateway.reload(&config_for(&mocks, &format!("auth = 'none'\n{TENANT}")));
    let generated = gateway.generated_token().unwrap();
    assert_eq!(bare(&gateway, &drain()).status, 401);
    gateway.reload(&config_for(&mocks, &format!("admin.token = 'own'\n{TENANT}")));
    let status = |token| bare(&gateway, &drain().key(token)).status;
    assert_eq!([status(&generated), status("own")], [401, 200]);
}

#[test]
fn what_the_api_allows_does_not_open_the_admin_port() {
    let mocks = Mock::fleet(["a"]);
    for origins in ["'https://app.test'", "'*'"] {
        let config = format!("allowed_hosts = ['*']\nallowed_origins = [{origins}]");
        let gateway = Gateway::over(&mocks, &config);
        for (name, value) in [("origin", "https://app.test"), ("host", "app.test")] {
            for request in [drain(), Request::get("/api/backends")] {
                let refused = bare(&gateway, &request.header(name, value));
                refused.assert_error(403, "forbidden");
                assert_has(&refused.body, "set admin.token");
            }
            gateway.call(&chat("Hi").header(name, value)).served_by();
        }
    }
}

#[test]
fn the_admin_command_finds_the_token_and_makes_each_change() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let gateway = Gateway::over(&mocks[..2], &format!("{TENANT}{A_B}"));
    let url = format!("--url http://{}", gateway.admin);
    let admin = |words: &str, code| gateway.sandbox.run(&format!("admin {words} {url}"), code);
    assert_has(&admin("drain a", 0), "\"state\": \"drained\"");
    assert_has(&admin("resume a", 0), "\"state\": \"warming_up\"");
    admin(&format!("add gpu/3 {}", json!({"url": mocks[2].url()})), 0);
    assert_eq!(gateway.admin_json("/api/backends/gpu%2F3")["source"], "api");
    admin("remove gpu/3", 0);
    assert_has(&admin("remove gpu/3", 1), "no backend has this name");
    for (verb, stopped) in [("stop-arm", 1.0), ("resume-arm", 0.0)] {
        admin(&format!("{verb} x new"), 0);
        assert_eq!(gateway.metric("experiment_arm_stopped"), stopped);
    }
    assert_has(&admin("reload", 0), "generation");
    let token = gateway.generated_token().unwrap();
    assert_eq!(admin("token", 0).trim(), token);
    assert_has(&admin("dashboard", 0), &format!("/#token={}", token.replace('-', "%2D")));
    assert_has(&admin("drain a --data-dir elsewhere", 1), "needs its admin token");

    let config = config_for(&mocks, "auth = 'none'\nadmin.token = 'own'\n");
    gateway.reload(&config);
    gateway.sandbox.write("other.toml", &format!("{config}admin.listen = '{}'", gateway.admin));
    assert_has(&gateway.sandbox.run("admin drain a --config other.toml", 0), "drained");
    Sandbox::new().env("TOKEN", "own").run(&format!("admin resume a {url} --token-env TOKEN"), 0);
}

#[test]
fn the_read_only_token_reads_everything_but_secrets_and_changes_nothing() {
    let mocks = Mock::fleet(["a", "b"]);
    let config = format!(
        "admin = {{ token = 'quokka-own', read_token = 'look' }}\n\
         backends.a.api_key = 'quokka-a'\ntenants.t.keys = ['quokka-t']\n{A_B}"
    );
    let gateway = Setup::new(&mocks, &config).start_without_waiting();
    let change = |method, path| {
        let mut request = Request::new(method, path).key("quokka-own");
        request.body = "{}".into();
        bare(&gateway, &request).json()
    };
    change("PUT", "/api/tenants/made");
    let key = change("POST", "/api/tenants/made/keys")["key"].as_str().unwrap().to_owned();
    let request = chat("quokka").key(&key).header("x-session-id", "quokka");
    wait_until("it serves", || {
        gateway.call(&request.clone().header("x-request-id", "r")).status == 200
    });

    let read = |path: &str, token| bare(&gateway, &Request::get(path).key(token));
    let (description, mut changes) = (read("/api/openapi.json", "look").json(), 0);
    let audit_log = read("/api/audit", "look").body;
    for (route, methods) in description["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let replies = ["a", "t", "made", "x"].map(|name| {
                let path =
                    route.replace("{name}", name).replace("{id}", "r").replace("{arm}", "new");
                bare(&gateway, &Request::new(&method.to_uppercase(), &path).key("look"))
            });
            if method == "get" {
                assert!(replies.iter().any(|reply| reply.status == 200), "{route}: {replies:?}");
                for Reply { body, .. } in replies {
                    assert!(!body.contains("quokka") && !body.contains(&key), "{route}: {body}");
                }
            } else {
                replies.iter().for_each(|reply| reply.assert_error(403, "forbidden"));
                changes += 1;
            }
        }
    }
    assert_eq!(read("/api/audit", "look").body, audit_log);
    assert!(changes >= 8);
    assert_eq!(
        ["look", "quokka-own"].map(|it| read("/api/status", it).json()["read_only"].clone()),
        [true, false]
    );

    for tokens in ["read_token = 'look'", "token = 'look', read_token = 'look'"] {
        gateway.sandbox.write("bad.toml", &config_for(&mocks, &format!("admin = {{ {tokens} }}")));
        assert_has(
            &gateway.sandbox.run("check --offline --config bad.toml", 1),
            "admin.read_token",
        );
    }
}
