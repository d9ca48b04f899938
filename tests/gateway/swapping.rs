//! Servers that load models on demand: llama-swap, llama.cpp's router, and a vLLM that sleeps.

use serde_json::{Value, json};

use crate::support::*;

const WAKE: &str = "/wake_up";
const SLEEP: &str = "/sleep?level=1&mode=wait";
const SECRET: &str = "sk-in-a-command-line";

fn ask(model: &str) -> Request {
    stream("Hi").with("model", model)
}

fn listing(owner: &str, models: &[&str]) -> Value {
    json!({"data": models.iter().map(|id| json!({"id": id, "owned_by": owner})).collect::<Value>()})
}

fn status(gateway: &Gateway) -> Value {
    gateway.admin_json("/api/backends/a")
}

fn loaded(gateway: &Gateway) -> Vec<String> {
    let models = status(gateway)["models"].as_array().unwrap().clone();
    let loaded = models.iter().filter(|model| model["loaded"] == true);
    loaded.map(|model| model["name"].as_str().unwrap().to_owned()).collect()
}

/// A llama-swap with room for one model.
struct Swapper {
    mocks: [Mock; 1],
    gate: Gate,
}

impl Swapper {
    fn new() -> Self {
        let mocks = Mock::fleet(["a"]);
        let mut models = listing("llama-swap", &["x", "y", "far"]);
        models["data"][2]["meta"] = json!({"llamaswap": {"peerID": "other"}});
        mocks[0].page("/v1/models", 200, models);
        mocks[0].page("/running", 200, json!({"running": []}));
        Self { gate: Gate::on(&mocks), mocks }
    }

    #[track_caller]
    fn next(&self, model: &str) -> Call {
        let call = self.gate.next();
        assert_eq!(call.seen.json()["model"], model);
        if model != "far" {
            let entry =
                json!({"model": model, "state": "ready", "cmd": format!("--api-key {SECRET}")});
            self.mocks[0].page("/running", 200, json!({"running": [entry]}));
        }
        call
    }
}

#[test]
fn llama_swaps_limit_is_learnt_and_its_requests_are_then_grouped() {
    let server = Swapper::new();
    // A turn lasts for at least the TTFT target, so none ends during the test.
    let config = "slo.ttft = '100s'\nlimits.queue_timeout = '400s'";
    let gateway = Gateway::over(&server.mocks, config);
    assert_eq!(loaded(&gateway), ["far"]);
    for (model, limit) in [("y", Value::Null), ("x", json!(1))] {
        let mut client = gateway.open(&ask(model));
        server.next(model).ok();
        client.finish().served_by();
        wait_until("it is seen loaded", || loaded(&gateway) == [model, "far"]);
        wait_until("the limit is as seen", || status(&gateway)["max_models"] == limit);
    }

    let mut clients = vec![gateway.open(&ask("x"))];
    let mut running = server.next("x");
    running.begin(&token("Hi"));
    for waiting in 1..=2 {
        clients.push(gateway.open(&ask("y")));
        gateway.wait_for_metric("queued_requests model=y", waiting);
        for model in ["x", "far"] {
            clients.push(gateway.open(&ask(model)));
            server.next(model).ok();
        }
    }
    running.finish();
    [server.next("y"), server.next("y")].into_iter().for_each(Call::ok);
    for client in &mut clients {
        client.finish().served_by();
    }
    assert_eq!(gateway.metric("model_loads_total backend=a"), 3.0);
    assert_eq!(gateway.metric("backend_max_models backend=a"), 1.0);
    let shown = [gateway.process.output(), status(&gateway).to_string()];
    assert!(!shown.concat().contains(SECRET));
}

#[test]
fn a_load_that_fails_leaves_the_router_knowing_what_is_loaded() {
    let server = Swapper::new();
    let gateway = Gateway::over(&server.mocks, "");
    for model in ["y", "x"] {
        let mut client = gateway.open(&ask(model));
        server.next(model).ok();
        client.finish().served_by();
        wait_until("it is seen loaded", || loaded(&gateway) == [model, "far"]);
    }
    wait_until("the limit is learnt", || status(&gateway)["max_models"] == 1);
    let mut client = gateway.open(&ask("y"));
    server.gate.next().reply(400, r#"{"error":{"message":"no such file"}}"#);
    assert_eq!(client.finish().status, 400);

    // Only a model that is believed to be loaded is asked to count.
    server.mocks[0].page("/v1/messages/count_tokens", 200, json!({"input_tokens": 777}));
    let count = json!({"model": "x", "messages": [{"role": "user", "content": "Hi"}]});
    let count = Request::post("/v1/messages/count_tokens", count);
    wait_until("x counts again", || gateway.call(&count).json()["input_tokens"] == 777);
    assert_eq!(gateway.metric("model_loads_total"), 2.0);
}

#[test]
fn a_llamacpp_routers_limit_is_the_one_that_it_states_or_else_the_safest() {
    let mocks = ["two", "unlimited", "silent", "manual"].map(|name| Mock::new(name, Face::Generic));
    let props = [
        json!({"role": "router", "max_instances": 2}),
        json!({"role": "router", "max_instances": 0}),
        json!({"role": "router"}),
        json!({"role": "router", "max_instances": 2, "models_autoload": false}),
    ];
    for (mock, props) in mocks.iter().zip(props) {
        let entry = json!({"id": MODEL, "owned_by": "llamacpp", "status": {"value": "unloaded"}});
        mock.page("/v1/models", 200, json!({"data": [entry]}));
        mock.page("/props", 200, props);
    }
    let gateway = Gateway::over(&mocks, "");
    let limit = |mock: &Mock| {
        gateway.admin_json(&format!("/api/backends/{}", mock.name))["max_models"].as_u64()
    };
    assert_eq!(mocks.each_ref().map(limit), [Some(2), None, Some(1), None]);
}

/// A vLLM in its development mode. Its POSTs wait until the test takes them, so a request to a
/// sleeper hangs.
struct Vllm {
    mocks: [Mock; 1],
    gate: Gate,
}

impl Vllm {
    /// `level` is `None` while it is awake.
    fn new(level: Option<u8>) -> Self {
        let mocks = [Mock::new("a", Face::Vllm)];
        let vllm = Self { gate: Gate::on(&mocks), mocks };
        vllm.report(level, 0);
        vllm
    }

    fn report(&self, level: Option<u8>, running: u32) {
        let states = [("awake", None), ("weights_offloaded", Some(1)), ("discard_all", Some(2))];
        let states = states.map(|(state, of)| {
            let value = u8::from(level == of);
            format!("vllm:engine_sleep_state{{engine=\"0\",sleep_state=\"{state}\"}} {value}.0\n")
        });
        let counts = format!("vllm:num_requests_running {running}\nvllm:num_requests_waiting 0\n");
        self.mocks[0].page("/metrics", 200, states.concat() + &counts);
        self.mocks[0].page("/is_sleeping", 200, json!({"is_sleeping": level.is_some()}));
    }

    #[track_caller]
    fn next(&self, path: &str) -> Call {
        let call = self.gate.next();
        assert_eq!(call.seen.path(), path);
        call
    }

    fn settle(&self, call: Call, level: Option<u8>) {
        self.report(level, 0);
        call.reply(200, "{}");
    }

    fn await_checks(&self, path: &str, more: usize) {
        let hits = self.mocks[0].hits(path);
        wait_until("it is asked again", || self.mocks[0].hits(path) >= hits + more);
    }
}

#[test]
fn a_sleeping_vllm_is_up_and_is_woken_once_for_many_requests() {
    for level in [0, 1] {
        let vllm = Vllm::new(Some(level));
        let gateway = Gateway::over(&vllm.mocks, "");
        assert!(loaded(&gateway).is_empty());
        gateway.sandbox.run("check --config tailwise.toml", 0);
        assert!(vllm.mocks[0].posts().is_empty());

        // The client that sets the wake-up off does not stay for it.
        let (first, waking) = (gateway.open(&stream("Hi")), vllm.next(WAKE));
        let mut clients = [(); 3].map(|()| gateway.open(&stream("Hi")));
        drop(first);
        gateway.wait_for_metric("requests_total outcome=cancelled", 1);
        gateway.wait_for_metric("backend_in_flight", 3);
        vllm.settle(waking, None);
        (0..3).for_each(|_| vllm.next(CHAT).ok());
        for client in &mut clients {
            client.finish().served_by();
        }
        wait_until("it is seen awake", || loaded(&gateway) == [MODEL]);
        assert_eq!((vllm.mocks[0].hits(WAKE), gateway.metric("model_loads_total")), (1, 1.0));
    }
}

#[test]
fn a_vllm_that_fell_asleep_unseen_is_woken_but_not_while_it_is_falling_asleep() {
    let vllm = Vllm::new(None);
    let gateway = Gateway::over(&vllm.mocks, "");
    let (mut client, hanging) = (gateway.open(&stream("Hi")), vllm.next(CHAT));
    vllm.mocks[0].page("/is_sleeping", 200, json!({"is_sleeping": true}));
    vllm.await_checks("/is_sleeping", 2);
    assert_eq!(vllm.mocks[0].hits(WAKE), 0);

    vllm.report(Some(1), 0);
    vllm.settle(vllm.next(WAKE), None);
    hanging.ok();
    client.finish().served_by();
}

#[test]
fn a_vllm_that_cannot_be_woken_is_down_with_the_cause() {
    let is_down_for = |gateway: &Gateway, cause: &str| {
        wait_until(cause, || {
            status(gateway)["cause"].as_str().is_some_and(|it| it.contains(cause))
        });
        assert_eq!(status(gateway)["state"], "down");
    };
    let (discarded, hidden) = (Vllm::new(Some(2)), Vllm::new(Some(1)));
    hidden.mocks[0].page("/is_sleeping", 404, "{}");
    for (vllm, cause) in [(discarded, "discarded its weights"), (hidden, "routes are missing")] {
        let gateway = Setup::new(&vllm.mocks, "").start_without_waiting();
        is_down_for(&gateway, cause);
        assert!(vllm.mocks[0].posts().is_empty());
    }

    let vllm = Vllm::new(Some(1));
    let gateway = Gateway::over(&vllm.mocks, "");
    let mut client = gateway.open(&chat("Hi"));
    vllm.next(WAKE).reply(500, "{}");
    assert_has(&client.finish().body, "cannot be woken: /wake_up answered with status 500");
    vllm.await_checks("/v1/models", 3);
    is_down_for(&gateway, "/wake_up answered with status 500");
    vllm.report(None, 0);
    gateway.wait_for_fleet();
    assert_eq!(vllm.mocks[0].posts().len(), 1);
}

#[test]
fn weights_that_were_discarded_since_the_last_probe_are_not_woken() {
    let vllm = Vllm::new(Some(1));
    let gateway = Gateway::over(&vllm.mocks, "");
    vllm.report(Some(2), 0);
    assert!(gateway.call(&chat("Hi")).status >= 500);
    assert!(vllm.mocks[0].posts().is_empty());
}

#[test]
fn an_idle_vllm_is_put_to_sleep_and_a_request_that_comes_meanwhile_waits_to_wake_it() {
    let vllm = Vllm::new(None);
    vllm.report(None, 1);
    let gateway = Gateway::over(&vllm.mocks, "backends.a.sleep_after = '1ms'");
    // First only the engine knows of a request, and then only the gateway.
    vllm.await_checks("/metrics", 2);
    let (mut client, running) = (gateway.open(&stream("Hi")), vllm.next(CHAT));
    vllm.report(None, 0);
    vllm.await_checks("/is_sleeping", 3);
    assert_eq!(vllm.mocks[0].hits(SLEEP), 0);
    running.ok();
    client.finish().served_by();

    let falling_asleep = vllm.next(SLEEP);
    let mut client = gateway.open(&stream("Hi"));
    gateway.wait_for_metric("backend_in_flight", 1);
    vllm.settle(falling_asleep, Some(1));
    vllm.settle(vllm.next(WAKE), None);
    vllm.next(CHAT).ok();
    client.finish().served_by();

    // vLLM stays paused when it fails to fall asleep.
    vllm.next(SLEEP).reply(500, "{}");
    vllm.settle(vllm.next(WAKE), None);
    gateway.process.wait_for("could not put the backend to sleep");
}

#[test]
fn a_sleep_after_that_has_no_effect_is_an_error_or_a_finding() {
    let sandbox = Sandbox::new();
    for (keys, error) in [
        ("engine = 'ollama', sleep_after = '1m'", "only vLLM can be put to sleep"),
        ("sleep_after = '0s'", "must be longer than zero"),
    ] {
        sandbox.write("bad.toml", &format!("backends.a = {{url = 'http://127.0.0.1:1', {keys}}}"));
        assert_has(&sandbox.run("check --offline --config bad.toml", 1), error);
    }

    let [other, hidden, pausing] = [(); 3].map(|()| Vllm::new(None));
    other.mocks[0].page("/v1/models", 200, listing("someone", &[MODEL]));
    hidden.mocks[0].page("/is_sleeping", 404, "{}");
    let info = json!({"vllm_config": {"model_config": {"enable_sleep_mode": false}}});
    pausing.mocks[0].page("/server_info?config_format=json", 200, info);
    let config = "backends.a.sleep_after = '1ms'";
    for (vllm, evidence) in
        [(&other, "is not vLLM"), (&hidden, "no /is_sleeping"), (&pausing, "mode is false")]
    {
        sandbox.write("tailwise.toml", &config_for(&vllm.mocks, config));
        assert_has(&sandbox.run("check --passive --config tailwise.toml", 0), evidence);
    }
    let gateway = Gateway::over(&pausing.mocks, config);
    gateway.process.wait_for("a has sleep_after, and cannot be put to sleep");
    assert_eq!(gateway.metric("backend_finding kind=cannot_sleep"), 1.0);
    assert!(pausing.mocks[0].posts().is_empty());
}
