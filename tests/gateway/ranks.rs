//! Servers with several data-parallel ranks behind one address.

use std::ops::Range;

use crate::support::*;

const RANK: &str = "x-data-parallel-rank";
const TWO_RANKS: &str = "vllm/metrics-two-ranks.txt";

/// Idle ranks with these numbers.
fn list_ranks(mock: &Mock, numbers: Range<u32>) {
    let page = capture(TWO_RANKS);
    let idle: String =
        page.split_inclusive('\n').filter(|it| it.contains("engine=\"0\"")).collect();
    let ranks = numbers.map(|rank| idle.replace("engine=\"0\"", &format!("engine=\"{rank}\"")));
    mock.page("/metrics", 200, ranks.collect::<String>());
}

fn vllm(name: &'static str, numbers: Range<u32>) -> Mock {
    let mock = Mock::new(name, Face::Vllm);
    list_ranks(&mock, numbers);
    mock
}

fn sglang(name: &'static str, changes: Value) -> Mock {
    let mock = Mock::new(name, Face::Generic);
    let state = json!({"effective_max_running_requests_per_dp": 5});
    let mut info = json!({
        "version": "1.0.1", "dp_size": 2, "max_total_num_tokens": 9000,
        "internal_states": [state, state],
    });
    info.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let load = |rank: u32, usage: f64| json!({"dp_rank": rank, "num_running_reqs": 0, "num_waiting_reqs": 0, "token_usage": usage});
    mock.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "sglang"}]}));
    mock.page("/server_info", 200, info);
    mock.page("/v1/loads?include=core", 200, json!({"loads": [load(1, 0.75), load(0, 0.25)]}));
    mock
}

/// One field of each backend, by name.
fn each(gateway: &Gateway, field: &str) -> Value {
    let backends = gateway.admin_json("/api/backends")["backends"].take();
    backends.as_array().unwrap().iter().map(|backend| backend[field].clone()).collect()
}

#[track_caller]
fn wait_for_backends(gateway: &Gateway, names: &[&str]) {
    wait_until(&format!("the backends are {names:?}"), || each(gateway, "name") == json!(names));
    gateway.wait_for_fleet();
}

fn admin(gateway: &Gateway, method: &str, name: &str, action: &str) -> Reply {
    let path = format!("/api/backends/{}{action}", name.replace('/', "%2F"));
    gateway.call_admin(&Request::new(method, &path))
}

fn restart_with(gateway: &Gateway, mock: &Mock, numbers: Range<u32>) {
    mock.page("/health", 503, "");
    gateway.wait_for_metric("backend_up", 0);
    list_ranks(mock, numbers);
    mock.page("/health", 200, "");
}

#[test]
fn each_rank_is_a_backend_with_its_part_of_what_the_config_says() {
    // In hybrid mode the metrics have a node's numbers in the group, and the header counts from 0.
    let mocks = [vllm("big", 2..4)];
    let config = format!(
        "backends.big.slots = 3\nbackends.big.cost_per_hour = 5.0\n\
         models.public.backends.big = '{MODEL}'"
    );
    let gateway = Gateway::over(&mocks, &config);
    wait_for_backends(&gateway, &["big/rank0", "big/rank1"]);
    assert_eq!(each(&gateway, "slots"), json!([2, 1]));
    assert_eq!(each(&gateway, "kv_tokens"), json!([19968, 19968]));
    assert_eq!(each(&gateway, "cost_per_hour"), json!([2.5, 2.5]));

    let gate = Gate::on(&mocks);
    let request = chat("Hi").with("model", "public").header(RANK, "1");
    let running: Vec<_> = (0..3).map(|_| (gateway.open(&request), gate.next())).collect();
    assert_eq!(each(&gateway, "in_flight"), json!([2, 1]));
    let whole = gateway.admin_json("/api/backends/big");
    let figures = ["name", "slots", "in_flight", "kv_tokens", "cost_per_hour"].map(|it| &whole[it]);
    assert_eq!(json!(figures), json!(["big", 3, 3, 39936, 5.0]));

    let mut served = Vec::new();
    for (mut client, call) in running {
        let sent = call.seen.head.headers.iter().filter(|(name, _)| name == RANK);
        let sent: Vec<_> = sent.map(|(_, rank)| format!("big/rank{rank}")).collect();
        call.ok();
        assert_eq!(sent, [client.finish().served_by()]);
        served.extend(sent);
    }
    assert_eq!(gateway.column("backend", 3), json!(served));
    let requests = |name| gateway.report(&format!("--backend {name}"))["total"]["requests"].take();
    assert_eq!(["big", "big/rank1"].map(requests), [3, 1]);
}

#[test]
fn one_probe_of_an_address_gives_each_rank_its_own_load() {
    let mocks = [vllm("a", 0..2), sglang("b", json!({})), vllm("many", 0..32), vllm("one", 0..1)];
    mocks[0].page("/metrics", 200, capture(TWO_RANKS));
    let gateway = Gateway::over(&mocks, "");
    let usage = |name| gateway.metric(&format!("backend_kv_usage_ratio backend={name}"));
    wait_until("the loads are read", || usage("a/rank1") > 0.04 && usage("b/rank1") == 0.75);
    assert_eq!([usage("a/rank0"), usage("b/rank0")], [0.0, 0.25]);
    let rank = admin(&gateway, "GET", "b/rank1", "").json();
    assert_eq!([&rank["slots"], &rank["kv_tokens"]], [5, 9000]);

    wait_until("all are up", || gateway.metric("backend_up") == 37.0);
    let [many, one] = [2, 3].map(|at| mocks[at].hits("/health"));
    assert!(many < 8 * (one + 1), "{many} probes of 32 ranks, and {one} of one");
}

#[test]
fn a_server_stays_one_backend_unless_it_is_known_to_obey_the_header() {
    let mocks = [
        vllm("embedder", 0..2),
        vllm("external", 3..4),
        vllm("few-slots", 0..2),
        vllm("huge", 0..65),
        vllm("old", 0..2),
        vllm("rust", 0..2),
        sglang("sglang-embedder", json!({"is_embedding": true})),
        sglang("sglang-old", json!({"version": "0.5.9.post1"})),
        sglang("sglang-part", json!({"dp_size": 4})),
    ];
    mocks[0].page("/v1/embeddings", 405, "");
    mocks[4].page("/version", 200, json!({"version": "0.10.2"}));
    mocks[5].page("/v1/models", 200, capture("vllm-rust/models.json"));
    // Old versions give only the blocks, which are those of all ranks.
    mocks[4].page("/metrics", 200, capture(TWO_RANKS).replace("kv_cache_size_tokens", "absent"));
    let flags = "--policy round-robin";
    let gateway = Setup { flags, ..Setup::new(&mocks, "backends.few-slots.slots = 1") }.start();
    gateway.process.wait_for("it has over 64");
    gateway.process.wait_for("too few to share");
    gateway.reload(&config_for(&mocks, "backends.few-slots.slots = 1"));

    assert_eq!(each(&gateway, "name"), json!(mocks.each_ref().map(|mock| mock.name)));
    assert_eq!(gateway.admin_json("/api/backends/old")["kv_tokens"], 39936);
    mocks.iter().for_each(|_| _ = gateway.call(&chat("Hi")).served_by());
    assert!(mocks.iter().flat_map(Mock::posts).all(|seen| seen.head.header(RANK).is_none()));
}

#[test]
fn the_backends_follow_an_engine_that_restarts_with_other_ranks() {
    let mocks = [vllm("big", 0..1)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    restart_with(&gateway, &mocks[0], 0..3);
    wait_for_backends(&gateway, &["big/rank0", "big/rank1", "big/rank2"]);

    // Before a probe has seen that a rank is gone, its request moves to one that is left.
    let mut client = gateway.open(&stream("Hi"));
    for _ in 0..2 {
        let message = "data_parallel_rank 2 is out of range [0, 1).";
        let error = json!({"error": {"message": message, "code": 400}});
        gate.next().replay(&format!("data: {error}\n\n{DONE}"));
    }
    gate.next().ok();
    assert_has(&client.finish().served_by(), "big/rank");

    restart_with(&gateway, &mocks[0], 0..1);
    wait_for_backends(&gateway, &["big"]);
    let _client = gateway.open(&chat("Hi"));
    assert_eq!(gate.next().seen.head.header(RANK), None);
}

#[test]
fn a_lost_metrics_page_changes_no_rank() {
    let mocks = [vllm("big", 0..2)];
    let gateway = Gateway::over(&mocks, "");
    wait_for_backends(&gateway, &["big/rank0", "big/rank1"]);
    mocks[0].page("/metrics", 500, "");
    mocks[0].page("/version", 200, json!({"version": "0.35.1"}));
    gateway.reload(&config_for(&mocks, ""));
    wait_until("the facts are read", || each(&gateway, "version")[1] == "0.35.1");
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(each(&gateway, "kv_tokens"), json!([19968, 19968]));
}

#[test]
fn a_server_that_fails_a_request_does_not_get_it_again_on_another_rank() {
    let mocks = [vllm("big", 0..8), vllm("spare", 0..1)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    gateway.wait_for_metric("backend_up", 9);
    // With a request on the spare, the idle ranks are the better choice every time.
    admin(&gateway, "POST", "big", "/drain");
    let _held = (gateway.open(&chat("Hi")), gate.next());
    admin(&gateway, "POST", "big", "/resume");

    let mut client = gateway.open(&chat("Ho"));
    let first = gate.next();
    assert_eq!(first.backend, "big");
    first.reply(500, r#"{"error": {"message": "EngineCore encountered an issue."}}"#);
    gate.next().ok();
    assert_eq!(client.finish().served_by(), "spare");

    // Nor does it get the rest of a stream that it has broken.
    let (mut client, mut first) = (gateway.open(&stream("Ha")), gate.next());
    assert_eq!(first.backend, "big");
    first.begin(&token("one"));
    client.read_until("one");
    first.hang_up();
    let rest = gate.next();
    assert_eq!(rest.backend, "spare");

    mocks[0].page("/health", 503, "");
    gateway.wait_for_metric("backend_up", 1);
    assert_has(&admin(&gateway, "GET", "big/rank7", "").body, "/health answered with status 503");
}

#[test]
fn a_lone_servers_other_rank_serves_what_one_fails_or_does_not_have() {
    for (status, message) in [(500, "Oops"), (400, "data_parallel_rank 1 is out of range [0, 1)")] {
        let mocks = [vllm("big", 0..2)];
        let gateway = Gateway::over(&mocks, "");
        wait_for_backends(&gateway, &["big/rank0", "big/rank1"]);
        let error = json!({"error": {"message": message}}).to_string();
        mocks[0].answer(move |call| match call.seen.head.header(RANK) {
            Some("1") => call.reply(status, &error),
            _ => call.ok(),
        });
        for _ in 0..4 {
            assert_eq!(gateway.call(&chat("Hi")).served_by(), "big/rank0");
        }
        assert!(mocks[0].posts().len() > 4, "{status}: rank 1 was never tried");
    }
}

#[test]
fn late_probes_leave_an_idle_rank_up_while_another_streams() {
    let mocks = [vllm("big", 0..2)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    wait_for_backends(&gateway, &["big/rank0", "big/rank1"]);
    let (_client, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    mocks[0].stall("/health");
    // Two have timed out by the time that a third is sent.
    let third = mocks[0].hits("/health") + 3;
    wait_until("two probes time out", || {
        call.send(&token("more"));
        pause(50);
        mocks[0].hits("/health") >= third
    });
    assert_eq!(gateway.metric("backend_up"), 2.0);
}

#[test]
fn a_drain_names_the_server_or_one_rank_and_outlasts_restarts() {
    let mocks = [vllm("big", 0..2)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    wait_for_backends(&gateway, &["big/rank0", "big/rank1"]);
    assert_eq!(admin(&gateway, "POST", "big/rank0", "/drain").json()["state"], "drained");
    let (mut client, call) = (gateway.open(&chat("Hi")), gate.next());
    assert_eq!(admin(&gateway, "POST", "big", "/drain").json()["state"], "draining");
    call.ok();
    assert_eq!(client.finish().served_by(), "big/rank1");
    wait_until("it is drained", || gateway.admin_json("/api/backends/big")["state"] == "drained");

    let names = ["big/rank0", "big/rank1", "big/rank2"];
    restart_with(&gateway, &mocks[0], 0..3);
    wait_for_backends(&gateway, &names);
    assert_eq!(gateway.metric("backend_draining"), 3.0);

    admin(&gateway, "POST", "big/rank1", "/resume");
    let gateway = gateway.killed().serve(&mocks, "");
    wait_for_backends(&gateway, &names);
    assert_eq!(each(&gateway, "state"), json!(["drained", "up", "drained"]));
    admin(&gateway, "POST", "big", "/resume");
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(gateway.metric("backend_draining"), 0.0);
}

#[test]
fn the_admin_api_adds_and_removes_a_server_with_all_its_ranks() {
    let (mocks, big) = (Mock::fleet(["a"]), vllm("big", 0..2));
    let gateway = Gateway::over(&mocks, "");
    let mut put = Request::new("PUT", "/api/backends/big");
    put.body = json!({"url": big.url()}).to_string();
    let added = gateway.call_admin(&put).json();
    assert_eq!([&added["name"], &added["source"]], ["big", "api"]);
    wait_for_backends(&gateway, &["a", "big/rank0", "big/rank1"]);

    assert_has(&admin(&gateway, "DELETE", "big/rank1", "").body, "it is a rank of");
    assert_eq!(admin(&gateway, "DELETE", "big", "").status, 204);
    assert_eq!(each(&gateway, "name"), json!(["a"]));
}

#[test]
fn a_stored_response_is_the_servers_and_goes_on_at_any_of_its_ranks() {
    let mocks = [vllm("big", 0..2)];
    mocks[0].answer(|call| call.reply(200, &capture("vllm/responses.json")));
    let gateway = Gateway::over(&mocks, "");
    wait_for_backends(&gateway, &["big/rank0", "big/rank1"]);
    let next = response("And then?").with("previous_response_id", "resp_bae037e920f7ab95");
    let mut last = gateway.call(&response("Hi")).served_by();
    for _ in 0..2 {
        admin(&gateway, "POST", "big", "/resume");
        admin(&gateway, "POST", &last, "/drain");
        assert_ne!(std::mem::replace(&mut last, gateway.call(&next).served_by()), last);
    }
}

#[test]
fn a_discovered_servers_ranks_join_its_entrys_arm_within_one_epoch() {
    let (mocks, big) = (Mock::fleet(["a"]), vllm("big", 0..1));
    let config = format!(
        "backends.pool = {{ discover = 'file:members.txt', slots = 4 }}\n\
         [experiments.x]\nmodel = '{MODEL}'\ncontrol = 'old'\n\
         arms.old = {{ backends = ['a'], share = 0.5 }}\n\
         arms.new = {{ backends = ['pool'], share = 0.5 }}"
    );
    let setup = Setup::new(&mocks, &config);
    setup.sandbox.write("members.txt", &big.url());
    let gateway = setup.start();
    let before = gateway.routes(0..10);

    list_ranks(&big, 0..2);
    gateway.reload(&config_for(&mocks, &config));
    let [rank0, rank1] = [0, 1].map(|rank| format!("pool/{}/rank{rank}", big.address));
    wait_for_backends(&gateway, &["a", &rank0, &rank1]);
    let after = gateway.routes(0..10);
    assert_ne!(after, before);
    let servers = after.iter().map(|route| route.replace("/rank0", "").replace("/rank1", ""));
    assert_eq!(Vec::from_iter(servers), before);
    assert_eq!(gateway.column("epoch", 20), json!(vec![1; 20]));
}
