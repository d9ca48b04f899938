use std::os::unix::fs::symlink;

use rustix::process::Signal;

use crate::support::*;

const CAP_OF_ONE: &str = "tenants.t = { keys = ['k'], max_concurrency = 1, max_queue = 0 }\n";

fn status(gateway: &Gateway, key: &str) -> u16 {
    gateway.call(&Request::get("/v1/models").key(key)).status
}

#[test]
fn streams_slots_and_caps_carry_over_a_good_and_a_broken_reload() {
    let mocks = Mock::fleet(["a"]);
    let config = format!("{CAP_OF_ONE}backends.a.slots = 1\n");
    let (gateway, gate) = (Gateway::over(&mocks, &config), Gate::on(&mocks));
    let (mut running, mut call) = (gateway.open(&stream("Hi").key("k")), gate.next());
    call.begin(&token("one"));
    running.read_until("one");

    let renamed = config_for(&mocks, &config).replace("backends.a.", "backends.renamed.");
    gateway.sandbox.write("tailwise.toml", &(renamed + "tenants.u.keys = ['u']"));
    gateway.process.signal(Signal::HUP);
    gateway.process.wait_for("config reloaded");
    gateway.sandbox.write("tailwise.toml", "backends.a.ulr = 1");
    gateway.process.signal(Signal::HUP);
    assert_has(
        &gateway.process.wait_for("cannot reload"),
        "line 1: backends.a.ulr: unknown key; write url",
    );
    assert_has(gateway.admin_json("/api/config")["error"].as_str().unwrap(), "write url");
    assert_eq!(gateway.metric("config_valid"), 0.0);

    gateway.call(&chat("Hi").key("k")).assert_error(429, "concurrency_limit_exceeded");
    let mut queued = gateway.open(&chat("Hi").key("u"));
    gateway.wait_for_metric("queued_requests", 1);
    call.finish();
    gate.next().ok();
    assert_eq!([running.finish().served_by(), queued.finish().served_by()], ["a", "renamed"]);
    gateway.reload(&config_for(&mocks, &config));
    assert_eq!(gateway.metric("config_valid"), 1.0);
    assert_eq!(gateway.metric("tenant_requests_total tenant=t"), 2.0);
}

#[test]
fn every_backend_can_be_replaced_without_one_failed_request() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks[..1], "backends.a.slots = 1"), Gate::on(&mocks));
    let (mut running, call) = (gateway.open(&stream("Hi")), gate.next());
    let mut queued = gateway.open(&chat("Hi"));
    gateway.wait_for_metric("queued_requests", 1);
    gateway.reload(&config_for(&mocks[1..], ""));
    gate.next().ok();
    assert_eq!(queued.finish().served_by(), "b");
    assert_eq!(gateway.admin_json("/api/backends")["backends"][0]["state"], "leaving");

    // It returns with its slot still taken.
    gateway.reload(&config_for(&mocks[..1], "backends.a.slots = 1"));
    let mut queued = gateway.open(&chat("Hi"));
    gateway.wait_for_metric("queued_requests", 1);
    call.ok();
    gate.next().ok();
    assert_eq!([running.finish().served_by(), queued.finish().served_by()], ["a", "a"]);
    let probes = mocks[1].seen().len();
    let later = mocks[0].seen().len() + 3;
    wait_until("the other has been probed", || mocks[0].seen().len() >= later);
    assert_eq!(mocks[1].seen().len(), probes);
}

#[test]
fn a_backend_that_was_down_when_it_left_takes_the_queue_when_it_is_put_back() {
    let mocks = [Mock::closed("a", Face::Generic), Mock::new("b", Face::Generic)];
    let gateway = Setup::new(&mocks[..1], "").start_without_waiting();
    let gate = Gate::on(&mocks[1..]);
    gateway.reload(&config_for(&mocks[1..], "backends.b.slots = 1"));
    mocks[0].open();
    let (_running, _call) = (gateway.open(&chat("Hi")), gate.next());
    let mut queued = gateway.open(&chat("Hi"));
    gateway.wait_for_metric("queued_requests", 1);
    gateway.reload(&config_for(&mocks[..1], ""));
    assert_eq!(queued.finish().served_by(), "a");
}

#[test]
fn a_changed_file_a_changed_secret_and_a_swapped_link_are_noticed() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    let version = |folder: &str, tenant: &str| {
        let tenant = format!("tenants.t.keys = ['{tenant}']");
        sandbox.write(&format!("{folder}/tailwise.toml"), &config_for(&mocks, &tenant));
    };
    version("..v1", "first");
    version("..v2", "other");
    symlink("..v1", sandbox.path("..data")).unwrap();
    symlink("..data/tailwise.toml", sandbox.path("tailwise.toml")).unwrap();
    let gateway = Gateway::launch(sandbox, "serve --config tailwise.toml");
    let sandbox = &gateway.sandbox;
    let takes_only = |key: &str, old: &str| {
        wait_until(&format!("{key} works"), || status(&gateway, key) == 200);
        assert_eq!(status(&gateway, old), 401);
    };

    symlink("..v2", sandbox.path("..next")).unwrap();
    std::fs::rename(sandbox.path("..next"), sandbox.path("..data")).unwrap();
    takes_only("other", "first");
    sandbox.write("tailwise.toml", &config_for(&mocks, "tenants.t.keys = ['file:key']"));
    gateway.process.wait_for("cannot reload");
    for (key, old) in [("third", "other"), ("forth", "third")] {
        sandbox.write("key", key);
        takes_only(key, old);
    }
}

#[test]
fn a_reload_that_cannot_be_applied_is_refused_whole() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, CAP_OF_ONE);
    for (config, cause) in [
        (
            "tenants.t.keys = ['new']\ndata_dir = 'elsewhere'",
            "data_dir changes only with a restart",
        ),
        ("tenants.t.keys = ['new']\nmodels.m.tokenizer = 'tailwise.toml'", "tailwise.toml"),
    ] {
        gateway.sandbox.write("tailwise.toml", &config_for(&mocks, config));
        let refused = gateway.call_admin(&Request::post("/api/reload", ""));
        refused.assert_error(400, "invalid_request");
        assert_has(&refused.body, cause);
        assert_eq!([status(&gateway, "k"), status(&gateway, "new")], [200, 401]);
    }
    gateway.reload(&config_for(&mocks, "tenants.t.keys = []"));
    assert_eq!(status(&gateway, "k"), 401);
    gateway.reload(&config_for(&mocks, "auth = 'none'"));
    assert_eq!(status(&gateway, ""), 200);
}

#[test]
fn models_targets_limits_and_backend_keys_all_change_and_flags_still_win() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Setup { flags: "--slo tpot=7ms", ..Setup::new(&mocks, "") }.start();
    gateway.call(&chat("Hi")).served_by();
    gateway.reload(&config_for(
        &mocks,
        "models.public = { backends.a = 'smollm2', slo = { ttft = '9s', tpot = '1s' }, policy = 'prefix' }\n\
         limits.max_body = 200\nbackends.a.api_key = 'secret'\nadmin.token = 'token'",
    ));
    gateway.call(&chat("Hi")).assert_error(404, "model_not_found");
    gateway.call(&chat(&words(0, 99))).assert_error(413, "request_too_large");
    gateway.call(&chat("Hi").with("model", "public").header("x-request-id", "r")).served_by();
    assert_eq!(mocks[0].posts()[1].head.header("authorization"), Some("Bearer secret"));
    let record = gateway.records(4).pop().unwrap();
    assert_eq!(json!([record["slo_ttft_us"], record["slo_tpot_us"]]), json!([9_000_000, 7000]));
    let explain = Request::get("/api/requests/r");
    gateway.call_admin(&explain).assert_error(401, "invalid_api_key");
    assert_eq!(gateway.call_admin(&explain.key("token")).json()["reason"], "policy");
}

#[test]
fn the_journals_retention_changes() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    gateway.call(&chat("Hi"));
    gateway.records(1);
    gateway.reload(&config_for(&mocks, "journal.max_age = '1ms'"));
    wait_until("the record is deleted", || gateway.journal().is_empty());
}

#[test]
fn learnt_speeds_carry_over() {
    let fleet = Emulated::start(&[("vllm-4090", 50.0)]);
    let gateway = fleet.gateway("");
    (0..5).for_each(|n| drop(gateway.call(&stream(&words(n, 300)).with("max_tokens", 9))));
    gateway.records(5);
    let speed = || gateway.admin_json("/api/backends")["backends"][0]["models"][0]["speed"].clone();
    let before = speed();
    gateway.reload(&format!("backends.renamed.url = 'http://{}'", fleet.engines[0].address()));
    assert!(before["samples"].as_u64() >= Some(5), "{before}");
    assert_eq!(speed(), before);
}

#[test]
fn without_a_file_sighup_says_so_and_changes_nothing() {
    let mock = Mock::new("a", Face::Generic);
    let gateway = Gateway::launch(Sandbox::new(), &format!("serve --backend {}", mock.url()));
    gateway.process.signal(Signal::HUP);
    assert_has(&gateway.process.wait_for("cannot reload"), "without --config");
    gateway.call(&chat("Hi")).served_by();
}
